"""Counts the source files that one sample and one reward cross.

usage: python -m benchmarks.code_paths [OTHER_CHECKOUT]

A checkout needs its own .venv. With another checkout, both are counted and evidence/code-paths.md is written.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from array import array
from collections.abc import Callable
from operator import sub
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import ROOT, read_jsonl, scratch_folder, table, write_evidence
from testkit.servers import ServerProcess

FEW, MANY = 20, 220
MAX_LINES = 2000  # in a source file

METHOD = f"""\
A sample or a reward crosses a file if a function in that file runs for each one. On the host, every Python call is
counted while {FEW} distinct programs are graded, and again for {MANY}. A file is listed if one of its functions gets
at least one more call for each further program. In the box, a file is listed if it is called for every program.

Samples go through `evalplane run starter --samples FILE -o DIR`, from reading the file to writing the run folder.
Rewards go through `POST /v1/rewards` with plain asserts, one request at a time. Both use the `namespace` tier.

Code that runs once for a run, or once for a batch of trials, is not counted. A file with a one-line helper counts as
much as any other. On a busy machine the counts are too high, since batches shrink and polling loops run more often."""

_HOST_TRACER = """
def _trace_calls():
    import dis, mmap, sys, threading
    resume = dis.opmap["RESUME"]
    with open({counts!r}, "r+b") as file:
        counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
    slots = {slots!r}
    def count(frame, event, _):
        if event == "call" and (slot := slots.get(frame.f_code.co_filename)) is not None:
            code = frame.f_code
            is_after_await = code.co_code[frame.f_lasti] == resume and code.co_code[frame.f_lasti + 1] & 3 == 3
            if not is_after_await:
                counts[slot * {max_lines} + code.co_firstlineno] += 1
    threading.setprofile(count)
    sys.setprofile(count)
_trace_calls()
"""

# A box can write no file of the host's. So its processes share flags in memory, which a graded program reads, clears
# and reports in an exception.
_BOX_TRACER = """
def _trace_calls():
    import builtins, mmap, sys
    slots = {slots!r}
    flags = mmap.mmap(-1, len(slots))
    def mark(frame, event, _):
        if event == "call" and (slot := slots.get(frame.f_code.co_filename)) is not None:
            flags[slot] = 1
    def report():
        called, flags[:] = [slot for slot in range(len(slots)) if flags[slot]], bytes(len(slots))
        raise RuntimeError("called %s" % called)
    builtins.report_calls = report
    sys.setprofile(mark)
if __name__ == "standalone":
    _trace_calls()
