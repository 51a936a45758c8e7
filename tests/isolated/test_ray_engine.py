"""A command whose workers are the actors of a private Ray."""

import contextlib
import json
import signal
import sys
from pathlib import Path

import psutil
import pytest

from evalplane.app.tier_choice import node_tier
from evalplane.control_plane.store import commits
from evalplane.executor.actor import Assignment
from evalplane.executor.pool_size import COMMAND_SIZES
from evalplane.executor.ray_connection import _UNUSED_DAEMONS, connected_ray
from testkit.agents import own_taskset
from testkit.contests import contest_job, stdio_row
from testkit.isolation import unroutable_connections
from testkit.servers import ServerProcess
from testkit.storage_support import starter_plan, submit
from testkit.suites import scores, write_suite
from testkit.support import descendants, finish, is_alive, start, wait_for
from testkit.tier_plugins import install_tiers
from testkit.tiny_benchmarks import TINY_BENCHMARKS, tiny_suite
from tests.grading.test_audit import cleaned_rows, slow_audit
from tests.sandbox.test_runtimes import USES_BOTH


@pytest.fixture(autouse=True)
def _no_call_out(tier):
    yield
    assert unroutable_connections() == 0


def test_actors_share_an_endpoints_limits(here, endpoint):
    endpoint.latency = 0.1
    endpoint.fail_at_random(0.1)
    flags = ["--engine", "ray", "-r", "20", "-c", "5", "--request-timeout", "1", "--json"]
    done = finish(start(*here.model_job(endpoint, 5), *flags, OPENAI_API_KEY="sk-test-0123456789"))
    assert (done.code, done.json["counts"]) == (0, {"passed": 100}), done
    assert endpoint.max_at_once == 5
    assert {seen.headers["Authorization"] for seen in endpoint.seen} == {"Bearer sk-test-0123456789"}


@pytest.mark.long
def test_a_suites_runs_share_the_actors(here, endpoint, other_endpoint):
    other_endpoint.script = lambda seen: (401, {"error": {"message": "bad key"}})
    suite = write_suite(here, {"m": endpoint, "refused": other_endpoint}, {"a": 2, "b": 1})
    done = finish(start("suite", "run", suite, "--engine", "ray", "--json"))
    assert (done.code, scores(done.json)) == (1, {"m": [1, 1, 1], "refused": [None] * 3}), done
    assert "refused on a" in done.err


@pytest.mark.long
def test_every_benchmark_in_one_suite(here):
    names = TINY_BENCHMARKS.keys() - {"bigcodebench", "swe-bench"}  # Their environments need a network to be built.
    with tiny_suite(here, sorted(names)) as suite:
        done = finish(start("suite", "run", suite, "--engine", "ray", "--json"))
    assert done.code == 0 and scores(done.json) == {"right": [1] * (len(names) + 1)}, done


@pytest.mark.long
def test_an_audit_runs_in_actors(here):
    words, sound = slow_audit(here)
    done = finish(start(*words, "--engine", "ray"))
    assert done.code == 0 and "8 tasks that a trivial program passes" in done.out, done
    assert cleaned_rows(here) == sound


def test_ray_still_has_the_private_names_that_skip_its_unused_daemons():
    with connected_ray(None, 1):
        commands = " ".join(word for process in descendants(psutil.Process()) for word in process.cmdline())
        from ray._private import node, utils

        assert [name for name in _UNUSED_DAEMONS if not hasattr(node.Node, name)] == []
        assert hasattr(utils, "get_dashboard_dependency_error")
    assert "raylet" in commands and "--minimal" in commands
    assert "monitor.py" not in commands and "dashboard.py" not in commands


@pytest.mark.long
def test_actors_build_and_run_another_language(here):
    programs = ['#include <cstdio>\nint main() { puts("3"); }', "int main() { x; }"]
    job = contest_job(here, (stdio_row(tests=[("", "3")]), programs))
    done = finish(start(*job, "--language", "cpp", "--engine", "ray", "--json"))
    assert (done.code, done.json["counts"]) == (0, {"passed": 1, "compile_error": 1}), done


