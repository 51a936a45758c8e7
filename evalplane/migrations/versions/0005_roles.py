"""What a run spends on models in other roles than the solver's, which have prices of their own."""

from alembic import op

revision = "0005"
down_revision = "0004"

_SCHEMA = """
ALTER TABLE spending
    ADD COLUMN other_input_tokens bigint NOT NULL DEFAULT 0,
    ADD COLUMN other_output_tokens bigint NOT NULL DEFAULT 0,
    ADD COLUMN other_cost float8;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(_SCHEMA)
