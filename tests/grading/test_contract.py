"""A taskset with its own `grade` gets what the built-in benchmarks get, through exported names alone."""

import hashlib
import json
import re
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

import evalplane as ep
from evalplane import grading
from evalplane.grading import agents, contest, registry
from testkit.agents import EXAMPLES, bash, calling, in_turns, install_example, own_taskset, tagged_answer
from testkit.runs import Parts
from testkit.support import ROOT, serving

SOURCE = EXAMPLES / "tagged-programs/tagged_programs"
SUM = "print(sum(map(int, input().split())))\n"
ONE_OF_THREE = [("primes", "test_failure"), ("sum", "passed"), ("vowels", "test_failure")]
RUNS_TESTS = """
    async def grade(self, task, answer, ctx):
        return await ctx.run_tests(answer.code, {"asserts": [f"assert f() == {task.value}", "assert f() < 2"]})
"""
HOLDS_TESTS = """import evalplane as ep
class Problem(ep.TaskData):
    tests: ep.Tests
class Own(ep.Taskset[Problem]):
    def tasks(self):
        yield Problem(tests=ep.Tests(asserts=["assert last([1, 2]) == 2"]))
    def prompt(self, task):
        return "Write a function last(items) that returns a list's last item."
    async def grade(self, task, answer, ctx):
        return await ctx.run_tests(answer.code, task.tests)
"""


@pytest.fixture
def installed(here, monkeypatch):
    monkeypatch.syspath_prepend(install_example(here.path / "site"))
    yield here.path / "site/tagged_programs"
    sys.modules.pop("tagged_programs", None)
    registry._registered.cache_clear()


def statuses(here, folder="out"):
    return [(trial["task_id"], trial["status"]) for trial in here.traces(folder)]


def test_the_example_is_short_and_valid(cli):
    assert len((SOURCE / "__init__.py").read_text().splitlines()) <= 60
    assert "3/3 tasks are valid" in cli("validate", SOURCE).out


def test_an_installed_benchmark_asks_once_and_its_bundle_replays(cli, here, endpoint, installed):
    endpoint.answer = tagged_answer
    done = cli("run", "tagged-programs", *endpoint.flags, "-o", "out", "--json")
    assert (done.code, statuses(here)) == (0, ONE_OF_THREE), done.err
    assert list(done.json["breakdown"]["difficulty"]) == ["easy", "medium"]
    body = endpoint.seen[0].body
    assert (len(endpoint.seen), body["temperature"], "tools" in body) == (3, 0, False)
    assert body["messages"][0] == {"role": "system", "content": "You are a careful Python programmer."}
    failed = here.traces()[0]
    assert (failed["reason"].startswith("stdio test 0"), failed["rewards"]) == (True, {"reward": 0.0})
    assert failed["answer"]["code"] == SUM

    assert cli("export", "out", "-o", "run.zip").code == 0
    assert cli("verify", "run.zip").code == 0
    replayed = cli("replay", "run.zip", "--json")
    assert (replayed.code, replayed.json["replayed"], replayed.json["environment"]) == (0, 3, []), replayed.err


def test_a_base_model_continues_the_base_prompt(cli, here, endpoint):
    endpoint.answer = tagged_answer
    assert cli("run", SOURCE, *endpoint.flags, "--preset", "base", "-o", "out").code == 0
    assert statuses(here) == ONE_OF_THREE
    body = endpoint.seen[0].body
    assert (body["prompt"].endswith("<program>\n"), body["max_tokens"], body["stop"]) == (True, 1024, ["</program>"])


def test_samples_have_statuses_and_a_cache_and_a_regrade_extracts_again(cli, here, installed):
    rows = [
        {"task_id": "sum", "solution": SUM},
        {"task_id": "sum", "completion": f"<program>{SUM}</program>"},
        {"task_id": "sum", "completion": f"<code>{SUM}</code>"},
        {"task_id": "sum", "solution": "while True: pass"},
    ]
    job = ["run", "tagged-programs", "--samples", here.jsonl("samples.jsonl", rows), "--time-limit", 0.3]
    assert cli(*job, "-o", "out").code == cli(*job, "-o", "again").code == 0
    assert [status for _, status in statuses(here)] == ["passed", "passed", "compile_error", "timeout"]
    assert all(trial["cached"] for trial in here.traces("again"))

    source = installed / "__init__.py"
    source.write_text(source.read_text().replace(r"<program>\n?(.*?)</program>", r"<\w+>(.*?)</\w+>"))
    assert cli("regrade", "out", "-o", "regraded").code == 0
    assert [status for _, status in statuses(here, "regraded")] == ["passed", "passed", "passed", "timeout"]


