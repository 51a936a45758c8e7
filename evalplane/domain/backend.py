"""The interface between the command line and whatever stores and executes runs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, TypeVar

from evalplane.domain.errors import BadInput
from evalplane.domain.report import ModelUse, Report, Setbacks
from evalplane.domain.runs import Run, RunSpec
from evalplane.domain.scores import Scores
from evalplane.domain.service import RunStatus
from evalplane.domain.trials import Attempt, Task, TrialRecord

Found = TypeVar("Found", Run, RunStatus)


class OpenRun(Protocol):
    """One run to read, whether it lies in a store, on a server, in a bundle or in a folder."""

    @property
    def name(self) -> str:
        """The run's id or path, for messages and for commands that the user may copy."""

    @property
    def run(self) -> Run: ...

    def report(self) -> Report:
        """Computes the report from the trials. A report stored in a file is never trusted."""

    def scores(self) -> Scores: ...

    def trials_per_task(self) -> dict[str, int]: ...

    def task(self, task_id: str) -> Task:
        """Raises NotFound if a bundle or folder lacks its content."""

    def records(self, task_id: str | None = None) -> Iterator[TrialRecord]:
        """Committed trials, by task and then by sample."""

    def attempts(self, task_id: str | None = None, sample: int | None = None) -> Iterator[Attempt]:
        """Yields attempts ordered by task, sample and age. A run folder has none."""


class Work(Protocol):
    def wait(self, seconds: float) -> None:
        """Returns early when the work is over. Raises StopRun when it cannot go on."""


class Backend(Protocol):
    def start(self, spec: RunSpec) -> Run:
        """Checks the input, freezes the manifest and queues the trials."""

    def work(self, run: Run) -> AbstractContextManager[Work]:
        """Starts workers for the run, or only waits if a server's workers execute it."""

    def resume(self, run_id: str, spec: RunSpec, folder: Path | None, *, retry_errors: bool = False) -> Run:
        """Changes where and how fast a run is worked on, and its budget. Where the grader, the runtime or a model's
        settings are no longer those of the manifest, this gives the run's successor instead."""

    def run(self, run_id: str) -> Run: ...

    def find(self, id_or_prefix: str) -> Run | None: ...

    def runs(self) -> list[Run]: ...

    def unadmitted(self, id_or_prefix: str = "") -> list[RunStatus]:
        """Runs that a server is preparing, or that were refused or cancelled before they had trials."""

    def cancel(self, run_id: str) -> None: ...

    def delete(self, run_id: str) -> None: ...

    def share(self, run_id: str, owners: Sequence[str]) -> None:
        """Replaces the list of owners who may read the run's uploaded tests."""

    def trials_per_task(self, run_id: str) -> dict[str, int]: ...

    def task(self, run_id: str, task_id: str) -> Task: ...

    def model_use(self, run: Run) -> ModelUse | None: ...

    def setbacks(self, run_id: str) -> Setbacks: ...

    def ready_report(self, run_id: str) -> Report | None:
        """The report as a server computed it, or None if the caller must compute it from the trials."""

    def ready_scores(self, run_id: str) -> Scores | None:
        """The scores as the backend summed them, or None if the caller must compute them from the trials."""

    def bundle(self, run_id: str, *, with_tasks: bool) -> Iterator[bytes]:
        """Streams the run's bundle as a zip file."""

    def task_file(self, run_id: str, task_id: str, digest: str) -> Iterator[bytes]:
        """Streams one of the task's files, or an artifact of one of its trials."""

    def inputs(self, run_id: str) -> Iterator[str]:
        """The text of `run-inputs.jsonl`."""

    def records(self, run_id: str, after: int = 0) -> Iterator[TrialRecord]:
        """Committed trials in the order of their `sequence`, with every artifact checked."""

    def records_by_task(self, run_id: str, task_id: str | None = None) -> Iterator[TrialRecord]: ...

    def attempts(self, run_id: str, task_id: str | None = None, sample: int | None = None) -> Iterator[Attempt]: ...


def only_match(id_or_prefix: str, found: Sequence[Found]) -> Found | None:
    if len(found) > 1:
        raise BadInput(f"{id_or_prefix} is the start of several ids: {', '.join(run.id for run in found[:5])}")
    return found[0] if found else None
