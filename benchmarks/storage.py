"""The storage tests on a team's own servers, a real partition, and gc at two sizes."""

import json
import os
import secrets
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.harness import EVALPLANE, ROOT, scratch_folder, table, write_evidence
from evalplane.app.backends import open_storage
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from testkit.storage_support import PINS, keys, pgbouncer_program, run_scenario

_TESTS = ["store", "gc", "commands", "endpoint_limits", "stdio", "api"]
_GARBAGE = (2_000, 10_000)


def on_own_storage(scratch: Path) -> str:
    report = scratch / "junit.xml"
    files = [next(ROOT.glob(f"tests/*/test_{name}.py")) for name in _TESTS]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "testkit.on_own_storage", f"--junitxml={report}"]
    pytest += ["-k", "not a_crashed_database_comes_back"]
    subprocess.run([*pytest, *files], cwd=ROOT, check=True, env={**os.environ, "EVALPLANE_TESTS_MAY_NOT_SKIP": "1"})
    passed = Counter(case.get("classname", "") for case in ElementTree.parse(report).iter("testcase"))
    return table(["file", "passed"], [(f"`{name.replace('.', '/')}.py`", count) for name, count in passed.items()])


def partition(scratch: Path) -> list[float]:
    done = run_scenario("partition", scratch, Programs(Settings()), "--cap-add", "CAP_NET_ADMIN")
    if done.returncode:
        sys.exit(done.stderr)
    return list(json.loads(done.stdout))


def measure_gc(count: int, home: Path) -> list[object]:
    with open_storage(Settings(home=home)) as storage, ThreadPoolExecutor(4) as threads:
        folders = ["tasks", "files", *(f"runs/{secrets.token_hex(6)}" for _ in range(2))]
        garbage = [f"v1/{folders[number % 4]}/{secrets.token_hex(32)}" for number in range(count)]
        list(threads.map(lambda key: storage.objects.write(key, b"garbage"), garbage))
        with subprocess.Popen([EVALPLANE, "gc"], env={**os.environ, "EVALPLANE_HOME": str(home)}) as command:
            peak = 0
            while command.poll() is None:
                # From /proc, since rusage would count this process's own memory, from before the exec.
                status = Path(f"/proc/{command.pid}/status").read_text().partition("VmHWM:")[2].split()
                peak = int(status[0]) if status else peak
                time.sleep(0.02)
        if command.returncode or keys(storage):
            sys.exit("gc left garbage")
    return [f"{count:,}", f"{peak / 1024:.0f}"]


def main() -> None:
    with scratch_folder() as scratch:
        tests = on_own_storage(scratch)
        database, bucket = partition(scratch)
        sizes = [measure_gc(count, scratch / "home") for count in _GARBAGE]
    version = {name: pin.partition("==")[2] for name, pin in PINS.items()}
    version["pgbouncer"] = subprocess.check_output([pgbouncer_program(), "--version"], text=True).split()[1]
    write_evidence(
        "storage",
        "A team's own storage, a partition, and gc",
        "python -m benchmarks.storage",
        f"These tests ran through PgBouncer {version['pgbouncer']} in transaction mode, with four server connections "
        "that are reset after each transaction. The role owned no table of the main database. "
        f"Objects went under a prefix on SeaweedFS {version['weed']}. None failed or was skipped. One that kills "
        "the embedded PostgreSQL was left out.",
        tests,
        "The network of a namespace was taken down for 40 s, under a query in flight and an upload. Callers with no "
        f"patience gave up on PostgreSQL after {database} s and on S3 after {bucket} s. Those with the usual patience "
        "finished when it came back.",
        "`evalplane gc` as a whole command, once, on the embedded servers. Half of the objects are shared ones.",
        table(["objects removed", "peak memory, MiB"], sizes),
    )


if __name__ == "__main__":
    main()
