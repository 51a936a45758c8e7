"""Rewards from a default `evalplane serve`, through the file that trainers use.

usage: python -m benchmarks.rewards [--scale SHARE] [speed|volume|overload|faults|sharing]...
"""

import argparse
import asyncio
import itertools
import resource
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.harness import scratch_folder, table, write_evidence
from benchmarks.isolation import go_inside
from benchmarks.service import files, met
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from evalplane.executor.host import usable_cores
from evalplane.standalone import trainer
from tests.isolation import without_network
from tests.servers import Served
from tests.support import DOUBLE, Workspace, descendants, server_process, wait_for

SUMS = ((1, 2), (2, 2), (-1, 5))
FORMS = {
    "asserts": {"asserts": [f"assert add({x}, {y}) == {x + y}" for x, y in SUMS]},
    "asserts in a function": {
        "asserts": "def check(candidate):\n" + "".join(f"    assert candidate({x}, {y}) == {x + y}\n" for x, y in SUMS),
        "entry_point": "add",
    },
    "cases": {"entry_point": "add", "cases": [{"args": [x, y], "expected": x + y} for x, y in SUMS]},
    "stdio": {"stdio": [{"input": f"{x} {y}\n", "output": f"{x + y}\n"} for x, y in SUMS]},
}
MAIN = "print(add(*map(int, input().split())))\n"
GROUP, LOOP_SECONDS = 16, 0.5

SPEED = f"""\
## Speed

Each program is distinct and has three tests, and every fourth is wrong. Each runs isolated, and its reward is in
PostgreSQL before it is answered. The cache is off. The trainer's side, the server, its idle Ray and PostgreSQL share
the cores. `compute_score` makes a request for each program, 32 at a time. `TrlReward` makes one for each {GROUP}.

`asserts` compare calls on literals with literals, and so are compared outside the box. In a function, they run in a
second process of the box. `stdio` starts a process for each test.

The baseline starts bubblewrap and the same Python, with `-I`, for each program, one for each core at a time. It runs
the asserts in the program's own process, and has no server, limits or record."""

VOLUME = """\
## Memory

Distinct programs through `TrlReward`, with the cache off. Of each hundred requests, 97 have plain asserts, and one has
each of the other forms. Memory is the proportional set size."""

OVERLOAD = f"""\
## Overload

`compute_score_async` is called for all programs at once, each on a connection of its own. Every twentieth is an endless
loop, with a time limit of {LOOP_SECONDS} s. Times run from the first call."""

FAULTS = """\
## Faults

While `compute_score` grades programs 32 at a time, with `on_missing="raise"`, each fault strikes once. The restarts are
of the whole server, with its PostgreSQL."""

SHARING = """\
## Beside a run

A run of distinct programs keeps Ray's boxes busy, and rewards come on top."""

_numbers = itertools.count()


class Bench:
    def __init__(self, server: Served, scale: float) -> None:
        self.server, self._scale = server, scale
        self.options = {"url": server.url, "token": server.token("reward"), "cache": False}

    def scaled(self, count: int) -> int:
        return max(int(count * self._scale), 20)

    def score(self, form: str) -> float:
        code, reward = program(form)
        started = time.perf_counter()
        assert trainer.compute_score("benchmark", code, FORMS[form], **self.options)["score"] == reward
        return time.perf_counter() - started

    def group(self, form: str) -> None:
        codes, rewards = zip(*(program(form) for _ in range(GROUP)), strict=True)
        assert trainer.TrlReward(**self.options)(completions=codes, tests=[FORMS[form]] * GROUP) == list(rewards)


def program(form: str) -> tuple[str, float]:
    number = next(_numbers)
    code = f"def add(x, y):\n    n{number} = x {'+' if number % 4 else '*'} y\n    return n{number}\n"
    return code + MAIN * (form == "stdio"), float(bool(number % 4))


def rate(work: Callable[[Any], object], items: Sequence[object], at_once: int) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(work, items))
    return len(items) / (time.perf_counter() - started)


