"""Causes each kind of pod failure on the real cluster, and checks the tier's message for it."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import box_images
from benchmarks.kubelet import Cluster
from evalplane.domain.boxes import MIB, BoxOutOfMemory, BoxSpec
from evalplane.domain.errors import BadInput, InfraFault, StopRun
from evalplane.domain.limits import Limits
from evalplane.sandbox.kubernetes import states
from evalplane.sandbox.kubernetes.options import KubernetesOptions
from evalplane.sandbox.kubernetes.tier import KubernetesTier, kubernetes_tier
from evalplane.sandbox.tier import Launch
from testkit.api_server import NAMESPACE, resource_path

_WAITING = "import sys; sys.stdin.read()"
_HOG = "held = [b'x' * (8 << 20) for _ in range(200)]"
_FILLING = f"open('/tmp/large', 'wb').writelines(bytes(1 << 20) for _ in range(40)); {_WAITING}"
_SMALL = Limits(memory=64 * MIB, disk=MIB)
_USUAL = {"image": box_images.BOX, "runtime_class": "none", "cpus": 0.05, "queue_seconds": 20}

_case: ContextVar[str] = ContextVar("case")


class Outcome(NamedTuple):
    name: str
    said: str
    is_right: bool


def tier_with(**options: Any) -> KubernetesTier:
    """Equal options give the same tier, which keeps what it first found out about the cluster."""
    return kubernetes_tier(KubernetesOptions(**_USUAL | options))


async def _run(
    tier: KubernetesTier, source: str, spec: BoxSpec | None = None, meanwhile: Callable[[Any], object] | None = None
) -> None:
    pod: Any = await tier.start(Launch(["-IS", "-c", source], {}, {}, spec, limits=_SMALL))
    try:
        if meanwhile:
            await asyncio.to_thread(meanwhile, pod)
        async with asyncio.timeout(180):
            await pod.receive(1)
    finally:
        await pod.stop()


async def on_an_open_network() -> list[Outcome]:
    start = _run(KubernetesTier(KubernetesOptions(**_USUAL)), "", BoxSpec())
    return await _check({"a policy that is not enforced": (start, StopRun, "reached another pod")})


async def on_a_closed_network(cluster: Cluster) -> list[Outcome]:
    plain, gvisor = tier_with(), tier_with(runtime_class="gvisor")
    quota = {"hard": {"requests.ephemeral-storage": "1Ti"}}
    cluster.create(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q", "namespace": NAMESPACE}, "spec": quota}
    )

    def evict(pod: Any) -> None:
        name = pod.described["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        cluster.call("POST", resource_path(f"pods/{name}/eviction"), eviction)

    def delete(pod: Any) -> None:
        cluster.call("DELETE", resource_path(f"pods/{pod.described['metadata']['name']}"))

    def start(tier: KubernetesTier, **spec: Any) -> Awaitable[None]:
        return _run(tier, "", BoxSpec(**{"memory": 64 * MIB, **spec}) if spec else None)

    small_disk = BoxSpec(memory=64 * MIB, disk=8 * MIB)
    return await _check(
        {
            "over its disk": (_run(plain, _FILLING, small_disk), InfraFault, "was evicted"),
            "a failed pull": (start(plain, image="localhost/absent:1", user="1000"), InfraFault, "cannot be pulled"),
            "no node is large enough": (start(plain, memory=1 << 40), InfraFault, "Insufficient memory"),
            "over the quota": (start(plain, disk=2 << 40), InfraFault, "exceeded quota"),
            "an eviction": (_run(plain, _WAITING, meanwhile=evict), InfraFault, "was evicted"),
            "a deletion": (_run(plain, _WAITING, meanwhile=delete), InfraFault, "was deleted"),
            "a crash": (_run(plain, "raise SystemExit('last words')"), InfraFault, "ended: last words"),
            "over its memory": (_run(plain, _HOG), BoxOutOfMemory, "memory limit"),
            "over its memory, under gVisor": (_run(gvisor, _HOG), BoxOutOfMemory, "memory limit"),
            "root without gVisor": (start(plain, image=box_images.SHELL), StopRun, "root only under gVisor"),
            "an image without Python": (start(tier_with(image=box_images.SHELL)), StopRun, "needs `python3`"),
            "no such RuntimeClass": (start(tier_with(runtime_class="missing")), StopRun, "Install gVisor"),
            "no such runtime on the node": (start(tier_with(runtime_class="absent")), StopRun, "lacks the runtime"),
            "gVisor only in name": (start(tier_with(runtime_class="mislabelled-gvisor")), StopRun, "is not gVisor"),
            "no rights in the namespace": (start(tier_with(namespace="default")), StopRun, "role's subjects"),
            "pinning what is not there": (plain.pin("localhost/absent:1"), BadInput, "cannot be pulled"),
        }
    )


async def _check(cases: dict[str, tuple[Awaitable[object], type[Exception], str]]) -> list[Outcome]:
    room = asyncio.Semaphore(6)

    async def check(name: str, work: Awaitable[object], kind: type[Exception], words: str) -> Outcome:
        _case.set(name)
        try:
            async with room:
                await work
        except Exception as error:
            return Outcome(name, f"{type(error).__name__}: {error}", isinstance(error, kind) and words in str(error))
        return Outcome(name, "no error", False)

    return await asyncio.gather(*(check(name, *case) for name, case in cases.items()))


class Recorder:
    """Keeps, for the tests, the state or the events that decided each case."""

    def __init__(self) -> None:
        self.kept: dict[str, dict[str, Any]] = {}
        self._from_pod, self._from_warnings = states.from_pod, states.from_warnings
        self.patch = mock.patch.multiple(states, from_pod=self._pod, from_warnings=self._warnings)

    def write(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        lines = (f"{json.dumps(name)}: {json.dumps(self.kept[name], sort_keys=True)}" for name in sorted(self.kept))
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def _pod(self, pod: dict[str, Any], **more: Any) -> states.PodState:
        state = self._from_pod(pod, **more)
        with suppress(LookupError):
            metadata = {key: pod["metadata"][key] for key in {"name", "deletionTimestamp"} & set(pod["metadata"])}
            short = {"metadata": metadata, "spec": {"containers": [{"image": pod["spec"]["containers"][0]["image"]}]}}
            is_decided = state.is_over or state.phase == "queued"
            name = _case.get() if is_decided else f"{state.phase}: {state.cause.partition(':')[0]}".rstrip(": ")
            if state != states.DELETED or name == "a deletion":
                self.kept.setdefault(name, {**short, "status": pod["status"]})
        return state

    def _warnings(self, events: list[dict[str, Any]]) -> states.PodState | None:
        state = self._from_warnings(events)
        if state and state.phase != "starting":
            fields = ("reason", "message", "lastTimestamp")
            self.kept.setdefault(_case.get(), {"events": [{key: event.get(key) for key in fields} for event in events]})
        return state
