"""Large files, such as uploads and a task's tests: one object each, by digest."""

import hashlib
import logging
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from evalplane.control_plane.artifacts import file_key
from evalplane.control_plane.object_holds import Hold, holding
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import files, runs
from evalplane.domain.errors import DamagedArtifact
from evalplane.domain.text import size_text
from evalplane.domain.trials import StoredFile

_UPLOADS_AT_ONCE = 3
_NOTABLE_BYTES = 256 << 20


def store_files(storage: Storage, given: Iterable[StoredFile]) -> None:
    """Uploads the files that the store lacks."""
    paths = dict(given)
    if paths:
        with holding(storage) as hold:
            store_held_files(storage, hold, paths)


def store_for_task(storage: Storage, run_id: str, task: int, file: BinaryIO) -> str:
    """Stores a file that a trial produced. Listing it among the task's files keeps it for as long as the run."""
    file.flush()
    file.seek(0)
    digest: str = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    with holding(storage) as hold:
        store_held_files(storage, hold, {digest: Path(f"/proc/self/fd/{file.fileno()}")})
        runs.add_task_file(hold.fenced, run_id, task, digest)
    return digest


def store_held_files(storage: Storage, hold: Hold, paths: Mapping[str, Path | None]) -> None:
    """Uploads the missing files among `paths`, which is keyed by digest. `hold` protects them all from gc."""
    hold.add(*map(file_key, paths))
    missing: dict[str, Path] = {}
    for digest in sorted(paths.keys() - files.touch(storage.database, list(paths)).keys()) if paths else ():
        path = paths[digest]
        if path is None:
            raise DamagedArtifact(f"the stored file {digest} is gone")
        missing[digest] = path
    sizes = {digest: path.stat().st_size for digest, path in missing.items()}
    size = sum(sizes.values())
    if size >= _NOTABLE_BYTES:
        logging.getLogger("evalplane").info(f"putting {size_text(size)} in the store, which is done once")

    def upload(digest: str) -> None:
        storage.objects.write_file(file_key(digest), missing[digest])
        files.add(hold.fenced, digest, sizes[digest])

    threads = ThreadPoolExecutor(_UPLOADS_AT_ONCE, "upload")
    try:
        list(threads.map(upload, missing))
    finally:
        threads.shutdown(cancel_futures=True)


def fetch_file(storage: Storage, digest: str, target: BinaryIO) -> None:
    """Downloads and verifies a file, and rewinds `target`.

    A damaged file's row is deleted, so that the next upload replaces it.
    """
    try:
        if not storage.objects.read_into(file_key(digest), target):
            raise DamagedArtifact(f"{file_key(digest)} is missing from the bucket")
        target.seek(0)
        if hashlib.file_digest(target, "sha256").hexdigest() != digest:  # type: ignore[call-overload]
            raise DamagedArtifact(f"the stored file {digest} does not match its digest")
    except DamagedArtifact:
        files.forget(storage.database, digest)
        raise
    target.seek(0)


def open_file(storage: Storage, digest: str) -> BinaryIO:
    file = tempfile.TemporaryFile()  # noqa: SIM115 - The caller closes it.
    try:
        fetch_file(storage, digest, file)
    except BaseException:
        file.close()
        raise
    return file
