"""Caches a dataset file's checked tasks, since checking its rows would cost each run a third of a second."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from evalplane.adapters.evalplus.problems import read_tasks
from evalplane.domain.base import sha256
from evalplane.domain.trials import Task
from evalplane.domain.user_files import Checksums
from evalplane.grading import indexes

# Raise this with any change to what a row becomes, or to which rows are refused.
_INDEX_VERSION = 1
_WORTH_AN_INDEX = range(256 << 10, 64 << 20)  # bytes, as saved


class Indexed(NamedTuple):
    tasks: dict[str, Task]
    sha256: str
    md5: str


def load_tasks(path: Path, cache: Path) -> Indexed:
    folder, key = cache / "indexes" / f"evalplus-{_INDEX_VERSION}", _key(path)
    if key and (body := indexes.recall(folder / key)):
        head, *rows = body.split(b"\n")
        ids, *digests = json.loads(head)
        return Indexed({name: Task(name, row) for name, row in zip(ids, rows, strict=True)}, *digests)
    checksums = Checksums()
    indexed = Indexed(read_tasks(path, checksums), checksums.sha256.hexdigest(), checksums.md5.hexdigest())
    if key and key == _key(path):  # The file may have changed while it was read.
        head = json.dumps([list(indexed.tasks), indexed.sha256, indexed.md5]).encode()
        indexes.remember(folder / key, b"\n".join([head, *(task.data for task in indexed.tasks.values())]))
    return indexed


def _key(path: Path) -> str | None:
    """The file's cache key. None if its size does not merit an index, or if it is a pipe, which is read only once."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and path.stat().st_size in _WORTH_AN_INDEX:
            return sha256(path.read_bytes())
    return None
