"""The samples files of every taskset: a row for each sample, a folder for each task, or EvalPlus's results."""

import difflib
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from evalplane.domain.base import is_too_deep
from evalplane.domain.datasets import Dataset, Sample
from evalplane.domain.errors import BadInput
from evalplane.domain.text import BOM, counted, shorten, size_text
from evalplane.domain.trials import Answer, Task, TrialRecord
from evalplane.domain.user_files import Row, read_rows, read_text

MAX_SAMPLE_LENGTH = 1 << 20

_OWN_FIELDS = ("task_id", "solution", "completion")
_RESULT_FIELDS = ("base_status", "plus_status", "status")
_MAX_NAMED = 5

_notify = logging.getLogger("evalplane").info


class SampleEntry(NamedTuple):
    where: str
    task_id: Any  # not yet checked
    text: str | None
    is_completion: bool = False
    code: str | None = None  # where the file gives the program beside the reply
    extra: Mapping[str, Any] | None = None  # the row's other fields, which are kept with the answer
    is_missing: bool = False  # The trial got no answer, so it has no verdict.
    left_out_as: str = ""  # If set, it is not graded, and is counted under this description.


def read_sample_rows(path: Path) -> Iterator[SampleEntry]:
    return (entry for row in read_rows(path) for entry in parse_samples(row))


def read_samples(
    path: Path,
    dataset: Dataset,
    to_answer: Callable[[Task, SampleEntry], Answer],
    *,
    read_file: Callable[[Path], Iterable[SampleEntry]] = read_sample_rows,
    advice: Callable[[str], str] = lambda task_id: "",
    skip_unknown: bool = False,
) -> Iterator[Sample]:
    """Reads a file or a folder of samples. `advice` adds to the message about an unknown task id.

    Samples of another benchmark, whose ids start with another name and a slash, are left out if any others remain.
    """

    @lru_cache(maxsize=1024)  # A model often repeats itself, and extraction is the slow part.
    def answer(task_id: str, text: str | None, is_completion: bool, code: str | None) -> Answer:
        return to_answer(dataset.tasks[task_id], SampleEntry("", task_id, text, is_completion, code))

    def unknown(entry: SampleEntry) -> BadInput:
        return BadInput(
            f"{entry.where}: unknown task id {shorten(repr(entry.task_id))}. The dataset (version "
            f"{dataset.info.version}) has {counted(len(dataset.tasks), 'task')}, with ids like "
            f"{next(iter(dataset.tasks))}. {advice(str(entry.task_id))}".rstrip()
        )

    own_names = {task_id.partition("/")[0].casefold() for task_id in dataset.tasks}

    @lru_cache(maxsize=1024)
    def is_other_benchmark(name: str) -> bool:
        """A name that is close to one of the dataset's is more likely a mistake."""
        return not difflib.get_close_matches(name.casefold()[:200], own_names, n=1, cutoff=0.8)

    missing = Answer(text=None, code="", unfinished=True, logs={"error": "the file has no answer for this trial"})
    left_out: Counter[str] = Counter()
    too_large: set[str] = set()
    first_foreign, has_samples = None, False
    for entry in _from_folder(path, dataset) if os.path.isdir(path) else read_file(path):
        task_id = str(entry.task_id) if type(entry.task_id) in (int, str) else ""
        task_id = task_id if task_id in dataset.tasks else task_id.strip()
        if entry.left_out_as:
            left_out[entry.left_out_as] += 1
        elif task_id in dataset.tasks:
            has_samples = True
            plain = missing if entry.is_missing else answer(task_id, entry.text, entry.is_completion, entry.code)
            extra = _storable(entry.extra, too_large) if entry.extra else None
            yield Sample(task_id, plain.model_copy(update={"extra": extra}) if extra else plain)
        elif task_id and skip_unknown:
            continue
        else:
            name, slash, _ = task_id.partition("/")
            if not (name and slash and is_other_benchmark(name)):
                raise unknown(entry)
            left_out[f"another benchmark ({shorten(name)})"] += 1
            first_foreign = first_foreign or entry
    if first_foreign and not has_samples:
        raise unknown(first_foreign)
    for description, count in left_out.most_common(_MAX_NAMED):
        _notify(f"leaving out {counted(count, 'sample')} of {description}")
    if too_large:
        names = shorten(", ".join(sorted(too_large)), 200)
        _notify(f"not keeping {names} where it is over {size_text(MAX_SAMPLE_LENGTH)} or nested too deeply")


def _storable(fields: Mapping[str, Any], too_large: set[str]) -> dict[str, Any]:
    """The fields as strict JSON, in which NaN becomes null. Adds the names of those that it drops to `too_large`."""
    kept, room = {}, MAX_SAMPLE_LENGTH
    for name, value in fields.items():
        text = None if is_too_deep(value) else json.dumps(value, default=str)
        if text is None or len(name) + len(text) > room:
            too_large.add(name)
        else:
            kept[name], room = json.loads(text, parse_constant=lambda _: None), room - len(name) - len(text)
    return kept


