"""What servers send, read without a server."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.domain.models import TokenUsage, ToolCall
from evalplane.domain.urls import proxy_for
from evalplane.executor.gateway.faults import Fault, Remedy, from_body, from_status, retry_after
from evalplane.executor.gateway.replies import ReplyReader


def read(body, piece=10**9):
    reader = ReplyReader(lambda text: text.replace("sk-secret", "[key]"))
    for at in range(0, len(body), piece):
        reader.feed(body[at : at + piece])
    return reader.finish()


def whole(message, finish="stop", **fields):
    return json.dumps({"choices": [{"message": message, "finish_reason": finish}], **fields}).encode()


def stream(*deltas, end="\n\n"):
    events = [
        {"choices": [{"delta": delta, "finish_reason": "stop" if delta is deltas[-1] else None}]} for delta in deltas
    ]
    return "".join(f": ping{end}data: {json.dumps(event, ensure_ascii=False)}{end}" for event in events).encode()


@given(st.lists(st.text(), min_size=1), st.integers(1, 60), st.sampled_from(["\n\n", "\r\n\r\n", "\n"]))
def test_a_stream_gives_its_text_however_it_is_cut(parts, piece, end):
    assert read(stream(*({"content": part} for part in parts), end=end), piece).content == "".join(parts)


anything = st.recursive(
    st.none() | st.integers() | st.sampled_from(["stop", "", "text"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["content", "text", "type", "tool_calls", "function", "index", "error"]), inner
        )
    ),
    max_leaves=6,
)


@given(anything, anything, anything)
def test_any_json_is_a_reply_or_a_fault(message, finish, usage):
    for body in (whole(message, finish, usage=usage), stream(message), json.dumps(message).encode()):
        try:
            assert read(body).finish_reason == "stop"
        except Fault as fault:
            assert fault.cause in ("malformed", "broken_off", "error_in_reply")


def test_tool_calls_are_joined_from_their_pieces():
    first = {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "bash", "arguments": '{"c'}}]}
    second = {"tool_calls": [{"index": 1, "id": "b", "function": {"name": "edit", "arguments": {"x": 1}}}]}
    third = {"tool_calls": [{"index": 0, "function": {"arguments": '": 1}'}}]}
    reply = read(stream(first, second, third))
    assert reply.tool_calls == (
        ToolCall(id="a", name="bash", arguments='{"c": 1}'),
        ToolCall(id="b", name="edit", arguments='{"x": 1}'),
    )
    assert reply.flags == ()


@pytest.mark.parametrize(
    "names", [{"index": 0, "id": "{}"}, {"id": "{}"}, {"id": ""}], ids=["one index", "none", "no id"]
)
def test_whole_calls_stay_apart_where_the_server_does_not_number_them(names):
    calls = [{**names, "id": names["id"].format(n), "function": {"name": "f", "arguments": {"n": n}}} for n in (1, 2)]
    reply = read(stream(*({"tool_calls": [call]} for call in calls)))
    assert [call.arguments for call in reply.tool_calls] == ['{"n": 1}', '{"n": 2}']


def test_a_name_that_is_repeated_with_each_piece_starts_no_new_call():
    pieces = [{"index": 0, "id": name, "function": {"name": "f", "arguments": part}} for name, part in ("a{", "b}")]
    assert [call.arguments for call in read(stream(*({"tool_calls": [piece]} for piece in pieces))).tool_calls] == [
        "{}"
    ]


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (400, "invalid_request_error", "Your credit balance is too low to access the Anthropic API."),
        (400, "invalid_request_error", "You have reached your specified workspace API usage limits."),
        (429, "rate_limit_exceeded", "Request too large for m on tokens per min (TPM): Limit 30000, Requested 40000."),
    ],
    ids=range(3),
)
def test_a_limit_of_the_account_stops_the_run_and_is_never_an_agents_failure(status, kind, message):
    assert from_status(status, {"error": {"type": kind, "message": message}}, {}).remedy is Remedy.STOP


@pytest.mark.parametrize(
    ("body", "content", "reasoning", "flags"),
    [
        (whole({"content": None, "reasoning": "hm"}, "length"), None, "hm", ("cut_off", "empty")),
        (whole({"content": "", "reasoning_content": "hm"}), "", "hm", ("empty",)),
        (whole({"content": None, "refusal": "No."}), None, None, ("empty", "refused")),
        (whole({"content": [{"type": "text", "text": "a"}, {"type": "image"}]}), "a", None, ()),
        (b'\n\n{"choices": [{"text": "a", "finish_reason": "length"}]}', "a", None, ("cut_off",)),
        (stream({"content": "sk-se"}, {"content": "cret"}), "[key]", None, ()),
    ],
    ids=range(6),
)
def test_dialects(body, content, reasoning, flags):
    reply = read(body)
    assert (reply.content, reply.reasoning, reply.flags) == (content, reasoning, flags)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>",
        b'data: {"error": {"code": 400}}\n',
        b'data: {"error": {"code": 500, "type": "server_error", "message": "Context size has been exceeded."}}\n',
        whole(None),
        whole({"content": "a"}, None),
        whole({"content": "a"}, "abort"),
    ],
)
def test_what_is_not_a_whole_answer_is_never_graded(body):
    with pytest.raises(Fault) as fault:
        read(body)
    assert fault.value.remedy is Remedy.RETRY


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 10}, TokenUsage(input_tokens=3, output_tokens=7)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens": 3, "completion_tokens": -4}, None),
        ({"prompt_tokens": 3}, None),
    ],
)
def test_usage_is_taken_only_when_it_makes_sense(usage, expected):
    assert read(whole({"content": "a"}, usage=usage)).usage == expected


@pytest.mark.parametrize(
    ("status", "body", "remedy"),
    [
        (429, {"error": {"code": "rate_limit_exceeded", "message": "m"}}, Remedy.RETRY),
        (429, {"error": {"code": "insufficient_quota", "message": "m"}}, Remedy.STOP),
        (402, {"error": {"code": 402, "message": "m"}}, Remedy.STOP),
        (404, {"object": "error", "message": "m", "code": 404}, Remedy.STOP),
        (400, [{"error": {"code": "model_not_found", "message": "m"}}], Remedy.STOP),
        (400, {"error": {"code": "context_length_exceeded", "message": "m"}}, Remedy.GIVE_UP),
        (422, {"detail": "m"}, Remedy.GIVE_UP),
        (408, "m", Remedy.RETRY),
        (503, {"error": "m"}, Remedy.RETRY),
    ],
)
def test_classification(status, body, remedy):
    fault = from_status(status, body, {})
    assert (fault.remedy, str(fault).startswith(f"HTTP {status}: m")) == (remedy, True)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After-Ms": "250", "Retry-After": "1"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT", "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 30),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT"}, 0),
        ({"Retry-After": "nan"}, 0),
        ({"Retry-After": "soon"}, 0),
    ],
)
def test_retry_after(headers, seconds):
    assert retry_after(headers) == seconds


def test_a_proxy_needs_no_scheme_and_is_not_for_loopback(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128"), monkeypatch.setenv("no_proxy", "near.invalid")
    found = [proxy_for(f"https://{host}/v1") for host in ("far.invalid", "near.invalid", "localhost")]
    assert found == ["http://proxy.invalid:3128", None, None]


def test_sglangs_words_for_a_long_prompt_are_known_in_a_stream_too():
    body = {"error": {"message": "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."}}
    assert from_status(400, body, {}).is_too_long
    assert from_body(body).is_too_long


@pytest.mark.parametrize(
    ("choice", "ending"),
    [
        ({"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}, "malformed_function_call"),
        ({"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}, "malformed_function_call"),
        ({"finish_reason": "content_filter: RECITATION"}, "content_filter"),
        ({"finish_reason": "length"}, "length"),
    ],
)
def test_geminis_endings_are_the_models_outcome_even_without_a_message(choice, ending):
    reply = read(json.dumps({"choices": [choice]}).encode())
    assert (reply.finish_reason, "empty" in reply.flags) == (ending, True)


def test_thinking_parts_are_reasoning_and_go_back_as_parts():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "a"}]
    reply = read(whole({"content": parts}))
    assert (reply.content, reply.reasoning, reply.provider_fields) == ("a", "hm", {"content": parts})
