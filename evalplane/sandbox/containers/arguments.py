"""What the engine is told about a container: its isolation and its limits."""

import json
from collections.abc import Iterator

from evalplane.domain.boxes import MIB, BoxSpec
from evalplane.domain.limits import Limits
from evalplane.sandbox.containers.engine import ContainerEngine
from evalplane.sandbox.containers.pythons import Ground
from evalplane.sandbox.unprivileged import BOX_UID

# Docker's own set, without raw sockets, device files and the audit log.
_ROOTS_CAPABILITIES = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"
# An image's values for these would reach into our Python. Its commands still get them.
_HARMLESS_TO_US = {"LD_PRELOAD": "", "LD_AUDIT": "", "LD_LIBRARY_PATH": "", "LC_ALL": "C"}
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OUR_MEMORY, _OUR_PROCESSES = 32 * MIB, 4
# gVisor's kernel lives in the container's cgroup, and has several threads of the host for each process inside.
_GVISOR_MEMORY, _GVISOR_THREADS, _THREADS_A_PROCESS = 256 * MIB, 512, 4


def for_any(engine: ContainerEngine, ground: Ground, *, is_gvisor: bool) -> Iterator[str]:
    # With a log, the engine would keep all that crosses the channel, references included.
    yield from ["--interactive", "--network=none", "--hostname=box", "--log-driver=none", "--no-healthcheck"]
    yield from ["--pull=never", "--init=false", "--ipc=private", "--workdir=/", "--cap-drop=ALL", "--sig-proxy=false"]
    if engine.is_podman:
        # Two bytes on the channel would detach it, and the host's proxy settings may hold a password.
        yield from ["--detach-keys=", "--http-proxy=false", "--image-volume=ignore", "--systemd=false"]
    else:
        yield "--add-host=box:127.0.0.1"
    if engine.has_selinux and (is_gvisor or any("type=bind" in mount for mount in ground.mounts)):
        yield "--security-opt=label=disable"  # The other way is to relabel the host's own files.
    yield from ground.mounts


def for_runner(engine: ContainerEngine, limits: Limits, *, is_gvisor: bool) -> Iterator[str]:
    """The runner holds each job to the limits. The container's own are far above, so that they decide no verdict."""
    scratch = max(2048 * MIB, 2 * (limits.disk + limits.output))
    yield from [f"--user={BOX_UID}:{BOX_UID}", "--read-only", "--security-opt=no-new-privileges"]
    yield f"--tmpfs=/tmp:rw,exec,nosuid,nodev,mode=1777,size={scratch}"
    if engine.is_podman:
        # With cgroups v1, crun leaves that folder writable for all.
        yield from ["--read-only-tmpfs=false", "--no-hosts", "--security-opt=mask=/sys/fs/cgroup"]
    yield from _bounds(engine, 2 * limits.memory + scratch, max(4200, 2 * limits.processes), is_gvisor)


def for_agent(
    engine: ContainerEngine, ground: Ground, spec: BoxSpec, *, is_gvisor: bool, has_quotas: bool
) -> Iterator[str]:
    yield "--user=0:0"
    yield from (f"--cap-add={name}" for name in _ROOTS_CAPABILITIES.split())
    yield from _bounds(engine, spec.memory + _OUR_MEMORY, spec.processes + _OUR_PROCESSES, is_gvisor)
    if spec.cpus and "cpu" in engine.controllers:
        yield f"--cpus={max(0.01, min(spec.cpus, engine.cores)):.2f}"
    if has_quotas:
        yield f"--storage-opt=size={spec.disk}"
    image = ground.image
    description = {
        **({"user": image.user} if image.user else {}),
        "folder": image.folder,
        "environment": {"PATH": _USUAL_PATH, **image.environment},
        "entrypoint": image.entrypoint,
        # The host's kernel could only kill gVisor as a whole.
        "meter": is_gvisor or not {"memory", "pids"} <= engine.controllers,
        "process_rlimit": is_gvisor,
        "largest_file": None if has_quotas else spec.disk,
        **ground.description,
    }
    variables = {name: value for name, value in _HARMLESS_TO_US.items() if name in image.environment}
    if ground.python[0] == "python3":  # The image's own may need them.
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
