"""The audit, on problems with planted defects."""

import ast
import gzip
import json
from importlib.resources import files

import pyarrow
import pyarrow.parquet
import pytest

from evalplane.domain.rewards import as_tests
from evalplane.grading.audit import copies
from evalplane.grading.audit.known_tests import KnownTests
from evalplane.grading.audit.mutants import make_mutants
from testkit.support import finish, start, wait_for

LARGER = "a, b = map(int, input().split())\nprint(max(a, b) + 1)"
PAIRS = [("1 5", "6"), ("70 2", "71"), ("-3 -9", "-2")]
BRANCHES = "n = int(input())\nif n > 50:\n    print(n * 2 + 1 - n // 3 + n % 7 * 3 - min(n, 60) + 4 * 5 - 6)\nelse:\n    print(-n)"
STARTER_PROMPT = json.loads((files("evalplane.adapters.evalplus") / "starter/tasks.jsonl").read_text().split("\n")[0])[
    "prompt"
]


def row(name, pairs=PAIRS, solutions=(LARGER,), statement="", **fields):
    words = " ".join(f"{name[::-1]} word {name} {number}" for number in range(100, 108))
    tests = {"inputs": [given for given, _ in pairs], "outputs": [wanted for _, wanted in pairs]}
    return {
        "id": name,
        "question": f"{words}. {statement}",
        "solutions": list(solutions),
        "input_output": json.dumps(tests),
        **fields,
    }


def function_row(name, asserts):
    return {
        "id": name,
        "question": f"Write {name}, which adds one.",
        "solution": "def f(x): return x + 1",
        "test_cases": asserts,
    }


PLANTED = [
    (row("sound"), []),
    (function_row("sound function", ["assert f(1) == 2", "assert f(5) == 6"]), []),
    (row("empty", []), ["no_tests"]),
    ({**row("empty"), "id": "completed"}, []),
    (function_row("unparsable", ["assert f(1"]), ["no_tests"]),
    (function_row("broken", ["import absent\nassert f(1) == 2"]), ["broken_tests"]),
    (row("wrong test", [*PAIRS, ("2 2", "4")]), ["reference_fails"]),
    (row("two answers", [("3", "1 2"), ("5", "1 4")], ["print(1, int(input()) - 1)", "print(int(input()) - 1, 1)"]), ["references_disagree"]),
    (row("old solution", solutions=[LARGER, "print 'six'"]), ["stale_reference"]),
    (row("any answer", statement="If there are several answers, print any of them."), ["several_answers"]),
    (row("flaky", PAIRS[:2], [f"import os\n{LARGER}\nassert a == 1 or os.urandom(1)[0] < 128"]), ["flaky"]),
    (row("slow", PAIRS[:2], [f"import time\n{LARGER}\nwhile a == 1 and time.process_time() < 0.17: pass"], time_limit=0.1), ["near_time_limit"]),
    (row("silent", [("1", ""), ("2", "")], ["input()"]), ["trivial_program"]),
    (row("constant", [("1 5", "6"), ("5 2", "6")]), ["trivial_program"]),
    (row("echo", [("4", "4"), ("9", "9")], ["print(abs(int(input())))"]), ["trivial_program"]),
    (function_row("constant function", ["x = 1", "assert f(x) > 0", "assert f(x + 1) > 0"]), ["trivial_program"]),
    (row("examples", PAIRS[:2], statement="Input\n1 5\nOutput\n6\nInput\n70 2\nOutput\n71"), ["trivial_program", "only_prompt_tests"]),
    (row("long inputs", [("1 " * 20_000, "YES"), ("2 " * 20_000, "YES")], ["print('YES')"]), ["trivial_program"]),
    (row("part", official_tests_complete=False), ["incomplete_tests"]),
    (row("guessing", statement="This is an interactive problem."), ["interactive"]),
    (row("weak", [("1", "-1"), ("2", "-2")], [BRANCHES]), ["weak_tests"]),
    ({**row("sound"), "id": "repeat", "question": row("sound")["question"].upper() + " Thanks."}, ["duplicate"]),
    (row("copied", statement=f"Solve this:\n{STARTER_PROMPT}"), ["benchmark_copy"]),
    (row("unchecked", solutions=[]), ["no_reference"]),
]  # fmt: skip


@pytest.fixture(scope="module")
def audited(tmp_path_factory, storage, tier):
    folder = tmp_path_factory.mktemp("audit")
    (folder / "rows.jsonl.gz").write_bytes(
        gzip.compress("".join(json.dumps(row) + "\n" for row, _ in PLANTED).encode())
    )
    rollouts = [
        ("sound", LARGER),
        ("sound", LARGER + " "),
        ("unchecked", "print(6)"),
        ("old solution", LARGER),
        ("old solution", ""),
    ]
    (folder / "rollouts.jsonl").write_text(
        "".join(json.dumps({"task_id": name, "solution": code}) + "\n" for name, code in rollouts)
    )
    flags = ["--against", "starter", "--rollouts", folder / "rollouts.jsonl", "--cleaned", folder / "cleaned.jsonl.gz"]
    done = finish(start("audit", folder / "rows.jsonl.gz", *flags, "-o", folder / "out"))
    assert done.code == 0, done
    return folder, done


