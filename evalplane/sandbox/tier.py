"""What every tier provides: a box whose main process is our Python, and that process's two streams.

The warm runner and the whole `Box` interface are both built on that, and so are the same on every tier.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from evalplane.domain.boxes import BoxSpec, TierName
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import Limits
from evalplane.domain.runs import RuntimeInfo

# How the warm runner keeps a job from its server and from the next job.
#   namespaces  It makes new ones for each job.
#   box         It needs no privilege, but a box to itself (or beside pid 1): not root and without capabilities, the
#               root is read-only, and /tmp is a writable file system of its own.
#   host        It shares the host's processes and files. Its scratch space is the folder in which it starts.
#   none        As `host`, with nothing to stop a job.
Confinement = Literal["namespaces", "box", "host", "none"]


class LiveAttempts(Protocol):
    async def store(self) -> str:
        """The id of the database that it speaks for. Another may give the same tokens to other attempts."""

    async def __call__(self, tokens: Collection[int]) -> Collection[int]:
        """Of these attempts, gives those whose lease is alive."""


@dataclass(frozen=True)
class Launch:
    python_arguments: Sequence[str]  # for the box's main process, which ends when its input does
    files: Mapping[str, bytes]  # read-only, by path; all below /evalplane
    environment: Mapping[str, str]
    spec: BoxSpec | None = None  # None for a warm runner's box
    attempt: int | None = None  # whose lease it lives on; None for a box that lives as long as this process
    limits: Limits | None = None  # the most that a warm runner's jobs get. The box itself needs somewhat more.


class Channel(Protocol):
    """`receive` raises InfraFault, with the cause, once the box is gone, or BoxOutOfMemory if that was why.

    One that can tell so without being read also has `is_gone`, and is then never taken from a pool.
    """

    def send(self, data: bytes) -> None: ...

    async def receive(self, length: int) -> bytes: ...

    async def stop(self) -> None:
        """Ends every process in the box. It may be called again."""


class Tier(Protocol):
    """A tier that derives from this gets the methods that have a body."""

    @property
    def name(self) -> TierName: ...

    @property
    def confinement(self) -> Confinement: ...

    def runtime_info(self) -> RuntimeInfo:
        """For the manifest. It may block, and raises StopRun, with the cure, if the tier cannot work here."""

    async def start(self, launch: Launch) -> Channel:
        """Leaves nothing behind if it fails or is cancelled."""

    def cure(self, error: str) -> str:
        """What to do about a box that did not start with this error."""

    async def attest(self, seen: Mapping[str, str]) -> Mapping[str, str]:
        """Gets what a program saw in a warm box, once that fits the confinement. Raises StopRun unless the tier is
        what it claims, and gives more facts for each attempt to record. Every worker calls it at its start."""
        return {}

    def backstops(self) -> Mapping[str, str]:
        """By limit, what holds it besides the runner, such as {"processes": "cgroup"}."""
        return {}

    async def pin(self, image: str) -> str:
        """The image's name by digest, for a manifest."""
        raise BadInput(f"the {self.name} sandbox cannot run the image {image}. Use container, gvisor or kubernetes.")

    async def reap(self, live: LiveAttempts) -> None:
        """Removes what dead workers have left. It is called before a process's first box, and each minute after."""
        return

    async def close(self) -> None:
        """Frees what it holds in this event loop, when its last box has stopped."""
        return
