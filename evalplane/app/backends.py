"""Opens a backend: a server, or the storage that this machine's settings name."""

import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from evalplane.app.local_servers import own_server, own_token
from evalplane.app.settings import Settings, load_settings
from evalplane.app.stack.embedded import EmbeddedStack, has_state
from evalplane.app.stack.programs import Programs
from evalplane.app.stack.servers import LOOPBACK, USER
from evalplane.domain.backend import WaitForWork
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Run, RunSpec
from evalplane.domain.service import RunStatus
from evalplane.reports.reader import RunReader

if TYPE_CHECKING:
    from evalplane.app.local_backend import LocalBackend
    from evalplane.client.backend import RemoteBackend
    from evalplane.control_plane.bucket import Bucket
    from evalplane.control_plane.storage import Storage
    from evalplane.control_plane.store.database import Database

_OUTAGE_SECONDS_AT_START = {"embedded": 30.0, "own": 2.0}


class Backend(Protocol):
    def start(self, spec: RunSpec) -> Run:
        """Checks the input, freezes the manifest and queues the trials."""

    def work(self, run: Run) -> AbstractContextManager[WaitForWork]:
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
def open_backend(
    settings: Settings, meanwhile: Callable[[], object] = lambda: None, started: EmbeddedStack | None = None
) -> Iterator["LocalBackend"]:
    """`meanwhile` runs while the servers start. `started` is what `starting_early` gave."""
    with nullcontext(started) if started else _joined_stack(settings) as stack:
        from evalplane.app.local_backend import LocalBackend  # Only now that the servers are starting.

        with _connected(settings, stack, meanwhile) as storage:
            yield LocalBackend(settings, storage)


def starting_early(settings: Settings) -> AbstractContextManager[EmbeddedStack | None]:
    """Starts the embedded servers, unless that would first have to install them or make their folder."""
    is_set_up = has_state(settings.home) and not Programs(settings).missing(["postgresql", "minio"])
    return _joined_stack(settings) if is_set_up else nullcontext()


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


@contextmanager
def open_storage(settings: Settings) -> Iterator["Storage"]:
    """Opens the storage, starting the embedded servers if needed."""
    with _joined_stack(settings) as stack, _connected(settings, stack, lambda: None) as storage:
        yield storage


@contextmanager
def _connected(settings: Settings, stack: EmbeddedStack, meanwhile: Callable[[], object]) -> Iterator["Storage"]:
    # The drivers take as long to import as the servers take to start.
    from evalplane.control_plane.storage import Storage, StorageAddress

    meanwhile()
    if stack.has_new_database:
        importlib.import_module("alembic.command")  # The migrations will need it.
    stack.wait_until_ready()
    with closing(Storage(StorageAddress(_database_url(settings, stack), _bucket(settings, stack)))) as storage:
        is_own = settings.database_url or settings.has_own_bucket
        storage.prepare(_OUTAGE_SECONDS_AT_START["own" if is_own else "embedded"])
        yield storage


@contextmanager
def open_database(settings: Settings) -> Iterator["Database"]:
    """Opens the database without migrating it. An external database needs no bucket for this."""
    from evalplane.control_plane.store.database import Database
    from evalplane.domain.failures import OutageTimer

    with ExitStack() as opened:
        if settings.database_url:
            url, outage_seconds = settings.database_url.get_secret_value(), _OUTAGE_SECONDS_AT_START["own"]
        else:
            stack = opened.enter_context(_joined_stack(settings))
            stack.wait_until_ready()
            url, outage_seconds = _database_url(settings, stack), _OUTAGE_SECONDS_AT_START["embedded"]
        yield opened.enter_context(closing(Database(url, OutageTimer(outage_seconds))))


@contextmanager
def _joined_stack(settings: Settings) -> Iterator[EmbeddedStack]:
    stack = EmbeddedStack(settings, Programs(settings))
    try:
        stack.join()
        yield stack
    finally:
        stack.leave()


def _database_url(settings: Settings, stack: EmbeddedStack) -> str:
    if settings.database_url:
        return settings.database_url.get_secret_value()
    port, password = stack.login("postgresql")
    return f"postgresql://{USER}:{password}@{LOOPBACK}:{port}/postgres?sslmode=disable&gssencmode=disable"


def _bucket(settings: Settings, stack: EmbeddedStack) -> "Bucket":
    from evalplane.control_plane.bucket import Bucket

    if not settings.has_own_bucket:
        port, password = stack.login("minio")
        return Bucket(f"http://{LOOPBACK}:{port}", "evalplane", USER, password)
    endpoint, region = settings.s3_endpoint, settings.s3_region
    if endpoint and settings.s3_access_key:
        region = region or "us-east-1"
    else:
        from evalplane.control_plane import aws  # Slow to import.

        endpoint, region = aws.locate(endpoint, region)
    keys = settings.s3_access_key, settings.s3_secret_key.get_secret_value()
    name = settings.s3_bucket or "evalplane"
    return Bucket(endpoint, name, *keys, region, settings.s3_prefix, settings.s3_instance_role)
