"""A head and two nodes that share no files with the control plane."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from evalplane import RunSpec
from evalplane.app.settings import Settings
from testkit.chaos import SHARES, Chaos, schedule
from testkit.cluster import HEAD, NODE_FOLDERS, Cluster
from testkit.contests import ADD, contest_job, lcb_row
from testkit.reward_chaos import grade_through_a_lost_node
from testkit.servers import submit_arguments, verdicts
from testkit.support import DATA, EVALPLANE, finish, start
from testkit.swe_bench import REPO, TinyRepository


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, programs):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"), [DATA, tmp_path_factory.getbasetemp()])) as started:
        yield started


def same_verdicts(cluster, here, job, *flags):
    api = cluster.apis[0]
    assert finish(start(*job, *flags, "-o", "local")).code == 0
    done = finish(start(*job, *flags, "--server", api.url, "-o", "out", EVALPLANE_TOKEN=api.token()))
    assert done.code == 0, done
    assert here.verdicts() == here.verdicts("local")
    for node in cluster.nodes:
        assert subprocess.run(node.inside("test", "-e", job[3]), check=False).returncode == 1
    return {attempt.worker.host for attempt in cluster.apis[1].admin.attempts(here.read("out/run.json")["run_id"])}


@pytest.mark.long
def test_real_samples_get_the_verdicts_that_they_get_in_process(cluster, here, data):
    folder = data / "evalplus"
    job = [
        "run",
        "humaneval+",
        "--dataset",
        folder / "HumanEvalPlus.jsonl.gz",
        "--samples",
        folder / "humaneval/llama-3-8b-instruct.jsonl.gz",
    ]
    assert same_verdicts(cluster, here, job, "-n", 14) == {"node1", "node2"}


@pytest.mark.long
def test_nodes_fetch_a_contests_tests_from_the_store(cluster, here):
    job = contest_job(
        here,
        *((lcb_row(f"abc{n}_a", private=[(f"{n} 5" + " " * 40_000, f"{n + 5}")]), [ADD, "print(3)"]) for n in range(4)),
    )
    assert same_verdicts(cluster, here, job)
    assert [trace["status"] for trace in here.traces()] == ["passed", "test_failure"] * 4


@pytest.mark.long
def test_rays_ports_want_its_token(cluster):
    connect = [sys.executable, "-c", f"import ray; ray.init('ray://{HEAD}:10001')"]
    done = subprocess.run(
        connect,
        env={**os.environ, **cluster.ray, "RAY_AUTH_TOKEN": "0" * 64},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "auth" in done.stderr.lower()) == (1, True), done.stderr


@pytest.mark.long
def test_each_node_starts_with_the_instance_whose_environment_it_has(cluster, here):
    """The patches are empty, so nothing is built. Either node may come first, or do all the work."""
    repository, layers, api = TinyRepository(here.path / "calc"), Settings().cache / "layers", cluster.apis[0]
    rows = [repository.row(number, version=str(number)) for number in range(40)]
    own = {"node1": 39, "node2": 38}
    layers.mkdir(exist_ok=True)
    for node in cluster.nodes:
        script = 'mount -t tmpfs none "$0" && mkdir "$0/built" && echo "$1" > "$0/built/layer.json"'
        description = json.dumps({"name": f"{REPO} {own[node.name]}"})
        subprocess.run(node.inside("sh", "-c", script, layers, description), check=True)
    samples = here.jsonl("predictions.jsonl", [{"instance_id": row["instance_id"], "model_patch": ""} for row in rows])
    job = ["run", "swe-bench", "--dataset", here.jsonl("rows.jsonl", rows), "--samples", samples]
    done = finish(start(*job, "--server", api.url, "-o", "out", EVALPLANE_TOKEN=api.token()))
    assert done.code == 0, done
    attempts = list(api.admin.attempts(here.read("out/run.json")["run_id"]))
    first = min(attempt.started_at for attempt in attempts)
    first_claim = [attempt for attempt in attempts if attempt.started_at == first]
    assert len(first_claim) < min(own.values())
    assert f"calc-{own[first_claim[0].worker.host]}" in {attempt.task_id for attempt in first_claim}


@pytest.mark.long
def test_model_actors_keep_off_a_head_without_cpus(cluster):
    """Ray would otherwise spread them over all three nodes."""
    script = f"""
import ray
from evalplane.executor.pool_actor import model_actor_placement
ray.init("ray://{HEAD}:10001")
class Host:
    def name(self):
        return __import__("socket").gethostname()
actors = [ray.remote(Host).options(**model_actor_placement()).remote() for _ in range(4)]
print(*sorted(set(ray.get([actor.name.remote() for actor in actors]))))
"""
    hosts = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, **cluster.ray}, text=True)
    assert hosts.splitlines()[-1] in ("node1 node2", "node1", "node2")  # Ray spreads actors only as well as it can.


def test_a_node_that_is_killed_under_load_costs_no_reward(cluster):
    found = grade_through_a_lost_node(cluster, 360)
    assert (found.rewards, found.recorded) == ({"right": 360}, 360)
    cluster.wait_for_workers()


def test_chaos(cluster, here):
    job = here.slow_job(tasks=4, seconds=0.05)
    assert finish(start(*job, "-o", "out")).code == 0
    spec = RunSpec(taskset="starter", cache=False, **submit_arguments(job))
    findings = Chaos(cluster, spec, here.verdicts(), seed=1).run(schedule(len(SHARES), seed=1))
    assert (+findings.harm, findings.lost_attempts > 0) == ({}, True)
    assert verdicts(cluster.apis[0].admin, next(cluster.apis[0].admin.runs()).id) == here.verdicts()


def test_a_command_drives_the_cluster_and_says_when_its_nodes_cannot_reach_the_storage(cluster):
    for api in cluster.apis:
        api.stop()
    command = cluster.head.inside(
        *EVALPLANE, "run", "starter", "--solver", "reference", "--ray-address", f"{HEAD}:6379"
    )
    environment = dict(os.environ)
    environment |= cluster.ray | NODE_FOLDERS
    done = subprocess.run(
        command, env=environment | cluster.storage.settings, capture_output=True, text=True, check=False
    )
    assert (done.returncode, "6 passed" in done.stdout) == (0, True), done.stderr
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, "a Ray node cannot reach the storage" in done.stderr) == (1, True), done.stderr
