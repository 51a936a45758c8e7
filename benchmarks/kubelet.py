"""A real Kubernetes of one node, inside the jail. It ends with the jail."""

import hashlib
import io
import json
import os
import platform
import shutil
import socket
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import jail
from testkit.api_server import ApiServer, server_programs, until
from testkit.storage_support import program

_NODE = "10.99.0.1"
_PLUGINS = Path("/usr/lib/cni")
_CONTROLLERS = "job,ttl-after-finished,garbagecollector,serviceaccount,resourcequota,podgc"
# A kubelet would set these if they differed. It is shown files that say so already.
_WANTED_SETTINGS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}

_CONTAINERD = """\
version = 2
root = "/var/lib/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc = {{ runtime_type = "io.containerd.runc.v2" }}
runsc = {{ runtime_type = "io.containerd.runc.v2", options = {{ BinaryName = "{folder}/as-runc" }} }}
"""

# Debian has no containerd shim for gVisor. So runc's shim gets this script, which makes each container a gVisor
# sandbox of its own, with no network. The pod's pause container stays with runc.
_AS_RUNC = r"""#!/bin/bash
[[ " $* " =~ \ ([0-9a-f]{64})\  ]] || exec runc "$@"
config=/run/containerd/io.containerd.runtime.v2.task/k8s.io/${BASH_REMATCH[1]}/config.json
text=$(<"$config")
[[ $text == *'container-type":"sandbox"'* ]] && exec runc "$@"
runsc=(runsc --platform=systrap --network=none)
case " $* " in
*" create "*) echo "${text//io.kubernetes.cri./unused.}" > "$config";;
*" kill "*)  # The shim knows a container that has ended by runc's words.
    said=$("${runsc[@]}" "$@" 2>&1) && exit
    echo "${said/sandbox is not running/container not running}" >&2
    exit 1;;
esac
exec "${runsc[@]}" "$@"
"""


def why_not() -> str | None:
    missing = [name for name in ("containerd", "ctr", "runc", "runsc", "iptables", "openssl") if not shutil.which(name)]
    if missing or not (_PLUGINS / "bridge").exists():
        return f"a cluster needs {', '.join(missing) or 'the CNI plugins'}: see docs/how-to/kubernetes.md"
    return jail.why_not()


class Cluster(ApiServer):
    def start(self) -> None:
        jail.check_inside()
        (self.folder / "cni").mkdir(parents=True)
        for words in ("link add node0 type bridge", f"address add {_NODE}/24 dev node0", "link set node0 up"):
            subprocess.run(["ip", *words.split()], check=True)
        self._start_containerd()
        super().start()
        common = [f"--kubeconfig={self.admin}", "--leader-elect=false", "--secure-port=0"]
        self.run(server_programs() / "kube-controller-manager", *common, f"--controllers={_CONTROLLERS}")
        self.run(server_programs() / "kube-scheduler", *common)
        for name, handler in (("gvisor", "runsc"), ("mislabelled-gvisor", "runc"), ("absent", "absent")):
            kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
            self.create({**kind, "metadata": {"name": name}, "handler": handler})
        self._start_kubelet()

    def close_network(self) -> None:
        """Stands in for a network plugin that enforces the policy: no packet passes between pods."""
        Path("/proc/sys/net/bridge/bridge-nf-call-iptables").write_text("1")  # the jail's own
        subprocess.run(["iptables", "--policy", "FORWARD", "DROP"], check=True)

    def add_image(self, name: str, layers: Sequence[Path], *, is_pulled: bool = True, **config: object) -> None:
        """Imports an image. With `is_pulled`, it also gets the digest name that a pull would give it."""
        path = self.folder / "image.tar"
        with tarfile.open(path, "w") as archive:

            def add(place: str, data: bytes) -> None:
                entry = tarfile.TarInfo(place)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))

            def blob(kind: str, data: bytes) -> dict[str, Any]:
                add(f"blobs/sha256/{(digest := hashlib.sha256(data).hexdigest())}", data)
                return {
                    "mediaType": f"application/vnd.oci.image.{kind}",
                    "digest": f"sha256:{digest}",
                    "size": len(data),
                }

            parts = [blob("layer.v1.tar", layer.read_bytes()) for layer in layers]
            root = {"type": "layers", "diff_ids": [part["digest"] for part in parts]}
            machine = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
            facts = {"architecture": machine, "os": "linux", "rootfs": root, "config": config}
            listing = {
                "schemaVersion": 2,
                "config": blob("config.v1+json", json.dumps(facts).encode()),
                "layers": parts,
            }
            manifest = blob("manifest.v1+json", json.dumps(listing).encode())
            names = [name, f"{name.rpartition(':')[0]}@{manifest['digest']}"] if is_pulled else [name]
            entries = [{**manifest, "annotations": {"io.containerd.image.name": alias}} for alias in names]
            add("index.json", json.dumps({"schemaVersion": 2, "manifests": entries}).encode())
            add("oci-layout", b'{"imageLayoutVersion": "1.0.0"}')
        subprocess.run(
            ["ctr", "--namespace", "k8s.io", "images", "import", path], check=True, stdout=subprocess.DEVNULL
        )
        path.unlink()

    def _start_containerd(self) -> None:
        bridge = {"type": "bridge", "bridge": "pods0", "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}
        self.write("cni/pods.conflist", {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
        self.write("as-runc", _AS_RUNC).chmod(0o755)
        self.run(
            "containerd",
            "--config",
            self.write("containerd.toml", _CONTAINERD.format(plugins=_PLUGINS, folder=self.folder)),
        )
        until(Path("/run/containerd/containerd.sock").exists, "containerd")
        with tarfile.open(self.folder / "pause.tar", "w", dereference=True) as archive:
            archive.add(shutil.which("catatonit") or "", "pause")
        self.add_image("localhost/pause:1", [self.folder / "pause.tar"], Entrypoint=["/pause", "-P"])

    def _start_kubelet(self) -> None:
        jail.check_inside()
        for name, value in _WANTED_SETTINGS.items():
            jail.mount("--bind", "-o", "ro", self.write(os.path.basename(name), f"{value}\n"), f"/proc/sys/{name}")
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": _NODE,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "volumePluginDir": str(self.folder / "volume-plugins"),
            "resolvConf": "",
            # The kubelet must not manage this machine's cgroups, firewall or free space.
            "featureGates": {"KubeletInUserNamespace": True},
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
        config = self.write("kubelet.json", settings)
        self.run(program("kubelet"), f"--config={config}", f"--kubeconfig={self.admin}", f"--node-ip={_NODE}")

        def is_ready() -> bool:
            conditions = [
                condition
                for node in self.call("GET", "/api/v1/nodes")["items"]
                for condition in node["status"]["conditions"]
            ]
            return any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)

        until(is_ready, "the node")
        # The controller that would lift its taint is not running.
        self.call("PATCH", f"/api/v1/nodes/{socket.gethostname()}", {"spec": {"taints": None}})
