"""Which changes to a taskset's source make its runs incomparable."""

import ast

import pytest

from evalplane.domain import sources
from evalplane.grading.packed.code_digest import code_digest
from testkit.agents import EXAMPLES, own_taskset, write_files

SOURCE = '''
from . import helper

class Own:
    def guess(self, word: str = "é", *, tries=0x10):
        """Guess a word.

        It has five letters."""
        return f"{word!r:>{tries}} " f"is {tries = }" "." if tries > 1.0 else [None, ..., b"a", {**self.rest}]
'''
REFORMATTED = '''# A new comment.
from . import (helper)


class Own():
  def guess(self, word: str = u'\\xe9', *, tries=16,):  # type: ignore
    """
    Guess a word.

    It has five letters.
    """
    return (
        f'{word!r:>{tries}} is {tries = }.'
        if (tries > 1.00) else [None, ..., b'a', {**self.rest},]
    )
'''
FILES = {"__init__.py": "", "own.py": SOURCE, "helper.py": "LIMIT = 1\n", "shown.py": "pass\n"}


@pytest.fixture
def digest(tmp_path):
    return lambda changed: code_digest(sources.pack(write_files(tmp_path / "lab", FILES | changed) / "own.py"))


def test_comments_and_layout_change_nothing_on_any_version_of_python(digest):
    changed = {"own.py": REFORMATTED, "helper.py": "# Why.\nLIMIT=1", "__init__.py": "# A package.\n"}
    assert digest({}) == digest(changed) == "e5ab9f6f338a233e2ae28c9df1ef0b40f29852ff26c49306fe96142ba0f0ed4a"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("five", "six"),
        ("1.0", "1"),
        ("0x10", "True"),
        ("!r", "!s"),
        ("tries = ", "tries="),
        ('b"a"', '"a"'),
        ("None", '"None"'),
        ("*, ", ""),
        ("**self.rest", "*self.rest"),
    ],
)
def test_a_change_of_behaviour_changes_it(digest, old, new):
    assert digest({"own.py": SOURCE.replace(old, new)}) != digest({})


@pytest.mark.parametrize(
    ("more", "name"),
    [("", "shown.py"), ("EVALPLANE_FILES = ['helper.py']", "helper.py"), ("inspect.getsource(helper)", "helper.py")],
)
def test_a_comment_counts_in_python_that_may_be_read_as_text(digest, more, name):
    before = {"own.py": SOURCE + more}
    assert digest(before | {name: FILES[name] + "# A hint."}) != digest(before)


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_a_real_taskset_that_is_written_out_anew_keeps_its_digest(digest, example):
    text = example.read_text()
    assert digest({"own.py": ast.unparse(ast.parse(text))}) == digest({"own.py": text})


def test_runs_stay_comparable_and_each_names_its_exact_source(cli, here):
    body = "@ep.reward\ndef is_small(self, trial):\n    return trial.task.value < 2\n"
    for name, text in (("a", body), ("b", f"\n# Small is under two.\n{body}"), ("c", body.replace("2", "1"))):
        assert (
            cli("run", own_taskset(here.path, text), "--solver", "nop", "--label", f"name={name}", "-o", name).code == 0
        )
    first, second = (here.read(f"{name}/run.json") for name in "ab")
    assert first["manifest"]["options"]["source"] != second["manifest"]["options"]["source"]
    assert cli("compare", "a", "b").code == cli("replay", second["run_id"]).code == 0
    assert "different graders" in cli("compare", "a", "c").err
    assert [len(cli("table", "a", other, "--json").json["columns"]) for other in "bc"] == [1, 2]
