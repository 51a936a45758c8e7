"""Parity and chaos on a Ray cluster of three hosts. It needs root.

usage: python -m benchmarks.cluster DATA [FAULTS [SEED]]
"""

import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.harness import EVALPLANE, scratch_folder, table, timed, write_evidence
from benchmarks.isolation import enter_namespace
from benchmarks.published import GENERATIONS
from evalplane import RunSpec
from testkit import isolation
from testkit.chaos import Chaos, schedule
from testkit.cluster import LEASE_SECONDS, Cluster
from testkit.servers import submit_arguments
from testkit.support import Workspace

SETUP = f"""\
A Ray head and two worker nodes of one CPU each, on one machine. Each has its own network, processes and state folder,
and sees neither the datasets nor the control plane's files. Two API processes share one PostgreSQL and one MinIO, and
reach the head by `ray://` with Ray's token. A node that ends is started again, as Kubernetes would. Leases last
{LEASE_SECONDS} s, and Ray's own time-outs are shortened too."""

CHAOS = """\
## Chaos

{faults} faults from seed {seed}, in {minutes:.0f} minutes. Each is thrown once a commit has followed the last, so many
fall while the cluster is still recovering. Three runs of right, wrong and repeated programs are always open, and each
is followed over server-sent events. PostgreSQL is stopped in order, at once or by `kill -9`. A freeze or a partition
outlasts the lease. The {runs} runs had {trials:,} trials, and {lost:,} attempts were lost and made again. The longest
wait for a commit was {wait:.0f} s. No run stopped, and nobody stepped in."""


def parity(cluster: Cluster, here: Workspace, data: Path) -> list[list[object]]:
    evalplus, contests, api = data / "evalplus", data / "livecodebench", cluster.apis[0]
    jobs = [("humaneval+", evalplus / "HumanEvalPlus.jsonl.gz", evalplus / "humaneval/llama-3-8b-instruct.jsonl.gz")]
    jobs += [
        ("livecodebench", contests / "problems-public-tests.jsonl.gz", contests / f"{name}.json.gz")
        for name in GENERATIONS
    ]
    rows: list[list[object]] = []
    for taskset, dataset, samples in jobs:
        command, name = [EVALPLANE, "run", taskset, "--dataset", dataset, "--samples", samples], samples.name
        timed(
            [*command, "-o", here.path / f"local-{name}"],
            {**api.environment, **embedded_storage_variables(api.environment, here)},
        )
        timed(
            [*command, "-o", here.path / name, "--server", api.url], {**api.environment, "EVALPLANE_TOKEN": api.token()}
        )
        local, remote = here.verdicts(f"local-{name}"), here.verdicts(name)
        hosts = Counter(attempt.worker.host for attempt in api.admin.attempts(here.read(f"{name}/run.json")["run_id"]))
        different = [(ours, theirs) for ours, theirs in zip(local, remote, strict=True) if ours != theirs]
        print(*different, sep="\n")
        rows.append(
            [taskset, name.rpartition(".json")[0], len(remote), f"{hosts['node1']}, {hosts['node2']}", len(different)]
        )
    return rows


def embedded_storage_variables(environment: dict[str, str], here: Workspace) -> dict[str, str]:
    """Selects a separate embedded stack, so that no verdict comes from the cluster's cache."""
    storage = [
        name for name in environment if name.startswith(("EVALPLANE_S3", "EVALPLANE_DATABASE", "EVALPLANE_LEASE"))
    ]
    return dict.fromkeys(storage, "") | {"EVALPLANE_HOME": str(here.path / "home")}


def main(data: Path, faults: int = 200, seed: int = 7) -> None:
    with scratch_folder() as scratch, closing(Cluster(scratch / "cluster", [data, scratch])) as cluster:
        here, environment = Workspace(scratch), cluster.apis[0].environment
        rows = parity(cluster, here, data)
        job = here.slow_job(tasks=12, seconds=0.05)
        timed(
            [EVALPLANE, *job, "-o", scratch / "out"], {**environment, **embedded_storage_variables(environment, here)}
        )
        started, thrown = time.monotonic(), schedule(faults, seed)
        spec = RunSpec(taskset="starter", cache=False, **submit_arguments(job))
        found = Chaos(cluster, spec, here.verdicts(), seed).run(thrown)
        minutes = (time.monotonic() - started) / 60
    facts = {"runs": found.runs, "trials": found.trials, "lost": found.lost_attempts, "wait": found.longest_wait}
    write_evidence(
        "cluster",
        "A Ray cluster, and faults",
        "make evidence",
        SETUP,
        "## The same verdicts as in process\n\nSubmitted over REST. Status, reason and rewards are compared.",
        table(["taskset", "samples", "trials", "attempts on each node", "verdicts that differ"], rows),
        CHAOS.format(faults=faults, seed=seed, minutes=minutes, **facts),
        table(["fault", "times"], Counter(thrown).most_common()),
        table(["harm", "found"], list(found.harm.items())),
    )
    sys.exit(bool(+found.harm or any(row[-1] for row in rows)))


if __name__ == "__main__":
    why = isolation.why_no_hosts()
    if why:
        sys.exit(why)
    enter_namespace(isolation.AS_A_HOST, "benchmarks.cluster")
    main(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:]))
