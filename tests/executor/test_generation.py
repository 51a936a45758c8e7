"""Runs that ask a model: what is sent, what is stored, and what the endpoint's faults do."""

import json
import shutil
import threading
import time

import pytest

from testkit.endpoint import FAULTS
from testkit.support import DOUBLE, finish, packs, start, wait_for

KEY = "sk-test-0123456789"


def error(status, message, code=None):
    return status, {"error": {"message": message, "code": code}}


def test_a_chat_run_stores_all_that_was_said_and_grades_it(cli, here, endpoint):
    endpoint.answer = lambda seen: {"reasoning": "Twice x.", "content": f"Here:\n```python\n{DOUBLE}```"}
    flags = ["--extra-body", '{"top_k": 5, "top_p": null}', "--input-price", "1", "--output-price", "3", "-o", "out"]
    report = cli(*here.model_job(endpoint, 2), "-r", "3", *flags, "--json").json
    assert (report["counts"], report["warnings"]) == ({"passed": 6}, [])
    body = endpoint.seen[0].body
    assert [message["role"] for message in body["messages"]] == ["system", "user"]
    assert (body["temperature"], body["top_k"], "max_tokens" in body, "top_p" in body) == (0.8, 5, False, False)
    assert len({seen.body["seed"] for seen in endpoint.seen}) == len(endpoint.seen) == 6

    (call,) = here.traces()[0]["answer"]["calls"]
    assert call["request"] in [seen.body for seen in endpoint.seen]
    assert [call["reply"][key] for key in ("reasoning", "finish_reason", "model")] == ["Twice x.", "stop", "scripted-1"]
    use = report["model"]
    assert use["input_tokens"] + use["output_tokens"] == endpoint.tokens
    assert use["cost"] == pytest.approx((use["input_tokens"] + 3 * use["output_tokens"]) / 1e6)
    samples = (here.path / "out/samples.jsonl").read_text().splitlines()
    assert (len(samples), json.loads(samples[0])) == (6, {"task_id": "Own/0", "solution": DOUBLE.strip()})
    assert "reasoning:\n  Twice x." in cli("show", "out", "Own/0").out
    assert "127.0.0.1" not in json.dumps(here.read("out/run.json")["manifest"])


def test_a_base_model_continues_the_prompt_up_to_a_stop_string(cli, here, endpoint):
    endpoint.answer = lambda seen: {"content": "    return 2 * x\n\nprint(f(", "finish_reason": "length"}
    report = cli(*here.model_job(endpoint, 1), "--preset", "base", "--no-stream", "-o", "out", "--json").json
    body = endpoint.seen[0].body
    assert (body["prompt"].endswith("def f(x):\n"), len(body["stop"]), body["temperature"]) == (True, 4, 0)
    assert (body["max_tokens"], body["top_p"]) == (768, 0.95)
    assert (report["counts"], report["flags"], "stream" in body) == ({"passed": 1}, {}, False)


def test_the_template_can_be_replaced_and_is_in_the_manifest(cli, here, endpoint, monkeypatch):
    (here.path / "prompt.txt").write_text("Write {entry_point} {not a field}:\r\n{prompt}", "utf-8-sig", newline="")
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url + "/chat/completions/")
    job = here.model_job(endpoint, 1)[:-2]
    assert cli(*job, "--prompt-template", "prompt.txt", "--system", "", "-o", "out").code == 0
    (message,) = endpoint.seen[0].body["messages"]
    assert message["content"].startswith("Write f {not a field}:\n# ")
    assert here.read("out/run.json")["manifest"]["solver"]["model"]["template"].endswith("\n{prompt}")
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert cli("run", "@", "out", "--json").json["manifest_digest"] == here.read("out/report.json")["manifest_digest"]
    assert endpoint.seen[1].body == endpoint.seen[0].body


