"""`run-inputs.jsonl`: the tasks and the given answers, with which a folder needs no store.

Its lines are the head, each task, each of the tasks' files, and each answer, in that order.
"""

import base64
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from evalplane.domain.base import Frozen
from evalplane.domain.interface import Description
from evalplane.domain.service import Digest
from evalplane.reports.bundles import rows
from evalplane.reports.bundles.contents import Contents
from evalplane.reports.bundles.writer import SMALL_FILES_BYTES, task_files


class InputsHead(Frozen):
    """The first line of `run-inputs.jsonl`."""

    manifest_digest: Digest
    format_version: Literal[1] = 1
    files: int = Field(ge=0, description="How many lines with a file follow the tasks.")
    description: Description


class FileRow(Frozen):
    digest: Digest
    base64: str


def input_lines(contents: Contents) -> Iterator[str]:
    manifest, files = contents.run.manifest, task_files(contents, SMALL_FILES_BYTES)
    head = InputsHead(manifest_digest=manifest.digest, files=len(files), description=contents.description)
    yield rows.line(head.model_dump()).decode()
    yield from (rows.line(task.fields()).decode() for task in contents.tasks)
    for digest in files:
        with contents.open_file(digest) as file:
            yield rows.line({"digest": digest, "base64": base64.b64encode(file.read()).decode()}).decode()
    if manifest.solver.answers_digest:
        yield from (rows.answer_line(*given).decode() for given in contents.given_answers())
    elif manifest.predecessors:  # Inherited answers have no other copy in the folder until they are graded.
        for task_id, sample, answer, record in contents.slots():
            if answer and not (record or answer.unfinished):
                yield rows.answer_line(task_id, sample, answer.to_bytes()).decode()
