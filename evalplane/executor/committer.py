"""Commits what attempts produced: artifacts first, then one fenced transaction."""

import time
from collections.abc import Iterable, Sequence

from evalplane.control_plane.artifacts import run_scope
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import commits, leases
from evalplane.control_plane.store.commits import Failed
from evalplane.domain.failures import Setback
from evalplane.executor.products import Product
from evalplane.telemetry import metrics, spans
from evalplane.telemetry.spans import Span, SpanId

_GRACE_AFTER_A_RESTART_SECONDS = 5.0


def commit_products(storage: Storage, run_id: str, products: Sequence[Product], attempts: Sequence[SpanId]) -> None:
    started = time.time()
    made = [product for product in products if not isinstance(product, Failed)]
    artifacts = (artifact.to_bytes() for product in made for artifact in product.artifacts)
    refs = map(str, storage.artifacts.put(run_scope(run_id), artifacts))
    endings = [product if isinstance(product, Failed) else product.stored(refs) for product in products]
    commits.commit(storage.database, run_id, endings)
    ended = time.time()
    metrics.COMMIT_TIME.record(ended - started)
    sink = spans.sink
    if sink:
        for attempt in attempts:
            sink.record(
                Span("commit", {"evalplane.batch.size": len(products)}, None, attempt, start=started, end=ended)
            )


def take_back_expired(storage: Storage, run_id: str) -> None:
    tokens = leases.expired(storage.database, run_id, _GRACE_AFTER_A_RESTART_SECONDS)
    take_back(storage, run_id, tokens, Setback.LOST, "the lease ran out")


def take_back(storage: Storage, run_id: str, tokens: Iterable[int], setback: Setback, why: str) -> None:
    """Ends other workers' attempts. If such a worker is still alive, its stale fencing token blocks its commit."""
    endings = [Failed(token, setback, why) for token in tokens]
    if endings:
        commits.commit(storage.database, run_id, endings)
