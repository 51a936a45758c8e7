"""The sums of every process's metrics, so that any API process can answer for the whole service."""

from collections.abc import Mapping
from functools import partial

from evalplane.control_plane.store.database import Connection, Database, transaction
from evalplane.telemetry import instruments

# Rows are written in sorted order, so that two processes cannot deadlock.
_ADD = """
INSERT INTO metrics SELECT * FROM unnest(%s::text[], %s::float8[]) ORDER BY 1
ON CONFLICT (series) DO UPDATE SET value = metrics.value + excluded.value
"""


def save(database: Database) -> None:
    """Adds what this process has recorded since its last save to the stored sums."""
    instruments.save_metrics(partial(_add, database))


@transaction
def _add(connection: Connection, amounts: Mapping[str, float]) -> None:
    connection.execute(_ADD, (list(amounts), [float(amount) for amount in amounts.values()]))


@transaction
def sums(connection: Connection) -> dict[str, float]:
    return {row.series: row.value for row in connection.execute("SELECT series, value FROM metrics")}
