"""The base class of tasksets of contest problems, which read standard input or implement a LeetCode method."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from evalplane.domain.base import json_digest
from evalplane.domain.datasets import Dataset, Description, Sample
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import Limits
from evalplane.domain.models import Generation, ModelSpec
from evalplane.domain.report import Note
from evalplane.domain.runtimes import Language
from evalplane.domain.text import BOM
from evalplane.domain.trials import Answer, Task
from evalplane.domain.user_files import Row, read_rows
from evalplane.grading.builds import BUILDS_VERSION
from evalplane.grading.contest.grader import CONTEST_VERSION, SOLVED, BuildingGrader, ContestGrader, Rules
from evalplane.grading.contest.options import ContestOptions
from evalplane.grading.contest.problems import ContestProblem
from evalplane.grading.contest.prompts import PRESETS, presets_for, render
from evalplane.grading.context import Grader
from evalplane.grading.extraction.other_languages import extract_block
from evalplane.grading.extraction.program import Target, extract_program
from evalplane.grading.samples import SampleEntry, check_sample_length, parse_sample_row, read_samples
from evalplane.grading.taskset import Taskset
from evalplane.grading.trial import Trial

_DIFFICULTIES = ("easy", "medium", "hard")
_UPSTREAM_FIELDS = ("question_id", "question_content", "code_list", "output_list")  # LiveCodeBench's


class ContestTaskset(Taskset[ContestProblem]):
    Options: ClassVar[type[ContestOptions]] = ContestOptions
    rules: ClassVar[Rules] = Rules()
    trial_notes: Mapping[str, str] = {}
    reward_names: Sequence[str] = (SOLVED,)
    generation_presets = PRESETS
    # Each test has a fixed time limit. In effect the suite has no limit of its own.
    default_limits = Limits(time=6.0, time_factor=0.0, suite_time=86_400.0)
    has_plain_tasks = True

    def recorded_options(self) -> dict[str, Any]:
        tolerance = self.options.float_tolerance
        return dict(self.options.filters) | ({} if tolerance is None else {"float_tolerance": tolerance})

    @cached_property
    def grader_digest(self) -> str:
        tolerance = self.options.float_tolerance
        parts = ["contest", CONTEST_VERSION, astuple(self.rules), self.reward_names, tolerance]
        return json_digest(*parts, BUILDS_VERSION, self.language.digest) if self.language else json_digest(*parts)

    @property
    def language(self) -> Language | None:
        """The programs' language, unless it is Python."""
        return self.runtime.find(None)

    def model_spec(self, name: str, given: Generation, repeats: int, *, is_solver: bool = True) -> ModelSpec:
        if self.language:
            self.generation_presets = presets_for(self.language)
        return super().model_spec(name, given, repeats, is_solver=is_solver)

    def parse_task(self, task: Task) -> ContestProblem:
        return ContestProblem.from_task(task)

    def select_tasks(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        options: ContestOptions = self.options
        return options.select(dataset, notify)

    def fill_template(self, task: Task, model: ModelSpec) -> str:
        return render(model.template, self.parse_task(task))

    def has_reference(self, task: Task) -> bool:
        return bool(self.parse_task(task).reference.strip())

    async def reference(self, trial: Trial[ContestProblem]) -> str:
        return trial.task.reference

    def nop_program(self, task: Task) -> str:
        """A program that prints nothing, which reveals tests and checkers that accept empty output."""
        if self.language:
            return self.language.empty_program
        method = self.parse_task(task).method
        return f"def {method}(*arguments):\n    pass\n" if method else "pass\n"

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        def to_answer(task: Task, entry: SampleEntry) -> Answer:
            """There is no prompt to continue, so a completion is a whole program too."""
            if entry.code is not None:
                return Answer(text=entry.text, code=entry.code.removeprefix(BOM))
            is_reply = entry.is_completion or "```" in (entry.text or "")
            return self.with_code(task, Answer(text=entry.text, code=""), sanitize=sanitize and is_reply)

        return read_samples(
            path,
            dataset,
            to_answer,
            read_file=lambda path: (
                entry for row in read_rows(path) for entry in parse_sample_entries(row, sanitize=sanitize)
            ),
            advice=lambda _: "To grade only those, add --skip-unknown.",
            skip_unknown=self.options.skip_unknown,
        )

    def with_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        code = (answer.text or "").removeprefix(BOM)
        if sanitize and self.language:
            code = extract_block(code, self.language)
        elif sanitize:
            method = self.parse_task(task).method
            target = Target(frozenset({method}) if method else frozenset())
            code = extract_program(code, target, continues_prompt=answer.continues_prompt)
        return answer.model_copy(update={"code": code, "own_code": None})

    def with_new_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        is_program = answer.text == answer.code and not answer.calls
        return super().with_new_code(task, answer, sanitize=sanitize and not is_program)

    def make_grader(self, task: Task) -> Grader:
        if self.language:
            return BuildingGrader(self.parse_task(task), self.language, self.options.float_tolerance)
        return ContestGrader(self.parse_task(task), self.rules, self.options.float_tolerance)

    def statement(self, task: Task) -> str:
        problem = ContestProblem.from_task(task)
        return "\n\n".join(filter(None, [problem.title, problem.statement, problem.starter_code]))

    def describe(self, tasks: Iterable[Task]) -> Description:
        problems = [ContestProblem.from_task(task) for task in tasks]
        qualifiers, notes = self.caveats(problems)
        if self.language:
            qualifiers.append(f"in {self.language.title}")
        if self.options.float_tolerance is not None:
            qualifiers.append(f"float tolerance {self.options.float_tolerance:g}")
        return Description(_groups(problems), qualifiers, notes, self.trial_notes)

    def caveats(self, problems: Sequence[ContestProblem]) -> tuple[list[str], list[Note]]:
        """The qualifiers to show beside the score, and the notes on single tasks."""
        return [], []


def _groups(problems: Sequence[ContestProblem]) -> dict[str, dict[str, list[str]]]:
    def by(read_value: Callable[[ContestProblem], str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for problem in problems:
            groups.setdefault(read_value(problem), []).append(problem.task_id)
        order = [name for name in _DIFFICULTIES if name in groups] + sorted(groups.keys() - {"", *_DIFFICULTIES})
        return {name: groups[name] for name in order}

    months = by(lambda problem: problem.date[: len("2025-01")])
    views = {
        "difficulty": by(lambda problem: problem.difficulty),
        "platform": by(lambda problem: problem.platform),
        "month": months,
        # All problems from each month on, which a model with that training cutoff cannot have seen.
        "from_month": {
            first: [name for month, ids in months.items() if month >= first for name in ids] for first in months
        },
    }
    return {name: groups for name, groups in views.items() if groups}


def parse_sample_entries(row: Row, *, sanitize: bool) -> list[SampleEntry]:
    where, fields = row
    if fields.keys().isdisjoint(_UPSTREAM_FIELDS):
        return [parse_sample_row(row)]
    if "question_id" in fields:
        fields = {"task_id": fields["question_id"], **fields}
    codes, replies = _texts(row, "code_list"), _texts(row, "output_list")
    if codes is None and replies is None:
        if "question_content" in fields and not fields.keys() & {"solution", "completion"}:
            raise BadInput(f'{where}: no "code_list" field. This looks like a dataset file.')
        return [parse_sample_row(Row(where, {name: fields[name] for name in fields if name != "question_id"}))]
    if "task_id" not in fields:
        raise BadInput(f'{where}: no "question_id" field. Samples are matched by that id, not by position.')
    if codes is None and not sanitize:
        raise BadInput(f'{where}: no "code_list" field. To extract the code from "output_list", add --sanitize.')
    texts = codes or replies
    if not texts or codes == []:
        raise BadInput(f"{where}: the list of samples is empty. For an answer without code, give an empty string.")
    if replies and len(replies) == len(texts):
        texts = replies
    entries = []
    for index, text in enumerate(texts):
        # Upstream fills `output_list` with the code itself when it has no replies.
        is_code = codes is not None and (not sanitize or (text == codes[index] and "```" not in (text or "")))
        code = codes[index] or "" if codes and is_code else None
        entries.append(SampleEntry(where, fields["task_id"], text, is_completion=True, code=code))
    return entries


def _texts(row: Row, name: str) -> list[str | None] | None:
    texts = row.fields.get(name)
    if texts is None:
        return None
    if not (isinstance(texts, list) and all(isinstance(text, str | None) for text in texts)):
        raise BadInput(f'{row.where}: "{name}" should be a list of strings')
    for text in texts:
        check_sample_length(row.where, name, text)
    return texts
