"""A model call's span, in OpenTelemetry's GenAI conventions, and its metrics. No prompt or reply goes into them."""

import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

from evalplane.domain.models import Reply
from evalplane.executor.gateway.faults import Fault
from evalplane.telemetry import metrics, spans

_SETTINGS = ("model", "temperature", "top_p", "seed")


async def observed(url: str, body: dict[str, Any], send: Callable[[dict[str, Any]], Awaitable[Reply]]) -> Reply:
    operation, address = "text_completion" if "prompt" in body else "chat", urlsplit(url)
    attributes: spans.Attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "openai",  # The conventions name the protocol here, whoever serves it.
        **{f"gen_ai.request.{name}": body.get(name) for name in _SETTINGS},
        "gen_ai.request.max_tokens": body.get("max_tokens") or body.get("max_completion_tokens"),
        "server.address": address.hostname,
        "server.port": address.port or (443 if address.scheme == "https" else 80),
    }
    started = time.monotonic()
    with spans.within_attempt(f"{operation} {body['model']}", attributes, is_call=True) as span:
        try:
            reply = await send(body)
        except Fault as fault:
            attributes["error.type"] = span.error = fault.cause
            metrics.MODEL_CALL_TIME.record(time.monotonic() - started, outcome=fault.cause)
            raise
        metrics.MODEL_CALL_TIME.record(time.monotonic() - started, outcome="ok")
        attributes["gen_ai.response.model"] = reply.model
        attributes["gen_ai.response.finish_reasons"] = (reply.finish_reason,)
        for name, tokens in dict(reply.usage or ()).items():
            attributes[f"gen_ai.usage.{name}"] = tokens
            metrics.TOKENS.record(tokens, type=name.removesuffix("_tokens"))
        return reply
