"""The tier's settings, from `EVALPLANE_KUBERNETES_*` variables."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from evalplane.domain.base import without_pydantic_prefix
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import Seconds

PREFIX = "EVALPLANE_KUBERNETES_"

_Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]


class Toleration(BaseModel):
    """As in a pod. An API server would drop a misspelt field, and so tolerate more than was meant."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    tolerationSeconds: int | None = None


class KubernetesOptions(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    image: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.:/@\[\]-]*$", max_length=512)]
    context: str | None = None
    namespace: _Name = "evalplane-boxes"
    runtime_class: _Name = "gvisor"
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    pull_secrets: tuple[_Name, ...] = ()
    cpus: Annotated[float, Field(ge=0.001, le=1024)] = 1.0
    queue_seconds: Seconds = 180.0
    start_seconds: Seconds = 900.0

    @property
    def runtime_class_name(self) -> str | None:
        return None if self.runtime_class == "none" else self.runtime_class

    @property
    def promises_gvisor(self) -> bool:
        return "gvisor" in self.runtime_class or "runsc" in self.runtime_class


_EXAMPLES = {
    "node_selector": '{"pool": "boxes"}',
    "tolerations": '[{"key": "boxes", "operator": "Exists"}]',
    "pull_secrets": '["registry"]',
}


def load_options() -> KubernetesOptions:
    try:
        return KubernetesOptions()
    except SettingsError as error:
        name = next(name for name in _EXAMPLES if f'"{name}"' in str(error))
        raise BadInput(f"{PREFIX}{name.upper()} should be JSON, such as {_EXAMPLES[name]}") from None
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "missing":
            raise BadInput(
                f"the kubernetes sandbox needs {PREFIX}IMAGE: an image with `python3` that the cluster can pull, "
                "such as the `box` target of deploy/Containerfile"
            ) from None
        name, *within = map(str, first["loc"])
        cause = without_pydantic_prefix(first["msg"])
        raise BadInput(": ".join([f"{PREFIX}{name.upper()}", *within[-1:], cause])) from None
