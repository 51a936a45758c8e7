"""The shell and the file tools of the built-in agent."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from pydantic import Field

from evalplane.domain.agents import AgentStuck, Tool, ToolError
from evalplane.domain.boxes import MIB, Box, BoxFileError
from evalplane.domain.tools import make_tool
from evalplane.executor.agents.record import TraceRecorder

_CANNOT_RUN = (126, 127)
_OUTPUT_BYTES = 24_000

_Text = Annotated[str, Field(max_length=100_000, pattern=r"^[^\x00]+$")]


def box_tools(box: Box, user: str | None, record: TraceRecorder) -> list[Tool]:
    tools = _BoxTools(box, user, record)
    return [make_tool(method) for method in (tools.bash, tools.read_file, tools.write_file, tools.edit_file)]


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    try:
        yield
    except (BoxFileError, UnicodeEncodeError) as error:
        raise ToolError(str(error)) from None


class _BoxTools:
    """A turn's tool calls start concurrently. File calls run in order, and a command waits for earlier file calls."""

    def __init__(self, box: Box, user: str | None, record: TraceRecorder) -> None:
        self._box, self._user, self._record = box, user, record
        self._files = asyncio.Lock()

    async def bash(self, command: _Text, timeout_seconds: Annotated[float, Field(gt=0, le=86_400)] = 180) -> str:
        """Run a command in a new shell, and get its output and exit code. Files and background processes stay, but
        the working directory and variables do not."""
        async with self._files:
            seconds = max(0.1, min(timeout_seconds, self._record.seconds_left))
        with _as_tool_errors():
            done = await self._box.exec(command, timeout=seconds, user=self._user, max_output=_OUTPUT_BYTES)
        if done.exit_code in _CANNOT_RUN and (await self._box.exec(":", user=self._user)).exit_code:
            raise AgentStuck("the box's shell no longer starts")
        remarks = {
            "the middle of the output is left out": done.truncated,
            f"killed after {seconds:.0f} s": done.timed_out,
            "killed for its memory": done.out_of_memory,
            f"exit code {done.exit_code}": not done.timed_out,
        }
        output = (done.stdout + done.stderr).decode(errors="replace").rstrip("\n")
        return "\n".join(filter(None, [output, *(f"[{text}]" for text, applies in remarks.items() if applies)]))

    async def read_file(
        self, path: _Text, first_line: Annotated[int, Field(ge=1)] = 1, lines: Annotated[int, Field(ge=1)] = 500
    ) -> str:
        """Show a text file, with line numbers."""
        async with self._files:
            with _as_tool_errors():
                found = (await self._box.read(path, max_bytes=8 * MIB, user=self._user)).decode(errors="replace")
        numbered = list(enumerate(found.removesuffix("\n").split("\n"), start=1))
        shown = [f"{number}\t{line}" for number, line in numbered[first_line - 1 :][:lines]]
        if len(shown) < len(numbered):
            shown.append(f"[the file has {len(numbered):,} lines]")
        return "\n".join(shown)

    async def write_file(self, path: _Text, content: str) -> str:
        """Create a file, or replace all that it holds."""
        async with self._files:
            with _as_tool_errors():
                await self._box.write(path, content.encode(), user=self._user)
        return f"wrote {path}"

    async def edit_file(self, path: _Text, old: Annotated[str, Field(min_length=1)], new: str) -> str:
        """Replace a piece of a file. `old` must occur exactly once."""
        async with self._files:
            with _as_tool_errors():
                content = await self._box.read(path, max_bytes=8 * MIB, user=self._user)
                times = content.count(old.encode())
                if times != 1:
                    raise ToolError(f"`old` occurs {times} times in {path}")
                await self._box.write(path, content.replace(old.encode(), new.encode()), user=self._user)
        return f"edited {path}"
