"""Reading Harbor tasks: folders, `task.toml`, git, and reward files."""

import contextlib
import json
import math
import subprocess
import sys
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.adapters.harbor.dataset import load_dataset
from evalplane.adapters.harbor.task import HarborTask
from evalplane.adapters.harbor.verifier import parse_rewards
from evalplane.domain.boxes import Egress
from evalplane.domain.datasets import Cache
from evalplane.domain.errors import BadInput
from testkit.agents import harbor_task, write_files


@pytest.fixture
def load(tmp_path):
    cache = Cache(tmp_path / "cache", None, print)
    return lambda folder: next(iter(load_dataset(folder, "custom", cache).tasks.values()))


def members(task, folder):
    with tarfile.open(dict(task.files)[folder.digest]) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isreg()}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("[environment]\ngpus = 1", "environment.gpus"),
        ('[environment]\nos = "windows"', "environment.os"),
        ('[environment.tpu]\ntype = "v4"\ntopology = "2x2"', "environment.tpu"),
        ('[[environment.mcp_servers]]\nname = "a"', "environment.mcp_servers"),
        ('[[verifier.collect]]\ncommand = "true"\nservice = "db"', "verifier.collect.service"),
        ('artifacts = [{source = "/a", service = "db"}]', "artifacts.service"),
        ("[verifier.environment]\ngpus = 2", "verifier.environment.gpus"),
        ("[agent]\ntimeout = 5", "agent.timeout is not a key"),
        ('schema_version = "2.0"', "schema_version 2.0"),
        ('[verifier.env]\nKEY = "${SOME_KEY}"', "--pass-env SOME_KEY"),
        (
            'artifacts = ["/tests"]\n[verifier.environment]\ndocker_image = "v:1"',
            "would replace the verifier's own tests",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(command, here, config, named):
    harbor_task(here.path / "tasks/odd", config), harbor_task(here.path / "tasks/plain")
    alone = command("run", "harbor", "--dataset", "tasks/odd", "--dry-run")
    assert (alone.code, named in alone.err) == (2, True), alone.err
    beside = command("run", "harbor", "--dataset", "tasks", "--dry-run")
    manifest = beside.json["manifest"]
    assert (manifest["tasks"], manifest["dataset"]["tasks"], named in beside.err) == (1, 2, True)
    lenient = command("run", "harbor", "--dataset", "tasks/odd", "-O", "unknown_keys=skip", "--dry-run")
    assert (lenient.code == 0) == ("is not a key" in named)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[agent]\ntimeout_sec = -1", "task.toml, line 2: agent.timeout_sec should be greater than 0"),
        ("[agent]\ntimeout_sec = nan", "line 2: agent.timeout_sec"),
        ("[environment\n", "not valid TOML"),
        ('[environment]\nmemory = "1G"\nmemory_mb = 5', "a memory and a memory_mb that differ"),
        ('[environment]\nmemory = "lots"', "is not a size"),
        ('[agent]\nallowed_hosts = ["a.example"]', 'needs network_mode = "allowlist"'),
        ('[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["http://a/b"]', "allowed_hosts"),
        ('artifacts = [{source = "/a", destination = "../b"}]', "without .."),
        ('[[steps]]\nname = "../up"', "steps.name"),
        ('[verifier]\nenvironment_mode = "shared"\n[verifier.environment]\ncpus = 1', 'cannot be "shared"'),
        ("a = " + "[" * 5000, "task.toml"),
    ],
)
def test_a_faulty_config_names_its_line_and_cause(load, tmp_path, config, cause):
    with pytest.raises(BadInput) as refusal:
        load(harbor_task(tmp_path / "task", config))
    assert cause in str(refusal.value)


def test_older_keys_and_overrides_mean_what_harbor_says(load, tmp_path):
    config = """
        version = "1.0"
        [environment]
        memory = "2G"
        storage = "512M"
        allow_internet = false
        [agent]
        timeout_sec = 50
        [verifier]
        timeout_sec = 7
        network_mode = "allowlist"
        allowed_hosts = ["*.example.org"]
        env = {A = "1", B = "${B:-2}"}
        [[steps]]
        name = "one"
        agent = {network_mode = "public"}
        verifier = {env = {A = "3"}, environment = {cpus = 0.5}}
    """
    task = HarborTask.from_task(load(harbor_task(tmp_path / "task", config, files={"steps/one/instruction.md": "Go."})))
    (phase,), environment = task.phases, task.config.environment
    assert (environment.memory_mb, environment.storage_mb, task.egress, task.refusals) == (2048, 512, Egress(), ())
    assert (phase.agent_seconds, phase.agent_egress.mode, phase.verifier.timeout_sec, phase.is_separate) == (
        50,
        "open",
        600,
        True,
    )
    assert (phase.verifier.env, phase.verifier_egress.hosts) == ({"A": "3", "B": "${B:-2}"}, ("*.example.org",))
    assert not task.required_variables(with_solution=True)


