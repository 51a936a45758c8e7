"""Whose fault it is when a verifier goes wrong, and which number is its reward."""

import json
import os
import tempfile

import pytest

from evalplane.adapters.harbor.verifier import POSSIBLE_FAILURE, find_signs
from testkit.agents import (
    CHECKS_ANSWER,
    SEPARATE,
    SOLVES,
    bash,
    by_instruction,
    harbor_task,
    in_turns,
    own_taskset,
    write_files,
)
from testkit.agents import harbor as harbor

WRITES = "echo {} > /logs/verifier/reward.txt"
RUNS_ITS_CODE = f'[ ! -e /app/answer.txt ] || [ "$(cat /app/answer.txt)" = 42 ] || . /app/answer.txt; {CHECKS_ANSWER}'
INSTALL_FAILS = (
    "no-such-installer get pytest; if no-such-pytest; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
)


def answers(code):
    return bash(f"mkdir -p /app; echo '{code}' > /app/answer.txt")


def without_reference(folder):
    (folder / "solution/solve.sh").unlink()
    (folder / "solution").rmdir()


def outcomes(trials):
    return {name: (trial["status"], trial["rewards"].get("reward")) for name, trial in trials.items()}


def faults(cli, task):
    return [attempt["outcome"] for attempt in cli("show", "out", task, "--json").json["attempts"]].count("fault")


def assert_nothing_was_retried(cli, here):
    assert here.read("out/report.json")["validity"] == "valid"
    assert not any(faults(cli, trial["task_id"]) for trial in here.traces())


def test_an_agent_that_breaks_or_hangs_its_verifier_fails_once(cli, harbor, here, endpoint):
    quick = "timeout_sec = 2\n"
    tasks = {
        "exits": ("", answers("exit 0")),
        "hangs": (f"[verifier]\n{quick}", answers("sleep 600")),
        "hangs apart": (SEPARATE + quick, answers("sleep 600")),
        "garbles": (SEPARATE, answers("echo nonsense > /logs/verifier/reward.json")),
        "blocks the logs": ("", bash("rm -r /logs; touch /logs")),
        "removes its folder": ('[environment]\nworkdir = "/app"', bash("rmdir /app")),
        "fills the disk": ("[environment]\nstorage_mb = 2", bash("head -c 3000000 /dev/zero > /tmp/full")),
        "has no reference": ("", answers("exit 0")),
    }
    for name, (config, _) in tasks.items():
        harbor_task(here.path / "tasks" / name, config, RUNS_ITS_CODE, instruction=name)
    without_reference(here.path / "tasks/has no reference")
    endpoint.answer = by_instruction({name: [reply] for name, (_, reply) in tasks.items()})
    trials = harbor(*endpoint.flags)
    assert outcomes(trials) == {name: ("timeout" if "hangs" in name else "test_failure", 0) for name in tasks}
    assert all(trial["reason"].startswith("the agent's work broke the verifier: ") for trial in trials.values())
    assert_nothing_was_retried(cli, here)
    assert [sorted(note["tasks"]) for note in here.read("out/report.json")["notes"]] == [sorted(tasks)]


def test_the_reference_decides_for_tests_that_treat_right_and_wrong_work_differently(harbor, here, endpoint):
    is_right = "grep -qs 42 /app/answer.txt"
    tests = {
        "stops at a failure": f"set -e; {is_right}; {WRITES.format(1)}",
        "stops, no reference": f"set -e; {is_right} || (echo 1 failed; exit 1); {WRITES.format(1)}",
        "cannot pass": f"{is_right} || {WRITES.format(0)}",
    }
    for name, test in tests.items():
        harbor_task(here.path / "tasks" / name, SEPARATE, test, instruction=name)
    without_reference(here.path / "tasks/stops, no reference")
    endpoint.answer = by_instruction(dict.fromkeys(tests, ()) | {"cannot pass": [bash(SOLVES)]})
    assert outcomes(harbor(*endpoint.flags)) == {
        "stops at a failure": ("test_failure", 0),
        "stops, no reference": ("test_failure", 0),
        "cannot pass": ("infra_error", None),
    }


