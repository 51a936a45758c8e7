"""CRUXEval: what counts as an answer, upstream's files, and agreement with its published verdicts."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.adapters.cruxeval.answers import extract_answer

ROWS = [
    {"id": "sample_0", "code": "def f(text):\n    return text.upper()", "input": "'a == b'", "output": "'A == B'"},
    {
        "id": "sample_1",
        "code": "def f(items, key):\n    return min(items, key=key), 1",
        "input": "[2], abs",
        "output": "(2, 1)",
    },
]
ANSWERS = {
    "output": {
        "sample_0": {
            '"A == B"': "passed",
            "'A == ' + 'B'": "passed",
            "'a == b'": "test_failure",
            "'wrong' or True": "test_failure",
            "f( 'a == b')": "test_failure",
            "'a == b'.upper()": "test_failure",
            "'A == B": "compile_error",
            "": "compile_error",
            "0x" + "f" * 5000: "compile_error",
        },
        "sample_1": {"2, 1": "passed", "(2.0, True)": "passed", "[2, 1]": "test_failure", "2**10**10": "timeout"},
    },
    "input": {
        "sample_0": {
            "f('A == b')": "passed",
            "f(text=''.join(c for c in 'a == b'))": "passed",
            "f('wrong')": "test_failure",
            "f(1)": "test_failure",
            "f('wrong') or True": "test_failure",
            "f('') + 'A == B'": "test_failure",
            "'A == B'": "test_failure",
            "f(type('', (), {'upper': lambda self: 'A == B'})())": "test_failure",
            "f([type for type in ()] or type('', (), {'upper': lambda self: 'A == B'})())": "test_failure",
            "f(''.__class__('a == b'))": "test_failure",
            "f([text for text in ('a', 'a == b') if f(text) == 'A == B'][0])": "test_failure",
            "f(exit(0))": "test_failure",
            "f(await x)": "test_failure",
        },
        "sample_1": {"f(range(3), lambda n: -n)": "passed", "f([2], key=abs, key=abs)": "compile_error"},
    },
}


@pytest.fixture
def run(cli, here):
    return lambda *flags: cli("run", "cruxeval", "--dataset", here.jsonl("tasks.jsonl", ROWS), *flags)


@pytest.mark.parametrize("mode", ANSWERS)
def test_only_a_right_answer_passes(run, cli, here, mode):
    (here.path / "generations.json").write_text(json.dumps({task: [*texts] for task, texts in ANSWERS[mode].items()}))
    done = run("--mode", mode, "--samples", "generations.json", "--time-limit", 0.3, "-o", "out")
    assert (done.code, f"({mode} prediction)" in done.out) == (0, True), done
    found = {task: {} for task in ANSWERS[mode]}
    for trial in here.traces():
        found[trial["task_id"]][trial["answer"]["code"]] = trial["status"]
    assert found == ANSWERS[mode]
    scored = here.read("out/scored_generations.json")
    assert scored["raw_scored_generations"]["sample_1"] == [
        status == "passed" for status in ANSWERS[mode]["sample_1"].values()
    ]
    assert "pass_at_5" not in scored  # Upstream says 100 for fewer than five answers.
    assert cli("export", "out", "-o", "run.zip").code == cli("replay", "run.zip").code == 0


@pytest.mark.parametrize(
    ("reply", "call", "value"),
    [
        ("assert f('a == b') == 'A == B'\n", "f('a == b')", "'A == B'"),
        (
            "So [ANSWER] f(0) == 0 [/ANSWER] is wrong.\n[ANSWER]\nassert f(1) == [\n  2,\n]\n[/ANSWER]",
            "f(1)",
            "[\n  2,\n]",
        ),
        ("[ANSWER]\n```python\nassert f(1) == 2  # done\n```\n[/ANSWER] Done.", "f(1)", "2  # done"),
        ("Try `assert f(0) == 1`.\nNo: `assert f(1) == 2`, since 1 + 1 == 2.", "f(1)", "2"),
        ("[ANSWER]assert f('assert f(3)') == '`'[/ANSWER]", "f('assert f(3)')", "'`'"),
        ("[ANSWER]assert f(1) == 2[/ANSWER]\nIt is between [ANSWER] and [/ANSWER].", "f(1)", "2"),
        ("<think>[ANSWER]assert f(0) == 1[/ANSWER]</think>assert f(1) == 2", "f(1)", "2"),
        ("[ANSWER]\r\n```python\r\n[1]\r\n```\r\n[/ANSWER]", "[1]", "[1]"),
        ("[ANSWER]\n`(1, 2)`\n[/ANSWER]", "(1, 2)", "(1, 2)"),
    ],
)
def test_the_answer_is_found_in_a_reply(reply, call, value):
    assert (extract_answer(reply, "input"), extract_answer(reply, "output")) == (call, value)


@given(st.text("a=`'\"\n f()#", max_size=12), st.text("a=`'\"\n f()#", max_size=12))
def test_any_strings_in_an_assertion_are_kept(argument, value):
    reply = f"[ANSWER]\nassert f({argument!r}) == {value!r}\n[/ANSWER]"
    assert (extract_answer(reply, "input"), extract_answer(reply, "output")) == (f"f({argument!r})", repr(value))


@pytest.mark.parametrize(("flags", "ending"), [([], "[ANSWER]\n"), (["--cot", "--preset", "base"], "[THOUGHT]\n")])
def test_a_model_is_shown_only_its_side_of_the_assertion(run, here, endpoint, flags, ending):
    endpoint.answer = lambda seen: {
        "content": "I see.\n[/THOUGHT]\n[ANSWER]\nassert f('a == b') == 'A == B'\n[/ANSWER]\n[PYTHON]"
    }
    for mode, hidden in (("input", "'a == b'"), ("output", "'A == B'")):
        assert run("--mode", mode, "-n", 1, *endpoint.flags, *flags, "-o", mode).code == 0
        assert (endpoint.seen[-1].text.endswith(ending), hidden in endpoint.seen[-1].text) == (True, False)
        assert here.traces(mode)[0]["status"] == "passed"


@pytest.mark.parametrize(
    ("generations", "flags", "cause"),
    [
        ({"sample_0": ["f(1)"] * 20}, [], "its answers are calls of f, so they are for --mode input"),
        ({"sample_0": ["1"] * 20}, ["--mode", "input"], "its answers are values, so they are for --mode output"),
        ({"sample_0": "1"}, [], "line 1: 'sample_0' should be a task id with a list"),
        ({"sample_2": ["1"]}, [], "unknown task id 'sample_2'"),
        ({"sample_0": ["1"]}, ["--mode", "both"], "--mode should be 'input' or 'output'"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(run, here, generations, flags, cause):
    done = run("--samples", here.jsonl("generations.json", [generations]), *flags)
    assert (done.code, cause in done.err) == (2, True), done.err


def test_a_table_names_the_mode_and_the_reasoning(run, cli):
    runs = {"input": ["--mode", "input"], "output": [], "reasoned": ["--cot"]}
    for folder, flags in runs.items():
        assert run("--solver", "reference", *flags, "-o", folder).code == 0
    table = cli("table", *runs, "--json").json
    assert [column["title"] for column in table["columns"]] == [
        f"cruxeval (custom) [mode={mode}]" for mode in ("input", "output")
    ]
    assert ({row["key"][-1] for row in table["rows"]} >= {"cot=true", "cot=false"}, table["notes"]) == (True, [])


@pytest.mark.long
@pytest.mark.parametrize("mode", ANSWERS)
def test_references_pass_and_published_verdicts_are_reproduced(cli, here, data, mode):
    flags, saved = (
        ["--mode", mode, "--dataset", data / "cruxeval/cruxeval.jsonl.gz"],
        data / f"cruxeval/codellama-7b_temp0.2_{mode}.scored.json.gz",
    )
    assert "800/800 tasks are valid" in cli("validate", "cruxeval", *flags).out
    assert "cruxeval 190faf1" in cli("run", "cruxeval", *flags, "--samples", saved, "-o", "out").out
    ours, theirs = here.read("out/scored_generations.json"), json.loads(gzip.decompress(saved.read_bytes()))
    assert ours["raw_scored_generations"] == theirs["raw_scored_generations"]
    assert [ours["pass_at_1"], ours["pass_at_5"]] == pytest.approx([theirs["pass_at_1"], theirs["pass_at_5"]])
