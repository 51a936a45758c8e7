"""Storage scenarios that `run_scenario` runs inside a network namespace with no route out."""

import base64
import contextlib
import errno
import fcntl
import hashlib
import json
import os
import pickle
import secrets
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from unittest import mock

import pytest
from Crypto.Hash import SHA256
from Crypto.PublicKey import RSA
from Crypto.Signature import pkcs1_15
from minio.credentials import AssumeRoleProvider

from evalplane.app.backends import open_storage
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from evalplane.control_plane import aws
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import shared_results
from evalplane.domain.errors import StopRun, StorageDown
from testkit.storage_support import free_ports, server
from testkit.support import serving

ROOT_KEYS = "tester", secrets.token_hex(12)


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Cloud(BaseHTTPRequestHandler):
    """An OpenID provider for MinIO's STS, and a stand-in for the metadata service."""

    key, asked, temporary = RSA.generate(1024), [], None

    def do_GET(self):
        self.asked.append(self.path)
        here = f"http://{self.headers['Host']}"
        public = {"kty": "RSA", "kid": "one", "alg": "RS256", "n": encoded(self.key.n.to_bytes(128)), "e": "AQAB"}
        pages = {"/openid": {"issuer": here, "jwks_uri": f"{here}/keys"}, "/keys": {"keys": [public]}}
        if self.path.endswith(("/role", "/task")):
            names = {"AccessKeyId": "access_key", "SecretAccessKey": "secret_key", "Token": "session_token"}
            pages[self.path] = {name: getattr(self.temporary, field) for name, field in names.items()}
            pages[self.path]["Expiration"] = f"{self.temporary.expiration.isoformat()}Z"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(pages[self.path]).encode() if self.path in pages else b"role")

    do_PUT = do_GET

    @classmethod
    def identity(cls, seconds):
        claims = {"sub": "pod", "aud": "evalplane", "exp": int(time.time()) + seconds}
        signed = ".".join(encoded(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "one"}, claims))
        return f"{signed}.{encoded(pkcs1_15.new(cls.key).sign(SHA256.new(signed.encode())))}"


@contextlib.contextmanager
def as_a_worker(**environment):
    """Opens the storage as a worker does, from its address alone."""
    with mock.patch.dict(os.environ, environment), open_storage(Settings()) as storage:
        sent = pickle.dumps(storage.address)
        assert not storage.address.bucket.access_key and ROOT_KEYS[1].encode() not in sent
        with contextlib.closing(Storage(pickle.loads(sent))) as copy:
            yield copy


def can_write(storage):
    content = secrets.token_bytes(8)
    storage.objects.write("probe", content)
    return storage.objects.read("probe") == content


