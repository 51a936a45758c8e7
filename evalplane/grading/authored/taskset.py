"""A taskset that a user wrote, as the rest of evalplane sees it. Only planning and workers import its Python."""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue

from evalplane.domain import sources
from evalplane.domain.base import Frozen, canonical_json, json_digest, optional, sha256
from evalplane.domain.boxes import Build
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.interface import Cache, Context, Dataset, Description, Grader, Needs, Sample, Solver
from evalplane.domain.runs import DatasetInfo, SolverSpec
from evalplane.domain.text import printable, shorten, size_text
from evalplane.domain.trials import Answer, StoredFile, Task
from evalplane.domain.user_files import read_rows
from evalplane.grading import indexes
from evalplane.grading.agents.base import REWARD, TRIAL_NOTES, AgenticTaskset, checked_options
from evalplane.grading.agents.judges import JUDGE_REWARD, TASK_REWARD, needs_with, shares_the_box
from evalplane.grading.agents.rubrics import Rubric
from evalplane.grading.authored import api
from evalplane.grading.authored.code_digest import code_digest
from evalplane.grading.authored.grader import AuthoredGrader
from evalplane.grading.authored.hooks import marked
from evalplane.grading.authored.loader import Authored, as_bad_input, taskset_class
from evalplane.grading.authored.prompts import BadPrompt, as_messages
from evalplane.grading.authored.solver import AuthoredSolver
from evalplane.grading.authored.stored_values import as_json, in_own_order, key_orders
from evalplane.grading.samples import from_row

# Raise this with any change that could alter a verdict.
GRADER_VERSION = 2

_MAX_TASKS, _TASK_BYTES, _ALL_TASKS_BYTES = 200_000, 16 << 20, 1 << 30


class Frame(Frozen):
    """All that the manifest says about the taskset."""

    source: str
    code: str | None = optional(None, "The digest of the source, but for its comments and layout.")
    values: dict[str, JsonValue] = optional({})
    key_orders: tuple[tuple[str, ...], ...] = optional((), "Of the dicts in `values`, where that matters.")
    rewards: tuple[str, ...] = optional(())
    live_box: bool = optional(False)
    endless: bool = optional(False)
    judge: Rubric | None = optional(None)


class _JudgeOption(Frozen):
    judge: Rubric | None = None


class AuthoredTaskset(AgenticTaskset):
    full_reward = None

    def __init__(self, name: str, frame: Frame) -> None:
        self.name, self._frame, self.rubric = name, frame, frame.judge
        self._authored: Authored | None = None
        self._loading = asyncio.Lock()

    def with_options(self, given: Mapping[str, Any]) -> Self:
        return type(self)(self.name, checked_options(Frame, given, self.name))

    @property
    def options(self) -> dict[str, Any]:
        return self._frame.model_dump(mode="json")

    @property
    def grader_digest(self) -> str:
        """Uses the frame's `code` digest, or its `source` for runs of the first release, which have no `code`."""
        options = self._frame.model_dump(mode="json", exclude={"source"} if self._frame.code else None)
        return json_digest("authored", GRADER_VERSION, self.name, options)

    @property
    def rewards(self) -> Sequence[str]:
        own = [name for name in self._frame.rewards if name != REWARD] if len(self._frame.rewards) > 1 else []
        judged = []
        if self.rubric:
            judged = [TASK_REWARD, JUDGE_REWARD] if self._frame.rewards else [JUDGE_REWARD]
        return (*own, *judged, REWARD)

    def load(self, path: Path | None, cache: Cache) -> Dataset:
        raise BadInput(f"{self.name} is a taskset of someone's own. Name its file, as in: evalplane run ./NAME.py")

    def needs(self, task: Task, solver: str) -> Needs:
        return Needs()

    def has_reference(self, task: Task) -> bool:
        return False

    def solver(self, spec: SolverSpec) -> Solver:
        return AuthoredSolver(self._loaded, spec, self.is_judged)

    def grader(self, task: Task) -> Grader:
        needs = needs_with(self.rubric, "live_box" if self._frame.live_box else "answer")
        return AuthoredGrader(self._loaded, needs, self.rubric)

    def statement(self, task: Task) -> str:
        return json.dumps(json.loads(task.data)["fields"], indent=2, ensure_ascii=False)

    def describe(self, tasks: Iterable[Task]) -> Description:
        groups: dict[str, dict[str, list[str]]] = {}
        for task in tasks:
            for view, value in json.loads(task.data).get("groups", {}).items():
                groups.setdefault(view, {}).setdefault(value, []).append(task.id)
        qualifiers = self.qualifiers + (["the first tasks of an endless taskset"] if self._frame.endless else [])
        views = {view: dict(sorted(ids.items())) for view, ids in groups.items()}
        return Description(views, qualifiers, trial_notes=TRIAL_NOTES)

    async def _loaded(self, ctx: Context) -> Authored:
        async with self._loading:
            if self._authored is None:
                with await ctx.open(self._frame.source) as file:
                    packed = await asyncio.to_thread(file.read)
                values = in_own_order(self._frame.values, self._frame.key_orders)
                try:
                    self._authored = await asyncio.to_thread(_instance, self.name, packed, values, None)
                except BadInput as error:
                    raise StopRun(f"a worker cannot load the taskset. Does it lack a package? {error}") from None
            return self._authored


