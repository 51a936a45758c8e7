"""`rewards`: a server's reward records. The implementations are imported lazily, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evalplane.cli.flags import AsJson, Server

app = typer.Typer(help="Audit, replay and delete the rewards that a server gave to trainers.", no_args_is_help=True)

_Labels = Annotated[list[str] | None, Option("--label", metavar="KEY=VALUE", help="May be repeated; all must match.")]


@app.command("list")
def list_requests(
    label: _Labels = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="The newest N.")] = 50,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """List reward requests, newest first."""
    from evalplane.cli.commands import rewards

    rewards.list_requests(label or [], limit, server, as_json)


@app.command()
def show(
    request_id: Annotated[str, Argument(metavar="ID")],
    item: Annotated[int | None, Option(min=0, metavar="N", help="Show this item's completion and verdict.")] = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Show a request's rewards. --json adds all that was asked."""
    from evalplane.cli.commands import rewards

    rewards.show(request_id, item, server, as_json)


@app.command()
def replay(
    request_ids: Annotated[list[str] | None, Argument(metavar="[ID]...")] = None,
    label: _Labels = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Grade recorded requests again, with no cache. The exit code is 1 if a reward differs."""
    from evalplane.cli.commands import rewards

    raise typer.Exit(rewards.replay(request_ids or [], label or [], server, as_json))


@app.command()
def delete(
    label: _Labels = None,
    older_than: Annotated[str | None, Option(metavar="TIME", help="Such as 12h or 3d.")] = None,
    server: Server = None,
) -> None:
    """Remove records before they expire."""
    from evalplane.cli.commands import rewards

    rewards.delete(label or [], older_than, server)


@app.command()
def adapter(
    output: Annotated[Path, Option("-o", "--output", metavar="FILE")] = Path("evalplane_rewards.py"),
) -> None:
    """Write the file with the reward functions for veRL and TRL."""
    from evalplane import standalone

    output.write_bytes(Path(standalone.__file__).with_name("trainer.py").read_bytes())
    print(output)
