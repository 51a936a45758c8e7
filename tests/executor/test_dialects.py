"""The built-in agent in each API, and the reasoning that it hands back between tool calls."""

from itertools import pairwise

import anthropic
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from evalplane.executor.gateway.dialects import write_request
from testkit.agents import EXAMPLES, tool_results
from testkit.providers import (
    Refusal,
    Turn,
    chat_call,
    counting_job,
    message_blocks,
    provider_fixture,  # noqa: F401
    response_items,
    thought,
)
from tests.executor.test_replies import read, stream

CALL = ("count", {"up_to": 3})
THINKS_AND_CALLS = Turn("", thinks=2000, call=CALL)
SIGNATURE = {"extra_content": {"google": {"thought_signature": "CpcHAdHtim9"}}}
ENCRYPTED = {"type": "reasoning.encrypted", "data": "gAAAA", "index": 1}


def detail(text, **fields):
    return {"type": "reasoning.text", "text": text, "index": 0, "format": "anthropic-claude-v1", **fields}


def calls_once(first):
    return lambda asked: first if len(asked.conversation) == 1 else Turn("done")


@pytest.mark.parametrize(
    ("deltas", "handed_back"),
    [
        # DeepSeek's guide to thinking mode: `reasoning_content` has to come back after a tool call.
        ([{"reasoning_content": "Co"}, {"reasoning_content": "unt."}], {"reasoning_content": "Count."}),
        ([{"reasoning_content": ""}], {"reasoning_content": ""}),
        # vLLM and Ollama (openai/openai.go) read the field that they send.
        ([{"reasoning": "Co"}, {"reasoning": "unt."}], {"reasoning": "Count."}),
        ([{"content": "<think>Count.</think>\n"}], {"content": "<think>Count.</think>\n"}),
        # OpenRouter's `ChatStreamingMessageChunk`: the details come in pieces, and go back whole.
        (
            [
                {"reasoning": "Co", "reasoning_details": [detail("Co")]},
                {"reasoning": "unt.", "reasoning_details": [detail("unt.")]},
                {"reasoning_details": [detail("", signature="EqQB"), ENCRYPTED]},
            ],
            {"reasoning": "Count.", "reasoning_details": [detail("Count.", signature="EqQB"), ENCRYPTED]},
        ),
    ],
    ids=["DeepSeek", "DeepSeek without a thought", "vLLM", "inline", "OpenRouter"],
)
def test_reasoning_goes_back_in_the_field_that_it_came_in(cli, here, provider, deltas, handed_back):
    provider.model = calls_once(Turn(deltas=[*deltas, {"tool_calls": [chat_call(*CALL)]}], call=CALL))
    assert cli(*counting_job(here, provider), "--json").json["counts"] == {"passed": 1}
    sent = provider.asked[1].conversation[1]
    assert sent == {"role": "assistant", "content": "", "tool_calls": sent["tool_calls"], **handed_back}
    kept = here.traces()[0]["answer"]["traces"][0]["messages"][1]
    assert (kept["content"], kept.get("reasoning", "Count.")) == ("", "Count.")


def test_geminis_thought_signature_goes_back_with_its_call(cli, here, provider):
    """The refusal is the one in github.com/JetBrains/koog/issues/1148."""

    def model(asked):
        if len(asked.conversation) == 1:
            return Turn(deltas=[{"tool_calls": [chat_call(*CALL, **SIGNATURE)]}], ending="stop")
        if not SIGNATURE.items() <= asked.conversation[1]["tool_calls"][0].items():
            raise Refusal("Function call is missing a thought_signature in functionCall parts.")
        return Turn("done")

    provider.model = model
    assert cli(*counting_job(here, provider), "--json").json["counts"] == {"passed": 1}


def test_a_server_that_refuses_its_own_reasoning_gets_none_and_the_trace_says_so(cli, here, provider):
    def model(asked):
        if any("reasoning_content" in message for message in asked.conversation):
            raise Refusal("'messages.1': property 'reasoning_content' is unsupported")
        return calls_once(THINKS_AND_CALLS)(asked)

    provider.model = model
    assert cli(*counting_job(here, provider), "--json").json["counts"] == {"passed": 1}
    assert here.traces()[0]["answer"]["traces"][0]["not_sent"] == ["earlier reasoning"]


@pytest.mark.parametrize("streaming", ["--stream", pytest.param("--no-stream", marks=pytest.mark.long)])
def test_responses_gets_its_reasoning_items_back(cli, here, provider, streaming):
    """openai/types/responses/response_reasoning_item_param.py says to."""
    provider.model = calls_once(THINKS_AND_CALLS)
    flags = ["--api", "responses", streaming, "--extra-body", '{"reasoning_effort": "high"}']
    assert cli(*counting_job(here, provider), *flags, "--json").json["counts"] == {"passed": 1}
    body, result = provider.asked[1].body, {"type": "function_call_output", "call_id": "c0", "output": "0 1 2"}
    assert body["input"] == [{"role": "user", "content": "Say 0."}, *response_items(THINKS_AND_CALLS), result]
    assert (body["store"], body["include"], body["reasoning"]) == (
        False,
        ["reasoning.encrypted_content"],
        {"effort": "high"},
    )
    assert (body["tools"][0]["name"], body["tools"][0]["strict"]) == ("count", False)
    assert body.keys() <= ResponseCreateParamsStreaming.__annotations__.keys()
    (trace,) = here.traces()[0]["answer"]["traces"]
    assert (tool_results(trace), trace["settings"]["reasoning"]) == (["0 1 2"], {"effort": "high"})


