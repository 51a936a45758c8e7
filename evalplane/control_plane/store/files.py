"""Which large files the bucket holds. A row is written after its object, and touched before each new use."""

from collections.abc import Sequence

from evalplane.control_plane.store.database import Connection, transaction

# Rows are locked in digest order, so that two admissions of the same tasks cannot deadlock.
_TOUCH = """
UPDATE files SET used_at = now()
WHERE digest IN (SELECT digest FROM files WHERE digest = ANY (%s) ORDER BY digest FOR NO KEY UPDATE)
RETURNING digest, size
"""


@transaction
def touch(connection: Connection, digests: Sequence[str]) -> dict[str, int]:
    """Marks the files as recently used, and returns the sizes of those that are stored."""
    return {row.digest: row.size for row in connection.execute(_TOUCH, (list(digests),))}


@transaction
def add(connection: Connection, digest: str, size: int) -> None:
    connection.execute(
        "INSERT INTO files (digest, size) VALUES (%s, %s) ON CONFLICT (digest) DO UPDATE SET used_at = now()",
        (digest, size),
    )


@transaction
def forget(connection: Connection, digest: str) -> None:
    connection.execute("DELETE FROM files WHERE digest = %s", (digest,))


@transaction
def total_size(connection: Connection) -> int:
    return int(connection.execute("SELECT coalesce(sum(size), 0) AS size FROM files").fetchall()[0].size)


@transaction
def add_uploader(connection: Connection, digest: str, owner: str) -> None:
    connection.execute(
        "INSERT INTO uploaders SELECT digest, %s FROM files WHERE digest = %s FOR KEY SHARE ON CONFLICT DO NOTHING",
        (owner, digest),
    )


@transaction
def uploaded_by(connection: Connection, digests: Sequence[str], owner: str) -> list[str]:
    query = "SELECT digest FROM uploaders WHERE digest = ANY (%s) AND owner = %s"
    return [row.digest for row in connection.execute(query, (list(digests), owner))]
