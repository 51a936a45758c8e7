"""Resource limits for a graded program."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from evalplane.domain.base import Frozen, optional

MIN_MEMORY = 64 << 20

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError("should be a size such as 512MiB or 4GiB")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


Size = Annotated[int, BeforeValidator(_parse_size), Field(strict=True, le=1 << 46)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]


class Limits(Frozen):
    """Time and memory default to the values of EvalPlus 0.3.1, which has none of the other limits."""

    time: Seconds = 1.0
    time_factor: Annotated[float, Field(ge=0, le=1000)] = 4.0
    suite_time: Seconds = 60.0
    memory: Annotated[Size, Field(ge=MIN_MEMORY)] = 4 << 30
    processes: Annotated[int, Field(ge=1, le=4096)] = 64
    disk: Annotated[Size, Field(ge=4096)] = 64 << 20
    output: Annotated[Size, Field(ge=0)] = 64 << 20
    fixed: tuple[Literal["suite_time", "time"], ...] = optional(
        (), "Limits that were given with their default value, and so come before a problem's own. evalplane sets it."
    )

    @property
    def amounts(self) -> dict[str, float]:
        return {name: value for name, value in self if name != "fixed"}

    @property
    def given(self) -> list[str]:
        """The limits that were set. A run's stored limits are all set, whether or not the user gave them."""
        return [name for name in self.amounts if name in self.model_fields_set]

    @property
    def is_whole(self) -> bool:
        return len(self.given) == len(self.amounts)

    def replaceable(self) -> list[str]:
        """The limits that a problem's own may replace."""
        return [name for name in self._at_default() if name not in self.fixed]

    def with_fixed(self, given: Iterable[str]) -> "Limits":
        """Records that these were given, where their values do not show it."""
        names = {*self.fixed, *given}
        fixed = tuple(name for name in self._at_default() if name in names)
        return self if fixed == self.fixed else self.model_copy(update={"fixed": fixed})

    def _at_default(self) -> list[str]:
        return [name for name in ("suite_time", "time") if getattr(self, name) == getattr(TEST_LIMITS, name)]

    def with_defaults(self, defaults: "Limits") -> "Limits":
        """Takes each limit that was not set from `defaults`."""
        return Limits(**defaults.model_dump() | self.model_dump(exclude_unset=True))


# Each test gets the same time as in contest tasksets. The total keeps one program from outlasting a request's deadline.
TEST_LIMITS = Limits(time=6.0, time_factor=0.0, suite_time=60.0)


def _only_given(limits: Limits):  # type: ignore[no-untyped-def]
    # A return type would take the place of the fields in the JSON Schema.
    return limits.model_dump(exclude_unset=True)


# An unset limit stays unset when a config is saved or sent, since each taskset has its own defaults.
GivenLimits = Annotated[Limits, PlainSerializer(_only_given)]