def test_it_gives_rewards(tier, installed):
    half = "<program>print(int(input()[0]) * 6 % 25)</program>"
    replies = [f"<program>{SUM}</program>", half, f"```python\n{SUM}```", {"code": SUM}]
    for taskset in ("tagged-programs", str(SOURCE)):
        assert [given.reward for given in ep.grade(replies, taskset=taskset, task_id="sum")] == [1, 0, 0, 1]
    assert ep.grade([half], taskset="tagged-programs", task_id="sum", reward="fraction")[0].reward == 0.5


def test_a_bundles_code_is_never_run_and_the_users_copy_decides(cli, here):
    path = own_taskset(here.path, RUNS_TESTS, head=f"open({str(here.path / 'imported')!r}, 'w').close()")
    samples = here.jsonl("samples.jsonl", [{"task_id": task, "solution": "f = lambda: 1"} for task in range(3)])
    assert cli("run", path, "--samples", samples, "-o", "out").code == cli("export", "out", "-o", "run.zip").code == 0
    (here.path / "imported").unlink()
    refused = cli("replay", "run.zip")
    assert (refused.code, "--taskset FILE.py" in refused.err, (here.path / "imported").exists()) == (2, True, False)
    assert cli("replay", "run.zip", "--taskset", path).code == 0

    path.write_text(path.read_text().replace("f() < 2", "f() < 1"))
    stricter = cli("replay", "run.zip", "--taskset", path, "--tries", 1, "--json").json
    assert [(change["task_id"], change["cause"]) for change in stricter["changes"]] == [("1", "environment")]
    path.write_text(path.read_text().replace("range(3)", "range(1, 4)"))
    assert "is not the one in your copy" in cli("replay", "run.zip", "--taskset", path).err


def test_replies_with_the_same_code_and_another_text_do_not_share_a_verdict(cli, here):
    body = """
        def grade(self, task, answer, ctx):
            checks = {"says it": answer.text.endswith(str(task.value)), "is short": len(answer.text) < 20}
            outcomes = [ep.TestOutcome(name=name, status="passed" if met else "failed") for name, met in checks.items()]
            return ep.Verdict.from_tests(outcomes)
    """
    rows = [{"task_id": 1, "completion": text} for text in ("It is 1", "It is 2")]
    path = own_taskset(here.path, body)
    assert cli("run", path, "--samples", here.jsonl("samples.jsonl", rows), "-o", "out").code == 0
    assert [verdict[2:] for verdict in here.verdicts()] == [
        ("passed", "", {"reward": 1.0}),
        ("test_failure", "says it: failed", {"reward": 0.0}),
    ]
    assert ep.grade(["It is 2"], taskset=str(path), task_id="1", reward="fraction")[0].reward == 0.5


def test_a_status_that_grade_changes_decides_the_reward(cli, here):
    body = """
        async def grade(self, task, answer, ctx):
            verdict = await ctx.run_tests(answer.code, {"asserts": "assert f() == 1"})
            return verdict.model_copy(update={"status": "policy_violation"}) if "import" in answer.code else verdict
    """
    path, programs = (
        str(own_taskset(here.path, body)),
        [{"code": "f = lambda: 1"}, {"code": "import os\nf = lambda: 1"}],
    )
    for kind in ("all", "fraction"):
        assert [given.reward for given in ep.grade(programs, taskset=path, task_id="0", reward=kind)] == [1, 0]


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ("1 / 0", "the taskset's grade raised ZeroDivisionError"),
        ("True", "gave True, and not a Verdict"),
        ("ep.Verdict(status='scored')", "no finite number as the reward 'reward'"),
        (
            "await ctx.run_tests('', {'cases': [{'args': [], 'expected': (1,)}], 'entry_point': 'f'})",
            "a tuple would become",
        ),
        ("await ctx.box(ep.BoxSpec())", "set `box` or `grading_box`"),
    ],
)
def test_a_mistake_in_grade_is_not_a_wrong_answer(cli, here, returned, cause):
    path = own_taskset(here.path, f"async def grade(self, task, answer, ctx):\n    return {returned}\n")
    cli("run", path, "--solver", "nop", "-n", 1, "-o", "out")
    (trial,) = here.traces()
    assert (trial["status"], cause in trial["reason"]) == ("infra_error", True), trial["reason"]


