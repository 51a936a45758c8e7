"""The SHA-256 of a file's content. A large file's digest is cached until the file changes."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput
from evalplane.domain.user_files import MAX_STREAMED_BYTES, read_blocks

_LARGE_BYTES = 32 << 20
# File systems keep time in steps of up to this. A second change within one step would leave no trace.
_CLOCK_STEP_SECONDS = 2.0


def content_sha256(path: Path, cache: Path) -> str:
    """The SHA-256 of the file's content, decompressed if it is gzipped."""
    try:
        status = path.stat()
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    if status.st_size < _LARGE_BYTES:
        return _read(path)
    memo = cache / "fingerprints" / _stamp(path, status)
    with contextlib.suppress(OSError, ValueError):
        known = bytes.fromhex(memo.read_text())
        if len(known) == hashlib.sha256().digest_size:
            return known.hex()
    time.sleep(min(max(0.0, status.st_ctime + _CLOCK_STEP_SECONDS - time.time()), _CLOCK_STEP_SECONDS))
    digest = _read(path)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(digest)
    return digest


def _stamp(path: Path, status: os.stat_result) -> str:
    """The cache key for this version of the file. It includes ctime, which no program can set back."""
    return json_digest(1, os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _read(path: Path) -> str:
    digest = hashlib.sha256()
    for block in read_blocks(path, MAX_STREAMED_BYTES):
        digest.update(block)
    return digest.hexdigest()
