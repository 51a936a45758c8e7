"""evalplane grades code models in sandboxes. Exported here: `evaluate`, `grade`, its service's client, and what
tasksets are written with."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalplane.app.python_api import Evaluation, TrialResult, evaluate, evaluate_async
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
    from evalplane.grading.agents.rubrics import Criterion, Rubric
    from evalplane.grading.authored.api import Options, TaskData, Taskset, image, metric, reward, stop, tool
    from evalplane.grading.authored.trial import Trial

__version__ = "0.1.0"
__all__ = [
    "Box",
    "BoxSpec",
    "Client",
    "Criterion",
    "Egress",
    "EvalplaneError",
    "Evaluation",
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
    "TrialResult",
    "__version__",
    "evaluate",
    "evaluate_async",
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
    "Criterion": "grading.agents.rubrics",
    "Egress": "domain.boxes",
    "EvalplaneError": "domain.errors",
    "Options": "grading.authored.api",
    "Report": "domain.report",
    "Reward": "domain.rewards",
    "RewardBatch": "domain.rewards",
    "Rubric": "grading.agents.rubrics",
    "RunSpec": "domain.runs",
    "RunStatus": "domain.service",
    "ServerError": "client.errors",
    "TaskData": "grading.authored.api",
    "Taskset": "grading.authored.api",
    "ToolError": "domain.agents",
    "Trace": "domain.traces",
    "Trial": "grading.authored.trial",
    "TrialEvent": "domain.service",
    "TrialRecord": "domain.trials",
    "Evaluation": "app.python_api",
    "TrialResult": "app.python_api",
    "evaluate": "app.python_api",
    "evaluate_async": "app.python_api",
    "grade": "app.rewards.in_process",
    "grade_async": "app.rewards.in_process",
    "image": "grading.authored.api",
    "metric": "grading.authored.api",
    "reward": "grading.authored.api",
    "stop": "grading.authored.api",
    "tool": "grading.authored.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
