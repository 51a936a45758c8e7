"""Whether an output folder may be used, and which run in it is to be continued."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from evalplane.app import run_names
from evalplane.app.backends import Backend, connect
from evalplane.app.endpoints import carried_over
from evalplane.app.graders import has_other_grader
from evalplane.app.untrusted_config import vetted_endpoint, vetted_spec
from evalplane.cli import successors
from evalplane.cli.options import CommandOptions
from evalplane.domain import sources
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Manifest, Plan, Run, RunSpec
from evalplane.domain.service import Preview
from evalplane.reports.run_folder import CONFIG, RunFolder, SavedRun, read_saved_run

if TYPE_CHECKING:
    from evalplane.app.local_backend import LocalBackend

_SAMPLES = "the samples"
_NAMES = {"solver": "the samples, the model or how it is asked", "trials_digest": "the choice of tasks"}


def refuse_if_used(folder: RunFolder) -> None:
    if folder.holds_trials:
        raise BadInput(
            f"{folder.path} already holds trials. Add --continue to resume that run, or name another folder."
        )


def to_continue(folder: RunFolder, plan: Plan | Preview) -> str | None:
    """The id of the folder's run, if `plan` may continue it. Where and how fast it runs may change, and so may a
    model's settings until the model has replied."""
    saved = folder.saved()
    if saved is None or saved.run_id is None:
        if folder.holds_trials:
            raise BadInput(f"{folder.path} holds trials, but no {CONFIG} that names their run")
        return None
    changed = differences(folder, saved, plan)
    if changed:
        if folder.holds_trials:
            advice = ""
            if has_other_grader(saved.manifest):
                advice = (
                    ". This version may read the same input differently. `evalplane resume` uses what the run stored."
                )
            raise BadInput(f"{folder.path} holds a run with another config: it differs in {', '.join(changed)}{advice}")
        return None
    return saved.run_id


def continued_spec(stack: ExitStack, spec: RunSpec, folder: RunFolder, options: CommandOptions) -> RunSpec:
    """Carries over the run's address and budget. The store's address is preferred, since a folder is untrusted."""
    saved = folder.saved()
    if saved and _has_sorted_dicts(saved.manifest) and (folder.holds_trials or saved.manifest.predecessors):
        spec = spec.model_copy(update={"options": {**spec.options, sources.SORTED_DICTS: True}})
    if not (spec.model and saved and saved.model):
        return spec
    if saved.run_id:
        backend = stack.enter_context(connect(options.server, offline=options.offline))
        run = backend.find(saved.run_id)
        if run:
            return carried_over(spec, successors.latest(backend, run).spec.for_model(spec.model))
    endpoint = vetted_endpoint(saved.endpoint, spec.endpoint.model_dump(exclude_unset=True), str(folder.path))
    vetted = vetted_spec(saved, saved.manifest).model_copy(update={"endpoint": endpoint})
    return carried_over(spec, vetted.for_model(spec.model))


def take_over(backend: "LocalBackend", folder: RunFolder, plan: Plan) -> None:
    """Imports the folder's run, which `plan` continues, and any of its trials that the store lacks."""
    saved = read_saved_run(folder, str(folder.path))
    stored = run_names.same_run(backend, str(saved.run_id), saved.manifest, str(folder.path))
    if stored is None or backend.lacks_trials(
        stored, finished=folder.count_trials(), answered=saved.manifest.answers_kept
    ):
        from evalplane.app import import_run

        file_run = import_run.as_planned(folder, plan)
        import_run.take_in(backend, file_run, None if stored else import_run.as_saved(file_run, plan))


def go_on(backend: Backend, run_id: str, spec: RunSpec, folder: RunFolder, options: CommandOptions) -> Run:
    """Resumes the folder's run, or gives the folder to that run's successor."""
    current = successors.latest(backend, backend.run(run_id))
    run = backend.resume(current.id, spec, None if options.server else folder.path)
    successors.switch_to(run, run_id, folder)
    return run


def differences(folder: RunFolder, saved: SavedRun, plan: Plan | Preview) -> list[str]:
    """The requested settings that differ from the saved run's. Resuming handles a changed grader, runtime or model
    setting."""
    before, now = _intent(saved.manifest), _intent(plan.manifest)
    is_older = has_other_grader(saved.manifest) or saved.manifest.runtime != plan.manifest.runtime
    is_older = is_older or bool(saved.manifest.predecessors)
    if is_older and before[_SAMPLES] != now[_SAMPLES]:
        from evalplane.app import import_run

        before[_SAMPLES] = import_run.digest_of_answers_now(folder)
    changed = [_NAMES.get(name, name) for name in {**before, **now} if before.get(name) != now.get(name)]
    if not is_older and _asked(saved) == _asked(plan.spec) and saved.manifest.models != plan.manifest.models:
        changed.append(_NAMES["solver"])
    if saved.labels != plan.spec.labels:
        changed.append("labels")
    return list(dict.fromkeys(changed))


def _has_sorted_dicts(manifest: Manifest) -> bool:
    """Whether this is a user's taskset as version 0.1 stored it. Later versions add the `code` option."""
    return manifest.taskset.startswith(sources.PREFIX) and "code" not in manifest.options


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


def _asked(spec: RunSpec) -> object:
    return spec.model, spec.generation, {name: (role.model, role.generation) for name, role in spec.roles.items()}
