"""Browser sessions. A session has its own secret, gives access only to pages, and ends when its token is revoked."""

import secrets

from evalplane.control_plane.store.database import Connection, transaction
from evalplane.domain.base import sha256
from evalplane.domain.service import Token

LIFE_SECONDS = 14 * 86_400

_MAX_OF_A_TOKEN = 1000

_FORGET_OLD = """
DELETE FROM page_sessions WHERE expires_at < now() OR digest IN (
    SELECT digest FROM page_sessions WHERE token_id = %s ORDER BY expires_at DESC OFFSET %s
)
"""

_TOKEN = """
SELECT id, owner, role, tokens.created_at, revoked_at FROM page_sessions JOIN tokens ON id = token_id
WHERE page_sessions.digest = %s AND expires_at > now() AND revoked_at IS NULL AND role <> 'reward'
"""


@transaction
def begin(connection: Connection, token_id: str) -> str:
    """Starts a session and returns its secret."""
    secret = secrets.token_urlsafe(32)
    connection.execute(_FORGET_OLD, (token_id, _MAX_OF_A_TOKEN - 1))
    connection.execute(
        "INSERT INTO page_sessions VALUES (%s, %s, now() + make_interval(secs => %s))",
        (_digest(secret), token_id, LIFE_SECONDS),
    )
    return secret


@transaction
def token(connection: Connection, secret: str) -> Token | None:
    """Returns the session's token, or None if the session has ended."""
    row = connection.execute(_TOKEN, (_digest(secret),)).fetchone()
    return row and Token(**row._asdict())


@transaction
def end(connection: Connection, secret: str) -> None:
    connection.execute("DELETE FROM page_sessions WHERE digest = %s", (_digest(secret),))


def _digest(secret: str) -> str:
    return sha256(secret.encode(errors="replace"))
