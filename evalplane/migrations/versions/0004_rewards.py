"""Reward requests, as tickets and then as records."""

from alembic import op

revision = "0004"
down_revision = "0003"

_SCHEMA = """
CREATE TABLE reward_requests (
    id text PRIMARY KEY,  -- follows from the owner and the idempotency key
    owner text NOT NULL,
    intent_digest text NOT NULL,
    labels text[] NOT NULL,  -- each a key and its value, as JSON
    created_at timestamptz NOT NULL,
    deadline timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    items integer NOT NULL,
    request bytea NOT NULL,
    tests text[] NOT NULL,  -- the digests of those that lie in reward_tests
    lease_until timestamptz,  -- of a ticket
    missing integer NOT NULL,
    mean double precision,
    result bytea  -- null for a ticket
);
CREATE INDEX reward_requests_by_age ON reward_requests (created_at, id);
CREATE INDEX reward_requests_by_expiry ON reward_requests (expires_at);
CREATE INDEX reward_requests_by_label ON reward_requests USING gin (labels);
CREATE INDEX reward_requests_by_tests ON reward_requests USING gin (tests) WHERE tests <> '{}';
CREATE INDEX reward_tickets ON reward_requests (lease_until) WHERE result IS NULL;

-- Large tests come again at every step of a training run, and are stored once.
CREATE TABLE reward_tests (
    digest text PRIMARY KEY,
    used_at timestamptz NOT NULL DEFAULT now(),
    data bytea NOT NULL
);

CREATE TABLE reward_cache (
    key text PRIMARY KEY,
    request_id text NOT NULL REFERENCES reward_requests ON DELETE CASCADE,
    reward bytea NOT NULL
);
CREATE INDEX reward_cache_by_request ON reward_cache (request_id);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_SCHEMA)
