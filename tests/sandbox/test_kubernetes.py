"""The kubernetes tier without a cluster. `make kubernetes` runs it on one, and recorded the pod states used here."""

import asyncio
import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import aiohttp
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from evalplane.app.settings import Settings
from evalplane.app.tier_choice import make_tier
from evalplane.domain.boxes import MIB, BoxOutOfMemory, BoxSpec, Build
from evalplane.domain.errors import BadInput, InfraFault, StopRun
from evalplane.domain.limits import Limits
from evalplane.domain.runs import RuntimeInfo
from evalplane.executor.context import Progress
from evalplane.sandbox.box_python import BoxPython, LanguageFolders
from evalplane.sandbox.kubernetes import cluster_facts, jobs, shapes, states
from evalplane.sandbox.kubernetes.cluster_facts import ClusterFacts
from evalplane.sandbox.kubernetes.options import PREFIX, KubernetesOptions
from evalplane.sandbox.kubernetes.pod import AttachStream
from evalplane.sandbox.kubernetes.runtime_copy import RuntimeCopy
from evalplane.sandbox.kubernetes.tier import KubernetesTier
from evalplane.sandbox.pool import Account, Boxes, BoxPool
from testkit.support import ROOT

RECORDED = json.loads((ROOT / "tests" / "recorded" / "pod_states.json").read_text())
OPTIONS = KubernetesOptions(image="registry.example/box:1")
PINNED = "registry.example/box@sha256:" + "a" * 64
PLAIN = ClusterFacts(PINNED, RuntimeInfo(python="", machine="", packages={}), "Linux 6.1", False, True, False)
GVISOR = replace(PLAIN, kernel="gVisor", has_tmp=True)


def pod_spec(shape, options=OPTIONS):
    return jobs.job("name", shape, options, {})["spec"]["template"]["spec"]


def agent(survey, knows_user=False, **spec):
    return pod_spec(shapes.for_agent(BoxSpec(**spec), OPTIONS, survey, knows_user=knows_user))


@pytest.mark.parametrize(
    ("name", "phase", "words"),
    [
        ("running", "running", ""),
        ("starting: ContainerCreating", "starting", "ContainerCreating"),
        ("starting: ErrImagePull", "starting", "ErrImagePull"),
        ("starting: PodInitializing", "starting", "PodInitializing"),
        ("a failed pull", "ended", "its image cannot be pulled: ImagePullBackOff"),
        ("no node is large enough", "queued", "cannot be scheduled: Unschedulable: 0/1 nodes are available: 1 Insufficient memory"),
        ("over the quota", "queued", "exceeded quota: q"),
        ("no such RuntimeClass", "ended", 'RuntimeClass "missing" not found'),
        ("no such runtime on the node", "ended", "its node lacks the runtime"),
        ("root without gVisor", "ended", "has runAsNonRoot and image will run as root"),
        ("an image without Python", "ended", "executable file not found"),
        ("an eviction", "ended", "its pod was evicted: EvictionByEvictionAPI"),
        ("over its disk", "ended", "its pod was evicted: Evicted"),
        ("a deletion", "ended", "its pod was deleted"),
        ("a crash", "ended", "its main process is gone"),
        ("over its memory", "out_of_memory", "memory limit"),
        ("over its memory, under gVisor", "out_of_memory", "memory limit"),
    ],
)  # fmt: skip
def test_a_real_state_is_read_rightly(name, phase, words):
    recorded = RECORDED[name]
    state = (
        states.from_warnings(recorded["events"])
        if "events" in recorded
        else states.from_pod(recorded, main_was_killed=True)
    )
    assert (state.phase, words in state.cause) == (phase, True), state
    assert type(state.error()) is (BoxOutOfMemory if phase == "out_of_memory" else InfraFault)


def test_an_event_tells_of_an_eviction_that_the_pod_does_not_show_yet():
    state = states.from_warnings([{"reason": "Evicted", "message": "Pod ephemeral local storage usage exceeds"}])
    assert state == ("ended", "its pod was evicted: Pod ephemeral local storage usage exceeds")


def test_what_the_cluster_did_is_never_an_oom():
    killed = RECORDED["over its memory"]
    for cause, change in [
        ("deleted", {"metadata": RECORDED["a deletion"]["metadata"]}),
        ("evicted", {"status": {**killed["status"], "conditions": RECORDED["an eviction"]["status"]["conditions"]}}),
        ("evicted", {"status": {**killed["status"], "reason": "Evicted"}}),
    ]:
        state = states.from_pod({**killed, **change}, main_was_killed=True)
        assert (state.phase, cause in state.cause) == ("ended", True)


def test_an_earlier_kill_of_one_process_is_no_oom_of_the_box():
    """The init process outlived that kill, and ended well."""
    assert states.from_pod(RECORDED["over its memory"]) == states.EXITED


