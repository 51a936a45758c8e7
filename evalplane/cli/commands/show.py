"""`show`, `artifacts`, `trajectories` and `report`."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from evalplane.app.notices import notify
from evalplane.cli.flags import AsJson, Output, RunName, Server
from evalplane.domain.errors import BadInput, NotFound, StopRun
from evalplane.domain.text import counted, printable

if TYPE_CHECKING:
    from evalplane.domain.report import Report
    from evalplane.reports.reader import RunReader
    from evalplane.reports.run_folder import RunFolder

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
def show(
    name: RunName,
    task_id: Annotated[str | None, Argument(metavar="[TASK]", help="Show a trial of this task.")] = None,
    task: Annotated[str | None, Option("--task", metavar="ID", help="The same as TASK.")] = None,
    sample: Annotated[int, Option("--sample", min=0, metavar="N", help="Which of the task's trials, from 0.")] = 0,
    output: Output = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Show a run, or one trial with its code and first failing test."""
    from evalplane.app import run_names
    from evalplane.app.graders import grader_notice

    if task_id and task and task_id != task:
        raise BadInput("name one task, either as TASK or with --task")
    task_id = task_id or task
    if sample and not task_id:
        raise BadInput("--sample picks one of a task's trials: name the task too")
    if task_id and output:
        raise BadInput("-o writes a whole run's folder, and cannot be given with a task")
    with run_names.open_run(name, server) as opened:
        lines = _trial(opened, task_id, sample, as_json) if task_id else _run(opened, output, server, as_json)
    notice = grader_notice(opened.run)
    if notice:
        notify(notice)
    print("\n".join(lines))


def _write_folder(opened: RunReader, folder: RunFolder) -> Report:
    from evalplane.app import run_names
    from evalplane.app.follow import Follower
    from evalplane.reports.bundles.run_from_files import RunFromFiles
    from evalplane.reports.run_folder import INPUTS

    run = opened.run
    if isinstance(opened, RunFromFiles) and folder.path.resolve() == opened.path.resolve():
        return opened.report()
    run_names.check_writable_for(folder, run)
    if not isinstance(opened, RunFromFiles):
        return Follower(opened, folder).conclude()
    folder.write_config(run.id, run.spec, run.manifest)
    if opened.tasks[0].digest:
        folder.write(INPUTS, opened.inputs())
    folder.replace_traces(opened.records())
    folder.write_report(opened.report())
    return opened.report()


def _run(opened: RunReader, output: Path | None, server: str | None, as_json: bool) -> list[str]:
    from evalplane.app import run_names
    from evalplane.reports import terminal
    from evalplane.reports.run_folder import RunFolder

    with RunFolder(output.absolute()).held() if output else nullcontext() as folder:
        run, report = opened.run, _write_folder(opened, folder) if folder else opened.report()
        if folder and not folder.is_in_place:
            raise StopRun(f"{folder.path} was moved or removed while it was being written")
    if as_json:
        fields = {**report.model_dump(), "state": run.state, "manifest": run.manifest.model_dump()}
        return [json.dumps(fields, indent=2)]
    where = folder or run_names.named_folder(opened.name) or run_names.own_folder(run)
    return terminal.run_lines(opened, report, where.path if where else None, server)


def _trial(opened: RunReader, task_id: str, sample: int, as_json: bool) -> list[str]:
    from evalplane.reports import terminal
    from evalplane.reports.run_folder import trace_fields

    record = opened.record(task_id, sample)
    planned = opened.trials_per_task()[task_id]
    if sample >= planned:
        raise BadInput(f"{task_id} has {counted(planned, 'trial')} in this run, counted from 0")
    attempts = list(opened.attempts(task_id, sample))
    if as_json:
        fields = trace_fields(record) if record else {"task_id": task_id, "sample": sample, "status": None}
        return [json.dumps({**fields, "attempts": [attempt.model_dump(mode="json") for attempt in attempts]}, indent=2)]
    return terminal.trial_lines(opened.run.id, task_id, sample, record, attempts)


@app.command()
def artifacts(
    name: RunName,
    task_id: Annotated[str, Argument(metavar="TASK")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where to write them.")],
    sample: Annotated[int, Option(min=0, metavar="N", help="Which of the task's trials, from 0.")] = 0,
    server: Server = None,
) -> None:
    """Write out the files that an agent's trial left, as a tar for each."""
    from evalplane.app import run_names

    with run_names.open_run(name, server) as opened:
        record = opened.record(task_id, sample)
        if not (record and record.answer and record.answer.files):
            raise NotFound(f"sample {sample} of {task_id} has no artifacts")
        for artifact, digest in record.answer.files.items():
            # It is not unpacked, since an agent made its contents.
            path = output / (re.sub(r"[^\w.-]", "_", artifact).lstrip(".")[-200:] + ".tar")
            blocks = opened.task_file(task_id, digest)
            try:
                output.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    file.writelines(blocks)
            except OSError as error:
                raise BadInput(f"{path}: {error.strerror}") from None
            print(printable(str(path)))


@app.command()
def trajectories(
    name: RunName,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="A new or empty folder.")],
    task: Annotated[str | None, Option("--task", metavar="ID", help="Only this task's.")] = None,
    server: Server = None,
) -> None:
    """Write out what the agents said and did, in Harbor's ATIF."""
    from evalplane.app import run_names
    from evalplane.reports.atif import trial_files

    written = 0
    with run_names.open_run(name, server) as opened:
        try:
            if output.exists() and any(output.iterdir()):
                raise BadInput(f"{output} is not empty. Name a new folder, so that it holds one run's trajectories.")
            for record in opened.records(task):
                if record.damage:
                    raise StopRun(f"sample {record.sample} of {record.task_id} is damaged: {record.damage}")
                for path, content in trial_files(opened.run, record):
                    (output / path).parent.mkdir(parents=True, exist_ok=True)
                    (output / path).write_bytes(content)
                    written += path.endswith(".json")
        except OSError as error:
            raise BadInput(f"{error.filename or output}: {error.strerror}") from None
    if not written:
        raise NotFound(f"{task or name} has no trajectories: no finished trial asked a model")
    print(printable(f"wrote {written:,} {'trajectory' if written == 1 else 'trajectories'} to {output}"))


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
    if output.suffix.lower() in (".parquet", ".eval"):
        raise BadInput(f"`evalplane export RUN -o {output}` writes that format")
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
    from evalplane.app.output_files import replacing

    with replacing(output) as file:
        file.writelines(chunk.encode() for chunk in chunks)
    if output.is_file():
        print(printable(f"wrote {output}"), file=sys.stderr)
