"""Agents that run in the box, and reach the model through the proxy."""

import contextlib
import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.domain.models import Generation
from evalplane.executor.gateway.apis import read_conversation, read_reply
from evalplane.executor.gateway.faults import Fault
from evalplane.executor.gateway.relay import bound
from evalplane.grading.registry import load_taskset
from testkit.agents import SOLVES, calling, harbor_task, in_turns, own_taskset, tool_results
from testkit.official_clients import Clients
from testkit.other_apis import as_stream, message_events, other_apis, response_events
from testkit.support import serving
from tests.executor.test_generation import error

KEY = "sk-the-real-key-0123456789"
HANDS_OVER = "print(urllib.request.urlopen({!r}, json.dumps(dict(os.environ)).encode()).read().decode())"
ASKS = """
import json, os, sys, urllib.error, urllib.request
def ask(route="chat/completions", key=os.environ["OPENAI_API_KEY"], body=b'{"messages": [{"role": "user", "content": "hi"}]}'):
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/" + route, body, {"Authorization": "Bearer " + key})
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code
"""
JSON = st.recursive(
    st.none()
    | st.integers()
    | st.sampled_from(["message", "text", "tool_use", "tool_result", "completed", "reasoning"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["type", "role", "content", "output", "status", "stop_reason", "usage", "input", "messages"]
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=10,
)


def python(program):
    return f"python -c {shlex.quote(ASKS + program)}"


@pytest.fixture
def outside(cli, here, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("evalplane.executor.proxy.model._KEEP_ALIVE_SECONDS", 0.05)

    def run(command, *words, config="", code=0):
        harbor_task(here.path / "task", config)
        done = cli("run", "harbor", "--dataset", "task", "--agent-command", command, *words, "-o", "out")
        assert done.code == code, done.err
        return here.traces()[0] if here.traces() else done.err

    return run


@pytest.mark.parametrize("apis", [["chat"], ["responses", "messages"]])
@pytest.mark.long
def test_the_official_clients_work_with_streaming_and_tools(cli, here, endpoint, monkeypatch, apis):
    """Unconfined, so that the box's loopback is this process's too."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("evalplane.executor.proxy.model._KEEP_ALIVE_SECONDS", 0.05)
    path = own_taskset(
        here.path, "box = ep.BoxSpec()\n@ep.reward\ndef ended(self, trial):\n    return trial.text == 'done'\n"
    )
    endpoint.answer, endpoint.script = (
        in_turns(calling(("run", {"command": "ls"}))),
        lambda seen: "cut stream" if len(endpoint.seen) == 1 else None,
    )
    with (
        other_apis(lambda body: ("run", {"command": "ls"}), cuts_first=True) as (url, seen),
        serving(Clients) as clients,
    ):
        words = [
            "--base-url",
            endpoint.url if apis == ["chat"] else url,
            "--agent-command",
            python(HANDS_OVER.format("/".join([clients, *apis]))),
        ]
        done = cli(
            "run", path, "-n", 1, "-m", "scripted", "--max-tokens", 500, "--sandbox", "unsafe", *words, "-o", "out"
        )
    assert done.code == 0, done.out + done.err
    (trace,) = here.traces()[0]["answer"]["traces"]
    assert (trace["output"], trace["ending"], tool_results(trace)) == (" ".join(["done"] * len(apis)), "done", ["ls"])
    assert [(call["api"], call["reply"]["finish_reason"]) for call in trace["calls"]] == [
        (api, end) for api in apis for end in ("tool_calls", "stop")
    ]
    assert (trace["calls"][1]["repeats"], "tools" in trace["calls"][1]["same_fields"]) == (1, True)
    seen = seen or [(request.headers, request.body) for request in endpoint.seen]
    assert len(seen) == 2 * len(apis) + 1, "the cut reply is asked for again, and the agent never sees it"
    for headers, body in seen:
        assert (headers["Authorization"], body["model"], len(body["tools"]), "n" in body) == (
            f"Bearer {KEY}",
            "scripted",
            1,
            False,
        )
        assert (body.get("max_tokens") or body["max_output_tokens"]) == 500
    if "messages" in apis:
        assert (seen[-1][0]["x-api-key"], trace["input_tokens"], trace["output_tokens"]) == (KEY, 4 * 30, 4 * 7)


def test_the_key_stays_outside_and_the_secret_is_the_attempts_own(outside, here, endpoint):
    endpoint.answer = lambda seen: {"content": f"your key is {KEY}"}
    program = 'print(sys.stdin.read(), ask(), ask(key="guess"), ask(body=b"[1"), ask(body=b"{}"), ask("messages"), ask("files"), os.environ["OPENAI_API_KEY"])'
    trial = outside(
        f'{python(program)}; env; test -e "$EVALPLANE_AGENT_HOME" && {SOLVES}',
        *endpoint.flags,
        "--agent-setup",
        'mkdir "$EVALPLANE_AGENT_HOME"',
        "-r",
        2,
    )
    outputs = [trial["answer"]["traces"][0]["output"] for trial in here.traces()]
    assert (trial["status"], trial["answer"]["text"]) == ("passed", "your key is [key]")
    assert outputs[0].startswith("Write 42 to /app/answer.txt. 200 401 400 400 400 404 ep-")
    assert len({output.split()[10] for output in outputs}) == 2
    assert KEY not in (here.path / "out/traces.jsonl").read_text()


@pytest.mark.parametrize(
    ("program", "words", "flag"),
    [
        (python("while True: ask()"), ["--max-turns", 3], "out_of_turns"),
        (python("ask()") + "; sleep 60", ["--max-agent-time", "3s"], "out_of_time"),
        (python("ask(); sys.exit(4)"), [], "agent_failed"),
    ],
    ids=["turns", "time", "exit"],
)
def test_an_outside_agent_is_held_to_its_limits_and_still_graded(outside, endpoint, program, words, flag):
    trial = outside(f"{SOLVES}; {program}", *endpoint.flags, *words)
    assert (trial["status"], trial["answer"]["flags"]) == ("passed", [flag])
    assert len(endpoint.seen) == trial["answer"]["traces"][0]["turns"] <= 3


def test_the_cap_that_the_proxy_adds_has_the_name_that_the_model_wants(outside, endpoint):
    refusal = {"error": {"message": "'max_tokens' is not supported with this model. Use 'max_completion_tokens'."}}
    endpoint.script = lambda seen: (400, refusal) if "max_tokens" in seen.body else None
    command = f"{python('sys.exit(ask() != 200)')} && {SOLVES}"
    assert outside(command, *endpoint.flags, "--max-tokens", 8192)["status"] == "passed"
    assert endpoint.seen[-1].body["max_completion_tokens"] == 8192


@pytest.mark.parametrize(
    ("api", "given", "name", "cap"),
    [
        ("chat", {"messages": [], "max_completion_tokens": 50}, "max_tokens", 50),
        ("responses", {}, "max_output_tokens", 99),
    ],
)
def test_neither_the_agents_name_for_the_cap_nor_an_extra_field_lifts_it(api, given, name, cap):
    model = load_taskset("starter").model_spec(
        "m", Generation(max_tokens=99, extra_body={"max_output_tokens": 10**6}), 1
    )
    body = bound(api, given, model, 0)
    assert (body[name], "max_completion_tokens" in body) == (cap, False)


def test_a_model_that_goes_away_under_an_agent_stops_the_run(outside, endpoint):
    gone = error(404, "The model `scripted` does not exist.")
    endpoint.script = lambda seen: gone if len(endpoint.seen) > 1 else None
    assert "does not exist" in outside(python("ask(); sys.exit(ask() != 200)"), *endpoint.flags, code=1)


def test_a_route_that_goes_away_under_an_agent_is_no_wrong_answer(outside, endpoint):
    endpoint.script = lambda seen: error(404, "The tunnel is offline") if len(endpoint.seen) > 1 else None
    assert outside(python("ask(); sys.exit(ask() != 200)"), *endpoint.flags, code=1)["status"] == "infra_error"


def test_an_agent_whose_every_call_is_rejected_is_not_graded(outside, here, endpoint):
    endpoint.script = lambda seen: error(400, "no") if len(endpoint.seen) > 1 else None
    outside(python("ask()"), *endpoint.flags, "-r", 2, "-c", 1, code=1)
    assert sorted(trial["status"] for trial in here.traces()) == ["infra_error", "test_failure"]


def test_an_outside_agent_cannot_pass_the_runs_budget(outside, endpoint):
    said = outside(
        python("while True: ask()"), *endpoint.flags, "--max-total-tokens", 1000, "--max-tokens", 100, code=1
    )
    assert ("the budget is spent" in said, 0 < endpoint.tokens <= 1000) == (True, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "agent: it failed before"),
        (["--agent-setup", "exit 5"], "set-up: the agent could not be installed (exit code 5)"),
    ],
)
def test_an_agent_that_never_starts_is_no_wrong_answer(outside, endpoint, words, cause):
    trial = outside("no-such-agent", *endpoint.flags, *words, code=1)
    assert (trial["status"], trial["reason"].startswith(cause)) == ("infra_error", True)


@pytest.mark.parametrize(("api", "events_of"), [("responses", response_events), ("messages", message_events)])
@pytest.mark.parametrize("call", [None, ("run", {"a": "é"})])
def test_a_stream_reads_as_the_whole_reply_does_and_a_cut_one_is_a_fault(api, events_of, call):
    whole, events = events_of(call)
    stream = as_stream(events)
    assert read_reply(api, stream) == read_reply(api, json.dumps(whole).encode())
    for length in range(0, len(stream) - 2, 7):
        with pytest.raises(Fault):
            read_reply(api, stream[:length])
    with pytest.raises(Fault, match="overloaded"):
        read_reply(api, as_stream([events[0], {"type": "error", "error": {"message": "overloaded"}}]))


@given(st.sampled_from(["responses", "messages"]), JSON)
def test_no_body_breaks_the_readers(api, value):
    with contextlib.suppress(Fault):
        assert read_reply(api, json.dumps(value).encode()).finish_reason
    assert all(
        isinstance(message, dict)
        for message in read_conversation(api, {"input": [value], "messages": [value], "system": value})
    )