@pytest.mark.parametrize("streaming", ["--stream", pytest.param("--no-stream", marks=pytest.mark.long)])
def test_messages_gets_its_thinking_blocks_back(cli, here, provider, monkeypatch, streaming):
    """anthropic/types/thinking_block.py says to."""
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ant-0123456789")
    provider.model = calls_once(THINKS_AND_CALLS)
    flags = ["--api", "messages", streaming, "--system", "Be brief."]
    assert cli(*counting_job(here, provider), *flags, "--json").json["counts"] == {"passed": 1}
    asked = provider.asked[1]
    assert asked.body["messages"] == [
        {"role": "user", "content": "Say 0."},
        {"role": "assistant", "content": message_blocks(THINKS_AND_CALLS)},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c0", "content": "0 1 2"}]},
    ]
    assert (asked.body["system"], asked.body["tools"][0]["input_schema"]["required"]) == ("Be brief.", ["up_to"])
    assert (asked.headers["x-api-key"], asked.headers["anthropic-version"]) == ("sk-ant-0123456789", "2023-06-01")
    assert asked.body.keys() <= MessageCreateParamsStreaming.__annotations__.keys()
    assert here.traces()[0]["answer"]["traces"][0]["messages"][2]["reasoning"] == thought(2000)


def test_the_official_clients_read_the_scripted_streams_as_we_do(provider):
    provider.model = lambda asked: THINKS_AND_CALLS
    asked = {"model": "m", "max_tokens": 9000, "messages": [{"role": "user", "content": "hi"}]}
    with anthropic.Anthropic(base_url=provider.root, api_key="k") as client, client.messages.stream(**asked) as events:
        blocks = [block.model_dump(exclude_none=True) for block in events.get_final_message().content]
    assert blocks == message_blocks(THINKS_AND_CALLS)
    with (
        openai.OpenAI(base_url=provider.root, api_key="k") as client,
        client.responses.stream(model="m", input="hi") as events,
    ):
        items = [item.model_dump(exclude_none=True) for item in events.get_final_response().output]
    assert items == response_items(THINKS_AND_CALLS)


def test_a_model_that_takes_tools_only_in_responses_is_asked_there(cli, here, provider):
    """The message is that of OpenAI's API for GPT-5.4 and later."""

    def model(asked):
        if asked.api == "chat":
            raise Refusal(
                "Function tools with reasoning_effort are not supported for this model in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
            )
        return calls_once(THINKS_AND_CALLS)(asked)

    provider.model = model
    assert cli(*counting_job(here, provider), "--json").json["counts"] == {"passed": 1}
    assert [asked.api for asked in provider.asked] == ["chat", "responses", "responses"]


@pytest.mark.parametrize(("api", "kind"), [("responses", "input_image"), ("messages", "image")])
def test_a_tools_image_reaches_the_model(cli, here, provider, api, kind):
    provider.model = calls_once(Turn("", call=("guess", {"word": "caner"})))
    assert cli("run", EXAMPLES / "word_game.py", "-n", 1, *provider.flags, "--api", api).code == 0
    assert provider.asked[1].conversation[-1]["content"][-1]["type"] == kind


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_one_reply_tasks_work_in_each_api_and_are_shown(cli, here, provider, api):
    assert cli(*here.model_job(provider, 1), "--api", api, "-o", "out", "--json").json["counts"] == {"passed": 1}
    (call,) = here.traces()[0]["answer"]["calls"]
    assert (call["api"], call["request"], call["not_sent"]) == (api, provider.asked[0].body, ["seed"])
    shown = cli("show", "out", "Own/0").out
    assert ("capable programming assistant" in shown, "Solve the problem" in shown) == (True, True)
    for flags in (["--seed", 1], ["--preset", "base"]):
        assert f"the {api} API" in cli(*here.model_job(provider, 1), "--api", api, *flags).err


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_an_agent_that_starts_again_gets_its_paid_replies_with_their_reasoning(cli, here, provider, api):
    def out_of_credit(asked):
        if len(asked.conversation) > 1:
            raise Refusal("no credit", 402)
        return THINKS_AND_CALLS

    provider.model = out_of_credit
    assert cli(*counting_job(here, provider), "--api", api).code == 1
    provider.model = calls_once(THINKS_AND_CALLS)
    assert cli("resume", "out", "--json").json["counts"] == {"passed": 1}
    _, refused, answered = provider.asked
    assert answered.body == refused.body


@settings(derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), st.sampled_from(["", " ", "a", "b"]))))
def test_any_conversation_becomes_turns_that_anthropic_takes(pairs):
    sent = write_request("messages", {"messages": [{"role": role, "content": text} for role, text in pairs]})
    roles = [turn["role"] for turn in sent["messages"]]
    assert all(first != second for first, second in pairwise(roles))
    contents = [turn["content"] for turn in sent["messages"]]
    texts = [[content] if isinstance(content, str) else [block["text"] for block in content] for content in contents]
    assert all(texts)
    assert [text for turn in texts for text in turn] == [
        text for role, text in pairs if role != "system" and text.strip()
    ]


@settings(derandomize=True)
@given(st.lists(st.lists(st.text(max_size=3), min_size=1, max_size=4), max_size=3), st.integers(1, 200))
def test_signed_reasoning_details_are_joined_however_they_are_cut(blocks, piece):
    parts = [part for texts in blocks for part in (*map(detail, texts), detail("", signature="s"))]
    reply = read(stream(*({"reasoning_details": [part]} for part in parts), {"content": "a"}), piece)
    joined = [detail("".join(texts), signature="s") for texts in blocks]
    assert reply.provider_fields.get("reasoning_details", []) == joined
