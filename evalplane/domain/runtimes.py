"""What a taskset wants installed in the boxes that run its programs."""

import re
from typing import Literal

from pydantic import Field, field_validator

from evalplane.domain.base import Frozen, optional
from evalplane.domain.text import shorten

# What graded code commonly imports. A box loads none of them until a program asks.
DEFAULT_PACKAGES = {
    "more-itertools": "11.1.0",
    "networkx": "3.6.1",
    "numpy": "2.4.6",
    "pandas": "3.0.6",
    "pytest": "9.1.1",
    "scipy": "1.17.1",
    "sortedcontainers": "2.4.0",
    "sympy": "1.14.0",
}

# Stricter than conda's own syntax, in which a name or a version can also select a channel, a URL or a range.
_NAME, _VERSION = r"[a-z0-9_][a-z0-9_.-]{0,99}", r"[0-9]([0-9A-Za-z._+!]{0,62}[0-9A-Za-z])?"
_PYTHON_VERSION = r"3\.(9|[1-9][0-9])(\.[0-9]{1,3})?"


class Runtime(Frozen):
    """A language, its toolchain and its packages. They are installed from conda-forge on first use."""

    language: Literal["python"] = "python"
    toolchain: str | None = optional(None, "A version, such as 3.12 or 3.12.11. By default, evalplane's own.")
    packages: dict[str, str] = Field(default={}, max_length=500, description="conda-forge's names, and exact versions.")
    default_packages: bool = optional(True, "Whether numpy, pytest and the other usual packages are installed too.")

    @field_validator("toolchain")
    @classmethod
    def _check_toolchain(cls, version: str | None) -> str | None:
        if version is not None and not re.fullmatch(_PYTHON_VERSION, version):
            raise ValueError(f"{shorten(version)!r} is not a version of Python from 3.9 on, such as 3.12 or 3.12.11")
        return version

    @field_validator("packages")
    @classmethod
    def _check_packages(cls, packages: dict[str, str]) -> dict[str, str]:
        for name, version in packages.items():
            if name == "python":
                raise ValueError("give Python's version as the toolchain, not as a package")
            if not re.fullmatch(_NAME, name) or name.endswith((".conda", ".tar.bz2")):
                raise ValueError(f"{shorten(name)!r} is not the lower-case name of a conda-forge package")
            if not re.fullmatch(_VERSION, version):
                raise ValueError(f"{name} needs an exact version, such as 1.2.3, and has {shorten(version)!r}")
        return dict(sorted(packages.items()))

    def __hash__(self) -> int:
        return hash((self.language, self.toolchain, *self.packages.items()))

    def __str__(self) -> str:
        toolchain = f"{self.language} {self.toolchain}" if self.toolchain else self.language
        packages = ", ".join(f"{name} {version}" for name, version in self.packages.items())
        return f"{toolchain} with {shorten(packages, 200)}" if packages else toolchain


DEFAULT_RUNTIME = Runtime()
