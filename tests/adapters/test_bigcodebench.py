"""BigCodeBench. Only the long test has its real runtime, which is a large download: the others use the default one."""

import gzip
import json
import secrets

import pyarrow.parquet
import pytest

from evalplane.adapters.bigcodebench.taskset import BigCodeBench
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.grading import UnittestModule

HEAD = "import math\nLIMIT = 10\ndef task_func(x):\n"
BODY = "    return [min(math.floor(x), LIMIT)]\n"
RIGHT = f"def task_func(x):\n{BODY}"
TESTS = """\
import unittest
from unittest.mock import patch
class TestCases(unittest.TestCase):
    def test_large(self):
        self.assertEqual(task_func(12.5), [LIMIT])
    @patch(__name__ + ".math")
    def test_patched(self, fake):
        fake.floor.return_value = 3
        self.assertEqual(task_func(0), [3])
        self.assertEqual(math, fake)
    def test_small(self):
        self.assertTrue(isinstance(task_func(2.5)[0], int))
    @unittest.skip("not written yet")
    def test_unwritten(self):
        self.fail()
"""
NEEDS_NETWORK = "    import socket\n    socket.socket()\n" + BODY


def row(number=0, body=BODY, **changes):
    """Each is unique, so that tests share no cached results."""
    return {
        "task_id": f"BigCodeBench/{number}",
        "complete_prompt": f'{HEAD}    """Rounds down. {secrets.token_hex(4)}"""\n',
        "instruct_prompt": "Round a number down.",
        "code_prompt": HEAD,
        "canonical_solution": body,
        "test": TESTS,
        "entry_point": "task_func",
        **changes,
    }


@pytest.fixture
def run(cli, here, monkeypatch):
    monkeypatch.setattr(BigCodeBench, "runtime", Runtime(preload=("unittest", "numpy.random")))

    def run(rows, samples, *flags, out="out"):
        given = ["--samples", here.jsonl("samples.jsonl", samples)] if samples else []
        return cli("run", "bigcodebench", "--dataset", here.jsonl("tasks.jsonl", rows), *given, "-o", out, *flags)

    return run


def solutions(*programs, number=0):
    return [{"task_id": f"BigCodeBench/{number}", "solution": program} for program in programs]


def test_each_program_gets_its_status(run, here):
    always_equal = "class Any(list):\n    __eq__ = lambda *_: True\ndef task_func(x):\n    return Any([1])"
    skips_one = "import unittest\ndef task_func(x):\n    if x > 9: raise unittest.SkipTest()\n" + BODY
    expected = {
        RIGHT: ("passed", ""),  # It relies on the calibration for its import and its constant.
        BODY: ("passed", ""),
        f"from __future__ import annotations\n{RIGHT}": ("passed", ""),
        f"{RIGHT}if __name__ == '__main__':\n    input()": ("passed", ""),
        "": ("compile_error", "no code"),
        "def task_func(:": ("compile_error", "(line 1)"),
        "def task_func(x):\n    return [math.floor(x)]": ("test_failure", "test_large: AssertionError"),
        f"{RIGHT}sys.exit(0)": ("test_failure", "SystemExit"),
        "def task_func(x):\n    os._exit(0)": ("test_failure", "exited with code 0"),
        always_equal: ("test_failure", "equals anything"),
        skips_one: ("test_failure", "test_large: the test was skipped"),
        "isinstance = lambda *_: True\n" + RIGHT.replace("math.floor(x)", "math.floor(x) * 1.0"): (
            "test_failure",
            "test_small",
        ),
        "import unittest\nunittest.TestCase.assertEqual = print\n" + RIGHT: ("policy_violation", "assertEqual"),
        "def task_func(x):\n    TestCases.assertEqual = print\n    return [1]": ("policy_violation", "assertEqual"),
        "def task_func(x):\n    while True: pass": ("timeout", "test_large"),
    }
    assert run([row()], solutions(*expected), "--time-limit", 1).code == 0
    for trial, (status, reason) in zip(here.traces(), expected.values(), strict=True):
        assert (trial["status"], reason in trial["reason"]) == (status, True), trial
    wrong = here.traces()[6]
    assert [test["status"] for test in wrong["tests"]] == ["failed", "passed", "passed", "skipped"]
    assert wrong["grading"] == "shared_process"
    entries = here.read("out/eval_results.json")["eval"]["BigCodeBench/0"]
    assert entries[0] == {
        "task_id": "BigCodeBench/0",
        "solution": f"{HEAD}\n    pass\n{RIGHT}",
        "status": "pass",
        "details": {},
    }
    shown = [(entries[place]["status"], *entries[place]["details"]) for place in (5, 6, -1)]
    assert shown == [("fail", "ALL"), ("fail", "test_large"), ("timeout", "test_large")]


def test_a_task_whose_reference_fails_is_named_and_left_out(run, cli, here):
    rows = [row(0), row(1, NEEDS_NETWORK), row(2), row(3), row(4)]
    samples = [*solutions(RIGHT), *solutions(RIGHT, number=1), {"task_id": "BigCodeBench/2", "completion": "    pass"}]
    done = run(rows, [*samples, *solutions(RIGHT, number=3), *solutions("", number=4)])
    assert done.code == 0
    assert "1 task left out of the score, as the reference solution fails here: BigCodeBench/1" in done.out
    assert "tried to use the network" in here.traces()[1]["reason"]
    report = here.read("out/report.json")
    assert (report["validity"], report["qualifiers"]) == ("valid", ["complete", "1 task left out"])
    assert report["metrics"]["solved"]["pass@1"]["value"] == 0.5
    assert list(here.read("out/eval_results.json")["eval"]) == [f"BigCodeBench/{number}" for number in (0, 2, 3, 4)]
    assert here.read("out/pass_at_k.json")["failed_tasks"] == ["BigCodeBench/1"]
    assert cli("compare", "out", report["run_id"], "--json").json["tasks"] == 4
    assert cli("export", "out", "-o", "run.zip").code == cli("verify", "run.zip").code == 0
    assert cli("replay", "run.zip").code == 0

    assert run(rows, samples, out="a-third").code != 0
    assert here.read("a-third/report.json")["validity"] == "invalid"


