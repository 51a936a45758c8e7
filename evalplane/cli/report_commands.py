"""`report` and `view`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from evalplane.cli.flags import AsJson, Offline, RunName, Server
from evalplane.domain.errors import BadInput

app = typer.Typer()


@app.command()
def report(
    name: RunName,
    kind: Annotated[
        Literal["text", "md", "markdown", "json", "csv", "html"] | None,
        Option("-f", "--format", help="[default: by the name of -o, else text]"),
    ] = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write it here.")] = None,
    rows: Annotated[
        Literal["trials", "tasks", "scores"] | None, Option(help="What a row of CSV stands for.  [default: trials]")
    ] = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Report on a run: as text, Markdown, JSON, CSV, or one HTML file with charts."""
    from evalplane.cli.commands import report as report_command

    if as_json and kind not in (None, "json"):
        raise BadInput(f"--json does not go together with --format {kind}")
    report_command.report(name, "json" if as_json else "md" if kind == "markdown" else kind, rows, output, server)


@app.command()
def view(
    names: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="Start at this run. A bundle or a folder joins the list.")
    ] = None,
    host: Annotated[str, Option("--host", metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None, Option("--port", min=0, max=65_535, metavar="P", help="[default: 8741, or a free one]")
    ] = None,
    offline: Offline = False,
) -> None:
    """Browse runs, trials and comparisons in a web browser."""
    from evalplane.cli.commands import view as view_command

    view_command.view(names or [], host, port, offline=offline)