"""
_PROGRAM = "def clamp(value, low, high):\n    v{0} = max(low, min(value, high))\n    return v{0}\n"
_REPORTING_PROGRAM = _PROGRAM.replace("    return", "    if value == 42:\n        report_calls()\n    return")
_ASSERTS = ["assert clamp(5, 0, 10) == 5", "assert clamp(-3, 0, 10) == 0", "assert clamp(42, 0, 10) == 10"]


class CodePath(NamedTuple):
    host: list[str]
    box: list[str]

    @property
    def files(self) -> list[str]:
        return sorted({*self.host, *self.box})


class TracedCopy:
    """A copy of a checkout's package that counts its own calls, function by function."""

    def __init__(self, checkout: Path, folder: Path) -> None:
        package = shutil.copytree(checkout / "evalplane", folder / "source" / "evalplane")
        self._folder, self._counts = folder, folder / "counts"
        self._command = checkout / ".venv" / "bin" / "evalplane"
        self._environment = {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": ""}
        self.files = sorted(str(path.relative_to(package)) for path in package.rglob("*.py"))
        self._counts.write_bytes(bytes(8 * MAX_LINES * len(self.files)))
        on_host = {f"{package}/{name}": slot for slot, name in enumerate(self.files)}
        in_box = {f"/evalplane/{name}": slot for slot, name in enumerate(self.files)}
        in_box["/evalplane/standalone/__init__.py"] = None  # The tracer itself is there.
        with (package / "__init__.py").open("a") as file:
            file.write(_HOST_TRACER.format(counts=str(self._counts), slots=on_host, max_lines=MAX_LINES))
        with (package / "standalone" / "__init__.py").open("a") as file:
            file.write(_BOX_TRACER.format(slots=in_box))

    def sample_path(self) -> CodePath:
        return self._path(self._grade_samples)

    def reward_path(self) -> CodePath:
        flags = ("--no-workers", "--reward-boxes", 1)
        with ServerProcess(self._folder, *flags, program=self._command, **self._environment) as server:
            token = server.wait_until_ready().admin_token

            def grade(programs: list[str]) -> list[str]:
                bodies = [{"tests": {"asserts": _ASSERTS}, "items": [{"code": code}]} for code in programs]
                answers = [server.request("POST", "/v1/rewards", token, json=body).json() for body in bodies]
                return [answer["rewards"][0]["verdict"]["reason"] for answer in answers]

            return self._path(grade)

    def _grade_samples(self, programs: list[str]) -> list[str]:
        samples, output = self._folder / "samples.jsonl", self._folder / "run"
        samples.write_text("".join(json.dumps({"task_id": "Starter/0", "solution": code}) + "\n" for code in programs))
        shutil.rmtree(output, ignore_errors=True)
        flags = ["--samples", samples, "--task", "Starter/0", "--boxes", "1", "-o", output]
        environment = {**os.environ, **self._environment, "EVALPLANE_HOME": str(self._folder / "home")}
        subprocess.run([self._command, "run", "starter", *flags], env=environment, check=True, capture_output=True)
        return [trial["reason"] for trial in read_jsonl(output / "traces.jsonl")]

    def _path(self, grade: Callable[[list[str]], list[str]]) -> CodePath:
        reasons = grade([_REPORTING_PROGRAM.format(number) for number in range(FEW)])
        reports = [set(json.loads(re.findall(r"called (\[.*\])", reason)[0])) for reason in reasons]
        few, many = self._count_calls(grade, range(FEW)), self._count_calls(grade, range(FEW, FEW + MANY))
        growth = map(sub, many, few)
        on_host = {place // MAX_LINES for place, calls in enumerate(growth) if calls >= MANY - FEW}
        in_box = set.intersection(*reports)
        return CodePath([self.files[slot] for slot in sorted(on_host)], [self.files[slot] for slot in sorted(in_box)])

    def _count_calls(self, grade: Callable[[list[str]], list[str]], numbers: range) -> list[int]:
        before = array("Q", self._counts.read_bytes())
        reasons = grade([_PROGRAM.format(number) for number in numbers])
        if any(reasons):
            sys.exit(f"a correct program failed: {max(reasons)}")
        after = array("Q", self._counts.read_bytes())
        return list(map(sub, after, before))


def measure(checkout: Path) -> dict[str, CodePath]:
    with scratch_folder() as folder:
        copy = TracedCopy(checkout, folder)
        return {"sample": copy.sample_path(), "reward": copy.reward_path()}


def file_lists(paths: dict[str, CodePath]) -> str:
    rows = [
        [work, place, len(files), ", ".join(f"`{name}`" for name in files)]
        for work, path in paths.items()
        for place, files in (("host", path.host), ("box", path.box))
    ]
    return table(["path", "where", "files", "names"], rows)


def main(other: Path | None) -> None:
    ours = measure(ROOT)
    if other is None:
        print(file_lists(ours))
        return
    theirs = measure(other)
    commit = subprocess.check_output(["git", "describe", "--always"], cwd=other, text=True).strip()
    rows = [[f"one {work}", len(theirs[work].files), len(path.files)] for work, path in ours.items()]
    totals = table(["files crossed by", f"commit {commit}", "this commit"], rows)
    lists = ["## This commit", file_lists(ours), f"## Commit {commit}", file_lists(theirs)]
    command = "python -m benchmarks.code_paths OTHER_CHECKOUT"
    write_evidence("code-paths", "Files that a sample and a reward cross", command, METHOD, totals, *lists)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve() if sys.argv[1:] else None)