def test_an_image_is_named_by_what_the_node_ran():
    pod = json.loads(json.dumps(RECORDED["running"]))
    for asked, found, pinned in [
        ("box:1", f"docker-pullable://{PINNED}", PINNED),
        ("box:1", "sha256:1234", "sha256:1234"),
        (PINNED, "mirror.example/box@sha256:5678", PINNED),
    ]:
        pod["spec"]["containers"][0]["image"], pod["status"]["containerStatuses"][0]["imageID"] = asked, found
        assert states.pod_image(pod) == pinned


def test_a_runners_job_is_closed_bounded_and_pinned():
    shape = shapes.for_runner(Limits(memory="1GiB", disk="64MiB"), OPTIONS, PLAIN)
    job, pod = jobs.job("name", shape, OPTIONS, {"whose": "ours"}), pod_spec(shape)
    assert (job["spec"]["backoffLimit"], job["spec"]["ttlSecondsAfterFinished"]) == (0, 60)
    assert (job["spec"]["activeDeadlineSeconds"], job["metadata"]["annotations"]) == (
        7 * 86400 + 900,
        {"whose": "ours"},
    )
    assert (pod["runtimeClassName"], pod["automountServiceAccountToken"], pod["enableServiceLinks"]) == (
        "gvisor",
        False,
        False,
    )
    (box,) = pod["containers"]
    assert box["image"] == PINNED
    assert box["resources"] == {
        "limits": (memory := {"memory": str(1472 * MIB)}),
        "requests": {**memory, "cpu": "1000m"},
    }
    assert box["securityContext"]["readOnlyRootFilesystem"]
    assert [mount["mountPath"] for mount in box["volumeMounts"]] == ["/tmp"]
    assert "$(" not in box["command"][-1]  # which the kubelet would expand
    assert "volumes" not in pod_spec(shapes.for_runner(Limits(), OPTIONS, GVISOR))


@pytest.mark.parametrize(
    ("survey", "asked", "user", "may_be_root"),
    [
        (GVISOR, {}, 0, True),
        (GVISOR, {"image": "task"}, None, True),
        (GVISOR, {"image": "task", "knows_user": True}, 0, True),
        (GVISOR, {"image": "task", "user": "agent"}, 0, True),
        (PLAIN, {"image": "task"}, None, False),
        (PLAIN, {"image": "task", "user": "1000:5"}, 1000, False),
    ],
)
def test_only_gvisor_gives_root(survey, asked, user, may_be_root):
    security = agent(survey, **asked)["containers"][0]["securityContext"]
    assert (security.get("runAsUser"), security["runAsNonRoot"]) == (user, not may_be_root)
    assert ("SETUID" in security["capabilities"].get("add", [])) == may_be_root


@pytest.mark.parametrize("user", ["root", "0", "00", "0:0", "agent", "-1", "1" * 11])
def test_without_gvisor_a_user_has_to_be_a_number_that_is_not_roots(user):
    with pytest.raises(StopRun, match="root only under gVisor"):
        agent(PLAIN, user=user)


def test_a_dockerfile_is_refused_with_the_cure():
    with pytest.raises(StopRun, match="push it to a registry"):
        agent(GVISOR, image=Build("digest", None))


def test_a_foreign_image_is_lent_our_python():
    pod = agent(GVISOR, image="task", cpus=0.5)
    (lender,), (box,) = pod["initContainers"], pod["containers"]
    assert (lender["image"], lender["securityContext"]["runAsNonRoot"]) == (PINNED, True)
    assert box["command"][0] == "/.evalplane/lib/ld.so"
    assert box["volumeMounts"] == [{"name": "python", "mountPath": "/.evalplane", "readOnly": True}]
    assert box["resources"]["limits"]["cpu"] == box["resources"]["requests"]["cpu"] == "500m"
    assert agent(PLAIN, folder="/app")["containers"][0]["volumeMounts"][0]["mountPath"] == "/app"


def runtime_copy(folder, *, has_python=True):
    """A Python, and a language whose assets are empty."""
    versions = {"lua": {}, "python": {}} if has_python else {"lua": {}}
    info = RuntimeInfo(python="declared", machine="x86_64", packages={}, installed=versions)
    mounts = {"/runtime": folder / "python", "/cache/lua": folder / "lua", "/cache/assets": folder / "assets"}
    for source in mounts.values():
        source.mkdir(exist_ok=True)
    languages = {"lua": LanguageFolders("/cache/lua", "/cache/assets")}
    return RuntimeCopy(BoxPython(info, "/runtime/bin/python", {**mounts, "/lib/libc.so.6": folder}, None, languages))


