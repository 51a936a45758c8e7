"""The dataset: where it is published, and its rows as tasks."""

from collections.abc import Iterator
from pathlib import Path

from evalplane.grading import BadInput, Checksums, Download, Row, TaskData, read_rows

VERSION = "v0.1.4"


def _release(name: str, revision: str, sha256: str) -> Download:
    path = f"{name}/resolve/{revision}/data/{VERSION}-00000-of-00001.parquet"
    return Download(f"https://huggingface.co/datasets/bigcode/{path}", sha256, saved_as=f"{name}-{VERSION}.parquet")


RELEASES = {
    "full": _release(
        "bigcodebench",
        "b74c0d0bf70d2c0bc459be537895cca163007f1a",
        "d9a4965821c9507ebdfb551c288656b2d5fe553234f5183044333ca8a4018267",
    ),
    "hard": _release(
        "bigcodebench-hard",
        "298d2cc7b96612e15e47313c3603ee124cee0c1f",
        "73a4270b43feb81abefad7bb1b592937c768ea45c3263bedc1cabd30a9a6ce79",
    ),
}

# So that a copy of the full set serves for the hard subset too.
_HARD_NUMBERS = """
13 15 17 19 34 37 82 89 92 93 99 100 101 108 120 123 124 129 139 147 161 162 177 184 187 199 208 211 214 227 239 241
267 273 274 287 302 308 310 313 324 326 341 346 360 367 368 374 399 401 409 417 418 424 443 445 454 458 461 477 486
492 501 502 503 509 511 513 526 528 530 532 553 560 567 574 579 582 583 587 590 592 593 594 618 636 637 654 655 657
678 720 723 752 760 763 765 771 777 785 800 826 845 854 857 865 870 879 897 906 914 915 916 917 928 942 945 952 955
963 964 969 971 985 988 990 998 999 1003 1004 1006 1008 1012 1013 1015 1019 1020 1022 1039 1040 1042 1053 1057 1077
1085 1124 1129 1137
"""
_HARD_IDS = frozenset(f"BigCodeBench/{number}" for number in _HARD_NUMBERS.split())
_ONLY_IN_HARD_ROWS = "q_idx"
_FIELDS = ("task_id", "complete_prompt", "instruct_prompt", "code_prompt", "canonical_solution", "test", "entry_point")


class BigCodeBenchProblem(TaskData):
    complete_prompt: str  # the imports, the signature and the docstring
    instruct_prompt: str  # empty in the complete split, so that the two splits are different data
    code_prompt: str  # the imports and the signature
    canonical_solution: str  # the function's body
    test: str
    entry_point: str

    @property
    def reference(self) -> str:
        return f"{self.complete_prompt}\n{self.canonical_solution}"


def read_problems(path: Path, checksums: Checksums, split: str, subset: str) -> Iterator[BigCodeBenchProblem]:
    seen = set()
    for row in _rows(path, checksums):
        problem = _parse(row, split)
        if problem.id in seen:
            raise BadInput(f"{row.where}: task {problem.id} appears a second time")
        seen.add(problem.id)
        if subset == "full" or problem.id in _HARD_IDS or _ONLY_IN_HARD_ROWS in row.fields:
            yield problem


def _rows(path: Path, checksums: Checksums) -> Iterator[Row]:
    """Some copies are one object that has each row under its task's id."""
    for row in read_rows(path, checksums):
        if row.fields and all(isinstance(fields, dict) for fields in row.fields.values()):
            yield from (Row(f"{path}, {task_id}", fields) for task_id, fields in row.fields.items())
        else:
            yield row


def _parse(row: Row, split: str) -> BigCodeBenchProblem:
    missing = [name for name in _FIELDS if name not in row.fields]
    if missing:
        hint = " This looks like a samples file." if row.fields.keys() & {"solution", "completion"} else ""
        raise BadInput(f"{row.where}: a dataset row needs {', '.join(missing)}.{hint}")
    fields = {name: row.fields[name] for name in _FIELDS}
    for name, value in fields.items():
        if not (isinstance(value, str) and value.strip()):
            raise BadInput(f"{row.where}: {name} should be a string that is not empty")
    task_id = fields.pop("task_id")
    if not (len(task_id) <= 200 and task_id.isprintable()):
        raise BadInput(f"{row.where}: task_id should be 1 to 200 printable characters")
    if split == "complete":
        fields["instruct_prompt"] = ""
    return BigCodeBenchProblem(id=task_id, **fields)
