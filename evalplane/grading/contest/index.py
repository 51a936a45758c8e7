"""Streams a dataset file once, into a pack of tests for each task and a small index. Both are found by content."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.fingerprints import content_sha256
from evalplane.domain.interface import Cache, Dataset
from evalplane.domain.runs import DatasetInfo
from evalplane.domain.text import size_text
from evalplane.domain.trials import StoredFile, Task
from evalplane.domain.user_files import MAX_STREAMED_BYTES, Row, parse_rows, read_blocks
from evalplane.grading import indexes
from evalplane.grading.contest.problems import ContestProblem

MAX_ROW_BYTES = 512 << 20
MAX_TESTS_BYTES = 64 << 30
MAX_TASKS, MAX_HELD_BYTES = 1_000_000, 2 << 30

# Raise this with any change to what a row becomes.
_INDEX_VERSION = 1
_NOTABLE_BYTES = 32 << 20

# Checks a row, and writes its tests to a folder.
RowReader = Callable[[Row, Path], ContestProblem]


class _Indexed(NamedTuple):
    sha256: str
    problems: list[tuple[str, ContestProblem]]  # each with its line


def load_dataset(
    kind: str, paths: Sequence[Path], read_row: RowReader, cache: Cache, version_of: Callable[[list[str]], str]
) -> Dataset:
    """`version_of` names the release that files with these SHA-256 digests make."""
    indexer = _Indexer(kind, read_row, cache)
    tasks: dict[str, Task] = {}
    digests = []
    for path in paths:
        digest, problems = indexer.load(path)
        digests.append(digest)
        for line, problem in problems:
            if problem.task_id in tasks:
                raise BadInput(f"{path}{line}: task {problem.task_id} appears a second time")
            pack = problem.tests
            files = () if pack.inline else (StoredFile(pack.digest, indexer.packs / pack.digest),)
            tasks[problem.task_id] = Task(problem.task_id, problem.to_bytes(), files, problem.likely_seconds)
    info = DatasetInfo(
        version=version_of(digests),
        digest=json_digest(*(task.digest for task in tasks.values())),
        tasks=len(tasks),
        file_sha256=digests[0] if len(digests) == 1 else json_digest(*digests),
    )
    return Dataset(info, tasks)


class _Indexer:
    def __init__(self, kind: str, read_row: RowReader, cache: Cache) -> None:
        self._read_row, self._cache = read_row, cache
        self._folder = cache.folder / "indexes" / f"{kind}-{_INDEX_VERSION}"
        self.packs = cache.folder / "files"

    def load(self, path: Path) -> _Indexed:
        if os.path.isfile(path):  # A pipe can be read only once.
            if found := self._recall(content_sha256(path, self._cache.folder)):
                return found
            if (size := path.stat().st_size) >= _NOTABLE_BYTES:
                self._cache.notify(f"indexing {path.name} ({size_text(size)}), which is done once")
        try:
            indexed = self._build(path)
        except OSError as error:
            cure = "Make room there, or name another folder in EVALPLANE_CACHE."
            raise StopRun(f"cannot keep the tests of {path} in {self.packs}: {error.strerror}. {cure}") from None
        rows = [(line, problem.model_dump()) for line, problem in indexed.problems]
        indexes.remember(self._folder / indexed.sha256, json.dumps(rows).encode())
        return indexed

    def _recall(self, sha256: str) -> _Indexed | None:
        """An index that is harmed, or has lost a pack, is built again."""
        if (body := indexes.recall(self._folder / sha256)) is None:
            return None
        try:
            problems = [(line, ContestProblem.model_validate(fields)) for line, fields in json.loads(body)]
            packs = (problem.tests for _, problem in problems if not problem.tests.inline)
            is_whole = all((self.packs / pack.digest).stat().st_size == pack.size for pack in packs)
        except (OSError, ValueError):
            return None
        return _Indexed(sha256, problems) if is_whole else None

    def _build(self, path: Path) -> _Indexed:
        digest = hashlib.sha256()

        def blocks() -> Iterator[bytes]:
            for block in read_blocks(path, MAX_STREAMED_BYTES):
                digest.update(block)
                yield block

        problems, size, held = [], 0, 0
        for row in parse_rows(str(path), blocks(), MAX_ROW_BYTES):
            problem = self._read_row(row, self.packs)
            problems.append((row.where.removeprefix(str(path)), problem))
            if (size := size + problem.tests.size) > MAX_TESTS_BYTES:  # A row can be a thousandth of its tests.
                raise BadInput(f"{row.where}: the tests so far are over the limit of {size_text(MAX_TESTS_BYTES)}")
            held += sum(len(one) for one in (*vars(problem).values(), problem.tests.inline) if isinstance(one, str))
            if len(problems) > MAX_TASKS or held > MAX_HELD_BYTES:
                most = f"{MAX_TASKS:,} tasks, with {size_text(MAX_HELD_BYTES)} of statements, code and small tests"
                raise BadInput(f"{row.where}: a dataset may have {most}. Split the file.")
            row.fields.clear()  # Before the next row is read, which may be as large.
        if not problems:
            raise BadInput(f"{path}: holds no tasks")
        return _Indexed(digest.hexdigest(), problems)
