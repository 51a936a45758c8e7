"""A run on a started Ray cluster, beside the same in process. It needs root. usage: python -m benchmarks.on_ray DATA"""

import os
import secrets
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Job, met, scratch_folder, spread, table, write_evidence
from benchmarks.isolation import enter_namespace
from testkit import isolation
from testkit.cluster import RAY, RAY_FLAGS

ROUNDS, TARGET = 5, 1.1  # Runs differ from each other by as much as Ray adds.
ADDRESS = "127.0.0.1:6379"

METHOD = f"""\
Whole commands on HumanEval+ with the `llama-3-8b-instruct` samples: the median of {ROUNDS}, taking turns. Reference
results are cached and verdicts are not. The cluster is one node on the same cores, and is up for both. A command with
`--ray-address` connects to it and starts actors of its own."""


def main(data: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    with scratch_folder() as scratch:
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        flags = f"--head --include-dashboard false --node-ip-address 127.0.0.1 --port 6379 {RAY_FLAGS}"
        home = {**os.environ, "HOME": str(scratch)}
        subprocess.run([RAY, "start", *flags.split(), "--temp-dir", scratch / "r"], env=home, check=True)
        job = Job.from_data(data, "humaneval", "llama-3-8b-instruct", scratch)
        job.run_ours("--no-cache")
        rounds = [
            (job.run_ours("--no-cache"), job.run_ours("--no-cache", "--ray-address", ADDRESS)) for _ in range(ROUNDS)
        ]
    here, there = zip(*rounds, strict=True)
    ratio = statistics.median(there) / statistics.median(here)
    row = [spread(here), spread(there), f"**{ratio:.2f}**", f"{TARGET}: {met(ratio <= TARGET)}"]
    write_evidence(
        "ray",
        "What Ray adds to a run",
        "make evidence",
        METHOD,
        table(["in process", "on Ray", "ratio", "target"], [row]),
    )


if __name__ == "__main__":
    why = isolation.why_no_hosts()
    if why:
        sys.exit(why)
    enter_namespace(isolation.AS_A_HOST, "benchmarks.on_ray")  # Ray's daemons end with that namespace.
    main(Path(sys.argv[1]).resolve())
