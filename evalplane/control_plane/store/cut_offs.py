"""The cache of how many of a run's replies were cut off."""

from typing import NamedTuple

from evalplane.control_plane.store.database import Connection, transaction

_SAVE = """
INSERT INTO cut_off_counts SELECT id, %(sequence)s, %(reopened)s, %(trials)s FROM runs WHERE id = %(run)s FOR KEY SHARE
ON CONFLICT (run_id) DO UPDATE SET sequence = excluded.sequence, reopened = excluded.reopened, trials = excluded.trials
WHERE (excluded.reopened, excluded.sequence) > (cut_off_counts.reopened, cut_off_counts.sequence)
"""


class CutOffCount(NamedTuple):
    sequence: int
    reopened: int
    trials: int


@transaction
def get(connection: Connection, run_id: str, reopened: int) -> CutOffCount:
    """Returns the cached count, or zero if errors were retried since, as the old count may include those trials."""
    query = "SELECT sequence, reopened, trials FROM cut_off_counts WHERE run_id = %s AND reopened = %s"
    row = connection.execute(query, (run_id, reopened)).fetchone()
    return CutOffCount(*row) if row else CutOffCount(0, reopened, 0)


@transaction
def save(connection: Connection, run_id: str, count: CutOffCount) -> None:
    connection.execute(_SAVE, {"run": run_id, **count._asdict()})
