"""Verdicts and speed beside MultiPL-E's evaluator. usage: python -m benchmarks.multipl_e DATA [SAMPLES [LANGUAGE...]]

SAMPLES bounds the samples for each language. It needs root, and Debian's libjavatuples-java and lua-unit. Upstream's
evaluator has no sandbox, so it runs as `nobody`, in a scratch folder and in a network namespace of its own.
"""

import contextlib
import gzip
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import multipl_e_references as references
from benchmarks.harness import EVALPLANE, ROOT, read_jsonl, scratch_folder, table, write_evidence
from evalplane.adapters.multipl_e.layouts import LAYOUTS, toolchain
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from evalplane.domain.runtimes import Runtime
from evalplane.sandbox.host import usable_cores

SOURCE, COMMIT = "https://github.com/rowan-walshe/MultiPL-E", "fa495f0"
PEER = ROOT / "build" / "multipl-e"
JAVATUPLES, LUAUNIT = Path("/usr/share/java/javatuples.jar"), Path("/usr/share/lua/5.4/luaunit.lua")
NOBODY = 65534
CONFINED = f"unshare -npf --kill-child --mount-proc setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups"

METHOD = """\
Both sides use the same toolchains and all cores: upstream's evaluator is serial, so one runs on a share of the tasks
for each core. It has the real javatuples and luaunit. Each side is run once after a warm-up, with the verdict cache
off. evalplane's time includes starting its database and object store. Memory is the peak of all processes, with shared
pages counted once. `Qwen` is Qwen2.5-Coder-7B's published HumanEval generations. `mutants` is four model-written
references and seeded mutants of them."""


class Cost(NamedTuple):
    seconds: float
    memory: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.memory >> 20} MiB"


def measure(commands: Sequence[Sequence[object]], environment: dict[str, str], folder: Path) -> Cost:
    started, peak = time.perf_counter(), 0
    with (folder / "log").open("w") as log:
        running = [
            subprocess.Popen([*map(str, command)], env=environment, cwd=folder, stdout=log, stderr=log)
            for command in commands
        ]
    while unfinished := [process for process in running if process.poll() is None]:
        size = 0
        for member in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                size += member.memory_full_info().pss
        peak = max(peak, size)
        with contextlib.suppress(subprocess.TimeoutExpired):
            unfinished[0].wait(0.5)
    if any(process.returncode for process in running):
        sys.exit(f"{commands[0]} failed:\n{(folder / 'log').read_text()[-2000:]}")
    return Cost(time.perf_counter() - started, peak)


def install_peer(scratch: Path) -> Path:
    if not PEER.exists():
        subprocess.run(["git", "clone", "--quiet", "--filter=blob:none", "--no-checkout", SOURCE, PEER], check=True)
        subprocess.run(["git", "-C", PEER, "checkout", COMMIT, "--", "evaluation/src"], check=True)
    peer = shutil.copytree(PEER / "evaluation" / "src", scratch / "peer")
    java = peer / "eval_java.py"
    java.write_text(java.read_text().replace("/usr/multiple/javatuples-1.2.jar", str(JAVATUPLES)))
    (peer / "tqdm.py").write_text("tqdm = iter\n")  # only its progress bar
    return peer


