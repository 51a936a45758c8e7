"""A backend stores and executes runs. It is a server, or the store that this machine's settings name."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from evalplane.app.local_servers import own_server, own_token
from evalplane.app.open_storage import open_storage
from evalplane.app.settings import Settings, load_settings
from evalplane.domain.backend import Work
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Run, RunSpec
from evalplane.domain.service import RunStatus
from evalplane.reports.reader import RunReader

if TYPE_CHECKING:
    from evalplane.app.local_backend import LocalBackend
    from evalplane.client.backend import RemoteBackend


class Backend(Protocol):
    def start(self, spec: RunSpec) -> Run:
        """Checks the input, freezes the manifest and queues the trials."""

    def work(self, run: Run) -> AbstractContextManager[Work]:
        """Starts workers for the run, or only waits if a server's workers execute it."""

    def resume(self, run_id: str, spec: RunSpec, folder: Path | None, *, retry_errors: bool = False) -> Run:
        """Changes where and how fast a run is worked on, and its budget. Where the grader, the runtime or a model's
        settings are no longer those of the manifest, this gives the run's successor instead."""

    def run(self, run_id: str) -> Run: ...

    def find(self, id_or_prefix: str) -> Run | None: ...

    def runs(self) -> list[Run]: ...

    def unadmitted(self, id_or_prefix: str = "") -> list[RunStatus]:
        """Runs that a server is preparing, or that were refused or cancelled before they had trials."""

    def cancel(self, run_id: str) -> None: ...

    def delete(self, run_id: str) -> None: ...

    def share(self, run_id: str, owners: Sequence[str]) -> None:
        """Replaces the list of owners who may read the run's uploaded tests."""

    def read(self, run: Run, name: str | None = None) -> RunReader: ...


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
