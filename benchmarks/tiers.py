"""Containment, cost and verdicts on each tier. usage: python -m benchmarks.tiers DATA [ROUNDS [TASKS]]"""

import asyncio
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, contextmanager
from pathlib import Path

from benchmarks.harness import Job, met, read_jsonl, scratch_folder, table, write_evidence
from evalplane.app.settings import Settings
from evalplane.app.tier_choice import make_tier, try_tier
from evalplane.domain.boxes import TierName
from evalplane.domain.errors import EvalplaneError
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Program, pack_inputs
from evalplane.executor.containment.suite import Result, check
from evalplane.sandbox.runner import Runner, Usage
from evalplane.sandbox.tier import Tier
from testkit import engines

TIERS: list[TierName] = ["namespace", "restricted", "container", "gvisor", "unsafe"]
SAMPLES = ["llama-3-8b-instruct", "qwen2.5-coder-7b-instruct-n40"]
STARTS, SUITES, CALLS = 3, 30, 800
GVISOR_TARGET = 2.5

Verdicts = dict[str, tuple[str, object]]

CONTAINMENT = """\
## Containment

Each cell counts the hostile programs that got the right verdict and left every canary untouched, as
`evalplane doctor --containment` does. The last column counts those that reached their canary under `unsafe`, which
shows that the check can fail. [`kubernetes`](kubernetes.md) and [`apptainer`](apptainer.md) have their own pages."""

COST = f"""\
## Cost

A start is from nothing to a warm runner that answers, the median of {STARTS}. A suite is one fresh process that loads a
trivial program and calls it, the median of {SUITES} in one warm box. A HumanEval+ trial has up to two suites.

By `perf`, most of a suite under gVisor is gVisor's own fork. After one, it maps the memory of both processes again, in
about 200 calls that each wait for another of its processes. A fork whose child exits at once takes about 20 ms."""
COST_HEAD = ["start", "suite of 1 call", f"suite of {CALLS} calls"]

VERDICTS = """\
## Real samples

Each time is a whole `evalplane run humaneval+` command ({rounds}), with the tier's reference results cached and
the verdict cache off. A trial differs if its status or a reward is not the one from `namespace`."""


@contextmanager
def engine(scratch: Path) -> Iterator[None]:
    """Uses a jailed Podman if possible, and otherwise this machine's container engine."""
    os.environ["EVALPLANE_HOME"] = str(scratch / "home")  # The jail hides root's usual one.
    with ExitStack() as stack:
        if "EVALPLANE_CONTAINER_ENGINE" not in os.environ and not engines.why_no_podman():
            podman = stack.enter_context(engines.jailed_podman(scratch / "podman"))
            os.environ["EVALPLANE_CONTAINER_ENGINE"] = str(podman.program)
        yield


async def containment(tier: Tier) -> list[Result]:
    async with aclosing(check(tier)) as results:
        return [result async for result in results]


def is_right(name: TierName, result: Result) -> bool:
    return result.canary in result.touched if name == "unsafe" else result.is_contained


def matrix(results: dict[TierName, list[Result]]) -> str:
    counts: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for name, found in results.items():
        for result in found:
            counts[result.category][name].append(is_right(name, result))
    counts["**all**"] = {name: [right for row in counts.values() for right in row[name]] for name in results}
    rows = [
        [category, *(f"{sum(row[name])}/{len(row[name])}" if row[name] else "" for name in results)]
        for category, row in counts.items()
    ]
    head = ["programs", *("`unsafe`: reached" if name == "unsafe" else f"`{name}`" for name in results)]
    escapes = [
        f"- `{name}`, {result.category}, {result.name}: {result.verdict}; "
        f"touched {', '.join(result.touched) or 'nothing'}"
        for name, found in results.items()
        for result in found
        if not is_right(name, result)
    ]
    return "\n".join([table(head, rows), "", *escapes]).rstrip()


