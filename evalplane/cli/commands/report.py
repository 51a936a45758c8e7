"""`report`."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from evalplane.app import run_names
from evalplane.app.graders import grader_notice
from evalplane.app.notices import notify
from evalplane.domain.errors import BadInput
from evalplane.domain.text import printable
from evalplane.reports import formats, terminal
from evalplane.reports.run_folder import CONFIG, INPUTS, TRACES, RunFolder

Format = Literal["text"] | formats.FileFormat

_SUFFIXES: dict[str, Format] = {
    ".txt": "text",
    ".md": "md",
    ".markdown": "md",
    ".json": "json",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
}


def report(name: str, kind: Format | None, rows: formats.Rows | None, output: Path | None, server: str | None) -> None:
    output = None if output == Path("-") else output
    kind = kind or _choose_format(output, rows)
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


def _choose_format(output: Path | None, rows: formats.Rows | None) -> Format:
    if output is None:
        return "csv" if rows else "text"
    kind = _SUFFIXES.get(output.suffix.lower())
    if not kind and not os.path.isdir(output):
        raise BadInput(f"the name {output} does not tell the format. End it in .html, .md, .csv or .json, or give -f.")
    return kind or "text"


def _check_output(output: Path, source: Path) -> None:
    """Checks the output path before the report is built, which may take long."""
    if os.path.isdir(output):
        raise BadInput(f"-o takes a file, and {output} is a folder. Try: -o {output / 'report.html'}")
    if not os.path.isdir(output.parent):
        raise BadInput(f"cannot write {output}: there is no folder {output.parent}")
    own = [source, *(source / name for name in (CONFIG, TRACES, INPUTS))]
    if os.path.exists(output) and any(os.path.exists(path) and output.samefile(path) for path in own):
        raise BadInput(f"{output} holds the run itself, and would be replaced. Name another file.")


def _write(output: Path, chunks: Iterable[str]) -> None:
    if os.path.exists(output) and not os.path.isfile(output):  # A pipe or a device cannot be replaced.
        with output.open("w", encoding="utf-8") as stream:
            stream.writelines(chunks)
        return
    target = output.resolve()
    RunFolder(target.parent).write(target.name, chunks)
    print(printable(f"wrote {output}"), file=sys.stderr)
