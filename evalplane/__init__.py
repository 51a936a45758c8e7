"""evalplane grades code models in sandboxes. Exported here are the client of its service, and `grade`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalplane.app.rewards.in_process import grade, grade_async
    from evalplane.client.client import Client
    from evalplane.client.errors import ServerError
    from evalplane.domain.errors import EvalplaneError
    from evalplane.domain.report import Report
    from evalplane.domain.rewards import Reward, RewardBatch
    from evalplane.domain.runs import RunSpec
    from evalplane.domain.service import RunStatus, TrialEvent
    from evalplane.domain.trials import TrialRecord

__version__ = "0.1.0"
__all__ = [
    "Client",
    "EvalplaneError",
    "Report",
    "Reward",
    "RewardBatch",
    "RunSpec",
    "RunStatus",
    "ServerError",
    "TrialEvent",
    "TrialRecord",
    "__version__",
    "grade",
    "grade_async",
]

_HOMES = {
    "Client": "client.client",
    "EvalplaneError": "domain.errors",
    "Report": "domain.report",
    "Reward": "domain.rewards",
    "RewardBatch": "domain.rewards",
    "RunSpec": "domain.runs",
    "RunStatus": "domain.service",
    "ServerError": "client.errors",
    "TrialEvent": "domain.service",
    "TrialRecord": "domain.trials",
    "grade": "app.rewards.in_process",
    "grade_async": "app.rewards.in_process",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
