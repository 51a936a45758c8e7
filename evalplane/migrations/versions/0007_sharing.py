"""Who may use an upload and read a run's tests, and how many of a run's replies were cut off."""

from alembic import op

revision = "0007"
down_revision = "0006"

_SCHEMA = """
ALTER TABLE runs ADD shared_with text[] NOT NULL DEFAULT '{}';  -- owners, or '*' for all

-- A file's digest is no secret, so only those who have sent its content may name it.
CREATE TABLE uploaders (
    digest text NOT NULL REFERENCES files ON DELETE CASCADE,
    owner text NOT NULL,
    PRIMARY KEY (digest, owner)
);
INSERT INTO uploaders
SELECT DISTINCT digest, owner FROM submissions, unnest(submissions.files) AS digest
WHERE digest IN (SELECT files.digest FROM files);

-- A cache of what the stored answers say, which is filled when a run is listed.
CREATE TABLE cut_off_counts (
    run_id text PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
    sequence integer NOT NULL,  -- of the last result that is counted
    reopened integer NOT NULL,  -- how many results had been removed by then, to be tried again
    trials integer NOT NULL
);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_SCHEMA)
