"""Continues a run whose manifest is out of date as a successor run with a new manifest.

This happens when the grader, the built-in agent or the boxes' runtime has changed, or when the user corrects a model's
settings. The successor takes the run's answers and calls, and none of its verdicts, so no score mixes two graders.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from evalplane.app.answer_spool import Spool, SpooledAnswers, answers_digest
from evalplane.control_plane.records import RunRecords
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import successors
from evalplane.domain.agents import BUILTIN_VERSION, JUDGE, SOLVER
from evalplane.domain.errors import BadInput, Conflict
from evalplane.domain.models import Generation, ModelSpec
from evalplane.domain.runs import (
    AgentPlan,
    Handover,
    Manifest,
    Plan,
    PlannedTask,
    Predecessor,
    Run,
    RunSpec,
    RuntimeInfo,
    SolverSpec,
    has_earlier_default_cap,
)
from evalplane.domain.runtimes import Runtime
from evalplane.domain.text import shorten
from evalplane.domain.trials import Answer, Task
from evalplane.executor.agents import mini_swe_agent
from evalplane.grading.graders import grader_for
from evalplane.grading.registry import load_taskset
from evalplane.grading.taskset import Taskset


class _ModelSettings(NamedTuple):
    """A model, and the settings that the user gave for it."""

    name: str | None
    generation: Generation


@dataclass
class Succession:
    """Decides whether resuming `run` with `spec` needs a successor, and plans it. `runtime` describes the local
    boxes for a declared runtime."""

    storage: Storage
    run: Run
    spec: RunSpec
    runtime: Callable[[Runtime], RuntimeInfo]
    retry_errors: bool = False

    def is_needed(self) -> bool:
        """Raises BadInput if the run cannot go on with this spec, either as it is or as a successor."""
        run, manifest = self.run, self.run.manifest
        if self._changed_roles:
            self._check_may_change()
        elif not run.has_work(retry_errors=self.retry_errors) or manifest.solver.kind == "person":
            return False
        agents = manifest.agents
        has_older_agent = bool(agents and manifest.models and agents != self._with_current_agents(agents))
        is_outdated = has_older_agent or self._taskset.grader_digest != manifest.grader_digest
        return self._runtime != manifest.runtime or is_outdated or bool(self._changed_roles)

    def loses_boxes(self) -> bool:
        """Whether agents would have to do finished trials again, because those were graded in the agent's own box."""
        has_agent_answers = self.run.manifest.agents and self._has_answers and self.run.manifest.solver.asks_model
        return bool(has_agent_answers) and any(map(self._needs_live_box, self._tasks()))

    def plan(self) -> Plan:
        run, solver = self.run, self.run.manifest.solver
        tasks, stored, kept, redone = self._planned_tasks()
        predecessor = Predecessor(
            run_id=run.id,
            manifest_digest=run.manifest.digest,
            grader_digest=run.manifest.grader_digest,
            models={role: old for role, old in run.manifest.models.items() if old != self._models[role]},
            answers_kept=kept,
            answers_redone=redone,
        )
        if solver.answers_digest:
            solver = solver.model_copy(update={"answers_digest": answers_digest(tasks)})
        handover = Handover(run.id, stored, keeps_answers=kept > 0)
        return Plan(self.spec, self._manifest(solver, predecessor), tasks, handover=handover)

    def _manifest(self, solver: SolverSpec, predecessor: Predecessor) -> Manifest:
        old, roles = self.run.manifest, {role: model for role, model in self._models.items() if role != SOLVER}
        changes = {
            "grader_digest": self._taskset.grader_digest,
            "rewards": tuple(self._taskset.reward_names),
            "runtime": self._runtime,
            "solver": solver.model_copy(update={"model": self._models.get(SOLVER, solver.model)}),
            "agents": old.agents and self._with_current_agents(old.agents).model_copy(update={"roles": roles}),
            "predecessors": (*old.predecessors, predecessor),
        }
        return old.model_copy(update=changes)

    @staticmethod
    def _with_current_agents(agents: AgentPlan) -> AgentPlan:
        runtime = agents.agent_runtime and mini_swe_agent.RUNTIME
        return agents.model_copy(update={"builtin_version": BUILTIN_VERSION, "agent_runtime": runtime})

    def _planned_tasks(self) -> tuple[list[PlannedTask], int, int, int]:
        """The successor's tasks, and how many answers are stored, kept, and to be generated again."""
        solver, planned = self.run.manifest.solver, self._records.tasks
        rows = self._records.answer_bytes()
        given: dict[int, SpooledAnswers] = defaultdict(partial(SpooledAnswers, Spool()))
        row, tasks = next(rows, None), []
        stored = kept = redone = 0
        for position, task in enumerate(self._tasks()):
            is_box_gone = solver.asks_model and self._needs_live_box(task)
            for sample in range(planned[position].trials):
                answer = None
                if row and row[:2] == (task.id, sample):
                    answer, row, stored = Answer.from_bytes(row[2]), next(rows, None), stored + 1
                if answer is None or answer.unfinished or solver.kind in ("reference", "nop"):
                    given[position].append(None)
                elif is_box_gone or self._was_cut_off_by_default_cap(answer):
                    given[position].append(None)
                    redone += 1
                else:
                    given[position].append(self._taskset.with_new_code(task, answer, sanitize=solver.sanitize))
                    kept += 1
            tasks.append(PlannedTask(task, given[position]))
        return tasks, stored, kept, redone

    def _tasks(self) -> Iterator[Task]:
        return (self._records.task(task.task_id) for task in self._records.tasks)

    def _needs_live_box(self, task: Task) -> bool:
        return bool(self.run.manifest.agents) and grader_for(self._taskset, task).needs == "live_box"

    def _was_cut_off_by_default_cap(self, answer: Answer) -> bool:
        old = self.run.manifest.models.get(SOLVER)
        return "cut_off" in answer.flags and old is not None and old.max_tokens != self._models[SOLVER].max_tokens

    def _check_may_change(self) -> None:
        run = self.run
        if run.state in ("cancelled", "running"):
            raise Conflict(f"run {run.id} is {run.state}, so its model's settings cannot change")
        for role, changed in self._changed_roles.items():
            if self._has_replies(role):
                whose = "" if role == SOLVER else f" of its {role}"
                raise Conflict(
                    f"run {run.id} has kept replies{whose} with {shorten(changed, 300)}, and one score cannot mix "
                    "two settings. Resume it without that change, or start a new run."
                )

    def _has_replies(self, role: str) -> bool:
        return any(status.is_capability for status in self.run.counts) if role == JUDGE else self._has_answers

    @cached_property
    def _changed_roles(self) -> dict[str, str]:
        """For each role whose model settings the user has changed, the old values as text."""
        run, found = self.run, {}
        is_changed = _model_settings(self.spec, SOLVER) != _model_settings(run.spec, SOLVER)
        if is_changed and not run.manifest.solver.asks_model:
            raise BadInput(f"run {run.id} has no model, and cannot be given one. Start a new run.")
        for role, old in run.manifest.models.items():
            before, now = _model_settings(run.spec, role), _model_settings(self.spec, role)
            if before == now and now.name == old.name:
                continue
            wanted = self._fresh_model(role)
            fields = ["name", *(field for field, value in now.generation if value != getattr(before.generation, field))]
            changed = [field for field in fields if getattr(wanted, field) != getattr(old, field)]
            if changed:
                labels = {"name": "the model"}
                found[role] = ", ".join(f"{labels.get(field, field)} {getattr(old, field)!r}" for field in changed)
        return found

    @cached_property
    def _models(self) -> dict[str, ModelSpec]:
        """The successor's models. One whose replies are kept retains its settings, except an earlier version's default
        cap."""
        models = {}
        for role, old in self.run.manifest.models.items():
            if role in self._changed_roles or not self._has_answers:
                models[role] = self._fresh_model(role)
            elif has_earlier_default_cap(old) and _model_settings(self.spec, role).generation.max_tokens is None:
                models[role] = old.with_cap(self._fresh_model(role))
            else:
                models[role] = old
        return models

    def _fresh_model(self, role: str) -> ModelSpec:
        manifest, (name, generation) = self.run.manifest, _model_settings(self.spec, role)
        return self._taskset.model_spec(
            str(name), generation, manifest.trials // manifest.tasks if role == SOLVER else 1, is_solver=role == SOLVER
        )

    @cached_property
    def _runtime(self) -> RuntimeInfo:
        manifest = self.run.manifest
        agents = manifest.agents
        if not manifest.grades or (agents and not (agents.has_boxes or agents.runs_programs)):
            return manifest.runtime
        here = self.runtime(self._taskset.runtime)
        check_has_packages(manifest, here, self.spec, f"run {self.run.id}")
        return here

    @cached_property
    def _has_answers(self) -> bool:
        return successors.has_answers(self.storage.database, self.run.id)

    @cached_property
    def _taskset(self) -> Taskset[Any]:
        return load_taskset(self.run.manifest.taskset, self.run.manifest.options)

    @cached_property
    def _records(self) -> RunRecords:
        return RunRecords(self.storage, self.run.id)


def check_has_packages(manifest: Manifest, here: RuntimeInfo, spec: RunSpec, name: str) -> None:
    """Refuses boxes that lack the run's packages, where correct programs would fail, unless the user named the
    Python."""
    lacking = sorted(manifest.runtime.packages.keys() - here.packages.keys())
    if lacking and not spec.python:
        raise BadInput(
            f"{name} was graded with packages that the boxes here lack: {shorten(', '.join(lacking), 300)}. "
            "Name a Python that has them with --python. Or else: `evalplane regrade` grades its answers here."
        )


def _model_settings(spec: RunSpec, role: str) -> _ModelSettings:
    config = spec if role == SOLVER else spec.roles[role]
    return _ModelSettings(config.model, config.generation)
