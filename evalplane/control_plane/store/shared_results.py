"""Results that are computed once and shared by all workers and runs, such as a task's expected values."""

from collections.abc import Sequence

from evalplane.control_plane.store.database import Connection, transaction
from evalplane.domain.base import sha256

# Another attempt can take over a reservation once the attempt that holds it has ended or lost its lease.
_RESERVE = """
INSERT INTO shared_results AS shared (key, task_digest, maker) VALUES (%(key)s, %(task)s, %(token)s)
ON CONFLICT (key) DO UPDATE SET maker = %(token)s
WHERE shared.data IS NULL AND (shared.maker = %(token)s OR NOT EXISTS (
    SELECT FROM attempts WHERE token = shared.maker AND outcome IS NULL AND lease_until > now()
))
"""


@transaction
def read_or_reserve(connection: Connection, key: str, task_digest: str, token: int) -> bytes | bool:
    """Returns the stored result, or True if the caller should compute it, or False while another attempt does."""
    row = connection.execute("SELECT data, digest FROM shared_results WHERE key = %s", (key,), binary=True).fetchone()
    if row and row.data is not None:
        if sha256(row.data) == row.digest:
            return bytes(row.data)
        connection.execute("DELETE FROM shared_results WHERE key = %s", (key,))
    return bool(connection.execute(_RESERVE, {"key": key, "task": task_digest, "token": token}).rowcount)


@transaction
def fill(connection: Connection, key: str, data: bytes, cpu_seconds: float) -> None:
    """Stores the result, unless one is already stored."""
    connection.execute(
        "UPDATE shared_results SET data = %s, digest = %s, cpu_seconds = %s WHERE key = %s AND data IS NULL",
        (data, sha256(data), cpu_seconds, key),
    )


@transaction
def costs(connection: Connection, task_digests: Sequence[str]) -> dict[str, float]:
    """How much CPU time each task's shared results took, where that is known."""
    rows = connection.execute(
        """
        SELECT task_digest, max(cpu_seconds) AS seconds FROM shared_results
        WHERE task_digest = ANY (%s) AND data IS NOT NULL GROUP BY task_digest
        """,
        (list(task_digests),),
    )
    return {row.task_digest: row.seconds for row in rows}
