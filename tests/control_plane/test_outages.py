"""Connections that break at the worst moment."""

import errno
import io
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest

from evalplane.control_plane.bucket import Bucket, Objects
from evalplane.control_plane.store import runs
from evalplane.control_plane.store.database import Database
from evalplane.domain.errors import StopRun, StorageDown
from evalplane.domain.failures import OutageTimer
from testkit.storage_support import Relay, execute, new_prefix, new_role, opened, starter_plan, submit, with_login
from testkit.support import serving

MARK = b"<the middle>"


def cut_once(relay, mark):
    cuts = []
    relay.cut = lambda data: mark in data and not cuts and not cuts.append(mark)
    return cuts


@pytest.mark.parametrize("size", [1 << 20, 17 << 20], ids=["whole", "in parts"])
def test_half_an_object_is_neither_kept_nor_read(storage, tmp_path, size):
    content = secrets.token_bytes(size - 200_000) + MARK * 2 + secrets.token_bytes(200_000)
    (tmp_path / "file").write_bytes(content)
    bucket, patience = new_prefix(storage.address.bucket), OutageTimer(0)
    with closing(Relay(urlsplit(bucket.endpoint).port)) as relay:
        objects = Objects(replace(bucket, endpoint=f"http://127.0.0.1:{relay.port}"), patience)
        cut_once(relay, MARK)
        with pytest.raises(StorageDown):
            objects.write_file("key", tmp_path / "file")
        assert objects.read("key") is None
        patience.seconds, read = 30, io.BytesIO()
        for step in (lambda: objects.write_file("key", tmp_path / "file"), lambda: objects.read_into("key", read)):
            cuts = cut_once(relay, MARK)
            step()
            assert cuts
        assert read.getvalue() == content


def test_a_full_disk_on_this_machine_is_no_outage_of_the_store(storage):
    objects = Objects(new_prefix(storage.address.bucket), OutageTimer(0))
    objects.write("key", b"content")

    class Full(io.BytesIO):
        def flush(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(StopRun, match=r"temporary folder .*No space left") as stop:
        objects.read_into("key", Full())
    assert not isinstance(stop.value, StorageDown)


@pytest.mark.parametrize(("status", "is_waited_out"), [(413, False), (403, False), (404, True), (502, True)])
def test_a_refusal_by_a_proxy_before_the_store_is_not_waited_out(status, is_waited_out):
    class Proxy(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(status)

    with serving(Proxy) as url, pytest.raises(StopRun, match=str(status)) as stop:
        Objects(Bucket(url, "bucket", "access", "secret"), OutageTimer(0)).write("key", b"content")
    assert isinstance(stop.value, StorageDown) == is_waited_out


def test_an_admission_is_repeated_after_a_cut(storage):
    url = storage.address.database_url
    with (
        closing(Relay(urlsplit(url).port)) as relay,
        opened(with_login(url, port=relay.port), storage.address.bucket) as far,
    ):
        for mark in (b"INSERT INTO holds", b"COPY trials", b"COPY 18", b"DELETE FROM holds"):
            cuts = cut_once(relay, mark)
            run_id = submit(far, starter_plan())
            assert (cuts, len(runs.tasks(storage.database, run_id))) == ([mark], 6)
    assert not execute(url, "SELECT name FROM holds")


def test_a_database_that_is_read_only_for_a_while_is_waited_out(storage):
    admin, url = storage.address.database_url, new_role(storage.address.database_url)
    setting = f"ALTER ROLE {urlsplit(url).username} SET default_transaction_read_only ="
    execute(admin, f"{setting} on")
    with (
        closing(Database(with_login(url, port=urlsplit(url).port), OutageTimer(30))) as database,
        ThreadPoolExecutor() as thread,
    ):
        write = thread.submit(
            database.run, lambda connection: connection.execute("CREATE TEMP TABLE t () ON COMMIT DROP")
        )
        assert not wait([write], 0.2).done
        execute(admin, f"{setting} off")
        write.result()


def test_both_ends_give_up_on_a_silent_peer(storage):
    def time_outs(connection):
        with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as end:
            client = [
                end.getsockopt(socket.IPPROTO_TCP, name) for name in (socket.TCP_KEEPIDLE, socket.TCP_USER_TIMEOUT)
            ]
        return [*client, *connection.execute("SHOW idle_in_transaction_session_timeout").fetchone()]

    assert storage.database.run(time_outs) == [5, 15_000, "30s"]
    with closing(Database(f"{storage.address.database_url}&keepalives_idle=9", OutageTimer())) as database:
        assert database.run(time_outs)[0] == 9
