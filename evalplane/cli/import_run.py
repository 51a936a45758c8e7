"""Finds the run that `resume` means, and brings it into this store if it comes from elsewhere."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evalplane.app import import_run, run_names
from evalplane.app.endpoints import with_endpoint
from evalplane.app.foreign_runs import audited, sound
from evalplane.app.local_backend import LocalBackend
from evalplane.app.settings import Settings, load_settings
from evalplane.app.stored_answers import StoredAnswers
from evalplane.app.untrusted_config import check_limits, vetted_endpoint, vetted_spec
from evalplane.cli.config import with_changes
from evalplane.cli.continuation import differences
from evalplane.cli.options import CommandOptions
from evalplane.domain.errors import BadInput, DamagedArtifact
from evalplane.domain.runs import Run, RunSpec
from evalplane.reports.bundles.folders import run_from_folder
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.run_folder import RunFolder, read_saved_run


def from_files(
    backend: LocalBackend,
    settings: Settings,
    where: Path | RunFolder,
    name: str,
    changes: Mapping[str, Any],
    *,
    retry_errors: bool,
    leaves_server: bool,
) -> Run:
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
                return import_run.take_in(backend, file_run or sound(audited(where, name, stack, settings)), None)
            return stored
        has_work = retry_errors or finished < run.manifest.trials
        if run.owner and has_work and not leaves_server:
            raise BadInput(f"{name} belongs to a run on a server. Add --server URL, or --here to go on without it.")
        spec = _spec(run, changes, settings, name, has_work=has_work)
        if has_work:
            import_run.check_can_finish(run, spec, settings, name)
        if isinstance(where, RunFolder) and not where.has_same_inputs(run.manifest):
            return _planned_anew(backend, where, name, spec)
        taken: RunFromFiles = file_run or sound(audited(where, name, stack, settings))
        return import_run.take_in(
            backend, taken, import_run.plan_import(taken, spec, changes.get("dataset"), settings, stack)
        )


def to_regrade(
    stack: ExitStack, file_run: RunFromFiles, changes: Mapping[str, Any], options: CommandOptions
) -> tuple[RunSpec, StoredAnswers]:
    """The spec and answers for a regrade. It uses this machine's sandbox and Python, whatever the files name."""
    run, manifest = file_run.run, file_run.run.manifest
    if options.server:
        raise BadInput(f"{file_run.name} is not on that server, so it can be graded only here: leave out --server")
    if run.damage:
        raise DamagedArtifact(f"{file_run.name} is damaged: {run.damage}")
    check_limits(manifest.limits, changes.get("limits", {}), file_run.name)
    stored = import_run.import_answers(file_run, changes, load_settings(offline=options.offline), stack)
    spec = RunSpec(
        taskset=manifest.taskset,
        options=manifest.options | {key: value for key, value in run.spec.options.items() if key == "release"},
        limits=manifest.limits,
        labels=run.spec.labels,
        cache=manifest.cache,
        answers_from=run.id,
        k=() if "repeats" in changes else manifest.k,
    )
    return with_changes(spec, changes), stored


def _spec(run: Run, changes: Mapping[str, Any], settings: Settings, name: str, *, has_work: bool) -> RunSpec:
    spec = vetted_spec(run.spec, run.manifest)
    if spec.model and has_work:
        spec = spec.model_copy(
            update={"endpoint": vetted_endpoint(run.spec.endpoint, changes.get("endpoint", {}), name)}
        )
    if not run.folder and run.manifest.solver.asks_model:
        spec = spec.model_copy(update={"generation": import_run.without_defaults(run, name)})
    # The run is imported with its original model settings. Changes to them apply when it is resumed.
    spec = with_changes(spec, {key: value for key, value in changes.items() if key not in ("model", "generation")})
    import_run.check_may_run(run, spec, settings, name)
    return with_endpoint(spec, settings) if has_work else spec


def _planned_anew(backend: LocalBackend, folder: RunFolder, name: str, spec: RunSpec) -> Run:
    """Plans and imports the run of a folder whose command died before it wrote the inputs."""
    plan, saved = backend.plan(spec), read_saved_run(folder, name)
    changed = differences(folder, saved, plan)
    if changed:
        fate = "is not in this store" if folder.holds_trials else "never started"
        raise BadInput(f"run {saved.run_id} {fate}, and its inputs have since changed in {', '.join(changed)}")
    file_run = import_run.as_planned(folder, plan)
    return import_run.take_in(backend, file_run, import_run.as_saved(file_run, plan))