def test_cut_off_and_empty_replies_are_graded_flagged_and_counted(cli, here, endpoint):
    replies = [
        {"content": None, "finish_reason": "length"},
        {"content": DOUBLE, "finish_reason": "length"},
        {"content": ""},
    ]
    endpoint.answer = lambda seen: replies.pop()
    done = cli(*here.model_job(endpoint, 3), "-o", "out")
    report = here.read("out/report.json")
    assert (done.code, report["counts"], report["flags"]) == (
        0,
        {"passed": 1, "compile_error": 2},
        {"cut_off": 2, "empty": 2},
    )
    assert "warning: 3 of 3 replies were cut off" in done.out


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_every_kind_of_fault_is_retried_and_lowers_no_score(cli, here, endpoint, stream):
    faults, failed = list(FAULTS), set()
    endpoint.script = lambda seen: None if seen.trial in failed else failed.add(seen.trial) or faults.pop()
    report = cli(*here.model_job(endpoint, len(FAULTS)), stream, "--request-timeout", "1", "--json").json
    use = report["model"]
    assert report["counts"] == {"passed": len(FAULTS)}
    assert (use["first_attempt_success"], use["final_success"], use["retries_per_trial"]) == (0, 1, 1)
    causes = {"rate_limited": 2, "server_error": 3, "timeout": 1, "disconnect": 2, "malformed": 2, "error_in_reply": 3}
    assert use["faults"] == {**causes, "broken_off": 1}
    assert use["input_tokens"] + use["output_tokens"] >= endpoint.tokens


def test_retry_after_holds_back_every_request(cli, here, endpoint):
    endpoint.script = lambda seen: (*error(429, "slow down"), {"Retry-After": "1"}) if len(endpoint.seen) == 1 else None
    assert cli(*here.model_job(endpoint, 3), "-c", "1").code == 0
    assert endpoint.seen[1].at - endpoint.seen[0].at >= 1


@pytest.mark.parametrize(
    "refusal",
    [
        error(401, f"Incorrect API key provided: {KEY}", "invalid_api_key"),
        error(404, "The model does not exist"),
        error(429, "You exceeded your current quota", "insufficient_quota"),
        error(400, "scripted is not a valid model ID"),
        (*error(307, "moved"), {"Location": "/elsewhere"}),
        (*error(429, "come back tomorrow"), {"Retry-After": "86400"}),
    ],
    ids=lambda refusal: str(refusal[0]),
)
def test_what_needs_a_person_stops_the_run_and_resume_goes_on(cli, here, endpoint, monkeypatch, refusal):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    endpoint.script = lambda seen: refusal
    done = cli(*here.model_job(endpoint, 10), "-r", "3", "-c", "4", "-o", "out")
    assert (done.code, refusal[1]["error"]["message"].replace(KEY, "[key]") in done.err) == (1, True)
    assert (here.read("out/report.json")["pending"], len(endpoint.seen) < 30) == (30, True)
    endpoint.script = lambda seen: None
    assert cli("resume", "out", "--json").json["counts"] == {"passed": 30}


def test_an_unreachable_url_stops_the_run_and_resume_follows_the_model_to_a_new_address(
    cli, here, endpoint, other_endpoint
):
    endpoint.down()
    done = cli(*here.model_job(endpoint, 4), "--model-revision", "step-1", "-o", "out")
    assert (done.code, "cannot connect" in done.err) == (1, True)
    assert cli("resume", "out", "--base-url", other_endpoint.url, "--model-revision", "step-1", "-c", "2").code == 0
    assert here.read("out/run.json")["endpoint"]["base_url"] == other_endpoint.url


def test_another_model_at_the_address_is_refused(cli, here, endpoint):
    endpoint.script = lambda seen: error(402, "no credit") if len(endpoint.seen) == 3 else None
    cli(*here.model_job(endpoint, 5), "-c", "1", "-o", "out")
    kept = len(here.traces())
    endpoint.model = "scripted-2"
    done = cli("resume", "out")
    assert (done.code, "now answers as 'scripted-2'" in done.err, len(here.traces())) == (1, True, kept)
    endpoint.model = "scripted-1"
    assert cli("resume", "out").code == 0
    assert {trace["answer"]["calls"][0]["reply"]["model"] for trace in here.traces()} == {"scripted-1"}


@pytest.mark.parametrize("outage", ["refuses connections", "answers 502"])
def test_an_outage_pauses_the_run_and_spends_no_retries(cli, here, endpoint, outage):
    def go_down_for_a_while():
        wait_for(lambda: len(endpoint.seen) > 10)
        endpoint.script = lambda seen: "502 html"
        if outage == "refuses connections":
            endpoint.down()
        time.sleep(3)
        endpoint.script = lambda seen: None
        if outage == "refuses connections":
            endpoint.up()

    endpoint.latency = 0.05
    trouble = threading.Thread(target=go_down_for_a_while)
    trouble.start()
    done = cli(*here.model_job(endpoint, 10), "-r", "4", "-c", "4", "--max-retries", "2", "--json")
    trouble.join()
    assert done.json["counts"] == {"passed": 40}
    assert "is not answering, so the run waits" in done.err
    assert done.json["model"]["calls"] < 80


