"""Bearer tokens. Secrets are long and random, so storing a plain digest of each is safe."""

import secrets
from collections.abc import Sequence
from datetime import UTC
from typing import Any

from evalplane.control_plane.store.database import Connection, Database, transaction
from evalplane.domain.base import sha256
from evalplane.domain.errors import NotFound
from evalplane.domain.service import NewToken, Role, Token
from evalplane.domain.text import printable, shorten


def create(database: Database, role: Role, owner: str | None) -> NewToken:
    token_id = secrets.token_hex(6)
    secret = f"ep_{token_id}_{secrets.token_hex(32)}"
    return NewToken(**dict(_add(database, token_id, _digest(secret), owner or token_id, role)), secret=secret)


def find(database: Database, secret: str) -> Token | None:
    """Returns the token with this secret, or None if it is unknown or revoked."""
    return find_each(database, [secret])[0]


@transaction
def find_each(connection: Connection, given: Sequence[str]) -> list[Token | None]:
    digests = list(map(_digest, given))
    query = "SELECT * FROM tokens WHERE digest = ANY (%s) AND revoked_at IS NULL"
    found = {row.digest: _token(row) for row in connection.execute(query, (list(set(digests)),))}
    return [found.get(digest) for digest in digests]


@transaction
def listed(connection: Connection, after: str = "", limit: int | None = None) -> list[Token]:
    """Returns tokens oldest first, starting after the token with the id `after`."""
    rows = connection.execute(
        """
        SELECT * FROM tokens
        WHERE %(after)s = '' OR (created_at, id) > (SELECT created_at, id FROM tokens WHERE id = %(after)s)
        ORDER BY created_at, id LIMIT %(limit)s
        """,
        {"after": printable(after), "limit": limit},
    )
    return [_token(row) for row in rows]


@transaction
def revoke(connection: Connection, token_id: str) -> Token:
    query = "UPDATE tokens SET revoked_at = coalesce(revoked_at, now()) WHERE id = %s RETURNING *"
    row = connection.execute(query, (printable(token_id),)).fetchone()
    if not row:
        raise NotFound(f"no token has the id {shorten(token_id, 12)!r}. `evalplane token list` shows the ids.")
    return _token(row)


@transaction
def _add(connection: Connection, token_id: str, digest: str, owner: str, role: Role) -> Token:
    query = """
    INSERT INTO tokens (id, digest, owner, role) VALUES (%s, %s, %s, %s)
    ON CONFLICT (digest) DO UPDATE SET digest = excluded.digest RETURNING *
    """
    return _token(connection.execute(query, (token_id, digest, owner, role)).fetchall()[0])


def _digest(secret: str) -> str:
    return sha256(secret.encode(errors="replace"))


def _token(row: Any) -> Token:
    created_at, revoked_at = row.created_at.astimezone(UTC), row.revoked_at and row.revoked_at.astimezone(UTC)
    return Token(id=row.id, owner=row.owner, role=row.role, created_at=created_at, revoked_at=revoked_at)
