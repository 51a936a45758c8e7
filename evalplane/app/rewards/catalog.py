"""Finds the task and the program of each item of a request. Bad input ends here, before any work."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from evalplane.app.downloads import open_cache
from evalplane.app.settings import Settings
from evalplane.domain.base import Frozen
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.interface import Dataset, LeaderboardTaskset, Taskset
from evalplane.domain.limits import Limits
from evalplane.domain.rewards import CountingGrader, RewardItem, RewardRequest, Tests
from evalplane.domain.text import BOM, shorten
from evalplane.domain.trials import Answer, Task
from evalplane.executor.rewards.engine import GradingSpec
from evalplane.grading.asserts import tasks as inline
from evalplane.grading.contest.grader import REWARD
from evalplane.grading.extraction.program import extract_program
from evalplane.grading.registry import load_taskset

# A step's completions for one task come close together. A named task's grader holds its reference results.
_OWN_EXAMS, _OWN_BYTES, _NAMED_EXAMS = 1024, 64 << 20, 2048
_ITEMS_IN_ONE_GO = 32
_MAX_CHARACTERS_ON_THE_LOOP = 16_000


class NamedDataset(Frozen):
    """A taskset with a dataset or options of the operator's choice."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.+-]{1,100}$")]
    taskset: str | None = None  # by default its name
    path: Path | None = None
    options: dict[str, Any] = {}

    def load_taskset(self) -> Taskset:
        return load_taskset(self.taskset or self.name, self.options)


class ResolvedItem(NamedTuple):
    exam: GradingSpec
    answer: Answer


class Catalog:
    def __init__(self, settings: Settings, datasets: Mapping[str, NamedDataset]) -> None:
        self._settings, self._named = settings, datasets
        self._loading: dict[str, asyncio.Task[tuple[Taskset, Dataset]]] = {}
        self._own: OrderedDict[tuple[str, Limits], GradingSpec] = OrderedDict()
        self._own_bytes = 0
        self._exam = lru_cache(_NAMED_EXAMS)(self._named_exam)

    async def resolve(self, request: RewardRequest) -> list[ResolvedItem]:
        found = []
        for place, item in enumerate(request.items):
            try:
                found.append(await self._resolve(request, item))
            except BadInput as error:
                raise BadInput(f"items.{place}: {error}") from None
            if place % _ITEMS_IN_ONE_GO == _ITEMS_IN_ONE_GO - 1:
                await asyncio.sleep(0)
        return found

    async def _resolve(self, request: RewardRequest, item: RewardItem) -> ResolvedItem:
        if item.tests and (item.task_id or item.taskset):
            raise BadInput("has both tests and a task. Give one or the other.")
        if tests := item.tests or (None if item.task_id else request.tests):
            exam = self._own_exam(tests, _inline_limits(_given(request.limits)))
            if not item.completion:
                return ResolvedItem(exam, _answer(item.code))
            extract = partial(extract_program, item.completion, inline.target_for(tests, exam.grader))
            is_long = len(item.completion) > _MAX_CHARACTERS_ON_THE_LOOP
            return ResolvedItem(exam, _answer(await asyncio.to_thread(extract) if is_long else extract()))
        name, task_id = item.taskset or request.taskset, item.task_id or request.task_id
        if not (name and task_id):
            raise BadInput("needs tests, or a taskset and a task_id")
        taskset, _ = await self._load(name)
        exam = self._exam(name, task_id, _given(request.limits))
        if request.reward == "fraction" and not isinstance(exam.grader, CountingGrader):
            raise BadInput(f"the grader of {name} does not count tests, so its reward cannot be a fraction")
        if not item.completion:
            return ResolvedItem(exam, _answer(item.code))
        reply = Answer(text=item.completion, code="")
        return ResolvedItem(exam, await asyncio.to_thread(taskset.extract_again, exam.task, reply, sanitize=True))

    def _own_exam(self, tests: Tests, limits: Limits) -> GradingSpec:
        key, own = (tests.digest, limits), self._own
        if key not in own:
            task = Task("", tests.data)
            own[key] = GradingSpec(task, inline.grader_for(tests), limits, inline.GRADER_DIGEST, REWARD)
            self._own_bytes += len(task.data)
        own.move_to_end(key)
        while len(own) > _OWN_EXAMS or (self._own_bytes > _OWN_BYTES and len(own) > 1):
            self._own_bytes -= len(own.popitem(last=False)[1].task.data)
        return own[key]

    def _named_exam(self, name: str, task_id: str, given: "_Given") -> GradingSpec:
        taskset, dataset = self._loading[name].result()
        if not (task := dataset.tasks.get(task_id)):
            example = next(iter(dataset.tasks))
            raise BadInput(f"{name} has no task {shorten(task_id)!r}. Its ids look like {example}.")
        grader, limits = taskset.grader(task), taskset.limits(Limits(**dict(given)))
        if grader.needs != "answer":
            raise BadInput(f"{name} needs more than an answer to grade, so it cannot give rewards")
        return GradingSpec(task, grader, limits, taskset.grader_digest, taskset.rewards[-1])

    async def _load(self, name: str) -> tuple[Taskset, Dataset]:
        if name not in self._loading:
            named = self._named.get(name)
            taskset = named.load_taskset() if named else load_taskset(name)
            if isinstance(taskset, LeaderboardTaskset):
                taskset = taskset.by_own_rules()
            self._loading[name] = asyncio.create_task(
                asyncio.to_thread(self._read, taskset, named.path if named else None)
            )
        try:
            return await asyncio.shield(self._loading[name])
        except (BadInput, StopRun, OSError):
            self._loading.pop(name, None)  # A download may work the next time.
            raise

    def _read(self, taskset: Taskset, path: Path | None) -> tuple[Taskset, Dataset]:
        cache = open_cache(self._settings)
        return taskset, taskset.select(taskset.load(path, cache), cache.notify)


# Limits that are equal may differ in what was left open.
_Given = tuple[tuple[str, Any], ...]


def _given(limits: Limits) -> _Given:
    return tuple((name, getattr(limits, name)) for name in sorted(limits.model_fields_set))


_inline_limits: Callable[[_Given], Limits] = lru_cache(64)(lambda given: inline.limits_for(Limits(**dict(given))))


def _answer(code: str | None) -> Answer:
    return Answer(text=None, code=(code or "").removeprefix(BOM))
