"""Opens a backend on this machine's settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from evalplane.app.open_storage import open_storage
from evalplane.app.settings import Settings

if TYPE_CHECKING:
    from evalplane.app.local_backend import LocalBackend


@contextmanager
def open_backend(settings: Settings, meanwhile: Callable[[], object] = lambda: None) -> Iterator["LocalBackend"]:
    with open_storage(settings, meanwhile) as storage:
        from evalplane.app.local_backend import LocalBackend  # Only now that the servers are starting.

        yield LocalBackend(settings, storage)
