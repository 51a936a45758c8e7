"""`resume` and `watch`."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evalplane.app.backends import open_backend
from evalplane.app.settings import load_settings
from evalplane.cli import naming
from evalplane.cli.config import with_changes
from evalplane.cli.connecting import connect, with_server
from evalplane.cli.continuing import differences
from evalplane.cli.exits import signals
from evalplane.cli.options import Options
from evalplane.cli.seeing_through import see_through
from evalplane.domain.backend import Backend
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Run
from evalplane.reports.run_folder import RunFolder


def resume(name: str, output: Path | None, changes: Mapping[str, Any], options: Options, *, retry_errors: bool) -> int:
    options = with_server(options, "--detach") if options.detach else options
    with ExitStack() as stack:
        backend = stack.enter_context(connect(options.server)) if options.server else _open_here(stack, name, options)
        found = naming.find_run(backend, name)
        spec = with_changes(found.spec, changes)
        if (spec.model, spec.generation) != (found.spec.model, found.spec.generation):
            had = f"{found.spec.model} (revision {found.spec.generation.revision})" if found.spec.model else "no model"
            raise BadInput(f"run {found.id} has {had}, and its manifest cannot change. Start a new run.")
        if "engine" in changes and "ray_address" not in changes:
            spec = spec.model_copy(update={"ray_address": None})
        folder = _folder(stack, found, name, output)
        if not options.server:
            signals.defer()
        run = backend.resume(found.id, spec, folder.path if folder else None, retry_errors=retry_errors)
        return see_through(backend, run, folder, options)


def watch(name: str, output: Path | None, options: Options) -> int:
    options = with_server(options, "watch")
    with ExitStack() as stack:
        backend = stack.enter_context(connect(options.server))
        run = naming.find_run(backend, name)
        return see_through(backend, run, _folder(stack, run, name, output), options)


def _folder(stack: ExitStack, run: Run, name: str, output: Path | None) -> RunFolder | None:
    if folder := RunFolder(output.absolute()) if output else naming.named_folder(name) or naming.own_folder(run):
        stack.enter_context(folder.held())
        naming.check_writable_for(folder, run)
    return folder


def _open_here(stack: ExitStack, name: str, options: Options) -> Backend:
    """A command that died between writing its folder and submitting its run is made up for."""
    backend = stack.enter_context(open_backend(load_settings(offline=options.offline)))
    folder = naming.named_folder(name)
    saved = folder.saved() if folder and not folder.holds_trials else None
    if saved and saved.run_id and not backend.find(saved.run_id):
        if saved.owner:
            raise BadInput(f"{name} belongs to a run on a server. Add --server URL.")
        if saved.manifest.tier == "unsafe":
            raise BadInput(f"run {saved.run_id} never started here. To start it: run @ {name} --sandbox unsafe")
        plan = backend.plan(saved.spec.model_copy(update={"sandbox": saved.manifest.tier}))
        if changed := differences(saved, plan):
            raise BadInput(
                f"run {saved.run_id} never started, and its inputs have since changed in {', '.join(changed)}"
            )
        backend.submit(saved.run_id, plan)
    return backend
