"""Caches data derived from a dataset file. An index only saves time, so losing it is harmless."""

import atexit
import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from evalplane.domain.base import sha256
from evalplane.domain.datasets import Cache
from evalplane.domain.errors import BadInput
from evalplane.domain.fingerprints import content_sha256
from evalplane.domain.text import size_text

_NOTABLE_BYTES = 32 << 20


def cached_index(
    path: Path, cache: Cache, kind: str, build: Callable[[], bytes], *, is_usable: Callable[[bytes], bool] = bool
) -> bytes:
    """What `build` derives from the file, cached by the file's content. `kind` must change when `build` does."""
    if not os.path.isfile(path):  # A pipe can be read only once.
        return build()
    key = _content_key(path, cache)
    place = cache.folder / "indexes" / kind / key
    body = _recall(place)
    if body is not None and is_usable(body):
        return body
    size = path.stat().st_size
    if size >= _NOTABLE_BYTES:
        cache.notify(f"indexing {path.name} ({size_text(size)}), which is done once")
    body = build()
    if _content_key(path, cache) == key:  # The file may have changed while it was read.
        _remember(place, body)
    return body


def _content_key(path: Path, cache: Cache) -> str:
    """A small file is hashed as it is saved, which is quicker than unpacking it."""
    with contextlib.suppress(OSError):
        if path.stat().st_size < _NOTABLE_BYTES:
            return sha256(path.read_bytes())
    return content_sha256(path, cache.folder)


def _recall(path: Path) -> bytes | None:
    """Returns the index's content, or None if it is missing or corrupt."""
    try:
        checksum, _, body = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return body if checksum == sha256(body).encode() else None


def _remember(path: Path, body: bytes) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
            partial = Path(scratch, "index")
            partial.write_bytes(sha256(body).encode() + b"\n" + body)
            partial.replace(path)


def cache_file(cache: Cache, digest: str, blocks: Iterable[bytes]) -> Path:
    """Caches a packed file and returns its path. `blocks` is read only if the cached copy is missing or corrupt."""
    path = cache.folder / "packed" / digest
    with contextlib.suppress(OSError), path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() == digest:
            return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=path.parent, prefix="."))
    except OSError:  # The cache may be read-only.
        scratch = Path(tempfile.mkdtemp(prefix="evalplane-"))
        path = scratch / digest
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    checksum = hashlib.sha256()
    with (scratch / "partial").open("wb") as copy:
        for block in blocks:
            checksum.update(block)
            copy.write(block)
    if checksum.hexdigest() != digest:
        raise BadInput("the dataset changed while it was being read")
    (scratch / "partial").replace(path)
    with contextlib.suppress(OSError):
        scratch.rmdir()
    return path
