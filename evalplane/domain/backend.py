"""What the local backend, the remote backend and the engines share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Run
from evalplane.domain.service import RunStatus

Found = TypeVar("Found", Run, RunStatus)


# Waits for up to the given seconds, or until the work on a run is over. Raises StopRun when it cannot go on.
WaitForWork = Callable[[float], None]


def only_match(id_or_prefix: str, found: Sequence[Found]) -> Found | None:
    if len(found) > 1:
        raise BadInput(f"{id_or_prefix} is the start of several ids: {', '.join(run.id for run in found[:5])}")
    return found[0] if found else None