@pytest.mark.parametrize(
    ("has_python", "command", "python", "places"),
    [(True, "/runtime/bin/python", "declared", ["/runtime"]), (False, "python3", "the image's", [])],
)
def test_only_an_init_container_can_write_a_pods_runtime(tmp_path, has_python, command, python, places):
    runtime = runtime_copy(tmp_path, has_python=has_python)
    pod = pod_spec(replace(shapes.for_runner(Limits(), OPTIONS, GVISOR), runtime=runtime))
    (receiver,), (box,) = pod["initContainers"], pod["containers"]
    assert (receiver["command"][0], box["command"][0]) == ("python3", command)
    assert [mount["mountPath"] for mount in box["volumeMounts"]] == ["/cache/lua", "/cache/assets", *places]
    assert all(mount["readOnly"] for mount in box["volumeMounts"])
    assert [mount["name"] for mount in receiver["volumeMounts"]] == [mount["name"] for mount in box["volumeMounts"]]
    image = RuntimeInfo(python="the image's", machine="x86_64", packages={}, image="sha256:a")
    info = runtime.info(image)
    assert (info.python, info.image, "lua" in info.installed) == (python, "sha256:a", True)
    with pytest.raises(StopRun, match="whose nodes are aarch64"):
        runtime.info(image.model_copy(update={"machine": "aarch64"}))


