"""Drives Podman or Docker through its CLI, which knows the user's contexts, logins and remote connections."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar

from evalplane.domain.errors import BadInput, InfraFault, StopRun

T = TypeVar("T")

# Separate from the event loop's small default pool, so that a slow engine cannot hold up claims and commits.
_THREADS = ThreadPoolExecutor(64, "engine")
_TIMEOUT_SECONDS = 120.0
_ELSEWHERE = "The engine does not see this host's files. Set EVALPLANE_CONTAINER_IMAGE to an image that has Python."
_LOG_IN = "Check the image's name, and log in to its registry with the engine's own `login`."
_CURES = {
    "bind source path does not exist": _ELSEWHERE,
    "statfs ": _ELSEWHERE,
    "permission denied while trying to connect": "Join the group `docker`, or use Podman, which needs no daemon.",
    "cannot connect to": "Start the engine, or point DOCKER_HOST or CONTAINER_HOST at it.",
    "newuidmap": "Rootless Podman needs the package `uidmap`, and a range for you in /etc/subuid and /etc/subgid.",
    "insufficient uids": "Add a range for you to /etc/subuid and /etc/subgid, then run `podman system migrate`.",
    "cannot clone": "This host forbids user namespaces, which rootless Podman needs. Try --sandbox restricted.",
    "no space left": "The engine's disk is full. `podman system df` or `docker system df` says with what.",
    "num_locks": "Remove stopped containers, or raise `num_locks` in containers.conf.",
    "short-name": "Podman needs the registry in an image's name: docker.io/NAME.",
    "not supported by buildkit": "BuildKit takes no network by name: EVALPLANE_BUILD_NETWORK is none, default or host.",
    "toomanyrequests": "The registry limits pulls. Log in to it, or use a mirror.",
    "unauthorized": _LOG_IN,
    "access denied": _LOG_IN,
}


@dataclass(frozen=True)
class ContainerOptions:
    """An operator's settings for the engine. Only the images' digests enter a manifest."""

    folder: Path  # local to this host; holds locks and the engine's working directories
    engine: str | None = None  # a program; Podman, or else Docker, by default
    image: str | None = None  # supplies the boxes' Python. Without an image, this host's Python is mounted.
    runsc: str = "runsc"  # for Podman a program, for Docker the name of a runtime
    build_network: str = "none"
    offline: bool = False

    def place(self, *names: str) -> Path:
        path = self.folder.joinpath(*names)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StopRun(
                f"cannot make {path}: {error.strerror}. Point EVALPLANE_HOME at a folder you can write."
            ) from None
        return path


def load_options(folder: Path, *, offline: bool) -> ContainerOptions:
    names = {
        "engine": "CONTAINER_ENGINE",
        "image": "CONTAINER_IMAGE",
        "runsc": "RUNSC",
        "build_network": "BUILD_NETWORK",
    }
    given = {field: value for field, name in names.items() if (value := os.environ.get(f"EVALPLANE_{name}"))}
    options = ContainerOptions(folder, offline=offline, **given)
    if not re.fullmatch(r"\w[\w.-]*", options.build_network):
        raise BadInput("EVALPLANE_BUILD_NETWORK should be none, default, host, or the name of a network")
    return options


def cure_for(error: str) -> str:
    return next((cure for sign, cure in _CURES.items() if sign in error.lower()), "")


def last_error(said: bytes) -> str:
    lines = [line.strip() for line in said.decode(errors="replace").splitlines()]
    telling = [line for line in lines if line and "--help'" not in line and "level=warn" not in line]
    return telling[-1][:1000] if telling else ""


class EngineError(InfraFault):
    def __init__(self, what: str, cause: str, output: str = "") -> None:
        super().__init__(f"{what}: {cause.rstrip('.')}. {cure_for(cause)}".rstrip(". "))
        self.output = output


def in_thread(work: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


def end_group(process: "subprocess.Popen[bytes]") -> None:
    """Kills the whole process group, since the engine's command may be a wrapper script."""
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@dataclass(frozen=True)
class ContainerEngine:
    program: str
    is_podman: bool = False
    version: str = ""
    is_rootless: bool = False
    cores: int = 1
    controllers: frozenset[str] = frozenset()  # the cgroup controllers (cpu, memory, pids) that it can use
    may_have_quotas: bool = False
    has_selinux: bool = False
    runtimes: frozenset[str] = frozenset()  # the runtimes registered with Docker
    options: tuple[str, ...] = ()  # global options, placed before each subcommand

    @property
    def name(self) -> str:
        return "Podman" if self.is_podman else "Docker"

    def command(self, *arguments: str) -> list[str]:
        return [self.program, *self.options, *arguments]

    def start(self, arguments: Sequence[str], **streams: Any) -> "subprocess.Popen[bytes]":
        """Starts an engine command in its own session, so that Ctrl-C does not reach it."""
        try:
            return subprocess.Popen(self.command(*arguments), start_new_session=True, **streams)
        except OSError as error:
            raise EngineError(f"{self.program} did not start", error.strerror or str(error)) from None

    def call(self, *arguments: str, stdin: IO[bytes] | None = None, seconds: float = _TIMEOUT_SECONDS) -> str:
        with self._asked(arguments, stdin) as process:
            return self._answer(process, arguments, seconds)

    async def ask(self, *arguments: str, seconds: float = _TIMEOUT_SECONDS) -> str:
        """The async form of `call`. Cancelling it kills the command."""
        process = self._asked(arguments, None)
        try:
            return await in_thread(self._answer, process, arguments, seconds)
        finally:
            end_group(process)

    def _asked(self, arguments: Sequence[str], stdin: IO[bytes] | None) -> "subprocess.Popen[bytes]":
        return self.start(arguments, stdin=stdin or subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def _answer(self, process: "subprocess.Popen[bytes]", arguments: Sequence[str], seconds: float) -> str:
        what = f"`{os.path.basename(self.program)} {arguments[0]}` failed"
        try:
            output, said = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise EngineError(what, f"it did not end within {seconds:g} s") from None
        finally:
            end_group(process)
        if process.returncode:
            raise EngineError(
                what, last_error(said) or f"exit code {process.returncode}", output.decode(errors="replace")
            )
        return output.decode(errors="replace")


@cache
def find_engine(named: str | None) -> ContainerEngine:
    """Returns the named engine, or else the first of Podman and Docker that answers."""
    programs = [
        os.path.abspath(path) for name in ([named] if named else ["podman", "docker"]) if (path := shutil.which(name))
    ]
    if not programs:
        lacking = (
            f"EVALPLANE_CONTAINER_ENGINE: {named} is not a program" if named else "neither Podman nor Docker is here"
        )
        raise StopRun(f"{lacking}. Install one of the two, as with `apt install podman`.")
    errors = []
    for program in programs:
        try:
            return described(
                program, json.loads(ContainerEngine(program).call("info", "--format", "{{json .}}", seconds=60))
            )
        except EngineError as error:
            errors.append(f"{error}.")
        except (ValueError, KeyError, TypeError):
            errors.append(f"{program} does not answer as Podman or Docker does.")
    raise StopRun(f"no container engine works: {' '.join(errors)}")


def described(program: str, info: dict[str, Any]) -> ContainerEngine:
    if "host" in info:  # Podman, even if it is installed as `docker`
        host, store = info["host"], info["store"]
        is_rootless = host["security"]["rootless"]
        has_cgroups = not is_rootless or host["cgroupVersion"] == "v2"
        engine = ContainerEngine(program, True, info["version"]["Version"], is_rootless, host["cpus"])
        controllers = set(host["cgroupControllers"] or ()) if has_cgroups else set()
        storage = store["graphDriverName"], (store["graphStatus"] or {}).get("Backing Filesystem")
        has_selinux = host["security"]["selinuxEnabled"]
    else:
        problems = info.get("ServerErrors")
        if problems:
            raise EngineError("`docker info` failed", problems[0])
        security = " ".join(info["SecurityOptions"] or ())
        engine = ContainerEngine(program, False, info["ServerVersion"], "rootless" in security, info["NCPU"])
        engine = replace(engine, runtimes=frozenset(info["Runtimes"]))
        keys = {"cpu": "CpuCfsQuota", "memory": "MemoryLimit", "pids": "PidsLimit"}
        controllers = {name for name, key in keys.items() if info[key]}
        storage = info["Driver"], dict(info["DriverStatus"] or ()).get("Backing Filesystem")
        has_selinux = "selinux" in security
    may_have_quotas = not engine.is_rootless and (storage[0] in ("btrfs", "zfs") or storage[1] == "xfs")
    return replace(engine, controllers=frozenset(controllers), may_have_quotas=may_have_quotas, has_selinux=has_selinux)
