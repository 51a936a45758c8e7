"""Whole runs of `stdio`."""

import json
import re

from testkit.contests import ADD, contest_job, stdio_row
from testkit.support import ROOT

SPLIT = "n = int(input())\nprint(1, n - 1)\n"
CHECKER = """
def check(input, expected, output):
    a, b = map(int, output.split())
    return a + b == int(input), f"they add up to {a + b}\\x1b"
"""


def split_row(task_id="split", **changes):
    return stdio_row(task_id, [(str(n), None) for n in range(2, 15)], **{"checker": CHECKER, **changes})


def test_a_program_gets_a_plain_interpreter_and_the_tasks_own_time(cli, here):
    slow = "import time\ntime.sleep(0.5)\n" + ADD
    job = contest_job(
        here, (stdio_row(), [ADD, ADD + "exit(1)", "print(floor(3.5))"]), (stdio_row("quick", time_limit=0.1), [slow])
    )
    assert cli(*job, "-o", "out").code == 0
    assert [trace["reason"] for trace in here.traces()] == [
        "",
        "stdio test 0: exited with code 1",
        "stdio test 0: NameError: name 'floor' is not defined (line 1)",
        "stdio test 0: over the time limit of 0.1 s",
    ]
    assert here.read("out/report.json")["breakdown"] == {}


def test_sanitize_keeps_a_solution_that_is_plain_code(cli, here):
    given = [{"solution": ADD}, {"solution": f"Here:\n```python\n{ADD}\n```"}, {"completion": ADD}]
    job = contest_job(here, (row := stdio_row(), []))
    here.jsonl("s.json", [{"task_id": row["task_id"], **fields} for fields in given])
    assert cli(*job, "--sanitize", "-o", "out").code == 0
    assert [trace["status"] for trace in here.traces()] == ["passed"] * 3


def test_words_and_integers_compare_as_text_and_decimals_within_a_tolerance(cli, here):
    job = contest_job(
        here,
        (stdio_row("bits", [("", "0011\n")]), ["print('0011')", "print(11)"]),
        (stdio_row("ten", [("", "10\n")]), ["print('1e1')", "print(10.0)"]),
        (stdio_row("thirds", [("3", "1\n"), ("1", "0.333333333\n")]), ["print(int(input()) / 3)", "print(1)"]),
    )
    assert cli(*job, "-o", "out").code == 0
    assert [trace["rewards"] for trace in here.traces()] == [{"solved": reward} for reward in (1, 0, 0, 0, 1, 0)]
    assert cli(*job, "--float-tolerance", "0", "--json").json["counts"]["passed"] == 1


def test_text_that_windows_saved_gives_the_clean_result(cli, here):
    program = "print(len(input()), input() == 'yes')"
    tests = [("\ufeffab\r\nyes\r\n", "\ufeff2 True\r\n")]
    checker = "def check(input, expected, output):\n    return output == expected and '\\r' not in input"
    rows = stdio_row("a", tests, solution="\ufeff" + program), stdio_row("b", tests, solution=program, checker=checker)
    job = contest_job(here, *((row, [program, "\ufeff" + program]) for row in rows))
    assert cli(*job, "--json").json["counts"] == {"passed": 4}
    assert cli(*job[:4], "--solver", "reference", "--json").json["counts"] == {"passed": 2}


def test_a_package_that_the_tasks_solution_needs_is_not_the_models_fault(cli, here):
    needy = "import no_such_package\n" + ADD
    job = contest_job(here, (stdio_row(solution=needy), [needy, "import made_up\n" + ADD, ADD]))
    cli(*job, "-o", "out")
    assert [trace["status"] for trace in here.traces()] == ["infra_error", "test_failure", "passed"]
    assert "the task's solution needs no_such_package" in here.traces()[0]["reason"]


def test_a_checker_decides_even_with_one_box(cli, here):
    programs = {
        SPLIT: "",
        "print(0, input())": "",
        "print(1, min(int(input()), 12) - 1)": "stdio test 11: the checker rejects the output: they add up to 12\\x1b",
        SPLIT + "assert n != 7": "stdio test 5: AssertionError (line 3)",
        "n = int(input())\nassert n < 7\nprint(n == 5 and 1 or 0, n)": "stdio test 3: the checker rejects the output: they add up to 6\\x1b",
    }
    assert cli(*contest_job(here, (split_row(), programs)), "-c", "1", "-o", "out").code == 0
    assert [trace["reason"] for trace in here.traces()] == list(programs.values())


def test_a_common_checker_travels_as_text_and_yields_to_a_problems_own(cli, here):
    path = here.path / "check.py"
    path.write_text(CHECKER)
    rows = split_row("common", checker=None), split_row("own", checker="check = lambda *_: False")
    job = contest_job(here, *((row, [SPLIT]) for row in rows))
    assert '"input" and "output"' in cli(*job).err
    assert cli(*job, "--checker", path, "-o", "out").code == 0
    assert [trace["status"] for trace in here.traces()] == ["passed", "test_failure"]
    assert here.read("out/run.json")["manifest"]["options"] == {"checker": CHECKER}
    path.write_text("check = lambda *_: False")
    assert cli("regrade", "out", "--checker", path, "--json").json["counts"] == {"test_failure": 2}
    (here.path / "run.toml").write_text("taskset = 'stdio'\n[options]\nchecker = 'check.py'")
    assert "should be Python source, and not a path" in cli("run", "@", "run.toml", *job[2:]).err


def test_a_checker_that_breaks_gives_no_verdict(cli, here):
    rows = split_row("raises"), split_row("says", checker="check = lambda *_: 'no'")
    assert cli(*contest_job(here, *((row, ["print('x')"]) for row in rows)), "-o", "out").code == 1
    (raises, says) = here.traces()
    assert (raises["status"], says["status"]) == ("infra_error", "infra_error")
    assert "the checker broke on test 0: ValueError" in raises["reason"]
    assert "the checker returned 'no' on test 0" in says["reason"]


def test_validate_finds_a_wrong_reference_and_a_checker_that_accepts_empty_output(cli, here):
    rows = [
        stdio_row("sound", solution=ADD),
        stdio_row("unsolved"),
        stdio_row("wrong", solution="print(3)"),
        split_row("lax", solution=SPLIT, checker="check = lambda *_: True"),
    ]
    result = cli("validate", "stdio", "--dataset", here.jsonl("tasks.jsonl", rows), "--json").json
    assert [(problem["task_id"], problem["solver"]) for problem in result["problems"]] == [
        ("wrong", "reference"),
        ("lax", "nop"),
    ]
    assert (result["tasks"], result["passed"], result["without_reference"]) == (4, 2, 1)


def test_the_example_in_the_manual_is_valid(cli, here):
    rows = map(json.loads, re.findall(r"```json\n(.*?)```", (ROOT / "docs/how-to/stdio.md").read_text(), re.DOTALL))
    done = cli("validate", "stdio", "--dataset", here.jsonl("tasks.jsonl", rows))
    assert (done.code, done.out) == (0, "stdio: 2/2 tasks are valid (the reference passes and nop fails)\n")
