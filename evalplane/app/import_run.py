"""Brings a run from a bundle or a folder into this store, so that it can go on here."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evalplane.app.foreign_runs import is_readable, plain_taskset, sound
from evalplane.app.foreign_tasks import find_tasks, gradable_taskset
from evalplane.app.graders import has_other_grader
from evalplane.app.local_backend import LocalBackend
from evalplane.app.notices import notify
from evalplane.app.plan import answers_digest
from evalplane.app.settings import Settings
from evalplane.app.spool import Spool, SpooledAnswers
from evalplane.app.stored_answers import StoredAnswers, extracted_anew
from evalplane.app.successors import check_has_packages
from evalplane.app.tier_choice import choose_tier, inspect_runtime
from evalplane.app.untrusted_config import check_limits
from evalplane.domain.calls import CallHistory, calls_in_answer
from evalplane.domain.errors import BadInput, DamagedArtifact
from evalplane.domain.interface import Dataset
from evalplane.domain.models import Generation
from evalplane.domain.runs import Plan, PlannedTask, Run, RunSpec
from evalplane.domain.text import counted, shorten
from evalplane.domain.trials import Answer, Task
from evalplane.reports.bundles.folders import FolderRun
from evalplane.reports.bundles.rows import Listed
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.run_folder import RunFolder, read_saved_run

_AS_YOUR_OWN = "To allow it, repeat its `evalplane run` with {flag}, and add -o DIR --continue."


def check_may_run(run: Run, spec: RunSpec, settings: Settings, name: str) -> None:
    """Refuses an imported run that is unsafe to run here. `spec` is the vetted spec, with the user's changes
    applied."""
    manifest = run.manifest
    gradable_taskset(run, name)
    if spec.taskset != manifest.taskset:
        raise BadInput(f"{name} names the taskset {shorten(spec.taskset)}, and its manifest another")
    check_limits(manifest.limits, {}, name, _AS_YOUR_OWN)
    if manifest.tier != choose_tier(spec, settings):
        raise BadInput(
            f"{name} names the sandbox {manifest.tier}, and a file does not choose that. "
            f"To go on with it, give --sandbox {manifest.tier}."
        )
    for path in filter(None, (spec.dataset, spec.samples)):
        if path.exists() and not is_readable(path):
            raise BadInput(f"{name} names {shorten(str(path))}, which is no file or folder")


def check_can_finish(run: Run, spec: RunSpec, settings: Settings, name: str) -> None:
    """Called before anything is imported. A different grader or runtime is allowed: a successor run then continues."""
    check_has_packages(run.manifest, inspect_runtime(run.manifest.tier, settings, spec.python), spec, name)


def without_defaults(run: Run, name: str) -> Generation:
    """Unsets the sampling settings that equal their defaults, since a bundle does not record which ones the user gave.
    An endpoint may refuse a default without stopping the run."""
    given, manifest = run.spec.generation, run.manifest
    plain = Generation(preset=given.preset)
    usual = gradable_taskset(run, name).model_spec(str(run.spec.model), plain, manifest.trials // manifest.tasks)
    defaults = [field for field in ("temperature", "top_p") if getattr(given, field) == getattr(usual, field)]
    return given.model_copy(update=dict.fromkeys(defaults))


def plan_import(
    file_run: RunFromFiles, spec: RunSpec, dataset: Path | None, settings: Settings, stack: ExitStack
) -> Plan:
    return plan_with_tasks(file_run, spec, find_tasks(file_run, dataset, settings, stack).tasks.values())


def plan_with_tasks(file_run: RunFromFiles, spec: RunSpec, tasks: Iterable[Task]) -> Plan:
    """Plans the run as it was first admitted, under its own manifest. A bundle's call ledger is included."""
    manifest, planned = file_run.run.manifest, file_run.trials_per_task()
    calls = CallHistory(file_run.calls, file_run.reported_model) if file_run.has_attempts else None
    if not manifest.solver.answers_digest:
        return Plan(spec, manifest, [PlannedTask(task, [None] * planned[task.id]) for task in tasks], calls)
    given: dict[str, SpooledAnswers] = defaultdict(partial(SpooledAnswers, Spool()))
    for slot in file_run.slots():
        given[slot.task_id].append(slot.answer)
    return Plan(spec, manifest, [PlannedTask(task, given[task.id]) for task in tasks], calls)


