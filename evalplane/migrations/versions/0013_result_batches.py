"""Results are numbered by batch, so that a commit can write them before it has its place in the run's order."""

from alembic import op

revision = "0013"
down_revision = "0012"

# A result's sequence number is its batch's `after` plus its `place`. A run's earlier results become one batch.
_SCHEMA = """
CREATE TABLE result_batches (
    run_id text NOT NULL REFERENCES runs ON DELETE CASCADE,
    id bigint NOT NULL,
    after integer NOT NULL,
    last_sequence integer NOT NULL,
    PRIMARY KEY (run_id, id)
);
-- As in `trials`, a query must repeat the condition to get this index.
CREATE UNIQUE INDEX result_batches_in_order ON result_batches (run_id, last_sequence) WHERE last_sequence > 0;
ALTER TABLE result_batches ALTER COLUMN run_id SET STATISTICS 0;
INSERT INTO result_batches SELECT id, 0, 0, last_sequence FROM runs WHERE last_sequence > 0;

ALTER TABLE results DROP CONSTRAINT results_run_id_sequence_key, ADD batch bigint NOT NULL DEFAULT 0;
ALTER TABLE results ALTER batch DROP DEFAULT;
ALTER TABLE results RENAME sequence TO place;
CREATE UNIQUE INDEX results_by_batch ON results (run_id, batch, place) WHERE place > 0;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_SCHEMA)
