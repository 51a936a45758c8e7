"""A box that a solver or a grader works in: what is asked of it, and what it can do. Every tier gives the same."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Annotated, BinaryIO, Literal, Protocol, Self

from pydantic import AfterValidator, model_validator

from evalplane.domain.base import Frozen
from evalplane.domain.hosts import host_pattern

TierName = Literal["namespace", "restricted", "container", "gvisor", "kubernetes", "unsafe"]

MIB = 1 << 20
# Far above the numbers that shells and scripts choose, and below the usual limit on open files.
HELD_DESCRIPTOR = 731


class Egress(Frozen):
    """Where a box may connect. A host is a name, `*.suffix`, an address or a CIDR range."""

    mode: Literal["none", "allow", "block", "open"] = "none"
    hosts: tuple[Annotated[str, AfterValidator(lambda text: str(host_pattern(text)))], ...] = ()

    @model_validator(mode="after")
    def _check_list(self) -> Self:
        if self.hosts and self.mode not in ("allow", "block"):
            raise ValueError(f"hosts go with the modes allow and block, and {self.mode} would ignore them")
        return self


class EgressDecision(Frozen):
    host: str
    port: int
    allowed: bool
    reason: str


@dataclass(frozen=True)
class Build:
    """An image that is made from a Dockerfile, once for each digest."""

    digest: str  # of the context
    context: Callable[[], Awaitable[BinaryIO]]  # a tar with the Dockerfile at its top; the caller closes it
    timeout: float = 600.0


@dataclass(frozen=True)
class BoxSpec:
    image: str | Build | None = None  # None gives the tier's own, which has a shell and the run's Python
    user: str | None = None  # by name or number; the image's own by default
    folder: str | None = None  # the image's own by default
    environment: Mapping[str, str] = field(default_factory=dict)
    cpus: float | None = None
    memory: int = 2048 * MIB
    disk: int = 1024 * MIB
    processes: int = 512
    egress: Egress = field(default_factory=Egress)
    most_seconds: float = 6 * 3600.0  # after which it ends by itself
    needs_own_paths: bool = False  # such as /tests, which a box that shares the host's files cannot have
    runs_entrypoint: bool = False  # the image's, in the background, with the arguments `sh -c "sleep infinity"`


@dataclass(frozen=True)
class Finished:
    """How a command ended. One that ran out of time has been killed, with its process group."""

    exit_code: int  # 128 plus the signal, if one killed it
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    truncated: bool = False  # A stream went past the cap, and its middle was dropped.
    out_of_memory: bool = False


class Process(Protocol):
    async def wait(self) -> Finished: ...

    async def kill(self) -> None: ...


class BoxFileError(Exception):
    """A file in the box is missing, of the wrong kind, forbidden or too large. The box is still usable."""

    def __init__(self, message: str, cause: Literal["missing", "too_large", "refused"]) -> None:
        super().__init__(message)
        self.cause = cause


class BoxOutOfMemory(Exception):
    """The box as a whole was killed for its memory: an `oom`, and no fault of ours."""


class Box(Protocol):
    """Relative paths start at `folder`. All that comes out is untrusted. A box that is gone raises InfraFault.

    `user` is the box's own by default. One that it lacks raises InfraFault, but for files "root" always serves, and
    stands for the most that the box may do.
    """

    @property
    def folder(self) -> str: ...

    @property
    def has_root(self) -> bool:
        """Without it, the box has just one user."""

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = 600.0,
        user: str | None = None,
        folder: str | None = None,
        environment: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        max_output: int = MIB,
        held_folder: str | None = None,
    ) -> Finished:
        """A string goes to bash, or to sh where there is none. It ends when the command does, also if a child lives
        on with its output. One that cannot start ends with 126, or 127 if it is not found. The command
        inherits `held_folder` as the open descriptor HELD_DESCRIPTOR."""

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        user: str | None = None,
        folder: str | None = None,
        environment: Mapping[str, str] | None = None,
        max_output: int = MIB,
    ) -> Process:
        """Starts a command in the background."""

    def agent_turn(self) -> AbstractContextManager[None]:
        """Commands that start meanwhile are the agent's, with all that descends from them."""

    async def find_leftovers(self, *, spare_services: bool) -> list[str]:
        """The command lines of the agent's processes, up to 20. A service is a process that listens on a socket, or a
        command that is still running, together with its session, ancestors and descendants."""

    async def end_leftovers(self, *, spare_services: bool) -> None:
        """Kills the agent's processes."""

    async def has_processes(self) -> bool:
        """Whether any process runs, the agent's or not."""

    async def write(self, path: str, data: bytes | str, *, mode: int | None = None, user: str | None = None) -> None:
        """Makes the folders above it. Without `mode`, a file keeps its own, and a new one gets 644."""

    async def read(self, path: str, *, max_bytes: int = 16 * MIB, user: str | None = None) -> bytes:
        """A regular file. The cap is applied inside the box, and again outside."""

    async def remove(self, path: str) -> None:
        """A file, a link or a tree, if it is there, with no help from the box's own programs."""

    async def copy_in(self, archive: BinaryIO, path: str, *, user: str | None = None) -> None:
        """Unpacks a tar into the folder `path`, which is made if need be. What is new belongs to `user`."""

    async def copy_out(
        self, path: str, archive: BinaryIO, *, exclude: Sequence[str] = (), max_bytes: int = 256 * MIB
    ) -> None:
        """Writes a tar whose one top entry is the file or folder `path`, under its last name. It is rebuilt outside
        the box, and holds no special file, no `..` and no link that leaves it. A `path` that is a link is refused.
        `exclude` has patterns as tar reads them, and `max_bytes` counts the files' contents."""

    async def set_egress(self, egress: Egress) -> None:
        """Connections that the new policy forbids are cut."""

    async def forward(self, socket_path: str) -> int:
        """Gives a port on the box's loopback that leads to this Unix socket of the worker, whatever the policy."""

    async def stop(self) -> None:
        """Ends every process in the box. It may be called again."""
