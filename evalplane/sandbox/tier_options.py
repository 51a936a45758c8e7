"""A tier's settings, from environment variables with a prefix of its own."""

from typing import Self

from pydantic import ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from evalplane.domain.base import without_pydantic_prefix
from evalplane.domain.errors import BadInput


class TierOptions(BaseSettings):
    """For the errors, a required field has a `description`, and one that takes JSON has `examples`."""

    model_config = SettingsConfigDict(env_ignore_empty=True, frozen=True)

    @classmethod
    def load(cls) -> Self:
        prefix, fields = cls.model_config["env_prefix"], cls.model_fields
        try:
            return cls()
        except SettingsError as error:
            name = next(name for name in fields if f'"{name}"' in str(error))
            example = " or ".join(fields[name].examples or ())
            raise BadInput(f"{prefix}{name.upper()} should be JSON, such as {example}") from None
        except ValidationError as error:
            first = error.errors()[0]
            name, *within = map(str, first["loc"])
            if first["type"] == "missing":
                raise BadInput(f"this sandbox needs {prefix}{name.upper()}: {fields[name].description}") from None
            cause = without_pydantic_prefix(first["msg"])
            raise BadInput(": ".join([f"{prefix}{name.upper()}", *within[-1:], cause])) from None
