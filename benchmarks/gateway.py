"""How close the gateway gets to its rate limits. usage: python -m benchmarks.gateway"""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.harness import EVALPLANE, met, scratch_folder, table, write_evidence
from testkit.endpoint import ScriptedEndpoint
from testkit.support import Workspace

REQUESTS, SECONDS, TASKS, ROUNDS = 512, 2.0, 64, 10
QUICK = "def f(x):\n    return 2 * x"

THROUGHPUT_METHOD = f"""\
A scripted endpoint, on the same cores, takes {SECONDS:g} s for each of {REQUESTS * ROUNDS:,} streamed replies, with
`-c {REQUESTS}`. The ideal is {REQUESTS / SECONDS:g} replies a second, and the target is 90 % of it. Throughput is the
endpoint's own count, from its first request to its last reply. "Under way" leaves out the first and the last two
rounds, in which the calls spread out and drain. The last column shows that grading goes on meanwhile."""

LIMITS_METHOD = """\
Two commands, each with a worker of its own, share one endpoint and one limit. The peak is the endpoint's own count:
calls at once, or the most in any second or any minute. Use is the mean while both had work, or for tokens the first
minute's. The target is a peak within the limit, and a use of 90 %."""


def start(scratch: Path, arguments: list[Any]) -> "subprocess.Popen[bytes]":
    environment = {**os.environ, "EVALPLANE_HOME": str(scratch / "home")}
    command = [str(EVALPLANE), *map(str, arguments), "--no-cache", "--json"]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def throughput(scratch: Path, label: str, program: Any) -> list[object]:
    total, traces = REQUESTS * ROUNDS, scratch / label / "traces.jsonl"
    with closing(ScriptedEndpoint(lambda seen: {"content": program(seen.body["seed"])}, latency=SECONDS)) as endpoint:
        job = Workspace(scratch).model_job(endpoint, TASKS)
        command = start(scratch, [*job, "-r", total // TASKS, "-c", REQUESTS, "-o", traces.parent])
        while command.poll() is None and (len(endpoint.seen) < total or not endpoint.seen[-1].ended_at):
            time.sleep(0.05)
        graded = traces.read_bytes().count(b"\n")
        if json.loads(command.communicate()[0])["validity"] != "valid" or len(endpoint.seen) != total:
            sys.exit(f"{label}: the run did not go through cleanly")
        rate = total / (max(seen.ended_at for seen in endpoint.seen) - endpoint.seen[0].at)
        middle = endpoint.seen[2 * REQUESTS : -2 * REQUESTS + 1]
    shares = [
        measured / (REQUESTS / SECONDS) for measured in (rate, (len(middle) - 1) / (middle[-1].at - middle[0].at))
    ]
    return [label, f"{rate:.0f}", f"**{shares[0]:.1%}**", met(shares[0] >= 0.9), f"{shares[1]:.1%}", f"{graded:,}"]


def two_workers(scratch: Path, latency: float, trials: int, *flags: object) -> ScriptedEndpoint:
    with closing(ScriptedEndpoint(latency=latency)) as endpoint:
        job = Workspace(scratch).model_job(endpoint, 10)
        for command in [start(scratch, [*job, "-r", trials // 10, "--seed", seed, *flags]) for seed in (1, 2)]:
            command.communicate()
    return endpoint


def limits(scratch: Path) -> list[list[object]]:
    endpoint = two_workers(scratch, 0.5, 400, "-c", 16)
    middle = [seen for seen in endpoint.seen if 3 <= seen.at - endpoint.seen[0].at < 18]
    rows = [("`-c 16`", endpoint.max_at_once, sum(seen.ended_at - seen.at for seen in middle) / 15 / 16)]
    endpoint = two_workers(scratch, 0.5, 400, "-c", 64, "--rps", 40)
    middle = [seen for seen in endpoint.seen if 3 <= seen.at - endpoint.seen[0].at < 18]
    rows.append(("`--rps 40`", endpoint.max_within(1.0), len(middle) / 15 / 40))
    endpoint = two_workers(scratch, 0.5, 1000, "-c", 64, "--tpm", 60_000, "--max-time", 75)
    used = sum(seen.tokens for seen in endpoint.seen if seen.at - endpoint.seen[0].at < 60)
    rows.append(("`--tpm 60000`", endpoint.max_within(60, lambda seen: seen.tokens), used / 60_000))
    return [[limit, f"{peak:,}", f"**{use:.1%}**"] for limit, peak, use in rows]


def main() -> None:
    programs = {
        "ten programs for each task": lambda seed: f"{QUICK} + 0 * {seed % 10}",
        "every program differs": lambda seed: f"{QUICK} + 0 * {seed}",
        "one in 200 never ends": lambda seed: f"def f(x):\n    while {seed}: pass" if seed % 200 == 0 else QUICK,
    }
    with scratch_folder() as scratch:
        rates = [throughput(scratch, label, program) for label, program in programs.items()]
        shared = limits(scratch)
    write_evidence(
        "gateway",
        "The gateway's throughput and limits",
        "make evidence",
        THROUGHPUT_METHOD,
        table(
            ["answers", "replies a second", "of the ideal", "target", "under way", "verdicts by the last reply"], rates
        ),
        LIMITS_METHOD,
        table(["limit", "peak", "use"], shared),
    )


if __name__ == "__main__":
    main()
