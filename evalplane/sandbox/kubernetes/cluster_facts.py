"""Finds out what a cluster gives a box: by reading its network policies, and with two pods that try to connect."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from evalplane.domain.boxes import MIB
from evalplane.domain.runs import RuntimeInfo
from evalplane.sandbox import box_python
from evalplane.sandbox.kubernetes import jobs, states
from evalplane.sandbox.kubernetes.api import Object
from evalplane.sandbox.kubernetes.pod import Pod

# Long enough for one retransmission: a lost first packet is sent again after a second.
_CONNECT_SECONDS = 1.5


@dataclass(frozen=True)
class ClusterFacts:
    image: str  # by digest
    runtime: RuntimeInfo
    kernel: str
    has_tmp: bool  # whether /tmp is writable without a volume
    has_network: bool
    reaches_pods: bool

    @property
    def is_gvisor(self) -> bool:
        return self.kernel == "gVisor"


def small_shape(image: str) -> jobs.PodShape:
    return jobs.PodShape(image, memory=256 * MIB, seconds=600, cpus=0.05)


async def probe_cluster(image: str, start: Callable[[jobs.PodShape], Awaitable[Pod]]) -> ClusterFacts:
    shapes = [small_shape(image), replace(small_shape(image), role="listener")]
    starts = [asyncio.ensure_future(start(shape)) for shape in shapes]
    try:
        return await _probe(*await asyncio.gather(*starts))
    finally:
        for starting in starts:
            starting.cancel()
        pods = [pod for pod in await asyncio.gather(*starts, return_exceptions=True) if isinstance(pod, Pod)]
        await asyncio.gather(*(pod.stop(patiently=False) for pod in pods))


async def _probe(box: Pod, listener: Pod) -> ClusterFacts:
    seen = await box.enter(["-IB", "-c", f"{jobs.program('try_connect', _CONNECT_SECONDS)}\n{box_python.PROBE}"])
    box.send_json(await _listen(listener) if seen["has_network"] else None)
    reaches_pods, facts = await box.receive_json(), await box.receive_json()
    image = states.pod_image(box.described)
    digest = image.rpartition("@")[2]
    info = RuntimeInfo(python=facts["python"], machine=seen["machine"], packages=facts["packages"], image=digest)
    return ClusterFacts(image, info, seen["kernel"], seen["has_tmp"], seen["has_network"], reaches_pods)


async def _listen(listener: Pod) -> tuple[str, int]:
    await listener.enter(["-ISB", "-c", jobs.program("listen")])
    address = listener.described["status"]["podIP"]
    listener.send_json(address)
    return address, await listener.receive_json()


def find_policy_gap(policies: Iterable[Object], labels: Mapping[str, str]) -> str | None:
    """Describes what the policies leave open to a pod with these labels, or returns None. Any allow rule wins."""
    closed: set[str] = set()
    for policy in policies:
        spec = policy["spec"]
        if _selects(spec.get("podSelector", {}), labels):
            for direction in spec["policyTypes"]:
                if spec.get(direction.lower()):
                    return f"the NetworkPolicy {policy['metadata']['name']} allows boxes some {direction.lower()}"
                closed.add(direction)
    missing = sorted({"Egress", "Ingress"} - closed)
    if missing:
        return f"no NetworkPolicy denies boxes their {' and '.join(missing).lower()}"
    return None


def _selects(selector: Object, labels: Mapping[str, str]) -> bool:
    def holds(rule: Object) -> bool:
        found = labels.get(rule["key"]) in rule["values"] if rule.get("values") else rule["key"] in labels
        return found == (rule["operator"] in ("In", "Exists"))

    has_labels = all(labels.get(name) == value for name, value in selector.get("matchLabels", {}).items())
    return has_labels and all(map(holds, selector.get("matchExpressions", [])))
