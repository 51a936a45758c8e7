"""The `custom_id` of a batch's request. It is all that a result repeats of the request, so it has to say the rest."""

import os
import re
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput
from evalplane.domain.models import ModelSpec
from evalplane.domain.user_files import read_rows

# Anthropic allows 64 letters, digits, hyphens and underscores. Other services allow more.
_MAX_LENGTH = 64
_ID = re.compile(
    r"[\w-]*-(?P<task>[0-9a-f]{12})(?P<prompt>[0-9a-f]{4})-(?P<sample>[0-9]{1,7})of(?P<repeats>[1-9][0-9]{0,6})"
    r"-(?P<tasks>[1-9][0-9]{0,6})(?P<kind>[cb])(?P<selection>[0-9a-f]{4})(?P<stop>[0-9a-f]{4})(?P<settings>[0-9a-f]{6})"
)
_RESULTS_FILE = re.compile(r"[^.].*\.jsonl?(\.gz)?")


class BatchStamp(NamedTuple):
    """What all the requests of one run share. The last three are short digests."""

    repeats: int
    tasks: int
    is_base: bool
    selection: str
    stop: str
    settings: str

    @classmethod
    def for_run(cls, task_ids: list[str], repeats: int, model: ModelSpec) -> "BatchStamp":
        settings = json_digest(model.model_dump(exclude={"name", "revision"}))[:6]
        stop = json_digest(model.stop)[:4]
        return cls(repeats, len(task_ids), model.preset == "base", selection_key(task_ids), stop, settings)


class BatchId(NamedTuple):
    task: str  # a digest of the task's id
    prompt: str  # a digest of what the task asks
    sample: int
    stamp: BatchStamp

    def text(self, task_id: str) -> str:
        """It starts with as much of the task's id as fits, for people to read."""
        repeats, tasks, is_base, *digests = self.stamp
        end = f"-{self.task}{self.prompt}-{self.sample}of{repeats}-{tasks}{'b' if is_base else 'c'}{''.join(digests)}"
        return re.sub(r"[^A-Za-z0-9]", "_", task_id)[len(end) - _MAX_LENGTH :] + end

    @classmethod
    def parse(cls, text: str) -> "BatchId | None":
        found = _ID.fullmatch(text) if len(text) <= _MAX_LENGTH else None
        if not found:
            return None
        digests = found["selection"], found["stop"], found["settings"]
        stamp = BatchStamp(int(found["repeats"]), int(found["tasks"]), found["kind"] == "b", *digests)
        return cls(found["task"], found["prompt"], int(found["sample"]), stamp)


def task_key(task_id: str) -> str:
    return json_digest(task_id)[:12]


def selection_key(task_ids: Iterable[str]) -> str:
    return json_digest(sorted(task_ids))[:4]


def result_files(path: Path) -> list[Path]:
    """The file, or the folder's JSONL files, if they hold a batch's results. A pipe is not looked into."""
    files = [path] if os.path.isfile(path) else []
    with suppress(OSError):
        files = files or sorted(file for file in path.iterdir() if _RESULTS_FILE.fullmatch(file.name))
    return files if any(map(_starts_with_a_result, files)) else []


def is_request(names: Set[str]) -> bool:
    """Whether a line with these fields is a batch's request."""
    return bool(names & {"body", "params"}) and not names & {"response", "result"}


def first_fields(path: Path) -> Set[str]:
    """Empty if the file has no row. Its own reader reports what is wrong with it."""
    with suppress(BadInput, StopIteration):
        return next(read_rows(path)).fields.keys() if os.path.isfile(path) else set()
    return set()


def _starts_with_a_result(path: Path) -> bool:
    names = first_fields(path)
    return "custom_id" in names and not names & {"solution", "completion"}
