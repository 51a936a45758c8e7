"""Opens the storage that the settings name."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from evalplane.app.settings import Settings
from evalplane.app.stack.embedded import EmbeddedStack
from evalplane.app.stack.programs import Programs
from evalplane.app.stack.servers import LOOPBACK, USER

if TYPE_CHECKING:
    from evalplane.control_plane.bucket import Bucket
    from evalplane.control_plane.storage import Storage
    from evalplane.control_plane.store.database import Database

_OUTAGE_SECONDS_AT_START = {"embedded": 30.0, "own": 2.0}


@contextmanager
def open_storage(settings: Settings, meanwhile: Callable[[], object] = lambda: None) -> Iterator["Storage"]:
    """Opens the storage, starting the embedded servers if needed. `meanwhile` runs while they start."""
    with _joined_stack(settings) as stack:
        # The drivers take as long to import as the servers take to start.
        from evalplane.control_plane.storage import Storage, StorageAddress

        meanwhile()
        stack.wait_until_ready()
        with closing(Storage(StorageAddress(_database_url(settings, stack), _bucket(settings, stack)))) as storage:
            is_own = settings.database_url or settings.has_own_bucket
            storage.prepare(_OUTAGE_SECONDS_AT_START["own" if is_own else "embedded"])
            yield storage


@contextmanager
def open_database(settings: Settings) -> Iterator["Database"]:
    """Opens the database without migrating it. An external database needs no bucket for this."""
    from evalplane.control_plane.outages import OutageTimer
    from evalplane.control_plane.store.database import Database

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
