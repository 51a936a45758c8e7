"""server.toml, what a token may name, and what the server unpacks."""

import gzip
import io
import tarfile
from datetime import UTC, datetime

import pytest

from evalplane.adapters.harbor.dataset import load_dataset
from evalplane.client.uploads import open_upload
from evalplane.domain.datasets import Cache
from evalplane.domain.errors import BadInput, Forbidden
from evalplane.domain.runs import RunSpec
from evalplane.domain.service import RunChanges, RunRequest, Token
from evalplane.executor.pool_size import Size
from evalplane.server.config import AllowedEndpoint, load_config, parse_size
from evalplane.server.policy import Policy
from evalplane.server.upload_archives import extract
from testkit.agents import harbor_task

CONFIG = """\
tasksets = ["starter", "stdio"]

[[endpoints]]
name = "paid"
url = "https://models.example/v1"
api_key_env = "PAID_KEY"
requests_per_second = 5

[[endpoints]]
name = "ours"
url_pattern = "http://*.vllm.example:*/v1"

[admission]
high_priority = "admin"
"""


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "server.toml").write_text(CONFIG)
    fields = {"id": "0", "owner": "ci", "created_at": datetime.now(UTC), "revoked_at": None}
    return lambda role: Policy(load_config(tmp_path / "server.toml"), Token(role=role, **fields))


@pytest.mark.parametrize("save", [lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"), gzip.compress])
def test_a_config_as_people_save_it(tmp_path, save):
    (tmp_path / "plain").write_text(CONFIG)
    (tmp_path / "saved").write_bytes(save(CONFIG.encode()))
    assert load_config(tmp_path / "saved") == load_config(tmp_path / "plain")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name = "ours"', 'name = "o u r s"', "line 10: endpoints.name"),
        ("high_priority", "priority", "line 14: admission.priority is not a known key. Did you mean high_priority"),
        ('"stdio"', '"stdo"', "line 1: tasksets .*stdio"),
        ('name = "ours"', 'name = "paid"', "the same name"),
        ('name = "ours"', 'name = "ours"\nurl = "http://a"', "line 9: .*and not both"),
        ("https://models", "ftp://models", "line 5: endpoints.url should be a URL"),
        ("[admission]", "[admission", "not valid TOML.*line 13"),
        ("[admission]", '[workers]\nboxes = "8:2"\n[admission]', "line 14: workers.boxes should be a number"),
    ],
)
def test_a_bad_config_is_refused_with_its_line(tmp_path, old, new, message):
    (tmp_path / "server.toml").write_text(CONFIG.replace(old, new))
    with pytest.raises(BadInput, match=rf"server\.toml.*{message}"):
        load_config(tmp_path / "server.toml")


def test_pool_sizes():
    assert [parse_size(size) for size in (4, "4", "0:8", "2:")] == [Size(4, 4), Size(4, 4), Size(0, 8), Size(2, None)]
    for bad in (0, "0:0", "-1", "a", ":4", 1.5, True, "99999"):
        with pytest.raises(ValueError, match="should be a number"):
            parse_size(bad)


@pytest.mark.parametrize(
    ("pattern", "url", "fits"),
    [
        ("http://*.vllm.example:*/v1", "http://a-1.vllm.example:8000/v1", True),
        ("http://*.vllm.example:*/v1", "http://other.example/.vllm.example:8000/v1", False),
        ("http://*.vllm.example:*/v1", "http://a.b.vllm.example:8000/v1", False),
        ("http://*.vllm.example:*/v1", "http://a.vllm.example:8000/v1/../admin", False),
        ("http://*.vllm.example:*/v1", "https://a.vllm.example:8000/v1", False),
        ("http://*:8000/v1", "http://vllm:8000/v1", True),
        ("http://*:8000/v1", "http://12345:8000/v1", False),
        ("http://192.0.2.*:8000/v1", "http://192.0.2.17:8000/v1", True),
        ("http://192.0.2.*:8000/v1", "http://192.0.2.example:8000/v1", False),
        ("http://192.0.2.*:8000/v1", "http://192a0.2.1:8000/v1", False),
        ("https://gateway.example/*/v1/", "https://gateway.example/team/v1", True),
        ("https://gateway.example/*/v1", "https://gateway.example/../v1", False),
    ],
)
def test_a_star_stays_within_its_part_of_a_url(pattern, url, fits):
    assert AllowedEndpoint(name="a", url_pattern=pattern).covers(url) is fits


@pytest.mark.parametrize(
    "asked",
    [
        {"taskset": "humaneval+"},
        {"taskset": "os:system"},
        {"taskset": "harbor"},
        {"taskset": "py:own"},
        {"source": {"digest": "0" * 64}},
        {"pass_env": ["PAID_KEY"]},
        {"options": {"git": "https://git.example/a@" + "0" * 40}},
        {"roles": {"judge": {"model": "m", "endpoint": {"base_url": "http://other.example/v1"}}}},
        {"roles": {"judge": {"model": "m"}}, "endpoint": {"base_url": "http://other.example/v1"}},
        {"priority": "high"},
        {"limits": {"memory": "64GiB"}},
        {"model": "m", "endpoint": {"base_url": "http://other.example/v1"}},
        {"model": "m", "endpoint": {"name": "other"}},
        {"model": "m", "endpoint": {"name": "paid", "base_url": "http://a.vllm.example:1/v1"}},
        {"model": "m", "endpoint": {"base_url": "http://a.vllm.example:1/v1", "api_key_env": "PAID_KEY"}},
        {"model": "m", "endpoint": {"name": "paid", "requests_per_second": 0.001}},
    ],
)
def test_a_submitter_names_only_what_the_operator_configured(policy, asked):
    with pytest.raises(Forbidden):
        policy("submit").settle(RunRequest(**{"taskset": "starter", **asked}))