def test_every_planted_defect_is_found_and_nothing_else(audited):
    folder, done = audited
    found = {row["id"]: [] for row, _ in PLANTED}
    for note in json.loads((folder / "out/report.json").read_text())["notes"]:
        for task_id in note["tasks"]:
            found[task_id].append(note["kind"])
    expected = {row["id"]: sorted(kinds) for row, kinds in PLANTED} | {
        "sound": ["always_solved"],
        "unchecked": ["never_solved", "no_reference"],
    }
    assert found == expected
    assert "1 task whose tests catch few mutants: weak" in done.out and "(compared with starter)" in done.out


def test_a_finding_shows_its_evidence(audited, cli):
    out = audited[0] / "out"
    for task_id, evidence in [
        ("wrong test", "printed '3', and should print '4'"),
        ("two answers", "only the order differs"),
        ("constant", "one that always prints '6'"),
        ("weak", "line 3: min(n, 60) became max(n, 60)"),
        ("repeat", "that of sound"),
        ("copied", "with Starter/0 of starter"),
    ]:
        assert evidence in cli("show", out, task_id).out


def test_the_cleaned_file_has_the_sound_rows_as_they_were(audited):
    rows = list(map(json.loads, gzip.decompress((audited[0] / "cleaned.jsonl.gz").read_bytes()).splitlines()))
    sound = ("sound", "sound function", "completed", "old solution", "unchecked")
    assert rows == [row for row, _ in PLANTED if row["id"] in sound]


def test_an_audit_has_a_bundle_that_replays_and_parquet_stays_parquet(cli, here):
    table = pyarrow.Table.from_pylist([row("sound"), row("constant", PAIRS[:1])])
    pyarrow.parquet.write_table(table, here.path / "rows.parquet")
    assert "the data set itself" in cli("audit", "rows.parquet", "--cleaned", "rows.parquet").err
    run_id = cli("audit", "rows.parquet", "--against", "none", "--cleaned", "clean.parquet", "--json").json["run_id"]
    assert pyarrow.parquet.read_table(here.path / "clean.parquet") == table.slice(0, 1)
    assert "audit of rows.parquet" in cli("runs").out
    assert [
        cli(*words).code for words in (["export", run_id, "-o", "a.zip"], ["verify", "a.zip"], ["replay", "a.zip"])
    ] == [0] * 3


def slow_audit(here):
    """The arguments of an audit in which every third row is unsound, and the rows that are sound."""
    slow = [f"import time\ntime.sleep(0.1)\n{LARGER}"]
    rows = [row(f"n{number}x", PAIRS if number % 3 else PAIRS[:1], slow) for number in range(24)]
    words = ["audit", here.jsonl("rows.jsonl", rows), "--against", "none", "--mutants", 2, "--no-cache", "-o", "out"]
    return [*words, "--cleaned", "clean.jsonl"], [row for number, row in enumerate(rows) if number % 3]


def cleaned_rows(here):
    return list(map(json.loads, (here.path / "clean.jsonl").read_text().splitlines()))


@pytest.mark.long
def test_an_audit_that_is_killed_goes_on_and_cleans_every_row(here, storage, tier):
    words, sound = slow_audit(here)
    first = start(*words, "-c", 1)
    wait_for(here.has_trials)
    first.kill()
    finish(first)
    run_id, earlier = here.read("out/run.json")["run_id"], (here.path / "out/traces.jsonl").read_text().count("\n")
    assert earlier < 24 and not (here.path / "clean.jsonl").exists()
    done = finish(start(*words, "--continue"))
    assert (done.code, here.read("out/run.json")["run_id"], len(here.traces())) == (0, run_id, 24), done
    assert cleaned_rows(here) == sound


OWN = """
import evalplane as ep


class Problem(ep.TaskData):
    asserts: list[str]


class Own(ep.Taskset[Problem]):
    def tasks(self):
        yield Problem(id="good", asserts=["assert f(1) == 2", "assert f(7) == 8"])
        yield Problem(id="bad", asserts=["assert f(1) == 2"])
        yield Problem(id="unparsable", asserts=["assert f(1"])

    def prompt(self, task):
        return f"Write the {task.id} function f."

    def reference(self, trial):
        return "def f(x): return x + 1"

    async def grade(self, task, answer, ctx):
        return await ctx.run_tests(answer.code, {"asserts": task.asserts})
"""


