"""Downloads, settings, the state folder and the package."""

import gzip
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import psutil
import pytest

from evalplane.app import downloads
from evalplane.app.settings import Settings
from evalplane.app.stack.embedded import EmbeddedStack
from evalplane.app.stack.programs import Programs
from evalplane.app.stack.servers import Daemon, Postgres
from evalplane.domain.datasets import Download
from evalplane.domain.errors import BadInput, StopRun
from evalplane.reports.schemas import schema_files
from evalplane.sandbox.host import is_known_dead, process_identity, usable_cores
from evalplane.server.api import openapi_text
from testkit import multipl_e
from testkit.fork_server import without_coverage
from testkit.storage_support import new_database
from testkit.suites import scores
from testkit.support import DOUBLE, EVALPLANE, ROOT, Workspace, finish, server_process, serving, start, task_row

USER_ID = 54321  # whom root acts as


@pytest.fixture
def mirror(tmp_path):
    (tmp_path / "served").mkdir()
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as url:
        yield url, tmp_path / "served"


def test_a_dataset_is_downloaded_once_and_checked_each_time(mirror, tmp_path):
    url, served = mirror
    download = Download(f"{url}/tasks.jsonl.gz", hashlib.sha256(b"rows").hexdigest())
    online, offline = Settings(cache=tmp_path), Settings(cache=tmp_path, offline=True)
    with pytest.raises(StopRun, match="offline run"):
        downloads.fetch(offline, download)
    with pytest.raises(StopRun, match=r"could not download tasks\.jsonl\.gz: File not found"):
        downloads.fetch(online, download)
    (served / "tasks.jsonl.gz").write_bytes(gzip.compress(b"other rows"))
    with pytest.raises(StopRun, match="does not have SHA-256"):
        downloads.fetch(online, download)
    with pytest.raises(BadInput, match="should have SHA-256"):
        downloads.fetch(online, download, served / "tasks.jsonl.gz")
    assert os.listdir(tmp_path / "datasets") == []

    (served / "tasks.jsonl.gz").write_bytes(gzip.compress(b"rows"))
    path = downloads.fetch(online, download)
    assert downloads.fetch(offline, download) == path
    path.write_text("harmed")
    assert gzip.decompress(downloads.fetch(online, download).read_bytes()) == b"rows"


@pytest.mark.long
def test_fetch_then_an_offline_run_from_an_empty_cache(data, tier, mirror, here):
    url, served = mirror
    shutil.copy(data / "evalplus/HumanEvalPlus.jsonl.gz", served)
    place = {"EVALPLANE_CACHE": str(here.path / "cache"), "home": here.path / "home"}
    job = ["run", "humaneval+", "--solver", "reference", "-n", "2", "--offline", "--json"]
    assert "evalplane fetch" in finish(start(*job, **place)).err
    assert finish(start("fetch", "humaneval+", EVALPLANE_DATASET_MIRROR=url, **place)).code == 0
    report = finish(start(*job, **place)).json
    assert (report["counts"], report["dataset_version"]) == ({"passed": 2}, "v0.1.10")
    shutil.rmtree(here.path / "cache")


def test_programs_that_cannot_be_installed(mirror, tmp_path):
    with pytest.raises(StopRun, match="lacks bubblewrap, and this is an offline run"):
        Programs(Settings(cache=tmp_path, offline=True)).bubblewrap()
    with pytest.raises(StopRun, match=r"(?s)could not install bubblewrap.*EVALPLANE_CONDA_CHANNEL"):
        Programs(Settings(cache=tmp_path, conda_channel=mirror[0])).bubblewrap()
    with pytest.raises(BadInput, match="EVALPLANE_MINIO"):
        Programs(Settings(minio=tmp_path / "missing")).minio()


