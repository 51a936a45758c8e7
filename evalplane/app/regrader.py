"""Grades answers in temporary runs, which are deleted afterwards. `replay` and `explain` are built on it."""

import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from evalplane.app import run_names
from evalplane.app.answer_spool import SpooledAnswers, spool_answers
from evalplane.app.backends import connect
from evalplane.app.config import SAY_WHICH_SANDBOX, check_limits, with_changes
from evalplane.app.follow import Follower, Monitor
from evalplane.app.foreign_runs import audited, find_tasks, local_copy
from evalplane.app.local_backend import LocalBackend
from evalplane.app.notices import notify
from evalplane.app.settings import Settings
from evalplane.app.tier_choice import check_sandbox, choose_tier, inspect_runtime
from evalplane.domain.base import json_digest, sha256
from evalplane.domain.errors import BadInput, EvalplaneError
from evalplane.domain.runs import Manifest, Plan, PlannedTask, Run, RunSpec, SolverSpec, new_run_id
from evalplane.domain.sources import PREFIX
from evalplane.domain.trials import Answer, GivenAnswer, Task, Verdict
from evalplane.grading.taskset import Taskset
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.bundles.writer import bundle_blocks
from evalplane.reports.reader import RunReader


class RegradeStopped(Exception):
    """The monitor stopped a temporary run."""


def open_files(stack: ExitStack, name: str, server: str | None, settings: Settings) -> RunFromFiles | None:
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
        check_limits(run.manifest, changes.get("limits", {}), name)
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


@dataclass
class _UniqueAnswers:
    """Gives each answer a unique digest, so that no verdict comes from the cache or from an identical answer."""

    answers: SpooledAnswers

    def __len__(self) -> int:
        return len(self.answers)

    def __iter__(self) -> Iterator[GivenAnswer | None]:
        salt = secrets.token_hex(16)
        for number, given in enumerate(self.answers):
            yield given and given._replace(code_digest=sha256(f"{salt} {number}".encode()))


@dataclass
class Regrader:
    """Grades as `source` did, but for what `spec`, `taskset` and `tasks` change. `spec` must be vetted."""

    backend: Callable[[], LocalBackend]
    settings: Settings
    source: RunReader
    spec: RunSpec
    taskset: Callable[[], Taskset[Any]]
    tasks: Callable[[], Mapping[str, Task]]
    monitor: Monitor
    own_references: bool = True  # If false, the store's reference results are used.

    @classmethod
    def from_run(
        cls,
        stack: ExitStack,
        backend: Callable[[], LocalBackend],
        settings: Settings,
        source: RunReader,
        changes: Mapping[str, Any],
        monitor: Monitor,
        taskset_copy: str | None = None,
    ) -> Self:
        """A run from files is a stranger's, so its code, sandbox and Python are not used."""
        file_run, name = source if isinstance(source, RunFromFiles) else None, source.name
        dataset = changes.get("dataset")

        @cache
        def taskset() -> Taskset[Any]:
            return local_copy(source.run, taskset_copy, changes, settings, name) if file_run else source.taskset

        @cache
        def tasks() -> Mapping[str, Task]:
            if not file_run:
                return {task_id: source.task(task_id) for task_id in source.trials_per_task()}
            found = find_tasks(file_run, dataset, settings, stack, prefers_release=True, taskset=taskset())
            # A taskset that is stored as source attaches that source to its tasks.
            return (taskset().select_tasks(found, notify) if taskset().name.startswith(PREFIX) else found).tasks

        spec = _spec(source.run, changes, name, is_foreign=bool(file_run))
        return cls(backend, settings, source, spec, taskset, tasks, monitor)

    @contextmanager
    def graded(self, answers: Iterable[tuple[str, Answer | None]]) -> Iterator[Iterator[Verdict]]:
        """Yields the verdicts of the answers that are not None, in order. `answers` must be grouped by task."""
        by_task = spool_answers((task_id, answer) for task_id, answer in answers if answer)
        if not by_task:
            yield iter(())
            return
        plan, run_id, backend = self._plan(by_task), new_run_id(), self.backend()
        try:
            run = backend.submit(run_id, plan)
            self.monitor.before_work()
            Follower(backend.read(run), None).work(backend, self.monitor)
            if self.monitor.should_stop():
                raise RegradeStopped
            yield (self._comparable(record.verdict) for record in backend.read(backend.run(run_id)).records())
        finally:
            with suppress(EvalplaneError):
                backend.cancel(run_id)
                backend.delete(run_id)

    def _comparable(self, verdict: Verdict) -> Verdict:
        """Drops the rewards that this version's grader added, since the stored run has none to compare them with."""
        added = set(self.taskset().reward_names) - set(self.source.run.manifest.rewards)
        if not added:
            return verdict
        rewards = {name: value for name, value in verdict.rewards.items() if name not in added}
        return verdict.model_copy(update={"rewards": rewards})

    def _plan(self, by_task: Mapping[str, SpooledAnswers]) -> Plan:
        tasks = [PlannedTask(self.tasks()[task_id], _UniqueAnswers(answers)) for task_id, answers in by_task.items()]
        run = self.source.run
        chosen = {
            "tasks": len(tasks),
            "trials": sum(len(answers) for _, answers in tasks),
            "trials_digest": json_digest(*((task.digest, len(answers)) for task, answers in tasks)),
            "solver": SolverSpec(kind="run", run_id=run.id, run_manifest_digest=run.manifest.digest),
            "rewards": tuple(self.taskset().reward_names),
            "predecessors": (),
            "until": None,
            "k": (1,),
            "cache": False,
            "own_references": self.own_references,
            "agents": run.manifest.agents and run.manifest.agents.model_copy(update={"roles": {}}),
        }
        return Plan(self.spec, self.here.model_copy(update=chosen), tasks)

    @cached_property
    def here(self) -> Manifest:
        """The run's manifest, with the grader, sandbox, Python and limits that are used here."""
        run, tier = self.source.run, choose_tier(self.spec, self.settings)
        check_sandbox(self.spec, self.settings)
        taskset = self.taskset()
        here: dict[str, object] = {
            "options": self.spec.options,
            "grader_digest": taskset.grader_digest,
            "tier": tier,
            "runtime": inspect_runtime(tier, self.settings, self.spec.python, taskset.runtime),
            "limits": run.manifest.limits.model_copy(update=dict(self.spec.limits)),
        }
        if taskset.name.startswith(PREFIX):
            here |= {"taskset": taskset.name, "options": taskset.recorded_options()}
        return run.manifest.model_copy(update=here)
