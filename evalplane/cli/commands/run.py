"""`run` and `regrade`."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evalplane.app import run_names
from evalplane.app.backends import open_backend, remote_backend, require_server
from evalplane.app.endpoints import with_endpoint, with_url_of_environment
from evalplane.app.notices import notify
from evalplane.app.plan import plan_here
from evalplane.app.settings import Settings, load_settings
from evalplane.app.stored_answers import StoredAnswers
from evalplane.app.tier_choice import check_sandbox
from evalplane.cli import report_text, successors
from evalplane.cli.config import SAY_WHICH_SANDBOX, with_changes
from evalplane.cli.continuation import continued_spec, go_on, refuse_if_used, take_over, to_continue
from evalplane.cli.exits import OK, Interrupted, signals
from evalplane.cli.follow import say_how_to_resume, see_through
from evalplane.cli.options import CommandOptions
from evalplane.domain.agents import JUDGE
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Plan, RunSpec, new_run_id
from evalplane.domain.service import Preview
from evalplane.domain.text import printable
from evalplane.executor.ray_connection import import_for_a_cluster
from evalplane.grading.registry import load_taskset
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.run_folder import CONFIG, RunFolder, config_text


def run(spec: RunSpec, output: Path | None, options: CommandOptions, stored: StoredAnswers | None = None) -> int:
    options = _with_server_if_needed(options)
    if options.continues and output is None:
        raise BadInput("--continue needs the run's folder: add -o DIR")
    folder = RunFolder(output.absolute()) if output else None
    if folder and not options.continues:
        refuse_if_used(folder)
    with ExitStack() as stack:
        if folder and options.continues:
            spec = continued_spec(stack, spec, folder, options)
        if options.server:
            return _run_on_server(stack, spec, folder, options, options.server)
        return _run_here(stack, spec, folder, options, stored)


def regrade(name: str, output: Path | None, changes: Mapping[str, Any], options: CommandOptions) -> int:
    """Regrades a run, keeping its settings except for `changes`."""
    options = _with_server_if_needed(options)
    with run_names.open_run(name, options.server, offline=options.offline) as opened, ExitStack() as stack:
        if isinstance(opened, RunFromFiles):
            from evalplane.cli.import_run import to_regrade

            spec, stored = to_regrade(stack, opened, changes, options)
            return run(spec, output, options, stored)
        source = opened.run
        kept = source.spec.model_dump(include={"taskset", "options", "limits", "python", "labels", "cache"})
        kept |= _for_agents(source.spec)
        kept["sandbox"] = source.manifest.tier
        if source.manifest.tier == "unsafe" and "sandbox" not in changes:
            raise BadInput(f"run {source.id} had no sandbox. {SAY_WHICH_SANDBOX}")
        spec = RunSpec(**kept, answers_from=source.id, k=() if "repeats" in changes else source.spec.k)
        return run(with_changes(spec, changes), output, options)


def _for_agents(spec: RunSpec) -> dict[str, Any]:
    """The agent settings that a regrade keeps, including the judge and its endpoint."""
    judge = {name: role for name, role in spec.roles.items() if name == JUDGE}
    endpoint = {"endpoint": spec.endpoint} if judge and judge[JUDGE].endpoint is None else {}
    return {"source": spec.source, "pass_env": spec.pass_env, "roles": judge, **endpoint}


def _with_server_if_needed(options: CommandOptions) -> CommandOptions:
    if options.detach or options.idempotency_key:
        return options._replace(
            server=require_server(options.server, "--detach" if options.detach else "--idempotency-key")
        )
    return options


def _run_here(
    stack: ExitStack, spec: RunSpec, folder: RunFolder | None, options: CommandOptions, stored: StoredAnswers | None
) -> int:
    """Runs on this machine. Bad input is refused before any server starts."""
    settings = load_settings(offline=options.offline)
    spec = with_endpoint(spec, settings)
    if spec.answers_from and not stored:
        stored = stack.enter_context(open_backend(settings)).stored_answers(spec.answers_from)
    plan = plan_here(spec, settings, stored, is_dry=options.dry_run)
    earlier = _take_folder(stack, folder, spec, plan if options.continues else None)
    if options.dry_run:
        return _dry_run(plan, None if earlier else folder, options)
    run_id = earlier or new_run_id()
    if folder and not earlier:
        # First of all, so that `resume DIR` works however early the command is killed.
        folder.write_config(run_id, plan.spec, plan.manifest)
    try:
        backend = stack.enter_context(open_backend(settings, lambda: _get_ready(spec, settings)))
        signals.defer()
    except Interrupted:
        if folder:
            say_how_to_resume(run_id, folder, options)
        raise
    if folder and earlier:
        take_over(backend, folder, plan)
        started = go_on(backend, run_id, plan.spec, folder, options)
    else:
        backend.submit(run_id, plan)
        started = backend.update(run_id, plan.spec, folder.path if folder else None, retry_errors=False)
    del plan  # It holds every task.
    return see_through(backend, started, folder, options)


def _get_ready(spec: RunSpec, settings: Settings) -> None:
    check_sandbox(spec, settings)
    if spec.ray_address:
        import_for_a_cluster()


def _run_on_server(
    stack: ExitStack, spec: RunSpec, folder: RunFolder | None, options: CommandOptions, server: str
) -> int:
    if spec.wanted_boxes or spec.ray_address or spec.engine != "local":
        notify("the server decides where its boxes run and how many, so the flags for that have no effect")
    if spec.model and not (spec.endpoint.name or spec.endpoint.base_url):
        spec = with_url_of_environment(spec)
    backend = stack.enter_context(remote_backend(server))
    is_continued = options.continues and folder and folder.saved()
    preview = backend.client.preview(spec) if options.dry_run or is_continued else None
    earlier = _take_folder(stack, folder, spec, preview if is_continued else None)
    if preview and options.dry_run:
        return _dry_run(preview, None if earlier else folder, options)
    if folder and earlier and not backend.find(earlier):
        raise run_names.not_in_store(folder, earlier)
    if folder and preview and earlier:
        return see_through(backend, go_on(backend, earlier, preview.spec, folder, options), folder, options)
    started = backend.start(spec, options.idempotency_key)  # A key may name a run from before an upgrade.
    return see_through(backend, successors.latest(backend, started), folder, options)


def _take_folder(stack: ExitStack, folder: RunFolder | None, spec: RunSpec, plan: Plan | Preview | None) -> str | None:
    """Locks the folder, and returns the id of its run if `plan` continues that run."""
    if folder is None:
        return None
    stack.enter_context(folder.held())
    earlier = to_continue(folder, plan) if plan else None
    if not earlier:
        refuse_if_used(folder)
    folder.check_no_foreign_files(load_taskset(spec.taskset).upstream_names, spec)
    return earlier


def _dry_run(plan: Plan | Preview, folder: RunFolder | None, options: CommandOptions) -> int:
    if folder:
        folder.write_config(None, plan.spec, plan.manifest)
    if options.as_json or not folder:
        print(config_text(None, plan.spec, plan.manifest), end="")
    written = f" The config is in {printable(str(folder.path / CONFIG))}." if folder else ""
    print(f"dry run: {report_text.scope(plan.manifest)}.{written}", file=sys.stderr)
    return OK
