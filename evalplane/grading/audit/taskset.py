"""Stands in for a taskset in an audit. The tasks are the taskset's own, and each has one trial, which is its audit."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from evalplane.domain.audits import AUDIT_OPTION, AuditOptions
from evalplane.domain.base import json_digest
from evalplane.domain.datasets import Cache, Dataset, Description
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import Limits
from evalplane.domain.trials import Answer, Task
from evalplane.grading.audit.findings import KINDS
from evalplane.grading.audit.grader import SOUND, AuditGrader
from evalplane.grading.context import Grader
from evalplane.grading.jobs import JOBS_DIGEST
from evalplane.grading.taskset import Taskset

# Raise this with any change that could alter a finding.
GRADER_VERSION = 3


class AuditedTaskset(Taskset[Any]):
    reward_names = (SOUND,)
    options: AuditOptions

    def __init__(self, audited: Taskset[Any], options: AuditOptions) -> None:
        if not (audited.grades_code and audited.uses_only_warm_boxes):
            raise BadInput(
                f"an audit tries programs on a task's tests, and {audited.name} has an agent, a judge or rewards of "
                f"another kind. `evalplane validate` checks its reference and an empty answer."
            )
        super().__init__(options)
        self.audited, self.name, self.runtime = audited, audited.name, audited.runtime
        self.has_plain_tasks, self.release_digests = audited.has_plain_tasks, audited.release_digests

    @cached_property
    def grader_digest(self) -> str:
        return json_digest("audit", GRADER_VERSION, JOBS_DIGEST, self.audited.grader_digest, self.options.mutants)

    def recorded_options(self) -> dict[str, Any]:
        return {**self.audited.recorded_options(), AUDIT_OPTION: self.options.model_dump(mode="json")}

    def resolve_limits(self, given: Limits) -> Limits:
        return self.audited.resolve_limits(given)

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        return self.audited.load_tasks(path, cache)

    def select_tasks(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        """Keeps the tasks that a run leaves out for a defect, since that is a finding."""
        selected = self.audited.select_tasks(dataset, lambda _: None).tasks
        kept = (name for name, task in dataset.tasks.items() if name in selected or self.audited.find_defect(task))
        return Dataset(dataset.info, {name: selected.get(name) or dataset.tasks[name] for name in kept})

    def with_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        return answer

    def make_grader(self, task: Task) -> Grader:
        return AuditGrader(self.audited, self.options.mutants)

    def problem_name(self, task_id: str) -> str:
        return self.audited.problem_name(task_id)

    def statement(self, task: Task) -> str:
        return self.audited.statement(task)

    def describe(self, tasks: Iterable[Task]) -> Description:
        compared = ", ".join(self.options.against or ()) or "no benchmark"
        notes = {kind: finding.note for kind, finding in KINDS.items()}
        return replace(self.audited.describe(tasks), qualifiers=[f"compared with {compared}"], trial_notes=notes)