def test_an_install_from_a_silent_mirror_ends(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        request = {
            "channel": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "scratch": str(tmp_path),
            "environments": {str(tmp_path / "prefix"): ["bubblewrap"]},
            "seconds": 1,
        }
        command = [sys.executable, "-m", "evalplane.app.stack.conda"]
        done = subprocess.run(
            command, input=json.dumps(request), capture_output=True, text=True, timeout=60, check=False
        )
    assert done.returncode == 1 and "127.0.0.1" in done.stderr


@pytest.mark.parametrize("content", [None, "", "[]", "null", "{}", '{"format_version": 1, "minio": {"port": 1}}'])
def test_a_lost_or_damaged_state_file_is_named(command, here, programs, monkeypatch, content):
    (here.path / "home/postgresql/data").mkdir(parents=True)
    if content is not None:
        (here.path / "home/stack.json").write_text(content)
    monkeypatch.setenv("EVALPLANE_HOME", str(here.path / "home"))
    assert "stack.json is missing or damaged" in command("runs").err


def test_the_last_one_out_stops_every_server_and_waits_for_a_recovery(here, programs, monkeypatch):
    home = here.path / "home"
    both, single = (
        EmbeddedStack(settings, Programs(settings))
        for settings in (Settings(home=home), Settings(home=home, s3_bucket="own", s3_endpoint="http://127.0.0.1:9"))
    )
    is_ready, asked = Postgres.is_ready, []
    monkeypatch.setattr("evalplane.app.stack.embedded._START_SECONDS", 0.01)
    monkeypatch.setattr(Postgres, "is_recovering", lambda _: asked.append(True) or True)
    monkeypatch.setattr(Postgres, "is_ready", lambda *given: len(asked) > 3 and is_ready(*given))
    try:
        both.join(), single.join(), single.wait_until_ready()
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[both._membership]):  # as a fork would have it
            both.leave(), single.leave()
        assert [Daemon(name, home).is_alive() for name in ("minio", "postgresql")] == [False, False]
    finally:
        single.leave(), both.leave()


def test_the_users_own_database_and_bucket_replace_the_embedded_ones(cli, here, storage, monkeypatch):
    bucket = storage.address.bucket
    monkeypatch.setenv("EVALPLANE_HOME", str(here.path / "home"))
    monkeypatch.setenv("EVALPLANE_DATABASE_URL", new_database(storage.address.database_url))
    monkeypatch.setenv("EVALPLANE_S3_ENDPOINT", bucket.endpoint)
    monkeypatch.setenv("EVALPLANE_S3_BUCKET", "our-own")
    monkeypatch.setenv("EVALPLANE_S3_ACCESS_KEY", bucket.access_key)
    monkeypatch.setenv("EVALPLANE_S3_SECRET_KEY", bucket.secret_key)
    assert cli(*here.job([DOUBLE]), "--json").json["counts"] == {"passed": 1}
    assert list(storage.objects.client.list_objects("our-own", recursive=True))
    assert not (here.path / "home").exists()

    monkeypatch.setenv("EVALPLANE_S3_SECRET_KEY", "hunter2-hunter2")
    assert "refuses bucket our-own" in cli("runs").err
    for url, cause in [
        (storage.address.database_url.replace("evalplane:", "evalplane:hunter2"), "password authentication failed"),
        ("postgres hunter2", "should look like postgresql://"),
    ]:
        monkeypatch.setenv("EVALPLANE_DATABASE_URL", url)
        message = cli("runs").err
        assert (cause in message, "hunter2" in message) == (True, False)


def test_a_user_who_is_not_in_passwd_gets_a_database(here, programs, tier):
    nameless = [programs.bubblewrap(), "--dev-bind", "/", "/", "--unshare-user", "--uid", "1234567", "--gid", "7654321"]
    environment = {name: value for name, value in without_coverage(os.environ).items() if name != "HOME"}

    def runs(**settings):
        return subprocess.run(
            [*nameless, *EVALPLANE, "runs"], env=environment | settings, capture_output=True, text=True, check=False
        )

    assert "has no home folder" in runs(EVALPLANE_CACHE="", XDG_CACHE_HOME="").stderr
    done = runs(EVALPLANE_HOME=str(here.path / "a home"), EVALPLANE_CACHE=str(Settings().cache))
    assert "No runs yet" in done.stdout, done.stderr


def test_the_servers_listen_on_loopback_and_their_passwords_are_private(storage, home):
    for name in ("postgresql", "minio"):
        process = server_process(home, name)
        listening = {
            connection.laddr.ip for connection in process.net_connections() if connection.status == psutil.CONN_LISTEN
        }
        assert (listening - {"::1"}, 0 in process.uids()) == ({"127.0.0.1"}, False)
    assert (home / "stack.json").stat().st_mode & 0o077 == 0