def test_cases_in_a_task_keep_their_values_or_are_refused(cli, here):
    source = """import evalplane as ep
class Problem(ep.TaskData):
    tests: ep.Tests
class Own(ep.Taskset[Problem]):
    def tasks(self):
        yield Problem(tests=ep.Tests(entry_point="f", cases=[{"args": [{"b": 1, "a": 2}], "expected": EXPECTED}]))
    async def grade(self, task, answer, ctx):
        return await ctx.run_tests(answer.code, task.tests)
    def reference(self, trial):
        return "def f(table): return [*table, float('inf'), 10**30]"
"""
    (here.path / "own.py").write_text(source.replace("EXPECTED", "['b', 'a', float('inf'), 10**30]"))
    assert "1/1 tasks are valid" in cli("validate", "own.py").out
    (here.path / "own.py").write_text(source.replace("EXPECTED", "('b', 'a')"))
    assert "task 0: cases hold only what JSON can" in cli("validate", "own.py").err


def test_one_reply_can_be_graded_in_a_full_box_and_in_warm_ones(cli, here, endpoint):
    body = """
        grading_box = ep.BoxSpec()

        async def grade(self, task, answer, ctx):
            box = await ctx.box(self.grading_box)
            printed = (await box.exec(answer.text)).stdout
            return await ctx.run_tests(f"f = lambda: {int(printed)}", {"asserts": f"assert f() == {task.value}"})
    """
    endpoint.answer = lambda seen: {"content": "echo 1"}
    assert cli("run", own_taskset(here.path, body), *endpoint.flags, "-o", "out").code == 0
    assert statuses(here) == [("0", "test_failure"), ("1", "passed"), ("2", "test_failure")]
    assert not any("tools" in seen.body for seen in endpoint.seen)
    assert cli("replay", here.read("out/run.json")["run_id"], "--json").json["replayed"] == 3


def test_an_agents_last_reply_or_its_box_can_be_graded_by_tests(cli, here, endpoint):
    with_tool = RUNS_TESTS + '\n    @ep.tool\n    def hint(self) -> str:\n        """A hint."""\n        return "1"\n'
    endpoint.answer = in_turns(calling(("hint", {})), {"content": "```python\ndef f():\n    return 1\n```"})
    assert cli("run", own_taskset(here.path, with_tool), *endpoint.flags, "-o", "tool").code == 0
    with_box = """
        box = ep.BoxSpec()

        async def grade(self, task, answer, ctx):
            program = (await ctx.live_box().exec("cat /tmp/f.py")).stdout
            return await ctx.run_tests(program, {"asserts": f"assert f() == {task.value}"})
    """
    endpoint.answer = in_turns(bash("echo 'f = lambda: 1' > /tmp/f.py"))
    assert cli("run", own_taskset(here.path, with_box), *endpoint.flags, "-o", "box").code == 0
    for folder in ("tool", "box"):
        assert statuses(here, folder) == [("0", "test_failure"), ("1", "passed"), ("2", "test_failure")]


def test_a_judge_weighs_in_beside_grade(cli, here, endpoint):
    (here.path / "rubric.toml").write_text('[[criteria]]\nname = "good"\ndescription = "It is good."')
    replies = {"wise": '{"criteria": {"good": 0.5}}', "scripted": "```python\nf = lambda: 0\n```"}
    endpoint.answer = lambda seen: {"content": replies[seen.body["model"]]}
    judged = ["--judge", "rubric.toml", "--role", "judge=wise"]
    assert cli("run", own_taskset(here.path, RUNS_TESTS), "-n", 1, *endpoint.flags, *judged, "-o", "out").code == 0
    assert here.traces()[0]["rewards"] == {"task": 1.0, "judge": 0.5, "reward": 0.75}


