"""Reads Responses and Anthropic Messages into the layout of Chat Completions."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from evalplane.domain.models import Api, Reply, ToolCall
from evalplane.domain.traces import Message, content_text
from evalplane.executor.gateway.faults import Fault, from_body
from evalplane.executor.gateway.prices import FAST_MODE, usage_with_cache_writes
from evalplane.executor.gateway.providers import ROUTES
from evalplane.executor.gateway.replies import MAX_TOKENS, parse_leniently, redacted

# A reply's `provider_fields` has its output under these names, as Responses and Messages gave it.
ITEMS, BLOCKS = "output_items", "content_blocks"

_ENDINGS = {
    "max_output_tokens": "length",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "content_filter",
    "refusal": "content_filter",
}
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def split_conversation(api: Api, body: dict[str, Any]) -> tuple[str, list[Any]]:
    """Returns the name of the field that holds the conversation, and the conversation's items."""
    key = "input" if api == "responses" else "messages"
    items = body.get(key)
    return key, items if isinstance(items, list) else []


def read_conversation(api: Api, body: dict[str, Any]) -> list[Message]:
    """A request's conversation in the layout of Chat Completions, as far as it can be read."""
    key, items = split_conversation(api, body)
    if isinstance(body.get(key), str):
        items = [{"role": "user", "content": body[key]}]
    system = content_text(body.get("instructions") or body.get("system"))
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for item in (item for item in items if isinstance(item, dict)):
        try:
            read = {"chat": lambda message: [message], "responses": _from_item, "messages": _from_blocks}[api]
            messages += read(item)
        except _UNREADABLE:
            messages.append({"role": "user", "content": json.dumps(item)})
    return messages


def read_reply(api: Api, data: bytes, redact: Callable[[str], str] = str) -> Reply:
    """Reads a Responses or Messages reply, whole or streamed."""
    from_stream, read = _READERS[api]
    try:
        whole = json.loads(data) if data.lstrip()[:1] == b"{" else from_stream(_events(data))
        if whole.get("error"):
            raise from_body(whole)
        return read(redacted(whole, redact))
    except _UNREADABLE:
        start = data[:2000].decode(errors="replace").strip()
        raise Fault("malformed", f"the reply is not one of /{ROUTES[api]}: {start or 'it is empty'}") from None


def _events(data: bytes) -> Iterator[dict[str, Any]]:
    for line in data.splitlines():
        name, _, value = line.partition(b":")
        if name == b"data" and value.strip() not in (b"", b"[DONE]"):
            event = json.loads(value)
            if event.get("type") == "error" or event.get("error"):
                raise from_body(event)
            yield event


def _whole_response(events: Iterator[dict[str, Any]]) -> Any:
    items = []
    for event in events:
        if event.get("type") == "response.output_item.done":
            items.append(event["item"])
        elif event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            response = event["response"]
            return {"status": event["type"].partition(".")[2], **response, "output": response.get("output") or items}
    raise Fault("broken_off", "the stream ended before the response did")


def _read_response(response: Any) -> Reply:
    if response.get("status") not in ("completed", "incomplete"):
        raise Fault("broken_off", f"the response ended with status {json.dumps(response.get('status'))}")
    messages = [message for item in response["output"] for message in _from_item(item)]
    usage = response.get("usage") or {}
    ending = (response.get("incomplete_details") or {}).get("reason")
    parts = [part for item in response["output"] if item.get("type") == "message" for part in item["content"]]
    refusal = "".join(part["refusal"] for part in parts if isinstance(part, dict) and part.get("type") == "refusal")
    return _reply(
        messages,
        ending,
        usage,
        [usage.get("input_tokens")],
        refusal=refusal or None,
        model=response.get("model"),
        service_tier=response.get("service_tier"),
        provider_fields={ITEMS: response["output"]},
    )


