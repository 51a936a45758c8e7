"""Starts a run, on this machine or on a server, or continues the run in its output folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from evalplane.app import run_names
from evalplane.app.backends import Backend, connect, open_backend, remote_backend, starting_early
from evalplane.app.baselines import with_baseline
from evalplane.app.config import vetted_endpoint, vetted_spec
from evalplane.app.endpoints import carried_over, with_endpoint, with_url_of_environment
from evalplane.app.follow import Monitor, StartedRun, latest_run, switch_to
from evalplane.app.graders import has_other_grader
from evalplane.app.notices import notify
from evalplane.app.plan import StoredAnswers, plan_here
from evalplane.app.settings import load_settings
from evalplane.app.tier_choice import check_sandbox
from evalplane.domain import sources
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Manifest, Plan, RunSpec, new_run_id
from evalplane.domain.service import Preview
from evalplane.executor.pool_actor import starting_box_actors
from evalplane.grading.registry import load_taskset, taskset_names
from evalplane.reports.run_folder import CONFIG, RunFolder


class StartOptions(NamedTuple):
    """How a run is started. None of these is part of the run's config."""

    output: Path | None = None
    server: str | None = None
    offline: bool = False
    continues: bool = False
    dry_run: bool = False
    idempotency_key: str | None = None


class DryRun(NamedTuple):
    spec: RunSpec
    manifest: Manifest
    folder: RunFolder | None  # set if the config was written there


@contextmanager
def evaluate(
    spec: RunSpec, options: StartOptions, monitor: Monitor, stored: StoredAnswers | None = None
) -> Iterator[StartedRun | DryRun]:
    """Checks the input and submits the run. `stored` holds the answers to regrade, if they are not in the store."""
    if options.continues and options.output is None:
        raise BadInput("--continue needs the run's folder: add -o DIR")
    folder = RunFolder(options.output.absolute()) if options.output else None
    spec = with_baseline(spec, options.server, offline=options.offline)
    with ExitStack() as stack:
        if folder and options.continues:
            spec = _continued_spec(stack, spec, folder, options)
        elif folder:
            _refuse_if_used(folder)
        if options.server:
            yield _start_on_server(stack, spec, folder, options, options.server)
        else:
            yield _start_here(stack, spec, folder, options, monitor, stored)


def _start_here(
    stack: ExitStack,
    spec: RunSpec,
    folder: RunFolder | None,
    options: StartOptions,
    monitor: Monitor,
    stored: StoredAnswers | None,
) -> StartedRun | DryRun:
    """Bad input is refused before anything is stored, and on first use before the servers are installed."""
    settings = load_settings(offline=options.offline)
    spec = with_endpoint(spec, settings)
    if spec.answers_from and not stored:
        stored = stack.enter_context(open_backend(settings)).stored_answers(spec.answers_from)
    servers = None if options.dry_run else stack.enter_context(starting_early(settings))
    plan = plan_here(spec, settings, stored, is_dry=options.dry_run)
    earlier = _lock_folder(stack, folder, spec, plan if options.continues else None)
    if options.dry_run:
        return _dry_run(plan, None if earlier else folder)
    if spec.ray_address and not earlier:
        stack.enter_context(starting_box_actors(spec.ray_address, spec.wanted_boxes))
    run_id = earlier or new_run_id()
    if folder and not earlier:
        # Before the store, so that `resume DIR` works however early the command is killed.
        folder.write_config(run_id, plan.spec, plan.manifest)
    try:
        backend = stack.enter_context(open_backend(settings, lambda: check_sandbox(plan.spec, settings), servers))
        monitor.before_work()
    except BaseException as error:
        # After an interrupt, `resume` has only the folder to go by, and it never loads a taskset's code from one.
        is_plain = load_taskset(plan.manifest.taskset, plan.manifest.options).has_plain_tasks
        if folder and (is_plain or earlier) and not isinstance(error, Exception):
            monitor.on_unfinished(run_id, folder, is_running=False)
        raise
    if folder and earlier:
        from evalplane.app.import_run import take_over

        take_over(backend, folder, plan)
        return _continue(backend, run_id, plan.spec, folder, None)
    backend.submit(run_id, plan)
    run = backend.update(run_id, plan.spec, folder.path if folder else None, retry_errors=False)
    return StartedRun(backend, run, folder, None)