def test_an_endpoint_gets_the_operators_key_and_limits_and_keeps_them_to_itself(policy):
    submitter = policy("submit")
    paid = submitter.settle(RunRequest(taskset="starter", model="m", endpoint={"timeout": 5})).endpoint
    assert (paid.base_url, paid.api_key_env, paid.requests_per_second, paid.timeout) == (
        "https://models.example/v1",
        "PAID_KEY",
        5,
        5,
    )
    assert submitter.settle(RunRequest(taskset="starter", model="m", endpoint=paid)).endpoint == paid
    move = RunChanges(endpoint={"base_url": "http://a.vllm.example:1/v1"})
    moved = submitter.changed(RunSpec(taskset="starter", model="m", endpoint=paid), move).endpoint
    assert (moved.name, moved.api_key_env, moved.requests_per_second, moved.timeout) == ("ours", None, None, 5)
    with pytest.raises(BadInput, match="say where the model is"):
        submitter.settle(RunRequest(taskset="starter", model="m", endpoint={"name": "ours"}))


def test_a_resume_takes_the_operators_settings_as_they_are_now(policy):
    def resumed(**saved):
        return policy("submit").changed(RunSpec(taskset="starter", model="m", endpoint=saved), RunChanges()).endpoint

    now = resumed(name="paid", base_url="https://old.example/v1", api_key_env="OLD_KEY", concurrency=999)
    assert (now.base_url, now.api_key_env, now.concurrency) == ("https://models.example/v1", "PAID_KEY", 64)
    with pytest.raises(Forbidden):
        resumed(name="removed", base_url="https://old.example/v1", api_key_env="OLD_KEY")


def test_a_resume_does_so_for_a_judge_too(policy):
    def resumed(name):
        saved = {"name": name, "base_url": "https://old.example/v1", "api_key_env": "OLD_KEY"}
        spec = RunSpec(taskset="starter", solver="nop", roles={"judge": {"model": "m", "endpoint": saved}})
        return policy("submit").changed(spec, RunChanges()).roles["judge"].endpoint

    assert resumed("paid").api_key_env == "PAID_KEY"
    with pytest.raises(Forbidden):
        resumed("removed")


def test_no_key_goes_to_an_admins_own_url_unasked(policy):
    asked = RunRequest(taskset="starter", model="m", endpoint={"base_url": "http://other.example/v1"})
    assert policy("admin").settle(asked).endpoint.api_key_env is None


def test_an_admin_is_not_bound(policy):
    endpoint = {"base_url": "http://other.example/v1", "api_key_env": "MINE"}
    asked = RunRequest(taskset="mbpp+", model="m", priority="high", limits={"memory": "64GiB"}, endpoint=endpoint)
    assert policy("admin").settle(asked) == asked.model_copy(update={"sandbox": "namespace"})


def test_a_harbor_task_arrives_with_its_hidden_files_and_modes_but_no_file_of_the_host(tmp_path):
    task = harbor_task(tmp_path / "in/task", files={"environment/.config/a": "", "environment/run.sh": "", ".env": ""})
    (task / "environment/run.sh").chmod(0o700), (task / "environment/empty").mkdir()
    with open_upload(tmp_path / "in", is_source=False) as (file, _, _):
        file.seek(0)
        out = tmp_path / "out"
        extract(file, out)
    cache = Cache(tmp_path / "cache", None, print)
    assert load_dataset(out, "", cache).info == load_dataset(tmp_path / "in", "", cache).info
    assert not (out / "task/.env").exists()
    (task / "tests/link").symlink_to(tmp_path / "cache")
    with pytest.raises(BadInput, match="leaves the dataset"), open_upload(tmp_path / "in", is_source=False):
        pass


def test_a_folder_arrives_as_it_was(tmp_path):
    files = {"a/0.py": b"x", "a/b/\xe9 1.py": b"", "n" * 200: b"\0" * 999}
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    with open_upload(tmp_path / "in", is_source=False) as (file, _, _):
        file.seek(0)
        out = tmp_path / "out"
        extract(file, out)
    assert {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()} == files


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../up", tarfile.REGTYPE),
        ("{}/up", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("pipe", tarfile.FIFOTYPE),
        ("a/" * 40 + "b", tarfile.REGTYPE),
        (".", tarfile.REGTYPE),
    ],
)
def test_an_archive_gives_only_plain_files_inside_its_folder(tmp_path, name, kind):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        entry = tarfile.TarInfo(name.format(tmp_path))
        entry.type, entry.linkname = kind, ".."
        archive.addfile(entry)
    file.seek(0)
    with pytest.raises(BadInput):
        extract(file, tmp_path / "out")
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"]
