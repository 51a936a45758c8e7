"""Whole runs of `livecodebench`."""

import gzip
import hashlib
import json
import secrets
import shutil
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from benchmarks.published import GENERATIONS, contradictions, read_generations
from evalplane.adapters.livecodebench import releases
from evalplane.adapters.livecodebench.taskset import extract_like_leaderboard
from evalplane.app.settings import Settings
from evalplane.domain.runs import RunSpec
from evalplane.grading.registry import load_taskset
from testkit.contests import ADD, contest_job, lcb_row
from testkit.support import ROOT, serving

CALLS = {"method": "add", "public": [("1\n2", "[3]")], "private": [("5\n5", "[10]"), ("-1\n1", "[0]")]}
THIRD = [("", "0.333333333333\n")]


def solution(body):
    return f"class Solution:\n    def add(self, a: int, b: int) -> List[int]:\n        {body}\n"


@pytest.fixture
def cache(here, programs, monkeypatch):
    """One of the test's own, which has the programs."""
    path = here.path / "cache"
    path.mkdir()
    for entry in Settings().cache.iterdir():
        if entry.name not in ("datasets", "files", "indexes", "fingerprints"):
            (path / entry.name).symlink_to(entry)
    monkeypatch.setenv("EVALPLANE_CACHE", str(path))
    return path


def test_both_kinds_of_test_by_the_leaderboards_rules(cli, here):
    always_equal = "type('Any', (), {'__eq__': lambda *_: True})()"
    scripts = {
        ADD: "",
        "print(reduce(add, map(int, stdin.read().split())) * pow(1, 2, 3) * bisect.bisect([0], 1))": "",
        "f = lambda n: n and f(n - 1)\nf(40_000)\nstr(10**40_000)\n" + ADD + "sys.exit(1)": "",
        "print(3)": "private test 0: wrong answer on line 1: printed '3', and should print '10'",
        "exit(0)": "public test 0: wrong answer: printed 0 lines, and should print 1 line",
        ADD + "assert a > 0": "private test 1: AssertionError (line 3)",
        ADD + "while a < 0: pass": "private test 1: over the time limit of 0.5 s",
        "": "the answer holds no code",
    }
    calls = {
        solution("print('noise'); return [a + b]"): "",
        solution("return (a + b,)") + "if __name__ == '__main__':\n    input()": "",
        "def add(a, b):\n    return [float(a + b)]": "",
        solution("return [3]"): "private test 0: wrong value",
        solution(f"return [{always_equal}]"): "public test 0: returned something that is not plain data",
        solution("exit(0)"): "public test 0: SystemExit: 0 (line 3)",
        solution(
            "json.loads('')"
        ): "public test 0: JSONDecodeError: Expecting value: line 1 column 1 (char 0) (line 3)",
        "class Solution:\n    pass": "the program does not define Solution.add",
    }
    job = contest_job(here, (lcb_row("1", **CALLS), calls), (lcb_row(), scripts))
    assert cli(*job, "--time-limit", "0.5", "-o", "out").code == 0
    assert [trace["reason"] for trace in here.traces()] == [*calls.values(), *scripts.values()]

    first, second = here.read("out/codegeneration_eval_all.json")
    assert (first["question_id"], first["code_list"], first["pass@1"]) == ("1", list(calls), 3 / 8)
    assert second["graded_list"] == [not reason for reason in scripts.values()]
    metadata = [json.loads(text) for text in second["metadata"]]
    assert [entry.get("error_code") for entry in metadata] == [None, None, None, -2, -2, -4, -3, -4]
    assert (metadata[3]["inputs"], metadata[3]["expected"], metadata[3]["output"]) == ("5 5\n", "10\n", "3\n")

    shown = cli("show", "out", "abc1_a", "--sample", "3").out
    assert "first failing private test (test 0 of 2, counted from 0)" in shown
    assert "  input     5 5\n  expected  10\n  actual    3\n" in shown
    again = cli(*job[:4], "--samples", "out/codegeneration_eval_all.json", "--time-limit", "0.5", "--json").json
    assert again["counts"] == here.read("out/report.json")["counts"]


