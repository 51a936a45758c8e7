"""Writes evalplane's own requests, which have the layout of Chat Completions, in the API that the endpoint speaks.

An assistant's message may have `provider_fields`: what came with that reply, and has to go back unchanged.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from evalplane.domain.models import Api
from evalplane.domain.traces import Message, content_text
from evalplane.executor.gateway.apis import BLOCKS, ITEMS

CAP_FIELDS: dict[Api, str] = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
MISSING_FIELDS: dict[Api, tuple[str, ...]] = {"chat": (), "responses": ("seed", "stop"), "messages": ("seed",)}
REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details")

_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)


def write_request(api: Api, body: dict[str, Any], *, with_reasoning: bool = True) -> dict[str, Any]:
    """Writes the request for `api`, without the token cap. Unknown fields are the user's, and pass unchanged."""
    fields = {name: value for name, value in body.items() if name not in (*MISSING_FIELDS[api], "max_tokens")}
    if api == "responses":
        return _responses_request(fields)
    if api == "messages":
        return _messages_request(fields)
    if "messages" in fields:
        fields["messages"] = [_chat_message(message, with_reasoning) for message in fields["messages"]]
    return fields


def _chat_message(message: Message, with_reasoning: bool) -> Message:
    left_out = (ITEMS, BLOCKS, *(() if with_reasoning else REASONING_FIELDS))
    handed_back = {name: value for name, value in message.get("provider_fields", {}).items() if name not in left_out}
    return {name: value for name, value in message.items() if name != "provider_fields"} | handed_back


def _responses_request(fields: dict[str, Any]) -> dict[str, Any]:
    messages, tools = fields.pop("messages"), fields.pop("tools", ())
    # Nothing is stored at the provider, so reasoning has to travel with the conversation.
    request = {"input": [item for message in messages for item in _items(message)], "store": False}
    if tools:
        # By default `strict` is on, which would make every optional parameter required.
        request["tools"] = [{"type": "function", **tool["function"], "strict": False} for tool in tools]
        request["include"] = ["reasoning.encrypted_content"]
    effort = fields.pop("reasoning_effort", None)
    if effort:
        request["reasoning"] = {"effort": effort}
    return request | fields


def _items(message: Message) -> Iterator[dict[str, Any]]:
    role, content = message["role"], message.get("content")
    items = message.get("provider_fields", {}).get(ITEMS)
    if items:
        yield from _without_unfinished_reasoning(items)
    elif role == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content_text(content)}
    elif role == "assistant":
        if content_text(content):
            yield {"role": role, "content": content_text(content)}
        for call in message.get("tool_calls") or ():
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}
    else:
        yield {"role": role, "content": [*map(_input_part, content)] if isinstance(content, list) else content}


def _input_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    return {"type": "input_text", "text": part["text"]} if part["type"] == "text" else part


def _messages_request(fields: dict[str, Any]) -> dict[str, Any]:
    system: list[str] = []
    turns: list[dict[str, Any]] = []
    for message in fields.pop("messages"):
        role = "assistant" if message["role"] == "assistant" else "user"
        if message["role"] in ("system", "developer"):
            system.append(content_text(message.get("content")))
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += _blocks(message)
        elif blocks := _blocks(message):
            turns.append({"role": role, "content": blocks})
    request: dict[str, Any] = {"messages": [turn | {"content": _as_text(turn["content"])} for turn in turns]}
    if system:
        request["system"] = "\n\n".join(system)
    stop = fields.pop("stop", None)
    if stop:
        request["stop_sequences"] = stop
    functions = [tool["function"] for tool in fields.pop("tools", ())]
    if functions:
        request["tools"] = [
            {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
            for function in functions
        ]
        request["cache_control"] = {"type": "ephemeral"}  # Anthropic caches a conversation only when asked.
    return request | fields


def _blocks(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content_text(content)}]
    received = message.get("provider_fields", {}).get(BLOCKS)
    if received:
        blocks = _without_unfinished_reasoning(received)
    else:
        parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
        blocks = [*map(_content_block, parts), *map(_tool_use_block, message.get("tool_calls") or ())]
    # The API refuses a text block that is blank, even one that it sent.
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _content_block(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] != "image_url":
        return part
    url = part["image_url"]["url"]
    inline = _DATA_URL.fullmatch(url)
    source = {"type": "base64", "media_type": inline[1], "data": inline[2]} if inline else {"type": "url", "url": url}
    return {"type": "image", "source": source}


def _tool_use_block(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": json.loads(function["arguments"])}


def _as_text(blocks: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    return str(blocks[0]["text"]) if len(blocks) == 1 and blocks[0].keys() == {"type", "text"} else blocks


def _without_unfinished_reasoning(received: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Both APIs refuse a turn that ends in reasoning, as one does that was cut off."""
    kept = list(received)
    while kept and kept[-1].get("type") in ("reasoning", "thinking", "redacted_thinking"):
        kept.pop()
    return kept
