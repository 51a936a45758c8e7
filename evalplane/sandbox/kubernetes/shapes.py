"""The pod that a warm runner or an agent's box gets."""

import json
import posixpath
import re

from evalplane.domain.boxes import MIB, BoxSpec
from evalplane.domain.errors import StopRun
from evalplane.domain.limits import Limits
from evalplane.sandbox.kubernetes.cluster_facts import ClusterFacts
from evalplane.sandbox.kubernetes.jobs import PodShape, spare_user
from evalplane.sandbox.kubernetes.options import PREFIX, KubernetesOptions

# The box enforces its own limits, which kills only one program. The pod's are a backstop, with room for our overhead.
_OUR_MEMORY = 256 * MIB
_RUNNER_SECONDS = 7 * 24 * 3600
_OWN_FOLDER = "/workspace"

ROOT_CURE = f"A box may be root only under gVisor: set {PREFIX}RUNTIME_CLASS, or give the box a user by number."


def for_runner(limits: Limits, options: KubernetesOptions, facts: ClusterFacts) -> PodShape:
    scratch = 2 * limits.disk + 64 * MIB
    # gVisor makes a /tmp inside its own kernel, which is faster than any volume.
    folders = {} if facts.is_gvisor and facts.has_tmp else {"/tmp": scratch}
    memory = limits.memory + scratch + _OUR_MEMORY
    return PodShape(facts.image, memory, _RUNNER_SECONDS, options.cpus, memory_folders=folders)


def for_agent(spec: BoxSpec, options: KubernetesOptions, facts: ClusterFacts, *, knows_user: bool) -> PodShape:
    """Returns the pod for an agent's box. An image's user can be learned only by starting it with no override."""
    if not isinstance(spec.image, str | None):
        raise StopRun(
            "the kubernetes sandbox cannot build an image from a Dockerfile. Build it, push it to a registry and "
            "name it as the task's image, or use --sandbox container or gvisor."
        )
    if facts.is_gvisor:
        user = (0, 0) if knows_user or spec.user or not spec.image else None
    else:
        user = _by_number(spec.user) if spec.user else None if spec.image else spare_user()
    folder = posixpath.normpath(posixpath.join(_OWN_FOLDER, spec.folder or ""))
    # Without a volume, only root could create the folder.
    needs_folder = not spec.image and not facts.is_gvisor and folder != "/"
    return PodShape(
        spec.image or facts.image,
        spec.memory + _OUR_MEMORY,
        spec.most_seconds,
        spec.cpus or options.cpus,
        max_cpus=spec.cpus,
        user=user,
        may_be_root=facts.is_gvisor,
        disk=spec.disk,
        disk_folders=(folder,) if needs_folder else (),
        python_from=facts.image if spec.image else None,
    )


def box_environment(spec: BoxSpec, facts: ClusterFacts, images_user: str | None) -> dict[str, str]:
    """Returns the environment for the box's main process. Kubernetes cannot limit one pod's processes."""
    config: dict[str, object] = {"meter": True, "process_rlimit": facts.is_gvisor or not (spec.image or spec.user)}
    if images_user:
        config["user"] = images_user
    if not spec.image:
        config["folder"] = _OWN_FOLDER
    return {"EVALPLANE_BOX": json.dumps(config)}


def _by_number(user: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]{0,8})(?::([0-9]{1,9}))?", user)
    if not found:
        raise StopRun(f"the kubernetes sandbox cannot run a box as {user!r} on this cluster. {ROOT_CURE}")
    return int(found[1]), int(found[2] or found[1])