class PlannedTaskset(AuthoredTaskset):
    """A taskset whose Python is imported for planning, which happens only when the user names it."""

    def __init__(
        self, name: str, source: Path, given: Mapping[str, Any], dataset: Path | None, count: int | None, cache: Cache
    ) -> None:
        packed, self._keeps_order = sources.pack(source), not given.get(sources.SORTED_DICTS)
        values = {key: value for key, value in given.items() if key not in ("judge", sources.SORTED_DICTS)}
        self._own = own = _instance(name, packed, values, dataset)
        self._count, self._file = count, StoredFile(sha256(packed), indexes.keep(cache, sha256(packed), [packed]))
        taskset = own.taskset
        rubric = checked_options(_JudgeOption, {"judge": given.get("judge", taskset.judge)}, name).judge
        if not (any(own.weights.values()) or rubric):
            raise BadInput(f"{name}: nothing grades it. Mark a method with @reward, or give it a judge.")
        has_box = taskset.box is not None or type(taskset).box_for is not api.Taskset.box_for
        if shares_the_box(rubric) and not has_box:
            raise BadInput(f"{name} has no box for shared-agentic-judge to share")
        values = as_json(taskset.options)
        frame = Frame(
            source=self._file.digest,
            code=code_digest(packed),
            values=values,
            key_orders=tuple(map(tuple, key_orders(taskset.options, values))) if self._keeps_order else (),
            rewards=tuple(own.weights) if any(own.weights.values()) else (),
            live_box=has_box and own.has_figures and not taskset.artifacts,
            endless=taskset.endless,
            judge=rubric,
        )
        self._has_checked_prompt = False
        super().__init__(name, frame)

    def load(self, path: Path | None, cache: Cache) -> Dataset:
        if self._frame.endless and not self._count:
            raise BadInput(f"{self.name} is endless: say how many tasks to run, with -n")
        tasks: dict[str, Task] = {}
        size = 0
        with as_bad_input(self.name):
            given = itertools.islice(self._own.taskset.tasks(), self._count if self._frame.endless else None)
            for place, data in enumerate(given):
                task = self._task(data, place)
                if task.id in tasks:
                    raise BadInput(f"{self.name}: two tasks have the id {shorten(task.id)!r}")
                size += len(task.data)
                if size > _ALL_TASKS_BYTES or place >= _MAX_TASKS:
                    most = f"{_MAX_TASKS:,} tasks or {size_text(_ALL_TASKS_BYTES)}"
                    raise BadInput(
                        f"{self.name} gives over {most}. If it never ends, set `endless = True` and give -n."
                    )
                tasks[task.id] = task
        if not tasks:
            raise BadInput(f"{self.name} has no tasks")
        digest = json_digest(*(task.digest for task in tasks.values()))
        return Dataset(DatasetInfo(version="custom", digest=digest, tasks=len(tasks), file_sha256=digest), tasks)

    def select(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        """Attaches the current source to every task, including tasks that were stored earlier."""
        return Dataset(dataset.info, {name: replace(task, files=(self._file,)) for name, task in dataset.tasks.items()})

    def needs(self, task: Task, solver: str) -> Needs:
        taskset = self._own.taskset
        with as_bad_input(f"{self.name}, task {task.id}"):
            box = taskset.box_for(self._own.task_data(task))
        if solver in ("model", "person") and not self._has_checked_prompt:
            self._check_prompt(task)
        is_live = self.grader(task).needs == "live_box"
        return Needs(
            box=box is not None or bool(self.rubric and self.rubric.kind != "model-judge"),
            images=[box.image] if box and isinstance(box.image, str) else [],
            builds=bool(box and isinstance(box.image, Build)),
            live_box="its rewards or its judge use the agent's own box" if is_live else "",
            fits_outside_agents=box is not None and not marked(taskset, "tool"),
        )

    def has_reference(self, task: Task) -> bool:
        return self._own.has_reference

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        if self._frame.live_box or self._own.taskset.artifacts or shares_the_box(self.rubric):
            super().read_samples(path, dataset, sanitize=sanitize)
        for where, task_id, text, _ in map(from_row, read_rows(path)):
            if str(task_id) not in dataset.tasks:
                raise BadInput(f"{where}: unknown task id {shorten(repr(task_id))}")
            yield Sample(str(task_id), Answer(text=text, code="", state={"own": {}}))

    def _check_prompt(self, task: Task) -> None:
        """Checks only the first task's prompt, since prompts may be slow to build. Each trial checks its own."""
        self._has_checked_prompt = True
        try:
            prompt = self._own.taskset.prompt(self._own.task_data(task))
        except (Exception, SystemExit):  # It fails at most one trial, and `solve` may never use the prompt.
            return
        try:
            as_messages(prompt)
        except BadPrompt as error:
            code = getattr(self._own.taskset.prompt, "__code__", None)
            place = f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""
            raise BadInput(f"{self.name}, task {task.id}: {error}{place}") from None

    def _task(self, data: object, place: int) -> Task:
        kind = self._own.task_type
        if type(data) is not kind:
            raise TypeError(f"tasks should give {kind.__name__}, and gave {shorten(repr(data))}")
        task_id = str(place) if data.id is None else str(data.id)
        if not 0 < len(task_id) <= 200 or printable(task_id) != task_id:
            raise ValueError(f"a task's id should have 1 to 200 printable characters: {shorten(task_id)!r}")
        fields = as_json(data, exclude={"id"})
        groups = {name: shorten(str(getattr(data, name))) for name in self._own.taskset.group_by}
        orders = key_orders(data, fields, exclude={"id"}) if self._keeps_order else ()
        extras = {"groups": groups, "key_orders": orders}
        stored = {"id": task_id, "fields": fields} | {name: value for name, value in extras.items() if value}
        task = Task(task_id, canonical_json(stored))
        if len(task.data) > _TASK_BYTES:
            raise ValueError(f"task {task_id} is over the limit of {size_text(_TASK_BYTES)}")
        return task


def _instance(name: str, packed: bytes, values: Mapping[str, Any], dataset: Path | None) -> Authored:
    with as_bad_input(name):
        kind = taskset_class(packed, name.removeprefix(sources.PREFIX).partition(":")[2])
        authored = Authored(kind(checked_options(kind.Options, values, name), dataset))
        authored.check()
        return authored
