"""Runs each file of tests/isolated/ in a network namespace of its own. They start Ray, or a provider's SDK."""

import os
import subprocess
import sys

import pytest

from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from evalplane.domain.runtimes import Runtime
from evalplane.grading.registry import load_taskset
from testkit import engines, isolation
from testkit.support import ROOT
from tests.sandbox.test_runtimes import BOTH

pytestmark = pytest.mark.timeout(1000)


def run_inside(wrapper, name, tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--durations=5",
        f"--basetemp={tmp_path / 'inside'}",
        f"tests/isolated/{name}.py",
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [*wrapper, *command],
        cwd=ROOT,
        env={**environment, isolation.MARK: "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0


def test_a_cluster(tier, tmp_path, uncovered):
    why = isolation.why_no_hosts()
    if why:
        pytest.skip(why)
    run_inside(isolation.AS_A_HOST, "test_cluster", tmp_path)


@pytest.mark.timeout(3000)
def test_the_hosted_tiers(tier, tmp_path):
    why = engines.why_no_podman()
    if why:
        pytest.skip(why)
    if os.environ.get("EVALPLANE_TEST_LONG"):
        Programs(Settings(), runtime=Runtime.named("lua")).box_python()  # while there is a network
    run_inside(isolation.WITH_ONLY_LOOPBACK, "test_hosted", tmp_path)


def test_the_service(programs, tier, tmp_path):
    run_inside(isolation.without_network(programs), "test_service", tmp_path)


@pytest.mark.long
def test_the_pools(programs, tier, tmp_path, uncovered):
    run_inside(isolation.without_network(programs), "test_pools", tmp_path)


def test_the_ray_engine(programs, tier, tmp_path):
    others = Runtime.named("cpp"), BOTH, load_taskset("aider-polyglot", {"language": ["python"]}).runtime
    for runtime in (*others, Runtime.named("javascript")) if os.environ.get("EVALPLANE_TEST_LONG") else ():
        Programs(Settings(), runtime=runtime).box_python()  # while there is a network
    run_inside(isolation.without_network(programs), "test_ray_engine", tmp_path)