def test_an_agent_that_breaks_a_step_fails_the_later_ones_too(cli, harbor, here, endpoint):
    files = {"task.toml": "".join(f'[[steps]]\nname = "{step}"\n' for step in "abcd"), "tests/test.sh": RUNS_ITS_CODE}
    files |= {f"steps/{step}/solution/solve.sh": SOLVES for step in "abcd"}
    for name in ("tests", "set-up"):
        instructions = {f"steps/{step}/instruction.md": f"{name} {step}" for step in "abcd"}
        write_files(here.path / "tasks" / name, files | instructions | {"steps/b/workdir/setup.sh": "mkdir -p /data"})
    endpoint.answer = by_instruction(
        {"tests a": [bash(SOLVES)], "tests b": [answers("exit 0")], "set-up a": [bash(f"{SOLVES}; touch /data")]}
    )
    trials = harbor(*endpoint.flags)
    assert outcomes(trials) == dict.fromkeys(("tests", "set-up"), ("scored", 0.25))
    assert "at the step b, setup.sh" in trials["set-up"]["reason"]
    assert_nothing_was_retried(cli, here)


@pytest.mark.parametrize("solver", ["reference", pytest.param("nop", marks=pytest.mark.long)])
def test_a_verifier_that_cannot_install_its_tools_is_our_fault(harbor, here, solver):
    harbor_task(here.path / "tasks/a", test=INSTALL_FAILS)
    if solver == "nop":
        silent = f"no-such-pip install x &> /dev/null; no-such-check &> /dev/null; {WRITES.format(0)}"
        harbor_task(here.path / "tasks/silent", test=silent)
        harbor_task(here.path / "tasks/logged", SEPARATE, f"exec &> /logs/verifier/log; {INSTALL_FAILS}")
        without_reference(here.path / "tasks/logged")
    for trial in harbor("--solver", solver).values():
        assert trial["status"] == "infra_error"
        assert trial["reason"].startswith("verifier: it could not install its own tools")


def test_no_agent_makes_its_failure_look_like_a_failed_install(cli, harbor, here, endpoint):
    tool = "mkdir -p ~/.local/bin; printf '#!/bin/sh' > ~/.local/bin/frob; chmod +x ~/.local/bin/frob"
    tasks = {
        "prints": (RUNS_ITS_CODE, answers("echo E: Unable to locate package curl; no-such-pytest")),
        "breaks the installer": (
            f"mkdir /tmp/tool; cp -s /bin/true /tmp/tool/pytest; PATH=/tmp/tool; pytest && {WRITES.format(1)} || {WRITES.format(0)}",
            bash("touch /tmp/tool"),
        ),
        "lacks what was asked": (f"frob && {WRITES.format(1)} || {WRITES.format(0)}", bash("true")),
        "has no need of it": (f"no-such-apt install curl; {CHECKS_ANSWER}", bash("true")),
    }
    for name, (test, _) in tasks.items():
        harbor_task(here.path / "tasks" / name, "", test, name, files={"solution/solve.sh": f"{SOLVES}; {tool}"})
    endpoint.answer = by_instruction({name: [reply] for name, (_, reply) in tasks.items()})
    assert outcomes(harbor(*endpoint.flags)) == dict.fromkeys(tasks, ("test_failure", 0))
    assert_nothing_was_retried(cli, here)


def test_an_install_that_fails_only_once_costs_a_right_answer_nothing(cli, harbor, here, endpoint):
    test = f"if rm /tmp/outage; then no-such-uvx; {WRITES.format(0)}; else {CHECKS_ANSWER}; fi"
    harbor_task(here.path / "tasks/a", test=test)
    endpoint.answer = in_turns(bash(f"{SOLVES}; touch /tmp/outage"))
    assert outcomes(harbor(*endpoint.flags)) == {"a": ("passed", 1)}
    assert_nothing_was_retried(cli, here)


