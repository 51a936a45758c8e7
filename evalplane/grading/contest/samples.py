"""Reads samples: our own two forms, and LiveCodeBench's list of `{question_id, code_list}`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evalplane.domain.errors import BadInput
from evalplane.domain.interface import Dataset, Sample
from evalplane.domain.text import BOM, counted, shorten
from evalplane.domain.trials import Answer
from evalplane.domain.user_files import Row, read_rows
from evalplane.grading.contest.extraction import Extractor
from evalplane.grading.samples import Given, check_length, from_folder, from_row


class _Entry(NamedTuple):
    given: Given
    code: str | None  # None where it has to be extracted from the text


def read_samples(
    path: Path, dataset: Dataset, extractor: Extractor, *, sanitize: bool, skip_unknown: bool
) -> Iterator[Sample]:
    if os.path.isdir(path):
        entries = (_entry(given, sanitize) for given in from_folder(path, dataset))
    else:
        entries = (entry for row in read_rows(path) for entry in _entries(row, sanitize))
    for given, code in entries:
        task_id = str(given.task_id).strip() if type(given.task_id) in (int, str) else None
        if task_id is not None and task_id in dataset.tasks:
            answer = Answer(text=given.text, code=(code or "").removeprefix(BOM))
            is_reply = code is None
            yield Sample(
                task_id, extractor.with_code(dataset.tasks[task_id], answer, sanitize=True) if is_reply else answer
            )
        elif task_id is None or not skip_unknown:
            raise BadInput(
                f"{given.where}: unknown task id {shorten(repr(given.task_id))}. The dataset (version "
                f"{dataset.info.version}) has {counted(len(dataset.tasks), 'task')}, with ids like "
                f"{next(iter(dataset.tasks))}. To grade only those, add --skip-unknown."
            )


def _entry(given: Given, sanitize: bool) -> _Entry:
    """There is no prompt to continue, so a completion is a whole program too. A solution without a fence is code."""
    is_reply = given.is_completion or "```" in (given.text or "")
    return _Entry(given, None if sanitize and is_reply else given.text or "")


def _entries(row: Row, sanitize: bool) -> list[_Entry]:
    where, fields = row
    if "question_id" in fields:
        fields = {"task_id": fields["question_id"], **fields}
    codes, replies = _texts(row, "code_list"), _texts(row, "output_list")
    if codes is None and replies is None:
        if "question_content" in fields and not fields.keys() & {"solution", "completion"}:
            raise BadInput(f'{where}: no "code_list" field. This looks like a dataset file.')
        return [_entry(from_row(Row(where, fields)), sanitize)]
    if "task_id" not in fields:
        raise BadInput(f'{where}: no "question_id" field. Samples are matched by it, and never by their place.')
    if codes is None and not sanitize:
        raise BadInput(f'{where}: no "code_list" field. To extract the code from "output_list", add --sanitize.')
    if not (texts := codes or replies) or codes == []:
        raise BadInput(f"{where}: the list of samples is empty. For an answer without code, give an empty string.")
    if replies and len(replies) == len(texts):
        texts = replies
    entries = []
    for place, text in enumerate(texts):
        given = Given(where, fields["task_id"], text, is_completion=True)
        # Upstream fills `output_list` with the code itself when it has no replies.
        is_code = codes is not None and (not sanitize or (text == codes[place] and "```" not in (text or "")))
        entries.append(_Entry(given, codes[place] or "" if codes and is_code else None))
    return entries


def _texts(row: Row, name: str) -> list[str | None] | None:
    if (texts := row.fields.get(name)) is None:
        return None
    if not (isinstance(texts, list) and all(isinstance(text, str | None) for text in texts)):
        raise BadInput(f'{row.where}: "{name}" should be a list of strings')
    for text in texts:
        check_length(row.where, name, text)
    return texts
