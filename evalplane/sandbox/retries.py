"""Drops repeated outcomes when a killed job is run again, so that the grader gets each case once."""

from evalplane.domain.programs import Failure, Outcome

# A SIGKILL may come from the host or be caused by the program. If the program caused it, it recurs on a retry.
TRIES_WHEN_KILLED = 3


class OutcomeDeduplicator:
    def __init__(self) -> None:
        self._delivered = self._seen = 0

    def start_again(self) -> None:
        self._seen = 0

    def new_in(self, batch: list[Outcome]) -> list[Outcome]:
        """Returns the outcomes not yet delivered. A failure is last in its batch, and is never skipped."""
        skip = min(max(0, self._delivered - self._seen), len(batch) - isinstance(batch[-1], Failure))
        self._seen += len(batch)
        self._delivered = max(self._delivered, self._seen)
        return batch[skip:]