def test_a_users_taskset_and_a_built_in_one_are_audited_alike(cli, here):
    (here.path / "own.py").write_text(OWN)
    report = cli("audit", "own.py", "--against", "none", "--json").json
    found = {note["kind"]: note["tasks"] for note in report["notes"]}
    assert found == {"trivial_program": ["bad"], "broken_tests": ["unparsable"]}
    assert cli("export", report["run_id"], "-o", "a.zip").code == 0
    assert "code in a bundle or a folder is never run" in cli("replay", "a.zip").err
    assert cli("replay", "a.zip", "--taskset", "own.py").code == 0
    report = cli("audit", "starter", "-n", 2, "--against", "none", "--json").json
    assert report["counts"] == {"passed": 2} and report["measures"]["mutants_caught"] > 0.5
    (here.path / "words.py").write_text(
        OWN.replace("async def grade(self, task, answer, ctx):", "@ep.reward\n    async def right(self, trial):")
    )
    assert "`evalplane validate`" in cli("audit", "words.py").err


def test_mutants_are_seeded_differ_in_one_place_and_spare_unused_code():
    source = "import sys\nsys.setrecursionlimit(9)\nUNUSED = 1 + 2\ndef unused(x): return x - 1\ndef f(x): return x < 3 or max(x, 2)"
    mutants = list(make_mutants(source, ["f"], "seed"))
    assert mutants == list(make_mutants(source, ["f"], "seed"))
    assert sorted(mutant.change for mutant in mutants) == [
        "line 5: 2 became 3",
        "line 5: 3 became 4",
        "line 5: max(x, 2) became min(x, 2)",
        "line 5: x < 3 became x >= 3",
        "line 5: x < 3 or max(x, 2) became x < 3 and max(x, 2)",
    ]
    assert len({ast.unparse(ast.parse(source)), *(mutant.source for mutant in mutants)}) == 6


def test_mutants_spare_a_template_whose_parts_only_call_each_other():
    source = (
        "class Tree:\n    def __init__(self): self.size = helper() + 1\ndef helper(): return Tree() or 2\n"
        "def used(): return True\nresult = print(used())"
    )
    assert [mutant.change for mutant in make_mutants(source, ["__main__"], "")] == ["line 4: True became False"]


@pytest.mark.parametrize(
    "example",
    [
        "Input\n\n?0 1\n\nOutput\n\n4\nInput\n\n0\n\nOutput\n\n1",
        "-----Sample Input 1-----\r\n?0 1 \r\n-----Sample Output 1-----\r\n4\r\nSample Input 2\n0\nSample Output 2\n1\nNote",
        "**Input**:\n```\n?0 1\n```\n**Output**:\n```text\n4\n```\nInput: `0`, Output: `1`.",
    ],
)
def test_only_a_whole_example_counts_as_a_test_in_the_prompt(example):
    others = [("0 1", "4"), ("?0", "4"), ("1", "4"), ("4", "0"), ("?0 1", "1"), ("0", "10")]
    pairs = [{"input": given, "output": wanted} for given, wanted in [("?0 1\n", "4\n"), ("0", "1"), *others]]
    known = KnownTests.from_tests(as_tests(pairs))
    assert known.examples_in(f"There are 4 of 0 or 1.\n{example}") == known.examples[:2]


def test_a_call_is_in_the_prompt_only_with_its_own_punctuation_and_is_exact_unless_it_is_sorted():
    known = KnownTests.from_tests(as_tests("def test():\n    assert f('()') == True\n    assert f('[]') == True"))
    assert (known.examples_in('Input: s = "()"\nOutput: true'), known.is_exact) == (known.examples[:1], True)
    assert not KnownTests.from_tests(as_tests(["assert sorted(f(1)) == [1, 2]"])).is_exact


def test_a_copy_is_found_without_its_examples_and_a_shared_definition_is_no_copy():
    def words(name, count):
        return " ".join(f"{name} {number}" for number in range(count))

    benchmark = copies.fingerprint(
        [("original", f"{words('task', 20)} {words('definition', 15)} {words('example', 90)}")]
    )
    rows = {
        "copy": f"{words('task', 20)} {words('starter', 4)}",
        "other": f"{words('new', 20)} {words('definition', 15)}",
    }
    assert [found[:2] for found in copies.find_copies(copies.fingerprint(rows.items()), benchmark)] == [
        ("copy", "original")
    ]


def test_a_shared_instruction_does_not_make_duplicates():
    instruction = " ".join(f"instruction {number} says to think" for number in range(200))
    texts = [(str(n), f"{instruction} Return {n} apples and {n + 1} pears.") for n in (*range(30), 7)]
    found = copies.find_duplicates(copies.fingerprint([*texts[:30], ("again", texts[30][1])]))
    assert [pair[:2] for pair in found] == [("again", "7")]
