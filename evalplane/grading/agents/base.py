"""Names that tasksets for agents share, and who is to blame for a box that is lost during set-up."""

from collections.abc import Iterator
from contextlib import contextmanager

from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import BoxLost, InfraFault

REWARD = "reward"
BY_REFERENCE = "by_reference"  # a key in `Answer.state` that marks the reference's answers
BROKE_GRADING = "broke_grading"
TRIAL_NOTES = {BROKE_GRADING: "failed because the agent broke its box or its grading, which works in a fresh box"}


@contextmanager
def setting_up() -> Iterator[None]:
    """Reports a lost or out-of-memory box as a set-up fault, since the solver has not acted in it yet."""
    try:
        yield
    except BoxLost as error:
        raise InfraFault(f"set-up: {error}", retry=error.retry) from None
    except BoxOutOfMemory as error:
        raise InfraFault(f"set-up: {error}") from None
