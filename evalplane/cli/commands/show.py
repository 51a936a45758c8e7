"""`show`: a run, or one of its trials."""

import json
import shlex
import textwrap
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

from evalplane.app import run_names
from evalplane.app.follow import Follower
from evalplane.app.graders import grader_notice
from evalplane.app.notices import notify
from evalplane.cli import report_text
from evalplane.cli.agent_text import agent_lines
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.failures import Status
from evalplane.domain.models import ModelCall
from evalplane.domain.report import Report
from evalplane.domain.service import EVERYONE
from evalplane.domain.text import counted, printable, shorten, size_text
from evalplane.domain.trials import Attempt, TrialRecord
from evalplane.reports import phrases
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.reader import RunReader
from evalplane.reports.run_folder import INPUTS, RunFolder, trace_fields

_FAILURES_LISTED = 10


def show(name: str, task_id: str | None, sample: int, output: Path | None, server: str | None, as_json: bool) -> None:
    if sample and not task_id:
        raise BadInput("--sample picks one of a task's trials: name the task too")
    if task_id and output:
        raise BadInput("-o writes a whole run's folder, and cannot be given with a task")
    with run_names.open_run(name, server) as opened:
        lines = list(_trial(opened, task_id, sample, as_json) if task_id else _run(opened, output, as_json))
    notice = grader_notice(opened.run)
    if notice:
        notify(notice)
    print(printable("\n".join(lines), keep="\n\t"))


def _written(opened: RunReader, folder: RunFolder) -> Report:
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


def _run(opened: RunReader, output: Path | None, as_json: bool) -> Iterator[str]:
    with RunFolder(output.absolute()).held() if output else nullcontext() as folder:
        run, report = opened.run, _written(opened, folder) if folder else opened.report()
        if folder and not folder.is_in_place:
            raise StopRun(f"{folder.path} was moved or removed while it was being written")
    manifest, limits = run.manifest, run.manifest.limits
    if as_json:
        yield json.dumps({**report.model_dump(), "state": run.state, "manifest": manifest.model_dump()}, indent=2)
        return
    scaled = f" or {limits.time_factor:g} times the reference" if limits.time_factor else ""
    facts = {
        "run": f"{run.id} ({run.state}), started {run.created_at:%Y-%m-%d %H:%M} UTC",
        "taskset": report_text.scope(manifest),
        "solver": report_text.solver(run) + (", sanitized" if manifest.solver.sanitize else ""),
        **{name.lower(): text for name, text in phrases.lineage(run)},
        "sandbox": f"{manifest.tier}, {manifest.runtime.python}, {size_text(limits.memory)}, "
        f"{limits.time:g} s{scaled} for each test",
        "options": report_text.options(manifest.options),
        "manifest": manifest.digest,
        "grader": manifest.grader_digest,
        "shared with": ", ".join("everyone" if owner == EVERYONE else owner for owner in run.shared_with),
        "owner": run.owner and f"{run.owner}, at {run.spec.priority} priority",
        "obstacle": printable(run.obstacle or ""),
        "labels": report_text.labels(run.spec.labels),
        "folder": printable(str(run.folder or "")),
    }
    yield from report_text.table([[name, printable(value)] for name, value in facts.items() if value])
    failures = (record for record in opened.records() if record.verdict.status is not Status.PASSED)
    if rows := [
        [
            record.task_id,
            f"sample {record.sample}",
            record.verdict.status,
            shorten(printable(record.verdict.reason), 70),
        ]
        for record in islice(failures, _FAILURES_LISTED)
    ]:
        command = f"evalplane show {shlex.quote(opened.name)} TASK --sample N"
        yield f"\nThe first trials that did not pass. For one of them: {command}"
        yield from report_text.table(rows)
    yield ""
    yield from report_text.outcome(report)


