"""Stands in for a taskset whose source is stored with the run. Only planning and workers import that source."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from pydantic import JsonValue

from evalplane.domain import sources
from evalplane.domain.base import Frozen, json_digest, optional, sha256
from evalplane.domain.datasets import Cache, Dataset, Description, Sample
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.explanation import Attribution
from evalplane.domain.limits import Limits
from evalplane.domain.models import Generation, Preset
from evalplane.domain.runs import SolverSpec
from evalplane.domain.runtimes import Runtime
from evalplane.domain.trials import Answer, StoredFile, Task, Verdict
from evalplane.grading.agents.controls import REWARD
from evalplane.grading.agents.judges import JUDGE_REWARD, TASK_REWARD, Rubric, judge_shares_box, needs_with_judge
from evalplane.grading.builds import BUILDS_VERSION
from evalplane.grading.context import Context, Grader, GraderNeeds, Solver
from evalplane.grading.graders import grader_for, grades_in_live_box, reward_weights, with_rewards
from evalplane.grading.indexes import cache_file
from evalplane.grading.jobs import JOBS_DIGEST
from evalplane.grading.packed.code_digest import code_digest
from evalplane.grading.packed.loader import BasicTaskset, as_bad_input, check_taskset, taskset_class
from evalplane.grading.prompts import BadPrompt, as_messages
from evalplane.grading.solvers import solver_for
from evalplane.grading.tasks import as_json, build_dataset, checked_options, in_own_order, key_orders
from evalplane.grading.taskset import TaskNeeds, Taskset, has_own_grader
from evalplane.grading.upstream_results import UpstreamResult

# Raise this with any change that could alter a verdict.
GRADER_VERSION = 2


class CodeGrading(Frozen):
    """What a taskset with a `grade` method declares."""

    has_agent: bool
    has_grading_box: bool
    runtime: Runtime
    limits: Limits
    presets: dict[Preset, Generation]


class PackRecord(Frozen):
    """All that the manifest says about the taskset."""

    source: str
    code: str | None = optional(None, "The digest of the source, but for its comments and layout.")
    values: dict[str, JsonValue] = optional({})
    key_orders: tuple[tuple[str, ...], ...] = optional((), "Of the dicts in `values`, where that matters.")
    rewards: tuple[str, ...] = optional(())
    live_box: bool = optional(False)
    endless: bool = optional(False)
    judge: Rubric | None = optional(None)
    grades_code: CodeGrading | None = optional(None)
    problems: dict[str, str] = optional({}, "By task id, where `problem_name` gives another name.")


class _JudgeOption(Frozen):
    judge: Rubric | None = None


class PackedTaskset(Taskset[Any]):
    """Answers from the manifest's record. A worker imports the source when its first trial needs it."""

    Options = PackRecord
    options: PackRecord
    fits_one_reply = True  # Planning has checked it.

    def __init__(self, record: PackRecord, dataset: Path | None = None) -> None:
        super().__init__(record)
        self._own: Taskset[Any] | None = None
        self._loading = asyncio.Lock()
        self.judge, declared = record.judge, record.grades_code
        self.grades_code, self.has_agent = bool(declared), not declared or declared.has_agent
        self.uses_only_warm_boxes = not (self.has_agent or self.judge or (declared and declared.has_grading_box))
        if declared:
            self.runtime, self.default_limits = declared.runtime, declared.limits
            self.generation_presets = declared.presets
        own = [name for name in record.rewards if name != REWARD] if len(record.rewards) > 1 else []
        judged = ([TASK_REWARD, JUDGE_REWARD] if record.rewards else [JUDGE_REWARD]) if self.judge else []
        self.reward_names = record.rewards if declared and not self.judge else (*own, *judged, REWARD)

    def recorded_options(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json")

    @cached_property
    def grader_digest(self) -> str:
        """Uses the record's `code` digest, or its `source` for runs of the first release, which have no `code`."""
        record = self.options.model_dump(mode="json", exclude={"problems", *(["source"] if self.options.code else [])})
        versions = [JOBS_DIGEST, *([BUILDS_VERSION] if self.runtime.languages else [])] if self.grades_code else []
        return json_digest("authored", GRADER_VERSION, self.name, record, *versions)

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        raise BadInput(f"{self.name} is a taskset of someone's own. Name its file, as in: evalplane run ./NAME.py")

    def with_new_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        return answer

    def make_solver(self, spec: SolverSpec) -> Solver:
        return _AfterImport(self._import, lambda own: solver_for(own, spec, is_judged=bool(self.judge)))

    def make_grader(self, task: Task) -> Grader:
        needs = needs_with_judge(self.judge, "live_box" if self.options.live_box else "answer")
        rewards = self.reward_names if self.grades_code and not self.judge else ()
        return _AfterImport(self._import, lambda own: grader_for(own, task, self.judge), needs, rewards)

    def problem_name(self, task_id: str) -> str:
        return self.options.problems.get(task_id, task_id)

    def describe(self, tasks: Iterable[Task]) -> Description:
        described = super().describe(tasks)
        endless = ["the first tasks of an endless taskset"] if self.options.endless else []
        return replace(described, qualifiers=[*described.qualifiers, *endless])

    async def _import(self, ctx: Context) -> Taskset[Any]:
        async with self._loading:
            if self._own is None:
                with await ctx.open(self.options.source) as file:
                    packed = await asyncio.to_thread(file.read)
                values = in_own_order(self.options.values, self.options.key_orders)
                try:
                    self._own = await asyncio.to_thread(_instance, self.name, packed, values, None)
                except BadInput as error:
                    raise StopRun(f"a worker cannot load the taskset. Does it lack a package? {error}") from None
            return self._own


@dataclass
class _AfterImport:
    """A solver or a grader that is made once the taskset's source is imported."""

    load: Callable[[Context], Awaitable[Taskset[Any]]]
    make: Callable[[Taskset[Any]], Any]
    needs: GraderNeeds = "answer"
    rewards: Sequence[str] = ()  # that each verdict must have
    made: Any = None

    async def solve(self, task: Task, ctx: Context) -> Answer:
        solver: Solver = self.made or await self._make(ctx)
        return await solver.solve(task, ctx)

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        grader: Grader = self.made or await self._make(ctx)
        verdict = await grader.grade(task, answer, ctx)
        is_complete = isinstance(verdict, Verdict) and all(name in verdict.rewards for name in self.rewards)
        return verdict if is_complete else with_rewards(verdict, self.rewards)

    async def _make(self, ctx: Context) -> Any:
        own = await self.load(ctx)
        self.made = self.made or self.make(own)
        return self.made


class ImportedTaskset(PackedTaskset):
    """A taskset whose source is imported for planning, which happens only when the user names it."""

    _own: Taskset[Any]

    def __init__(
        self, name: str, source: Path, given: Mapping[str, Any], dataset: Path | None, count: int | None, cache: Cache
    ) -> None:
        packed, self._keeps_order = sources.pack(source), not given.get(sources.SORTED_DICTS)
        values = {key: value for key, value in given.items() if key not in ("judge", sources.SORTED_DICTS)}
        own = _instance(name, packed, values, dataset)
        self._count, self._file = count, StoredFile(sha256(packed), cache_file(cache, sha256(packed), [packed]))
        rubric = checked_options(_JudgeOption, {"judge": given.get("judge", own.judge)}, name).judge
        weights = reward_weights(own)
        if not (own.grades_code or any(weights.values()) or rubric):
            raise BadInput(f"{name}: nothing grades it. Write `grade`, mark a method with @reward, or give it a judge.")
        if rubric and own.overrides("make_grader"):
            raise BadInput(f"{name} makes its own grader, which cannot be combined with a judge")
        if judge_shares_box(rubric) and not (own.box or own.overrides("box_for")):
            raise BadInput(f"{name} has no box for shared-agentic-judge to share")
        values = as_json(own.options)
        with as_bad_input(name):
            record = PackRecord(
                source=self._file.digest,
                code=code_digest(packed),
                values=values,
                key_orders=tuple(map(tuple, key_orders(own.options, values))) if self._keeps_order else (),
                rewards=tuple(own.reward_names if own.grades_code else weights if any(weights.values()) else ()),
                live_box=grades_in_live_box(own),
                endless=own.endless,
                judge=rubric,
                grades_code=_code_grading(own) if own.grades_code else None,
            )
        super().__init__(record)
        self.name, self._own, self.prompt_fields = name, own, own.prompt_fields
        self.fits_one_reply, self.agent_limits = own.fits_one_reply, own.agent_limits

    @property
    def authored(self) -> Taskset[Any]:
        return self._own

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        own = self._own
        if own.endless and not self._count:
            raise BadInput(f"{self.name} is endless: say how many tasks to run, with -n")
        with as_bad_input(self.name):
            if own.overrides("load_tasks"):
                return own.load_tasks(path, cache)
            downloads = own.dataset_downloads()
            if downloads and not path:  # The constructor has already been given `path`.
                getattr(own, "__wrapped__", own).dataset = cache.fetch(downloads[0])
            given = itertools.islice(own.tasks(), self._count if own.endless else None)
            return build_dataset(given, own.task_type, own.group_by, keeps_order=self._keeps_order)

    def select_tasks(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        """Attaches the current source to every task. A task that was stored earlier loses the source that it had."""
        with as_bad_input(self.name):
            tasks = self._own.select_tasks(dataset, notify).tasks
            problems = {name: problem for name in tasks if (problem := str(self._own.problem_name(name))) != name}
        self.options = self.options.model_copy(update={"problems": problems})
        has_files = self._own.overrides("load_tasks")
        files = {
            name: {file.digest: file for file in (*(task.files if has_files else ()), self._file)}
            for name, task in tasks.items()
        }
        return Dataset(
            dataset.info, {name: replace(task, files=(*files[name].values(),)) for name, task in tasks.items()}
        )

    def make_grader(self, task: Task) -> Grader:
        with as_bad_input(f"{self.name}, task {task.id}"):
            return grader_for(self._own, task, self.judge)

    def task_needs(self, task: Task, solver: str) -> TaskNeeds:
        with as_bad_input(f"{self.name}, task {task.id}"):
            needs = self._own.task_needs(task, solver)
        is_live = self.make_grader(task).needs == "live_box"
        return replace(
            needs,
            box=needs.box or bool(self.judge and self.judge.kind != "model-judge"),
            live_box="its rewards or its judge use the agent's own box" if is_live else needs.live_box,
        )

    def has_reference(self, task: Task) -> bool:
        return self._own.has_reference(task)

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        if self.options.live_box or self._own.artifacts or judge_shares_box(self.judge):
            raise BadInput(f"{self.name} grades what an agent does in a box, which a samples file cannot hold")
        with as_bad_input(self.name):
            yield from self._own.read_samples(path, dataset, sanitize=sanitize)

    def with_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        with as_bad_input(f"{self.name}, task {task.id}"):
            return self._own.with_code(task, answer, sanitize=sanitize)

    def with_new_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        with as_bad_input(f"{self.name}, task {task.id}"):
            return self._own.with_new_code(task, answer, sanitize=sanitize)

    def read_upstream_results(self, path: Path, tasks: Mapping[str, Task]) -> Iterator[UpstreamResult]:
        with as_bad_input(self.name):
            yield from self._own.read_upstream_results(path, tasks)

    def known_difference(
        self, task: Task, result: UpstreamResult, verdict: Verdict, open_file: Callable[[str], IO[bytes]]
    ) -> Attribution | None:
        with as_bad_input(f"{self.name}, task {task.id}"):
            return self._own.known_difference(task, result, verdict, open_file)

    def upstream_prompt(self, preset: Preset, cache: Cache) -> Generation | None:
        with as_bad_input(self.name):
            return self._own.upstream_prompt(preset, cache)

    def check_prompt(self, task: Task) -> None:
        try:
            prompt = self._own.prompt(self._own.parse_task(task))
        except (Exception, SystemExit):  # It fails at most one trial, and `solve` may never use the prompt.
            return
        try:
            as_messages(prompt)
        except BadPrompt as error:
            code = getattr(self._own.prompt, "__code__", None)
            place = f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""
            raise BadInput(f"{self.name}, task {task.id}: {error}{place}") from None


def _code_grading(own: Taskset[Any]) -> CodeGrading:
    return CodeGrading(
        has_agent=own.has_agent,
        has_grading_box=bool(own.grading_box),
        runtime=own.runtime,
        limits=own.default_limits.with_defaults(Taskset.default_limits),
        presets=dict(own.generation_presets),
    )


def _instance(name: str, packed: bytes, values: Mapping[str, Any], dataset: Path | None) -> Taskset[Any]:
    with as_bad_input(name):
        kind = taskset_class(packed, name.removeprefix(sources.PREFIX).partition(":")[2])
        taskset = kind(checked_options(kind.Options, values, name), dataset)
        taskset = taskset if has_own_grader(taskset) else BasicTaskset(taskset)
        taskset.name = taskset.name or name
        check_taskset(taskset)
        return taskset
