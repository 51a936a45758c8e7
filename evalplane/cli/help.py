"""`--help` in sections. Typer has those only with rich, which is slow to import."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

_COMMANDS = {
    "Grade": "run resume regrade validate cancel",
    "Read results": "runs show report view compare table artifacts",
    "Prove a score": "export verify replay",
    "Tasksets": "tasksets init play",
    "A server": "serve watch share token rewards",
    "Upkeep": "doctor fetch delete gc migrate",
}


class CommandsInSections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name, self.commands[name].get_short_help_str(200)) for name in names.split()])


class FlagsInSections(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row:
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or "Options", []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)
