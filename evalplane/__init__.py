"""evalplane grades code models in sandboxes. Exported here: its service's client, `grade`, and what tasksets are
written with."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalplane.adapters.agentic.rubrics import Criterion, Rubric
    from evalplane.adapters.authored.api import Options, TaskData, Taskset, image, metric, reward, stop, tool
    from evalplane.adapters.authored.trial import Trial
    from evalplane.app.rewards.in_process import grade, grade_async
    from evalplane.client.client import Client
    from evalplane.client.errors import ServerError
    from evalplane.domain.agents import ToolError
    from evalplane.domain.boxes import Box, BoxSpec, Egress
    from evalplane.domain.errors import EvalplaneError
    from evalplane.domain.report import Report
    from evalplane.domain.rewards import Reward, RewardBatch
    from evalplane.domain.runs import RunSpec
    from evalplane.domain.service import RunStatus, TrialEvent
    from evalplane.domain.traces import Trace
    from evalplane.domain.trials import TrialRecord

__version__ = "0.1.0"
__all__ = [
    "Box",
    "BoxSpec",
    "Client",
    "Criterion",
    "Egress",
    "EvalplaneError",
    "Options",
    "Report",
    "Reward",
    "RewardBatch",
    "Rubric",
    "RunSpec",
    "RunStatus",
    "ServerError",
    "TaskData",
    "Taskset",
    "ToolError",
    "Trace",
    "Trial",
    "TrialEvent",
    "TrialRecord",
    "__version__",
    "grade",
    "grade_async",
    "image",
    "metric",
    "reward",
    "stop",
    "tool",
]

_HOMES = {
    "Box": "domain.boxes",
    "BoxSpec": "domain.boxes",
    "Client": "client.client",
    "Criterion": "adapters.agentic.rubrics",
    "Egress": "domain.boxes",
    "EvalplaneError": "domain.errors",
    "Options": "adapters.authored.api",
    "Report": "domain.report",
    "Reward": "domain.rewards",
    "RewardBatch": "domain.rewards",
    "Rubric": "adapters.agentic.rubrics",
    "RunSpec": "domain.runs",
    "RunStatus": "domain.service",
    "ServerError": "client.errors",
    "TaskData": "adapters.authored.api",
    "Taskset": "adapters.authored.api",
    "ToolError": "domain.agents",
    "Trace": "domain.traces",
    "Trial": "adapters.authored.trial",
    "TrialEvent": "domain.service",
    "TrialRecord": "domain.trials",
    "grade": "app.rewards.in_process",
    "grade_async": "app.rewards.in_process",
    "image": "adapters.authored.api",
    "metric": "adapters.authored.api",
    "reward": "adapters.authored.api",
    "stop": "adapters.authored.api",
    "tool": "adapters.authored.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
