"""`report`."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from evalplane.app import run_names
from evalplane.app.graders import grader_notice
from evalplane.app.notices import notify
from evalplane.cli import report_text
from evalplane.domain.errors import BadInput
from evalplane.domain.text import printable, shorten
from evalplane.reports import formats, phrases
from evalplane.reports.reader import RunReader
from evalplane.reports.report_data import first_failures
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
_BAR = 40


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
        chunks = _text(opened) if kind == "text" else formats.chunks(opened, kind, rows or "trials")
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


def _text(opened: RunReader) -> Iterator[str]:
    figures = opened.report()
    counts = phrases.in_order(figures.counts, figures.trials)
    width, max_count = len(f"{figures.trials:,}"), max(counts.values())
    blocks = [
        _table([name.lower(), text] for name, text in phrases.provenance(opened.run)),
        _table(
            [
                name,
                f"{number:>{width},}",
                f"{number / figures.trials:6.1%}",
                "#" * max(1, round(_BAR * number / max_count)),
            ]
            for name, number in counts.items()
        ),
    ]
    failures = first_failures(opened.records())
    if failures:
        rows = ([trial.task_id, f"sample {trial.sample}", trial.state, shorten(trial.reason, 70)] for trial in failures)
        blocks.append(["The first failure of each of the first tasks that have one:", *_table(rows)])
    blocks.append([printable(line) for line in report_text.outcome(figures)])
    yield "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _table(rows: Iterable[list[str]]) -> list[str]:
    return report_text.table([[printable(cell) for cell in row] for row in rows])
