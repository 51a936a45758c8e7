"""The official clients as an outside agent. Each API gets a streamed call that uses a tool, then a plain one."""

import json
from http.server import BaseHTTPRequestHandler

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
ASKED = {"role": "user", "content": "List the files."}


def chat(given):
    import openai

    client, tools = (
        openai.OpenAI(base_url=given["OPENAI_BASE_URL"], api_key=given["OPENAI_API_KEY"]),
        [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}],
    )
    chunks = client.chat.completions.create(model="any", messages=[ASKED], tools=tools, stream=True, n=5)
    (call,) = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
    made = {
        "role": "assistant",
        "tool_calls": [{"id": call.id, "type": "function", "function": call.function.to_dict()}],
    }
    result = {"role": "tool", "tool_call_id": call.id, "content": json.loads(call.function.arguments)["command"]}
    return (
        client.chat.completions.create(model="any", messages=[ASKED, made, result], tools=tools)
        .choices[0]
        .message.content
    )


def responses(given):
    import openai

    client, tools = (
        openai.OpenAI(base_url=given["OPENAI_BASE_URL"], api_key=given["OPENAI_API_KEY"]),
        [{"type": "function", "name": "run", "parameters": SCHEMA}, {"type": "web_search"}],
    )
    with client.responses.stream(model="any", input=[ASKED], tools=tools) as stream:
        (call,) = stream.get_final_response().output
    made = {"type": "function_call", "call_id": call.call_id, "name": call.name, "arguments": call.arguments}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": json.loads(call.arguments)["command"]}
    return client.responses.create(model="any", input=[ASKED, made, result], tools=tools).output_text


def messages(given):
    import anthropic

    client, asked = (
        anthropic.Anthropic(base_url=given["ANTHROPIC_BASE_URL"], api_key=given["ANTHROPIC_API_KEY"]),
        {"model": "any", "max_tokens": 9000, "tools": [{"name": "run", "input_schema": SCHEMA}]},
    )
    with client.messages.stream(messages=[ASKED], **asked) as stream:
        (call,) = stream.get_final_message().content
    made = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}],
    }
    result = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": call.id, "content": call.input["command"]}],
    }
    return client.messages.create(messages=[ASKED, made, result], **asked).content[0].text


class Clients(BaseHTTPRequestHandler):
    """The box's user cannot read this environment's packages, so its command passes its variables to this process."""

    def do_POST(self):
        given = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        said = " ".join(globals()[name](given) for name in self.path.split("/")[1:])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(said.encode())

    def log_message(self, *_):
        pass