@pytest.mark.parametrize(
    ("output", "signs"),
    [
        ("curl: (56) CONNECT tunnel failed\n/tests/test.sh: line 9: uvx: command not found", {"uvx is missing"}),
        ("/tests/test.sh: 3: .venv/bin/pytest: not found", {".venv/bin/pytest is missing"}),
        ("/usr/bin/python3: No module named pytest", {"pytest is missing"}),
        ("\x1b[31mERROR: No matching distribution found for pytest==8.4.1", {"pip failed"}),
        ("error: Failed to fetch: `https://example.org/simple/pytest/`", {"uv failed"}),
        ("E: Unable to locate package curl\nconnect to port 80 failed", {"apt failed"}),
        ("pytest: error: unrecognized arguments: --ctrf", {"a plugin of pytest is missing"}),
        (
            "ERROR: No matching distribution found for pillow\nModuleNotFoundError: No module named 'PIL'\n1 error",
            {"the module PIL is missing"},
        ),
        ("E   ModuleNotFoundError: No module named 'openpyxl'\n1 error in 0.1s", {"the module openpyxl is missing"}),
        ("E   ModuleNotFoundError: No module named 'solution'\n1 error in 0.1s", set()),
        ("E: Unable to locate package curl\n=== 2 failed, 1 passed in 0.1s ===", {POSSIBLE_FAILURE}),
        ("/tests/test.sh: line 2: frob: command not found", {POSSIBLE_FAILURE}),
        ("/app/run.sh: line 2: other: command not found", {POSSIBLE_FAILURE}),
        ("curl: (7) Failed to connect to localhost port 8080\n1 failed", set()),
    ],
)
def test_the_signs_of_missing_tools(output, signs):
    assert find_signs(output, "uvx \\\n  --with openpyxl pytest /tests", "Build frob, so that pytest passes.") == signs


@pytest.mark.parametrize(
    ("script", "output", "is_sign"),
    [
        ("pip install pytest > /dev/null 2>&1", "", True),
        ("pip install pytest > /dev/null 2>&1", "1 failed", False),
        ("apt-get install -y ffmpeg &> /dev/null", "No such file or directory: 'ffmpeg'\n1 failed", True),
        ("apt-get install -y ffmpeg &> /dev/null", "No such file or directory: 'out.mp4'\n1 failed", False),
        ("mvn -q test", "[ERROR] Plugin surefire could not be found", True),
        ("mvn -q test", "Tests run: 3, Failures: 1", False),
        ("python3 /tests/check.py", "URLError: Temporary failure in name resolution", True),
        ("# Nothing to install.\npython3 /tests/check.py", "wrong answer", False),
    ],
)
def test_the_weak_sign_needs_no_installers_own_message(script, output, is_sign):
    assert find_signs(output, script, "") == ({POSSIBLE_FAILURE} if is_sign else set())


def test_the_reference_decides_where_a_download_may_have_failed(harbor, here, endpoint):
    failed_install = "echo E: Unable to locate package ffmpeg; echo 1 failed"
    stalls_once = f"rm /tmp/outage && sleep 600; : gem install x; echo 1 passed; {CHECKS_ANSWER}"
    tasks = {  # the test, and the agent
        "unknown installer": (f"cargo() {{ echo no registry; }}; cargo test; {WRITES.format(0)}", SOLVES),
        "needed by the tests": (f"{failed_install}; {WRITES.format(0)}", SOLVES),
        "not needed": (f"{failed_install}; {CHECKS_ANSWER}", "true"),
        "no reference": (f"{failed_install}; {CHECKS_ANSWER}", "true"),
        "stalls once": (stalls_once, f"{SOLVES}; touch /tmp/outage"),
    }
    for name, (test, _) in tasks.items():
        harbor_task(here.path / "tasks" / name, "[verifier]\ntimeout_sec = 3", test, name)
    for name in ("no reference", "stalls once"):
        without_reference(here.path / "tasks" / name)
    endpoint.answer = by_instruction({name: [bash(agent)] for name, (_, agent) in tasks.items()})
    assert outcomes(harbor(*endpoint.flags)) == {
        "unknown installer": ("infra_error", None),
        "needed by the tests": ("infra_error", None),
        "not needed": ("test_failure", 0),
        "no reference": ("test_failure", 0),
        "stalls once": ("passed", 1),
    }


