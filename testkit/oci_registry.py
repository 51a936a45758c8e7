"""An image registry on the loopback. It serves pulls, behind an anonymous token and an index, as Docker Hub does."""

import contextlib
import gzip
import hashlib
import json
import platform
import re
import socket
from http.server import BaseHTTPRequestHandler

from testkit.support import serving

_TYPE, _TOKEN = "application/vnd.oci.image.", "anonymous"
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _contents(root_tar, config):
    """An image's documents and its one layer, each with its type, by digest. The index also has the tag 1."""
    contents = {}

    def store(kind, value):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        contents[_digest(data)] = _TYPE + kind, data
        return {"mediaType": _TYPE + kind, "digest": _digest(data), "size": len(data)}

    def store_listing(kind, **fields):
        return store(kind, {"schemaVersion": 2, "mediaType": _TYPE + kind, **fields})

    own = {"os": "linux", "architecture": _ARCHITECTURE}
    files = {"type": "layers", "diff_ids": [_digest(root_tar)]}
    manifest = store_listing(
        "manifest.v1+json",
        config=store("config.v1+json", {**own, "config": config, "rootfs": files}),
        layers=[store("layer.v1.tar+gzip", gzip.compress(root_tar, 1, mtime=0))],
    )
    absent = {**manifest, "digest": "sha256:" + "0" * 64, "platform": {**own, "architecture": "s390x"}}
    index = store_listing("index.v1+json", manifests=[absent, {**manifest, "platform": own}])
    return {**contents, "1": contents[index["digest"]]}


@contextlib.contextmanager
def serve_images(find_image):
    """`find_image` returns a name's tar and configuration, or None. Yields the host and port."""
    images = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/token"):
                return self._send(200, json.dumps({"token": _TOKEN}).encode())
            if self.headers["Authorization"] != f"Bearer {_TOKEN}":
                challenge = f'Bearer realm="http://{self.headers["Host"]}/token",service="local"'
                return self._send(401, b"", {"WWW-Authenticate": challenge})
            name, version = re.fullmatch(r"/v2/([\w-]+)/\w+/(.+)", self.path).groups()
            if name not in images and (image := find_image(name)):
                images[name] = _contents(*image)
            if version not in images.get(name, ()):
                return self._send(404, b"")
            kind, data = images[name][version]
            return self._send(200, data, {"Content-Type": kind, "Docker-Content-Digest": _digest(data)})

        do_HEAD = do_GET

        def _send(self, status, body, headers=None):
            self.send_response(status)
            for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def handle(self):
            is_tls = self.request.recv(1, socket.MSG_PEEK) == b"\x16"  # A client tries it first, and waits for a reply.
            if not is_tls:
                super().handle()

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        yield url.removeprefix("http://")
