"""Measures what takes the space in the home and the cache, and gives back what the embedded servers no longer need."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from evalplane.app.downloads import open_cache
from evalplane.app.settings import Settings
from evalplane.control_plane.artifacts import FILES, RUNS, SHARED, scope_prefix
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import compaction, runs
from evalplane.reports import phrases
from evalplane.sandbox.apptainer.images import HOME_FOLDER, HostFolders
from evalplane.sandbox.layers import LayerStore


class DiskItem(NamedTuple):
    name: str
    bytes: int
    detail: str = ""


class DiskPart(NamedTuple):
    place: str  # "home", "bucket" for one of the user's own, or "cache"
    name: str
    bytes: int
    items: list[DiskItem]  # the largest first


def measure_store(settings: Settings, storage: Storage) -> Iterator[DiskPart]:
    place = "bucket" if settings.has_own_bucket else "home"
    by_run = _object_sizes(storage, RUNS)
    titles = {run.id: phrases.title(run) for run in runs.matching(storage.database, "")}
    items = [DiskItem(run_id, size, titles.get(run_id, "deleted")) for run_id, size in by_run.most_common()]
    yield DiskPart(place, "runs' answers and verdicts", by_run.total(), items)
    yield DiskPart(place, "tasks", _object_sizes(storage, SHARED).total(), [])
    yield DiskPart(place, "uploads, large tests and agents' files", _object_sizes(storage, FILES).total(), [])
    if not settings.has_own_bucket:
        yield DiskPart("home", "deleted objects", sum(map(disk_bytes, _minio_trash(settings.home))), [])
    if not settings.database_url:
        data = settings.home / "postgresql" / "data"
        log = disk_bytes(data / "pg_wal")
        yield DiskPart("home", "database", disk_bytes(data) - log, [])
        yield DiskPart("home", "database's write-ahead log", log, [])
    unpacked = [
        DiskItem(image.name, disk_bytes(image.folder), f"used {image.used_at:%Y-%m-%d}")
        for image in HostFolders(settings.home / HOME_FOLDER).images()
    ]
    if unpacked:
        unpacked.sort(key=lambda item: -item.bytes)
        yield DiskPart("home", "Apptainer's unpacked images", sum(item.bytes for item in unpacked), unpacked)


def measure_cache(settings: Settings) -> Iterator[DiskPart]:
    cache, seen = settings.cache, set[int]()

    def part(name: str, paths: list[Path]) -> DiskPart:
        items = [DiskItem(str(path.relative_to(cache)), disk_bytes(path, seen)) for path in paths]
        items = sorted((item for item in items if item.bytes), key=lambda item: -item.bytes)
        return DiskPart("cache", name, sum(item.bytes for item in items), items)

    yield part("runtimes and servers", sorted(cache.glob("programs/*/*")))
    yield part("datasets", sorted(cache.glob("datasets/*")))
    layers = [
        DiskItem(entry.name, entry.size, f"used {entry.used_at:%Y-%m-%d}" if entry.is_complete else "unfinished")
        for entry in sorted(LayerStore(open_cache(settings)).entries(), key=lambda entry: -entry.size)
    ]
    yield DiskPart("cache", "environments", sum(item.bytes for item in layers), layers)
    listed = {cache / "programs", cache / "datasets", cache / "layers"}
    yield part("indexes, tests and others", sorted(set(cache.glob("*")) - listed))


def remove_environments(settings: Settings, unused_seconds: float, *, dry_run: bool) -> list[int]:
    """Removes the layers and Apptainer's unpacked images that no box has used for this long. Returns their sizes."""
    store, folders = LayerStore(open_cache(settings)), HostFolders(settings.home / HOME_FOLDER)
    now = datetime.now(UTC)
    layers = [entry for entry in store.entries() if (now - entry.used_at).total_seconds() >= unused_seconds]
    images = [image for image in folders.images() if (now - image.used_at).total_seconds() >= unused_seconds]
    sizes = {image: disk_bytes(image.folder) for image in images}
    return [
        *(entry.size for entry in layers if dry_run or store.remove(entry.digest)),
        *(size for image, size in sizes.items() if dry_run or folders.remove(image)),
    ]


def give_back(settings: Settings, storage: Storage) -> None:
    """A database or a bucket of the user's own is left to its own upkeep."""
    if not settings.database_url:
        compaction.compact(storage.database)
    if not settings.has_own_bucket:
        for path in _minio_trash(settings.home):
            shutil.rmtree(path, ignore_errors=True)


def disk_bytes(path: Path, seen: set[int] | None = None) -> int:
    """The space that a file or folder takes. A file with several hard links counts once for each `seen`."""
    seen, total = set() if seen is None else seen, 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):  # It was removed meanwhile.
            status = file.lstat()
            if status.st_nlink == 1 or status.st_ino not in seen:
                total += status.st_blocks * 512
            if status.st_nlink > 1:
                seen.add(status.st_ino)
    return total


def _object_sizes(storage: Storage, scope: str) -> Counter[str]:
    """Sums the scope's objects by the first part of their names."""
    sizes: Counter[str] = Counter()
    for page in storage.objects.pages(scope_prefix(scope)):
        for key, size in page:
            sizes[key.removeprefix(scope_prefix(scope)).partition("/")[0]] += size
    return sizes


def _minio_trash(home: Path) -> list[Path]:
    """MinIO moves deleted objects here and empties it every few minutes, which is longer than most commands run."""
    system = home / "minio" / "data" / ".minio.sys"
    return [*system.glob("tmp/.trash/*"), *system.glob("tmp-old/*")]
