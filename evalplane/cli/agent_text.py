"""The output of `show` and `artifacts` for an agent's trial."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

from evalplane.app import run_names
from evalplane.domain.errors import BadInput, NotFound
from evalplane.domain.text import counted, printable
from evalplane.domain.traces import Message, Trace, content_text
from evalplane.domain.trials import Answer, Verdict


def agent_lines(answer: Answer | None, verdict: Verdict) -> Iterator[str]:
    both: list[Answer | Verdict] = [answer, verdict] if answer else [verdict]
    for made in both:
        for trace in made.traces:
            yield from _trace(trace)
        if made.egress:
            yield "\nconnections:"
            for connection in made.egress:
                decision = "allowed" if connection.allowed else "refused"
                yield printable(f"  {connection.host}:{connection.port} {decision}: {connection.reason}")
        yield from _sections(made.logs)
    if answer and answer.files:
        yield f"\nartifacts: {printable(', '.join(answer.files))}"


def _trace(trace: Trace) -> Iterator[str]:
    tokens = f"{trace.input_tokens:,} tokens in, {trace.output_tokens:,} out"
    facts = f"{counted(trace.turns, 'turn')}, {tokens}, {trace.seconds:.1f} s, ending: {trace.ending or 'a fault'}"
    yield "\n" + printable(f"{trace.role} ({trace.model}, {trace.agent} agent): {facts}")
    for message in trace.messages:
        yield textwrap.indent("\n".join(_sections(_parts(message))), "  ")
    yield from _sections({"its output": trace.output})


def _parts(message: Message) -> dict[str, str]:
    content = message.get("content")
    others = [part for part in content if not content_text([part])] if isinstance(content, list) else []
    tool_calls = message.get("tool_calls")
    calls = tool_calls if isinstance(tool_calls, list) else []
    said = [content_text(content), *["[an image or other part]"] * len(others), *map(_call, calls)]
    return {"reasoning": str(message.get("reasoning") or ""), str(message.get("role")): "\n".join(filter(None, said))}


def _call(call: object) -> str:
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        return f"-> {function.get('name')} {function.get('arguments')}"
    return json.dumps(call)


def _sections(texts: Mapping[str, str]) -> Iterator[str]:
    return (f"\n{printable(name)}:\n{textwrap.indent(text.rstrip(), '  ')}" for name, text in texts.items() if text)


def write_artifacts(name: str, task_id: str, sample: int, folder: Path, server: str | None) -> None:
    """Writes a trial's artifacts as tars. They are not unpacked, since an agent made their contents."""
    with run_names.open_run(name, server) as opened:
        record = opened.record(task_id, sample)
        if not (record and record.answer and record.answer.files):
            raise NotFound(f"sample {sample} of {task_id} has no artifacts")
        for artifact, digest in record.answer.files.items():
            path = folder / (re.sub(r"[^\w.-]", "_", artifact).lstrip(".")[-200:] + ".tar")
            blocks = opened.task_file(task_id, digest)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.writelines(blocks)
            except OSError as error:
                raise BadInput(f"{path}: {error.strerror}") from None
            print(printable(str(path)))