def test_public_fault_reports(cli, here):
    """Silence after a crash (verl 7853), real streams (lighteval 1255) and long output (SandboxFusion 62)."""
    streams = ["print(sys.stdin.buffer.read().decode())", "print(open(0).read())", "sys.stdout.buffer.write(b'x')"]
    long = json.dumps(list(range(150_000)))
    job = contest_job(
        here,
        (lcb_row("a", [("", "")], []), ["raise ValueError"]),
        (lcb_row("b", [("1", "null")], [], "add"), ["def add(a):\n    raise ValueError"]),
        (lcb_row("c", [("x", "x")], []), streams),
        (lcb_row("d", [], [("", long)]), [f"print(list(range({n})))" for n in (150_000, 149_999)]),
    )
    assert cli(*job, "-o", "out").code == 0
    assert [trace["rewards"]["solved"] for trace in here.traces()] == [0, 0, 1, 1, 1, 1, 0]


def test_a_task_with_no_tests_is_refused(command, here):
    """mlcommons/endpoints 443."""
    done = command(*contest_job(here, (lcb_row(public=[], private=[]), ["pass"])))
    assert (done.code, "line 1 (abc1_a): the task has no tests" in done.err) == (2, True)


def test_float_digits_fail_and_are_named_unless_a_named_tolerance_accepts_them(cli, here):
    """LiveCodeBench 129."""
    programs = ["print(0.333333)", "print(0.333333 if input() else 1)", "print(0.333)", "print('0.3333333333330')"]
    rows = lcb_row("abc315_f", [("a", THIRD[0][1])], [("\n", THIRD[0][1])]), lcb_row("7", [("", "0.3")], [], "f")
    job = contest_job(here, (rows[0], programs), (rows[1], ["f = lambda: 0.1 + 0.2"]))
    strict = cli(*job, "-o", "out").out
    report = here.read("out/report.json")
    notes = {note["kind"]: note["samples"] for note in report["notes"]}
    assert report["counts"]["passed"] == 1
    assert notes["float_digits"] == notes["own_rules_pass"] == {"abc315_f": [0], "7": [0]}
    assert "failed only on float digits" in strict
    assert "float tolerance" not in strict.splitlines()[-1]

    assert "float tolerance 1e-06" in cli(*job, "--float-tolerance", "-o", "usual").out.splitlines()[-1]
    report = here.read("usual/report.json")
    assert (report["counts"]["passed"], report["cached"], report["notes"][-1]["kind"]) == (3, 0, "float_tolerated")
    loose = cli("regrade", "out", "--float-tolerance", "0.001", "--json").json
    assert (loose["counts"]["passed"], loose["options"]) == (4, {"float_tolerance": 0.001})


def test_the_score_by_our_own_rules_stands_beside_the_leaderboards(cli, here):
    fenced = f"```python\n{ADD}```"
    replies = {
        fenced: (1, 1),
        f"{fenced}\nIt prints:\n```\n3\n```": (1, 0),
        f"{ADD}```\nThat solves it.": (1, 0),
        fenced.replace("a + b", "f'{a + b}e0'"): (0, 1),
        f"<think>\n{fenced}\nBut wait": (0, 0),
        fenced.replace("a + b", "a * b"): (0, 0),
    }
    dataset = here.jsonl("tasks.jsonl", [lcb_row()])
    samples = here.jsonl("s.jsonl", [{"task_id": "abc1_a", "completion": reply} for reply in replies])
    done = cli("run", "livecodebench", "--dataset", dataset, "--samples", samples, "--sanitize", "-o", "out")
    assert [(trace["rewards"]["own_rules"], trace["rewards"]["solved"]) for trace in here.traces()] == [
        *replies.values()
    ]
    report = here.read("out/report.json")
    scores = {reward: metrics["pass@1"]["value"] for reward, metrics in report["metrics"].items()}
    assert list(scores.items()) == [("own_rules", pytest.approx(3 / 6)), ("solved", pytest.approx(2 / 6))]
    notes = {note["kind"]: note["samples"] for note in report["notes"]}
    assert notes == {"own_rules_pass": {"abc1_a": [1, 2]}, "own_rules_fail": {"abc1_a": [3]}}
    assert ("33.3" in done.out.splitlines()[-1], "50.0" in done.out) == (True, True)
    assert "printed '3e0', and should print '3'" in cli("show", "out", "abc1_a", "--sample", "3").out
    assert cli("replay", "out").code == 0