def test_an_artifact_over_our_limit_is_our_fault_only_if_the_references_is_too(harbor, here, endpoint):
    large = f"{SOLVES}; truncate -s 300M /app/answer.txt"
    for name, reference in (("small", SOLVES), ("large", large)):
        harbor_task(here.path / "tasks" / name, SEPARATE, files={"solution/solve.sh": reference})
    endpoint.answer = in_turns(bash(large))
    assert outcomes(harbor(*endpoint.flags)) == {"small": ("test_failure", 0), "large": ("infra_error", None)}


def test_a_tier_that_shares_the_hosts_files_is_refused_before_any_call(cli, here, endpoint):
    done = cli("run", "harbor", "--dataset", harbor_task(here.path / "a"), "--sandbox", "restricted", *endpoint.flags)
    assert (done.code, "the restricted sandbox shares the host's files" in done.err, endpoint.seen) == (1, True, [])


def test_keys_are_never_averaged_into_a_reward(harbor, here):
    def writing(wrong, right=None):
        right, wrong = (f"echo '{json.dumps(given)}'" for given in (right or wrong, wrong))
        return f"if grep -qs 42 /app/answer.txt; then {right}; else {wrong}; fi > /logs/verifier/reward.json"

    tests = {
        "counts": writing({"passed": 0, "tests_run": 2}),
        "failures": writing({"failed": 1, "tests_run": 1}, {"failed": 0, "tests_run": 1}),
        "checks": writing({"correctness": 1, "performance": 0}, {"correctness": 1, "performance": 1}),
        "ratio": writing({"correct": 1, "speedup": 1.3}, {"correct": 1, "speedup": 1}),
        "bare": writing(1.0),
        "only": writing({"accuracy": 0.5}),
        "beside": f"{writing({'passed': 1, 'tests_run': 4})}; {WRITES.format(0.25)}",
    }
    for name, test in tests.items():
        harbor_task(here.path / "tasks" / name, test=test)
    trials = harbor("--solver", "nop")
    assert outcomes(trials) == {
        "counts": ("infra_error", None),
        "failures": ("infra_error", None),
        "checks": ("test_failure", 0),
        "ratio": ("infra_error", None),
        "bare": ("passed", 1),
        "only": ("scored", 0.5),
        "beside": ("scored", 0.25),
    }
    assert (
        "(passed = 0, tests_run = 2). Name the one that counts with --option reward_key" in trials["counts"]["reason"]
    )
    assert trials["checks"]["rewards"] == {"correctness": 1, "performance": 0, "reward": 0}
    words = ["--solver", "reference", "--task", "counts", "--task", "checks", "--option", "reward_key=passed"]
    assert outcomes(harbor(*words, out="chosen")) == {"counts": ("test_failure", 0), "checks": ("passed", 1)}


