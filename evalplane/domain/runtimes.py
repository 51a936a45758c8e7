"""What a taskset wants installed in the boxes that run its programs."""

from typing import Literal

from evalplane.domain.base import Frozen, sha256


class Runtime(Frozen):
    """A language, its toolchain and its packages. Boxes are pooled by tier and runtime."""

    language: Literal["python"] = "python"
    toolchain: str | None = None  # a version, such as "3.12". By default, evalplane's own.
    packages: dict[str, str] = {}  # conda-forge's names and exact versions, beside the default ones

    @property
    def digest(self) -> str:
        return sha256(self.to_bytes())

    def __hash__(self) -> int:
        return hash(self.digest)


DEFAULT_RUNTIME = Runtime()