def _from_item(item: dict[str, Any]) -> list[Message]:
    kind = item.get("type", "message")
    if kind == "message":
        return [{"role": item["role"], "content": content_text(item["content"])}]
    if kind == "reasoning":
        return [
            {"role": "assistant", "content": "", "reasoning": content_text(item.get("content") or item.get("summary"))}
        ]
    if kind.endswith("_output"):
        return [{"role": "tool", "tool_call_id": item.get("call_id"), "content": content_text(item.get("output"))}]
    arguments = item.get("arguments") or item.get("input") or json.dumps(item.get("action", {}))
    call = _tool_call(item.get("call_id", ""), item.get("name", kind), arguments)
    return [{"role": "assistant", "content": "", "tool_calls": [call]}]


def _whole_message(events: Iterator[dict[str, Any]]) -> Any:
    message: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
    for event in events:
        kind = event.get("type")
        if kind == "message_start":
            message = event["message"]
        elif kind == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif kind == "content_block_delta":
            for name in event["delta"].keys() & {"text", "thinking", "signature", "partial_json"}:
                pieces[event["index"], name].append(event["delta"][name])
        elif kind == "message_delta":
            counted = {name: count for name, count in (event.get("usage") or {}).items() if count}
            message |= {**event["delta"], "usage": (message.get("usage") or {}) | counted}
        elif kind == "message_stop":
            for (index, name), texts in pieces.items():
                blocks[index][name] = (blocks[index].get(name) or "") + "".join(texts)
            return {**message, "content": list(blocks.values())}
    raise Fault("broken_off", "the stream ended before the message did")


def _read_message(message: Any) -> Reply:
    if not message.get("stop_reason"):
        raise Fault("broken_off", "the message has no stop_reason")
    usage = message.get("usage") or {}
    cached = [usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("creation", "read")]
    messages = _from_blocks({**message, "role": "assistant"})
    return _reply(
        messages,
        message["stop_reason"],
        usage,
        [usage.get("input_tokens"), *cached],
        refusal=None,
        model=message.get("model"),
        service_tier=FAST_MODE if usage.get("speed") == "fast" else usage.get("service_tier"),
        provider_fields={BLOCKS: [*map(_whole_block, message["content"])]},
    )


def _whole_block(block: dict[str, Any]) -> dict[str, Any]:
    """A stream gives a tool's input as text, which is not JSON if the reply was cut off."""
    whole = {name: value for name, value in block.items() if name != "partial_json"}
    given = parse_leniently(block.get("partial_json", "").encode(errors="replace"))
    return whole | {"input": given} if isinstance(given, dict) else whole


def _from_blocks(message: dict[str, Any]) -> list[Message]:
    blocks = message["content"]
    if isinstance(blocks, str):
        return [{"role": message["role"], "content": blocks}]
    results = [
        {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content_text(block.get("content"))}
        for block in blocks
        if block["type"] == "tool_result"
    ]
    calls = [
        _tool_call(block["id"], block["name"], block.get("partial_json") or json.dumps(block.get("input", {})))
        for block in blocks
        if block["type"] == "tool_use"
    ]
    extras = {"reasoning": "".join(block.get("thinking", "") for block in blocks), "tool_calls": calls}
    own = {
        "role": message["role"],
        "content": content_text(blocks),
        **{name: value for name, value in extras.items() if value},
    }
    return [*results, own] if own["content"] or not results else results


def _tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def _reply(messages: list[Message], ending: Any, usage: dict[str, Any], given: list[Any], **fields: Any) -> Reply:
    made: Any = usage.get("output_tokens")
    calls = [
        ToolCall(id=call["id"], **call["function"]) for message in messages for call in message.get("tool_calls", ())
    ]
    is_counted = all(type(count) is int and 0 <= count < MAX_TOKENS // 4 for count in (*given, made)) and any(given)
    return Reply(
        content="".join(message["content"] for message in messages) or None,
        reasoning="".join(message.get("reasoning", "") for message in messages) or None,
        tool_calls=tuple(calls),
        finish_reason=_ENDINGS.get(ending, "tool_calls" if calls else "stop"),
        usage=usage_with_cache_writes(sum(given), made, usage) if is_counted else None,
        **fields,
    )


_READERS: dict[Api, tuple[Callable[[Iterator[dict[str, Any]]], Any], Callable[[Any], Reply]]] = {
    "responses": (_whole_response, _read_response),
    "messages": (_whole_message, _read_message),
}
