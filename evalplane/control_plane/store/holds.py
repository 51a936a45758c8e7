"""Holds that writers take on objects to keep gc from removing them. No name is both held and being removed."""

from collections.abc import Sequence

from evalplane.control_plane.store.database import Connection, transaction
from evalplane.domain.errors import StopRun

# An advisory lock: writers share it while taking a hold, and gc takes it exclusively while choosing what to remove.
LOCK = int.from_bytes(b"evalhold")


@transaction
def database_id(connection: Connection) -> str:
    return str(connection.execute("SELECT id FROM installation").fetchall()[0].id)


@transaction
def take(connection: Connection, holder: str, names: Sequence[str]) -> bool:
    """Takes a hold on all the names. Returns False, holding none, if any of them is being removed."""
    connection.execute("SELECT pg_advisory_xact_lock_shared(%s)", (LOCK,))
    if connection.execute("SELECT FROM removals WHERE key = ANY (%s) AND until > now()", (list(names),)).rowcount:
        return False
    connection.execute(
        "INSERT INTO holds (holder, name) SELECT %s, unnest(%s::text[]) ON CONFLICT DO NOTHING", (holder, list(names))
    )
    return True


def check(connection: Connection, holder: str, count: int) -> None:
    """Raises if gc has broken any of the holds, and otherwise locks them until this transaction ends."""
    if connection.execute("SELECT FROM holds WHERE holder = %s FOR KEY SHARE", (holder,)).rowcount != count:
        raise StopRun("storing the input took so long that gc gave it up for dead. Nothing is lost: try again.")


@transaction
def release(connection: Connection, holder: str) -> None:
    connection.execute("DELETE FROM holds WHERE holder = %s", (holder,))