def test_a_runtime_arrives_whole_before_its_stream_ends(tmp_path):
    runtime, seeded = runtime_copy(tmp_path), random.Random(0)
    files = {f"{'deep/' * 30}ä{size}": seeded.randbytes(size) for size in (0, 1, 511, 512, 10_240, 3 * MIB + 1)}
    (tmp_path / "lua" / ("deep/" * 30)).mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "lua" / name).write_bytes(content)
    program = tmp_path / "python/program"
    program.write_text("text")
    program.chmod(0o755)
    (tmp_path / "python/link").symlink_to("/usr")
    for name in ("python/again", "lua/again"):
        (tmp_path / name).hardlink_to(program)
    command = [sys.executable, "-ISB", "-c", jobs.program("unpack", str(tmp_path / "pod"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as receiver:
        receiver.stdin.writelines(runtime.archive())
        receiver.stdin.flush()
        assert receiver.stdout.readline() == b"true\n"
    assert {name: (tmp_path / "pod/0" / name).read_bytes() for name in files} == files
    assert [(tmp_path / "pod" / name).read_text() for name in ("0/again", "2/again", "2/program")] == ["text"] * 3
    assert (os.readlink(tmp_path / "pod/2/link"), os.access(tmp_path / "pod/2/program", os.X_OK)) == ("/usr", True)


def test_the_settings_reach_the_pod(monkeypatch):
    given = {
        "IMAGE": "localhost:5000/box:1",
        "RUNTIME_CLASS": "none",
        "NODE_SELECTOR": '{"pool": "boxes"}',
        "TOLERATIONS": '[{"key": "boxes", "operator": "Exists"}]',
        "PULL_SECRETS": '["registry"]',
    }
    for name, value in given.items():
        monkeypatch.setenv(PREFIX + name, value)
    pod = pod_spec(shapes.for_runner(Limits(), KubernetesOptions.load(), PLAIN), KubernetesOptions.load())
    assert "runtimeClassName" not in pod
    assert (pod["nodeSelector"]["pool"], pod["imagePullSecrets"]) == ("boxes", [{"name": "registry"}])
    assert pod["tolerations"] == [{"key": "boxes", "operator": "Exists"}]
    assert make_tier("kubernetes", Settings()) is make_tier("kubernetes", Settings())
    with pytest.raises(BadInput, match="--python"):
        make_tier("kubernetes", Settings(), ROOT / "python")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("IMAGE", "", "needs EVALPLANE_KUBERNETES_IMAGE"),
        ("IMAGE", "two words", "EVALPLANE_KUBERNETES_IMAGE: "),
        ("NAMESPACE", "../kube-system", "EVALPLANE_KUBERNETES_NAMESPACE: "),
        ("NODE_SELECTOR", "pool=boxes", "EVALPLANE_KUBERNETES_NODE_SELECTOR should be JSON"),
        ("TOLERATIONS", '[{"kye": "boxes"}]', "EVALPLANE_KUBERNETES_TOLERATIONS: kye: "),
        ("QUEUE_SECONDS", "-1", "EVALPLANE_KUBERNETES_QUEUE_SECONDS: "),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, words):
    monkeypatch.setenv(f"{PREFIX}IMAGE", "box")
    monkeypatch.setenv(PREFIX + name, value)
    with pytest.raises(BadInput, match=words):
        KubernetesOptions.load()


def policies_in(name):
    return [
        document
        for document in yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text())
        if document["kind"] == "NetworkPolicy"
    ]


def test_policies_add_up():
    ours, labels = policies_in("boxes.yaml"), jobs.job_labels("name")
    assert cluster_facts.find_policy_gap(ours, labels) is None
    assert "listener allows boxes some ingress" in cluster_facts.find_policy_gap(
        ours, jobs.job_labels("name", "listener")
    )
    assert "denies boxes their egress and ingress" in cluster_facts.find_policy_gap(ours[1:], labels)
    assert "closed-but-for-dns allows boxes some egress" in cluster_facts.find_policy_gap(
        ours + policies_in("network-policies.yaml"), labels
    )


@pytest.mark.parametrize(
    ("key", "operator", "values", "selects"),
    [
        (jobs.ROLE, "In", ["box"], True),
        (jobs.ROLE, "NotIn", ["box"], False),
        ("other", "NotIn", ["box"], True),
        ("other", "Exists", None, False),
        ("other", "DoesNotExist", None, True),
        ("batch.kubernetes.io/job-name", "Exists", None, True),
    ],
)
def test_a_policys_expressions(key, operator, values, selects):
    selector = {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}
    policy = {"spec": {"podSelector": selector, "policyTypes": ["Ingress", "Egress"]}}
    assert (cluster_facts.find_policy_gap([policy], jobs.labels_on_pod("name")) is None) == selects


def test_a_stream_parts_output_from_errors_and_keeps_both_directions_in_order():
    data = os.urandom(3 * MIB)

    async def echo(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        count = 0
        while count < len(data):
            message = await socket.receive_bytes()
            count += len(message) - 1
            await socket.send_bytes(bytes([message[0] + 1]) + message[1:])
        await socket.send_bytes(b"\2first\nlast words\n")
        await socket.send_bytes(b'\3{"status": "Failure", "message": "command terminated with exit code 137"}')
        return socket

    async def converse():
        application = web.Application()
        application.router.add_get("/", echo)
        async with TestServer(application) as server, aiohttp.ClientSession() as session:
            stream = AttachStream(await session.ws_connect(server.make_url("/")), (ended := asyncio.Event()).set)
            stream.send(data[:7])
            stream.send(data[7:])
            assert await stream.output.read() == data
            await ended.wait()
            assert (stream.has_ended, stream.last_error, stream.was_killed) == (True, "last words", True)
            await stream.close()

    asyncio.run(converse())


def test_a_connection_test_finds_a_listener_only_while_it_listens():
    def try_connect(listener):
        command = [sys.executable, "-IS", "-c", jobs.program("try_connect", 30)]
        return json.loads(
            subprocess.run(command, input=json.dumps(listener), capture_output=True, text=True, check=True).stdout
        )

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-IS", "-c", jobs.program("listen")], **pipes) as listener:
        print('"127.0.0.1"', file=listener.stdin, flush=True)
        address = ["127.0.0.1", json.loads(listener.stdout.readline())]
        assert try_connect(address) is True
    assert try_connect(address) is False


def test_the_init_process_reports_a_main_process_and_ends_with_it(programs, tier):
    """Here the main process is its child. It outlives the init process's timeout, and its signal is ignored."""
    main = "import os, time; os.kill(1, 15); time.sleep(0.3); print(open('/tmp/made/file').read(), *sorted(os.environ))"
    entry = jobs.program(
        "enter", [sys.executable], ["-IS", "-c", main], {"/tmp/made/file": b"\xc3\xa4"}, {"GIVEN": ""}, None
    )
    first = f"import os\nexec({jobs.program('run_init', 60)!r} if os.fork() else {entry!r})"
    box = [
        programs.bubblewrap(),
        "--dev-bind",
        "/",
        "/",
        "--unshare-pid",
        "--unshare-net",
        "--as-pid-1",
        "--proc",
        "/proc",
        "--tmpfs",
        "/tmp",
    ]
    environment = {"KUBERNETES_SERVICE_HOST": "secret", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(
        [*box, sys.executable, "-IS", "-c", first],
        env=environment,
        capture_output=True,
        text=True,
        timeout=50,
        check=True,
    )
    hello, said = done.stdout.splitlines()
    assert json.loads(hello)["kernel"].startswith("Linux ")
    assert said.startswith("ä GIVEN LC_ALL") and "KUBERNETES" not in said


def test_a_trial_has_its_box_while_that_still_starts():
    """A worker gives back a trial that has had none for two seconds, and a pod takes longer."""
    progress = Progress()

    class Slow(KubernetesTier):
        async def start(self, launch):
            raise InfraFault(f"had_box is {progress.had_box}")

    async def ask():
        async with Boxes(BoxPool(Slow(OPTIONS), 1), Account()).runner(0, progress.take_box):
            pass

    with pytest.raises(InfraFault, match="had_box is True"):
        asyncio.run(ask())
