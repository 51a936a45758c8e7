"""The form for one tool call."""

import json
from typing import Any

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalGroup
from textual.widgets import Input, Select, Static, TextArea

from evalplane.cli.play.arguments import Field, Invalid, form_fields, parse_json, violations
from evalplane.cli.play.transcript import plain
from evalplane.domain.text import printable

LEFT_OUT, NULL, VALUE = "left out", "null", "value"


class FormError(Static):
    def say(self, text: str = "") -> None:
        self.update(Text(printable(text)))
        self.display = bool(text)


class FieldRow(VerticalGroup):
    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field, self.problem = field, FormError()
        modes = [] if field.is_required else [LEFT_OUT]
        if field.is_nullable:
            modes.append(NULL)
        modes.append(VALUE)
        self.mode = Select([(mode, mode) for mode in modes], allow_blank=False, compact=True, classes="mode")
        self.mode.display = len(modes) > 1
        self.editor: TextArea | Input | Select[str]
        if field.kind == "choice":
            options = [
                (Text(printable(json.dumps(choice, ensure_ascii=False))), json.dumps(choice))
                for choice in field.choices
            ]
            self.editor = Select(options, prompt="choose", compact=True)
        else:
            self.editor = TextArea(compact=True) if field.kind in ("text", "json") else Input(compact=True)

    def compose(self) -> ComposeResult:
        name = Text.assemble((printable(self.field.name), "bold"), " *" if self.field.is_required else "")
        yield HorizontalGroup(Static(name + Text(f"  {printable(self.field.hint)}", "dim"), classes="name"), self.mode)
        yield self.editor
        yield self.problem

    @property
    def typed(self) -> str:
        value = self.editor.text if isinstance(self.editor, TextArea) else self.editor.value
        return value if isinstance(value, str) else ""

    @on(TextArea.Changed)
    @on(Input.Changed)
    @on(Select.Changed)
    def _take_the_value(self, event: TextArea.Changed | Input.Changed | Select.Changed) -> None:
        if event.control is self.editor and self.typed:
            self.mode.value = VALUE
            self.problem.say()

    def entry(self) -> dict[str, Any]:
        if self.mode.value == LEFT_OUT:
            return {}
        return {self.field.name: None if self.mode.value == NULL else self.field.parse(self.typed)}


class CallForm(VerticalGroup, can_focus=True):
    def __init__(self, tool: dict[str, Any]) -> None:
        super().__init__()
        function = tool.get("function", {})
        self.tool_name, self._schema = str(function.get("name")), function.get("parameters", {})
        fields = form_fields(self._schema)
        self.rows = {field.name: FieldRow(field) for field in fields or ()}
        self.raw, self.problem = TextArea(compact=True, placeholder="the arguments, as JSON"), FormError()
        self.raw.display, self.can_focus = fields is None, fields == []
        self._has_form = fields is not None
        self._confirmed: set[str] = set()

    def compose(self) -> ComposeResult:
        yield plain(f"call {self.tool_name}", "heading")
        yield from self.rows.values()
        yield self.raw
        yield self.problem

    def focus_first(self) -> None:
        row = next(iter(self.rows.values()), None)
        (self.raw if self.raw.display else row.editor if row else self).focus()

    def switch_editor(self) -> None:
        """Switches between the form and the JSON editor. Each keeps its text, and an empty editor is filled from the
        form."""
        if not self._has_form:
            return
        if not self.raw.text:
            self.raw.text = json.dumps(self._entries()[0], indent=2, ensure_ascii=False)
        self.raw.display = not self.raw.display
        for row in self.rows.values():
            row.display = not self.raw.display
        self.focus_first()

    def arguments(self) -> str | None:
        """The call's arguments as JSON. If they are invalid, shows the errors in the form and returns None."""
        if self.raw.display:
            try:
                arguments, problems = parse_json(self.raw.text), []
            except Invalid as error:
                arguments, problems = None, [error]
        else:
            arguments, problems = self._entries()
        problems = problems or [*violations(self._schema, arguments)] or self._unconfirmed(arguments)
        for place in self.query(FormError):
            place.say()
        for problem in reversed(problems):
            row = None if self.raw.display else self.rows.get(problem.field or "")
            named = f"{problem.field}: " if problem.field and not row else ""
            (row.problem if row else self.problem).say(f"{named}{problem}")
            (row.editor.focus if row else self.focus_first)()
        return None if problems else json.dumps(arguments, ensure_ascii=False)

    def _entries(self) -> tuple[dict[str, Any], list[Invalid]]:
        arguments: dict[str, Any] = {}
        problems = []
        for row in self.rows.values():
            try:
                arguments |= row.entry()
            except Invalid as problem:
                problems.append(problem)
        return arguments, problems

    def _unconfirmed(self, arguments: Any) -> list[Invalid]:
        rows = () if self.raw.display else self.rows.items()
        empty = {name for name, row in rows if row.field.is_required and arguments.get(name) == ""}
        new, self._confirmed = empty - self._confirmed, empty
        return [Invalid("This is empty. Send again to send it so.", name) for name in sorted(new)]