def with_extra(answer: Answer, entry: SampleEntry) -> Answer:
    """For a reader of one's own. `read_samples` does this itself."""
    return answer.model_copy(update={"extra": _storable(entry.extra, set())}) if entry.extra else answer


def parse_samples(row: Row) -> Iterator[SampleEntry]:
    """The row's sample, or all the samples of a results file of EvalPlus or BigCodeBench."""
    results = row.fields.get("eval")
    if "task_id" in row.fields or not isinstance(results, dict):
        yield parse_sample_row(row)
        return
    for task_id, entries in results.items():
        where = f"{row.where}, {shorten(task_id)}"
        if isinstance(entries, dict) and "nfiles" in entries:
            raise BadInput(f"{where}: early versions of EvalPlus left the programs out of this file. Give its samples.")
        if not (isinstance(entries, list) and all(isinstance(fields, dict) for fields in entries)):
            raise BadInput(f"{where}: expected a list of results, each with a solution")
        for fields in entries:
            statuses = {name: fields[name] for name in _RESULT_FIELDS if name in fields}
            entry = parse_sample_row(Row(where, {**fields, "task_id": task_id}))
            # evalplane writes no status for a trial that never got an answer.
            is_missing = bool(statuses) and not (entry.text or any(statuses.values()))
            yield entry._replace(extra=statuses, is_missing=is_missing)


def parse_sample_row(row: Row) -> SampleEntry:
    where, fields = row
    if len(fields) == 2 and "task_id" in fields:  # The usual row, which needs few of the checks below.
        text = fields.get("solution", fields.get("completion"))
        if isinstance(text, str) and len(text) <= MAX_SAMPLE_LENGTH:
            return SampleEntry(where, fields["task_id"], text, "completion" in fields)
    present = [name for name in ("solution", "completion") if name in fields]
    if "custom_id" in fields and not present:
        raise BadInput(f"{where}: a batch's results have to be in a file or folder of their own, and not in a pipe")
    if "task_id" not in fields or not present:
        lacking = '"task_id"' if "task_id" not in fields else '"solution" or "completion"'
        raise BadInput(f"{where}: no {lacking} field. The row has: {shorten(', '.join(fields)) or 'nothing'}")
    # A table saved as JSON has both columns, with null, NaN or an empty string in the unused one.
    name = next((name for name in present if not _is_blank(fields[name])), present[0])
    text = None if _is_nan(fields[name]) else fields[name]
    if not isinstance(text, str | None):
        raise BadInput(f'{where}: "{name}" should be a string. For more samples, repeat the task_id in more rows.')
    check_sample_length(where, name, text)
    extra = {name: value for name, value in fields.items() if name not in _OWN_FIELDS}
    return SampleEntry(where, fields["task_id"], text, name == "completion", extra=extra)


def _is_blank(cell: object) -> bool:
    return cell is None or _is_nan(cell) or (isinstance(cell, str) and not cell.removeprefix(BOM).strip())


def _is_nan(cell: object) -> bool:
    return isinstance(cell, float) and math.isnan(cell)


def check_sample_length(where: str, name: str, text: str | None) -> None:
    if text and len(text) > MAX_SAMPLE_LENGTH:
        raise BadInput(f'{where}: "{name}" is over the limit of {size_text(MAX_SAMPLE_LENGTH)}')


def _from_folder(path: Path, dataset: Dataset) -> Iterator[SampleEntry]:
    task_of_folder = {task_id.replace("/", "_"): task_id for task_id in dataset.tasks}
    has_slashes = "/" in next(iter(dataset.tasks))
    try:
        for folder in sorted(entry for entry in path.iterdir() if entry.is_dir() and entry.name[0] != "."):
            task_id = task_of_folder.get(folder.name, folder.name.replace("_", "/") if has_slashes else folder.name)
            files = [file for file in folder.iterdir() if file.suffix == ".py" and file.name[0] != "."]
            for file in sorted(files, key=_in_numeric_order):
                yield SampleEntry(str(folder), task_id, read_text(file, MAX_SAMPLE_LENGTH))
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from None


def _in_numeric_order(file: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), file.name)


def samples_jsonl(records: Iterable[TrialRecord]) -> Iterator[str]:
    """A trial without an answer has no line: an empty one would be read as a wrong answer."""
    for record in records:
        if record.answer and not record.answer.unfinished:
            own = {"task_id": record.task_id, "solution": record.answer.code}
            yield json.dumps(own | record.answer.extra | own) + "\n"
