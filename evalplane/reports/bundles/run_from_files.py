"""The base class for bundles and run folders: a run that is read from files, once they have all been audited."""

import hashlib
import math
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from evalplane.domain.base import json_digest, sha256
from evalplane.domain.errors import DamagedArtifact, NotFound
from evalplane.domain.proofs import Finding, FindingKind, Verification
from evalplane.domain.report import ModelUse, Setbacks
from evalplane.domain.runs import MAX_TRIALS, Manifest
from evalplane.domain.text import counted, shorten
from evalplane.domain.trials import GivenAnswer, Task, TrialRecord
from evalplane.reports.bundles.archive import UnreadableFile
from evalplane.reports.bundles.ledger import RowCounter
from evalplane.reports.bundles.row_parser import FindingLog
from evalplane.reports.bundles.rows import REPORT, ListedTask, TrialSlot
from evalplane.reports.comparison import differing_fields
from evalplane.reports.reader import RunReader

_MAX_REWARDS, _MAX_K = 256, 1000
# Report fields whose wording differs between versions. The figures behind them are still checked.
_PROSE = ("warnings", "interval_method")


class RunFromFiles(RunReader):
    """Call `audit` first. The run can be read only if that sets `is_counted`."""

    manifest_file: ClassVar[str]
    tasks_file: ClassVar[str]
    has_digest: ClassVar[bool] = False

    has_attempts = is_from_other_version = is_counted = False
    has_inputs = True
    digest: str | None = None
    _model_use: ModelUse | None = None
    _setbacks: Setbacks | None = None

    def __init__(self, path: Path, name: str) -> None:  # `_load` sets the run.
        self.path, self.name = path, name
        self.findings = FindingLog()
        self.unchecked: list[str] = []

    @abstractmethod
    def _load(self) -> None:
        """Sets `run`, `tasks` and `description`."""

    @abstractmethod
    def _slots(self) -> Iterator[TrialSlot]: ...

    @abstractmethod
    def _recount(self, count: RowCounter) -> None:
        """Sets `_model_use` and `_setbacks`, and records where the stored report differs from the rows."""

    @abstractmethod
    def _file_blocks(self, digest: str) -> Iterator[bytes]: ...

    def audit(self, has_other_grader: Callable[[Manifest], bool]) -> None:
        try:
            self._load()
            self.is_from_other_version = has_other_grader(self.run.manifest)
            self._check_plan()
            count = RowCounter(self)
            self._count_slots(count)
            counts = dict(count.tally.counts)
            self.run = self.run.model_copy(update={"counts": counts, "last_sequence": count.tally.committed})
            self.tally = count.tally
            self._recount(count)
            self.is_counted = True
        except UnreadableFile as error:
            self.note("format", error.file, error.text)

    def note(self, kind: FindingKind, file: str, text: str) -> None:
        """Adds a finding, even if the limit on findings has been reached."""
        self.findings.found[Finding(kind=kind, file=shorten(file), text=shorten(text, 500))] = None

    def verification(self) -> Verification:
        found, report = list(self.findings.found), self.report() if self.is_counted else None
        return Verification(ok=not found, digest=self.digest, findings=found, unchecked=self.unchecked, report=report)

    def mark_damaged(self, damage: str) -> None:
        self.tally.damage = damage
        self.run = self.run.model_copy(update={"damage": damage})

    def model_use(self) -> ModelUse | None:
        return self._model_use

    def setbacks(self) -> Setbacks | None:
        return self._setbacks

    def trials_per_task(self) -> dict[str, int]:
        return {task.task_id: task.trials for task in self.tasks}

    def task(self, task_id: str) -> Task:
        task = self._listed(task_id).task
        if task is None:
            raise NotFound(f"{self.name} names its tasks, and does not hold them")
        return task

    def slots(self) -> Iterator[TrialSlot]:
        try:
            yield from self._slots()
        except UnreadableFile as error:
            raise DamagedArtifact(f"{self.name} changed while it was read: {error.file} {error.text}") from None

    def records(self, task_id: str | None = None) -> Iterator[TrialRecord]:
        last = None if task_id is None else (task_id, self._listed(task_id).trials - 1)
        for slot in self.slots():
            if slot.record and task_id in (None, slot.task_id):
                yield slot.record
            if slot[:2] == last:
                return

    def open_file(self, digest: str) -> BinaryIO:
        file, found = tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115 - The caller closes it.
        try:
            for block in self._file_blocks(digest):
                found.update(block)
                file.write(block)
            is_intact = found.hexdigest() == digest
        except UnreadableFile:
            is_intact = False
        if not is_intact:
            file.close()
            raise DamagedArtifact(f"the file {digest} of {self.name} does not match its digest")
        file.seek(0)
        return file

    @cached_property
    def _by_id(self) -> dict[str, ListedTask]:
        return {task.task_id: task for task in self.tasks}

    def _listed(self, task_id: str) -> ListedTask:
        if task_id not in self._by_id:
            raise NotFound(f"{self.name} has no task {shorten(task_id)!r}. Its first is {self.tasks[0].task_id}.")
        return self._by_id[task_id]

    def _planned(self) -> Iterator[tuple[str, int]]:
        return ((task.task_id, sample) for task in self.tasks for sample in range(task.trials))

    def _check_plan(self) -> None:
        """Checks the tasks against the manifest.

        A problem that prevents counting raises, and others become findings.
        """
        manifest, tasks = self.run.manifest, self.tasks
        trials = sum(task.trials for task in tasks)
        if not 0 < trials <= MAX_TRIALS or len(self._by_id) < len(tasks):
            raise UnreadableFile(self.tasks_file, f"should name each task once, with 1 to {MAX_TRIALS:,} trials in all")
        if (len(tasks), trials) != (manifest.tasks, manifest.trials):
            listed = f"{counted(len(tasks), 'task')} with {counted(trials, 'trial')}"
            raise UnreadableFile(
                self.tasks_file, f"lists {listed}, but the manifest has {manifest.tasks:,} with {manifest.trials:,}"
            )
        fewest = min(task.trials for task in tasks)
        if not (0 < len(manifest.k) <= _MAX_K and all(0 < k <= fewest for k in manifest.k)):
            raise UnreadableFile(self.manifest_file, f"k should be a list of numbers from 1 to {fewest}")
        if not 0 < len(set(manifest.rewards)) == len(manifest.rewards) <= _MAX_REWARDS:
            raise UnreadableFile(self.manifest_file, f"rewards should be 1 to {_MAX_REWARDS} different names")
        groups = (ids for view in self.description.groups.values() for ids in view.values())
        if not all(task_id in self._by_id for ids in groups for task_id in ids):
            raise UnreadableFile(self.tasks_file, "lacks a task that the report's groups name")
        if tasks[0].digest:
            self._check_task_digests()

    def _check_task_digests(self) -> None:
        manifest, tasks = self.run.manifest, self.tasks
        for task in tasks:
            if task.data is not None and sha256(task.data) != task.digest:
                self.findings.add("task", self.tasks_file, "the task does not match its digest", task.task_id)
        if json_digest(*((task.digest, task.trials) for task in tasks)) != manifest.trials_digest:
            self.findings.add("claim", self.manifest_file, "trials_digest is not that of the listed tasks")
        if not manifest.subset and json_digest(*(task.digest for task in tasks)) != manifest.dataset.digest:
            self.findings.add("claim", self.manifest_file, "dataset.digest is not that of the listed tasks")

    def _count_slots(self, count: RowCounter) -> None:
        """Also checks any answers that were given to the run against the manifest's digest."""
        pinned = self.has_inputs and self.run.manifest.solver.answers_digest
        by_task, is_damaged = [], False
        task_answers: list[str | None] = []
        for slot in self._slots():
            if slot.record and not all(map(math.isfinite, slot.record.verdict.rewards.values())):
                self.findings.add("verdict", "", "a reward is not a finite number", slot.task_id, slot.sample)
            count.add(slot)
            if pinned:
                task_answers.append(GivenAnswer.from_answer(slot.answer).digest if slot.answer else None)
                is_damaged = is_damaged or bool(slot.record and slot.record.damage)
                if len(task_answers) == self._by_id[slot.task_id].trials:
                    by_task.append(json_digest(task_answers))
                    task_answers.clear()
        if pinned and not is_damaged and json_digest(*by_task) != pinned:
            self.findings.add("claim", self.manifest_file, "solver.answers_digest is not that of these answers")

    def _check_report(self, stored: dict[str, Any], recomputed: dict[str, Any]) -> None:
        for key, found, claimed in differing_fields(recomputed, stored):
            if not (_is_close(claimed, found) or (self.is_from_other_version and key in _PROSE)):
                self.findings.add("figure", REPORT, f"{key} is {_brief(claimed)}, but the rows give {_brief(found)}")


def _is_close(claimed: Any, found: Any) -> bool:
    """Machines differ in the last digits of a float."""
    are_floats = isinstance(claimed, float) and isinstance(found, float)
    return are_floats and math.isclose(claimed, found, rel_tol=1e-9, abs_tol=1e-12)


def _brief(value: Any) -> str:
    return shorten(repr(value.value if isinstance(value, Enum) else value), 70)