@pytest.mark.long
def test_actors_have_a_declared_runtime(here):
    done = finish(start("run", own_taskset(here.path, USES_BOTH), "--solver", "nop", "--engine", "ray", "--json"))
    assert (done.code, done.json["counts"]) == (0, {"passed": 3}), done


def test_actors_have_the_users_home(here):
    body = f"@ep.reward\ndef is_home(self, trial):\n    return os.environ['HOME'] == {str(Path.home())!r}\n"
    path = own_taskset(here.path, body, head="import os")
    done = finish(start("run", path, "-n", "1", "--solver", "nop", "--engine", "ray", "--json"))
    assert (done.code, done.json["counts"]) == (0, {"passed": 1}), done


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.long
def test_a_stopped_command_leaves_nothing_and_its_verdicts_are_those_in_process(here, number, code):
    job = [*here.slow_job(tasks=4, samples=8, seconds=0.2), "--no-cache"]
    assert finish(start(*job, "-c", "8", "-o", "local")).code == 0
    command = start(*job, "--engine", "ray", "-c", "2", "-o", "out")
    wait_for(lambda: here.has_trials() and (here.path / "out/traces.jsonl").read_bytes().count(b"\n") >= 4)
    started = descendants(command)
    command.send_signal(number)
    assert finish(command).code == code
    assert finish(start("resume", "out", "--engine", "local", "-c", "8")).code == 0
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not any(map(is_alive, started)), 20)
    assert [process.cmdline()[:4] for process in started if is_alive(process)] == []
    assert here.verdicts() == here.verdicts("local")


@pytest.mark.long
def test_a_cluster_without_cpus_is_asked_for_an_actor_while_trials_wait(storage):
    """Ray's autoscaler adds a node only for such a one."""
    run_id = submit(storage, starter_plan())
    assignment = Assignment(storage.address, node_tier, {"namespace": None}, 15.0, 0, only_run=run_id)
    with connected_ray(None, 0):
        from evalplane.executor.orchestrator import Orchestrator

        orchestrator = Orchestrator(storage, assignment, COMMAND_SIZES, print)

        def wants(count):
            orchestrator.step(0.05)
            return orchestrator.status["boxes"].wanted == count

        wait_for(lambda: wants(1))
        commits.cancel(storage.database, run_id)
        wait_for(lambda: wants(0))


@pytest.mark.long
def test_a_drain_shows_life_until_the_actors_are_gone(storage):
    """A server ends an orchestrator that goes silent."""
    run_id = submit(storage, starter_plan())
    assignment = Assignment(storage.address, node_tier, {"namespace": None}, 15.0, 0, only_run=run_id)
    with connected_ray(None, 1):
        from evalplane.executor.orchestrator import Orchestrator

        orchestrator, signs = Orchestrator(storage, assignment, COMMAND_SIZES, print), []
        wait_for(lambda: orchestrator.step(0.05) or orchestrator.status["boxes"].ready)
        orchestrator.drain(1.0, lambda: signs.append(orchestrator.status["boxes"].ready))
    assert signs[-1:] == [0]


@pytest.mark.long
def test_a_server_and_its_actors_take_an_outside_tier_beside_broken_ones(here, home):
    packages = install_tiers(here.path / "packages")
    flags = ["--workers", 1, "--sandbox", "bubblewrap"]
    with ServerProcess(
        here.path / "server",
        *flags,
        home=home,
        program=Path(sys.executable).with_name("evalplane"),
        PYTHONPATH=str(packages),
    ) as server:
        # The submitter does not have the package.
        client = {"EVALPLANE_SERVER": server.wait_until_ready().url, "EVALPLANE_TOKEN": server.token()}
        job = ["run", "starter", "-n", "2", "--solver", "reference", "--sandbox", "bubblewrap", "-o", "out", "--json"]
        done = finish(start(*job, **client))
    assert (done.code, done.json["counts"]) == (0, {"passed": 2}), done
    assert json.loads((here.path / "out/run.json").read_text())["manifest"]["tier"] == "bubblewrap"
