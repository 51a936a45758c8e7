"""Builds the engine's arguments for a container's isolation and limits."""

import json
from collections.abc import Iterator

from evalplane.domain.boxes import MIB, BoxSpec
from evalplane.domain.limits import Limits
from evalplane.sandbox.containers.engine import ContainerEngine
from evalplane.sandbox.containers.pythons import ContainerBase
from evalplane.sandbox.unprivileged import BOX_UID

# Docker's default capabilities, without raw sockets, device files and the audit log.
_ROOTS_CAPABILITIES = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"
# An image's values for these variables would affect our Python, so we override them. Commands still get the image's.
_HARMLESS_TO_US = {"LD_PRELOAD": "", "LD_AUDIT": "", "LD_LIBRARY_PATH": "", "LC_ALL": "C"}
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OUR_MEMORY, _OUR_PROCESSES = 32 * MIB, 4
# gVisor's kernel runs in the container's cgroup, and uses several host threads for each process inside.
_GVISOR_MEMORY, _GVISOR_THREADS, _THREADS_A_PROCESS = 256 * MIB, 512, 4


def for_any(engine: ContainerEngine, base: ContainerBase, *, is_gvisor: bool) -> Iterator[str]:
    # With a log driver, the engine would store all traffic on the channel, references included.
    yield from ["--interactive", "--network=none", "--hostname=box", "--log-driver=none", "--no-healthcheck"]
    yield from ["--pull=never", "--init=false", "--ipc=private", "--workdir=/", "--cap-drop=ALL", "--sig-proxy=false"]
    if engine.is_podman:
        # The detach keys could occur in the channel's data, and the host's proxy settings may hold a password.
        yield from ["--detach-keys=", "--http-proxy=false", "--image-volume=ignore", "--systemd=false"]
    else:
        yield "--add-host=box:127.0.0.1"
    if engine.has_selinux and (is_gvisor or any("type=bind" in mount for mount in base.mounts)):
        yield "--security-opt=label=disable"  # The alternative is to relabel the host's own files.
    yield from base.mounts


def for_runner(engine: ContainerEngine, limits: Limits, *, is_gvisor: bool) -> Iterator[str]:
    """The runner enforces each job's limits. The container's limits are far higher, so they never decide a verdict."""
    scratch = max(2048 * MIB, 2 * (limits.disk + limits.output))
    yield from [f"--user={BOX_UID}:{BOX_UID}", "--read-only", "--security-opt=no-new-privileges"]
    yield f"--tmpfs=/tmp:rw,exec,nosuid,nodev,mode=1777,size={scratch}"
    if engine.is_podman:
        # With cgroups v1, crun leaves /sys/fs/cgroup world-writable.
        yield from ["--read-only-tmpfs=false", "--no-hosts", "--security-opt=mask=/sys/fs/cgroup"]
    yield from _bounds(engine, 2 * limits.memory + scratch, max(4200, 2 * limits.processes), is_gvisor)


def for_agent(
    engine: ContainerEngine, base: ContainerBase, spec: BoxSpec, *, is_gvisor: bool, has_quotas: bool
) -> Iterator[str]:
    yield "--user=0:0"
    yield from (f"--cap-add={name}" for name in _ROOTS_CAPABILITIES.split())
    yield from _bounds(engine, spec.memory + _OUR_MEMORY, spec.processes + _OUR_PROCESSES, is_gvisor)
    if spec.cpus and "cpu" in engine.controllers:
        yield f"--cpus={max(0.01, min(spec.cpus, engine.cores)):.2f}"
    if has_quotas:
        yield f"--storage-opt=size={spec.disk}"
    image = base.image
    description = {
        **({"user": image.user} if image.user else {}),
        "folder": image.folder,
        "environment": {"PATH": _USUAL_PATH, **image.environment},
        "entrypoint": image.entrypoint,
        # The host's kernel could only kill gVisor as a whole, so there the box enforces the limits itself.
        "meter": is_gvisor or not {"memory", "pids"} <= engine.controllers,
        "process_rlimit": is_gvisor,
        "largest_file": None if has_quotas else spec.disk,
        **base.description,
    }
    variables = {name: value for name, value in _HARMLESS_TO_US.items() if name in image.environment}
    if base.python[0] == "python3":  # The image's own Python may need the image's values.
        variables = {}
    for name, value in {**variables, "EVALPLANE_BOX": json.dumps(description)}.items():
        yield f"--env={name}={value}"


def _bounds(engine: ContainerEngine, memory: int, processes: int, is_gvisor: bool) -> Iterator[str]:
    if is_gvisor:
        memory, processes = memory + _GVISOR_MEMORY, _THREADS_A_PROCESS * processes + _GVISOR_THREADS
    if "memory" in engine.controllers:
        yield from [f"--memory={memory}", f"--memory-swap={memory}"]
    if "pids" in engine.controllers:
        yield f"--pids-limit={processes}"
