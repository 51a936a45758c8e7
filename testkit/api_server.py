"""A real kube-apiserver and etcd on loopback, set up by deploy/kubernetes/boxes.yaml. Nothing here runs a pod."""

import json
import secrets
import ssl
import subprocess
import time
import urllib.error
import urllib.request

import yaml

from testkit.storage_support import free_ports, program
from testkit.support import ROOT

NAMESPACE = "evalplane-boxes"


def server_programs():
    return program("kube-apiserver").parent


def until(is_done, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := is_done()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(0.2)
    return result


def resource_path(kind, version="v1", namespace=NAMESPACE):
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{f'/namespaces/{namespace}' if namespace else ''}/{kind}"


class ApiServer:
    def __init__(self, folder):
        self.folder = folder
        self.port, *self._etcd_ports = free_ports(3)
        self.admin = folder / "admin.kubeconfig"
        self.kubeconfig = folder / "evalplane.kubeconfig"  # with no more rights than deploy/ grants
        self._token, self._certificate = secrets.token_hex(16), folder / "certificates" / "apiserver.crt"
        self._daemons = []

    def start(self):
        self.folder.mkdir(exist_ok=True)
        subprocess.run(["openssl", "genrsa", "-out", self.folder / "accounts.key"], check=True, capture_output=True)
        self.write("tokens.csv", f"{self._token},admin,1,system:masters\n")
        self._write_kubeconfig(self.admin, {"token": self._token})
        etcd, peers = (f"http://127.0.0.1:{port}" for port in self._etcd_ports)
        flags = (
            f"--unsafe-no-fsync --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peers}"
        )
        self.run(server_programs() / "etcd", *flags.split())
        flags = f"""--etcd-servers={etcd} --cert-dir=certificates --bind-address=127.0.0.1 --secure-port={self.port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
            --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer=evalplane
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
            --kubelet-preferred-address-types=InternalIP"""
        self.run(server_programs() / "kube-apiserver", *flags.split())
        until(self._is_ready, "the API server")
        for name in ("namespace.yaml", "boxes.yaml"):
            for described in yaml.safe_load_all((ROOT / "deploy" / "kubernetes" / name).read_text()):
                self.create(described)
        self.log_in()
        # A credential plugin, as cloud providers use.
        plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "cat", "interactiveMode": "Never"}
        self._write_kubeconfig(self.kubeconfig, {"exec": {**plugin, "args": [str(self.folder / "credential.json")]}})

    def stop(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def log_in(self, token=None):
        path = resource_path("serviceaccounts/evalplane/token", namespace="evalplane")
        token = token or self.call("POST", path, {"spec": {}})["status"]["token"]
        answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": token}}
        self.write("credential.json", answer)

    def call(self, method, path, body=None):
        """Sends a request as the cluster's administrator."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = urllib.request.Request(
            f"https://127.0.0.1:{self.port}{path}", body and json.dumps(body).encode(), headers, method=method
        )
        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._certificate))
        try:
            with urllib.request.build_opener(trust, urllib.request.ProxyHandler({})).open(
                request, timeout=60
            ) as response:
                return json.load(response) if "json" in response.headers["Content-Type"] else response.read()
        except urllib.error.HTTPError as error:
            raise OSError(f"{method} {path}: {error.read().decode()}") from None

    def create(self, described, query=""):
        kind = described["kind"].lower().replace("policy", "policie").replace("class", "classe") + "s"
        return self.call(
            "POST",
            resource_path(kind, described["apiVersion"], described["metadata"].get("namespace")) + query,
            described,
        )

    def names(self, kind):
        return {item["metadata"]["name"] for item in self.all(kind)}

    def all(self, kind):
        return self.call("GET", resource_path(kind, "batch/v1" if kind == "jobs" else "v1"))["items"]

    def admit_only(self, level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        self.call("PATCH", f"/api/v1/namespaces/{NAMESPACE}", {"metadata": {"labels": labels}})

    def run(self, program, *arguments):
        with (self.folder / f"{str(program).rpartition('/')[2]}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._daemons.append(subprocess.Popen([program, *arguments], cwd=self.folder, **streams))

    def write(self, name, content):
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return self.folder / name

    def _is_ready(self):
        assert all(daemon.poll() is None for daemon in self._daemons), f"a server ended: see {self.folder}"
        try:
            return self.call("GET", "/readyz")
        except OSError:
            return False

    def _write_kubeconfig(self, path, user):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self._certificate)}
        parts = {"cluster": cluster, "user": user, "context": {"cluster": "own", "user": "own"}}
        listed = {f"{part}s": [{"name": "own", part: value}] for part, value in parts.items()}
        self.write(path.name, {"apiVersion": "v1", "kind": "Config", "current-context": "own", **listed})
