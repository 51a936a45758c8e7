"""Computes a stored run's scores from sums in the database, which is much faster than reading each trial."""

from collections.abc import Iterator, Sequence

from evalplane.app.cut_offs import count_cut_off
from evalplane.control_plane.artifacts import Ref
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import contents, runs
from evalplane.domain.errors import DamagedArtifact
from evalplane.domain.failures import Status
from evalplane.domain.runs import Run
from evalplane.domain.scores import Scores
from evalplane.reports.tally import Tally

_TRIALS_AT_ONCE = 20_000
_WHOLE = 1 << 62


def quick_scores(storage: Storage, run: Run) -> Scores | None:
    """Verifies artifacts a pack at a time. Returns None if one is damaged, since only the trials show whether that
    matters."""
    planned = {task.task_id: task.trials for task in runs.tasks(storage.database, run.id)}
    tally = Tally(run.manifest, planned)
    packs: set[str | None] = set()
    for first, last in _stretches(list(planned.values())):
        for row in contents.outcomes(storage.database, run.id, first, last):
            tally.add_alike(Status(row.status), row.rewards, [row.task] * row.trials)
            packs.update((row.answer_pack, row.verdict_pack))
    try:
        for key in filter(None, packs):
            storage.artifacts.get(Ref(key, 0, _WHOLE, key.rpartition("/")[2]))  # A pack is named by its digest.
        cut_off = count_cut_off(storage, run)
    except DamagedArtifact:
        return None
    return tally.scores().model_copy(update={"cut_off": cut_off})


def _stretches(trials: Sequence[int]) -> Iterator[tuple[int, int]]:
    first = held = 0
    for task, number in enumerate(trials):
        held += number
        if held >= _TRIALS_AT_ONCE or task == len(trials) - 1:
            yield first, task
            first, held = task + 1, 0
