"""Downloads from a scripted Hub.

What it answers follows huggingface_hub 2.8.0: `_http_backoff_base` and `parse_ratelimit_headers` in utils/_http.py
(the statuses that are retried, `Retry-After`, `RateLimit`), `ENDPOINT` in constants.py, `_clean_token` in
utils/_auth.py, and file_download.py, which keeps the token on the Hub's own redirects and drops it for a CDN.
"""

import hashlib
import logging
import time
from contextlib import contextmanager
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from evalplane.adapters.livecodebench import releases
from evalplane.app import downloads, http_download
from evalplane.app.settings import Settings
from evalplane.domain.datasets import Download
from evalplane.domain.errors import BadInput, StopRun
from testkit.contests import lcb_row
from testkit.support import serving

CONTENT = bytes(range(250)) * 40
PATH = "/datasets/team/data/resolve/main/test.jsonl"
DOWNLOAD = Download(f"https://huggingface.co{PATH}", hashlib.sha256(CONTENT).hexdigest())
TOKEN = "hf_secret"


@contextmanager
def scripted(*replies, piece=10_000):
    """Gives these statuses and headers in turn, and then the file, up to `piece` bytes a request."""
    waiting, requests = list(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            requests.append((self.path, self.headers.get("Authorization"), start))
            status, headers = waiting.pop(0) if waiting else (206 if start else 200, None)
            self.send_response(status)
            for name, value in ({"Content-Length": len(CONTENT) - start} if headers is None else headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(CONTENT[start : start + piece] if headers is None else b"")

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        yield url, requests


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    waited = []
    monkeypatch.setattr(http_download, "time", SimpleNamespace(sleep=waited.append))
    return waited


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    def from_hub(endpoint, download=DOWNLOAD, **settings):
        monkeypatch.setenv("HF_ENDPOINT", f"{endpoint}/")
        return downloads.fetch(Settings(cache=tmp_path, **settings), download).read_bytes()

    return from_hub


def test_it_backs_off_and_then_gives_up(fetch, waits):
    with scripted(*[(status, {}) for status in (408, 429, 500, 502, 503, 504)]) as (hub, requests):
        with pytest.raises(StopRun, match=r"test\.jsonl: Gateway Timeout \(HTTP 504\)"):
            fetch(hub)
        assert ([int(seconds) for seconds in waits], len(requests)) == ([0, 1, 2, 4, 8], 6)
        assert fetch(hub) == CONTENT


def test_it_waits_as_long_as_the_server_asks(fetch, waits):
    replies = [
        (429, {"Retry-After": 30}),
        (429, {"RateLimit": '"resolvers";r=0;t=55'}),
        (503, {"Retry-After": formatdate(time.time() + 600, usegmt=True)}),
        (503, {"Retry-After": "soon", "RateLimit": '"resolvers";r=10;t=55'}),
    ]
    with scripted(*replies) as (hub, _):
        assert fetch(hub) == CONTENT
    assert (waits[:2], 500 < waits[2] <= 600, int(waits[3])) == ([30, 56], True, 4)


@pytest.mark.parametrize(
    ("reply", "message"),
    [((401, {}), "HF_TOKEN"), ((404, {}), "HTTP 404"), ((429, {"Retry-After": 7200}), "a wait of 120 minutes")],
)
def test_what_waiting_cannot_mend_fails_at_once(fetch, waits, reply, message):
    with scripted(reply) as (hub, requests), pytest.raises(StopRun, match=message):
        fetch(hub)
    assert (waits, len(requests)) == ([], 1)


def test_a_download_that_keeps_breaking_off_goes_on_where_it_was(fetch):
    with scripted(piece=1000) as (hub, requests):
        assert fetch(hub) == CONTENT
    assert [start for *_, start in requests] == list(range(0, 10_000, 1000))


def test_the_next_command_takes_up_what_has_arrived(fetch):
    with scripted((200, None), (404, {}), piece=6000) as (hub, requests):
        with pytest.raises(StopRun):
            fetch(hub)
        assert fetch(hub) == CONTENT
    assert [start for *_, start in requests] == [0, 6000, 6000]


def test_the_token_goes_to_the_hub_alone_and_is_never_recorded(fetch, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\r\n")
    caplog.set_level(logging.INFO)
    with scripted() as (cdn, at_cdn):
        replies = [(429, {}), (307, {"Location": "/api/resolve-cache/x"}), (302, {"Location": f"{cdn}/blob?sig=1"})]
        with scripted(*replies) as (hub, at_hub):
            assert fetch(hub) == CONTENT
    assert at_hub == [(path, f"Bearer {TOKEN}", 0) for path in (PATH, PATH, "/api/resolve-cache/x")]
    assert at_cdn == [("/blob?sig=1", None, 0)]
    assert "Check HF_TOKEN" in caplog.text and TOKEN not in caplog.text
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_mirror_or_another_site_gets_no_token(fetch, monkeypatch, is_mirror):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with scripted() as (hub, at_hub), scripted() as (other, requests):
        if is_mirror:
            fetch(hub, dataset_mirror=other)
        else:
            fetch(hub, replace(DOWNLOAD, url=f"{other}/test.jsonl"))
    assert (at_hub, requests) == ([], [("/test.jsonl", None, 0)])


@pytest.mark.parametrize(
    ("endpoint", "token", "name"),
    [("http://127.0.0.1:1", f"{TOKEN}\nx", "HF_TOKEN"), (f"http://me:{TOKEN}@127.0.0.1:1", "", "HF_ENDPOINT")],
)
def test_a_bad_variable_is_named_and_not_quoted(fetch, monkeypatch, endpoint, token, name):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(BadInput, match=name) as raised:
        fetch(endpoint)
    assert TOKEN not in str(raised.value)


def test_fetch_with_a_copy_uses_no_network(command, here, monkeypatch):
    copies = [here.jsonl(file.name, [lcb_row(file.name)]) for file in releases.FILES]
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in copies]
    files = [replace(file, sha256=digest) for file, digest in zip(releases.FILES, digests, strict=True)]
    monkeypatch.setattr(releases, "FILES", files)
    monkeypatch.setenv("EVALPLANE_CACHE", str(here.path / "cache"))
    with scripted() as (url, requests):
        for name in ("HF_ENDPOINT", "EVALPLANE_CONDA_CHANNEL"):
            monkeypatch.setenv(name, url)
        first = command("fetch", "livecodebench", "--dataset", copies[-1].rename("renamed.jsonl"))
        rest = command("fetch", "livecodebench", "--dataset", here.path, "--json")
    assert (first.code, rest.code, requests) == (0, 0, [])
    assert f"still lacks {', '.join(file.name for file in files[:-1])}, postgresql" in first.out
    assert rest.json["missing"] == rest.json["programs"]
