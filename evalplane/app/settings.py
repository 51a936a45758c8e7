"""Settings of this installation, from `EVALPLANE_*` variables. None of them enters a manifest."""

import os
import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from evalplane.domain.boxes import TierName
from evalplane.domain.config_files import explain_error
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import Size
from evalplane.domain.models import Price

_Resolved = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).resolve())]


def _default_folder(for_root: str, variable: str, below_home: str) -> Path:
    # Root's servers and boxes run as other users, who cannot enter root's home.
    if os.geteuid() == 0:
        return Path(for_root, "evalplane")
    folder = os.environ.get(variable) or os.path.expanduser(f"~/{below_home}")
    if folder.startswith("~/") and not os.environ.get(variable):
        raise BadInput("this user has no home folder. Set HOME, or EVALPLANE_HOME and EVALPLANE_CACHE.")
    return Path(folder, "evalplane")


def _check_endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[^/@\s]+/?", url):
        raise ValueError("should look like https://HOST:PORT, with no bucket or password in it")
    return url


def _check_bucket(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", name):
        raise ValueError("should be a bucket's bare name, in lower case. A path in it goes in EVALPLANE_S3_PREFIX.")
    return name


def _as_folder(prefix: str) -> str:
    parts = prefix.strip("/").split("/") if prefix.strip("/") else []
    if len(prefix) > 512 or not all(re.fullmatch(r"[\w=@.-]+", part, re.ASCII) and part.strip(".") for part in parts):
        raise ValueError("should look like team/evalplane: up to 512 letters, digits and -_.=@, parted by slashes")
    return "".join(f"{part}/" for part in parts)


def _check_default_tier(name: TierName) -> TierName:
    if name == "unsafe":
        raise ValueError("unsafe cannot be a default. Give --sandbox unsafe each time.")
    return name


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="EVALPLANE_", env_ignore_empty=True, frozen=True)

    home: _Resolved = Field(default_factory=lambda: _default_folder("/var/lib", "XDG_STATE_HOME", ".local/state"))
    cache: _Resolved = Field(default_factory=lambda: _default_folder("/var/cache", "XDG_CACHE_HOME", ".cache"))
    offline: bool = False

    database_url: SecretStr | None = None
    s3_endpoint: Annotated[str, AfterValidator(_check_endpoint)] | None = None
    s3_bucket: Annotated[str, AfterValidator(_check_bucket)] | None = None
    s3_prefix: Annotated[str, AfterValidator(_as_folder)] = ""
    s3_access_key: str = ""
    s3_secret_key: SecretStr = SecretStr("")
    s3_region: str | None = None
    s3_instance_role: bool = False

    postgres_bin: _Resolved | None = None
    minio: _Resolved | None = None
    bwrap: _Resolved | None = None
    python: Path | None = None
    sandbox: Annotated[TierName, AfterValidator(_check_default_tier)] | None = None

    conda_channel: str = "conda-forge"
    dataset_mirror: Annotated[str, Field(pattern=r"^https?://")] | None = None
    prices: dict[str, tuple[Price, Price]] = {}
    unpack_limit: Annotated[Size, Field(ge=1)] | None = None
    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 15.0

    @property
    def has_own_bucket(self) -> bool:
        """Whether the user named a bucket. `AWS_*` variables alone do not count, since they are often set for other
        work."""
        return bool(self.s3_endpoint or self.s3_bucket)

    @model_validator(mode="after")
    def _check_s3(self) -> Self:
        if bool(self.s3_access_key) != bool(self.s3_secret_key.get_secret_value()):
            raise ValueError("EVALPLANE_S3_ACCESS_KEY and EVALPLANE_S3_SECRET_KEY go together: set both or neither")
        if self.s3_prefix and not self.has_own_bucket:
            raise ValueError("EVALPLANE_S3_PREFIX needs EVALPLANE_S3_BUCKET")
        return self


def load_settings(*, offline: bool = False) -> Settings:
    try:
        return Settings(offline=True) if offline else Settings()
    except SettingsError:
        raise BadInput('EVALPLANE_PRICES should be JSON, such as {"MODEL": [0.15, 0.6]}') from None
    except ValidationError as error:
        first = error.errors()[0]
        name = f"EVALPLANE_{str(first['loc'][0]).upper()}: " if first["loc"] else ""
        raise BadInput(name + explain_error(error)) from None
