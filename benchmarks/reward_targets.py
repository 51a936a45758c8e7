"""Where a reward's CPU time goes, and how many rewards the API alone can answer.

usage: python -m benchmarks.reward_targets [--programs N] [boxes|api]...
"""

import argparse
import http.client
import json
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import psutil

from benchmarks.harness import met, scratch_folder, table, write_evidence
from benchmarks.isolation import enter_namespace
from benchmarks.rewards import AT_ONCE, GROUP, Bench, Program, rate, task
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from testkit.isolation import without_network
from testkit.servers import ServerProcess
from testkit.support import server_process, wait_for

PARTS = ("boxes", "API", "workers", "Ray", "storage", "other")
STUBBED_PER_GRADED = 10

BOXES = f"""\
## Standard input

A default `evalplane serve` grades the `stdio` programs of [the rewards' benchmark](rewards.md). Each is distinct and
has three tests, and every fourth is wrong. The cache is off. `TrlReward` sends {GROUP} in a request, four requests at a
time. `compute_score` sends one, {AT_ONCE} at a time. The trainer's side shares the cores. On up to four cores, such
small tests are graded [from the API's process](../docs/reference/rewards.md#scheduling). In the last row they are
padded beyond 4 KiB, and so go to Ray's actors. That benchmark has the rewards a second for the first two rows.

CPU time is per reward, and from the kernel's count for each process. `workers` are the actors that grade, `Ray` is its
daemons, the orchestrator and the model actor, and `other` is the rest of the server. The share outside the boxes is of
the server's and the storage's time, without the trainer's."""

API = """\
## The API's ceiling

The same server without Ray, with a worker whose grading is replaced by a constant verdict
(`benchmarks/stubbed_server.py`). All else is real: the token, parsing, extraction from a fenced reply, the cache's
lookup, routing, and the record and cache entries in PostgreSQL. Each request has an idempotency key, distinct programs
and `stdio` tests of its own. Eight are open at a time, and the client shares the cores."""


def cpu_seconds(server: ServerProcess) -> Counter[str]:
    """Ended processes count with the parent that waited for them."""
    spent: Counter[str] = Counter(trainer=time.process_time())

    storage = {server_process(server.home, name) for name in ("postgresql", "minio")}

    def add(process: psutil.Process, part: str) -> None:
        with suppress(psutil.Error):
            command, children = " ".join(process.cmdline()), process.children()
            if part == "boxes" or "bwrap" in process.name():
                part = "boxes"
            elif "orchestration" in command:
                part = "Ray"
            elif process.pid != server.process.pid and any("bwrap" in child.name() for child in children):
                part = "workers"
            spent[part] += sum(process.cpu_times()[:4])
            for child in set(children) - storage:
                add(child, "other" if part == "API" else part)

    add(psutil.Process(server.process.pid), "API")
    for process in storage:
        add(process, "storage")
    return spent


def measured(server: ServerProcess, count: int, work: Callable[[], object]) -> tuple[float, dict[str, float]]:
    """Returns the rewards a second, and each part's milliseconds for a reward."""
    before, started = cpu_seconds(server), time.perf_counter()
    work()
    seconds, after = time.perf_counter() - started, cpu_seconds(server)
    return count / seconds, {part: (after[part] - before[part]) * 1e3 / count for part in (*PARTS, "trainer")}


def padded(group: list[Program]) -> list[Program]:
    first, *rest = group[0].tests["stdio"]
    tests = {"stdio": [first | {"input": first["input"] + " " * 5000}, *rest]}
    return [program._replace(tests=tests) for program in group]


