"""`token create`, `token list` and `token revoke`: on the database itself, or through a server."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from pydantic import ValidationError

from evalplane.app.backends import open_backend, remote_backend
from evalplane.app.settings import load_settings
from evalplane.domain.errors import BadInput
from evalplane.domain.service import NewToken, Role, Token, TokenRequest, token_id_in
from evalplane.reports import terminal


class _Keeper(Protocol):
    def create_token(self, role: Role, owner: str | None) -> NewToken: ...

    def tokens(self) -> Iterable[Token]: ...

    def revoke_token(self, token_id: str) -> Token: ...


def create(role: Role, owner: str | None, server: str | None) -> None:
    try:
        TokenRequest(role=role, owner=owner)
    except ValidationError:
        raise BadInput("--owner takes up to 100 letters, digits and _ . @ + -, the first a letter or digit") from None
    with _keeper(server) as keeper:
        print(keeper.create_token(role, owner).secret)


def list_tokens(server: str | None, as_json: bool) -> None:
    with _keeper(server) as keeper:
        tokens = list(keeper.tokens())
    if as_json:
        print(json.dumps([token.model_dump(mode="json") for token in tokens], indent=2))
    elif tokens:
        print("\n".join(terminal.table([["ID", "OWNER", "ROLE", "CREATED (UTC)", "REVOKED"], *map(_row, tokens)])))
    else:
        print("No tokens yet. Make one with: evalplane token create --role submit")


def revoke(id_or_secret: str, server: str | None) -> None:
    with _keeper(server) as keeper:
        token = keeper.revoke_token(token_id_in(id_or_secret))
    print(f"token {token.id} of {token.owner} is revoked")


@contextmanager
def _keeper(server: str | None) -> Iterator[_Keeper]:
    if server:
        with remote_backend(server) as remote:
            yield remote.client
    else:
        with open_backend(load_settings()) as backend:
            yield backend


def _row(token: Token) -> list[str]:
    times = [f"{time:%Y-%m-%d %H:%M}" if time else "" for time in (token.created_at, token.revoked_at)]
    return [token.id, token.owner, token.role, *times]
