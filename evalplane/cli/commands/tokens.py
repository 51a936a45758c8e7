"""`token create`, `token list` and `token revoke`: on the database itself, or through a server."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from evalplane.cli.flags import AsJson, Server
from evalplane.domain.errors import BadInput

if TYPE_CHECKING:
    from evalplane.app.local_backend import LocalBackend
    from evalplane.client.client import Client
    from evalplane.domain.service import Token

app = typer.Typer(name="token", help="Manage the bearer tokens of a server.", no_args_is_help=True)


@app.command()
def create(
    role: Annotated[
        Literal["read", "submit", "admin", "reward"],
        Option(help="`reward` is for trainers. Of the others, each may do all that those before it may."),
    ],
    owner: Annotated[str | None, Option(metavar="NAME", help="Tokens with one owner share their runs.")] = None,
    server: Server = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    from pydantic import ValidationError

    from evalplane.domain.service import TokenRequest

    try:
        TokenRequest(role=role, owner=owner)
    except ValidationError:
        raise BadInput("--owner takes up to 100 letters, digits and _ . @ + -, the first a letter or digit") from None
    with _token_store(server) as store:
        print(store.create_token(role, owner).secret)


@app.command("list")
def list_tokens(server: Server = None, as_json: AsJson = False) -> None:
    """List the tokens, without their secrets."""
    from evalplane.reports import terminal

    with _token_store(server) as store:
        tokens = list(store.tokens())
    if as_json:
        print(json.dumps([token.model_dump(mode="json") for token in tokens], indent=2))
    elif tokens:
        print("\n".join(terminal.table([["ID", "OWNER", "ROLE", "CREATED (UTC)", "REVOKED"], *map(_row, tokens)])))
    else:
        print("No tokens yet. Make one with: evalplane token create --role submit")


@app.command()
def revoke(
    token_id: Annotated[str, Argument(metavar="ID", help="Its id, or the token itself.")], server: Server = None
) -> None:
    """Make a token useless, at once."""
    from evalplane.domain.service import token_id_in

    with _token_store(server) as store:
        token = store.revoke_token(token_id_in(token_id))
    print(f"token {token.id} of {token.owner} is revoked")


@contextmanager
def _token_store(server: str | None) -> Iterator[Client | LocalBackend]:
    from evalplane.app.backends import open_backend, remote_backend
    from evalplane.app.settings import load_settings

    if server:
        with remote_backend(server) as remote:
            yield remote.client
    else:
        with open_backend(load_settings()) as backend:
            yield backend


def _row(token: Token) -> list[str]:
    times = [f"{time:%Y-%m-%d %H:%M}" if time else "" for time in (token.created_at, token.revoked_at)]
    return [token.id, token.owner, token.role, *times]