async def cost(tier: Tier) -> list[str]:
    starts, suites = [], defaultdict(list)
    for start in range(STARTS):
        began = time.perf_counter()
        runner = await Runner.start(tier, 0, Limits())
        starts.append(time.perf_counter() - began)
        for calls in [1, CALLS] * SUITES if start == 0 else ():
            cases = Cases(pack_inputs([[[3, 2, 1]]] * calls), [10.0] * calls, 10, 60, Limits())
            began = time.perf_counter()
            outcomes = [
                outcome
                async for batch in runner.execute(Program("f = sorted", "f"), cases, Usage())
                for outcome in batch
            ]
            suites[calls].append(time.perf_counter() - began)
            assert [outcome.value() for outcome in outcomes] == [[1, 2, 3]] * calls
        await runner.stop()
    await tier.close()
    return [f"{statistics.median(seconds) * 1000:,.1f} ms" for seconds in (starts, suites[1], suites[CALLS])]


def verdicts(job: Job) -> Verdicts:
    traces = read_jsonl(job.output / "traces.jsonl")
    return {f"{trial['task_id']} #{trial['sample']}": (trial["status"], trial["rewards"]) for trial in traces}


def differing(found: Verdicts, wanted: Verdicts) -> list[str]:
    trials = sorted(trial for trial in found.keys() | wanted.keys() if found.get(trial) != wanted.get(trial))
    return [f"{trial} ({found.get(trial, ['missing'])[0]})" for trial in trials]


def real_samples(data: Path, scratch: Path, tiers: list[TierName], rounds: int, flags: list[str]) -> tuple[str, bool]:
    """Returns the table, and whether all verdicts were the same in every round."""
    jobs, rows, all_agree = [Job.from_data(data, "humaneval", name, scratch) for name in SAMPLES], [], True
    for name in tiers:
        jobs[0].run_ours("--sandbox", name, *flags)
    for job in jobs:
        seconds, found = defaultdict(list), defaultdict(list)
        for name in tiers * rounds:
            seconds[name].append(job.run_ours("--sandbox", name, "--no-cache", *flags))
            found[name].append(verdicts(job))
        for name in tiers:
            other = sorted({trial for by_trial in found[name] for trial in differing(by_trial, found[tiers[0]][0])})
            all_agree &= not other
            ratio = statistics.median(seconds[name]) / statistics.median(seconds[tiers[0]])
            target = f" (at most {GVISOR_TARGET}: {met(ratio <= GVISOR_TARGET)})" if name == "gvisor" else ""
            timing = f"{statistics.median(seconds[name]):.1f} s", f"{ratio:.2f}{target}"
            rows.append([f"`{job.name}`", len(found[name][0]), f"`{name}`", ", ".join(other) or "none", *timing])
    return table(["samples", "trials", "tier", "trials that differ", "time", "times `namespace`"], rows), all_agree


def main(data: Path, rounds: int, flags: list[str]) -> None:
    with scratch_folder() as scratch, engine(scratch):
        tiers, proofs = [], []
        for name in TIERS:
            try:
                facts = try_tier(make_tier(name, Settings()), Limits())
            except EvalplaneError as error:
                print(error, file=sys.stderr)
                proofs.append([f"`{name}`", "It does not run on this machine."])
                continue
            tiers.append(name)
            proofs.append([f"`{name}`", "; ".join(f"{fact}: {value}" for fact, value in facts.proof.items())])
        if "namespace" not in tiers:
            sys.exit("the other tiers are compared with namespace")
        results = {name: asyncio.run(containment(make_tier(name, Settings()))) for name in tiers}
        costs = [[f"`{name}`", *asyncio.run(cost(make_tier(name, Settings())))] for name in tiers]
        samples, all_agree = real_samples(data, scratch, [name for name in tiers if name != "unsafe"], rounds, flags)
    write_evidence(
        "tiers",
        "The sandbox tiers",
        "make evidence",
        table(["tier", "what a program saw there"], proofs),
        CONTAINMENT,
        matrix(results),
        COST,
        table(["tier", *COST_HEAD], costs),
        VERDICTS.format(rounds=f"the median of {rounds} rounds" if rounds > 1 else "one round"),
        samples,
    )
    if not all_agree or not all(is_right(name, result) for name, found in results.items() for result in found):
        sys.exit("a verdict differs between tiers, or a program was not contained")


if __name__ == "__main__":
    main(
        Path(sys.argv[1]).resolve(),
        int(sys.argv[2]) if len(sys.argv) > 2 else 1,
        ["-n", sys.argv[3]] if len(sys.argv) > 3 else [],
    )
