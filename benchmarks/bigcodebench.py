"""Verdicts, speed and memory beside BigCodeBench's evaluator. usage: python -m benchmarks.bigcodebench DATA [TASKS]"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import EVALPLANE, ROOT, met, read_jsonl, scratch_folder, table, write_evidence
from evalplane.adapters.bigcodebench.runtime import RUNTIME
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from evalplane.sandbox.host import usable_cores

PEER = ROOT / "build" / "bigcodebench"
PEER_NEEDS = (
    "appdirs fire pqdm tempdir tree-sitter tree-sitter-python wget transformers<5 datasets==2.17.0 pyarrow==14.0.1 "
    "gradio-client rich e2b==1.0.6 numpy==1.21.2 pandas==2.0.3 protobuf==3.20.3"
)
NOBODY = 65534
TARGET = 3

METHOD = """\
Qwen2.5-Coder-7B's real generations for {tasks:,} evenly spaced tasks of the June 2024 release, complete and calibrated.
The peer is `bigcodebench` 0.2.5 with `--execution local` on all cores. Both use the same Python, libraries and NLTK
data, and neither has a network. Each figure is from one whole command that checks the references and then grades the
samples, with nothing cached. Memory is the peak of the summed PSS of all processes, sampled every second. Ours includes
PostgreSQL and MinIO."""


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int


def measure(command: Sequence[object], servers_in: Path | None = None, **options: Any) -> Measured:
    """`servers_in` is a folder that the command's detached servers name in their arguments."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([*map(str, command)], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options)
    while process.poll() is None:
        roots = [process]
        if servers_in:
            everyone = psutil.process_iter(["cmdline"])
            roots += [other for other in everyone if str(servers_in) in " ".join(other.info["cmdline"] or ())]
        sizes = {}
        for root in roots:
            with contextlib.suppress(psutil.Error):
                for member in (root, *root.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        sizes[member.pid] = member.memory_full_info().pss
        peak = max(peak, sum(sizes.values()))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(1)
    if process.returncode:
        sys.exit(f"{command} ended with {process.returncode}")
    return Measured(time.perf_counter() - started, peak)


def install_peer(prefix: Path) -> None:
    if not (PEER / "installed").exists():
        subprocess.run([prefix / "bin/python", "-m", "venv", "--clear", "--system-site-packages", PEER], check=True)
        pip = [str(PEER / "bin/python"), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*pip, "--no-deps", "bigcodebench==0.2.5"], check=True)
        subprocess.run([*pip, *PEER_NEEDS.split()], check=True)
        (PEER / "installed").touch()


def run_peer(folder: Path) -> Measured:
    """The peer has no sandbox, and some tasks open connections. So it gets no network, no root, and only its folder."""
    programs = Programs(Settings(), runtime=RUNTIME)
    prefix = programs.box_python().mounts["/runtime"]
    install_peer(prefix)
    box = [programs.bubblewrap(), "--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
    box += ["--tmpfs", "/tmp", "--bind", folder, folder, "--chdir", folder]
    for path in ("/usr", "/bin", "/lib", "/lib64", "/etc", prefix, PEER):
        box += ["--ro-bind-try", path, path]
    environment = {
        "PATH": f"{PEER}/bin:/usr/bin:/bin",
        "HOME": str(folder),
        "NLTK_DATA": str(prefix / "lib/nltk_data"),
        "BIGCODEBENCH_OVERRIDE_PATH": str(folder / "tasks.jsonl"),
    }
    flags = ["--samples", folder / "samples.jsonl", "--execution", "local", "--parallel", usable_cores()]
    user = {} if os.geteuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    with (PEER / "last.log").open("w") as log:
        command = [*box, PEER / "bin/python", "-m", "bigcodebench.evaluate", "complete", "full", *flags]
        return measure(command, env=environment, stderr=log, **user)


def run_ours(folder: Path, home: Path) -> Measured:
    environment = os.environ | {"EVALPLANE_HOME": str(home)}
    subprocess.run([EVALPLANE, "runs"], env=environment, capture_output=True, check=True)  # Makes the database.
    files = ["--dataset", folder / "tasks.jsonl", "--samples", folder / "samples.jsonl", "-o", folder / "out"]
    return measure([EVALPLANE, "run", "bigcodebench", *files, "--no-cache"], home, env=environment)


def write_inputs(data: Path, count: int, folder: Path) -> int:
    rows = read_jsonl(data / "BigCodeBench-2024-06.jsonl.gz")
    count = min(count, len(rows))
    tasks = [rows[place * len(rows) // count] for place in range(count)]
    chosen = {task["task_id"] for task in tasks}
    samples = [row for row in read_jsonl(data / "qwen2.5-coder-7b/full_samples.jsonl.gz") if row["task_id"] in chosen]
    folder.mkdir()
    folder.chmod(0o777)
    for name, content in (("tasks.jsonl", tasks), ("samples.jsonl", samples)):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in content))
    return count


def compare_verdicts(folder: Path) -> str:
    theirs = json.loads((folder / "samples_eval_results.json").read_text())["eval"]
    failed_references = json.loads((folder / "samples_pass_at_k.json").read_text())["failed_tasks"]
    trials, differences = read_jsonl(folder / "out/traces.jsonl"), []
    for trial in trials:
        task_id = trial["task_id"]
        peer = "reference fails" if task_id in failed_references else theirs[task_id][0]["status"]
        ours = {"passed": "pass", "timeout": "timeout", "left_out": "reference fails"}.get(trial["status"], "fail")
        if ours != peer:
            differences.append([task_id, peer, trial["status"], trial["reason"][:120].replace("|", "/")])
    agreement = f"{len(trials) - len(differences):,} of {len(trials):,} samples have the same outcome in both."
    return f"{agreement}\n\n{table(['task', 'peer', 'evalplane', 'reason'], differences)}" if differences else agreement


def main(data: Path, count: int) -> None:
    with scratch_folder() as scratch:
        folder = scratch / "files"
        count = write_inputs(data, count, folder)
        peer, ours = run_peer(folder), run_ours(folder, scratch / "home")
        ratio, mib = peer.seconds / ours.seconds, [f"{run.peak_bytes >> 20:,} MiB" for run in (peer, ours)]
        speed = f"{TARGET} times as fast: {met(ratio >= TARGET)} ({ratio:.1f})"
        figures = [
            ["time", f"{peer.seconds:.1f} s", f"{ours.seconds:.1f} s", speed],
            ["memory", *mib, f"no more: {met(ours.peak_bytes <= peer.peak_bytes)}"],
        ]
        write_evidence(
            "bigcodebench",
            "BigCodeBench",
            f"python -m benchmarks.bigcodebench DATA {count}",
            METHOD.format(tasks=count),
            table(["", "peer", "evalplane", "target"], figures),
            compare_verdicts(folder),
            runtime=RUNTIME,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1140)
