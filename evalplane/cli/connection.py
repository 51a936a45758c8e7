"""Opens the backend for a command: a server, or this machine's own store."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from evalplane.app.local_servers import own_server, own_token
from evalplane.app.settings import load_settings
from evalplane.cli.options import CommandOptions
from evalplane.domain.backend import Backend
from evalplane.domain.errors import BadInput

if TYPE_CHECKING:
    from evalplane.client.backend import RemoteBackend


def connect(server: str | None, *, offline: bool = False) -> AbstractContextManager[Backend]:
    if server:
        return remote_backend(server)
    from evalplane.app.backends import open_backend

    return open_backend(load_settings(offline=offline))


@contextmanager
def remote_backend(server: str) -> Iterator["RemoteBackend"]:
    from evalplane.client.backend import RemoteBackend
    from evalplane.client.client import Client

    with Client(server, os.environ.get("EVALPLANE_TOKEN") or own_token(load_settings().home, server)) as client:
        yield RemoteBackend(client)


def with_server(options: CommandOptions, needed_by: str) -> CommandOptions:
    """If no server is named, uses the one that this user has started on this machine."""
    server = options.server or own_server(load_settings().home)
    if not server:
        raise BadInput(f"{needed_by} needs a server. Start one with `evalplane serve`, or name one with --server URL.")
    return options._replace(server=server)