def test_a_state_folder_belongs_to_one_host_and_moves_off_a_taken_port(command, here, programs, monkeypatch):
    home = here.path / "a home with spaces"
    monkeypatch.setenv("EVALPLANE_HOME", str(home))
    assert "No runs yet" in command("runs").out
    with socket.create_server(("127.0.0.1", json.loads((home / "stack.json").read_text())["postgresql"]["port"])):
        assert command("runs").code == 0
    (home / "postgresql/data/PG_VERSION").write_text("9.0")
    assert "incompatible" in command("runs").err
    (home / "host").write_text("node-17")
    assert "belongs to the host node-17" in command("runs").err


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("4:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path, tmp_path / "membership") == cores


def test_only_a_process_that_can_be_seen_is_known_dead():
    ask = "from evalplane.sandbox.host import process_identity; print(process_identity())"
    ended = subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
    assert [is_known_dead(identity) for identity in (ended, process_identity(), "x" + ended)] == [True, False, False]


def test_the_exported_schemas_are_current():
    exported = {path.name: path.read_text() for path in (ROOT / "schemas").iterdir()}
    assert exported == {**schema_files(), "openapi.json": openapi_text()}, "run: make schemas"


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_a_user_who_is_not_root_installs_a_wheel_or_a_git_url_and_runs_a_suite(cli, endpoint):
    """The user has an environment of their own with only the declared dependencies. The cache of programs is shared."""
    cpp = multipl_e.EXAMPLES["cpp"]
    endpoint.answer = lambda seen: {"content": f"```\n{cpp.reply if 'C++' in seen.text else DOUBLE}\n```"}
    user = {} if os.geteuid() else {"user": USER_ID, "group": USER_ID, "extra_groups": []}
    with tempfile.TemporaryDirectory() as name:  # Other users cannot enter pytest's folders.
        home = Workspace(Path(name))
        environment = {key: value for key, value in without_coverage(os.environ).items() if "EVALPLANE" not in key}
        environment |= {"HOME": name, "EVALPLANE_CACHE": str(Settings().cache)}

        def run(*command):
            limited = ["timeout", "--signal=KILL", "600", *command]  # This ends the command's children too.
            done = subprocess.run(limited, cwd=name, env=environment, capture_output=True, check=False, **user)
            assert done.returncode == 0, done.stderr.decode()
            return done.stdout.decode()

        datasets = {"humaneval+": task_row(), "multipl-e": multipl_e.task_row("cpp")}
        columns = {key: {"dataset": home.jsonl(f"{key}.jsonl", [row]).name} for key, row in datasets.items()}
        (home.path / "suite.json").write_text(json.dumps({"tasksets": columns}))
        assert cli("suite", "run", home.path / "suite.json", *endpoint.flags, "--dry-run").code == 0  # fills the cache
        shutil.copytree(ROOT / "evalplane", home.path / "source/evalplane")
        for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / file, home.path / "source")
        if user:
            subprocess.run(["chown", "-R", f"{USER_ID}:{USER_ID}", name], check=True)
        # A new repository, since pip's partial clone of a shallow one, as CI may have, starts fetches without end.
        for words in (["init"], ["add", "--all"], ["commit", "--message=Source"]):
            run("git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost", *words)
        run(sys.executable, "-m", "venv", "venv")
        run("venv/bin/pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./source")
        for source in (*(home.path / "dist").glob("*.whl"), f"git+file://{name}/source"):
            run("venv/bin/pip", "install", "--no-compile", "--no-cache-dir", source)
            assert run("venv/bin/python", "-c", "import evalplane; print(evalplane.__file__)").startswith(name)
            table, report = (
                json.loads(run("venv/bin/evalplane", *words, "--no-cache", "--json"))
                for words in (["suite", "run", "suite.json", *endpoint.flags, "--fresh"], ["run", "starter"])
            )
            assert (scores(table), report["counts"]["passed"]) == ({"scripted": [1, 1, 1]}, 10)
            run("venv/bin/pip", "uninstall", "--yes", "evalplane")
