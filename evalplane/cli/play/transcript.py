"""Shows what the model would be sent. Its text is never read as markup."""

import asyncio
import json
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from PIL.Image import Image
from rich.text import Text
from textual.containers import VerticalGroup, VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Collapsible, Static

from evalplane.cli.play import pictures
from evalplane.domain.models import ModelRequest
from evalplane.domain.text import printable, shorten
from evalplane.domain.traces import Message
from evalplane.domain.trials import TrialRecord

_ROLES = ("system", "user", "assistant", "tool")
_LOG_LINES, _PICTURE_COLUMNS = 20, 60


def plain(text: str, classes: str = "") -> Static:
    return Static(Content(printable(text, keep="\n\t").expandtabs()), classes=classes)


def outcome_lines(record: TrialRecord) -> Iterator[str]:
    verdict = record.verdict
    yield printable(f"{verdict.status}: {verdict.reason}" if verdict.reason else verdict.status)
    for name, figures in (("rewards", verdict.rewards), ("metrics", verdict.metrics)):
        if figures:
            yield printable(f"{name}: " + ", ".join(f"{key} {value:g}" for key, value in figures.items()))
    suite = next((result for result in verdict.suites.values() if result.failed_test is not None), None)
    if suite:
        values = {"input": suite.input, "expected": suite.expected, "actual": suite.actual}
        yield from (printable(f"{name}: {shorten(value, 500)}") for name, value in values.items() if value is not None)


class Picture(Static):
    def __init__(self, url: str, *, may_fetch: bool) -> None:
        self._url, self._may_load = url, may_fetch or pictures.is_inline(url)
        self._label = "image" if pictures.is_inline(url) else f"image at {printable(shorten(url, 200))}"
        self._remark = "loading" if self._may_load else "not loaded without --allow-external-images"
        self._image: Image | None = None
        super().__init__(classes="placeholder")

    def on_mount(self) -> None:
        self.on_resize()
        if self._may_load:
            self.run_worker(self._load())

    def on_resize(self) -> None:
        app, caption = self.app, Text(f"[{self._label}: {self._remark}]")
        can_draw = app.console.color_system in ("truecolor", "256") and not (
            app.no_color or app.console.options.ascii_only
        )
        if self._image and can_draw and self.size.width:
            rows = max(3, app.size.height // 3)
            caption = pictures.drawn(self._image, min(self.size.width, _PICTURE_COLUMNS), rows) + Text("\n") + caption
        self.update(caption)

    async def _load(self) -> None:
        loaded: Future[tuple[Image, tuple[int, int]]] = Future()
        loaded.set_running_or_notify_cancel()

        def load() -> None:
            try:
                loaded.set_result(pictures.load(self._url))
            except Exception as error:
                loaded.set_exception(error)

        threading.Thread(target=load, daemon=True).start()  # A load that hangs must not block the exit.
        try:
            self._image, (width, height) = await asyncio.wait_for(asyncio.wrap_future(loaded), pictures.MAX_SECONDS)
            self._remark = f"{width} x {height}"
        except Exception as error:
            self._remark = printable(shorten(str(error) or "too slow", 200))
        self.on_resize()


class Transcript(VerticalScroll):
    def __init__(self, *, loads_images: bool) -> None:
        super().__init__()
        self._loads_images = loads_images
        self._shown: list[Any] = []
        self._tools: Sequence[dict[str, Any]] = ()

    async def show_request(self, request: ModelRequest) -> None:
        messages = list(request.messages) or [{"role": "prompt", "content": request.prompt}]
        widgets: list[Widget] = []
        if self._shown and messages[: len(self._shown)] != self._shown:
            self._shown, self._tools = [], ()
            widgets.append(plain("another conversation", "rule"))
        if request.tools != self._tools:
            widgets += map(_tool, request.tools)
        widgets += map(self._message, messages[len(self._shown) :])
        self._shown, self._tools = messages, request.tools
        await self._add(widgets)

    async def show_reply(self, sent: Message, reasoning: str | None) -> None:
        self._shown.append(sent)
        widgets: list[Widget] = []
        if reasoning:
            widgets.append(VerticalGroup(plain("reasoning, which is not sent back", "heading"), plain(reasoning)))
        await self._add([*widgets, self._message(sent)])

    async def show_outcome(self, record: TrialRecord | None, error: BaseException | None) -> None:
        lines = list(outcome_lines(record)) if record else [f"error: {error}"]
        logs = record.verdict.logs if record else {}
        folded = [_folded(name, "\n".join(text.splitlines()[-_LOG_LINES:])) for name, text in logs.items()]
        kind = "passed" if record and record.verdict.status in ("passed", "scored") else "failed"
        await self._add([VerticalGroup(plain("verdict", "heading"), plain("\n".join(lines)), *folded, classes=kind)])

    async def _add(self, widgets: Sequence[Widget]) -> None:
        """Appends the widgets, and scrolls to the first of them."""
        if widgets:
            await self.mount_all(widgets)
            self.call_after_refresh(self.scroll_to_widget, widgets[0], top=True, animate=False)

    def _message(self, message: Message) -> Widget:
        role, content = str(message.get("role")), message.get("content")
        heading = f"{role} ({message['tool_call_id']})" if "tool_call_id" in message else role
        parts: Sequence[Any] = []
        if isinstance(content, list | tuple):
            parts = content
        elif content not in (None, ""):
            parts = [content]
        calls = [
            plain(f"{call['id']}: {call['function']['name']} {call['function']['arguments']}", "call")
            for call in message.get("tool_calls", ())
        ]
        return VerticalGroup(
            plain(heading, "heading"), *map(self._part, parts), *calls, classes=role if role in _ROLES else ""
        )

    def _part(self, part: Any) -> Widget:
        if isinstance(part, str):
            return plain(part)
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" and isinstance(part.get("text"), str):
            return plain(part["text"])
        source = part.get("image_url") if kind == "image_url" else None
        url = source.get("url") if isinstance(source, dict) else source
        if isinstance(url, str):
            return Picture(url, may_fetch=self._loads_images)
        return plain(f"[a part that cannot be shown: {shorten(str(kind or type(part).__name__))}]", "placeholder")


def _tool(tool: dict[str, Any]) -> Widget:
    function = tool.get("function", {})
    summary = " ".join(str(function.get("description", "")).split())
    return _folded(
        f"tool {function.get('name')}: {summary}", json.dumps(tool, indent=2, ensure_ascii=False, default=repr)
    )


def _folded(title: str, text: str) -> Widget:
    folded = Collapsible(plain(text), title="")
    folded.title = Content(printable(shorten(title, 70)))  # type: ignore[assignment]  # A str would be read as markup.
    return folded
