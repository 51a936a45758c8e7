"""Browsers that are signed in to the web view."""

from alembic import op

revision = "0006"
down_revision = "0005"

_SCHEMA = """
CREATE TABLE page_sessions (
    digest text PRIMARY KEY,
    token_id text NOT NULL REFERENCES tokens ON DELETE CASCADE,
    expires_at timestamptz NOT NULL
);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_SCHEMA)
