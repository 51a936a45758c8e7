"""`evalplane.evaluate`, as scripts and notebooks call it."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalplane as ep
from testkit.support import DOUBLE, task_row

pytestmark = pytest.mark.usefixtures("cli")

CELLS = [
    "import re, evalplane as ep\nfrom helpers import add",
    "NUMBER = re.compile(r'\\d+')\nclass Sum(ep.TaskData):\n    a: int\n    b: int\nSUMS = []\nfor n in range(3):\n    SUMS.append(Sum(a=n, b=7))",
    """
class Sums(ep.Taskset[Sum]):
    def tasks(self):
        return SUMS

    def prompt(self, task):
        return f"{task.a} + {task.b}"

    @ep.reward
    def correct(self, trial) -> bool:
        return NUMBER.findall(trial.text) == [str(add(trial.task.a, trial.task.b))]
""",
    "print(*(trial.status for trial in ep.evaluate(Sums, model=lambda prompt: '8', output='out').trials))",
]


def tasks(count):
    return [task_row(f"Own/{n}") for n in range(count)]


def test_rows_are_graded_in_a_running_loop_and_the_run_is_provable(cli):
    samples = ({"task_id": "Own/0", "solution": code} for code in (DOUBLE, "def f(x): return 0"))

    async def cell():
        return ep.evaluate("starter", dataset=tasks(1), samples=samples, k=1, output="out")

    result = asyncio.run(cell())
    assert [trial.status for trial in result.trials] == ["passed", "test_failure"]
    assert (result.score, result.validity, result.trials[0].answer.code) == (0.5, "valid", DOUBLE)
    assert "pass@1 50.0%" in repr(result)
    for command in (
        ["export", result.run_id, "-o", "run.zip"],
        ["verify", "run.zip"],
        ["replay", "run.zip"],
        ["regrade", "out"],
    ):
        assert cli(*command).code == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_function_runs_on_the_callers_thread_and_its_run_resumes(error):
    dataset, asked = tasks(3), []

    def model(prompt):
        assert prompt.messages[-1]["content"] in prompt
        asked.append(threading.current_thread())
        if len(asked) == 3:
            raise error
        return f"```python\n{DOUBLE}```"

    with pytest.raises(error) as raised:
        ep.evaluate("starter", model=model, dataset=dataset, output="out")
    assert "resume=True" in raised.value.__notes__[0]
    result = ep.evaluate("starter", model=model, dataset=dataset, output="out", resume=True)
    assert result.counts == {"passed": 3}
    assert result.run_id in raised.value.__notes__[0]
    assert asked == [threading.current_thread()] * 4


def test_an_async_function_off_the_main_thread_and_on_the_callers_loop():
    loops = []

    async def model(prompt):
        loops.append(asyncio.get_running_loop())
        return "    return 2 * x\n"

    async def cell():
        return await ep.evaluate_async("starter", samples=model, **arguments), asyncio.get_running_loop()

    arguments = {"dataset": tasks(1), "generation": {"preset": "base"}}
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(ep.evaluate, "starter", model=model, **arguments).result().score == 1
    result, loop = asyncio.run(cell())
    assert (result.score, loops[-1]) == (1, loop)


def test_a_taskset_that_a_script_defines(cli, here):
    (here.path / "helpers.py").write_text("def add(a, b):\n    return a + b\n")
    (here.path / "script.py").write_text("\n".join(CELLS))
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["test_failure", "passed", "test_failure"], done.stderr
    assert cli("replay", here.read("out/run.json")["run_id"]).code == cli("regrade", "out").code == 0


def test_tasks_that_a_call_has_changed_are_not_rebuilt_as_they_were(here):
    (here.path / "helpers.py").write_text("from operator import add")
    changed = "from collections import deque\nSUMS = deque(Sum(a=a, b=7) for a in range(3))\nSUMS.popleft()"
    (here.path / "script.py").write_text("\n".join([*CELLS[:2], changed, *CELLS[2:]]))
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=False)
    assert "uses SUMS, which has changed since it was assigned" in done.stderr.replace("NUMBER or ", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"samples": [{"task_id": "Starter/0", "solution": ""}, {"task_id": "x", "solution": ""}]},
            "^samples, row 2: ",
        ),
        ({"samples": ["pass"]}, "samples, row 1: should be a dict"),
        ({"solver": "nop", "repeat": 2}, "Did you mean repeats"),
        ({"model": "m", "temperature": 1}, "goes in generation"),
        ({"model": str, "server": "http://127.0.0.1:1"}, "cannot call a function"),
        ({"taskset": type("Local", (), {})}, "top level"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ep.EvalplaneError, match=message):
        ep.evaluate(**{"taskset": "starter", **arguments})