def test_the_report_is_broken_down_and_filters_make_a_subset(cli, here):
    job = contest_job(
        here,
        (lcb_row("abc350_c", contest_date="2024-01-31T00:00:00"), [ADD]),
        (lcb_row("b", contest_date="2024-02-01T00:00:00", difficulty="hard", private=[]), ["print(0)"]),
        (lcb_row("3", contest_date="2024-02-03T19:30:00", question_title="find-the-peaks", **CALLS), [solution("1")]),
        (lcb_row("d", contest_date="2024-03-01T00:00:00", difficulty="medium"), [ADD]),
    )
    shown = cli(*job, "-o", "out").out
    report = here.read("out/report.json")
    scores = {
        view: [(name, group["tasks"], round(group["metrics"]["pass@1"]["value"], 2)) for name, group in groups.items()]
        for view, groups in report["breakdown"].items()
    }
    assert scores == {
        "difficulty": [("easy", 2, 0.5), ("medium", 1, 1), ("hard", 1, 0)],
        "platform": [("atcoder", 3, 0.67), ("leetcode", 1, 0)],
        "month": [("2024-01", 1, 1), ("2024-02", 2, 0), ("2024-03", 1, 1)],
        "from_month": [("2024-01", 4, 0.5), ("2024-02", 3, 0.33), ("2024-03", 1, 1)],
    }
    notes = {note["kind"]: note["tasks"] for note in report["notes"]}
    assert notes == {"no_private_tests": ["b"], "errata_several_answers": ["3"], "errata_faulty_tests": ["abc350_c"]}
    assert "public tests only for 1 task" in shown.splitlines()[-1]
    assert all(word in shown for word in ("2024-02", "leetcode", "errata", "abc350_c"))
    assert cli("show", "out").out.endswith(shown)

    filtered = cli(*job, "--start-date", "2024-02-01", "--end-date", "2024-02-03", "--json")
    assert (filtered.json["tasks"], filtered.json["subset"], filtered.json["cached"]) == (2, True, 2)
    assert "give --end-date 2024-02-03T00:00" in filtered.err
    for flags, tasks in [
        (["--end-date", "2024-02-03T00:00"], 2),
        (["--difficulty", "Easy,hard", "--platform", "atcoder"], 2),
        (["--platform", "leetcode", "--platform", "codeforces"], 1),
    ]:
        saved = cli(*job, *flags, "--dry-run").json
        assert (saved["manifest"]["tasks"], saved["manifest"]["limits"]["time"]) == (tasks, 6)
    (here.path / "run.toml").write_text("taskset = 'livecodebench'\n[options]\nstart_date = 2024-02-01")
    assert cli("run", "@", "run.toml", *job[2:], "--platform", "atcoder", "--dry-run").json["manifest"]["tasks"] == 2


@pytest.mark.parametrize(
    ("flags", "samples", "message"),
    [
        (["--release", "v7"], None, "--release should be release_v1 to release_v6"),
        (["--start-date", "01/02/2024"], None, "--start-date should be a date such as"),
        (["--start-date", "2025-01-02", "--end-date", "2025-01-01"], None, "is after --end-date"),
        (["--start-date", "2030-01-01"], None, "no task passes the filters. The dataset has 2 tasks, from 2024-01-06"),
        (["--difficulty", "eazy"], None, "--difficulty: no task has 'eazy'. The dataset has: easy, hard"),
        (["--difficulty", "hard"], None, "holds no samples for the tasks that pass the filters"),
        (["--difficulty", "hard", "--task", "abc1_a"], None, "--task: abc1_a does not pass the filters"),
        (["--float-tolerance", "2"], None, "--float-tolerance should be less than or equal to 0.1"),
        (["--time-factor", "2"], None, "--time-factor does not apply"),
        ([], {"question_id": "z", "code_list": [""]}, "line 1: unknown task id 'z'"),
        ([], {"question_id": ["z"], "code_list": [""]}, "line 1: unknown task id ['z']"),
        ([], {"code_list": [""]}, 'no "question_id" field'),
        ([], {"question_id": "b", "code_list": "x"}, '"code_list" should be a list of strings'),
        ([], {"question_id": "b", "code_list": []}, "the list of samples is empty"),
        ([], {"question_id": "b", "output_list": ["x"]}, "add --sanitize"),
        ([], lcb_row(), "looks like a dataset file"),
    ],
    ids=range(16),
)
def test_bad_options_and_samples(command, here, flags, samples, message):
    job = contest_job(here, (lcb_row(), [ADD]), (lcb_row("b", difficulty="hard"), [ADD]))
    here.jsonl("s.json", [samples or {"question_id": "abc1_a", "code_list": [ADD]}])
    done = command(*job, *flags)
    assert (done.code, message in done.err) == (2, True), done.err