def test_reward_methods_get_presets_and_rewards_and_may_share_a_name_with_a_hook(cli, here, endpoint):
    body = """
        runtime = "mine"

        def extract_code(self, text):
            return text.strip()

        def grade(self, text, value):
            return self.extract_code(text) == str(value)

        @ep.reward
        def said(self, trial):
            return self.grade(trial.text, trial.task.value)
    """
    path = own_taskset(here.path, body)
    endpoint.answer = lambda seen: {"content": " 1"}
    assert cli("run", path, *endpoint.flags, "--preset", "base", "-o", "out").code == 0
    assert statuses(here) == [("0", "test_failure"), ("1", "passed"), ("2", "test_failure")]
    assert {seen.body["prompt"] for seen in endpoint.seen} == {"Say 0.", "Say 1.", "Say 2."}
    assert [given.reward for given in ep.grade(["1", "2"], taskset=str(path), task_id="1")] == [1, 0]


def test_a_job_gets_the_same_verdict_in_a_trial_and_in_a_reward_request(cli, here):
    tests = ep.Tests(asserts=["assert f(1) == 2", "assert f(2) == 4"])
    programs = ["f = lambda x: 2 * x", "f = lambda x: x + 1", "def f(x):\n    while True: pass", "def f("]
    limits = ep.Limits(time=0.2, time_factor=0)
    jobs = [ep.GradingJob(program=program, tests=tests, limits=limits).model_dump_json() for program in programs]
    body = """
        async def grade(self, task, answer, ctx):
            return await ctx.run_job(ep.GradingJob.model_validate_json(answer.code))
    """
    samples = here.jsonl("samples.jsonl", [{"task_id": 0, "solution": job} for job in jobs])
    assert cli("run", own_taskset(here.path, body), "--samples", samples, "-o", "out").code == 0
    rewards = ep.grade([{"code": json.loads(job)["program"]} for job in jobs], tests=tests, limits=limits)
    assert [verdict[2:4] for verdict in here.verdicts()] == [
        (got.verdict.status, got.verdict.reason) for got in rewards
    ]
    assert [got.verdict.status for got in rewards] == ["passed", "test_failure", "timeout", "compile_error"]


def test_a_taskset_without_grade_may_use_the_other_members_names(cli, here):
    body = """
        task_type, overrides, has_agent, grades_code, reward_names = "coding", {}, False, True, None

        def load_tasks(self):
            return [self.parse_task(value) for value in range(3)]

        def parse_task(self, value):
            return Number(value=value)

        def tasks(self):
            return self.select_tasks(self.load_tasks())

        def select_tasks(self, tasks):
            return tasks[1:]

        def make_grader(self, value):
            return lambda text: text == str(value)

        @ep.tool
        def read_samples(self) -> str:
            "Some samples."

        @ep.reward
        def has_reference(self, trial):
            return self.make_grader(trial.task.value)(trial.text)

        def reference(self, trial):
            return str(trial.task.value)
    """
    assert "2/2 tasks are valid" in cli("validate", own_taskset(here.path, body)).out


def test_the_default_extraction_looks_for_what_the_tests_call(cli, here, endpoint):
    (here.path / "own.py").write_text(HOLDS_TESTS)
    program = "def last(items):\n    return items[-1]\n"
    chat = f"```python\n{program}```\nUsage:\n```python\nprint(last(input().split()))\n```"
    endpoint.answer = lambda seen: {"content": f"\n\n{program}\nWrite a function" if "prompt" in seen.body else chat}
    for preset in ("chat", "base"):
        assert cli("run", "own.py", *endpoint.flags, "--preset", preset, "-o", preset).code == 0
        assert statuses(here, preset) == [("0", "passed")]
    assert [seen.body.get("max_tokens") for seen in endpoint.seen] == [None, 1024]


def test_a_reply_that_breaks_the_extraction_is_kept_for_a_regrade(cli, here, endpoint):
    broken = RUNS_TESTS + "\n    def extract_code(self, task, answer):\n        return answer.text.split('@')[1]\n"
    path = own_taskset(here.path, broken)
    endpoint.answer = lambda seen: {"content": "f = lambda: 0"}
    cli("run", path, "-n", 1, *endpoint.flags, "-o", "out")
    cli("regrade", "out", "-o", "unchanged")
    rewards = ep.grade(["f = lambda: 0", "@f = lambda: 0", "@"], taskset=str(path), task_id="0")
    assert [given.reward for given in rewards] == [None, 1, 0]
    path.write_text(path.read_text().replace("[1]", "[-1]"))
    cli("regrade", "out", "-o", "corrected")
    found = [statuses(here, folder)[0][1] for folder in ("out", "unchanged", "corrected")]
    assert (found, len(endpoint.seen)) == (["infra_error", "infra_error", "passed"], 1)
    cli("resume", "out", "--retry-errors")
    assert statuses(here)[-1] == ("0", "infra_error")