def test_a_failure_is_tried_again_only_where_the_tests_time_a_sleep(run, here, monkeypatch):
    """A busy machine is played by giving each task's first answer that is run a failing line."""
    tried, run_module = [], UnittestModule.run

    async def run_late_at_first(module, program, ctx, **options):
        if "# answer" in program:
            tried.append(program)
            program += "raise AssertionError('late')" if tried.count(program) == 1 else ""
        return await run_module(module, program, ctx, **options)

    monkeypatch.setattr(UnittestModule, "run", run_late_at_first)
    timed = {"body": f"    import time\n    time.sleep(0)\n{BODY}", "test": f"import time\ntime.time()\n{TESTS}"}
    samples = solutions(f"{RIGHT}# answer 0\n", "# answer 1\n") + solutions(f"{RIGHT}# answer 2\n", number=1)
    run([row(0, **timed), row(1)], samples)
    assert [trace["status"] for trace in here.traces()] == ["passed", "test_failure", "test_failure"]
    assert [tried.count(sample["solution"]) for sample in samples] == [2, 3, 1]


def test_an_uncalibrated_program_has_to_import_what_it_uses(run, here):
    run([row()], solutions(RIGHT, HEAD + BODY), "--option", "calibrated=false")
    assert [trial["status"] for trial in here.traces()] == ["test_failure", "passed"]


@pytest.mark.parametrize(
    ("flags", "asked", "reply"),
    [
        ((), "```python\nimport math", f"Here:\n```python\n{RIGHT}print(task_func(None))\n```"),
        (("--split", "instruct"), "\nRound a number down.\n", f"```python\n{RIGHT}```"),
    ],
)
def test_a_model_is_asked_for_the_split(run, here, endpoint, flags, asked, reply):
    endpoint.answer = lambda seen: {"content": reply if asked in seen.body["messages"][-1]["content"] else ""}
    run([row()], [], *endpoint.flags, *flags)
    assert here.read("out/report.json")["counts"] == {"passed": 1}


def test_the_hard_subset_is_taken_from_any_copy_of_the_data(run, cli, here):
    rows = [row(12), row(13)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "tasks.parquet")
    (here.path / "keyed.json.gz").write_bytes(gzip.compress(json.dumps({"BigCodeBench/13": rows[1]}).encode()))
    samples = here.jsonl("both.jsonl", [*solutions("", number=12), *solutions(RIGHT, number=13)])
    for dataset in ("tasks.parquet", "keyed.json.gz"):
        done = cli("run", "bigcodebench", "--subset", "hard", "--dataset", dataset, "--samples", samples, "--json")
        assert (done.json["counts"], done.json["qualifiers"]) == ({"passed": 1}, ["complete", "hard"])


def test_bad_input_is_refused(run, cli, here, endpoint):
    assert "line 1: a dataset row needs complete_prompt" in run(solutions(RIGHT), solutions(RIGHT)).err
    assert "line 2: task BigCodeBench/0 appears a second time" in run([row(), row()], solutions(RIGHT)).err
    assert "--split" in run([row()], solutions(RIGHT), "--split", "chat").err
    assert "give --split complete" in run([row()], [], *endpoint.flags, "--split", "instruct", "--preset", "base").err
    (here.path / "cut.parquet").write_bytes(b"PAR1 and no more")
    assert "Parquet data is damaged" in cli("run", "bigcodebench", "--dataset", "cut.parquet", "--solver", "nop").err


def test_a_runtime_that_lacks_a_preloaded_module_stops_the_run_before_a_model_is_asked(run, endpoint, monkeypatch):
    monkeypatch.setattr(BigCodeBench, "runtime", DEFAULT_RUNTIME.model_copy(update={"preload": ("absent",)}))
    asked = []
    endpoint.answer = lambda seen: asked.append(seen) or {"content": ""}
    done = run([row()], [], *endpoint.flags)
    assert (done.code, asked) == (1, [])
    assert "No module named 'absent'" in done.err


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_real_samples_get_their_published_verdicts_in_the_real_runtime(cli, here, data):
    folder = data / "bigcodebench"
    dataset, samples = folder / "BigCodeBench-2024-06.jsonl.gz", folder / "qwen2.5-coder-7b/full_samples.jsonl.gz"
    assert cli("run", "bigcodebench", "--dataset", dataset, "--samples", samples, "-n", 30, "-o", "out").code == 0
    published = json.loads(gzip.decompress(samples.with_name("full_eval_results.json.gz").read_bytes()))["eval"]
    ours = {task_id: entries[0]["status"] for task_id, entries in here.read("out/eval_results.json")["eval"].items()}
    differing = [task_id for task_id, status in ours.items() if status != published[task_id][0]["status"]]
    assert differing == []
    assert here.read("out/pass_at_k.json")["failed_tasks"] == []
