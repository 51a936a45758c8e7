"""Brings a run from a bundle or a folder into this store, so that it can go on here."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evalplane.app import run_names
from evalplane.app.answer_spool import answers_digest, spool_answers
from evalplane.app.config import check_limits, vetted_endpoint, vetted_spec, with_changes
from evalplane.app.endpoints import with_endpoint
from evalplane.app.foreign_runs import audited, find_tasks, gradable_taskset, is_readable, plain_taskset, sound
from evalplane.app.graders import has_other_grader
from evalplane.app.local_backend import LocalBackend
from evalplane.app.notices import notify
from evalplane.app.settings import Settings
from evalplane.app.successors import check_has_packages
from evalplane.app.tier_choice import choose_tier, inspect_runtime
from evalplane.domain.calls import CallHistory
from evalplane.domain.errors import BadInput, DamagedArtifact
from evalplane.domain.models import Generation
from evalplane.domain.runs import Manifest, Plan, PlannedTask, Run, RunSpec
from evalplane.domain.service import Preview
from evalplane.domain.text import counted, shorten
from evalplane.domain.trials import Task
from evalplane.reports.bundles.folders import FolderRun, run_from_folder
from evalplane.reports.bundles.rows import ListedTask
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.run_folder import RunFolder, SavedRun, read_saved_run

_SAMPLES = "the samples"
_NAMES = {"solver": "the samples, the model or how it is asked", "trials_digest": "the choice of tasks"}
_REPEAT_THE_RUN = "To allow it, repeat its `evalplane run` with {flag}, and add -o DIR --continue."


def import_run(
    backend: LocalBackend,
    settings: Settings,
    where: Path | RunFolder,
    name: str,
    changes: Mapping[str, Any],
    *,
    retry_errors: bool,
    leaves_server: bool,
) -> Run:
    """Returns the stored run that these files describe, after importing whatever the store lacks of it."""
    with ExitStack() as stack:
        if isinstance(where, RunFolder):
            run, file_run = run_from_folder(read_saved_run(where, name), where), None
            finished, answered = where.count_trials(), run.manifest.answers_kept
        else:
            file_run = sound(audited(where, name, stack, settings))
            run, finished = file_run.run, file_run.run.committed
            answered = sum(slot.answer is not None for slot in file_run.slots())
        stored = run_names.same_run(backend, run.id, run.manifest, name)
        if stored:
            if backend.lacks_trials(stored, finished=finished, answered=answered):
                return _import_trials(backend, file_run or sound(audited(where, name, stack, settings)), None)
            return stored
        has_work = retry_errors or finished < run.manifest.trials
        if run.owner and has_work and not leaves_server:
            raise BadInput(f"{name} belongs to a run on a server. Add --server URL, or --here to go on without it.")
        spec = _spec(run, changes, settings, name, has_work=has_work)
        if has_work:
            _check_can_finish(run, spec, settings, name)
        if isinstance(where, RunFolder) and not where.has_same_inputs(run.manifest):
            return _plan_again(backend, where, name, spec)
        taken: RunFromFiles = file_run or sound(audited(where, name, stack, settings))
        tasks = find_tasks(taken, changes.get("dataset"), settings, stack).tasks.values()
        return _import_trials(backend, taken, _plan_with_tasks(taken, spec, tasks))


def take_over(backend: LocalBackend, folder: RunFolder, plan: Plan) -> None:
    """Imports the folder's run, which `plan` continues, and any of its trials that the store lacks."""
    saved = read_saved_run(folder, str(folder.path))
    stored = run_names.same_run(backend, str(saved.run_id), saved.manifest, str(folder.path))
    if stored is None or backend.lacks_trials(
        stored, finished=folder.count_trials(), answered=saved.manifest.answers_kept
    ):
        file_run = _as_planned(folder, plan)
        _import_trials(backend, file_run, None if stored else _as_saved(file_run, plan))


def differences(folder: RunFolder, saved: SavedRun, plan: Plan | Preview) -> list[str]:
    """The requested settings that differ from the saved run's. Resuming handles a changed grader, runtime or model
    setting."""
    before, now = _intent(saved.manifest), _intent(plan.manifest)
    is_older = has_other_grader(saved.manifest) or saved.manifest.runtime != plan.manifest.runtime
    is_older = is_older or bool(saved.manifest.predecessors)
    if is_older and before[_SAMPLES] != now[_SAMPLES]:
        before[_SAMPLES] = _current_answers_digest(folder)
    if is_older and saved.manifest.limits.amounts == plan.manifest.limits.amounts:
        before["limits"] = now["limits"]  # Version 0.1 did not record which limits were given at their default value.
    changed = [_NAMES.get(name, name) for name in {**before, **now} if before.get(name) != now.get(name)]
    if (
        not is_older
        and _model_settings(saved) == _model_settings(plan.spec)
        and saved.manifest.models != plan.manifest.models
    ):
        changed.append(_NAMES["solver"])
    if saved.labels != plan.spec.labels:
        changed.append("labels")
    return list(dict.fromkeys(changed))


def _intent(manifest: Manifest) -> dict[str, object]:
    """The parts of a manifest that the user chose. The grader, the rewards and `code` are derived, and so omitted."""
    solver, agents = manifest.solver, manifest.agents
    return {
        **manifest.model_dump(exclude={"grader_digest", "rewards", "runtime", "predecessors"}),
        "options": {name: value for name, value in manifest.options.items() if name != "code"},
        "solver": (solver.kind, solver.sanitize, solver.run_manifest_digest, solver.asks_model and solver.agent),
        "agents": agents and (agents.has_boxes, agents.images, sorted(agents.roles)),
        _SAMPLES: solver.answers_digest,
    }