def boxes(folder: Path, programs: int) -> list[str]:
    rows, targets, speeds = [], [], {}
    with ServerProcess(folder / "server") as server:
        bench, started = Bench(server, 1.0), time.perf_counter()
        bench.score(padded(task("stdio"))[0])
        first = time.perf_counter() - started
        server.wait_until_ready()
        ready = time.perf_counter() - started
        wait_for(lambda: sum(":" in entry.get("worker", "") for entry in server.log) >= 2, pause=0.2)
        rate(bench.group, [*bench.tasks(160, "stdio"), *map(padded, bench.tasks(160, "stdio"))], 4)
        clients = {
            "`TrlReward`": lambda: rate(bench.group, bench.tasks(programs, "stdio"), 4),
            "`compute_score`": lambda: rate(bench.score, bench.programs(programs, "stdio"), AT_ONCE),
            "`TrlReward`, in actors": lambda: rate(bench.group, list(map(padded, bench.tasks(programs, "stdio"))), 4),
        }
        for name, work in clients.items():
            speeds[name], spent = measured(server, programs, work)
            outside = 1 - spent["boxes"] / sum(spent[part] for part in PARTS)
            rows.append([name, *(f"{value:.2f}" for value in spent.values())])
            targets.append([name, f"{outside:.1%}: {met(outside < 0.1)}"])
    if bench.wrong:
        sys.exit(f"{len(bench.wrong)} rewards were wrong")
    in_actors = speeds["`TrlReward`, in actors"]
    said = (
        f"All {sum(bench.checked):,} rewards were right. The first was answered {first:.1f} s after the server began "
        f"to listen, and Ray was ready after {ready:.1f} s. Actors gave {in_actors:.0f} rewards a second. "
        f"200 a second: {met(in_actors >= 200)}."
    )
    head = ["client", "CPU outside the boxes (target: under 10 %)"]
    return [BOXES, table(head, targets), table(["milliseconds of CPU", *PARTS, "trainer"], rows), said]


def api(folder: Path, programs: int) -> list[str]:
    command, rows = folder / "stubbed", []
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("stubbed_server.py")}" "$@"\n')
    command.chmod(0o755)
    with ServerProcess(folder / "server", "--no-workers", "--reward-boxes", 4, program=command) as server:
        headers = {"Authorization": f"Bearer {server.token('reward')}"}

        def body(size: int) -> bytes:
            group = task("stdio")
            items = [{"completion": f"Here it is.\n```python\n{group[0].code}# {n}\n```\n"} for n in range(size)]
            return json.dumps({"tests": group[0].tests, "items": items}).encode()

        def send(bodies: list[bytes]) -> None:
            with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
                for data in bodies:
                    connection.request("POST", "/v1/rewards", data, headers | {"Idempotency-Key": uuid.uuid4().hex})
                    answer = connection.getresponse().read()
                    assert answer.count(b'"reward":1.0') == answer.count(b'"cached_from":null') == data.count(b"Here")

        for size in (16, 64, 256):
            rate(send, [[body(size)] for _ in range(8)], 8)
            shares = [[body(size) for _ in range(max(programs * STUBBED_PER_GRADED // size // 8, 1))] for _ in range(8)]
            speed, spent = measured(server, 8 * len(shares[0]) * size, lambda shares=shares: rate(send, shares, 8))
            figures = spent["API"], spent["other"] + spent["workers"], spent["storage"]
            rows.append([size, f"{speed:,.0f}: {met(speed >= 5000)}", *(f"{value * 1e3:.0f}" for value in figures)])
    head = [
        "programs in a request",
        "rewards a second (target: 5,000)",
        "API, µs of CPU",
        "its subprocesses",
        "storage",
    ]
    return [API, table(head, rows)]


def main() -> None:
    parts = {part.__name__: part for part in (boxes, api)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART", help="With a part, no evidence is written.")
    parser.add_argument(
        "--programs", type=int, default=2400, help=f"For each figure. The API gets {STUBBED_PER_GRADED} times as many."
    )
    chosen = parser.parse_args()
    enter_namespace(without_network(Programs(Settings())), "benchmarks.reward_targets")
    load = os.getloadavg()[0]
    sections = [f"The machine had other work, with a load of {load:.0f}, and is faster idle."] if load > 4 else []
    with scratch_folder() as folder:
        for name in chosen.parts or parts:
            sections += (new := parts[name](folder, chosen.programs // GROUP * GROUP))
            print(*new[1:], sep="\n\n", flush=True)
    if not chosen.parts:
        command = f"python -m benchmarks.reward_targets --programs {chosen.programs}"
        write_evidence("reward-targets", "A reward's CPU time, and the API's ceiling", command, *sections)


if __name__ == "__main__":
    main()
