"""What every tier provides: a box whose main process is our Python, and that process's two streams.

The warm runner and the whole `Box` interface are both built on that, and so are the same on every tier.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from evalplane.domain.boxes import BoxSpec


@dataclass(frozen=True)
class Launch:
    python_arguments: Sequence[str]  # for the box's main process, which ends when its input does
    files: Mapping[str, bytes]  # read-only, by path
    environment: Mapping[str, str]
    spec: BoxSpec | None = None  # None for a warm runner's box
    attempt: int | None = None  # whose lease it lives on; None for a box that lives as long as this process


class Channel(Protocol):
    """`receive` raises InfraFault, with the cause, once the box is gone."""

    def send(self, data: bytes) -> None: ...

    async def receive(self, length: int) -> bytes: ...

    async def stop(self) -> None:
        """Ends every process in the box. It may be called again."""


class Tier(Protocol):
    @property
    def name(self) -> str: ...

    async def start(self, launch: Launch) -> Channel:
        """Leaves nothing behind if it fails or is cancelled."""

    def cure(self, error: str) -> str:
        """What to do about a box that did not start with this error."""
