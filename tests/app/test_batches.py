"""Prompts that are written to a batch file, answered elsewhere, and read back."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalplane
from evalplane.app.batch_ids import BatchId, BatchStamp, task_key
from testkit.batches import FAILURES, answered, chat_result, read_lines, reply_by_seed, result
from testkit.support import DOUBLE, task_row

RIGHT = f"```python\n{DOUBLE}```"


@pytest.fixture
def job(here):
    return ["starter", "--dataset", here.jsonl("tasks.jsonl", [task_row(f"Own/{n}") for n in range(3)])]


def write_prompts(cli, here, *arguments):
    done = cli("prompts", *arguments, "-m", "scripted", "-o", "prompts.jsonl")
    assert done.code == 0, done.err
    return read_lines(here.path / "prompts.jsonl")


@pytest.mark.parametrize(("preset", "per_request"), [("chat", 1), ("base", 1), ("chat", 6)])
def test_shuffled_results_with_failures_give_the_live_runs_verdicts(cli, here, endpoint, job, preset, per_request):
    endpoint.answer, job = reply_by_seed, [*job, "-r", "20"]
    live = cli("run", *job, "--preset", preset, *endpoint.flags, "--no-stream", "-o", "live", "--json").json
    sent = sorted(json.dumps(seen.body, sort_keys=True) for seen in endpoint.seen)
    lines = write_prompts(cli, here, *job, "--preset", preset, "--samples-per-request", per_request)
    if per_request == 1:
        assert sorted(json.dumps(line["body"], sort_keys=True) for line in lines) == sent
    random.Random(0).shuffle(lines)
    failed = [fail(line["custom_id"]) for fail, line in zip(FAILURES, lines[1:], strict=False) if per_request == 1]
    endpoint.seen.clear()
    results = failed + [answered(line, endpoint) for line in lines[1 + len(failed) :]]  # The first has no line.
    random.Random(1).shuffle(results)

    done = cli("run", *job[:3], "--samples", here.jsonl("results.jsonl", results), "-o", "out", "--json")
    report, missing = done.json, lines[0]["body"].get("n", 1) + len(failed)
    assert (done.code, report["validity"], report["counts"]["infra_error"]) == (1, "partial", missing)
    assert f"{missing} of 60 trials have no reply" in done.err
    for ours, theirs in zip(here.traces(), here.traces("live"), strict=True):
        if ours["status"] != "infra_error":
            assert [ours[key] for key in ("task_id", "sample", "status", "reason", "rewards")] == [
                theirs[key] for key in ("task_id", "sample", "status", "reason", "rewards")
            ]
            assert {**ours["answer"], "calls": None} == {**theirs["answer"], "calls": None}
    assert len(live["counts"]) == 3
    use = report["model"]
    assert (use["input_tokens"] + use["output_tokens"], use["calls"]) == (endpoint.tokens, len(results))
    models = [here.read(f"{name}/run.json")["manifest"]["solver"]["model"] for name in ("out", "live")]
    assert models[0] == {**models[1], "name": "scripted-1"}
    if failed:
        reasons = {trace["reason"] for trace in here.traces() if trace["status"] == "infra_error"}
        assert len(reasons) == 5 and "the batch's request failed: HTTP 400: the prompt is too long" in reasons
        assert len(read_lines(here.path / "out/samples.jsonl")) == 60 - missing


def test_a_batchs_run_verifies_replays_and_keeps_its_holes_in_a_regrade(cli, here, job):
    first, second, _ = (line["custom_id"] for line in write_prompts(cli, here, *job))
    here.jsonl("results.jsonl", [chat_result(first, RIGHT), FAILURES[0](second)])
    prices = ["--input-price", "1", "--output-price", "2"]
    report = cli("run", *job, "--samples", "results.jsonl", *prices, "-o", "out", "--json").json
    assert (report["counts"], report["model"]["cost"]) == ({"passed": 1, "infra_error": 2}, 50e-6)
    assert cli("export", "out", "-o", "run.zip").code == 0
    assert [cli("verify", "run.zip").code, cli("replay", "run.zip").code] == [0, 0]
    for again in (["regrade", "run.zip"], ["resume", "out", "--retry-errors"]):
        assert cli(*again, "--json").json["counts"] == report["counts"]


def test_anthropics_results_give_usage_and_finish_reasons(cli, here, job):
    from anthropic.types.messages import MessageBatchIndividualResponse

    flags = ["--api", "messages", "--max-tokens", "99"]
    assert "give --max-tokens" in cli("prompts", *job, "-m", "claude", *flags[:2]).err
    lines = write_prompts(cli, here, *job, *flags, "-r", "2")
    assert lines[0]["params"].keys() == {"model", "system", "messages", "max_tokens", "temperature"}

    def succeeded(text, stop_reason):
        content = [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": text}]
        message = {"id": "m", "type": "message", "role": "assistant", "model": "claude-x", "content": content}
        usage = {"input_tokens": 7, "cache_read_input_tokens": 3, "output_tokens": 5, "service_tier": "batch"}
        return {"type": "succeeded", "message": {**message, "stop_reason": stop_reason, "usage": usage}}

    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    endings = [succeeded(RIGHT, "end_turn"), succeeded("def f(", "max_tokens"), succeeded("No.", "refusal")]
    endings += [{"type": "errored", "error": error}, {"type": "expired"}, {"type": "canceled"}]
    rows = [{"custom_id": line["custom_id"], "result": ending} for line, ending in zip(lines, endings, strict=True)]
    rows = [MessageBatchIndividualResponse.model_validate(row).model_dump(mode="json") for row in rows]
    done = cli("run", *job, "--samples", here.jsonl("results.jsonl", rows), "-o", "out", "--json")
    assert (done.json["model"]["input_tokens"], done.json["model"]["output_tokens"]) == (30, 15)
    assert (done.json["flags"], done.json["counts"]["infra_error"]) == ({"cut_off": 1, "refused": 1}, 3)
    assert "Overloaded" in here.traces()[3]["reason"] and here.traces()[0]["status"] == "passed"
    assert "the manifest names no model or sampling" in done.err
    cli("run", *job, *flags, "--samples", "results.jsonl", "-o", "named")
    model, (call,) = (
        here.read("named/run.json")["manifest"]["solver"]["model"],
        here.traces("named")[0]["answer"]["calls"],
    )
    assert (model["temperature"], model["top_p"], call["not_sent"]) == (0.8, None, ["seed"])
    assert call["request"] == lines[0]["params"] | {"model": "claude-x"}


@pytest.mark.parametrize("given", [{"top_p"}, {"temperature"}, {"temperature", "top_p"}])
def test_claude_is_sent_both_a_temperature_and_top_p_only_if_the_user_gives_both(command, here, job, given):
    flags = [f"--{name.replace('_', '-')}=0.5" for name in given]
    line, *_ = write_prompts(command, here, *job, "--api", "messages", "--max-tokens", "99", "-r", "2", *flags)
    assert line["params"].keys() & {"temperature", "top_p"} == given


def test_a_folder_may_hold_the_prompts_the_errors_and_a_retry(cli, here, job):
    lines = write_prompts(cli, here, *job)
    (here.path / "batch").mkdir()
    here.jsonl("batch/0-prompts.jsonl", lines)
    here.jsonl("batch/output.jsonl", [chat_result(line["custom_id"], RIGHT) for line in lines])
    here.jsonl("batch/z-errors.jsonl", [FAILURES[1](lines[0]["custom_id"])])
    report = cli("run", *job, "--samples", "batch", "--json").json
    assert (report["counts"], report["model"]["faults"]) == ({"passed": 3}, {"server_error": 1})


def test_ids_that_name_the_task_need_no_prompts_command(cli, here, job):
    completion = {"choices": [{"index": index, "text": f"    return {2 + index} * x", "finish_reason": "stop"} for index in (1, 0)]}  # fmt: skip
    rows = [FAILURES[0]("Own_1-7"), result("Own/1-2", completion), result("Own/0", completion)]
    cli("run", *job, "--samples", here.jsonl("results.jsonl", rows), "-o", "out")
    statuses = ["passed", "test_failure", "passed", "test_failure", "infra_error"]
    assert [trace["status"] for trace in here.traces()] == statuses


def test_a_cut_off_draft_is_no_answer_where_the_template_opens_the_reasoning(cli, here, job):
    rows = [chat_result("Own/0", f"Perhaps\n{RIGHT}\nBut", "length"), chat_result("Own/1", f"So.\n</think>\n{RIGHT}")]
    cli("run", *job, "--samples", here.jsonl("results.jsonl", rows), "-o", "out")
    assert [trace["status"] for trace in here.traces()] == ["compile_error", "passed"]


def test_results_that_do_not_fit_the_command_are_refused(cli, here, job):
    def refusal(rows, *flags):
        done = cli("run", *job, "--samples", here.jsonl("results.jsonl", rows), "--dry-run", *flags)
        assert done.code == 2
        return done.err

    def results(*flags):
        return [chat_result(line["custom_id"], RIGHT) for line in write_prompts(cli, here, *job, *flags)]

    rows, chosen = results(), ["--task", "Own/1", "--task", "Own/2"]
    assert "line 4: a second reply to the request that" in refusal([*rows, rows[0]])
    assert "line 2: is from a batch with other tasks or settings" in refusal([rows[0], results("--seed", "1")[1]])
    assert "line 2: a reply of 'b'" in refusal([rows[0], chat_result(rows[1]["custom_id"], RIGHT, model="b")])
    assert "its prompts had other stop strings" in refusal(results("--stop", "END"))
    assert "has lines for 1 of the 2 tasks" in refusal(results(*chosen)[:1])
    assert cli("run", *job, "--samples", "results.jsonl", *chosen, "--dry-run").json["manifest"]["trials"] == 2
    assert "no request succeeded" in refusal([FAILURES[0](rows[0]["custom_id"])])
    assert "It holds only prompts" in refusal(read_lines(here.path / "prompts.jsonl"))
    assert "the custom_id 'request-1' names no task" in refusal([chat_result("request-1", RIGHT)])
    assert "need a model" in refusal([{"task_id": "Own/0", "solution": DOUBLE}], "--temperature", "1")
    here.jsonl("tasks.jsonl", [task_row(f"Own/{n}") for n in range(3)])
    assert "line 1: answers another prompt than Own/0 has here" in refusal(rows)
    for name in ("tasks.jsonl", "results.jsonl"):
        assert "would be replaced" in cli("prompts", *job, "-m", "m", "-o", name).err


def test_a_suites_row_of_results_takes_the_settings_that_its_prompts_had(cli, here, job):
    lines = write_prompts(cli, here, *job, "--stop", "END")
    here.jsonl("results.jsonl", [chat_result(line["custom_id"], f"{RIGHT}END\n```\nf = 0\n```") for line in lines])
    row = {"samples": "results.jsonl", "generation": {"stop": ["END"]}}
    suite = {"models": {"m": row}, "tasksets": {"starter": {"dataset": "tasks.jsonl"}}}
    assert evalplane.evaluate_suite(suite).score("m").value == 1


def test_a_taskset_of_ones_own_goes_through_a_batch(cli, here):
    (here.path / "echo.py").write_text(
        "import evalplane as ep\n"
        "class Word(ep.TaskData):\n    word: str\n"
        "class Echo(ep.Taskset[Word]):\n"
        "    def tasks(self): return [Word(word='up'), Word(word='down')]\n"
        "    def prompt(self, task): return task.word\n"
        "    @ep.reward\n"
        "    def same(self, trial): return float(trial.text == trial.task.word)\n"
    )
    lines = write_prompts(cli, here, "./echo.py")
    assert [line["body"]["messages"] for line in lines] == [
        [{"role": "user", "content": word}] for word in ("up", "down")
    ]
    here.jsonl("results.jsonl", [chat_result(line["custom_id"], "up") for line in lines])
    cli("run", "./echo.py", "--samples", "results.jsonl", "-o", "out")
    assert [trace["rewards"]["reward"] for trace in here.traces()] == [1, 0]


@given(
    st.text("aZ9/-_ é\n", min_size=1, max_size=80), st.integers(1, 2_000_000), st.integers(1, 2_000_000), st.booleans()
)
def test_an_id_suits_every_service_and_reads_back(task_id, repeats, tasks, is_base):
    batch_id = BatchId(
        task_key(task_id), "00ff", repeats - 1, BatchStamp(repeats, tasks, is_base, "abcd", "0123", "456789")
    )
    assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", batch_id.text(task_id))
    assert BatchId.parse(batch_id.text(task_id)) == batch_id


def test_prompts_says_that_it_takes_no_suite(cli, here):
    (here.path / "suite.toml").write_text("[tasksets.starter]\n")
    for words, cause in [(["code"], "code is a suite"), (["@", "suite.toml"], "is a suite's file")]:
        done = cli("prompts", *words, "-m", "m")
        assert (done.code, done.out, cause in done.err) == (2, "", True)
