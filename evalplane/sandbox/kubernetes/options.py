"""The tier's settings, from `EVALPLANE_KUBERNETES_*` variables."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic_settings import SettingsConfigDict

from evalplane.domain.limits import Seconds
from evalplane.sandbox.tier_options import TierOptions

PREFIX = "EVALPLANE_KUBERNETES_"

_IMAGE = "an image with `python3` that the cluster can pull, such as the `box` target of deploy/Containerfile"

_Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]


class Toleration(BaseModel):
    """As in a pod. An API server would drop a misspelt field, and so tolerate more than was meant."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    tolerationSeconds: int | None = None


class KubernetesOptions(TierOptions):
    model_config = SettingsConfigDict(env_prefix=PREFIX)

    image: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.:/@\[\]-]*$", max_length=512, description=_IMAGE)]
    context: str | None = None
    namespace: _Name = "evalplane-boxes"
    runtime_class: _Name = "gvisor"
    node_selector: dict[str, str] = Field(default={}, examples=['{"pool": "boxes"}'])
    tolerations: tuple[Toleration, ...] = Field(default=(), examples=['[{"key": "boxes", "operator": "Exists"}]'])
    pull_secrets: tuple[_Name, ...] = Field(default=(), examples=['["registry"]'])
    cpus: Annotated[float, Field(ge=0.001, le=1024)] = 1.0
    queue_seconds: Seconds = 180.0
    start_seconds: Seconds = 900.0

    @property
    def runtime_class_name(self) -> str | None:
        return None if self.runtime_class == "none" else self.runtime_class

    @property
    def promises_gvisor(self) -> bool:
        return "gvisor" in self.runtime_class or "runsc" in self.runtime_class
