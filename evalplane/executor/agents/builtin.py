"""The built-in agent: ask the model, run the tools that it calls, and repeat until it calls none."""

import asyncio
import json
import math
import re
import time
from collections.abc import Sequence
from typing import Any

from evalplane.domain.agents import AgentInput, AgentStuck, Content, Tool, ToolError
from evalplane.domain.errors import RequestRejected
from evalplane.domain.models import MALFORMED_CALL, ModelRequest, Reply, ToolCall
from evalplane.domain.text import shorten, without_middle
from evalplane.domain.traces import Message, content_text, reply_message
from evalplane.executor.agents.box_tools import box_tools
from evalplane.executor.agents.record import TraceRecorder
from evalplane.executor.gateway.apis import BLOCKS, ITEMS
from evalplane.grading.context import Model

_CALLS_PER_TURN = 64
_RESULT_CHARACTERS = 30_000
_MAX_MALFORMED_IN_A_ROW = 3
_MALFORMED_TURN = "(a malformed tool call)"
_MALFORMED_RESULT = "error: your tool call was malformed, and did not run. Call the tool again with valid arguments."


async def act(model: Model, brief: AgentInput, record: TraceRecorder) -> None:
    own = {tool.name: tool for tool in brief.tools}
    tools = {tool.name: tool for tool in (box_tools(brief.box, brief.user, record) if brief.box else ())} | own
    record.tools = tuple(tool.schema for tool in tools.values())
    record.messages += brief.messages
    malformed_in_a_row = 0
    while not record.is_at_a_limit():
        request = ModelRequest(messages=_conversation(record), tools=record.tools, variant=brief.variant)
        try:
            call = await model.complete(request)
        except RequestRejected as rejection:
            if not (rejection.is_too_long and record.turns):
                raise
            return record.end_at("out_of_context")
        record.count(call)
        record.settings = call.settings
        record.seconds += call.latency_seconds  # The agent is not charged for rate limits or retries.
        calls = _with_ids(call.reply.tool_calls, record.turns)
        record.as_received[len(record.messages)] = _handed_back(call.reply, calls)
        record.messages.append(reply_message(call.reply.model_copy(update={"tool_calls": calls})))
        if call.reply.is_cut_off:
            record.flag("cut_off")
        is_malformed = call.reply.finish_reason == MALFORMED_CALL and bool(tools) and not calls
        malformed_in_a_row = malformed_in_a_row + 1 if is_malformed else 0
        if malformed_in_a_row == _MAX_MALFORMED_IN_A_ROW:
            return record.end("malformed tool calls", "agent_failed")
        if is_malformed:
            record.messages.append({"role": "user", "content": _MALFORMED_RESULT})
            continue
        if not calls:
            return record.end("done", *call.reply.flags)
        if record.seconds_left <= 0:
            return record.end_at("out_of_time")
        try:
            await _run_tools(calls, tools, record)
        except AgentStuck as stuck:
            return record.end(str(stuck), "agent_failed")
        if brief.stop and (condition := await brief.stop(record.trace)):
            return record.end(condition)
    return None


def _conversation(record: TraceRecorder) -> tuple[Message, ...]:
    return tuple(_cleaned(record.as_received.get(place, message)) for place, message in enumerate(record.messages))


def _handed_back(reply: Reply, calls: Sequence[ToolCall]) -> Message:
    """The reply as it is sent back to the model, with reasoning and signatures where the provider put them. Without
    them, the provider refuses the request or the model does worse."""
    content = reply.content or reply.refusal or (_MALFORMED_TURN if reply.finish_reason == MALFORMED_CALL else "")
    message: Message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | call.provider_fields
            for call in calls
        ]
    has_new_ids = [call.id for call in calls] != [call.id for call in reply.tool_calls]
    outdated = (ITEMS, BLOCKS) if has_new_ids else ()
    fields = {name: value for name, value in reply.provider_fields.items() if name not in outdated}
    if fields:
        message["provider_fields"] = fields
    return message


def _cleaned(message: Message) -> Message:
    """Servers refuse fields that they do not know, and some refuse a malformed call that their own model made."""
    sent = {name: value for name, value in message.items() if name != "reasoning"}
    calls = message.get("tool_calls")
    if calls:
        sent["tool_calls"] = [{**call, "function": _well_formed(**call["function"])} for call in calls]
    return sent


def _well_formed(name: str, arguments: str) -> dict[str, str]:
    is_object = arguments.strip() and isinstance(_parsed(arguments), dict)
    return {"name": re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]), "arguments": arguments if is_object else "{}"}


def _with_ids(calls: Sequence[ToolCall], turn: int) -> tuple[ToolCall, ...]:
    """Gives the calls distinct ids, since some servers send no ids, or the same id for all calls."""
    are_distinct = len({call.id for call in calls} - {""}) == len(calls)
    return tuple(
        call.model_copy(update={"id": call.id if are_distinct else f"call_{turn}_{place}", "name": call.name or "none"})
        for place, call in enumerate(calls)
    )


async def _run_tools(calls: Sequence[ToolCall], tools: dict[str, Tool], record: TraceRecorder) -> None:
    started, left = time.monotonic(), record.seconds_left
    running = [asyncio.create_task(_result(call, tools)) for call in calls[:_CALLS_PER_TURN]]
    try:
        # A command is killed when time runs out. The extra seconds let it return its output.
        await asyncio.wait(running, timeout=left + 5 if math.isfinite(left) else None, return_when="FIRST_EXCEPTION")
        failures = [error for task in running if task.done() and (error := task.exception())]
        results = [
            task.result() if task.done() and not task.exception() else "error: it did not finish" for task in running
        ]
    finally:
        for task in running:
            task.cancel()
        record.seconds += time.monotonic() - started
    results += [f"error: only the first {_CALLS_PER_TURN} calls of a turn are run"] * (len(calls) - len(results))
    images = []
    for call, result in zip(calls, results, strict=True):
        text = without_middle(content_text(result), _RESULT_CHARACTERS)
        record.messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        images += [part for part in result if part["type"] != "text"] if isinstance(result, list) else []
    if images:  # A tool's message can hold only text.
        record.messages.append({"role": "user", "content": images})
    if failures:
        raise failures[0]


async def _result(call: ToolCall, tools: dict[str, Tool]) -> Content:
    if call.name not in tools:
        return f"error: there is no tool {shorten(call.name)!r}. The tools are: {', '.join(tools) or 'none'}."
    arguments = _parsed(call.arguments)
    if not isinstance(arguments, dict):
        return f"error: the arguments should be a JSON object, and were: {shorten(call.arguments, 500)}"
    try:
        return await tools[call.name].call(arguments)
    except ToolError as error:
        return f"error: {error}"


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return None
