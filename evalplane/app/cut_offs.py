"""Counts the replies that were cut off, for the places that show a run without reading its trials."""

import math
import time
from contextlib import suppress

from evalplane.control_plane.artifacts import Ref
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import cut_offs, results
from evalplane.domain.errors import DamagedArtifact, StopRun
from evalplane.domain.runs import Run
from evalplane.domain.trials import Answer

_MAX_LIST_SECONDS = 2.0


def list_deadline() -> float:
    """When a server's run list stops counting, so that large runs do not delay it. The next request resumes the
    count."""
    return time.monotonic() + _MAX_LIST_SECONDS


def with_cut_off(storage: Storage, run: Run, deadline: float = math.inf) -> Run:
    """Returns the run with its cut-off count, which stays unknown if the answers cannot be read by the deadline."""
    with suppress(DamagedArtifact, StopRun, TimeoutError):
        return run.model_copy(update={"cut_off": count_cut_off(storage, run, deadline)})
    return run


def count_cut_off(storage: Storage, run: Run, deadline: float = math.inf) -> int:
    """Counts the cut-off replies. Progress is saved, so each answer is read only once."""
    if run.manifest.solver.kind in ("samples", "reference", "nop"):
        return 0
    count = cut_offs.get(storage.database, run.id, run.last_sequence - run.committed)
    while count.sequence < run.last_sequence:
        if time.monotonic() > deadline:
            raise TimeoutError
        rows = results.after_sequence(storage.database, run.id, count.sequence)
        found = sum(_is_cut_off(storage.artifacts.get(Ref.parse(row.answer))) for row in rows if row.answer)
        count = count._replace(sequence=rows[-1].sequence if rows else run.last_sequence, trials=count.trials + found)
        cut_offs.save(storage.database, run.id, count)
    return count.trials


def _is_cut_off(answer: bytes) -> bool:
    """Searches the bytes first, so that most answers need no parsing."""
    return b'"cut_off"' in answer and "cut_off" in Answer.from_bytes(answer).flags