@pytest.mark.parametrize(("given", "seconds"), [({}, 6), ({"time": 1}, 1), ({"memory": "1GiB"}, 6)])
def test_a_limit_that_is_left_open_stays_open_in_a_stored_config(given, seconds):
    spec = RunSpec.from_bytes(RunSpec(taskset="livecodebench", limits=given).to_bytes())
    assert load_taskset(spec.taskset).resolve_limits(spec.limits).time == seconds


def test_another_taskset_refuses_these_options(command):
    assert "--release is not an option of starter" in command("run", "starter", "--release", "v6").err
    assert "--release is not an option of stdio" in command("run", "stdio", "--release", "v6").err


def test_samples_are_matched_by_id_in_every_form(cli, here):
    job = contest_job(here, (lcb_row("10"), []), (lcb_row("9", [("", "9")], []), []))[:4]
    upstream = [{"question_id": 9, "code_list": ["print(9)"]}, {"question_id": "10", "code_list": [ADD]}]
    (here.path / "upstream.json").write_text(json.dumps([*upstream, {"question_id": "z", "code_list": [""]}], indent=4))
    here.jsonl("ours.jsonl", [{"task_id": "9", "solution": "print(9)"}, {"task_id": "10", "completion": ADD}])
    for name, code in (("9", "print(9)"), ("10", ADD)):
        (here.path / "folder" / name).mkdir(parents=True)
        (here.path / "folder" / name / "0.py").write_text(code)
    forms = [["upstream.json", "--skip-unknown"], ["ours.jsonl"], ["folder"]]
    reports = [cli(*job, "--samples", *form, "--json").json for form in forms]
    assert [report["counts"] for report in reports] == [{"passed": 2}] * 3
    assert len({report["manifest_digest"] for report in reports}) == 1


def test_a_model_is_asked_in_upstreams_layout_and_its_last_block_is_graded(cli, here, endpoint):
    def answer(seen):
        code = solution("return [a + b]") if "def add" in seen.text else ADD
        return {"content": f"{code}\n### Question" if "prompt" in seen.body else f"```\n1/0\n```\n```python\n{code}```"}

    endpoint.answer = answer
    rows = lcb_row(), lcb_row("1", **CALLS)
    job = ["run", "livecodebench", "--dataset", here.jsonl("tasks.jsonl", rows), *endpoint.flags, "-c", "1", "--json"]
    assert cli(*job).json["counts"] == cli(*job, "--preset", "base").json["counts"] == {"passed": 2}
    script, call = sorted(endpoint.seen[:2], key=lambda seen: "def add" in seen.text)
    assert script.text.startswith(f"### Question:\n{rows[0]['question_content']}\n\n### Format: Write a program")
    assert f"```python\n{rows[1]['starter_code']}\n```\n\n### Answer:" in call.text
    assert (call.body["temperature"], call.body["top_p"], call.body.get("max_tokens")) == (0.2, 0.95, None)
    assert not any("5 5" in seen.text or "{if" in seen.text for seen in endpoint.seen)


