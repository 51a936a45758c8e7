"""The options of the taskset `harbor`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from evalplane.adapters.harbor.git import check_pinned
from evalplane.grading import Egress, Frozen, Rubric

Factor = Annotated[float, Field(gt=0, le=1000)]


class HarborOptions(Frozen):
    git: Annotated[str, AfterValidator(check_pinned)] | None = None
    build: bool = Field(default=False, description="Builds the Dockerfile, also where the task names an image.")
    unknown_keys: Literal["refuse", "skip"] = "refuse"
    timeout_multiplier: Factor = 1.0
    agent_timeout_multiplier: Factor | None = None
    verifier_timeout_multiplier: Factor | None = None
    build_timeout_multiplier: Factor | None = None
    cpu_multiplier: Factor = 1.0
    memory_multiplier: Factor = 1.0
    agent_egress: Egress | None = Field(default=None, description="Replaces each task's own, while the agent acts.")
    reward_key: str | None = Field(default=None, description="The key of reward.json that counts if none is `reward`.")
    keep_processes: bool = Field(default=False, description="Leaves all the agent's processes running for the tests.")
    judge: Rubric | None = None

    def seconds(self, phase: Literal["agent", "verifier", "build"], given: float) -> float:
        return given * float(getattr(self, f"{phase}_timeout_multiplier") or self.timeout_multiplier)