def fresh_box() -> Callable[[object], float]:
    programs = Programs(Settings())
    runtime, bubblewrap = programs.runtime(), programs.bubblewrap()
    mounts = [part for place, source in runtime.mounts.items() for part in ("--ro-bind", str(source), place)]
    isolation = ["--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    # bubblewrap is started as it is, since a change of user would cost the baseline a slow fork.
    command = [str(bubblewrap), *isolation, *mounts, runtime.executable, "-I", "-c"]

    def grade(_: object) -> float:
        code, reward = program("asserts")
        started = time.perf_counter()
        source = code + "\n".join(FORMS["asserts"]["asserts"])
        done = subprocess.run([*command, source], env={}, capture_output=True, check=False)
        assert (done.returncode == 0) == bool(reward), done.stderr
        return time.perf_counter() - started

    return grade


def speed(bench: Bench, _: Workspace) -> list[str]:
    fresh, rows, rates, medians = fresh_box(), [], {}, {}
    baseline = rate(fresh, range(bench.scaled(300)), usable_cores())
    lone = statistics.median(map(fresh, range(bench.scaled(100))))
    for form in FORMS:
        rate(bench.group, [form] * 4, 4)
        times = sorted(bench.score(form) for _ in range(bench.scaled(100)))
        singly = rate(bench.score, [form] * bench.scaled(800), 32)
        grouped = GROUP * rate(bench.group, [form] * (bench.scaled(800) // GROUP), 4)
        rates[form], medians[form] = (singly, grouped), statistics.median(times)
        speeds = (f"{one:.0f} ({one / baseline:.1f} times)" for one in (singly, grouped))
        rows.append([form, *speeds, f"{medians[form] * 1e3:.1f} ms", f"{times[len(times) * 99 // 100] * 1e3:.1f} ms"])
    rows.append(["the baseline, on asserts", f"{baseline:.0f}", "", f"{lone * 1e3:.1f} ms", ""])
    head = ["tests", "`compute_score`, a second", "`TrlReward`, a second", "a lone request: median", "p99"]
    targets = [
        [
            form,
            *(met(one >= 200) for one in pair),
            *(met(one >= 3 * baseline) for one in pair),
            met(medians[form] < 0.03),
        ]
        for form, pair in rates.items()
    ]
    wanted = ["tests", "200 a second, singly", "in groups", "3 times, singly", "in groups", "lone under 30 ms"]
    return [SPEED, table(head, rows), table(wanted, targets)]


def mebibytes(processes: Sequence[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / (1 << 20)


def volume(bench: Bench, _: Workspace) -> list[str]:
    server, rows, done, sizes = bench.server, [], 0, []
    forms = list(itertools.islice(itertools.cycle([*FORMS, *["asserts"] * 96]), bench.scaled(20_000) // GROUP))
    postgres = server_process(server.home, "postgresql")
    for _ in range(5):
        per_second = GROUP * rate(bench.group, forms, 4)
        done += GROUP * len(forms)
        api = mebibytes([psutil.Process(server.process.pid)])
        boxes, database = (
            mebibytes(descendants(server.process, "fork_server")),
            mebibytes([postgres, *postgres.children()]),
        )
        sizes.append(api + boxes)
        rows.append([f"{done:,}", f"{per_second:.0f}", f"{api:.0f}", f"{boxes:.0f}", f"{database:.0f}"])
    growth = sizes[-1] / sizes[0] - 1
    head = ["rewards so far", "a second", "the API, MiB", "all boxes, MiB", "PostgreSQL, MiB"]
    verdict = (
        f"From the first row to the last, the API and the boxes change by {growth:+.1%}. Flat, taken as within 10 %:"
    )
    return [VOLUME, table(head, rows), f"{verdict} {met(growth < 0.1)}."]


def overload(bench: Bench, _: Workspace) -> list[str]:
    count = bench.scaled(2000)
    programs = [program("asserts") if n % 20 else (f"def add(x, y):\n    while True: {n}\n", 0.0) for n in range(count)]

    async def crowd() -> list[tuple[dict[str, Any], float]]:
        started = time.perf_counter()

        async def score(code: str) -> tuple[dict[str, Any], float]:
            options = {**bench.options, "limits": {"time": LOOP_SECONDS}}
            scored = await trainer.compute_score_async("benchmark", code, FORMS["asserts"], **options)
            return scored, time.perf_counter() - started

        return await asyncio.gather(*(score(code) for code, _ in programs))

    scored, rows, times = asyncio.run(crowd()), [], {}
    for name, is_loop in (("quick", False), ("endless", True)):
        mine = [(*scored[n], programs[n][1]) for n in range(count) if (n % 20 == 0) == is_loop]
        right = sum(one["score"] == reward and (one["status"] == "timeout") == is_loop for one, _, reward in mine)
        times[name] = sorted(seconds for _, seconds, _ in mine)
        assert right == len(mine), Counter(one["status"] for one, _, _ in mine)
        rows.append([name, len(mine), right, f"{statistics.median(times[name]):.1f} s", f"{times[name][-1]:.1f} s"])
    before = sum(seconds < times["quick"][-1] for seconds in times["endless"])
    refusals = sum(entry.get("status") == 429 for entry in bench.server.log)
    said = (
        f"{before} of the {len(times['endless'])} loops had been answered when the last quick program was. "
        f"The server refused {refusals} requests. No waiting behind loops, taken as under half of them: "
        f"{met(2 * before < len(times['endless']))}."
    )
    return [OVERLOAD, table(["programs", "sent", "right", "answered after: median", "slowest"], rows), said]


def faults(bench: Bench, _: Workspace) -> list[str]:
    server, rows = bench.server, []

    def kill_boxes() -> None:
        boxes = [child for child in psutil.Process(server.process.pid).children() if "bwrap" in child.name()]
        assert boxes
        for box in boxes:
            box.kill()

    def kill_server() -> None:
        server.process.kill()
        server.process.wait()
        server.start()

    def stop_server() -> None:
        server.stop()
        server.start()

    kinds = {"SIGKILL to every box": kill_boxes, "SIGKILL to the server": kill_server, "SIGTERM to it": stop_server}
    for name, strike in kinds.items():
        with ThreadPoolExecutor(32) as threads:
            calls = [threads.submit(bench.score, "asserts") for _ in range(max(bench.scaled(400), 100))]
            calls[len(calls) // 4].result()
            left = sum(not call.done() for call in calls)
            strike()
            times = [call.result() for call in calls]  # Each has checked its reward.
        rows.append([name, len(calls), left, len(times), f"{max(times):.1f} s"])
    server.wait_until_ready()
    return [FAULTS, table(["fault", "programs", "still open at the fault", "right", "slowest call"], rows)]


def sharing(bench: Bench, here: Workspace) -> list[str]:
    client = bench.server.admin
    run = client.submit("starter", **files(here, 10, (f"{DOUBLE}# {n}" for n in range(20_000))))
    wait_for(lambda: client.status(run.id).counts, pause=0.2)

    def trials_a_second(meanwhile: Callable[[], str]) -> list[str]:
        started, before = time.perf_counter(), client.status(run.id).last_sequence
        said = meanwhile()
        return [said, f"{(client.status(run.id).last_sequence - before) / (time.perf_counter() - started):.0f}"]

    def lone() -> str:
        return f"median {statistics.median(bench.score('asserts') for _ in range(bench.scaled(200))) * 1e3:.1f} ms"

    def flood() -> str:
        return f"{GROUP * rate(bench.group, ['asserts'] * (bench.scaled(1600) // GROUP), 4):.0f} a second"

    loads = {"none": lambda: time.sleep(3) or "", "one at a time": lone, "as many as it takes": flood}
    rows = [[name, *trials_a_second(load)] for name, load in loads.items()]
    assert client.cancel(run.id).state == "cancelled"
    return [SHARING, table(["rewards", "their speed", "the run's trials a second"], rows)]


def main() -> None:
    parts = {one.__name__: one for one in (speed, volume, overload, sharing, faults)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scale", type=float, default=1.0, help="Below 1 it is a trial, which writes no evidence.")
    chosen = parser.parse_args()
    go_inside(without_network(Programs(Settings())), "benchmarks.rewards")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with scratch_folder() as folder, Served(folder / "server") as server:
        bench, sections = Bench(server.wait_until_ready(), chosen.scale), []
        for name in chosen.parts or parts:
            sections += (new := parts[name](bench, Workspace(folder)))
            print(*new[1:], sep="\n\n", flush=True)
    if chosen.scale == 1 and not chosen.parts:
        write_evidence("rewards", "Rewards", "make evidence", *sections)


if __name__ == "__main__":
    main()