def test_an_agent_that_breaks_a_tasksets_rewards_through_its_box_fails_once(cli, here, endpoint):
    body = """
        box = ep.BoxSpec()
        hook_seconds = 3
        async def reference(self, trial):
            await trial.box.exec("echo 'echo 7' > out.sh; touch size")
        @ep.reward
        async def prints_seven(self, trial):
            return int((await trial.box.exec("sh out.sh")).stdout) == 7
        @ep.metric
        async def size(self, trial):
            return len(await trial.box.read("size"))
    """
    programs = {"Say 0.": "echo seven", "Say 1.": "sleep 600", "Say 2.": "echo 7"}
    endpoint.answer = by_instruction({prompt: [bash(f"echo {code} > out.sh")] for prompt, code in programs.items()})
    assert cli("run", own_taskset(here.path, body), *endpoint.flags, "-o", "out").code == 0
    crashed, hung, right = here.traces()
    assert [(trial["status"], trial["rewards"]["reward"]) for trial in (crashed, hung, right)] == [
        ("test_failure", 0),
        ("test_failure", 0),
        ("passed", 1),
    ]
    assert ("raised ValueError" in crashed["reason"], "cannot read size" in right["logs"]["metrics"]) == (True, True)

    cli("run", own_taskset(here.path, body.replace("== 7", "== SEVEN")), "--task", 2, *endpoint.flags, "-o", "faulty")
    assert [(trial["status"], "NameError" in trial["reason"]) for trial in here.traces("faulty")] == [
        ("infra_error", True)
    ]


def test_a_bug_that_only_right_work_reaches_is_not_the_agents_zero(cli, here, endpoint):
    body = """
        box = ep.BoxSpec()
        @ep.reward
        async def prints_seven(self, trial):
            done = await trial.box.exec("sh out.sh")
            return not done.exit_code and int(done.stdout) == SEVEN
    """
    endpoint.answer = in_turns(bash("echo 'echo 7' > out.sh"))
    cli("run", own_taskset(here.path, body), "-n", 1, *endpoint.flags, "-o", "out")
    assert [(trial["status"], "NameError" in trial["reason"]) for trial in here.traces()] == [("infra_error", True)]


ENDS_BOX = "kill -KILL $PPID"  # Only on `unsafe` can a command do this to the box's main process.
HAS_DONE = """
    box = ep.BoxSpec()
    @ep.reward
    async def done(self, trial):
        return not (await trial.box.exec({!r})).exit_code
"""


@pytest.mark.parametrize("is_outside", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_agent_that_ends_its_box_fails_once_with_no_further_call(cli, here, endpoint, is_outside):
    endpoint.answer = in_turns(bash("date +%N"), bash(ENDS_BOX))
    words = ["-n", 1, "--sandbox", "unsafe", *endpoint.flags, *(["--agent-command", ENDS_BOX] if is_outside else [])]
    assert cli("run", own_taskset(here.path, HAS_DONE.format("true")), *words, "-o", "out").code == 0
    (trial,) = here.traces()
    assert (trial["status"], "wrecked its box" in trial["reason"]) == ("test_failure", True)
    assert len(endpoint.seen) == trial["answer"]["traces"][0]["turns"] == (0 if is_outside else 2)
    assert_nothing_was_retried(cli, here)


@pytest.mark.parametrize(
    ("agent", "reward", "status", "retries"),
    [
        ("! mkdir {marks}/once || " + ENDS_BOX, "true", "passed", 1),
        pytest.param("true", ENDS_BOX, "infra_error", 3, marks=pytest.mark.long),
        pytest.param(
            "rmdir {marks}/odd || {{ mkdir {marks}/odd; " + ENDS_BOX + "; }}",
            "true",
            "test_failure",
            2,
            marks=pytest.mark.long,
        ),
    ],
    ids=["by chance", "whatever the agent does", "in each attempt but never when repeated"],
)
def test_a_box_that_is_lost(cli, here, endpoint, shared_folder, agent, reward, status, retries):
    endpoint.answer = in_turns(bash(agent.format(marks=shared_folder)))
    path = own_taskset(here.path, HAS_DONE.format(reward))
    cli("run", path, "-n", 1, "--sandbox", "unsafe", *endpoint.flags, "-o", "out")
    assert (here.traces()[0]["status"], faults(cli, "0")) == (status, retries)


@pytest.fixture
def shared_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield folder