def test_wait_for_endpoint_covers_a_loading_server_and_has_an_end(cli, here, endpoint):
    endpoint.script = lambda seen: error(503, "Loading model")
    job = [*here.model_job(endpoint, 1), "--max-retries", "0", "-o", "out"]
    done = cli(*job, "--wait-for-endpoint", "0.5s")
    assert (done.code, "Loading model" in done.err, here.traces()) == (1, True, [])
    loaded = len(endpoint.seen) + 4
    endpoint.script = lambda seen: error(503, "Loading model") if len(endpoint.seen) < loaded else None
    assert cli(*job, "--continue", "--wait-for-endpoint", "1m").code == 0


@pytest.mark.parametrize(
    ("failure", "calls"), [(error(504, "timed out"), 3), (error(400, "too long", "context_length_exceeded"), 1)]
)
@pytest.mark.long
def test_retry_errors_asks_again_only_for_the_trials_that_failed(cli, here, endpoint, failure, calls):
    job = here.model_job(endpoint, 12)
    unlucky = json.loads((here.path / "tasks.jsonl").read_text().splitlines()[0])["prompt"].strip()
    endpoint.script = lambda seen: failure if unlucky in seen.text else None
    done = cli(*job, "--max-retries", "2", "-o", "out", "--json")
    assert (done.code, done.json["counts"], len(endpoint.seen)) == (1, {"passed": 11, "infra_error": 1}, 11 + calls)
    assert cli("regrade", "out", "--json").json["counts"] == {"passed": 11, "infra_error": 1}
    assert cli("resume", "out", "--retry-errors").code == 1
    endpoint.script = lambda seen: None
    assert cli("resume", "out").code == 1
    assert cli("resume", "out", "--retry-errors").code == 0
    assert ([trace["status"] for trace in here.traces()], len(endpoint.seen)) == (["passed"] * 12, 12 + 2 * calls)
    assert cli("runs", "--json").json[1]["counts"] == {"passed": 12}


def test_an_endpoint_that_starts_to_reject_everything_stops_the_run(cli, here, endpoint):
    endpoint.script = lambda seen: error(400, "context is now smaller") if len(endpoint.seen) > 5 else None
    done = cli(*here.model_job(endpoint, 40), "-c", "1", "--json")
    assert (done.code, "context is now smaller" in done.err, done.json["counts"]) == (1, True, {"passed": 5})


def test_tasks_that_always_fail_are_not_taken_for_an_outage_when_they_are_all_that_is_left(cli, here, endpoint):
    job = [*here.model_job(endpoint, 12), "--max-retries", "3", "-o", "out"]
    unlucky = [json.loads(line)["prompt"].strip() for line in (here.path / "tasks.jsonl").read_text().splitlines()[:3]]
    endpoint.script = lambda seen: error(500, "no") if any(prompt in seen.text for prompt in unlucky) else None
    job += ["--wait-for-endpoint", "10s"]
    for arguments in (job, ["resume", "out", "--retry-errors"]):
        assert cli(*arguments, "--json").json["counts"] == {"passed": 9, "infra_error": 3}


@pytest.mark.parametrize("key", ["placeholder", "12345678"])
def test_a_key_that_is_a_plain_word_or_number_does_not_change_an_answer(cli, here, endpoint, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    endpoint.answer = lambda seen: {"content": "def f(placeholder):\n    return (12345678 % 4) * placeholder"}
    assert cli(*here.model_job(endpoint, 1), "--json").json["counts"] == {"passed": 1}


def test_a_model_that_wants_the_newer_name_for_the_cap_gets_it(cli, here, endpoint):
    message = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    )
    endpoint.script = lambda seen: error(400, message) if "max_tokens" in seen.body else None
    assert cli(*here.model_job(endpoint, 3), "--max-tokens", 768).code == 0
    assert endpoint.seen[-1].body["max_completion_tokens"] == 768