def aws_credentials():
    (port,), home = free_ports(1), Path.cwd()
    endpoint = f"http://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        cloud = stack.enter_context(serving(Cloud))
        minio = {"MINIO_ROOT_USER": ROOT_KEYS[0], "MINIO_ROOT_PASSWORD": ROOT_KEYS[1], "MINIO_SITE_REGION": "eu-west-3"}
        minio |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        openid = {"CONFIG_URL": f"{cloud}/openid", "CLIENT_ID": "evalplane", "ROLE_POLICY": "readwrite"}
        minio |= {f"MINIO_IDENTITY_OPENID_{name}": value for name, value in openid.items()}
        command = [Programs(Settings()).minio(), "server", f"--address=127.0.0.1:{port}", "{folder}/data"]
        stack.enter_context(server(command, port, environment=minio))

        keys = {"AWS_ACCESS_KEY_ID": ROOT_KEYS[0], "AWS_SECRET_ACCESS_KEY": ROOT_KEYS[1]}
        os.environ.update(HOME=str(home), AWS_EC2_METADATA_SERVICE_ENDPOINT=cloud, AWS_DEFAULTS_MODE="auto")
        assert aws.locate(None, "eu-west-3") == ("https://s3.eu-west-3.amazonaws.com", "eu-west-3")
        located = {"AWS_ENDPOINT_URL": endpoint, "AWS_REGION": "eu-west-3"}
        with mock.patch.dict(os.environ, keys | located):
            embedded = stack.enter_context(open_storage(Settings()))
        assert embedded.address.bucket.endpoint != endpoint, "AWS's variables alone chose a bucket"
        os.environ.update(EVALPLANE_DATABASE_URL=embedded.address.database_url, EVALPLANE_S3_BUCKET="ours")

        with as_a_worker(**keys, **located) as storage:
            assert can_write(storage)
        sts = AssumeRoleProvider(
            sts_endpoint=endpoint, access_key=ROOT_KEYS[0], secret_key=ROOT_KEYS[1], region="eu-west-3"
        )
        Cloud.temporary = session = sts.retrieve()
        keys = {"AWS_ACCESS_KEY_ID": session.access_key, "AWS_SECRET_ACCESS_KEY": session.secret_key}
        with as_a_worker(**keys, **located, AWS_SESSION_TOKEN=session.session_token) as storage:
            assert can_write(storage)

        (home / ".aws").mkdir()
        (home / ".aws/config").write_text(f"[profile evals]\nregion = eu-west-3\nendpoint_url = {endpoint}\n")
        (home / ".aws/credentials").write_text(
            "[evals]\naws_access_key_id = {}\naws_secret_access_key = {}\n".format(*ROOT_KEYS)
        )
        with as_a_worker(AWS_PROFILE="evals") as storage:
            assert can_write(storage)
        with pytest.raises(StopRun, match=r"profile \(other\) could not be found"), as_a_worker(AWS_PROFILE="other"):
            pass

        role = f"arn:minio:iam:eu-west-3::role/{encoded(hashlib.sha1(b'evalplane').digest())}"
        (home / "token").write_text(Cloud.identity(3))
        with as_a_worker(**located, AWS_ROLE_ARN=role, AWS_WEB_IDENTITY_TOKEN_FILE=str(home / "token")) as storage:
            assert can_write(storage)
            (home / "token").write_text(Cloud.identity(3600))
            time.sleep(3)
            assert can_write(storage), "the first credentials have run out by now"
        unreachable = {"AWS_ENDPOINT_URL_STS": f"http://127.0.0.1:{free_ports(1)[0]}", "AWS_ROLE_ARN": role}
        with mock.patch.dict(os.environ, unreachable, AWS_WEB_IDENTITY_TOKEN_FILE=str(home / "token")):
            waiting = Storage(storage.address)
            waiting.patience.seconds = 0
            with pytest.raises(StorageDown, match="no credentials"):
                can_write(waiting)

        for platform in ({}, {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{cloud}/task"}):
            with pytest.raises(StopRun, match="EVALPLANE_S3_INSTANCE_ROLE=1"), as_a_worker(**located, **platform):
                pass
        assert set(Cloud.asked) == {"/openid", "/keys"}
        for platform in ({}, {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{cloud}/task"}):
            with as_a_worker(**located, **platform, EVALPLANE_S3_INSTANCE_ROLE="1") as storage:
                assert can_write(storage)
            assert Cloud.asked[-1].endswith("/task" if platform else "/role")


def full_disk():
    settings, content = Settings(), secrets.token_bytes(20 << 20)
    assert os.path.ismount(settings.home)
    Path("large").write_bytes(content)
    with open_storage(settings) as storage, ThreadPoolExecutor() as threads:
        shared_results.read_or_reserve(storage.database, "key", "task", 0)
        with pytest.raises(OSError) as full, (settings.home / "filler").open("wb", buffering=0) as filler:
            for _ in range(300):
                filler.write(bytes(1 << 20))
        assert full.value.errno == errno.ENOSPC
        writes = [
            lambda: storage.objects.write("pack", content[:5000]),
            lambda: storage.objects.write_file("file", Path("large")),
            lambda: shared_results.fill(storage.database, "key", content, 1.0),
        ]
        storage.patience.seconds = 0
        for write in writes:
            with pytest.raises(StorageDown, match=r"(?i)StorageFull|no space left"):
                write()
        storage.patience.seconds = 60
        assert [storage.objects.read(key) for key in ("pack", "file")] == [None, None]
        waiting = [threads.submit(write) for write in writes]
        assert not wait(waiting, 0.5).done
        (settings.home / "filler").unlink()
        for write in waiting:
            write.result()
        assert [storage.objects.read(key) for key in ("pack", "file")] == [content[:5000], content]
        assert shared_results.read_or_reserve(storage.database, "key", "task", 0) == content


def set_loopback(*, up):
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", up))  # SIOCSIFFLAGS


def partition():
    """Too slow for the tests. Prints how long a caller that does not retry takes to notice the partition."""
    with open_storage(Settings()) as patient, ThreadPoolExecutor() as threads:
        hasty = Storage(patient.address)
        hasty.prepare(0)
        hasty.patience.seconds = 0

        def query(storage):
            return storage.database.run(lambda connection: connection.execute("SELECT pg_sleep(2)").rowcount)

        def seconds_to_notice(action):
            with pytest.raises(StorageDown):
                action(hasty)
            return round(time.monotonic() - cut_at, 1)

        noticing, waiting = [threads.submit(seconds_to_notice, query)], [threads.submit(query, patient)]
        time.sleep(1)  # The server has the queries by now, so nothing is left to send again.
        cut_at = time.monotonic()
        set_loopback(up=False)
        noticing.append(threads.submit(seconds_to_notice, can_write))
        waiting.append(threads.submit(can_write, patient))
        time.sleep(40)
        assert [future.done() for future in noticing + waiting] == [True, True, False, False]
        set_loopback(up=True)
        assert all(future.result() for future in waiting)
        print(json.dumps([future.result() for future in noticing]))


if __name__ == "__main__":
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "this network has a route out"
    globals()[sys.argv[1]]()
