"""Injects seeded faults into a cluster while it grades, and audits the results."""

import contextlib
import random
import signal
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil
import psycopg

from evalplane import TrialEvent
from testkit.cluster import LEASE_SECONDS, shell
from testkit.servers import verdicts
from testkit.support import wait_for

# Ray is slow to recover from a lost node or head, so those faults are rarer.
SHARES = {
    "kill an actor": 10,
    "kill a node": 2,
    "kill the Ray head": 1,
    "kill the API": 3,
    "restart PostgreSQL": 5,
    "restart MinIO": 5,
    "partition a node": 2,
    "freeze a worker": 4,
    "fill the artifact disk": 2,
}
_BACKLOG_RUNS = 3

_AUDIT = """
SELECT
    (SELECT count(*) FROM trials WHERE NOT EXISTS (SELECT FROM results WHERE run_id = trials.run_id AND trial = position)),
    (SELECT count(*) FROM (
        SELECT FROM attempts WHERE outcome = 'committed' GROUP BY run_id, trial, stage HAVING count(*) > 1
    ) AS twice),
    (SELECT count(*) FROM attempts WHERE outcome = 'lost')
"""


@dataclass
class Findings:
    longest_wait: float = 0.0  # for a commit
    runs: int = 0
    trials: int = 0
    lost_attempts: int = 0
    harm: Counter = field(default_factory=Counter)


def schedule(count, seed):
    """A seeded list of faults, with every kind at least once."""
    rng = random.Random(seed)
    faults = [*SHARES, *rng.choices(list(SHARES), list(SHARES.values()), k=count - len(SHARES))]
    rng.shuffle(faults)
    return faults


class Chaos:
    """Keeps runs of `job` queued. `expected` are its verdicts from an in-process run."""

    def __init__(self, cluster, job, expected, seed):
        self._cluster, self._job, self._expected, self._rng = cluster, job, expected, random.Random(seed)
        self._clients = [api.client("chaos", patience=600) for api in cluster.apis]
        self._runs, self._followers, self._events, self._open = [], [], {}, []
        self._settled = 0

    def run(self, faults):
        findings = Findings()
        self._wait_for_a_commit()
        for fault in faults:
            time.sleep(self._rng.uniform(0, 0.5))
            self._throw(fault)
            started = time.monotonic()
            self._wait_for_a_commit()
            waited = time.monotonic() - started
            findings.longest_wait = max(findings.longest_wait, waited)
            print(f"{fault}: a commit came after {waited:.1f} s", flush=True)
        self._cluster.wait_for_workers()
        return self._audit(findings)

    def _throw(self, fault):
        cluster, rng = self._cluster, self._rng
        node, api, share, number = (
            rng.choice(cluster.nodes),
            rng.choice(cluster.apis),
            rng.random(),
            rng.choice([2, 3, 9]),
        )
        if fault in ("kill an actor", "freeze a worker"):
            actors = wait_for(lambda: [actor for node in cluster.nodes for actor in node.actors], 240, 0.2)
            actor = actors[int(share * len(actors))]
        with contextlib.suppress(psutil.NoSuchProcess):
            match fault:
                case "kill an actor":
                    actor.kill()
                case "freeze a worker":
                    actor.suspend()
                    time.sleep(LEASE_SECONDS + 1 + share)
                    actor.resume()
                case "kill a node":
                    node.kill()
                case "kill the Ray head":
                    cluster.head.kill()
                case "kill the API":
                    api.process.kill()
                    api.process.wait()
                    api.start()
                case "restart PostgreSQL":
                    cluster.storage.restart("postgresql", number)
                case "restart MinIO":
                    cluster.storage.restart("minio", signal.SIGKILL)
                case "partition a node":
                    shell(f"ip link set {node.name} nomaster")
                    time.sleep(LEASE_SECONDS + 1 + 5 * share)
                    shell(f"ip link set {node.name} master lan")
                case "fill the artifact disk":
                    ballast = cluster.storage.disk / "ballast"
                    with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
                        while file.write(bytes(1 << 20)):
                            pass
                    time.sleep(2 + 2 * share)
                    ballast.unlink()

    def _committed(self):
        statuses = [self._clients[0].status(run_id) for run_id in self._open]
        assert not [status for status in statuses if status.state in ("stopped", "refused")], "a run needs a person"
        self._settled += sum(status.last_sequence for status in statuses if not status.is_active)
        active = [status for status in statuses if status.is_active]
        self._open = [status.id for status in active]
        while len(self._open) < _BACKLOG_RUNS:
            self._submit()
        return self._settled + sum(status.last_sequence for status in active)

    def _wait_for_a_commit(self):
        before = self._committed()
        wait_for(lambda: self._committed() > before, 300, 0.2)

    def _submit(self):
        client = self._clients[len(self._runs) % 2]
        run_id = client.submit(self._job).id
        self._runs.append(run_id)
        self._open.append(run_id)

        def follow():
            self._events[run_id] = [event.sequence for event in client.events(run_id) if isinstance(event, TrialEvent)]

        self._followers.append(threading.Thread(target=follow, daemon=True))
        self._followers[-1].start()

    def _audit(self, findings):
        client, harm = self._clients[0], findings.harm
        for run_id, follower in zip(self._runs, self._followers, strict=True):
            follower.join(600)
            found = verdicts(client, run_id)
            harm["verdicts changed"] += len([verdict for verdict in self._expected if verdict not in found])
            harm["runs not valid"] += client.report(run_id).validity != "valid"
            harm["event streams with a gap or a repeat"] += self._events.get(run_id) != list(
                range(1, len(self._expected) + 1)
            )
            findings.trials += len(found)
        findings.runs = len(self._runs)
        harm["runs doubled"] = sum(run.owner == "chaos" for run in client.runs()) - len(self._runs)
        with psycopg.connect(self._cluster.storage.settings["EVALPLANE_DATABASE_URL"]) as connection:
            harm["results lost"], harm["results doubled"], findings.lost_attempts = connection.execute(
                _AUDIT
            ).fetchone()
        return findings
