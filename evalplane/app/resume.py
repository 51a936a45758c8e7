"""Continues a run that was stopped, or follows one that is running on a server."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from evalplane.app import run_names
from evalplane.app.backends import Backend, connect, open_backend
from evalplane.app.config import with_changes
from evalplane.app.evaluate import StartOptions
from evalplane.app.follow import Monitor, StartedRun, latest_run, predecessor_in, switch_to
from evalplane.app.import_run import import_run
from evalplane.app.settings import load_settings
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Run
from evalplane.reports.run_folder import RunFolder


@contextmanager
def resume(
    name: str,
    changes: Mapping[str, Any],
    options: StartOptions,
    monitor: Monitor,
    *,
    retry_errors: bool,
    leaves_server: bool,
) -> Iterator[StartedRun]:
    """Resumes the run that an id, a folder or a bundle names. `changes` has the layout of a config file."""
    if leaves_server and options.server:
        raise BadInput("--here goes on without a server, so it does not go with --server or --detach")
    roles, changes = changes.get("roles", {}), {key: value for key, value in changes.items() if key != "roles"}
    if roles and options.server:
        raise BadInput("a server's run keeps the endpoints of its roles, so --role does not go with --server")
    with ExitStack() as stack:
        backend: Backend
        where = run_names.named_files(name)
        if where and not options.server:
            settings = load_settings(offline=options.offline)
            backend = here = stack.enter_context(open_backend(settings))
            found = import_run(
                here, settings, where, name, changes, retry_errors=retry_errors, leaves_server=leaves_server
            )
        else:
            backend = stack.enter_context(connect(options.server, offline=options.offline))
            found = run_names.find_run(backend, name)
        named_id, found = found.id, latest_run(backend, found)
        spec = with_changes(
            found.spec.for_model(changes.get("model")), {**changes, "roles": _changed_roles(found, roles)}
        )
        if changes.get("sandbox", found.manifest.tier) != found.manifest.tier:
            raise BadInput(f"run {found.id} has the sandbox {found.manifest.tier}, and its manifest cannot change.")
        if "engine" in changes and "ray_address" not in changes:
            spec = spec.model_copy(update={"ray_address": None})
        folder = _lock_folder(stack, found, name, options.output)
        if not options.server:
            monitor.before_work()
        run = backend.resume(found.id, spec, folder.path if folder else None, retry_errors=retry_errors)
        switch_to(run, named_id, folder)
        yield StartedRun(backend, run, folder, options.server)


@contextmanager
def watch(name: str, output: Path | None, server: str) -> Iterator[StartedRun]:
    with ExitStack() as stack:
        backend = stack.enter_context(connect(server))
        named = run_names.find_run(backend, name)
        run = latest_run(backend, named)
        folder = _lock_folder(stack, run, name, output)
        switch_to(run, named.id, folder)
        yield StartedRun(backend, run, folder, server)


def _changed_roles(run: Run, roles: Mapping[str, Any]) -> dict[str, Any]:
    """The given roles' saved settings, with the new address or model applied."""
    moved = {}
    for name, given in roles.items():
        saved = run.spec.roles.get(name)
        if not saved:
            raise BadInput(f"run {run.id} has no role {name}, and cannot be given one. Start a new run.")
        moved[name] = fields = saved.model_dump()
        if saved.model != given["model"]:
            fields |= {"model": given["model"], "input_price": None, "output_price": None}
        if "endpoint" in given:
            fields["endpoint"] = (fields["endpoint"] or {}) | given["endpoint"]
    return moved


def _lock_folder(stack: ExitStack, run: Run, name: str, output: Path | None) -> RunFolder | None:
    folder = RunFolder(output.absolute()) if output else run_names.named_folder(name) or run_names.own_folder(run)
    if folder is None and run.folder and predecessor_in(RunFolder(run.folder), run):
        folder = RunFolder(run.folder)
    if folder:
        stack.enter_context(folder.held())
        if not predecessor_in(folder, run):
            run_names.check_writable_for(folder, run)
    return folder
