"""What an attempt leaves to be committed."""

from collections.abc import Iterator
from dataclasses import dataclass

from evalplane.control_plane.store.commits import Failed, Graded, Solved
from evalplane.domain.errors import InfraFault, Withdrawn
from evalplane.domain.failures import Status
from evalplane.domain.trials import Answer, TrialName, Verdict


@dataclass(frozen=True)
class NewAnswer:
    token: int
    answer: Answer
    grade_key: str

    @property
    def artifacts(self) -> tuple[Answer | Verdict, ...]:
        return (self.answer,)

    def stored(self, refs: Iterator[str]) -> Solved:
        return Solved(self.token, next(refs), self.grade_key)


@dataclass(frozen=True)
class NewVerdict:
    token: int
    verdict: Verdict
    cached_from: TrialName | None = None
    answer: Answer | None = None  # where one attempt has both solved and graded

    @property
    def artifacts(self) -> tuple[Answer | Verdict, ...]:
        return (self.answer, self.verdict) if self.answer else (self.verdict,)

    def stored(self, refs: Iterator[str]) -> Graded:
        answer = next(refs) if self.answer else None
        return Graded(self.token, self.verdict, next(refs), self.cached_from, answer)


Product = NewAnswer | NewVerdict | Failed


def fault_verdict(fault: InfraFault) -> Verdict:
    """The verdict for a fault that ends its trial."""
    reason, _, details = str(fault).partition("\n")
    status = Status.CANCELLED if isinstance(fault, Withdrawn) else Status.INFRA_ERROR
    return Verdict(status=status, reason=reason, logs={"error": details} if details else {})