def completion_files(data: Path, language: str, size: int) -> list[dict[str, Any]]:
    tasks = {row["name"]: row for row in read_jsonl(data / "tasks" / f"humaneval-{language}.jsonl.gz")}
    if language in references.BODIES:
        given = references.completions(language, max(0, size // len(references.TASKS) - 1))
        return [tasks[name] | {"completions": completions} for name, completions in given]
    rows = read_jsonl(data / "qwen2.5-coder-7b" / f"pred_{language}_output.jsonl.gz")[:size]
    return [tasks[row["task_id"]] | {"completions": [row["generation"].removeprefix(row["prompt"])]} for row in rows]


def run_peer(peer: Path, language: str, files: list[dict[str, Any]], folder: Path) -> Cost:
    programs = Programs(Settings(), runtime=Runtime(languages=(toolchain(language),)))
    prefix = programs._folders(toolchain(language))[0]
    home = folder.parent / "peer-home"
    environment = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "HOME": str(home), "TMPDIR": str(home), "LANG": "C.UTF-8"}
    environment |= {"LUA_PATH": f"{LUAUNIT.parent}/?.lua", "GOTOOLCHAIN": "local", "CONDA_PREFIX": str(prefix)}
    for writable in (home, folder / "peer"):
        writable.mkdir(exist_ok=True)
        os.chown(writable, NOBODY, NOBODY)
    if language == "go":  # Filling Go's build cache can take longer than upstream allows a program.
        (home / "empty_test.go").write_text('package empty\nimport "testing"\nfunc TestEmpty(t *testing.T) {}\n')
        measure([[*CONFINED.split(), "go", "test", home / "empty_test.go"]], environment, folder)
    shares = [folder / "samples" / str(core) for core in range(min(usable_cores(), len(files)))]
    python = [*CONFINED.split(), "/usr/bin/python3", peer / "main.py", "--max-workers", 1]
    return measure([[*python, "--dir", share, "--output-dir", "peer"] for share in shares], environment, folder)


def run_both(peer: Path, data: Path, language: str, files: list[dict[str, Any]], folder: Path) -> tuple[Cost, Cost]:
    for place, file in enumerate(files):
        share = folder / "samples" / str(place % usable_cores())
        share.mkdir(parents=True, exist_ok=True)
        (share / f"{file['name']}.json").write_text(json.dumps(file))
    command = [EVALPLANE, "run", "multipl-e", "--dataset", data / "tasks", "--samples", "samples", "-o", "ours"]
    ours = measure([[*command, "--no-cache"]], {**os.environ, "EVALPLANE_HOME": str(folder.parent / "home")}, folder)
    return ours, run_peer(peer, language, files, folder)


def read_results(folder: Path) -> dict[tuple[str, int], dict[str, Any]]:
    files = [json.loads(path.read_text()) for path in folder.rglob("*.results.json")]
    return {(file["name"], place): result for file in files for place, result in enumerate(file["results"])}


def passed(result: dict[str, Any]) -> bool:
    return bool(result["status"] == "OK" and result["exit_code"] == 0)


def published(data: Path, language: str) -> dict[tuple[str, int], bool]:
    if language in references.BODIES:
        return {(name, 0): True for name in references.TASKS}
    path = data / "qwen2.5-coder-7b" / f"humaneval-{language}-details.json.gz"
    details = json.loads(gzip.decompress(path.read_bytes()))
    return {(name, 0): results[0][1]["passed"] for name, results in details.items()}


def main(data: Path, size: int, languages: Sequence[str]) -> None:
    if os.geteuid() or not (JAVATUPLES.exists() and LUAUNIT.exists()):
        sys.exit(__doc__)
    verdicts, costs, differences = [], [], []
    with scratch_folder() as scratch:
        peer = install_peer(scratch)
        for language in languages:
            files, folder = completion_files(data, language, size), scratch / language
            warm_up = [files[0] | {"completions": files[0]["completions"][:1]}]
            run_both(peer, data, language, warm_up, scratch / f"{language}-warm-up")
            our_cost, peer_cost = run_both(peer, data, language, files, folder)
            ours, theirs = read_results(folder / "ours"), read_results(folder / "peer")
            known = published(data, language)
            differing = [key for key in theirs if passed(ours[key]) != passed(theirs[key])]
            unexpected = [key for key in ours if known.get(key, passed(ours[key])) != passed(ours[key])]
            for key in dict.fromkeys(differing + unexpected):
                reason = " ".join(ours[key]["stderr"].split())[:140].replace("|", "/")
                differences.append([language, *key, ours[key]["status"], theirs[key]["status"], known.get(key), reason])
            source = "mutants" if language in references.BODIES else "Qwen"
            counts = [len(theirs), sum(map(passed, ours.values())), len(differing), len(unexpected)]
            verdicts.append([language, source, *counts])
            costs.append([language, our_cost, peer_cost, f"{peer_cost.seconds / our_cost.seconds:.1f}"])
            own_differences = [row for row in differences if row[0] == language]
            print(*verdicts[-1], *costs[-1][1:], *own_differences, sep=" | ", flush=True)
    write_evidence(
        "multipl-e",
        "MultiPL-E beside upstream's evaluator",
        f"python -m benchmarks.multipl_e DATA {size}",
        METHOD,
        table(["language", "source", "samples", "passed", "differ from upstream", "from published"], verdicts),
        table(["language", "task", "sample", "evalplane", "upstream", "published as a pass", "reason"], differences),
        table(["language", "evalplane", "upstream", "times as fast"], costs),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 200, sys.argv[3:] or list(LAYOUTS))
