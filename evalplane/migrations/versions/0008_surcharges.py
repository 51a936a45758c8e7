"""What cache writes and faster tiers add to a model call's cost, in tokens at the standard price."""

from alembic import op

revision = "0008"
down_revision = "0007"

_SCHEMA = """
ALTER TABLE model_calls
    ADD COLUMN surcharge_input_tokens bigint NOT NULL DEFAULT 0,
    ADD COLUMN surcharge_output_tokens bigint NOT NULL DEFAULT 0;

-- Of the solver's calls. Those of other roles are part of other_cost.
ALTER TABLE spending
    ADD COLUMN surcharge_input_tokens bigint NOT NULL DEFAULT 0,
    ADD COLUMN surcharge_output_tokens bigint NOT NULL DEFAULT 0;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_SCHEMA)
