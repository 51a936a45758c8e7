"""`--help` in sections. Typer has those only with rich, which is slow to import."""

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from evalplane.cli.flags import KEYS

_COMMANDS = {
    "Grade": "run resume regrade validate cancel",
    "Read results": "runs show report view compare table artifacts",
    "Prove a score": "export verify replay",
    "Tasksets": "tasksets init play",
    "A server": "serve watch share token rewards",
    "Upkeep": "doctor fetch delete gc migrate",
}
# Each section lists parameters by name, or by the config table that they belong to.
_FLAGS = {
    "Options": "",
    "The taskset's own": "options option pass_env",
    "On a server": "server detach priority idempotency_key",
    "Boxes": "concurrency boxes engine ray_address cache sandbox python",
    "What a program may use": "limits",
    "Prompt and sampling": "generation",
    "Agents and judges": "agent roles judge",
    "The model's endpoint": "endpoint",
    "Budget": "budget",
}


def _write(formatter: Any, sections: dict[str, str], rows: Iterable[tuple[list[str], tuple[str, str]]]) -> None:
    """Writes each row in the section that lists the earliest of its names, or else in the first section."""
    titles = {name: title for title, names in sections.items() for name in names.split()}
    placed = [
        (next((titles[name] for name in names if name in titles), next(iter(sections))), row) for names, row in rows
    ]
    for title in sections:
        own = [row for place, row in placed if place == title]
        if own:
            with formatter.section(title):
                formatter.write_dl(own)


class CommandsInSections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = [([name], (name, command.get_short_help_str(200))) for name, command in self.commands.items()]
        _write(formatter, _COMMANDS, rows)


class FlagsInSections(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = []
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row:
                name = parameter.name or ""
                rows.append(([name, KEYS.get(name, "").partition(".")[0]], row))
        _write(formatter, _FLAGS, rows)
