"""Puts a run's results in order, and keeps its counts exact.

A transaction writes its results as one batch, each with its place in that batch. Only then does it lock the run's row,
and give the batch the next range of sequence numbers. So commits to one run do most of their work side by side, and
still become visible in the order of their numbers.
"""

import json
import secrets
from collections import Counter
from typing import Any

from evalplane.control_plane.store.database import Connection
from evalplane.telemetry import instruments

_RUN_LOCKS = int.from_bytes(b"runs")

# For a query with the parameter `run`: the sequence number of a row of `results`.
SEQUENCE = "place + (SELECT after FROM result_batches WHERE run_id = %(run)s AND id = batch) AS sequence"

# For a query with the parameters `run`, `after` and `limit`: the next results, with their sequence numbers. The inner
# LIMITs keep each scan in the order of its index, so that a page reads no rows beyond itself.
NEXT_RESULTS = """(
    SELECT written.*, after + place AS sequence FROM (
        SELECT id, after FROM result_batches WHERE run_id = %(run)s AND last_sequence > 0 AND last_sequence > %(after)s
        ORDER BY last_sequence LIMIT 2147483647
    ) AS batches, LATERAL (
        SELECT * FROM results WHERE run_id = %(run)s AND batch = id AND place > 0 AND place > %(after)s - after
        ORDER BY place LIMIT %(limit)s
    ) AS written
    LIMIT %(limit)s
) AS results"""

# A frozen worker must not keep its locks.
_BE_QUICK = "set_config('idle_in_transaction_session_timeout', '15s', true)"

_PUBLISH = """
WITH run AS (
    UPDATE runs SET last_sequence = last_sequence + %(size)s, committed = committed + %(size)s,
        counts = counts || (
            SELECT jsonb_object_agg(key, value::int + coalesce((counts -> key)::int, 0)) FROM jsonb_each(%(added)s)
        ),
        finished_at = CASE WHEN committed + %(size)s = trials THEN now() END
    WHERE id = %(run)s RETURNING last_sequence
)
INSERT INTO result_batches SELECT %(run)s, %(batch)s, last_sequence - %(size)s, last_sequence FROM run
"""


def lock_run(connection: Connection, run_id: str) -> None:
    """Waits for the commits in progress, and keeps new ones out until the transaction ends."""
    connection.execute(f"SELECT {_BE_QUICK}, pg_advisory_xact_lock(%s, hashtext(%s))", (_RUN_LOCKS, run_id))
    take_turn(connection, run_id)


def share_run(connection: Connection, run_id: str) -> None:
    """Keeps `lock_run` out until the transaction ends, but lets other commits in."""
    connection.execute(f"SELECT {_BE_QUICK}, pg_advisory_xact_lock_shared(%s, hashtext(%s))", (_RUN_LOCKS, run_id))


def take_turn(connection: Connection, run_id: str) -> None:
    """Waits until no other transaction is between this call and its end. Those before it are then visible."""
    connection.execute("SELECT FROM runs WHERE id = %s FOR NO KEY UPDATE", (run_id,))


class ResultBatch:
    """The results that one transaction adds to a run."""

    def __init__(self, connection: Connection, run_id: str) -> None:
        self._connection, self._names = connection, {"run": run_id, "batch": secrets.randbits(63)}
        self._statuses: Counter[str] = Counter()

    @property
    def size(self) -> int:
        return self._statuses.total()

    def write(self, statement: str, **parameters: Any) -> None:
        """`statement` is a WITH clause whose last part, `written`, inserts results and returns their statuses. It gets
        the parameters `run` and `batch`, and `placed`, after which its places start."""
        counting = f"{statement} SELECT status, count(*) FROM written GROUP BY status"
        rows = self._connection.execute(counting, {**self._names, "placed": self.size, **parameters})
        self._statuses.update(dict(rows.fetchall()))

    def publish(self) -> None:
        """Numbers the results and counts them. This locks the run's row, so it should come last."""
        if self.size:
            self._connection.execute(_PUBLISH, {**self._names, "size": self.size, "added": json.dumps(self._statuses)})
        for status, number in self._statuses.items():
            instruments.VERDICTS.record(number, status=status)
