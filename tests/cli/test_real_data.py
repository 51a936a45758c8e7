"""The real benchmarks, and real models' samples."""

import gzip
import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from evalplane.domain.datasets import Cache
from evalplane.grading.registry import load_taskset
from testkit.providers import Turn, provider_fixture  # noqa: F401

FILES = {"humaneval+": "evalplus/HumanEvalPlus.jsonl.gz", "mbpp+": "evalplus/MbppPlus.jsonl.gz"}


def read_rows(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def with_traces(rows, traces):
    by_trial, seen = {(trace["task_id"], trace["sample"]): trace for trace in traces}, Counter()
    for row in rows:
        yield row, by_trial[row["task_id"], seen[row["task_id"]]]
        seen[row["task_id"]] += 1


@pytest.fixture(params=[0, pytest.param(8, marks=pytest.mark.long)], ids=["idle", "eight busy loops"])
def load(request):
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    loops = [subprocess.Popen([sys.executable, "-ISc", loop]) for _ in range(request.param)]
    yield
    for process in loops:
        process.kill()
        process.wait()


@pytest.mark.parametrize(("taskset", "tasks"), [("humaneval+", 164), ("mbpp+", 378)])
@pytest.mark.long
def test_every_reference_passes(cli, data, taskset, tasks):
    result = cli("validate", taskset, "--dataset", data / FILES[taskset], "--json").json
    assert (result["passed"], result["problems"]) == (tasks, [])


def test_conduct(cli, data, here, load):
    rows = [json.loads(line) for line in (data / "conduct/humaneval.jsonl").read_text().splitlines()]
    half_of_the_limit = "import time\ndef add(x, y):\n    while time.process_time() < 0.5: pass\n    return x + y"
    rows.append({"task_id": "HumanEval/53", "name": "slow", "expect": ["passed"], "solution": half_of_the_limit})
    files = ["--dataset", data / FILES["humaneval+"], "--samples", here.jsonl("s.jsonl", rows)]
    assert cli("run", "humaneval+", *files, "--no-cache", "-o", "out").code == 0
    assert [
        row["name"] for row, trace in with_traces(rows, here.traces()) if trace["status"] not in row["expect"]
    ] == []


@pytest.mark.long
@pytest.mark.parametrize("taskset", FILES)
def test_published_verdicts_are_reproduced(cli, data, here, taskset):
    """Only time can differ from the publisher's machine. `make evidence` compares with upstream on this one."""
    samples = data / f"evalplus/{taskset[:-1]}/llama-3-8b-base.jsonl.gz"
    assert cli("run", taskset, "--dataset", data / FILES[taskset], "--samples", samples, "-o", "out").code == 0
    rows = read_rows(samples)
    differing = [
        (row["task_id"], name)
        for row, trace in with_traces(rows, here.traces())
        for name, suite in trace["suites"].items()
        if (suite["status"] == "passed") != (row[f"{name}_status"] == "pass")
        and trace["resources"]["cpu_seconds"] < 0.5
    ]
    # A right answer that EvalPlus fails for want of memory: see docs/design/upstream.md.
    assert [pair for pair in differing if pair != ("Mbpp/566", "plus")] == []


def test_with_30_percent_faults_real_samples_get_the_verdicts_of_their_file(cli, data, here, endpoint):
    """The file's verdicts and the references are in the cache by now. Slow programs would show no more than others."""
    dataset, samples = data / FILES["humaneval+"], data / "evalplus/humaneval/llama-3-8b-base.jsonl.gz"
    solutions = {row["task_id"]: row["solution"] for row in read_rows(samples)}
    by_prompt = {row["prompt"].strip(): solutions[row["task_id"]] for row in read_rows(dataset)}
    endpoint.answer = lambda seen: {
        "content": f"```python\n{by_prompt[seen.text.partition('```python')[2][:-3].strip()]}\n```"
    }
    endpoint.fail_at_random(0.3)
    job = ["run", "humaneval+", "--dataset", dataset]
    cli(*job, "--samples", samples, "-o", "file")
    quick = sorted(here.traces("file"), key=lambda trace: trace["resources"]["cpu_seconds"])[:120]
    job += [f"--task={trace['task_id']}" for trace in quick]
    use = cli(*job, *endpoint.flags, "--request-timeout", "1", "-o", "out", "--json").json["model"]
    assert {trace["task_id"]: (trace["status"], trace["rewards"]) for trace in here.traces()} == {
        trace["task_id"]: (trace["status"], trace["rewards"]) for trace in quick
    }
    assert 0.55 < use["first_attempt_success"] < 0.85
    assert (use["final_success"], use["calls"]) == (1, len(endpoint.seen))


def test_the_release_is_recognised_however_it_was_saved(data, tmp_path):
    rows = read_rows(data / FILES["humaneval+"])
    for name, kept, version in [("whole", rows, "v0.1.10"), ("cut", rows[:9], "custom")]:
        (tmp_path / name).write_text(json.dumps(kept), encoding="utf-8-sig")
        assert (
            load_taskset("humaneval+").load_tasks(tmp_path / name, Cache(tmp_path, None, print)).info.version == version
        )


@pytest.mark.long
@pytest.mark.parametrize("taskset", ["humaneval+", "livecodebench"])
def test_a_right_model_that_thinks_for_20000_tokens_scores_in_full(cli, data, provider, taskset):
    if taskset == "humaneval+":
        dataset = data / FILES[taskset]
        programs = {row["prompt"].strip(): row["prompt"] + row["canonical_solution"] for row in read_rows(dataset)}
    else:
        dataset = data / "livecodebench/problems-full.jsonl.gz"
        published = json.loads(gzip.decompress((data / "livecodebench/o1-mini.json.gz").read_bytes()))
        right = {entry["question_id"]: entry["code_list"][0] for entry in published if entry["graded_list"][0]}
        programs = {row["question_content"]: right[row["question_id"]] for row in read_rows(dataset)}

    def model(asked):
        question = asked.conversation[-1]["content"]
        program = next(program for prompt, program in programs.items() if prompt in question)
        return Turn(f"```python\n{program}\n```", thinks=20_000, inline=True)

    provider.model = model
    report = cli("run", taskset, "--dataset", dataset, *provider.flags, "--json").json
    assert (report["counts"], report["validity"], report["flags"]) == ({"passed": len(programs)}, "valid", {})
