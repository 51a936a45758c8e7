"""`migrate` and `gc`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Option

from evalplane.cli.flags import AsJson
from evalplane.domain.errors import BadInput
from evalplane.domain.text import counted, printable, shorten, size_text

app = typer.Typer()


@app.command()
def migrate(
    grant: Annotated[
        list[str] | None, Option(metavar="ROLE", help="Let this role read and write the rows. May be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Bring the database's schema up to date, as its owner."""
    from evalplane.app.open_storage import open_database
    from evalplane.app.settings import load_settings
    from evalplane.control_plane.store import schema

    with open_database(load_settings()) as database:
        done = schema.upgrade(database, [printable(role) for role in grant or []])
    if as_json:
        print(json.dumps(done._asdict(), indent=2))
        return
    before = f"schema {done.before}" if done.before else "empty"
    change = "already has" if done.before == done.after else f"went from {before} to"
    print(f"the database {change} schema {done.after}")
    if done.service_roles:
        print(printable(f"service roles: {', '.join(done.service_roles)}"))


@app.command()
def gc(
    keep: Annotated[str, Option(metavar="TIME", help="Keep an upload for this long after its last use.")] = "24h",
    dry_run: Annotated[bool, Option("--dry-run", help="Count, and remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove the artifacts that no run points to. It is safe beside live runs."""
    from evalplane.app.open_storage import open_storage
    from evalplane.app.settings import load_settings
    from evalplane.control_plane.collector import collect
    from evalplane.domain.models import parse_duration

    try:
        keep_seconds = parse_duration(keep)
    except ValueError as error:
        raise BadInput(f"--keep: {shorten(keep)!r} {error}") from None
    with open_storage(load_settings()) as storage:
        removed = asdict(collect(storage, keep_seconds=keep_seconds, dry_run=dry_run))
    if as_json:
        print(json.dumps({"dry_run": dry_run, **removed}, indent=2))
        return
    amounts = ", ".join(
        f"{counted(amount['count'], kind.replace('_', ' ').removesuffix('s'))} ({size_text(amount['bytes'])})"
        for kind, amount in removed.items()
        if amount["count"]
    )
    print(f"{'would remove' if dry_run else 'removed'} {amounts}" if amounts else "nothing to remove")
