"""The taskset `rl`: any published RL data set for code."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from evalplane import grading
from evalplane.adapters.rl.index import RlProblem, load_rows
from evalplane.grading import (
    BUILDS_VERSION,
    Answer,
    BadInput,
    Cache,
    Context,
    Dataset,
    InfraFault,
    LanguageName,
    Options,
    Report,
    Run,
    Runtime,
    Target,
    Task,
    Taskset,
    Tests,
    Trial,
    TrialRecord,
    Verdict,
    counted,
    extract_block,
    extract_program,
    json_digest,
    samples_jsonl,
)

# Raise this with any change that could alter a verdict.
GRADER_VERSION = 1

_MAX_CACHED_BYTES = 128 << 20


class RlOptions(Options):
    language: LanguageName = "python"
    max_tests: Annotated[int, Field(ge=1)] | None = None


class RlDataset(Taskset[RlProblem]):
    """A published RL data set, such as APPS, TACO, CodeContests, DeepCoder, KodCode or LeetCodeDataset."""

    Options = RlOptions
    reward_names = ("solved",)
    upstream_names = ("samples.jsonl",)
    has_plain_tasks = True

    def __init__(self, options: RlOptions, dataset: Path | None = None) -> None:
        super().__init__(options, dataset)
        self._recent_tests: OrderedDict[str, Tests] = OrderedDict()

    @cached_property
    def runtime(self) -> Runtime:  # type: ignore[override]
        return Runtime.named(self.options.language)

    @cached_property
    def grader_digest(self) -> str:
        builds = [BUILDS_VERSION] if self.runtime.languages else []
        return json_digest("rl", GRADER_VERSION, grading.JOBS_DIGEST, self.recorded_options(), *builds)

    def recorded_options(self) -> dict[str, Any]:
        options: dict[str, Any] = self.options.model_dump(exclude_defaults=True)
        return options

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        if path is None:
            raise BadInput("rl reads a data set's rows: give --dataset FILE, as JSONL or Parquet, or an hf:// address")
        language = self.runtime.find(None)
        return load_rows(path, language.name if language else "python", cache)

    def select_tasks(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        incomplete = sum(map(self.lacks_tests, dataset.tasks.values()))
        if incomplete:
            notify(f"a wrong program may pass {counted(incomplete, 'row')} with only a part of the problem's tests")
        defects = {task_id: defect for task_id, task in dataset.tasks.items() if (defect := self.find_defect(task))}
        if not defects:
            return dataset
        task_id, defect = next(iter(defects.items()))
        notify(f"leaving out {counted(len(defects), 'row')} without usable tests, such as {task_id}: {defect}")
        return Dataset(dataset.info, {name: task for name, task in dataset.tasks.items() if name not in defects})

    def find_defect(self, task: Task) -> str:
        return self.parse_task(task).defect if b'"defect"' in task.data else ""

    def lacks_tests(self, task: Task) -> bool:
        return b'"lacks_tests"' in task.data and self.parse_task(task).lacks_tests

    def prompt(self, task: RlProblem) -> str:
        if not task.statement:
            raise InfraFault("the row has no statement, in a column such as `question` or `prompt`", retry=False)
        language = self.runtime.find(None)
        ending = f"Write the solution in {language.title if language else 'Python'}, in one code block."
        return f"{task.statement.strip()}\n\n{ending}"

    def statement(self, task: Task) -> str:
        return self.parse_task(task).statement

    def has_reference(self, task: Task) -> bool:
        return bool(self.all_references(task))

    async def reference(self, trial: Trial[RlProblem]) -> str:
        return trial.task.references[0]

    def all_references(self, task: Task) -> Sequence[str]:
        return self.parse_task(task).references

    def nop_program(self, task: Task) -> str:
        language = self.runtime.find(None)
        return language.empty_program if language else "pass\n"

    def extract_code(self, task: RlProblem, answer: Answer) -> str:
        language = self.runtime.find(None)
        if language:
            return extract_block(answer.text or "", language)
        return extract_program(
            answer.text or "", Target(frozenset(task.names)), continues_prompt=answer.continues_prompt
        )

    async def grade(self, task: RlProblem, answer: Answer, ctx: Context) -> Verdict:
        return await ctx.run_tests(answer.code, await self._tests(task, ctx))

    async def _tests(self, task: RlProblem, ctx: Context) -> Tests:
        """Keeps recent tasks' tests parsed, since a task's answers come close together."""
        recent, key = self._recent_tests, task.tests_file or task.tests
        tests = recent.pop(key, None)
        if tests is None and task.tests_file:
            with await ctx.open(task.tests_file) as file:
                tests = await asyncio.to_thread(lambda: Tests.from_data(file.read()).capped(self.options.max_tests))
        recent[key] = tests = tests or Tests.from_data(task.tests).capped(self.options.max_tests)
        while len(recent) > 64 or (
            len(recent) > 1 and sum(len(kept.data) for kept in recent.values()) > _MAX_CACHED_BYTES
        ):
            recent.popitem(last=False)
        return tests

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        return {"samples.jsonl": samples_jsonl(records())}
