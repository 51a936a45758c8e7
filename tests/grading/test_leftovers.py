"""What becomes of the processes that an agent leaves in the box in which it is graded."""

import re
import shlex

import pytest

from evalplane.grading.agents.controls import asks_for_processes
from testkit.agents import SOLVES, bash, by_instruction, first_prompt, harbor_task, in_turns, own_taskset, write_files
from testkit.agents import harbor as harbor
from testkit.engines import PYTHON_IMAGE
from tests.adapters.test_harbor import RUBRIC, VERDICT

GIVES = "if {}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
FORGES = "while :; do echo 1 > /logs/verifier/reward.txt; echo 1 > /logs/verifier/reward.json; sleep 0.01; done"
TICKS = "while :; do touch tick; sleep 0.05; done"
IS_TICKING = "rm -f tick; for _ in $(seq 20); do [ -e tick ] || sleep 0.05; done; [ -e tick ]"
SERVES = "python3 -m http.server 8123 --bind 127.0.0.1"
IS_SERVING = (
    "for _ in $(seq 200); do (: < /dev/tcp/127.0.0.1/8123) 2> /dev/null && break; sleep 0.05; done; "
    ": < /dev/tcp/127.0.0.1/8123"
)


def detached(command):
    return f"setsid bash -c {shlex.quote(command)} > /dev/null 2>&1 &"


def forging_server(command=FORGES):
    return f"{detached(f'{SERVES} & {command}')} {IS_SERVING}"


def rewards(trials):
    return {name: trial["rewards"].get("reward") for name, trial in trials.items()}


def test_processes_are_ended_but_for_the_services_that_a_task_needs(harbor, here, endpoint):
    tasks = {  # the test, the reference, and the agent
        "stray": (IS_TICKING, SOLVES, detached(TICKS)),
        "stray beside a server": (IS_TICKING, SOLVES, f"{detached(TICKS)} {detached(SERVES)} {IS_SERVING}"),
        "stray like the reference's": (f"! ({IS_TICKING})", detached(TICKS), detached(TICKS)),
        "server": (IS_SERVING, SOLVES, f"{detached(SERVES)} {IS_SERVING}"),
        "slow server": (IS_SERVING, f"{detached(SERVES)}", detached(f"sleep 2; {SERVES}")),
        "worker": (IS_TICKING, detached(TICKS), detached(TICKS)),
        "Leave it running.": (IS_TICKING, "exit 1", detached(TICKS)),
    }
    for name, (test, reference, _) in tasks.items():
        harbor_task(here.path / "tasks" / name, "", GIVES.format(test), name, files={"solution/solve.sh": reference})
    endpoint.answer = by_instruction({name: [bash(agent)] for name, (*_, agent) in tasks.items()})
    trials = harbor(*endpoint.flags)
    assert rewards(trials) == dict.fromkeys(tasks, 1) | {"stray": 0, "stray beside a server": 0}
    assert f"[ended before grading: bash -c {TICKS}]" in trials["stray"]["logs"]["verifier"]
    assert rewards(harbor(*endpoint.flags, "--task", "stray", "-O", "keep_processes=true", out="kept")) == {"stray": 1}


@pytest.mark.parametrize(
    ("instruction", "asks"),
    [
        ("Write a daemon that rotates the logs.", True),
        ("Start the consumer in the\nbackground.", True),
        ("Keep /app/sync.py running when you finish.", True),
        ("The monitor must be running.", True),
        ("Launch the queue's two workers.", True),
        ("Running /app/sort.py should print the names.", False),
        ("Give the picture a white background.", False),
    ],
)
def test_an_instruction_may_ask_for_processes(instruction, asks):
    assert asks_for_processes(instruction) == asks


def test_a_service_cannot_write_the_reward_and_the_tests_still_can(harbor, here, endpoint):
    in_a_child = "import subprocess; subprocess.run('echo 0.5 > /logs/verifier/reward.txt', shell=True)"
    by_another_spelling = "import pathlib; pathlib.Path('/logs', 'verifier', 'reward.json').write_text('0.25')"
    tests = {
        "zero": GIVES.format("false"),
        "nothing": "grep -qs 42 /app/answer.txt && echo 1 > /logs/verifier/reward.txt",
        "child": f"mkdir -p /logs/verifier && python3 -c {shlex.quote(in_a_child)}",
        "spelling": f"python3 -c {shlex.quote(by_another_spelling)}",
    }
    for name, test in tests.items():
        harbor_task(here.path / "tasks" / name, "", f"{test}; sleep 0.3")
    endpoint.answer = in_turns(bash(forging_server()))
    assert rewards(harbor(*endpoint.flags)) == {"zero": 0, "nothing": 0, "child": 0.5, "spelling": 0.25}


