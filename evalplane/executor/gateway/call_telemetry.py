"""A model call's span, in OpenTelemetry's GenAI conventions, and its metrics. No prompt or reply goes into them."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from evalplane.domain.models import Api, Reply
from evalplane.executor.gateway import ollama
from evalplane.executor.gateway.faults import Fault
from evalplane.executor.gateway.providers import ANTHROPIC, OLLAMA, OPENAI, Address
from evalplane.telemetry import instruments

_SETTINGS = ("temperature", "top_p", "seed")
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_OPENAI_APIS = {"chat": "chat_completions", "responses": "responses"}


async def observed(address: Address, api: Api, body: dict[str, Any], send: Callable[[], Awaitable[Reply]]) -> Reply:
    operation = "text_completion" if "prompt" in body else "chat"
    attributes: instruments.Attributes = {
        "gen_ai.operation.name": operation,
        # For an unknown server, the conventions use the provider whose API it implements.
        "gen_ai.provider.name": address.provider or (ANTHROPIC if api == "messages" else OPENAI),
        "openai.api.type": _OPENAI_APIS.get(api) if operation == "chat" else None,
        "gen_ai.request.model": body["model"],
        **{f"gen_ai.request.{name}": body[name] for name in _SETTINGS if isinstance(body.get(name), int | float)},
        "gen_ai.request.max_tokens": next((body[name] for name in _CAPS if name in body), None),
        "server.address": address.host,
        "server.port": address.port,
    }
    started = time.monotonic()
    with instruments.within_attempt(f"{operation} {body['model']}", attributes, is_call=True) as span:
        try:
            reply = await send()
        except Fault as fault:
            attributes["error.type"] = span.error = fault.cause
            instruments.MODEL_CALL_TIME.record(time.monotonic() - started, outcome=fault.cause)
            raise
        instruments.MODEL_CALL_TIME.record(time.monotonic() - started, outcome="ok")
        if reply.system_fingerprint == ollama.FINGERPRINT:
            attributes["gen_ai.provider.name"] = OLLAMA
        attributes["gen_ai.response.model"] = reply.model
        attributes["gen_ai.response.finish_reasons"] = (reply.finish_reason,)
        usage = reply.usage
        if usage:
            for kind, tokens in (("input", usage.input_tokens), ("output", usage.output_tokens)):
                attributes[f"gen_ai.usage.{kind}_tokens"] = tokens
                instruments.TOKENS.record(tokens, type=kind)
        return reply
