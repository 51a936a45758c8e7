"""The tier that is used where none is named, on a host that refuses namespaces."""

import asyncio
import os
import subprocess
import sys
import tempfile

import pytest

from evalplane.app import tier_choice
from evalplane.app.settings import Settings
from evalplane.cli.commands.serve import _with_default_tier
from evalplane.domain.runs import RunSpec
from evalplane.server.config import ServerConfig
from evalplane.server.main import Hosting
from evalplane.standalone.common import landlock
from testkit.fork_server import without_coverage
from testkit.support import DOUBLE, EVALPLANE, ROOT, Done

pytestmark = pytest.mark.skipif(not landlock.version(), reason="needs a kernel with Landlock")

ANNOUNCEMENT = "using the restricted sandbox"


def without_namespaces(*command, user=None, **variables):
    done = subprocess.run(
        [sys.executable, ROOT / "testkit/no_namespaces.py", *command],
        env=without_coverage(os.environ) | variables,
        user=user,
        capture_output=True,
        text=True,
        check=False,
    )
    return Done(done.returncode, done.stdout, done.stderr)


@pytest.fixture
def broken_bubblewrap(programs, monkeypatch):
    """For tests in this process, which cannot take a filter off again."""
    monkeypatch.setenv("EVALPLANE_BWRAP", "/bin/false")
    monkeypatch.setattr(tier_choice, "_choices", {})


def test_the_default_is_namespace_where_that_works(cli, here, tier):
    done = cli(*here.job([DOUBLE]), "-o", "out")
    assert (here.read("out/run.json")["manifest"]["tier"], "using the" in done.err) == ("namespace", False)


def test_a_run_falls_back_says_so_once_and_records_it(cli, here):
    done = without_namespaces(*EVALPLANE, *here.job([DOUBLE, "f = abs"]), "-o", "out")
    assert (done.code, done.err.count(ANNOUNCEMENT)) == (0, 1), done.err
    assert [verdict[2] for verdict in here.verdicts()] == ["passed", "test_failure"]
    assert here.read("out/run.json")["manifest"]["tier"] == "restricted"
    assert cli("show", "out", "Own/0", "--json").json["attempts"][-1]["worker"]["proof"]["host_files"] == "closed"


def test_rewards_fall_back_for_root_and_for_other_users(programs):
    script = """
import evalplane
codes = ["def f(): return 1", "import os\\ndef f(): return len(os.listdir('/')) and 1"]
print([reward.reward for reward in evalplane.grade(codes, tests={"asserts": ["assert f() == 1"]})])
"""
    for user in [None] if os.geteuid() else [None, 65532]:
        with tempfile.TemporaryDirectory() as home:
            os.chmod(home, 0o777)
            folders = {"EVALPLANE_HOME": home, "EVALPLANE_CACHE": str(Settings().cache)}
            try:
                done = without_namespaces(sys.executable, "-P", "-c", script, user=user, **folders)
            except PermissionError:
                pytest.skip("needs a Python and a checkout that every user may read")
        assert (done.out, ANNOUNCEMENT in done.err) == ("[1.0, 0.0]\n", True), done.err


def test_without_landlock_nothing_is_chosen(cli, here):
    before = cli("runs", "--json").json
    done = without_namespaces("--no-landlock", *EVALPLANE, *here.job([DOUBLE]))
    assert (done.code, done.out, cli("runs", "--json").json) == (1, "", before)
    assert all(text in done.err for text in ("no sandbox works here", "lacks Landlock", "container: "))
    assert "unconfined" not in done.err


def test_a_named_tier_never_falls_back(cli, here, tier, monkeypatch, request):
    job = here.job([DOUBLE])
    assert cli(*job, "-o", "out").code == 0
    (here.path / "named.toml").write_text('sandbox = "namespace"')
    request.getfixturevalue("broken_bubblewrap")
    refusals = [cli(*job, "--sandbox", "namespace"), cli(*job, "@", "named.toml")]
    refusals += [cli("regrade", "out"), cli("replay", here.read("out/run.json")["run_id"])]
    monkeypatch.setenv("EVALPLANE_SANDBOX", "namespace")
    for done in (*refusals, cli(*job)):
        assert (done.code, "namespace sandbox cannot start" in done.err, ANNOUNCEMENT in done.err) == (1, True, False)


def test_validate_and_doctor_use_the_same_default(cli, here, broken_bubblewrap):
    runs = cli("validate", *here.job([DOUBLE])[1:4], "--json").json["runs"]
    assert cli("regrade", runs["reference"], "--dry-run").json["manifest"]["tier"] == "restricted"
    done = cli("doctor")
    assert (done.code, "the restricted tier isolates" in done.out, "because the namespace" in done.out) == (
        0,
        True,
        True,
    )


def test_a_server_chooses_only_for_boxes_on_its_own_host(broken_bubblewrap):
    def tiers(ray_address):
        config = ServerConfig(rewards={"boxes": 1})
        config = _with_default_tier(config, Settings(), Hosting("127.0.0.1", 0, ray_address, True))
        return config.sandboxes[0], config.rewards.sandbox or config.sandboxes[0]

    assert (tiers(None), tiers("auto")) == (("restricted", "restricted"), ("namespace", "restricted"))


def test_agents_get_a_container_where_there_is_an_engine(podman, broken_bubblewrap):
    chosen = [tier_choice.choose_tier(RunSpec(taskset=name), Settings()) for name in ("harbor", "starter")]
    assert chosen == ["container", "restricted"]


def test_a_tier_can_be_chosen_while_an_event_loop_runs(broken_bubblewrap):
    async def choose():
        return tier_choice.default_tier(Settings())

    assert asyncio.run(choose()) == "restricted"


def test_a_run_falls_back_when_namespaces_have_just_stopped_working(cli, here, programs, tier, monkeypatch):
    script = here.path / "bin/bwrap"
    here.path.chmod(0o755)
    script.parent.mkdir()
    script.write_text(f'#!/bin/sh\nexec {programs.bubblewrap()} "$@"')
    script.chmod(0o755)
    monkeypatch.setenv("EVALPLANE_BWRAP", str(script))
    assert cli(*here.job([DOUBLE])).code == 0
    script.write_text("#!/bin/sh\nexit 1")
    monkeypatch.setattr(tier_choice, "_choices", {})
    assert cli(*here.job([DOUBLE]), "-o", "out").code == 0
    assert here.read("out/run.json")["manifest"]["tier"] == "restricted"