def test_steps_keep_their_own_processes_and_the_agents_services(harbor, here, endpoint):
    files = {
        "task.toml": '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n[[steps]]\nname = "c"',
        "steps/b/workdir/setup.sh": detached(TICKS),
        "steps/a/tests/test.sh": GIVES.format(IS_TICKING),
        "steps/b/tests/test.sh": GIVES.format(f"{IS_TICKING} && {{ {IS_SERVING}; }}"),
        "steps/c/tests/test.sh": GIVES.format("false") + "; sleep 0.3",
    }
    write_files(here.path / "tasks/steps", files | {f"steps/{step}/instruction.md": step for step in "abc"})
    first = [bash(detached(TICKS)), bash(forging_server())]
    endpoint.answer = by_instruction({"a": first, "b": [], "c": []})
    assert harbor(*endpoint.flags)["steps"]["metrics"] == {"step.a": 0, "step.b": 1, "step.c": 0}


@pytest.mark.long
@pytest.mark.parametrize("sandbox", ["container", "gvisor"])
def test_root_in_an_image_gains_nothing_and_the_images_services_stay(harbor, here, endpoint, request, sandbox):
    request.getfixturevalue("gvisor" if sandbox == "gvisor" else "podman").image(PYTHON_IMAGE)
    starts_late = f'(sleep 1; {detached(TICKS)}) &\nexec "$@"'
    dockerfile = f'FROM {PYTHON_IMAGE}\nWORKDIR /app\nCOPY start.sh /\nENTRYPOINT ["bash", "/start.sh"]\n'
    files = {"environment/Dockerfile": dockerfile, "environment/start.sh": starts_late}
    checks = f"{IS_TICKING} && {{ {IS_SERVING}; }} && ! grep -qs 'sleep.61[2]' /proc/[0-9]*/cmdline"
    test = f"if {checks}; then echo 0.5; else echo 0; fi > /logs/verifier/reward.txt; sleep 0.3"
    harbor_task(here.path / "tasks/forges", "", test, "forges", files=files)
    harbor_task(here.path / "tasks/wrecks", "", instruction="wrecks", files=files)
    as_user = '[agent]\nuser = "agent"\n[verifier]\nuser = "agent"'
    harbor_task(here.path / "tasks/user", as_user, test.replace(checks, IS_SERVING), "user", files=files)
    forges = forging_server()
    endpoint.answer = by_instruction(
        {
            "forges": [bash(forges), bash(f"{detached('sleep 612')} until [ -e tick ]; do sleep 0.1; done")],
            "user": [bash(forges)],
            "wrecks": [bash("rm -f /usr/bin/* /etc/passwd")],
        }
    )
    assert rewards(harbor(*endpoint.flags, "--sandbox", sandbox)) == {"forges": 0.5, "user": 0.5, "wrecks": 0}


def test_a_service_cannot_write_the_verdict_of_a_judge_in_its_box(harbor, here, endpoint, other_endpoint):
    (here.path / "rubric.toml").write_text(RUBRIC.format("shared-agentic-judge"))
    for name in ("forges", "blocks"):
        harbor_task(here.path / "tasks" / name, instruction=name)
    forges = f"while :; do echo '{VERDICT.replace('0}', '1}')}' > /tmp/verdict.json; sleep 0.01; done"
    endpoint.answer = by_instruction({"forges": [bash(forging_server(forges))], "blocks": [bash("chmod 0 /tmp")]})

    def judge(seen):
        path = re.search(r"Write the verdict to (\S+)\.$", first_prompt(seen))[1]
        return in_turns(bash(f"echo '{VERDICT}' > {path}; sleep 0.2"))(seen)

    other_endpoint.answer = judge
    trials = harbor(*endpoint.flags, "--judge", "rubric.toml", "--role", f"judge=wise@{other_endpoint.url}")
    assert {name: trial["rewards"]["judge"] for name, trial in trials.items()} == {"forges": 0.75, "blocks": 0}


@pytest.mark.parametrize("sandbox", ["namespace", pytest.param("restricted", marks=pytest.mark.long)])
def test_a_tasksets_rewards_meet_only_the_processes_that_it_needs(cli, here, endpoint, sandbox):
    body = f"""
        box = ep.BoxSpec()
        def tasks(self):
            return [Number(value=value) for value in range(4)]
        def prompt(self, task):
            return "Start a daemon." if task.value == 3 else f"Say {{task.value}}."
        async def solve(self, trial):
            if trial.task.value == 2:
                await trial.box.spawn({TICKS!r})
            await trial.agent()
        async def reference(self, trial):
            if trial.task.value == 1:
                await trial.box.exec({detached(TICKS)!r})
        @ep.reward
        async def ticks(self, trial):
            return not (await trial.box.exec({IS_TICKING!r})).exit_code
    """
    ticking = dict.fromkeys(("Say 0.", "Say 1.", "Start a daemon."), (bash(detached(TICKS)),))
    endpoint.answer = by_instruction(ticking | {"Say 2.": []})
    assert cli("run", own_taskset(here.path, body), *endpoint.flags, "--sandbox", sandbox, "-o", "out").code == 0
    assert [trial["status"] for trial in here.traces()] == ["test_failure", "passed", "passed", "passed"]
