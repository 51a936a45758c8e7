"""The `kubernetes` tier on a real kubelet in the jail, with gVisor and without. Writes evidence/kubernetes.md.

Usage: python -m benchmarks.kubernetes DATA [--record]. With --record, the pod states in tests/ are rewritten too.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from typing import Any

from benchmarks import box_images, jail, kubelet, pod_faults
from benchmarks.harness import EVALPLANE, ROOT, Job, read_jsonl, scratch_folder, table, timed, write_evidence
from benchmarks.kubelet import Cluster
from benchmarks.pod_faults import tier_with
from evalplane.app.backends import open_backend
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from evalplane.domain.boxes import BoxSpec
from evalplane.executor.containment import suite
from evalplane.executor.sandbox.conformance import check_boxes
from evalplane.executor.sandbox.open_box import open_box
from tests.api_server import NAMESPACE, path_of, until
from tests.storage_support import program

SAMPLES = "llama-3.1-70b-instruct"
CLASSES = {"gvisor": "gVisor", "none": "runc"}
RECORDED = ROOT / "tests" / "recorded" / "pod_states.json"

_FLAGS = ("--sandbox", "kubernetes", "--no-cache")
_TASKS_IN_CRASH = 80


class Findings:
    def __init__(self) -> None:
        self.wrong: list[str] = []

    def check(self, is_right: object, what: str) -> None:
        print(f"{time.strftime('%T')} {'ok' if is_right else 'WRONG'}: {what}", file=sys.stderr, flush=True)
        if not is_right:
            self.wrong.append(what)


def verdicts(job: Job) -> dict[tuple[str, int], object]:
    return {
        (row["task_id"], row["sample"]): (row["status"], row["rewards"])
        for row in read_jsonl(job.output / "traces.jsonl")
    }


def environment(job: Job, runtime_class: str) -> dict[str, str]:
    settings = {"IMAGE": box_images.BOX, "RUNTIME_CLASS": runtime_class, "CPUS": "0.2"}
    return job.environment | {f"EVALPLANE_KUBERNETES_{name}": value for name, value in settings.items()}


def grading(cluster: Cluster, job: Job, wanted: dict[tuple[str, int], object], found: Findings) -> str:
    """In a namespace that admits only pods of the `restricted` level."""
    cluster.admit_only("restricted")
    seconds = float((job.scratch / "namespace-seconds").read_text())
    rows: list[list[object]] = [["`namespace`", len(wanted), "", f"{seconds:.1f}"]]
    for runtime_class, name in CLASSES.items():
        seconds = timed(job.our_command(*_FLAGS), environment(job, runtime_class))
        got = verdicts(job)
        same = sum(got.get(trial) == verdict for trial, verdict in wanted.items())
        found.check(same == len(got) == len(wanted), f"{same} of {len(wanted)} verdicts are the same with {name}")
        image = json.loads((job.output / "run.json").read_text())["manifest"]["runtime"]["image"]
        found.check(
            image.startswith("sha256:") and not cluster.names("jobs"), "the image is pinned, and no Job is left"
        )
        rows.append([f"`kubernetes` with {name}", len(got), same, f"{seconds:.1f}"])
    cluster.admit_only("baseline")
    return table(["tier", "trials", "with the same status and rewards", "seconds"], rows)


def attempts(job: Job) -> list[dict[str, Any]]:
    run_id = json.loads((job.output / "run.json").read_text())["run_id"]
    with open_backend(Settings(home=job.environment["EVALPLANE_HOME"])) as backend:
        return [attempt.model_dump() for attempt in backend.attempts(run_id)]


def crashes(cluster: Cluster, job: Job, wanted: dict[tuple[str, int], object], found: Findings) -> str:
    variables, traces = environment(job, "gvisor"), job.output / "traces.jsonl"

    def graded() -> int:
        return traces.read_bytes().count(b"\n") if traces.exists() else 0

    quiet: dict[str, Any] = {"env": variables, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(job.our_command(*_FLAGS, "-n", _TASKS_IN_CRASH), **quiet) as command:
        try:
            until(lambda: graded() >= 5, "the first verdicts")
            logs = [path.stat().st_size for path in Path("/var/log/pods").glob(f"{NAMESPACE}_*/*/*.log")]
            deleted = cluster.names("jobs")
            cluster.call("DELETE", path_of("pods"))
            until(lambda: (now := cluster.names("jobs")) and not now & deleted, "new Jobs")
            before = graded()
            until(lambda: graded() >= before + 5, "verdicts from new pods")
        finally:
            command.kill()
    killed_at, left, graded_by_then = time.monotonic(), cluster.names("jobs"), graded()
    until(lambda: {pod["status"]["phase"] for pod in cluster.all("pods")} <= {"Succeeded", "Failed"}, "the pods' end")
    ended_after = time.monotonic() - killed_at
    found.check(left and left <= cluster.names("jobs"), f"kill -9 leaves {len(left)} Jobs, whose pods end")
    with subprocess.Popen([EVALPLANE, "resume", job.output], **quiet) as command:
        until(lambda: not left & cluster.names("jobs"), "the reaper")
        reaped_after = time.monotonic() - killed_at
    found.check(reaped_after < 60, "the next start removes them, before their TTL would")
    got = verdicts(job)
    is_same = len(got) == _TASKS_IN_CRASH and all(wanted[trial] == verdict for trial, verdict in got.items())
    found.check(not command.returncode and is_same, "the run has the same verdicts")
    until(lambda: not cluster.all("pods"), "the last pods' deletion")
    found.check(not cluster.names("jobs"), "no Job is left")
    found.check(logs and not any(logs), f"the node's {len(logs)} container logs are empty")
    tried = attempts(job)
    hit = [attempt for attempt in tried if "its pod was deleted" in (attempt["error"] or "")]
    found.check(hit, f"{len(hit)} attempts lost their pod in mid-trial")
    proof = tried[-1]["worker"]["proof"]
    found.check(proof["kernel"] == "gVisor", "attempts record gVisor's kernel")
    return (
        f"The first {_TASKS_IN_CRASH} tasks again, with gVisor. "
        f"Once verdicts were coming, the node's {len(logs)} container logs held {sum(logs)} "
        f"bytes. All pods were then deleted, and {len(hit)} attempts ended with `{hit[0]['error'] if hit else ''}`. "
        f"After {graded_by_then} verdicts the command got `kill -9`. It left {len(left)} Jobs, whose pods had ended "
        f"{ended_after:.1f} s later. `evalplane resume` removed those Jobs, finished with the same verdicts as "
        f"`namespace`, and left no Job and no pod. Each attempt recorded this proof:\n\n"
        + table(["fact", "value"], sorted(proof.items()))
    )


async def suites(runtime_class: str, found: Findings) -> list[object]:
    tier, name = tier_with(runtime_class=runtime_class), CLASSES[runtime_class]

    async def containment() -> list[suite.Result]:
        async with aclosing(suite.check(tier)) as results:
            return [result async for result in results]

    contained, checked = await asyncio.gather(containment(), check_boxes(tier))
    escaped = [result for result in contained if not result.is_contained]
    found.check(not escaped, f"containment with {name} {escaped or ''}")
    failed = [one for one in checked if one.outcome == "failed"]
    found.check(not failed, f"conformance with {name} {failed or ''}")
    counts = Counter(one.outcome for one in checked)
    lacking = ", ".join(one.name.replace("_", " ") for one in checked if one.outcome == "not offered")
    return [name, f"{len(contained) - len(escaped)} of {len(contained)}", counts["passed"], counts["failed"], lacking]


async def images(found: Findings) -> str:
    """None of them has Python."""
    gvisor, plain = tier_with(runtime_class="gvisor"), tier_with()

    async def look(what: str, tier: Any, image: str, user: str | None, command: Any, wanted: str) -> list[object]:
        pinned = await tier.pin(image)
        box = await open_box(tier, BoxSpec(pinned, user), attempt=None, on_egress=lambda _: None)
        try:
            said = (await box.exec(command)).stdout.decode().strip()
        finally:
            await box.stop()
        found.check("sha256:" in pinned and wanted in said, f"{what}: {said}")
        return [what, f"`{command if isinstance(command, str) else ' '.join(command)}`", f"`{said}`"]

    facts = "echo $(id -un) $PWD $FROM"
    rows = await asyncio.gather(
        look("root's, with gVisor", gvisor, box_images.SHELL, None, f"touch /etc/new && {facts}", "root /"),
        look("a user's, with gVisor", gvisor, box_images.USERS, None, facts, "agent /home/agent the image"),
        look("root's, with runc, as user 1000", plain, box_images.SHELL, "1000", facts, "agent /"),
        look("with no C library, with runc", plain, box_images.BARE, "1000", ["/pause", "--version"], "catatonit"),
    )
    return table(["image", "command", "output"], rows)


async def cancelled_starts(cluster: Cluster, found: Findings) -> None:
    tier = tier_with()
    for seconds in (0.005, 0.05, 0.5, 1.5):
        starting = asyncio.create_task(open_box(tier, BoxSpec(), attempt=None, on_egress=lambda _: None))
        await asyncio.sleep(seconds)
        if starting.cancel():
            await asyncio.wait([starting])
        else:
            await starting.result().stop()
    found.check(not cluster.names("jobs"), "starts that are cancelled leave no Job")


def versions(cluster: Cluster) -> str:
    containerd, runsc = (
        subprocess.check_output([name, "--version"], text=True).split() for name in ("containerd", "runsc")
    )
    return (
        f"Kubernetes {cluster.call('GET', '/version')['gitVersion']}, containerd {containerd[2]} and runsc {runsc[2]}"
    )


def measure(data: Path, scratch: Path) -> None:
    cluster, found, recorder = Cluster(scratch / "cluster"), Findings(), pod_faults.Recorder()
    cluster.start()
    box_images.add_images(cluster, Programs(Settings()).runtime())
    os.environ["KUBECONFIG"] = str(cluster.kubeconfig)
    job = Job.of(data, "humaneval", SAMPLES, scratch)
    outcomes = asyncio.run(pod_faults.on_an_open_network())
    wanted = verdicts(job)
    graded = grading(cluster, job, wanted, found)
    crashed = crashes(cluster, job, wanted, found)
    cluster.close_network()
    tier_with.cache_clear()
    with recorder.patch:
        outcomes += asyncio.run(pod_faults.on_a_closed_network(cluster))
    for outcome in outcomes:
        found.check(outcome.is_right, f"{outcome.name}: {outcome.said}")
    passed = [asyncio.run(suites(runtime_class, found)) for runtime_class in CLASSES]
    ran = asyncio.run(images(found))
    asyncio.run(cancelled_starts(cluster, found))
    if "--record" in sys.argv:
        recorder.write(RECORDED)
    if found.wrong:
        sys.exit("\n".join(["these went wrong:", *found.wrong]))
    write_evidence(
        "kubernetes",
        "The kubernetes tier on a real kubelet",
        "make kubernetes",
        f"One node with {versions(cluster)} ran in a jail, on the same cores as evalplane. evalplane had only the "
        "role in `deploy/kubernetes/boxes.yaml`, by a credential plugin. Two parts are stand-ins. gVisor ran under "
        "runc's shim, with `--network=none`. No plugin enforced the NetworkPolicy: runc's pods could reach each other "
        "during the first two sections, and a firewall rule dropped their packets after that.",
        "## HumanEval+",
        f"The samples `{SAMPLES}`, in a namespace that admits only `restricted` pods. Each time is of one whole "
        "command, which also makes its reference results, except that runc reuses gVisor's.",
        graded,
        "## A deleted pod, and kill -9",
        crashed,
        "## The two suites",
        table(["runtime", "contained", "conformance: passed", "failed", "not offered"], passed),
        "## Agent boxes in images without Python",
        ran,
        "## Faults",
        table(
            ["what happened", "what the tier said"],
            [[one.name, f"`` {one.said.replace('|', '/')} ``"] for one in outcomes],
        ),
    )


def main() -> None:
    data = Path(sys.argv[1]).resolve()
    if scratch := jail.scratch():
        return measure(data, scratch)
    if reason := kubelet.why_not():
        sys.exit(reason)
    for name in ("kube-apiserver", "kubelet"):
        program(name)
    Programs(Settings()).install()
    with scratch_folder() as scratch:
        # bubblewrap cannot mount its /proc in the jail, which is also another host, with a store of its own.
        job = Job.of(data, "humaneval", SAMPLES, scratch)
        seconds = timed(job.our_command("--no-cache"), {**os.environ, "EVALPLANE_HOME": str(scratch / "outside")})
        (scratch / "namespace-seconds").write_text(str(seconds))
        code = jail.run([sys.executable, "-m", "benchmarks.kubernetes", *sys.argv[1:]], scratch)
    sys.exit(code)


if __name__ == "__main__":
    main()
