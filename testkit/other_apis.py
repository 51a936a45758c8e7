"""A scripted model that speaks Responses and Messages. It calls one tool, and ends once it has the result."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from testkit.support import serving


def response_events(call):
    text = {"type": "output_text", "text": "done", "annotations": []}
    item = {"id": "i1", "type": "message", "role": "assistant", "status": "completed", "content": [text]}
    if call:
        item = {"id": "i0", "type": "function_call", "call_id": "c0", "name": call[0], "arguments": json.dumps(call[1])}
    usage = {"input_tokens": 30, "output_tokens": 7, "total_tokens": 37}
    whole = {
        "id": "r1",
        "object": "response",
        "model": "scripted-1",
        "status": "completed",
        "output": [item],
        "usage": usage,
    }
    return whole, [
        {"type": "response.created", "response": {**whole, "status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]


def message_events(call):
    block, start, delta = {"type": "text", "text": "done"}, {"text": ""}, {"type": "text_delta", "text": "done"}
    if call:
        block = {"type": "tool_use", "id": "c0", "name": call[0], "input": call[1]}
        start, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    usage, ending = (
        {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 7},
        "tool_use" if call else "end_turn",
    )
    whole = {
        "id": "m1",
        "type": "message",
        "role": "assistant",
        "model": "scripted-1",
        "content": [block],
        "stop_reason": ending,
        "usage": usage,
    }
    return whole, [
        {
            "type": "message_start",
            "message": {**whole, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": block | start},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": ending}, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]


def as_stream(events):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


@contextmanager
def other_apis(tool_call, cuts_first=False):
    """Yields the base URL, and the headers and body of each request. `tool_call(body)` names the call to make."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((dict(self.headers), body))
            has_result = any(
                f'"{kind}"' in json.dumps(body.get("input") or body["messages"])
                for kind in ("function_call_output", "tool_result")
            )
            whole, events = (response_events if self.path.endswith("responses") else message_events)(
                None if has_result else tool_call(body)
            )
            data = as_stream(events) if body.get("stream") else json.dumps(whole).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if cuts_first and len(seen) == 1 else data)

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        yield f"{url}/v1", seen
