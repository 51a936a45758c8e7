"""The interface to everything in a run, whether it is in the store, a bundle or a folder."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple, Protocol

from evalplane.domain.calls import CallRow
from evalplane.domain.interface import Description
from evalplane.domain.runs import Run
from evalplane.domain.trials import Answer, Attempt, Task, TrialRecord
from evalplane.reports.bundles.rows import OtherRoles, TaskRow


class Listed(NamedTuple):
    task_id: str
    digest: str  # empty in a folder that is older than `run-inputs.jsonl`
    trials: int
    files: tuple[str, ...]  # digests of the files that `data` refers to
    data: bytes | None

    @classmethod
    def from_row(cls, row: TaskRow) -> "Listed":
        data = None if row.data is None else row.data.encode("utf-8", "surrogateescape")
        return cls(row.task_id, row.digest, row.trials, row.files, data)

    @property
    def task(self) -> Task | None:
        return None if self.data is None else Task(self.task_id, self.data)

    def fields(self, *, with_data: bool = True) -> dict[str, object]:
        data = self.data.decode("utf-8", "surrogateescape") if with_data and self.data is not None else None
        return {**self._asdict(), "data": data}


class Slot(NamedTuple):
    """A planned trial. A pending one has no record, and may have an answer."""

    task_id: str
    sample: int
    answer: Answer | None
    record: TrialRecord | None


class Contents(Protocol):
    @property
    def run(self) -> Run: ...

    @property
    def tasks(self) -> Sequence[Listed]: ...

    @property
    def description(self) -> Description: ...

    @property
    def has_attempts(self) -> bool: ...

    @property
    def reported_model(self) -> str | None: ...

    @property
    def other_roles(self) -> OtherRoles: ...

    def slots(self) -> Iterator[Slot]:
        """Every planned trial, by task and then by sample."""

    def given_answers(self) -> Iterator[tuple[str, int, bytes]]:
        """Yields the task id, sample and bytes of each answer, by task and then by sample."""

    def attempts(self) -> Iterator[Attempt]: ...

    def calls(self) -> Iterator[CallRow]:
        """Yields the model calls, ordered by task, then sample, then age."""

    def file_sizes(self, digests: Sequence[str]) -> dict[str, int]:
        """Returns the sizes of the given files, leaving out any that are not present."""

    def open_file(self, digest: str) -> BinaryIO:
        """Opens a file after checking it against its digest. The caller closes it."""
