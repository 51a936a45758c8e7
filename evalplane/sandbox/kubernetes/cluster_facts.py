"""Finds out what a cluster gives a box, with two pods: one listens, and the other tries to reach it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from evalplane.domain.boxes import MIB
from evalplane.domain.runs import RuntimeInfo
from evalplane.sandbox import box_python
from evalplane.sandbox.kubernetes import jobs, states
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


async def take(image: str, start: Callable[[jobs.PodShape], Awaitable[Pod]]) -> ClusterFacts:
    shapes = [small_shape(image), replace(small_shape(image), role="listener")]
    starts = [asyncio.ensure_future(start(shape)) for shape in shapes]
    try:
        return await _look(*await asyncio.gather(*starts))
    finally:
        for starting in starts:
            starting.cancel()
        pods = [pod for pod in await asyncio.gather(*starts, return_exceptions=True) if isinstance(pod, Pod)]
        await asyncio.gather(*(pod.stop(patiently=False) for pod in pods))


async def _look(box: Pod, listener: Pod) -> ClusterFacts:
    seen = await box.enter(["-IB", "-c", f"{jobs.program('try_connect', _CONNECT_SECONDS)}\n{box_python.PROBE}"])
    box.tell(await _listen(listener) if seen["has_network"] else None)
    reaches_pods, facts = await box.hear(), await box.hear()
    image = states.pod_image(box.described)
    digest = image.rpartition("@")[2]
    info = RuntimeInfo(python=facts["python"], machine=seen["machine"], packages=facts["packages"], image=digest)
    return ClusterFacts(image, info, seen["kernel"], seen["has_tmp"], seen["has_network"], reaches_pods)


async def _listen(listener: Pod) -> tuple[str, int]:
    await listener.enter(["-ISB", "-c", jobs.program("listen")])
    listener.tell(address := listener.described["status"]["podIP"])
    return address, await listener.hear()
