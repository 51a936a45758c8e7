"""The hosted tiers' settings, from `EVALPLANE_HOSTED_*` variables."""

from typing import Annotated

from pydantic import Field
from pydantic_settings import SettingsConfigDict

from evalplane.domain.limits import Seconds
from evalplane.sandbox.tier_options import TierOptions

PREFIX = "EVALPLANE_HOSTED_"


class HostedOptions(TierOptions):
    model_config = SettingsConfigDict(env_prefix=PREFIX)

    base_image: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.:/@-]*$")] = "buildpack-deps:bookworm-scm"
    cpus: Annotated[float, Field(ge=0.125, le=64)] = 1.0
    queue_seconds: Seconds = 180.0
