"""`report`."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from evalplane.app.notices import notify
from evalplane.cli.flags import AsJson, RunName, Server
from evalplane.domain.errors import BadInput
from evalplane.domain.text import printable

app = typer.Typer()

Format = Literal["text", "md", "json", "csv", "html"]

_SUFFIXES: dict[str, Format] = {
    ".txt": "text",
    ".md": "md",
    ".markdown": "md",
    ".json": "json",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
}


@app.command()
def report(
    name: RunName,
    wanted: Annotated[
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
    from evalplane.app import run_names
    from evalplane.app.graders import grader_notice
    from evalplane.reports import formats, terminal

    if as_json and wanted not in (None, "json"):
        raise BadInput(f"--json does not go together with --format {wanted}")
    output = None if output == Path("-") else output
    kind: Format = "json" if as_json else "md" if wanted == "markdown" else wanted or _choose_format(output, rows)
    if rows and kind != "csv":
        raise BadInput("--rows says what a row of CSV stands for, and goes only with --format csv")
    if output:
        _check_output(output, Path(name))
    with run_names.open_run(name, server) as opened:
        notice = grader_notice(opened.run)
        if notice:
            notify(notice)
        if kind == "text":
            chunks: Iterable[str] = [f"{line}\n" for line in terminal.report_lines(opened)]
        else:
            chunks = formats.chunks(opened, kind, rows or "trials")
        if output:
            _write(output, chunks)
        elif kind == "text":
            sys.stdout.writelines(chunks)
        else:  # A file format is UTF-8, whatever the locale.
            sys.stdout.buffer.writelines(chunk.encode() for chunk in chunks)
        sys.stdout.flush()


def _choose_format(output: Path | None, rows: str | None) -> Format:
    if output is None:
        return "csv" if rows else "text"
    kind = _SUFFIXES.get(output.suffix.lower())
    if not kind and not os.path.isdir(output):
        raise BadInput(f"the name {output} does not tell the format. End it in .html, .md, .csv or .json, or give -f.")
    return kind or "text"


def _check_output(output: Path, source: Path) -> None:
    """Checks the output path before the report is built, which may take long."""
    from evalplane.reports.run_folder import CONFIG, INPUTS, TRACES

    if os.path.isdir(output):
        raise BadInput(f"-o takes a file, and {output} is a folder. Try: -o {output / 'report.html'}")
    if not os.path.isdir(output.parent):
        raise BadInput(f"cannot write {output}: there is no folder {output.parent}")
    own = [source, *(source / name for name in (CONFIG, TRACES, INPUTS))]
    if os.path.exists(output) and any(os.path.exists(path) and output.samefile(path) for path in own):
        raise BadInput(f"{output} holds the run itself, and would be replaced. Name another file.")


def _write(output: Path, chunks: Iterable[str]) -> None:
    from evalplane.reports.run_folder import RunFolder

    if os.path.exists(output) and not os.path.isfile(output):  # A pipe or a device cannot be replaced.
        with output.open("w", encoding="utf-8") as stream:
            stream.writelines(chunks)
        return
    target = output.resolve()
    RunFolder(target.parent).write(target.name, chunks)
    print(printable(f"wrote {output}"), file=sys.stderr)