def test_the_key_goes_to_the_endpoint_and_nowhere_else(cli, here, endpoint, storage, monkeypatch):
    monkeypatch.setenv("MY_KEY", f" {KEY}\n")
    snooping = "import os\ndef f(x):\n    return dict(os.environ)"
    endpoint.answer = lambda seen: {"content": f"{snooping}  # {seen.headers['Authorization']}"}
    endpoint.script = lambda seen: error(500, f"bad luck, {KEY}") if len(endpoint.seen) == 1 else None
    done = cli(*here.model_job(endpoint, 1), "--api-key-env", "MY_KEY", "-o", "out", "--json")
    assert endpoint.seen[0].headers["Authorization"] == f"Bearer {KEY}"
    everything = [done.out, done.err, *(path.read_text() for path in (here.path / "out").iterdir())]
    everything += [storage.objects.read(key).decode() for key in packs(storage, done.json["run_id"])]
    for table in ("runs", "attempts", "results", "model_calls", "spending"):
        everything += storage.database.run(
            lambda connection, name=table: connection.execute(f"TABLE {name}").fetchall()
        )
    assert "bad luck, [key]" in str(everything)
    assert KEY not in str(everything)


@pytest.mark.parametrize("moment", [20, 45, 70])
@pytest.mark.long
def test_after_a_kill_only_requests_in_flight_are_repeated(cli, here, endpoint, moment):
    endpoint.latency = 0.05
    command = start(*here.model_job(endpoint, 4), "-r", "25", "-c", "4", "-o", "out")
    wait_for(lambda: len(endpoint.seen) >= moment)
    command.kill()
    finish(command)
    assert cli("resume", "out", "--json").json["counts"] == {"passed": 100}
    assert len({seen.trial for seen in endpoint.seen}) == 100
    assert len(endpoint.seen) <= 100 + 4


def test_regrade_makes_a_new_run_with_no_model_call(cli, here, endpoint):
    endpoint.answer = lambda seen: {
        "content": "```python\nimport time\ndef f(x):\n    time.sleep(0.3)\n    return 2 * x\n```"
    }
    first = cli(*here.model_job(endpoint, 2), "--label", "a=b", "-o", "out", "--json").json
    endpoint.down()
    tasks = [json.loads(line) for line in (here.path / "tasks.jsonl").read_text().splitlines()]
    (here.path / "tasks.jsonl").unlink()

    again = cli("regrade", "out", "-o", "again", "--json").json
    assert (again["counts"], again["labels"], again["run_id"] != first["run_id"]) == ({"passed": 2}, {"a": "b"}, True)
    assert here.read("again/run.json")["manifest"]["solver"]["run_manifest_digest"] == first["manifest_digest"]
    assert here.traces("again")[0]["answer"] == here.traces()[0]["answer"]
    assert cli("run", "@", "again", "--json").json["manifest_digest"] == again["manifest_digest"]
    assert cli("regrade", "out", "--time-limit", "0.1", "--json").json["counts"] == {"timeout": 2}
    assert cli("regrade", "out", "--no-sanitize", "-n", "1", "--json").json["counts"] == {"compile_error": 1}
    here.jsonl("harder.jsonl", [{**task, "canonical_solution": "    return 3 * x\n"} for task in tasks])
    assert cli("regrade", "out", "--dataset", "harder.jsonl", "--json").json["counts"] == {"test_failure": 2}
    cli("delete", "out")
    assert cli("show", "again", "--json").json["validity"] == "valid"


def test_a_runs_own_samples_file_in_its_folder_is_left_alone(cli, here):
    job = here.job([DOUBLE, DOUBLE])
    original = (here.path / "s.jsonl").read_text()
    shutil.move("s.jsonl", "samples.jsonl")
    assert cli(*job[:-1], "samples.jsonl", "-r", "1", "-o", ".").code == 0
    assert (here.path / "samples.jsonl").read_text() == original


def test_it_is_left_alone_after_the_folder_has_moved(cli, here):
    job = here.job([DOUBLE, DOUBLE])
    original = (here.path / "s.jsonl").read_text()
    (here.path / "out").mkdir()
    shutil.move("s.jsonl", "out/samples.jsonl")
    assert cli(*job[:-1], "out/samples.jsonl", "-r", "1", "-o", "out").code == 0
    shutil.move("out", "moved")
    for _ in range(2):
        assert cli("resume", "moved").code == 0
        assert (here.path / "moved/samples.jsonl").read_text() == original
