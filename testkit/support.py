"""What several test files need: small datasets, and commands as real processes."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import psutil

from evalplane.control_plane.artifacts import run_scope, scope_prefix
from testkit.fork_server import Forked, Forker

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("EVALPLANE_TEST_DATA") or ROOT.parent / "shared" / "data")
EVALPLANE = [sys.executable, "-m", "evalplane"]
DOUBLE = "def f(x):\n    return 2 * x\n"

forker = Forker() if "PYTEST_VERSION" in os.environ else None


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def task_row(task_id="Own/0", body="    return 2 * x\n", base=((1,), (2,)), plus=((3,),), name="f", **changes):
    """An EvalPlus row. Each is unique, so that tests share no cached verdicts."""
    return {
        "task_id": task_id,
        "prompt": f"# {secrets.token_hex(4)}\ndef {name}(x):\n",
        "entry_point": name,
        "canonical_solution": body,
        "base_input": base,
        "plus_input": plus,
        "atol": 0,
        **changes,
    }


class Workspace:
    def __init__(self, path):
        self.path = path

    def jsonl(self, name, rows):
        (self.path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.path / name

    def job(self, solutions, tasks=None, taskset="starter"):
        """The arguments of a run that grades each solution on each task."""
        tasks = tasks or [task_row()]
        samples = [{"task_id": task["task_id"], "solution": solution} for task in tasks for solution in solutions]
        return [
            "run",
            taskset,
            "--dataset",
            self.jsonl("tasks.jsonl", tasks),
            "--samples",
            self.jsonl("s.jsonl", samples),
        ]

    def model_job(self, endpoint, tasks):
        dataset = self.jsonl("tasks.jsonl", [task_row(f"Own/{n}") for n in range(tasks)])
        return ["run", "starter", "--dataset", dataset, *endpoint.flags]

    def slow_job(self, tasks=6, samples=16, seconds=0.02):
        """Right, wrong and repeated programs that take a while."""
        solutions = [
            f"import time\ntime.sleep({seconds})\ndef f(x):\n    return {2 + (n % 3 == 0)} * x  # {min(n, samples - 3)}\n"
            for n in range(samples)
        ]
        return self.job(solutions, [task_row(f"Own/{n}") for n in range(tasks)])

    def traces(self, folder="out"):
        lines = [json.loads(line) for line in (self.path / folder / "traces.jsonl").read_text().splitlines()]
        return sorted(lines, key=lambda line: (line["task_id"], line["sample"]))

    def verdicts(self, folder="out"):
        return [
            (trial["task_id"], trial["sample"], trial["status"], trial["reason"], trial["rewards"])
            for trial in self.traces(folder)
        ]

    def read(self, name):
        return json.loads((self.path / name).read_text())

    def has_trials(self, folder="out"):
        path = self.path / folder / "traces.jsonl"
        return path.exists() and path.stat().st_size > 0


def packs(storage, run_id):
    return [entry.key for page in storage.objects.pages(scope_prefix(run_scope(run_id))) for entry in page]


def launch(arguments, environment, **streams):
    """A command as a process of its own: forked in tests, and from a cold start in benchmarks."""
    arguments, options = [*map(str, arguments)], {"env": environment, "stdin": subprocess.DEVNULL, **streams}
    if forker and forker.suits(environment):
        return Forked(forker, arguments, **options)
    return subprocess.Popen([*EVALPLANE, *arguments], **options)


def start(*arguments, home=None, **environment):
    environment = {**os.environ, **environment, **({"EVALPLANE_HOME": str(home)} if home else {})}
    return launch(arguments, environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    return Done(process.returncode, out, err)


def wait_for(condition, seconds=90, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descendants(process, mentioning=""):
    found = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if mentioning in " ".join(child.cmdline()):
                    found.append(child)
    return found


def server_process(home, name):
    """The embedded server of a state folder that the test made, if it runs."""
    with contextlib.suppress(OSError, IndexError, psutil.Error):
        process = psutil.Process(int((home / f"{name}.pid").read_text().split()[0]))
        if is_alive(process) and str(home) in " ".join(process.cmdline()):
            return process
    return None


@contextlib.contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
