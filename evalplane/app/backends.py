"""Opens a backend: a server, or the store that this machine's settings name."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from evalplane.app.local_servers import own_server, own_token
from evalplane.app.open_storage import open_storage
from evalplane.app.settings import Settings, load_settings
from evalplane.domain.backend import Backend
from evalplane.domain.errors import BadInput

if TYPE_CHECKING:
    from evalplane.app.local_backend import LocalBackend
    from evalplane.client.backend import RemoteBackend


def connect(server: str | None, *, offline: bool = False) -> AbstractContextManager[Backend]:
    return remote_backend(server) if server else open_backend(load_settings(offline=offline))


@contextmanager
def open_backend(settings: Settings, meanwhile: Callable[[], object] = lambda: None) -> Iterator["LocalBackend"]:
    with open_storage(settings, meanwhile) as storage:
        from evalplane.app.local_backend import LocalBackend  # Only now that the servers are starting.

        yield LocalBackend(settings, storage)


@contextmanager
def remote_backend(server: str) -> Iterator["RemoteBackend"]:
    from evalplane.client.backend import RemoteBackend
    from evalplane.client.client import Client

    with Client(server, os.environ.get("EVALPLANE_TOKEN") or own_token(load_settings().home, server)) as client:
        yield RemoteBackend(client)


def require_server(server: str | None, needed_by: str) -> str:
    """Returns `server`, or else the one that this user has started on this machine."""
    server = server or own_server(load_settings().home)
    if not server:
        raise BadInput(f"{needed_by} needs a server. Start one with `evalplane serve`, or name one with --server URL.")
    return server