def test_a_package_that_the_reference_needs_too_is_not_the_programs_fault(cli, here):
    reference = """
    def reference(self, trial):
        return ["import absent", "f = lambda: 1"][trial.task.value]
    """
    path, program = own_taskset(here.path, RUNS_TESTS + reference), "import absent\nf = lambda: 0"
    samples = here.jsonl("samples.jsonl", [{"task_id": task, "solution": program} for task in range(3)])
    cli("run", path, "--samples", samples, "-o", "out")
    assert statuses(here) == [("0", "infra_error"), ("1", "test_failure"), ("2", "test_failure")]
    assert "the task's reference needs absent" in here.traces()[0]["reason"]
    items = [{"task_id": task, "code": program} for task in "01"]
    assert [given.reward for given in ep.grade(items, taskset=str(path), reward="fraction")] == [None, 0]


def test_a_download_is_the_default_dataset(cli, here):
    (here.path / "published.txt").write_text(published := f"1 2 {here.path.stat().st_mtime_ns}")
    (here.path / "mine.txt").write_text("7")
    with serving(partial(SimpleHTTPRequestHandler, directory=here.path)) as url:
        body = f"""
            def dataset_downloads(self):
                return [Download("{url}/published.txt", "{hashlib.sha256(published.encode()).hexdigest()}")]

            def tasks(self):
                return [Number(value=word) for word in self.dataset.read_text().split()]

            @ep.reward
            def said(self, trial):
                return False
        """
        path = own_taskset(here.path, body, head="from evalplane.grading import Download")
        assert cli("run", path, "--solver", "nop", "-o", "out").code == 0
        assert cli("run", path, "--solver", "nop", "--dataset", "mine.txt", "-o", "mine").code == 0
    assert (len(here.traces()), len(here.traces("mine"))) == (3, 1)


def test_an_own_graders_verdict_gets_its_reward_from_its_status(cli, here):
    head = """
        class Lenient:
            needs = "answer"

            async def grade(self, task, answer, ctx):
                return ep.Verdict(status="passed")
    """
    path = own_taskset(here.path, "def make_grader(self, task):\n    return Lenient()", head=head)
    assert cli("run", path, "--solver", "nop", "-n", 1, "-o", "out").code == 0
    assert here.traces()[0]["rewards"] == {"reward": 1.0}
    assert ep.grade(["pass"], taskset=str(path), task_id="0")[0].reward == 1


def test_an_installed_subclass_does_not_inherit_a_grader_digest(installed):
    (installed / "__init__.py").write_text(
        "from evalplane.grading.contest import ContestTaskset\nclass TaggedPrograms(ContestTaskset): pass"
    )
    assert registry.installed_source("py:tagged-programs:TaggedPrograms") == installed / "__init__.py"


def test_a_bundle_sets_neither_options_nor_tasks_of_the_users_copy(cli, here):
    body = """
    has_plain_tasks = True

    class Options(ep.Options):
        count: int = 3

    def tasks(self):
        return [Number(value=value) for value in range(self.options.count)]
    """
    path = own_taskset(here.path, RUNS_TESTS + body)
    assert cli("run", path, "--solver", "nop", "-O", "count=1", "-o", "out").code == 0
    assert cli("export", "out", "-o", "run.zip").code == 0
    assert "add --option count=1" in cli("replay", "run.zip", "--taskset", path).err
    assert cli("replay", "run.zip", "--taskset", path, "-O", "count=1").code == 0

    parts = Parts.from_zip("run.zip")
    parts.edit("manifest.json", lambda manifest: manifest["options"]["values"].update(count=3))
    assert "gives its dataset 1 tasks" in cli("replay", parts.forge(cli), "--taskset", path).err


def test_the_reference_page_names_everything_that_is_public():
    page = (ROOT / "docs/reference/grading-api.md").read_text()
    members = [name for kind in (ep.Taskset, ep.Context) for name in vars(kind) if not name.startswith("_")]
    names = [*grading.__all__, *contest.__all__, *agents.__all__, *members]
    assert [name for name in names if not re.search(rf"`@?{name}[`(]", page)] == []
