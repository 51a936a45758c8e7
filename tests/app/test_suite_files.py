"""Reading a suite's file: which settings each cell gets, and how a mistake is reported."""

from fractions import Fraction

import pytest

from evalplane import RunSpec
from evalplane.app.suites.config import Choices, load_suite
from evalplane.domain.errors import BadInput
from evalplane.grading.registry import load_taskset

BASE = """
labels.step = 1000
[defaults]
repeats = 2
generation = {temperature = 0.1, top_p = 0.5}

[models.a]
generation.temperature = 0.3
[models.stored]
samples = "samples.jsonl"

[tasksets.starter]
generation = {temperature = 0.2, max_tokens = 9}
[tasksets.own]
taskset = "sums.py"

[[overrides]]
models = "a"
tasksets = ["own"]
generation.temperature = 0.4
"""


def specs(name, **choices):
    cells = load_suite(name, Choices(**choices)).cells()
    return {(cell.model, cell.taskset): cell.parsed(RunSpec) for cell in cells}


def test_each_layer_changes_only_the_keys_that_it_gives(here):
    (here.path / "in").mkdir()
    (here.path / "in/base.toml").write_text(BASE)
    found = specs("in/base.toml")
    sampling = {place: dict(spec.generation.model_dump(exclude_unset=True)) for place, spec in found.items()}
    assert sampling == {
        ("a", "starter"): {"temperature": 0.3, "top_p": 0.5, "max_tokens": 9},
        ("a", "own"): {"temperature": 0.4, "top_p": 0.5},
        ("stored", "starter"): {},
        ("stored", "own"): {},
    }
    own = found["stored", "own"]
    assert (own.model, own.samples, own.source) == (None, here.path / "in/samples.jsonl", here.path / "in/sums.py")
    assert (found["a", "own"].model, own.labels, own.repeats) == ("a", {"step": "1000"}, 2)

    (here.path / "more.toml").write_text('extends = "in/base.toml"\ntasksets.starter.skip = true\ntasksets.own.k = 2')
    settings = {"generation": {"temperature": 0.9}, "labels": {"step": 5}}
    found = specs("more.toml", models=["a", "new"], settings=settings)
    assert list(found) == [("a", "own"), ("new", "own")]
    new = found["new", "own"]
    assert (new.model, new.source, new.k, new.labels) == ("new", here.path / "in/sums.py", (2,), {"step": "5"})
    assert {spec.generation.temperature for spec in found.values()} == {0.9}


def test_the_ready_suite_names_installed_tasksets_and_their_options():
    found = specs("code", models=["m"])
    assert len(found) == 7
    for spec in found.values():
        assert load_taskset(spec.taskset, spec.options).name == spec.taskset


@pytest.mark.parametrize(
    "text, message",
    [
        ('tasksets = ["starter"]', "s.toml names no model: give -m MODEL"),
        ('models = ["a"]', "needs a model and a taskset"),
        ('models = ["a"]\n\ntaskset = 1', "s.toml, line 3: taskset is not a known key. Did you mean tasksets?"),
        ("[models.a]\nrepeats = 1\n[models.b]\nrepeats = 0", "line 4: models.b.repeats should be greater"),
        ('[tasksets."mbpp+"]\nwieght = 1', "line 2: tasksets.mbpp+.wieght is not a known key. Did you mean weight?"),
        ("[tasksets.a]\nweight = -1", "line 2: tasksets.a.weight should be greater than or equal to 0"),
        ("[[overrides]]\nk = 1\n[[overrides]]\nk = 0", "line 4: overrides.k should be greater"),
        ('models = ["a"]\ntasksets = ["starter"]\n[[overrides]]\nmodels = "A"', "override 1 names the model 'A'"),
        ("[[overrides]]\nmodels = []", "line 2: overrides.models should name at least one"),
        ("budget.input_price = 1", "line 1: budget.input_price is not a known key"),
        ('models = ["a"]\ntasksets = ["starter"]\ndefaults.sandbox = "unsafe"', "a file cannot turn the sandbox off"),
        ('models = ["a"]\ntasksets = ["starter"]\ndefaults.grade = false', "a suite needs a score in each cell"),
        ('extends = "s.toml"', "extends goes in a circle"),
        ('extends = "cod"', "there is no file cod. The ready suites: code."),
        ('[models."\\u001b"]', "should have 1 to 200 printable characters"),
        (f"models = {list(map(str, range(40)))}\ntasksets = {list(map(str, range(40)))}", "up to 1,000 cells"),
    ],
)
def test_a_mistake_is_named_with_its_line(here, text, message):
    (here.path / "s.toml").write_text(text)
    with pytest.raises(BadInput) as raised:
        load_suite("s.toml", Choices())
    assert message in str(raised.value)


@pytest.mark.parametrize("other", [{"base_url": "http://a/v1"}, {"name": "a"}, {}])
@pytest.mark.parametrize("flag", [{"base_url": "http://c/v1"}, {"name": "c"}])
def test_one_address_cannot_replace_those_of_several_models(other, flag):
    models = {"a": {"endpoint": other}, "b": {"endpoint": {"base_url": "http://b/v1"}}, "c": {"solver": "reference"}}
    suite = {"tasksets": "starter", "models": models}
    with pytest.raises(BadInput, match="needs -m to say whose it replaces"):
        specs(suite, settings={"endpoint": flag})
    moved, _ = specs(suite, models=["b", "c"], settings={"endpoint": {"base_url": "http://c/v1"}}).values()
    assert moved.endpoint.base_url == "http://c/v1"


def test_labels_may_be_numbers():
    given = {"step": 1000, "rate": 1e-05, "merged": True, "epoch": Fraction(3)}
    labels = RunSpec(taskset="starter", labels=given).labels
    assert labels == {"step": "1000", "rate": "1e-05", "merged": "true", "epoch": "3"}
    with pytest.raises(ValueError, match="valid string"):
        RunSpec(taskset="starter", labels={"step": [1]})
