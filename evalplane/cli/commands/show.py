"""`show` and `artifacts`: a run, or one of its trials."""

from __future__ import annotations

import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
        lines = _trial(opened, task_id, sample, as_json) if task_id else _run(opened, output, as_json)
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


def _run(opened: RunReader, output: Path | None, as_json: bool) -> list[str]:
    from evalplane.reports import terminal
    from evalplane.reports.run_folder import RunFolder

    with RunFolder(output.absolute()).held() if output else nullcontext() as folder:
        run, report = opened.run, _write_folder(opened, folder) if folder else opened.report()
        if folder and not folder.is_in_place:
            raise StopRun(f"{folder.path} was moved or removed while it was being written")
    if as_json:
        fields = {**report.model_dump(), "state": run.state, "manifest": run.manifest.model_dump()}
        return [json.dumps(fields, indent=2)]
    return terminal.run_lines(opened, report)


def _trial(opened: RunReader, task_id: str, sample: int, as_json: bool) -> list[str]:
    from evalplane.reports import terminal
    from evalplane.reports.run_folder import trace_fields

    record = opened.record(task_id, sample)
    if sample >= (planned := opened.trials_per_task()[task_id]):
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
