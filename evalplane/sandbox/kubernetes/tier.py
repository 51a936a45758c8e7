"""The `kubernetes` tier: checks the cluster, and starts and reaps boxes there."""

import asyncio
import logging
import posixpath
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from evalplane.domain.boxes import BoxSpec
from evalplane.domain.errors import BadInput, InfraFault, StopRun
from evalplane.domain.event_loops import run_blocking
from evalplane.domain.limits import Limits
from evalplane.domain.runs import RuntimeInfo
from evalplane.domain.runtimes import DEFAULT_RUNTIME
from evalplane.domain.text import size_text
from evalplane.sandbox.box_python import BoxPython, LanguageFolders
from evalplane.sandbox.kubernetes import cluster_facts, jobs, shapes, states
from evalplane.sandbox.kubernetes.api import Credentials, KubernetesApi
from evalplane.sandbox.kubernetes.cluster_facts import ClusterFacts
from evalplane.sandbox.kubernetes.options import PREFIX, KubernetesOptions
from evalplane.sandbox.kubernetes.pod import Pod
from evalplane.sandbox.kubernetes.runtime_copy import RuntimeCopy
from evalplane.sandbox.owners import OwnedBox, Owner
from evalplane.sandbox.tier import Channel, Launch, LiveAttempts, Tier, TierSetup

_OUR_PROCESSES = 64
_MANIFESTS = "Apply deploy/kubernetes/boxes.yaml"
_CURES = {
    "RuntimeClass": f"Install gVisor, or name its class in {PREFIX}RUNTIME_CLASS. `none` gives plain containers.",
    "lacks the runtime": f"Keep boxes on the nodes that have it, with {PREFIX}NODE_SELECTOR.",
    "cannot be pulled": f"Check {PREFIX}IMAGE and {PREFIX}PULL_SECRETS.",
    "executable file not found": f"{PREFIX}IMAGE needs `python3` on its PATH.",
    "failed to load python3": f"{PREFIX}IMAGE needs `python3` on its PATH.",
    "cannot be scheduled": f"Add nodes, lower the run's memory limit, or check {PREFIX}NODE_SELECTOR and TOLERATIONS.",
    "was not copied": f"Raise {PREFIX}START_SECONDS, or run evalplane nearer to the cluster.",
    "quota": "Raise the namespace's quota, or run fewer boxes at once.",
    "answered 401": "Log in to the cluster again.",
    "answered 403": f"{_MANIFESTS}, with your user among its role's subjects.",
    "answered 404": f"{_MANIFESTS}, or set {PREFIX}NAMESPACE.",
    "cannot be reached": f"Check KUBECONFIG and {PREFIX}CONTEXT.",
}


