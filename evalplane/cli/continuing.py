"""Whether an output folder may be used, and which run in it is to be continued."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from evalplane.app.endpoints import carried_over
from evalplane.app.vetting import vetted_endpoint, vetted_spec
from evalplane.cli import naming
from evalplane.cli.connecting import connect
from evalplane.cli.options import Options
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Plan, RunSpec
from evalplane.domain.service import Preview
from evalplane.reports.run_folder import CONFIG, RunFolder, SavedRun, saved_run_of

if TYPE_CHECKING:
    from evalplane.app.local_backend import LocalBackend


def refuse_if_used(folder: RunFolder) -> None:
    if folder.holds_trials:
        raise BadInput(
            f"{folder.path} already holds trials. Add --continue to resume that run, or name another folder."
        )


def to_continue(folder: RunFolder, plan: Plan | Preview) -> str | None:
    """The id of the folder's run. Where and how fast it is worked on may change, and nothing else."""
    saved = folder.saved()
    if saved is None or saved.run_id is None:
        if folder.holds_trials:
            raise BadInput(f"{folder.path} holds trials, but no {CONFIG} that names their run")
        return None
    if changed := differences(saved, plan):
        if folder.holds_trials:
            raise BadInput(f"{folder.path} holds a run with another config: it differs in {', '.join(changed)}")
        return None
    return saved.run_id


def continued_spec(stack: ExitStack, spec: RunSpec, folder: RunFolder, options: Options) -> RunSpec:
    """A run keeps its address and budget. The address is the store's word, since a folder may be a stranger's."""
    if not (spec.model and (saved := folder.saved()) and saved.model):
        return spec
    if saved.run_id and (
        run := stack.enter_context(connect(options.server, offline=options.offline)).find(saved.run_id)
    ):
        return carried_over(spec, run.spec)
    endpoint = vetted_endpoint(saved.endpoint, spec.endpoint.model_dump(exclude_unset=True), str(folder.path))
    return carried_over(spec, vetted_spec(saved, saved.manifest).model_copy(update={"endpoint": endpoint}))


def take_over(backend: "LocalBackend", folder: RunFolder, plan: Plan) -> None:
    """Makes the store hold the folder's run, which `plan` is, with every trial that the folder has."""
    saved = saved_run_of(folder, str(folder.path))
    stored = naming.same_run(backend, str(saved.run_id), saved.manifest, str(folder.path))
    if stored is None or folder.count_trials() > stored.last_sequence:
        from evalplane.app import adopting

        adopting.take_in(backend, adopting.as_planned(folder, plan), None if stored else plan)


def differences(saved: SavedRun, plan: Plan | Preview) -> list[str]:
    names = {
        "solver": "the samples, the model or how it is asked",
        "trials_digest": "the choice of tasks",
        "grader_digest": "the grader",
    }
    now = dict(plan.manifest)
    changed = [names.get(name, name) for name, value in saved.manifest if value != now[name]]
    return changed + ["labels"] * (saved.labels != plan.spec.labels)
