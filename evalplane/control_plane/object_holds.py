"""Protects objects from gc, from before they are written until rows refer to them."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import holds
from evalplane.control_plane.store.database import Database
from evalplane.domain.errors import StorageDown

_POLL_SECONDS = 0.05


class Hold:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.id = secrets.token_hex(8)
        self._names: set[str] = set()

    def add(self, *names: str) -> None:
        """Adds the names to the hold, first waiting for any removal of them that is under way."""
        new = sorted(set(names) - self._names)
        if new:
            while not holds.take(self._database, self.id, new):
                time.sleep(_POLL_SECONDS)
            self._names.update(new)

    @property
    def fenced(self) -> Database:
        """The database to write references through: its transactions fail if gc has broken the hold."""
        return self._database.guarded(lambda connection: holds.check(connection, self.id, len(self._names)))


@contextmanager
def holding(storage: Storage) -> Iterator[Hold]:
    storage.sign_bucket()
    hold, is_down = Hold(storage.database), False
    try:
        yield hold
    except StorageDown:
        is_down = True  # Skip the release, which would wait out the outage again. gc breaks stale holds.
        raise
    finally:
        if not is_down:
            with suppress(StorageDown):
                holds.release(storage.database, hold.id)