def _start_on_server(
    stack: ExitStack, spec: RunSpec, folder: RunFolder | None, options: StartOptions, server: str
) -> StartedRun | DryRun:
    if spec.wanted_boxes or spec.ray_address or spec.engine != "local":
        notify("the server decides where its boxes run and how many, so the flags for that have no effect")
    if spec.model and not (spec.endpoint.name or spec.endpoint.base_url):
        spec = with_url_of_environment(spec)
    backend = stack.enter_context(remote_backend(server))
    is_continued = options.continues and folder and folder.saved()
    # Only the server knows what the name of a registered taskset stands for, and so which files its folder gets.
    is_registered = folder and not (spec.taskset in taskset_names() or spec.taskset.startswith(sources.PREFIX))
    preview = backend.client.preview(spec) if options.dry_run or is_continued or is_registered else None
    defined = spec.model_copy(update={"taskset": preview.spec.taskset}) if preview else spec
    earlier = _lock_folder(stack, folder, defined, preview if is_continued else None)
    if preview and options.dry_run:
        return _dry_run(preview, None if earlier else folder)
    if folder and earlier and not backend.find(earlier):
        raise run_names.not_in_store(folder, earlier)
    if folder and preview and earlier:
        return _continue(backend, earlier, preview.spec, folder, server)
    run = backend.start(spec, options.idempotency_key)  # A key may name a run from before an upgrade.
    return StartedRun(backend, latest_run(backend, run), folder, server)


def _dry_run(plan: Plan | Preview, folder: RunFolder | None) -> DryRun:
    if folder:
        folder.write_config(None, plan.spec, plan.manifest)
    return DryRun(plan.spec, plan.manifest, folder)


def _lock_folder(stack: ExitStack, folder: RunFolder | None, spec: RunSpec, plan: Plan | Preview | None) -> str | None:
    """Locks the folder, and returns the id of its run if `plan` continues that run."""
    if folder is None:
        return None
    stack.enter_context(folder.held())
    earlier = _run_to_continue(folder, plan) if plan else None
    if not earlier:
        _refuse_if_used(folder)
    folder.check_no_foreign_files(load_taskset(spec.taskset).upstream_names, spec)
    return earlier


def _refuse_if_used(folder: RunFolder) -> None:
    if folder.holds_trials:
        raise BadInput(
            f"{folder.path} already holds trials. Add --continue to resume that run, or name another folder."
        )


def _run_to_continue(folder: RunFolder, plan: Plan | Preview) -> str | None:
    """The id of the folder's run, if `plan` may continue it. Where and how fast it runs may change, and so may a
    model's settings until the model has replied."""
    saved = folder.saved()
    if saved is None or saved.run_id is None:
        if folder.holds_trials:
            raise BadInput(f"{folder.path} holds trials, but no {CONFIG} that names their run")
        return None
    from evalplane.app.import_run import differences  # Slow to import, and a new run has no use for it.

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


def _continued_spec(stack: ExitStack, spec: RunSpec, folder: RunFolder, options: StartOptions) -> RunSpec:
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
            return carried_over(spec, latest_run(backend, run).spec.for_model(spec.model))
    endpoint = vetted_endpoint(saved.endpoint, spec.endpoint.model_dump(exclude_unset=True), str(folder.path))
    vetted = vetted_spec(saved, saved.manifest).model_copy(update={"endpoint": endpoint})
    return carried_over(spec, vetted.for_model(spec.model))


def _has_sorted_dicts(manifest: Manifest) -> bool:
    """Whether this is a user's taskset as version 0.1 stored it. Later versions add the `code` option."""
    return manifest.taskset.startswith(sources.PREFIX) and "code" not in manifest.options


def _continue(backend: Backend, run_id: str, spec: RunSpec, folder: RunFolder, server: str | None) -> StartedRun:
    """Resumes the folder's run, or gives the folder to that run's successor."""
    current = latest_run(backend, backend.run(run_id))
    run = backend.resume(current.id, spec, None if server else folder.path)
    switch_to(run, run_id, folder)
    return StartedRun(backend, run, folder, server)