def _trial(opened: RunReader, task_id: str, sample: int, as_json: bool) -> Iterator[str]:
    run = opened.run
    record = opened.record(task_id, sample)
    if sample >= (planned := opened.trials_per_task()[task_id]):
        raise BadInput(f"{task_id} has {counted(planned, 'trial')} in this run, counted from 0")
    attempts = list(opened.attempts(task_id, sample))
    if as_json:
        fields = trace_fields(record) if record else {"task_id": task_id, "sample": sample, "status": None}
        yield json.dumps({**fields, "attempts": [attempt.model_dump(mode="json") for attempt in attempts]}, indent=2)
        return
    yield f"{task_id}, sample {sample} of run {run.id}: {record.verdict.status if record else 'pending'}"
    if record:
        yield from _verdict(record)
    if attempts:
        yield f"\nattempts, in trace {attempts[-1].trace_id}:"
        yield from (f"  {line}" for line in report_text.table([_attempt(attempt) for attempt in attempts]))


def _verdict(record: TrialRecord) -> Iterator[str]:
    verdict, origin = record.verdict, record.graded_as
    used = verdict.resources
    facts = {
        "reason": verdict.reason,
        "rewards": ", ".join(f"{name} {value:g}" for name, value in verdict.rewards.items()),
        "metrics": ", ".join(f"{name} {value:g}" for name, value in verdict.metrics.items()),
        "grading": f"shared process: {phrases.SHARED_PROCESS}" if verdict.grading == "shared_process" else "",
        "notes": ", ".join(verdict.notes),
        "used": f"{used.cpu_seconds:.3g} s of CPU, {size_text(used.peak_memory_bytes)}"
        if used.peak_memory_bytes
        else "",
        "cached" if record.cached else "same program": origin
        and f"graded as sample {origin.sample} of run {origin.run_id}",
        "flags": ", ".join(record.answer.flags) if record.answer else "",
        "damaged": record.damage,
    }
    yield from report_text.table([[name, printable(value)] for name, value in facts.items() if value])
    yield from agent_lines(record.answer, verdict)
    answer = record.answer
    if answer and not answer.traces:
        for call in answer.calls:
            yield from _call(call)
        if answer.text and not answer.code.endswith(answer.text):
            yield f"\nraw text:\n{textwrap.indent(answer.text.rstrip(), '  ')}"
        if not (answer.state or answer.files):
            yield f"\ncode:\n{textwrap.indent(answer.code.rstrip(), '  ') or '  (none)'}"
        if answer.own_code is not None:
            own_code = textwrap.indent(answer.own_code.rstrip(), "  ") or "  (none)"
            yield f"\nprogram by evalplane's extraction, for own_rules:\n{own_code}"
    for name, suite in verdict.suites.items():
        if suite.failed_test is not None:
            yield f"\nfirst failing {name} test ({suite.failed_test}, of {suite.tests} counted from 0): {suite.reason}"
            values = {"input": suite.input, "expected": suite.expected, "actual": suite.actual}
            yield from (f"  {label:<9} {_block(value)}" for label, value in values.items() if value is not None)


def _block(text: str) -> str:
    """Indents continuation lines, so that a program's output cannot be mistaken for a label."""
    return ("\n" + " " * 12).join(map(printable, text.removesuffix("\n").split("\n"))) or "(nothing)"


def _call(call: ModelCall) -> Iterator[str]:
    reply = call.reply
    asked = [
        (str(message.get("role")), str(message.get("content")))
        for message in call.messages
        if isinstance(message, dict)
    ]
    for name, text in [*asked, ("prompt", call.request.get("prompt")), ("reasoning", reply.reasoning)]:
        if text:
            yield f"\n{name}:\n{textwrap.indent(str(text).rstrip(), '  ')}"
    usage = f"{reply.usage.input_tokens:,} tokens in, {reply.usage.output_tokens:,} out" if reply.usage else "no usage"
    yield f"\nreply from {reply.model}: {reply.finish_reason} after {call.latency_seconds:.2f} s, {usage}"


def _attempt(attempt: Attempt) -> list[str]:
    worker = attempt.worker
    return [
        attempt.stage,
        f"{attempt.started_at:%H:%M:%S}",
        attempt.outcome or "open",
        f"{worker.tier or 'no box'} on {worker.host}, Linux {worker.kernel}",
        (attempt.error or "").partition("\n")[0],
    ]