def as_planned(folder: RunFolder, plan: Plan) -> RunFromFiles:
    """The folder's trials, for a run that was planned here and has the same tasks."""
    name = str(folder.path)
    tasks = [Listed(task.id, task.digest, len(answers), (), None) for task, answers in plan.tasks]
    file_run = FolderRun(folder, read_saved_run(folder, name), name, tasks)
    file_run.audit(has_other_grader)
    return sound(file_run)


def as_saved(file_run: RunFromFiles, plan: Plan) -> Plan:
    """`plan` as the folder's run saved it, possibly with another grader, extractor, runtime or model setting."""
    manifest, saved = file_run.run.manifest, file_run.run.spec
    roles = {
        name: role.model_copy(update={"model": saved.roles[name].model, "generation": saved.roles[name].generation})
        for name, role in plan.spec.roles.items()
        if name in saved.roles
    }
    asked = {"model": saved.model, "generation": saved.generation, "roles": plan.spec.roles | roles}
    spec = plan.spec.model_copy(update=asked)
    if manifest.solver.answers_digest != plan.manifest.solver.answers_digest:
        return plan_with_tasks(file_run, spec, [task for task, _ in plan.tasks])
    return replace(plan, spec=spec, manifest=manifest, calls=plan.calls if manifest.solver.model else None)


def digest_of_answers_now(folder: RunFolder) -> str | None:
    """The digest of the run's given answers after this version's extractor is applied. None if it is unknown."""
    name = str(folder.path)
    saved = read_saved_run(folder, name)
    if not (folder.has_same_inputs(saved.manifest) and saved.manifest.solver.answers_digest):
        return None
    file_run = FolderRun(folder, saved, name)
    file_run.audit(has_other_grader)
    taskset = plain_taskset(sound(file_run).run)
    if not taskset:
        return None
    given: dict[str, SpooledAnswers] = defaultdict(partial(SpooledAnswers, Spool()))
    extract = partial(extracted_anew, taskset, sanitize=saved.manifest.solver.sanitize)
    for task_id, _, answer, _ in file_run.slots():
        given[task_id].append(answer and extract(file_run.task(task_id), answer))
    return answers_digest([PlannedTask(file_run.task(task_id), answers) for task_id, answers in given.items()])


def take_in(backend: LocalBackend, file_run: RunFromFiles, plan: Plan | None) -> Run:
    """Imports the finished trials into the store. Pass `plan` if the store does not have the run yet."""
    damage = file_run.report().damage
    if damage:
        raise DamagedArtifact(f"{file_run.name} is damaged, so its trials are not taken in: {damage}")
    run = backend.submit(file_run.run.id, plan) if plan else backend.run(file_run.run.id)
    taken = backend.adopt(run, file_run.slots())
    if taken:
        notify(
            f"took {counted(taken, 'finished trial')} from {file_run.name}, on trust. `evalplane replay` checks them."
        )
    return backend.run(run.id)


def import_answers(
    file_run: RunFromFiles, changes: Mapping[str, Any], settings: Settings, stack: ExitStack
) -> StoredAnswers:
    """Reads the stored answers for `regrade`. A dataset that the user names replaces the run's own."""
    gradable_taskset(file_run.run, file_run.name)
    answers: dict[str, list[Answer | None]] = defaultdict(list)
    for slot in file_run.slots():
        answers[slot.task_id].append(slot.answer)
    if not any(answer for trials in answers.values() for answer in trials):
        raise BadInput(f"{file_run.name} has no answers yet")
    own = (
        Dataset(file_run.run.manifest.dataset, {})
        if "dataset" in changes
        else find_tasks(file_run, None, settings, stack)
    )
    return StoredAnswers(file_run.run, own, dict(answers), file_run.run, _calls_in(file_run, answers))


def _calls_in(file_run: RunFromFiles, answers: Mapping[str, Sequence[Answer | None]]) -> CallHistory:
    if file_run.has_attempts:
        return CallHistory(file_run.calls, file_run.reported_model)
    given = [(task_id, *trial) for task_id, trials in answers.items() for trial in enumerate(trials)]
    rows = [call for task_id, sample, answer in given if answer for call in calls_in_answer(task_id, sample, answer)]
    names = (call.reply.model for *_, answer in given if answer for call in answer.calls)
    return CallHistory(lambda: rows, next(filter(None, names), None))
