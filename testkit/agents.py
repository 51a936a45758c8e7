"""Scripted agents, and small tasks for them."""

import json
import shutil
import textwrap
import tomllib

import pytest

from testkit.support import ROOT

EXAMPLES = ROOT / "examples"
CHECKS_ANSWER = (
    '[ "$(cat /app/answer.txt)" = 42 ] && echo 1 > /logs/verifier/reward.txt || echo 0 > /logs/verifier/reward.txt'
)
SOLVES = "mkdir -p /app && echo 42 > /app/answer.txt"
SEPARATE = 'artifacts = ["/app/answer.txt"]\n[verifier]\nenvironment_mode = "separate"\n'


def calling(*calls):
    """A reply that calls tools, each given as its name and arguments."""
    return {
        "finish_reason": "tool_calls",
        "tool_calls": [
            {
                "id": f"c{place}",
                "index": place,
                "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
            }
            for place, (name, given) in enumerate(calls)
        ],
    }


def bash(command):
    return calling(("bash", {"command": command}))


def turn_number(seen):
    return sum(message["role"] == "assistant" for message in seen.body["messages"])


def first_prompt(seen):
    return str(next(message["content"] for message in seen.body["messages"] if message["role"] == "user"))


def in_turns(*replies):
    """A script that sends the replies in order in each conversation, and then ends it."""
    return lambda seen: replies[turn] if (turn := turn_number(seen)) < len(replies) else {"content": "done"}


def by_instruction(scripts):
    return lambda seen: in_turns(*scripts[first_prompt(seen)])(seen)


@pytest.fixture
def harbor(cli, here):
    """Runs the tasks in the folder `tasks`, and returns the trials by task."""

    def run(*words, out="out"):
        done = cli("run", "harbor", "--dataset", "tasks", *words, "-o", out)
        assert (here.path / out / "traces.jsonl").exists(), done.err
        return {trial["task_id"]: trial for trial in here.traces(out)}

    return run


def tool_results(trace):
    return [message["content"] for message in trace["messages"] if message["role"] == "tool"]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#!/bin/bash\n{content}\n" if name.endswith(".sh") else textwrap.dedent(content))
    return folder


def harbor_task(folder, config="", test=CHECKS_ANSWER, instruction="Write 42 to /app/answer.txt.", **more):
    """Writes a Harbor task. It names no image, so it runs on any tier."""
    files = {"task.toml": config, "instruction.md": instruction, "tests/test.sh": test, "solution/solve.sh": SOLVES}
    return write_files(folder, files | more.get("files", {}))


def own_taskset(folder, body, name="own", head=""):
    """A taskset of three numbers, with `body` in its class."""
    start = f"""\
import evalplane as ep
{textwrap.dedent(head)}

class Number(ep.TaskData):
    value: int

class Own(ep.Taskset[Number]):
    def tasks(self):
        return [Number(value=value) for value in range(3)]

    def prompt(self, task):
        return f"Say {{task.value}}."

"""
    path = folder / f"{name}.py"
    path.write_text(start + textwrap.indent(textwrap.dedent(body), "    "))
    return path


def install_example(folder):
    """Lays out examples/tagged-programs as pip would. `folder` then has to be on the path."""
    example = EXAMPLES / "tagged-programs"
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    points = "".join(f"{name} = {target}\n" for name, target in project["entry-points"]["evalplane.tasksets"].items())
    files = {
        "METADATA": f"Name: {project['name']}\nVersion: 1\n",
        "entry_points.txt": f"[evalplane.tasksets]\n{points}",
    }
    write_files(folder / "tagged_programs-1.dist-info", files)
    shutil.copytree(example / "tagged_programs", folder / "tagged_programs")
    return folder


def tagged_answer(seen):
    """Right for the example's sum, and wrong for its other problems."""
    program = "print(sum(map(int, input().split())))\n"
    if "prompt" in seen.body:
        return {"content": f"{program}</program>\nProblem: another"}
    return {"content": f"Not this:\n```python\nprint(0)\n```\n<program>\n{program}</program>"}
