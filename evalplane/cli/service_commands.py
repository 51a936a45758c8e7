"""`serve` and `token`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from evalplane.cli import reward_commands
from evalplane.cli.flags import TIERS, AsJson, Offline, Server

app = typer.Typer()
token = typer.Typer(help="Manage the bearer tokens of a server.", no_args_is_help=True)
app.add_typer(token, name="token")
app.add_typer(reward_commands.app, name="rewards")


@app.command()
def serve(
    host: Annotated[str, Option("--host", metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65_535, metavar="P", help="0 takes a free one.")] = 8740,
    config: Annotated[Path | None, Option(metavar="FILE", help="A server.toml: what submitters may name.")] = None,
    ray_address: Annotated[str | None, Option(metavar="ADDRESS", help="Drive this Ray cluster.")] = None,
    workers: Annotated[
        str | None, Option(metavar="N|MIN:MAX", help="Actors that grade.  [default: as many as fill the CPUs]")
    ] = None,
    no_workers: Annotated[bool, Option("--no-workers", help="Only the API, beside a server that has workers.")] = False,
    sandbox: Annotated[
        list[str] | None,
        Option(metavar="TIER", help=f"One that runs may use: {TIERS}. May be repeated; the first is their default."),
    ] = None,
    reward_boxes: Annotated[
        int | None,
        Option(min=0, max=256, metavar="N", help="Grade rewards here.  [default: cores + 1, with a private Ray]"),
    ] = None,
    offline: Offline = False,
) -> None:
    """Start the REST API and a Ray orchestrator."""
    from evalplane.cli.commands import serve as serve_command

    serve_command.serve(
        host, port, config, ray_address, workers, sandbox or [], reward_boxes, no_workers=no_workers, offline=offline
    )


@token.command()
def create(
    role: Annotated[
        Literal["read", "submit", "admin", "reward"],
        Option(help="`reward` is for trainers. Of the others, each may do all that those before it may."),
    ],
    owner: Annotated[str | None, Option(metavar="NAME", help="Tokens with one owner share their runs.")] = None,
    server: Server = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    from evalplane.cli.commands import tokens

    tokens.create(role, owner, server)


@token.command("list")
def list_tokens(server: Server = None, as_json: AsJson = False) -> None:
    """List the tokens, without their secrets."""
    from evalplane.cli.commands import tokens

    tokens.list_tokens(server, as_json)


@token.command()
def revoke(
    token_id: Annotated[str, Argument(metavar="ID", help="Its id, or the token itself.")], server: Server = None
) -> None:
    """Make a token useless, at once."""
    from evalplane.cli.commands import tokens

    tokens.revoke(token_id, server)