def _model_settings(spec: RunSpec) -> object:
    return spec.model, spec.generation, {name: (role.model, role.generation) for name, role in spec.roles.items()}


def _spec(run: Run, changes: Mapping[str, Any], settings: Settings, name: str, *, has_work: bool) -> RunSpec:
    spec = vetted_spec(run.spec, run.manifest)
    if spec.model and has_work:
        spec = spec.model_copy(
            update={"endpoint": vetted_endpoint(run.spec.endpoint, changes.get("endpoint", {}), name)}
        )
    if not run.folder and run.manifest.solver.asks_model:
        spec = spec.model_copy(update={"generation": _without_defaults(run, name)})
    # The run is imported with its original model settings. Changes to them apply when it is resumed.
    spec = with_changes(spec, {key: value for key, value in changes.items() if key not in ("model", "generation")})
    _check_may_run(run, spec, settings, name)
    return with_endpoint(spec, settings) if has_work else spec


def _plan_again(backend: LocalBackend, folder: RunFolder, name: str, spec: RunSpec) -> Run:
    """Plans and imports the run of a folder whose command died before it wrote the inputs."""
    plan, saved = backend.plan(spec), read_saved_run(folder, name)
    changed = differences(folder, saved, plan)
    if changed:
        fate = "is not in this store" if folder.holds_trials else "never started"
        raise BadInput(f"run {saved.run_id} {fate}, and its inputs have since changed in {', '.join(changed)}")
    file_run = _as_planned(folder, plan)
    return _import_trials(backend, file_run, _as_saved(file_run, plan))


def _check_may_run(run: Run, spec: RunSpec, settings: Settings, name: str) -> None:
    """Refuses an imported run that is unsafe to run here. `spec` is the vetted spec, with the user's changes
    applied."""
    manifest = run.manifest
    gradable_taskset(run, name)
    if spec.taskset != manifest.taskset:
        raise BadInput(f"{name} names the taskset {shorten(spec.taskset)}, and its manifest another")
    check_limits(manifest, {}, name, _REPEAT_THE_RUN)
    if manifest.tier != choose_tier(spec, settings):
        raise BadInput(
            f"{name} names the sandbox {manifest.tier}, and a file does not choose that. "
            f"To go on with it, give --sandbox {manifest.tier}."
        )
    for path in filter(None, (spec.dataset, spec.samples)):
        if path.exists() and not is_readable(path):
            raise BadInput(f"{name} names {shorten(str(path))}, which is no file or folder")


def _check_can_finish(run: Run, spec: RunSpec, settings: Settings, name: str) -> None:
    """Called before anything is imported. A different grader or runtime is allowed: a successor run then continues."""
    if not run.manifest.grades:
        return
    declared = gradable_taskset(run, name).runtime  # The installed taskset's, so that no file chooses what to install.
    check_has_packages(run.manifest, inspect_runtime(run.manifest.tier, settings, spec.python, declared), spec, name)


def _without_defaults(run: Run, name: str) -> Generation:
    """Unsets the sampling settings that equal their defaults, since a bundle does not record which ones the user gave.
    An endpoint may refuse a default without stopping the run."""
    given, manifest = run.spec.generation, run.manifest
    plain = Generation(preset=given.preset)
    usual = gradable_taskset(run, name).model_spec(str(run.spec.model), plain, manifest.trials // manifest.tasks)
    defaults = [field for field in ("temperature", "top_p") if getattr(given, field) == getattr(usual, field)]
    return given.model_copy(update=dict.fromkeys(defaults))


def _plan_with_tasks(file_run: RunFromFiles, spec: RunSpec, tasks: Iterable[Task]) -> Plan:
    """Plans the run as it was first admitted, under its own manifest. A bundle's call ledger is included."""
    manifest, planned = file_run.run.manifest, file_run.trials_per_task()
    calls = CallHistory(file_run.calls, file_run.reported_model) if file_run.has_attempts else None
    if not manifest.solver.answers_digest:
        return Plan(spec, manifest, [PlannedTask(task, [None] * planned[task.id]) for task in tasks], calls)
    given = spool_answers((slot.task_id, slot.answer) for slot in file_run.slots())
    return Plan(spec, manifest, [PlannedTask(task, given[task.id]) for task in tasks], calls)


def _as_planned(folder: RunFolder, plan: Plan) -> RunFromFiles:
    """The folder's trials, for a run that was planned here and has the same tasks."""
    name = str(folder.path)
    tasks = [ListedTask(task.id, task.digest, len(answers), (), None) for task, answers in plan.tasks]
    file_run = FolderRun(folder, read_saved_run(folder, name), name, tasks)
    file_run.audit(has_other_grader)
    return sound(file_run)


def _as_saved(file_run: RunFromFiles, plan: Plan) -> Plan:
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
        return _plan_with_tasks(file_run, spec, [task for task, _ in plan.tasks])
    return replace(plan, spec=spec, manifest=manifest, calls=plan.calls if _keeps_calls(manifest) else None)


def _keeps_calls(manifest: Manifest) -> bool:
    return bool(manifest.solver.model) or manifest.solver.kind == "samples"


def _current_answers_digest(folder: RunFolder) -> str | None:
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
    extract = partial(taskset.with_new_code, sanitize=saved.manifest.solver.sanitize)
    given = spool_answers(
        (task_id, answer and extract(file_run.task(task_id), answer)) for task_id, _, answer, _ in file_run.slots()
    )
    return answers_digest([PlannedTask(file_run.task(task_id), answers) for task_id, answers in given.items()])


def _import_trials(backend: LocalBackend, file_run: RunFromFiles, plan: Plan | None) -> Run:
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