def test_a_test_that_cannot_be_read_is_not_held_against_the_answer(cli, here):
    rows = [lcb_row(name, **CALLS | {"private": [pair]}) for name, pair in (("a", ("{", "1")), ("b", ("1\n1", "{")))]
    assert cli(*contest_job(here, *((row, [solution("return [3]")]) for row in rows)), "-o", "out").code == 1
    assert [(trial["status"], "JSON" in trial["reason"]) for trial in here.traces()] == [("infra_error", True)] * 2


def test_workers_need_neither_the_dataset_nor_its_index(cli, here, cache):
    text = secrets.token_hex(50_000)
    job = contest_job(here, (lcb_row(public=[], private=[(text, text)]), ["print(input())", "print(input()[1:])"]))
    assert cli(*job, "-o", "out").code == 0
    (here.path / "tasks.jsonl").unlink()
    shutil.rmtree(cache / "files")
    assert cli("regrade", "out", "--no-cache", "--json").json["counts"] == {"passed": 1, "test_failure": 1}


def test_a_release_is_fetched_checked_and_labelled(cli, here, cache, monkeypatch):
    served = [here.jsonl(download.name, [lcb_row(download.name)]) for download in releases.FILES]
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in served]
    with serving(partial(SimpleHTTPRequestHandler, directory=here.path)) as url:
        monkeypatch.setenv("EVALPLANE_DATASET_MIRROR", url)
        assert (
            f"does not have SHA-256 {releases.FILES[5].sha256}" in cli("fetch", "livecodebench", "--release", "v6").err
        )
        monkeypatch.setattr(
            releases, "FILES", [replace(f, sha256=d) for f, d in zip(releases.FILES, digests, strict=True)]
        )
        assert cli("fetch", "livecodebench", "--release", "v5_v6").code == 0
    job = ["run", "livecodebench", "--solver", "nop", "--offline", "--dry-run"]
    assert cli(*job, "--release", "v6").json["manifest"]["dataset"]["version"] == "v6"
    assert "test.jsonl is not in" in cli(*job).err
    assert cli("fetch", "livecodebench", "--dataset", here.path).code == 0
    assert cli(*job).json["manifest"] == cli(*job, "--dataset", here.path).json["manifest"]
    assert cli(*job).json["manifest"]["dataset"]["version"] == "release_v6"


def test_validate_has_no_reference_to_try_and_says_so(cli, here, data):
    dataset = ["livecodebench", "--dataset", data / "livecodebench/problems-full.jsonl.gz"]
    done = cli("validate", *dataset)
    assert (done.code, "4/4 tasks are valid (nop fails; no reference to try for 4 tasks" in done.out) == (0, True)
    assert "1873_A has no reference solution" in cli("run", *dataset, "--solver", "reference").err


@pytest.mark.parametrize("name", GENERATIONS)
@pytest.mark.long
def test_published_verdicts_are_not_contradicted(cli, here, data, name):
    folder = data / "livecodebench"
    published = read_generations(folder, name)
    for entry in published:
        assert extract_like_leaderboard(entry["output_list"][0], continues_prompt=False) == entry["code_list"][0]
    job = ["run", "livecodebench", "--samples", folder / f"{name}.json.gz", "--dataset"]
    assert cli(*job, folder / "problems-public-tests.jsonl.gz", "--time-limit", 2, "-o", "out").code == 0
    assert here.read("out/report.json")["qualifiers"] == ["public tests only"]
    rows = map(json.loads, gzip.decompress((folder / "problems-public-tests.jsonl.gz").read_bytes()).splitlines())
    # The limit here is short, to spare time. The benchmark holds the slow programs against the real one.
    quick = [entry for entry in published if json.loads(entry["metadata"][0]).get("execution time", 0) < 2]
    manual = (ROOT / "docs/design/upstream.md").read_text()
    assert [
        conflict for conflict in contradictions(quick, rows, here.traces()) if f"`{conflict.task_id}`" not in manual
    ] == []

    assert cli(*job, folder / "problems-full.jsonl.gz", "--skip-unknown", "-o", "full").code == 0
    verdicts = {entry["question_id"]: entry["graded_list"][0] for entry in published}
    assert [trial["status"] == "passed" for trial in here.traces("full")] == [
        verdicts[trial["task_id"]] for trial in here.traces("full")
    ]
