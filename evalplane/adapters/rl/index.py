"""Reads a data set's rows into tasks, once for each content of the file. Large tests become files in the cache."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from evalplane import grading
from evalplane.grading import (
    BadInput,
    Cache,
    Dataset,
    Row,
    Runtime,
    StoredFile,
    Task,
    TaskData,
    cache_file,
    cached_index,
    canonical_json,
    size_text,
    stream_rows,
)

MAX_REFERENCES = 32
MAX_ROW_BYTES, MAX_INDEX_BYTES = 512 << 20, 4 << 30

# Raise this with any change to how a row is read.
_INDEX_VERSION = 5
_INLINE_BYTES = 16 << 10


class RlProblem(TaskData):
    statement: str
    tests: str = ""  # as JSON text, which keeps the order of keys
    tests_file: str = ""  # the digest of a file with that text, if it is long
    defect: str = ""  # why the row has no tests
    lacks_tests: bool = False
    references: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # the functions that the tests call


def load_rows(path: Path, language: str, cache: Cache) -> Dataset:
    def has_all_files(index: bytes) -> bool:
        return all(map(Path.is_file, map(Path, json.loads(index.partition(b"\n")[0])["files"].values())))

    kind = f"rl-{language}-{_INDEX_VERSION}"
    index = cached_index(path, cache, kind, lambda: _build_index(path, language, cache), is_usable=has_all_files)
    head, *lines = index.split(b"\n")
    facts, tasks = json.loads(head), {}
    for line, (task_id, digest) in zip(lines, facts["tasks"], strict=True):
        files = (StoredFile(digest, Path(facts["files"][digest])),) if digest else ()
        tasks[task_id] = Task(task_id, line, files)
    return Dataset.from_tasks(tasks, file_sha256=facts["sha256"])


def _build_index(path: Path, language: str, cache: Cache) -> bytes:
    """A line of facts about the file, then each task as it is stored."""
    checksum, files, lines = hashlib.sha256(), dict[str, str](), list[bytes]()
    tasks: dict[str, str] = {}
    first_defect, has_tests, size = "", False, 0
    other_language = Runtime.named(language).find(None)
    for number, row in enumerate(stream_rows(path, checksum.update, MAX_ROW_BYTES), start=1):
        problem = grading.read_published_row(row.fields, language)
        task_id = next(name for name in _possible_ids(problem.id, number) if name not in tasks)
        fields: dict[str, object] = {"statement": problem.statement, "references": problem.references[:MAX_REFERENCES]}
        tests, defect, tasks[task_id] = problem.tests, problem.defect, ""
        try:
            if tests:
                grading.check_tests(tests, other_language)
            fields["names"] = sorted(grading.names_called_by(tests)) if tests else []
        except BadInput as error:
            tests, defect = None, str(error)
        if tests is None:
            fields["defect"], first_defect = defect, first_defect or f"{row.where}: {defect}"
        elif len(tests.data) <= _INLINE_BYTES:
            fields["tests"] = tests.data.decode()
        else:
            fields["tests_file"] = tasks[task_id] = tests.digest
            files[tests.digest] = str(cache_file(cache, tests.digest, [tests.data]))
        if problem.lacks_tests:
            fields["lacks_tests"] = True
        has_tests = has_tests or tests is not None
        lines.append(canonical_json({"id": task_id, "fields": fields, "groups": problem.groups}))
        size += len(lines[-1])
        _check_size(size, row)
    if not has_tests:
        raise BadInput(
            f"{first_defect}. No row of the file has tests that can be read." if lines else f"{path}: holds no rows"
        )
    facts = {"sha256": checksum.hexdigest(), "files": files, "tasks": list(tasks.items())}
    return b"\n".join([json.dumps(facts).encode(), *lines])


def _possible_ids(own: str, number: int) -> Iterator[str]:
    """Many data sets have no ids, and some repeat them."""
    if own:
        yield own
    name = f"{own} row-{number}".lstrip()
    while True:
        yield name
        name += "+"


def _check_size(size: int, row: Row) -> None:
    if size > MAX_INDEX_BYTES:
        limit = f"{size_text(MAX_INDEX_BYTES)} of statements, solutions and small tests"
        raise BadInput(f"{row.where}: a data set may have {limit}. Split the file.")
