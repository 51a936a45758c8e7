"""The lines of a batch's input and output, as OpenAI, vLLM and Anthropic lay them out."""

import json
from typing import Any, NamedTuple

from evalplane.domain.models import Api, Generation, ModelSpec, Reply
from evalplane.executor.gateway.apis import read_reply
from evalplane.executor.gateway.dialects import CAP_FIELDS, write_request
from evalplane.executor.gateway.faults import Fault, from_body, from_status
from evalplane.executor.gateway.providers import ROUTES
from evalplane.executor.gateway.replies import ReplyReader, share_usage


class BatchReplies(NamedTuple):
    replies: dict[int, Reply]  # by the index of the choice
    api: Api
    is_completion: bool = False


def for_batch(model: ModelSpec, given: Generation, api: Api) -> ModelSpec:
    """Claude refuses a temperature together with top_p, and a batch cannot ask again. So a default gives way."""
    if api != "messages" or None in (model.temperature, model.top_p):
        return model
    defaults = [name for name in ("top_p", "temperature") if getattr(given, name) is None]
    return model.model_copy(update=dict.fromkeys(defaults[:1]))


def body_as_sent(api: Api, body: dict[str, Any]) -> dict[str, Any]:
    """`body` has the layout of Chat Completions, or of a plain completion."""
    sent = write_request(api, body)
    if "max_tokens" in body:
        # OpenAI's reasoning models refuse `max_tokens`, and a batch cannot ask again. vLLM takes both names.
        is_chat = api == "chat" and "messages" in body
        sent["max_completion_tokens" if is_chat else CAP_FIELDS[api]] = body["max_tokens"]
    return sent


def request_line(custom_id: str, api: Api, body: dict[str, Any]) -> dict[str, Any]:
    sent = body_as_sent(api, body)
    if api == "messages":
        return {"custom_id": custom_id, "params": sent}
    route = "completions" if "prompt" in body else ROUTES[api]
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{route}", "body": sent}


def read_result(line: dict[str, Any]) -> BatchReplies:
    """Raises Fault for a request that failed."""
    result, response = line.get("result"), line.get("response")
    if isinstance(result, dict):
        if result.get("type") == "succeeded":
            return BatchReplies({0: read_reply("messages", _encode(result.get("message")))}, "messages")
        error = result.get("error")
        raise from_body(error) if error else Fault("not_sent", f"it was {result.get('type')}")
    response = response if isinstance(response, dict) else {}
    status, body = response.get("status_code"), response.get("body")
    if type(status) is int and status != 200:
        raise from_status(status, body or line.get("error"), {})
    if line.get("error"):
        raise from_body(line["error"])
    if isinstance(body, dict) and body.get("object") == "response":
        return BatchReplies({0: read_reply("responses", _encode(body))}, "responses")
    choices = body.get("choices") if isinstance(body, dict) else None
    if not (isinstance(choices, list) and choices):
        raise from_body(body) if isinstance(body, dict) and body.get("error") else Fault("malformed", "it has no reply")
    reader = ReplyReader(str, len(choices), keeps_tokens=True)
    reader.feed(_encode(body))
    first, others = reader.finish(), reader.other_choices()
    replies = dict(zip((0, *others), share_usage(first, list(others.values())), strict=True))
    return BatchReplies(replies, "chat", "text" in choices[0] and not choices[0].get("message"))


def _encode(value: Any) -> bytes:
    return json.dumps(value, default=str).encode()