class KubernetesTier(Tier):
    """Holds no state tied to an event loop, so a process needs only one instance and probes its cluster once."""

    name = "kubernetes"
    confinement = "box"
    runs_images = is_remote = checks_own_network = True

    def __init__(self, options: KubernetesOptions, runtime: RuntimeCopy | None = None) -> None:
        self._options, self._runtime, self._owner = options, runtime, Owner()
        self._credentials = Credentials(options.context)
        self._found: ClusterFacts | None = None
        self._facts_lock = threading.Lock()
        self._images_users: dict[str, str] = {}
        self._plain = self  # the one without a runtime, which probes the cluster for all
        self._with_runtimes: dict[str, KubernetesTier] = {}

    @classmethod
    def create(cls, setup: TierSetup) -> Tier:
        if setup.has_python_flag:
            raise BadInput("--python does not go with the kubernetes sandbox, which has the Python of its image")
        tier = kubernetes_tier(KubernetesOptions.load())
        return tier if setup.runtime == DEFAULT_RUNTIME else tier.with_runtime(setup.box_python())

    @classmethod
    def installs_runtimes(cls, setup: TierSetup) -> bool:
        return False

    def runtime_info(self) -> RuntimeInfo:
        image = run_blocking(self._cluster_facts()).runtime
        return self._runtime.info(image) if self._runtime else image

    def with_runtime(self, installed: BoxPython) -> "KubernetesTier":
        """The same tier, whose pods get a copy of this declared runtime."""
        tier = KubernetesTier(self._options, RuntimeCopy(installed))
        tier._plain = self
        return self._with_runtimes.setdefault(installed.info.digest, tier)

    def language_folders(self) -> Mapping[str, LanguageFolders]:
        return self._runtime.installed.languages if self._runtime else {}

    async def attest(self, seen: Mapping[str, str]) -> Mapping[str, str]:
        self._check_kernel(seen["kernel"])
        # An open network is only recorded here: unlike an agent, a graded program cannot open a socket.
        gap = await self._network_gap()
        return {"runtime_class": self._options.runtime_class, "pod_network": f"open: {gap}" if gap else "closed"}

    def backstops(self) -> Mapping[str, str]:
        return {"memory": "cgroup"}

    def cure(self, error: str) -> str:
        usual = f"See `kubectl -n {self._options.namespace} get events`."
        return next((cure for sign, cure in _CURES.items() if sign in error), usual)

    async def pin(self, image: str) -> str:
        """Finds the digest by running the image, since the cluster has registry access that this host may lack."""
        if "@sha256:" in image or image.startswith("sha256:"):
            return image
        shape = replace(cluster_facts.small_shape(image), python_from=(await self._cluster_facts()).image)
        try:
            pod = await self._start_pod(shape)
        except InfraFault as error:
            raise BadInput(f"the cluster cannot run the image {image}: {error}") from error
        await pod.stop(patiently=False)
        return states.pod_image(pod.described)

    async def start(self, launch: Launch) -> Channel:
        found = await self._cluster_facts()
        if launch.spec:
            return await self._start_agent(launch, launch.spec, found)
        limits = launch.limits or Limits()
        shape = shapes.for_runner(limits, self._options, found)
        processes = max(limits.processes, Limits().processes)  # A reference runs under the default limit.
        return (await self._launch(launch, shape, {}, processes + _OUR_PROCESSES))[0]

    async def reap(self, live: LiveAttempts) -> None:
        async with self._api() as api:
            ours = ",".join(map("=".join, jobs.MANAGED.items()))
            listed = (job["metadata"] for job in await api.find("jobs", labelSelector=ours))
            for name in await self._owner.dead(
                [OwnedBox(metadata["name"], metadata.get("annotations", {})) for metadata in listed], live
            ):
                await api.delete("jobs", name)

    async def _start_agent(self, launch: Launch, spec: BoxSpec, found: ClusterFacts) -> Pod:
        user = self._images_users.get(spec.image) if isinstance(spec.image, str) else None
        shape = shapes.for_agent(spec, self._options, found, knows_user=bool(user))
        gap = await self._network_gap()
        if gap:
            raise StopRun(
                f"the kubernetes sandbox refuses an agent's box, since its network would be open: {gap}. "
                f"{_MANIFESTS}, on a cluster whose network plugin enforces NetworkPolicy."
            )
        try:
            pod, seen = await self._launch(launch, shape, shapes.box_environment(spec, found, user), None)
        except InfraFault as error:
            if "has runAsNonRoot" in str(error):
                raise StopRun(f"the image {shape.image} has no user by number but root. {shapes.ROOT_CURE}") from error
            raise
        if shape.may_be_root and not shape.user and seen["user"].partition(":")[0] != "0":
            await pod.stop(patiently=False)  # Restart as root, which alone can run commands as any user.
            self._images_users[shape.image] = seen["user"]
            return await self._start_agent(launch, spec, found)
        return pod

    async def _launch(
        self, launch: Launch, shape: jobs.PodShape, config: Mapping[str, str], processes: int | None
    ) -> tuple[Pod, Mapping[str, str]]:
        launch = launch.moved_to("/tmp/evalplane")
        runtime = None if shape.python_from else self._runtime  # A task's own image brings its own tools.
        if runtime:
            size = await asyncio.to_thread(lambda: runtime.size)
            logging.getLogger("evalplane").info(f"copying {size_text(size)} of runtime into a pod")
            if runtime.python and not launch.spec:
                config = {**config, "PATH": posixpath.dirname(runtime.python)}
        pod = await self._start_pod(replace(shape, runtime=runtime), launch.attempt)
        try:
            seen = await pod.enter(launch.python_arguments, launch.files, {**launch.environment, **config}, processes)
            self._check_kernel(seen["kernel"], is_needed=shape.may_be_root)  # Nodes may differ from the one probed.
            if launch.spec and seen["has_network"] and not (await self._cluster_facts()).has_network:
                raise StopRun("the cluster's nodes differ: this one gives a box a network, and the one tried gave none")
        except BaseException:
            await pod.stop()
            raise
        return pod, seen

    async def _start_pod(self, shape: jobs.PodShape, attempt: int | None = None) -> Pod:
        return await Pod.start(self._options, self._credentials, shape, self._owner.labels(attempt))

    async def _cluster_facts(self) -> ClusterFacts:
        if self._plain is not self:
            return await self._plain._cluster_facts()
        while not self._facts_lock.acquire(blocking=False):  # noqa: ASYNC110  (Its holder may be in another loop.)
            await asyncio.sleep(0.05)
        try:
            if not self._found:
                found = await cluster_facts.probe_cluster(self._options.image, self._start_pod)
                self._check_kernel(found.kernel)
                self._found = found
            return self._found
        except InfraFault as error:
            raise StopRun(f"the kubernetes sandbox cannot start: {error}. {self.cure(str(error))}") from error
        finally:
            self._facts_lock.release()

    def _check_kernel(self, kernel: str, *, is_needed: bool = False) -> None:
        if kernel != "gVisor" and (is_needed or self._options.promises_gvisor):
            raise StopRun(
                f"the RuntimeClass {self._options.runtime_class} is not gVisor: a box saw {kernel}. Check its "
                "handler in the nodes' container runtime."
            )

    async def _network_gap(self) -> str | None:
        """Says how a box's network is open, if it is. Policies are read each time: they can change as a server runs."""
        found = await self._cluster_facts()
        if not found.has_network:
            return None
        async with self._api() as api:
            gap = cluster_facts.find_policy_gap(await api.find("networkpolicies"), jobs.labels_on_pod(jobs.new_name()))
        if not gap and found.reaches_pods:
            return "the cluster does not enforce its NetworkPolicy, and a box reached another pod"
        return gap

    def _api(self) -> KubernetesApi:
        return KubernetesApi(self._credentials, self._options.namespace)


@cache
def _tier_for(options: str) -> KubernetesTier:
    return KubernetesTier(KubernetesOptions.model_validate_json(options))


def kubernetes_tier(options: KubernetesOptions) -> KubernetesTier:
    """Returns a cached tier, since a command asks for it several times and probing the cluster takes seconds."""
    return _tier_for(options.model_dump_json())
