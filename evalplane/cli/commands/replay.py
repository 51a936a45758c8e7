"""`replay`."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from evalplane.app import run_names
from evalplane.app.backends import Backend, connect, open_backend
from evalplane.app.follow import Follower
from evalplane.app.foreign_runs import audited, plain_taskset, sound
from evalplane.app.foreign_tasks import find_tasks
from evalplane.app.replay import Replayer
from evalplane.app.settings import Settings, load_settings
from evalplane.app.untrusted_config import check_limits
from evalplane.cli import report_text
from evalplane.cli.commands.compare import difference_lines
from evalplane.cli.commands.verify import finding_lines, hold_to_digest, parse_digest
from evalplane.cli.config import SAY_WHICH_SANDBOX, with_changes
from evalplane.cli.exits import INCOMPLETE, OK, Interrupted, signals
from evalplane.cli.options import CommandOptions
from evalplane.cli.progress import progress_display
from evalplane.domain.errors import BadInput
from evalplane.domain.proofs import Cause, Change, Outcome, Replay
from evalplane.domain.runs import Run, RunSpec
from evalplane.domain.text import counted, printable, shorten
from evalplane.domain.trials import Task
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.bundles.writer import bundle_blocks
from evalplane.reports.reader import RunReader
from evalplane.reports.run_folder import as_json

_CHANGES_LISTED = 1000
_MEANINGS: dict[Cause, str] = {
    "flaky": "the program's verdict varies from one try to the next",
    "environment": "the same at every try, but the grader, sandbox, Python or limits are not the run's",
    "limits": "the same at every try, and it turns on time or memory, which differ between machines",
    "mismatch": "the same at every try, in the run's own environment: the answer does not earn the stored verdict",
    "not_graded": "grading failed here, so nothing is known",
}


def replay(name: str, digest: str | None, tries: int, changes: Mapping[str, Any], options: CommandOptions) -> int:
    settings, wanted = load_settings(offline=options.offline), parse_digest(digest)
    with ExitStack() as stack:
        file_run = _open_files(stack, name, options.server, settings)
        if file_run:
            hold_to_digest(file_run, wanted)
            sound(file_run)
        elif wanted or "dataset" in changes:
            raise BadInput("--digest and --dataset are for a bundle. A stored run has its own tasks.")
        backend = stack.enter_context(open_backend(settings))
        source: RunReader = file_run or backend.read(run_names.find_run(backend, name))
        if source.run.state in ("running", "queued"):
            raise BadInput(f"run {source.run.id} is {source.run.state}. Let it end, or stop it.")

        def tasks() -> Mapping[str, Task]:
            if file_run:
                return find_tasks(file_run, changes.get("dataset"), settings, stack, prefers_release=True).tasks
            return {task_id: source.task(task_id) for task_id in source.trials_per_task()}

        spec = _spec(source.run, changes, name, is_foreign=bool(file_run))
        believes_recorded = plain_taskset(source.run) is None
        result = Replayer(backend, settings, source, spec, tasks, partial(_work, backend), believes_recorded).replay(
            tries - 1
        )
    if file_run:
        checked = file_run.verification()
        facts = {"digest": checked.digest, "findings": checked.findings, "unchecked": checked.unchecked}
        result = result.model_copy(update={**facts, "ok": result.ok and checked.ok})
    print(as_json(result).rstrip() if options.as_json else "\n".join(map(printable, _lines(result))))
    return OK if result.ok else INCOMPLETE


def _open_files(stack: ExitStack, name: str, server: str | None, settings: Settings) -> RunFromFiles | None:
    """A folder is replayed as it is, even where the store has its run. A server's run is fetched as a bundle."""
    where = run_names.named_files(name)
    if where:
        return audited(where, name, stack, settings)
    if not server:
        return None
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalplane-replay-")), "run.zip")
    with connect(server) as backend, path.open("wb") as file:
        run = run_names.find_run(backend, name)
        file.writelines(bundle_blocks(backend.read(run)))
    return audited(path, f"run {run.id}", stack, settings)


def _spec(run: Run, changes: Mapping[str, Any], name: str, *, is_foreign: bool) -> RunSpec:
    own: dict[str, Any] = {}
    if is_foreign:
        check_limits(run.manifest.limits, changes.get("limits", {}), name)
    elif run.manifest.tier == "unsafe" and "sandbox" not in changes:
        raise BadInput(f"run {run.id} had no sandbox. {SAY_WHICH_SANDBOX}")
    else:
        own = {**run.spec.model_dump(include={"python", "source", "pass_env"}), "sandbox": run.manifest.tier}
    spec = RunSpec(
        **own,
        taskset=run.manifest.taskset,
        options=run.manifest.options,
        answers_from=run.id,
        labels={"replay_of": run.id},
        limits=run.manifest.limits,
        cache=False,
    )
    return with_changes(spec, changes)


def _work(backend: Backend, run: Run) -> None:
    signals.defer()
    with progress_display() as show:
        Follower(backend.read(run), None).work(backend.work, lambda: signals.received is not None, show)
    if signals.received is not None:
        raise Interrupted


def _lines(result: Replay) -> Iterator[str]:
    yield from finding_lines(result.findings)
    if result.changes:
        head = ["TASK", "SAMPLE", "STORED", "REPLAYED", "CAUSE", "TRIES AS STORED", "REASON"]
        yield from report_text.table([head, *map(_row, result.changes[:_CHANGES_LISTED])])
        if len(result.changes) > _CHANGES_LISTED:
            yield f"and {len(result.changes) - _CHANGES_LISTED:,} more, with --json"
        causes = Counter(change.cause for change in result.changes)
        yield from (f"{number:,} {cause}: {_MEANINGS[cause]}" for cause, number in causes.most_common())
    if result.environment:
        yield "the environment differs (the run's -> here):"
        yield from difference_lines(result.environment)
    yield from (f"not checked: {text}" for text in result.unchecked)
    if result.recorded:
        yield f"recorded, and not graded again: {counted(result.recorded, 'verdict')} that needed a judge or a live box"
    if result.without_verdict:
        yield f"without a capability verdict: {counted(result.without_verdict, 'trial')}"
    if not result.replayed:
        yield f"run {result.run_id}: no verdict could be replayed, so its score is not confirmed"
        return
    stored, replayed = (
        report_text.score(score, result.metric) for score in (result.stored_score, result.replayed_score)
    )
    yield f"{result.reward} {result.metric}: {stored} as stored, {replayed} as replayed"
    yield f"run {result.run_id}: {len(result.changes):,} of {counted(result.replayed, 'replayed verdict')} changed"


def _row(change: Change) -> list[str]:
    def text(outcome: Outcome) -> str:
        rewards = " ".join(f"{name}={value:g}" for name, value in outcome.rewards.items())
        detail = f" ({rewards})" if change.stored.status == change.replayed.status else ""
        return printable(outcome.status + detail)

    reason = shorten(printable(change.replayed.reason), 60)
    as_stored = f"{change.tries_as_stored} of {change.tries}"
    return [
        change.task_id,
        str(change.sample),
        text(change.stored),
        text(change.replayed),
        change.cause,
        as_stored,
        reason,
    ]
