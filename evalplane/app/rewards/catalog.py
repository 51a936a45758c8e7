"""Finds the task and the program of each item of a request. Bad input ends here, before any work."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from evalplane.app.downloads import open_cache
from evalplane.app.settings import Settings
from evalplane.domain.base import Frozen, json_digest
from evalplane.domain.datasets import Dataset
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import TEST_LIMITS, Limits
from evalplane.domain.rewards import Reward, RewardItem, RewardRequest, RewardTarget
from evalplane.domain.runs import RunSpec
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.domain.shared_tasks import SharedTasks
from evalplane.domain.text import printable, shorten
from evalplane.domain.trials import Answer
from evalplane.executor.rewards.engine import GradingSpec, missing
from evalplane.grading.builds import BUILDS_VERSION
from evalplane.grading.contest.grader import SOLVED
from evalplane.grading.extraction.other_languages import extract_block
from evalplane.grading.extraction.program import extract_program
from evalplane.grading.graders import grader_for
from evalplane.grading.jobs import JOBS_DIGEST, JobRunner, program_answer, target_for
from evalplane.grading.registry import locate, taskset_to_plan
from evalplane.grading.taskset import Taskset

_MAX_NAMED_GRADERS = 2048  # Each holds its task's reference results.
_ITEMS_IN_ONE_GO = 32


class NamedDataset(Frozen):
    """A taskset with a dataset or options of the operator's choice."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.+-]{1,100}$")]
    taskset: str | None = None  # a name or a Python file. By default, `name`.
    path: Path | None = None
    options: dict[str, Any] = {}

    def spec(self) -> RunSpec:
        """Only `taskset` may name a file, since `name` may come from a request."""
        taskset, source = locate(self.taskset, Path()) if self.taskset else (self.name, None)
        return RunSpec(taskset=taskset, source=source, options=self.options, dataset=self.path)


class ResolvedItem(NamedTuple):
    spec: GradingSpec
    answer: Answer


class OwnItem(NamedTuple):
    """A program with tests of the request's own."""

    spec: GradingSpec
    program: str


class NamedItem(NamedTuple):
    """An answer to a taskset's task, which only a `Catalog` can find."""

    taskset: str
    task_id: str
    language: str | None
    text: str
    is_reply: bool


class _OwnSpec(NamedTuple):
    spec: GradingSpec
    extract: Callable[[str], str]


@dataclass(frozen=True, eq=False)
class _LoadedTaskset:
    name: str
    taskset: Taskset[Any]
    dataset: Dataset
    defects: Mapping[str, str]  # of the tasks that are left out for one


class ItemReader:
    """Reads all that a request holds by itself. It loads no dataset, so any process can have one."""

    def __init__(self, max_limits: Mapping[str, float] | None = None) -> None:
        self._max_limits, self._jobs = max_limits, JobRunner()

    def read(self, request: RewardRequest) -> Iterator[OwnItem | NamedItem | Reward]:
        """Yields a missing reward for an item that cannot be graded."""
        common_spec = cache(partial(self._spec, request, request))
        for place, item in enumerate(request.items):
            try:
                yield self._read_item(request, item, common_spec)
            except BadInput as error:
                raise BadInput(f"items.{place}: {error}") from None

    def _read_item(
        self, request: RewardRequest, item: RewardItem, common_spec: Callable[[str | None], _OwnSpec | Reward]
    ) -> OwnItem | NamedItem | Reward:
        if item.has_own_tests and (item.task_id or item.taskset):
            raise BadInput("has both tests and a task. Give one or the other.")
        language = item.language or request.language
        if item.has_own_tests or (request.has_own_tests and not item.task_id):
            own = self._spec(request, item, language) if item.has_own_tests else common_spec(language)
            if isinstance(own, Reward):
                return own
            return OwnItem(own.spec, own.extract(item.completion) if item.completion else item.code or "")
        name, task_id = item.taskset or request.taskset, item.task_id or request.task_id
        if not (name and task_id):
            raise BadInput("needs tests, or a taskset and a task_id")
        if request.max_tests:
            raise BadInput(f"max_tests goes with tests of the request's own. {name} decides its tasks' tests.")
        return NamedItem(name, task_id, language, item.completion or item.code or "", bool(item.completion))

    def _spec(self, request: RewardRequest, target: RewardTarget, language: str | None) -> _OwnSpec | Reward:
        runtime = Runtime.named(language) if language else DEFAULT_RUNTIME
        other, limits = runtime.find(None), _job_limits(_given(request.limits))
        if not target.tests:
            return _broken_row(target.row_defect)
        tests = target.tests.capped(request.max_tests)
        limits = tests.limits_from(limits, is_python=not other, maximums=self._max_limits)
        try:
            task, grader = self._jobs.prepare(tests, runtime, limits)
        except BadInput as error:
            if not target.is_row:
                raise
            return _broken_row(str(error))
        digest = json_digest(JOBS_DIGEST, BUILDS_VERSION, other.digest) if other else JOBS_DIGEST
        spec = GradingSpec(task, grader, limits, digest, SOLVED, runtime)
        if other:
            return _OwnSpec(spec, lambda reply: extract_block(reply, other))
        return _OwnSpec(spec, partial(extract_program, target=target_for(tests, grader)))