def test_a_checkout_from_windows_is_the_same_task(load, tmp_path):
    instruction = "<!-- harbor-canary GUID 1 -->\n\nDo it.\n"
    plain, other = (
        harbor_task(tmp_path / name / "task", "[agent]\ntimeout_sec = 5\n", instruction=instruction) for name in "ab"
    )
    for path in (entry for entry in other.rglob("*") if entry.is_file()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load(plain).digest == load(other).digest
    assert HarborTask.from_task(load(plain)).steps[0].instruction == "Do it.\n"


def test_ignored_files_and_the_hosts_files_stay_out(load, tmp_path):
    (tmp_path / "host.txt").write_text("private")
    files = {
        "tests/.harborignore": "*.log\nbig/\n!keep.log\n",
        "tests/a.log": "",
        "tests/keep.log": "",
        "tests/big/x": "",
    }
    folder = harbor_task(tmp_path / "task", files=files)
    task = load(folder)
    assert sorted(members(task, HarborTask.from_task(task).steps[0].tests)) == ["keep.log", "test.sh"]
    (folder / "tests/link").symlink_to(tmp_path / "host.txt")
    assert HarborTask.from_task(load(folder)).refusals == ("tests/link is a link that leaves its folder",)
    (folder / "instruction.md").unlink()
    (folder / "instruction.md").symlink_to(tmp_path / "host.txt")
    with pytest.raises(BadInput, match="a link that leaves the dataset"):
        load(folder)


def test_the_environment_reaches_the_box_as_it_is(load, tmp_path):
    folder = harbor_task(tmp_path / "task", files={"environment/__pycache__/secret.pyc": "x"})
    (folder / "environment/setup.sh").write_bytes(b"broken\r\n")
    task = load(folder)
    with tarfile.open(dict(task.files)[HarborTask.from_task(task).environment.digest]) as archive:
        found = {member.name: (archive.extractfile(member).read(), member.mode) for member in archive if member.isreg()}
    assert found == {"setup.sh": (b"broken\r\n", 0o644), "__pycache__/secret.pyc": (b"x", 0o644)}


@pytest.mark.parametrize(
    ("dataset", "target", "is_taken"),
    [
        ("set", "set/common/data", True),
        ("set", "set/.git/config", False),
        ("set", "set/.env", False),
        ("set/task", "set/task/.git/config", False),
        ("gathered", "set/task/environment/.data", True),
        ("gathered", "set/common/data", False),
    ],
)
def test_a_link_may_lead_to_a_file_of_the_task_or_a_plain_one_of_the_dataset(load, tmp_path, dataset, target, is_taken):
    folder = harbor_task(tmp_path / "set/task")
    write_files(tmp_path, {target: "content", "gathered/README": ""})
    (tmp_path / "gathered/task").symlink_to(folder)
    (folder / "tests/link").symlink_to(tmp_path / target)
    task = load(tmp_path / dataset)
    own = HarborTask.from_task(task)
    assert ("link" in members(task, own.steps[0].tests), not own.refusals) == (is_taken, is_taken)


def test_a_linked_folder_adds_no_task_twice(tmp_path):
    harbor_task(tmp_path / "set/v1/task")
    (tmp_path / "set/latest").symlink_to("v1")
    assert list(load_dataset(tmp_path / "set", "custom", Cache(tmp_path / "cache", None, print)).tasks) == ["task"]


@pytest.mark.parametrize("pattern", ["data\\", "!", "[z-a]"])
def test_a_faulty_ignore_pattern_is_named(load, tmp_path, pattern):
    with pytest.raises(BadInput, match=r"\.harborignore, line 2: .* is not a valid pattern"):
        load(harbor_task(tmp_path / "task", files={".harborignore": f"*.log\n{pattern}\n"}))


def test_only_the_canary_lines_at_the_top_are_taken_off(load, tmp_path):
    rest = "# Roll out a canary release\nDo it."
    task = load(harbor_task(tmp_path / "task", instruction=f"\n# canary one\n<!-- harbor-canary GUID 1 -->\n\n{rest}"))
    assert HarborTask.from_task(task).steps[0].instruction == rest


def test_two_artifacts_cannot_share_a_destination(load, tmp_path):
    config = 'artifacts = [{source = "/app/a", destination = "out"}, {source = "/data/b", destination = "out"}]'
    task = load(harbor_task(tmp_path / "task", config))
    assert HarborTask.from_task(task).refusals == ("two artifacts have the same destination",)


def test_a_verifiers_own_environment_starts_with_its_own_network(load, tmp_path):
    config = '[environment]\nnetwork_mode = "no-network"\n[verifier.environment]\ndocker_image = "x"'
    (phase,) = HarborTask.from_task(load(harbor_task(tmp_path / "task", config))).phases
    assert (phase.agent_egress.mode, phase.verifier_baseline.mode, phase.verifier_egress.mode) == (
        "none",
        "open",
        "open",
    )


def test_a_link_that_leads_to_itself_is_refused_or_kept_as_a_link(load, tmp_path):
    (harbor_task(tmp_path / "task") / "tests/loop").symlink_to("loop")
    if sys.version_info < (3, 13):
        with pytest.raises(BadInput, match=r"Symlink loop .*tests/loop"):
            load(tmp_path / "task")
    else:
        task = load(tmp_path / "task")
        assert "loop" in members(task, HarborTask.from_task(task).steps[0].tests)


def test_a_dry_run_needs_no_engine_and_a_real_one_needs_a_tier_with_images(command, here, monkeypatch):
    harbor_task(here.path / "task", '[environment]\ndocker_image = "some/image:1"')
    monkeypatch.setenv("PATH", "")
    assert command("run", "harbor", "--dataset", "task", "--sandbox", "container", "--dry-run").code == 0
    assert "give --sandbox container" in command("run", "harbor", "--dataset", "task", "--solver", "nop").err
    write_files(here.path, {"old/a/task.yaml": ""})
    assert "Terminal-Bench 1" in command("run", "harbor", "--dataset", "old", "--dry-run").err


def test_a_git_url_is_pinned_and_then_cached(command, here, programs, monkeypatch):
    def git(*words):
        return subprocess.run(
            ["git", "-C", "repo", "-c", "user.name=t", "-c", "user.email=t@t", *words],
            check=True,
            capture_output=True,
            text=True,
        ).stdout

    harbor_task(here.path / "repo/tasks/first")
    git("init"), git("add", "."), git("commit", "-m", "one")
    commit = git("rev-parse", "HEAD").strip()
    harbor_task(here.path / "repo/tasks/second")
    git("add", "."), git("commit", "-m", "two")
    url = f"file://{here.path}/repo"
    assert "all 40 digits" in command("run", "harbor", "--dataset", f"{url}@main", "--dry-run").err
    refusal = command("run", "harbor", "--dataset", f"ssh://me:hunter2@127.0.0.1:9/repo@{commit}", "--dry-run").err
    assert "cannot hold a user or a password" in refusal and "hunter2" not in refusal
    assert "--offline" in command("run", "harbor", "--dataset", f"{url}@{commit}", "--dry-run", "--offline").err
    assert "git cannot fetch" in command("run", "harbor", "--dataset", f"{url}@{'0' * 40}", "--dry-run").err
    for more in ([], ["--offline"]):
        manifest = command("run", "harbor", "--dataset", f"{url}@{commit}:tasks", "--dry-run", *more).json["manifest"]
        assert (manifest["tasks"], manifest["dataset"]["version"], url in json.dumps(manifest)) == (
            1,
            commit[:12],
            False,
        )


@pytest.mark.parametrize(
    ("name", "content"),
    [("reward.txt", text) for text in ("", "nan", "inf", "1e999", "1 1", "yes")]
    + [
        ("reward.json", text)
        for text in (
            "",
            "{}",
            '"1"',
            "NaN",
            '{"a": NaN}',
            '{"a": "1"}',
            '{"a": {"b": 1}}',
            '{"a": 1' + "0" * 400 + "}",
            "[" * 9000,
        )
    ],
)
def test_a_reward_has_to_be_finite_numbers(name, content):
    with pytest.raises(ValueError, match=f"{name} should hold"):
        parse_rewards(name, content.encode())


@given(
    st.sampled_from(["reward.txt", "reward.json"]),
    st.binary(max_size=30) | st.dictionaries(st.text(), st.floats()).map(json.dumps).map(str.encode),
)
def test_no_reward_file_gives_anything_but_finite_numbers(name, content):
    rewards = {}
    with contextlib.suppress(ValueError):
        rewards = parse_rewards(name, content)
    assert all(key.isprintable() and math.isfinite(value) for key, value in rewards.items())
