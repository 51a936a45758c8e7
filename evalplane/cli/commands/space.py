"""`disk`, `delete` and `gc`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from evalplane.cli.commands.runs import run_fields, run_table, unadmitted_id
from evalplane.cli.exits import INCOMPLETE
from evalplane.cli.flags import AsJson, Server, parse_labels, parse_seconds
from evalplane.domain.errors import BadInput, Conflict, Forbidden
from evalplane.domain.text import counted, printable, size_text

if TYPE_CHECKING:
    from evalplane.app.backends import Backend
    from evalplane.domain.runs import Run

app = typer.Typer()

_ITEMS_SHOWN = 8
_NOTICEABLE_BYTES = 1 << 20

_DryRun = Annotated[bool, Option("--dry-run", help="Show what would go, and remove nothing.")]


@app.command()
def disk(as_json: AsJson = False) -> None:
    """Show what takes the space: runs, the database, runtimes, environments and datasets."""
    from evalplane.app import disk_use
    from evalplane.app.backends import open_storage
    from evalplane.app.settings import load_settings
    from evalplane.reports import terminal

    settings = load_settings()
    parts: list[disk_use.DiskPart] = []
    if settings.database_url or (settings.home / "stack.json").exists():
        with open_storage(settings) as storage:
            parts += disk_use.measure_store(settings, storage)
    parts += disk_use.measure_cache(settings)
    places = {"home": str(settings.home), "bucket": settings.s3_bucket or "evalplane", "cache": str(settings.cache)}
    if as_json:
        listed = [{**part._asdict(), "items": [item._asdict() for item in part.items]} for part in parts]
        print(json.dumps({"home": places["home"], "cache": places["cache"], "parts": listed}, indent=2))
        return
    rows = []
    for place, where in places.items():
        own = [part for part in parts if part.place == place]
        if own:
            rows.append((size_text(sum(part.bytes for part in own)), f"{place} {where}"))
        for part in (part for part in own if part.bytes):
            rows.append((size_text(part.bytes), f"  {part.name}"))
            shown, rest = part.items[:_ITEMS_SHOWN], part.items[_ITEMS_SHOWN:]
            rows += [(size_text(item.bytes), f"    {item.name}  {item.detail}") for item in shown]
            if rest:
                rows.append((size_text(sum(item.bytes for item in rest)), f"    {len(rest):,} more, in --json"))
    width = max(len(size) for size, _ in rows)
    print("\n".join(terminal.table((size.rjust(width), text) for size, text in rows)))


@app.command()
def delete(
    names: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="A run's id, the start of its id, or its folder.")
    ] = None,
    older_than: Annotated[
        str | None, Option(metavar="TIME", help="Runs that ended, or else started, this long ago, such as 30d.")
    ] = None,
    label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Runs with this label.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask before deleting several runs.")] = False,
    dry_run: _DryRun = False,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Remove runs and their artifacts from the store. Their folders stay."""
    from evalplane.app import run_names
    from evalplane.app.backends import connect

    labels, has_filter = parse_labels(label or []), bool(label) or older_than is not None
    min_seconds = None if older_than is None else parse_seconds("--older-than", older_than)
    if not (names or has_filter):
        raise BadInput("say which runs to delete: name them, or give --older-than or --label")
    with connect(server) as backend:
        if names and len(names) == 1 and not (has_filter or dry_run):
            _delete_named(backend, names[0], as_json)
            return
        found = [run_names.find_run(backend, name) for name in names] if names else backend.runs()
        chosen = {
            run.id: run
            for run in found
            if labels.items() <= run.spec.labels.items() and (min_seconds is None or _age(run) >= min_seconds)
        }
        kept = {run.id: f"it is {run.state}" for run in chosen.values() if run.is_active}
        runs = [run for run in chosen.values() if not run.is_active]
        if runs and not as_json:
            print(run_table(runs), flush=True)
        if runs and not (dry_run or yes):
            _confirm(runs, can_ask=not as_json)
        for run in () if dry_run else runs:
            try:
                backend.delete(run.id)
            except (Conflict, Forbidden) as error:
                kept[run.id] = str(error)
    runs = [run for run in runs if run.id not in kept]
    if as_json:
        print(json.dumps({"dry_run": dry_run, "runs": list(map(run_fields, runs)), "kept": kept}, indent=2))
    else:
        for run_id, why in kept.items():
            print(printable(f"run {run_id} is kept: {why}"), file=sys.stderr)
        advice = ". `evalplane gc` gives the space back." if runs and not dry_run else ""
        print(f"{'would delete' if dry_run else 'deleted'} {counted(len(runs), 'run')}{advice}")
    if kept:
        raise typer.Exit(INCOMPLETE)


def _delete_named(backend: Backend, name: str, as_json: bool) -> None:
    from evalplane.app import run_names

    run_id, folder = unadmitted_id(backend, name), None
    if run_id is None:
        run = run_names.find_run(backend, name)
        run_id, folder = run.id, run_names.named_folder(name) or run_names.own_folder(run)
    backend.delete(run_id)
    kept = f". Its folder {printable(str(folder.path))} is untouched." if folder else ""
    print(json.dumps({"run_id": run_id, "deleted": True}) if as_json else f"run {run_id} is deleted{kept}")


def _age(run: Run) -> float:
    return (datetime.now(UTC) - (run.finished_at or run.created_at)).total_seconds()


def _confirm(runs: list[Run], *, can_ask: bool) -> None:
    amount = counted(len(runs), "run")
    if not (can_ask and sys.stdin.isatty()):
        raise BadInput(f"this would delete {amount}. Add --yes to do it, or --dry-run to see them.")
    print(f"Delete {amount}? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        print("nothing was deleted")
        raise typer.Exit(INCOMPLETE)


@app.command()
def gc(
    keep: Annotated[str, Option(metavar="TIME", help="Keep an upload for this long after its last use.")] = "24h",
    environments: Annotated[
        str | None, Option(metavar="TIME", help="Also remove the environments that were unused this long, such as 7d.")
    ] = None,
    dry_run: _DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove what no run points to, and give the space back. It is safe beside live runs."""
    from evalplane.app import disk_use
    from evalplane.app.backends import open_storage
    from evalplane.app.leftover_boxes import end_leftover_boxes
    from evalplane.app.settings import load_settings
    from evalplane.control_plane.collector import collect

    settings, keep_seconds = load_settings(), parse_seconds("--keep", keep)
    unused_seconds = None if environments is None else parse_seconds("--environments", environments)
    with open_storage(settings) as storage:
        before = disk_use.disk_bytes(settings.home)
        removed = asdict(collect(storage, keep_seconds=keep_seconds, dry_run=dry_run))
        if not dry_run:
            disk_use.give_back(settings, storage)
            end_leftover_boxes(settings, storage)
    if unused_seconds is not None:
        sizes = disk_use.remove_environments(settings, unused_seconds, dry_run=dry_run)
        removed["environments"] = {"count": len(sizes), "bytes": sum(sizes)}
    after = disk_use.disk_bytes(settings.home)
    if not dry_run and before - after >= _NOTICEABLE_BYTES:
        print(printable(f"{settings.home} went from {size_text(before)} to {size_text(after)}"), file=sys.stderr)
    if as_json:
        print(json.dumps({"dry_run": dry_run, **removed}, indent=2))
        return
    amounts = ", ".join(
        f"{counted(amount['count'], kind.replace('_', ' ').removesuffix('s'))} ({size_text(amount['bytes'])})"
        for kind, amount in removed.items()
        if amount["count"]
    )
    print(f"{'would remove' if dry_run else 'removed'} {amounts}" if amounts else "nothing to remove")