def _broken_row(defect: str) -> Reward:
    """Published data sets have such rows, and one must not fail a whole batch."""
    return missing(f"the row has no usable tests: {printable(defect)}", grader_digest=JOBS_DIGEST)


class Catalog:
    def __init__(self, settings: Settings, datasets: Mapping[str, NamedDataset]) -> None:
        self._settings, self._named = settings, datasets
        self._loaded = SharedTasks[_LoadedTaskset]()
        self._reader = ItemReader()
        self._spec = lru_cache(_MAX_NAMED_GRADERS)(_named_spec)

    async def resolve(self, request: RewardRequest) -> list[ResolvedItem | Reward]:
        found: list[ResolvedItem | Reward] = []
        for place, item in enumerate(self._reader.read(request)):
            if isinstance(item, OwnItem):
                found.append(ResolvedItem(item.spec, program_answer(item.program)))
            else:
                found.append(await self.find(place, item, request.limits) if isinstance(item, NamedItem) else item)
            if place % _ITEMS_IN_ONE_GO == _ITEMS_IN_ONE_GO - 1:
                await asyncio.sleep(0)
        return found

    async def find(self, place: int, item: NamedItem, limits: Limits) -> ResolvedItem | Reward:
        """`place` is the item's, for the error."""
        try:
            loaded = await self._loaded.get(item.taskset, partial(asyncio.to_thread, self._load, item.taskset))
            taskset = loaded.taskset
            if item.task_id in loaded.defects:
                return _broken_row(loaded.defects[item.task_id])
            if item.language and Runtime.named(item.language).find(None) != taskset.runtime.find(None):
                raise BadInput(
                    f"language goes with tests of the request's own. {item.taskset} decides its tasks' language."
                )
            spec, reply = self._spec(loaded, item.task_id, _given(limits)), Answer(text=item.text, code="")
            if not item.is_reply:
                return ResolvedItem(spec, taskset.with_code(spec.task, reply, sanitize=False))
        except BadInput as error:
            raise BadInput(f"items.{place}: {error}") from None
        try:
            return ResolvedItem(spec, await asyncio.to_thread(taskset.with_code, spec.task, reply, sanitize=True))
        except BadInput as error:  # One reply must not fail the whole batch.
            return missing(printable(str(error).partition("\n")[0]), grader_digest=spec.grader_digest)

    def _load(self, name: str) -> _LoadedTaskset:
        named, downloads = self._named.get(name) or NamedDataset.model_construct(name=name), open_cache(self._settings)
        taskset = taskset_to_plan(named.spec(), downloads).for_rewards()
        whole = taskset.load_tasks(named.path, downloads)
        dataset = taskset.select_tasks(whole, downloads.notify)
        left_out = (task for task_id, task in whole.tasks.items() if task_id not in dataset.tasks)
        defects = {task.id: defect for task in left_out if (defect := taskset.find_defect(task))}
        return _LoadedTaskset(name, taskset, dataset, defects)


def _named_spec(loaded: _LoadedTaskset, task_id: str, given: "_Given") -> GradingSpec:
    name, taskset, task = loaded.name, loaded.taskset, loaded.dataset.tasks.get(task_id)
    if not task:
        example = next(iter(loaded.dataset.tasks))
        raise BadInput(f"{name} has no task {shorten(task_id)!r}. Its ids look like {example}.")
    grader, limits = grader_for(taskset, task), taskset.resolve_limits(_as_limits(given))
    if grader.needs != "answer" or (not taskset.uses_only_warm_boxes and taskset.task_needs(task, "samples").box):
        raise BadInput(f"{name} needs a full box or a judge to grade, so it cannot give rewards")
    return GradingSpec.from_taskset(taskset, task, grader, limits)


# The limits that a request sets. Two equal `Limits` may differ in which fields were set.
_Given = tuple[tuple[str, Any], ...]


def _given(limits: Limits) -> _Given:
    return tuple((name, getattr(limits, name)) for name in sorted(limits.model_fields_set))


def _as_limits(given: _Given) -> Limits:
    return Limits(**dict(given)).with_fixed(dict(given))


@lru_cache(64)
def _job_limits(given: _Given) -> Limits:
    limits = _as_limits(given).with_defaults(TEST_LIMITS)
    if limits.time_factor:
        raise BadInput("limits.time_factor does not apply to a request's own tests, which have no reference to time")
    return limits
