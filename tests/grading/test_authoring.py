"""Tasksets that users write: loading, hooks, tools and compositions."""

import json
import re
import sys

import pytest

from evalplane.app.backends import open_backend
from evalplane.app.settings import Settings
from evalplane.domain import sources
from evalplane.grading import registry
from testkit.agents import (
    EXAMPLES,
    bash,
    calling,
    first_prompt,
    in_turns,
    own_taskset,
    tool_results,
    turn_number,
    write_files,
)
from testkit.support import finish, start

SAYS_IT = """
    @ep.reward
    def said(self, trial):
        return trial.text == str(trial.task.value)
"""


def says_it(seen):
    return {"content": re.search(r"\d+", first_prompt(seen))[0]}


def test_init_writes_a_taskset_that_is_valid_and_listed(cli, here):
    assert cli("init", "my-sums").code == 0
    assert len((here.path / "my-sums.py").read_text().splitlines()) <= 40
    done = cli("validate", "my-sums.py")
    assert (done.code, "10/10 tasks are valid" in done.out) == (0, True)
    listed = {entry["name"]: entry["summary"] for entry in cli("tasksets", "--json").json}
    assert listed["./my-sums.py"] == "Products of two numbers."
    assert all(listed[name] for name in ("harbor", "humaneval+"))
    again = cli("init", "my-sums")
    assert (again.code, "File exists" in again.err) == (2, True)


def test_an_endless_taskset_needs_a_number_and_takes_typed_options(cli, here, endpoint):
    path = EXAMPLES / "reverse_words.py"
    endpoint.answer = lambda seen: {"content": " ".join(seen.text.split(": ")[1].split()[::-1])}
    assert "is endless" in cli("run", path, *endpoint.flags).err
    assert (
        "--option length should be a valid integer" in cli("run", path, "-n", 1, "-O", "length=x", *endpoint.flags).err
    )
    assert "which has length" in cli("run", path, "-n", 1, "-O", "size=1", *endpoint.flags).err
    (here.path / "run.toml").write_text(f'taskset = "{path}"\nnum_tasks = 4\n[options]\nlength = 3\n')
    assert cli("run", "@", "run.toml", *endpoint.flags, "-o", "out").code == 0
    assert [(trial["status"], trial["metrics"], len(trial["answer"]["text"].split())) for trial in here.traces()] == [
        ("passed", {"similarity": 1.0}, 3)
    ] * 4
    assert str(EXAMPLES) not in json.dumps(here.read("out/run.json")["manifest"])
    assert "temperature" not in endpoint.seen[0].body


def test_the_word_game_has_tools_an_image_a_stop_condition_and_weights(cli, here, endpoint):
    endpoint.answer = in_turns(
        calling(("guess", "{not json"), ("guess", {"word": "no"}), ("a.b", {}), ("guess", {"word": "caner"})),
        calling(("guess", {"word": "crane"})),
    )
    assert cli("run", EXAMPLES / "word_game.py", "-n", 2, *endpoint.flags, "-o", "out").code == 0
    won, lost = here.traces()
    (trace,) = won["answer"]["traces"]
    assert (won["status"], won["rewards"], trace["ending"]) == (
        "scored",
        {"found": 1, "quick": 0.5, "reward": 0.875},
        "is_over",
    )
    assert (lost["rewards"]["reward"], lost["answer"]["traces"][0]["ending"]) == (0, "done")
    malformed, invalid, unknown, hint, _ = tool_results(trace)
    assert "should be a JSON object" in malformed
    assert invalid.startswith("error: word: String should match")
    assert "The tools are: guess" in unknown
    assert hint == "green yellow yellow yellow yellow"
    second = next(seen.body for seen in endpoint.seen if turn_number(seen) == 1)
    assert second["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert second["messages"][1]["tool_calls"][2]["function"]["name"] == "a_b"
    assert second["messages"][-1]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert second["tools"][0]["function"]["parameters"]["required"] == ["word"]


def test_kuhn_poker_has_a_trace_and_a_model_for_each_player(cli, here, endpoint, other_endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-solver-only-1")
    endpoint.answer, other_endpoint.model = lambda seen: {"content": "I BET"}, "another-1"
    other_endpoint.answer = lambda seen: {"content": "BET" if "hold the King" in str(seen.body) else "PASS"}
    role = f"opponent=other@{other_endpoint.url}"
    assert cli("run", EXAMPLES / "kuhn_poker.py", *endpoint.flags, "--role", role, "-o", "out").code == 0
    by_task = {trial["task_id"]: trial for trial in here.traces()}
    assert [by_task[name]["rewards"]["reward"] for name in ("Jack-Queen-seat0", "Jack-King-seat0")] == [1, -2]
    traces = by_task["Jack-Queen-seat1"]["answer"]["traces"]
    assert [(trace["role"], trace["model"], trace["turns"]) for trace in traces] == [
        ("opponent", "other", 2),
        ("solver", "scripted", 1),
    ]
    assert "hold the Jack" not in str(traces[1])
    assert not any("Authorization" in seen.headers for seen in other_endpoint.seen)
    used = here.read("out/report.json")["model"]
    assert used["input_tokens"] + used["output_tokens"] == endpoint.tokens + other_endpoint.tokens
    assert used["retries_per_trial"] == 0
    assert cli("export", "out", "-o", "run.zip").code == 0
    done = cli("verify", "run.zip")
    assert done.code == 0, done


def test_resume_takes_a_new_address_for_a_role(cli, here, endpoint, other_endpoint):
    endpoint.answer = other_endpoint.answer = lambda seen: {"content": "BET"}
    endpoint.script = lambda seen: (401, {"error": {"message": "no"}}) if seen.body["model"] == "other" else None
    words = [EXAMPLES / "kuhn_poker.py", "-n", 1, *endpoint.flags, "--role", f"opponent=other@{endpoint.url}"]
    assert cli("run", *words, "-o", "out").code == 1
    assert cli("resume", "out", "--role", f"opponent=other@{other_endpoint.url}").code == 0
    assert [seen.body["model"] for seen in other_endpoint.seen] == ["other"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / trial.task.value > 0", "said raised ZeroDivisionError: division by zero (own.py, line 17)"),
        ("return bool(trial.task.value) or __import__('sys').exit(3)", "SystemExit(3)"),
        ("return trial.task.value > 0 or float('nan')", "gave nan, and not a bool or a finite number"),
        ("return trial.task.value > 0 or __import__('time').sleep(60)", "said took over 2 s"),
    ],
)
def test_a_hook_that_fails_costs_only_its_own_trial(cli, here, endpoint, body, cause):
    path = own_taskset(here.path, f"hook_seconds = 2\n@ep.reward\ndef said(self, trial):\n    {body}\n")
    cli("run", path, *endpoint.flags, "-o", "out")
    broken, *others = here.traces()
    assert (broken["status"], [trial["status"] for trial in others]) == ("infra_error", ["passed"] * 2)
    assert cause in broken["reason"]
    assert "raised" not in cause or body in broken["logs"]["error"]
    assert broken["answer"]["traces"][0]["turns"] == 1


def test_a_hook_that_is_still_in_native_code_does_not_abort_the_command(cli, here):
    body = """
        hook_seconds = 0.2

        @ep.reward
        def said(self, trial):
            slow = pydantic.AfterValidator(lambda _: time.sleep(0.001))
            pydantic.TypeAdapter(list[typing.Annotated[int, slow]]).validate_python([0] * 100_000)
    """
    path = own_taskset(here.path, body, head="import pydantic, time, typing")
    done = finish(start("run", path, "-n", "1", "--solver", "nop", "--json"))
    assert (done.code, done.json["counts"]) == (1, {"infra_error": 1}), done


def test_a_hook_that_awaits_what_it_has_cancelled_ends_its_trial(cli, here):
    body = """
        @ep.reward
        async def said(self, trial):
            (other := asyncio.create_task(asyncio.sleep(60))).cancel()
            await other
    """
    cli("run", own_taskset(here.path, body, head="import asyncio"), "-n", 1, "--solver", "nop", "-o", "out")
    assert "said raised CancelledError" in here.traces()[0]["reason"]


def test_a_spent_budget_inside_the_authors_task_group_stops_the_run_and_fails_no_trial(cli, here, endpoint):
    solve = """
    async def solve(self, trial):
        async with asyncio.TaskGroup() as group:
            group.create_task(trial.agent())
    """
    path, endpoint.answer = own_taskset(here.path, SAYS_IT + solve, head="import asyncio"), says_it
    assert "the budget is spent" in cli("run", path, *endpoint.flags, "--max-total-tokens", 10, "-o", "out").err
    assert cli("resume", "out", "--max-total-tokens", 10**6).code == 0
    assert [trial["status"] for trial in here.traces()] == ["passed"] * 3


def test_a_box_that_runs_out_of_memory_in_its_set_up_is_no_wrong_answer(cli, here):
    setup = "\n    def setup(self, trial):\n        raise BoxOutOfMemory('the box was killed')\n"
    path = own_taskset(here.path, SAYS_IT + setup, head="from evalplane.domain.boxes import BoxOutOfMemory")
    cli("run", path, "-n", 1, "--solver", "nop", "-o", "out")
    assert [(trial["status"], trial["reason"]) for trial in here.traces()] == [
        ("infra_error", "set-up: the box was killed")
    ]


def test_a_worker_makes_one_instance_and_its_tasks_are_those_that_were_planned(cli, here):
    source = """
        import math, time
        import evalplane as ep

        class Words(ep.TaskData):
            words: dict[str, list[frozenset[str]]]
            most: float | None

        class Own(ep.Taskset[Words]):
            def __init__(self, *given):
                super().__init__(*given)
                open("instances", "a").write("+")
                time.sleep(0.1)

            def tasks(self):
                return [Words(words={"all": [frozenset("abcdefghij")]}, most=math.inf)] * 3

            @ep.reward
            def is_endless(self, trial):
                return trial.task.most == math.inf
    """
    write_files(here.path, {"own.py": source})
    assert cli("run", "own.py", "--solver", "nop", "-o", "out").code == 0
    assert (here.path / "instances").read_text() == "++", "one to plan, and one to work"
    assert [trial["status"] for trial in here.traces()] == ["passed"] * 3
    with open_backend(Settings()) as backend:
        stored = backend.read(backend.run(here.read("out/run.json")["run_id"])).task("0")
    assert json.loads(stored.data)["fields"]["words"] == {"all": [list("abcdefghij")]}


def test_dicts_in_tasks_and_options_keep_their_order(cli, here):
    source = """
        import pydantic
        import evalplane as ep

        class Pair(pydantic.BaseModel):
            z: int = 1
            a: int = 2

        class Choices(ep.TaskData):
            pair: Pair = Pair()
            choices: list[dict[int, dict[str, int]]]
            shown: str

        class Own(ep.Taskset[Choices]):
            class Options(ep.Options):
                scale: dict[str, int] = {"low": 1, "high": 2}

            def tasks(self):
                given = ([{2: {"b": 1, "a": 2}, 10: {}}, {1: {"z": 0, "y": 0}}], [{1: {"a": 1, "b": 2}}])
                return [Choices(choices=choices, shown=str(choices)) for choices in given]

            @ep.reward
            def is_in_order(self, trial):
                return str(trial.task.choices) == trial.task.shown and list(self.options.scale) == ["low", "high"]
    """
    write_files(here.path, {"own.py": source})
    assert cli("run", "own.py", "--solver", "nop", "-o", "out").code == 0
    assert [trial["status"] for trial in here.traces()] == ["passed"] * 2
    with open_backend(Settings()) as backend:
        in_sorted_order = backend.read(backend.run(here.read("out/run.json")["run_id"])).task("1")
    assert json.loads(in_sorted_order.data).keys() == {"id", "fields"}, "it keeps the digest that it was released with"


def test_a_released_run_is_continued_with_its_dicts_sorted_as_it_stored_them(cli, here, monkeypatch):
    body = """
        class Options(ep.Options):
            scale: dict[str, int] = {"low": 1, "high": 2}
        @ep.reward
        def is_sorted(self, trial):
            return [*trial.task.choices, *self.options.scale] == ["a", "b", "high", "low"]
    """
    path = own_taskset(here.path, body)
    path.write_text(path.read_text().replace("value: int", 'value: int\n    choices: dict = {"b": 1, "a": 2}'))
    job = ["run", path, "--solver", "nop", "-o", "out", "--continue", "--json"]
    with monkeypatch.context() as released:
        released.setattr("evalplane.grading.packed.taskset.GRADER_VERSION", 1)
        released.setattr("evalplane.grading.packed.taskset.code_digest", lambda packed: None)
        for module in ("tasks", "packed.taskset"):
            released.setattr(f"evalplane.grading.{module}.key_orders", lambda *_, **__: ())
        first = cli(*job).json
    again = cli(*job)
    assert again.code == 0, again.err
    assert (again.json["run_id"], again.json["counts"]) == (first["run_id"], {"passed": 3})


def test_a_released_run_is_continued_with_a_limit_that_was_given_at_its_default(cli, here, monkeypatch):
    body = """
        def grade(self, task, answer, ctx):
            return ep.Verdict(status="passed")
    """
    job = ["run", own_taskset(here.path, body), "--solver", "nop", "--time-limit", 6, "-o", "out", "--json"]
    with monkeypatch.context() as released:
        released.setattr("evalplane.grading.packed.taskset.GRADER_VERSION", 1)
        released.setattr("evalplane.domain.limits.Limits.with_fixed", lambda limits, given: limits)
        first = cli(*job)
    assert first.code == 0, first.err
    assert "fixed" not in here.read("out/run.json")["manifest"]["limits"]
    again = cli(*job, "--continue")
    assert again.code == 0, again.err
    assert again.json["counts"] == first.json["counts"]


def test_a_tool_that_fails_leaves_its_trace_and_is_never_graded(cli, here, endpoint):
    tool = "\n    @ep.tool\n    def look(self, json: int = 1):\n        raise KeyError(json)\n"
    endpoint.answer = lambda seen: calling(("look", {"json": 7})) if "Say 0" in seen.text else says_it(seen)
    cli("run", own_taskset(here.path, SAYS_IT + tool), *endpoint.flags, "-o", "out")
    broken = here.traces()[0]
    assert ("look raised KeyError: 7" in broken["reason"], broken["answer"]["traces"][0]["turns"]) == (True, 1)
    cli("regrade", "out", "-o", "again")
    assert [trial["status"] for trial in here.traces("again")] == ["infra_error", "passed", "passed"]


def test_regrade_takes_the_mended_rewards_and_makes_no_call(cli, here, endpoint):
    endpoint.answer = says_it
    cli("run", own_taskset(here.path, SAYS_IT.replace("==", "!=")), *endpoint.flags, "-o", "out")
    own_taskset(here.path, SAYS_IT)
    assert cli("regrade", "out", "-o", "again").code == 0
    assert [{trial["status"] for trial in here.traces(name)} for name in ("out", "again")] == [
        {"test_failure"},
        {"passed"},
    ]
    assert len(endpoint.seen) == 3
    assert (
        here.read("out/run.json")["manifest"]["grader_digest"]
        != here.read("again/run.json")["manifest"]["grader_digest"]
    )


def test_best_of_n_and_a_simulated_user(cli, here, endpoint):
    best = "\n    async def solve(self, trial):\n        await trial.best_of(3, key=lambda other: int(other.text))\n"
    endpoint.answer = lambda seen: {"content": str(seen.body["seed"])}
    assert cli("run", own_taskset(here.path, SAYS_IT + best), "-n", 1, *endpoint.flags, "-o", "out").code == 0
    answer, seeds = here.traces()[0]["answer"], {seen.body["seed"] for seen in endpoint.seen}
    assert (len(seeds), len(answer["traces"]), answer["text"]) == (3, 3, str(max(seeds)))

    talk = "\n    async def solve(self, trial):\n        await trial.converse('You want digits.')\n"
    user, solver = (
        in_turns({"content": "In digits!"}, {"content": "[END]"}),
        in_turns({"content": "nought"}, {"content": "0"}),
    )
    endpoint.answer = lambda seen: (user if "You want digits." in str(seen.body) else solver)(seen)
    assert cli("run", own_taskset(here.path, SAYS_IT + talk), "-n", 1, *endpoint.flags, "-o", "talk").code == 0
    (trial,) = here.traces("talk")
    assert trial["status"] == "passed"
    assert [(trace["role"], trace["for_training"], trace["turns"]) for trace in trial["answer"]["traces"]] == [
        ("solver", True, 2),
        ("user", False, 2),
    ]

    user = in_turns({"content": ""})
    cli("run", own_taskset(here.path, SAYS_IT + talk), "-n", 1, *endpoint.flags, "-o", "mute")
    assert here.traces("mute")[0]["status"] == "infra_error"


def test_rewards_use_the_live_box_or_a_fresh_one_with_the_artifacts(cli, here, endpoint):
    body = """
        box = ep.BoxSpec()
        async def setup(self, trial):
            await trial.box.write("seed.txt", str(trial.task.value))
        @ep.reward
        async def copied(self, trial):
            return (await trial.box.exec("cat out.txt")).stdout == str(trial.task.value).encode()
        @ep.metric
        async def has_seed(self, trial):
            return not (await trial.box.exec("test -e seed.txt")).exit_code
    """
    endpoint.answer = in_turns(bash("cp seed.txt out.txt"))
    for name, more, has_seed in (("live", "", 1), ("apart", "    artifacts = ['out.txt']\n", 0)):
        assert cli("run", own_taskset(here.path, body + more, name), "-n", 1, *endpoint.flags, "-o", name).code == 0
        (trial,) = here.traces(name)
        assert (trial["status"], trial["metrics"], trial.get("recorded", False)) == (
            "passed",
            {"has_seed": has_seed},
            bool(has_seed),
        )
    assert "cannot be graded again, since its rewards" in cli("regrade", "live").err


def test_planning_asks_once_for_the_box_of_each_task_that_is_chosen(command, here):
    box_for = "\n    def box_for(self, task):\n        open('asked', 'a').write(task.id)\n"
    for words in (["-n", 2], ["--task", "2"]):
        assert command("run", own_taskset(here.path, SAYS_IT + box_for), *words, "--dry-run").code == 0
    assert (here.path / "asked").read_text() == "012"


def test_samples_are_graded_without_a_model(cli, here):
    samples = here.jsonl("s.jsonl", [{"task_id": 1, "completion": text} for text in ("1", "2")])
    assert cli("run", own_taskset(here.path, SAYS_IT), "--samples", samples, "-o", "out").code == 0
    assert [trial["status"] for trial in here.traces()] == ["passed", "test_failure"]


def test_the_source_goes_with_its_neighbours_and_is_part_of_the_digest(command, here):
    head = "from pathlib import Path\nimport helper\nEVALPLANE_FILES = ['words.txt']\nWORDS = Path(__file__).with_name('words.txt').read_text()"
    write_files(here.path, {"helper.py": "LIMIT = 1\n", "words.txt": "a", "secret.txt": "b"})
    path = own_taskset(here.path, SAYS_IT, head=head)

    def digest():
        return command("run", path, "--dry-run").json["manifest"]["grader_digest"]

    first = digest()
    assert b"secret.txt" not in sources.pack(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert digest() == first
    write_files(here.path, {"helper.py": "LIMIT = 2\n"})
    assert digest() != first
    own_taskset(here.path, SAYS_IT, head=head.replace("EVALPLANE_FILES", "OTHER"))
    assert "only if EVALPLANE_FILES" in command("run", path, "--dry-run").err


def test_a_module_and_an_entry_point_load_too(command, here, monkeypatch):
    write_files(here.path, {"lab/__init__.py": "", "lab/shared.py": "ONE = 1\n"})
    own_taskset(here.path / "lab", SAYS_IT, head="from .shared import ONE")
    assert command("run", "lab.own:Own", "--dry-run").json["manifest"]["taskset"] == "py:own:Own"
    write_files(
        here.path / "lab-1.dist-info",
        {"METADATA": "Name: lab\nVersion: 1\n", "entry_points.txt": "[evalplane.tasksets]\nlab-sums = lab.own:Own\n"},
    )
    monkeypatch.syspath_prepend(here.path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]
    assert command("run", "lab-sums", "--dry-run").json["manifest"]["tasks"] == 3
    registry._registered.cache_clear()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def broken(:", "own.py, line 14: not valid Python"),
        ("import no_such_module", "No module named 'no_such_module' (own.py, line 14)"),
        ("pass", "nothing grades it"),
        (SAYS_IT + "    @ep.tool\n    def look(self, where): ...", "needs a type and a name for its parameter where"),
        (SAYS_IT + "    def tasks(self): return [Number(id='a', value=1)] * 2", "two tasks have the id 'a'"),
        (SAYS_IT + "    def tasks(self): return [{'value': 1}]", "tasks should give Number"),
        (SAYS_IT + "    def tasks(self): return []", "has no tasks"),
        (SAYS_IT + "    group_by = ['size']", "group_by names size"),
    ],
)
def test_a_faulty_taskset_is_refused_with_the_cause(command, here, body, cause):
    done = command("run", own_taskset(here.path, body), "--dry-run")
    assert done.code == 2
    assert cause in done.err


def test_settings_that_do_not_fit_are_refused(command, here, endpoint):
    path = own_taskset(here.path, SAYS_IT)
    for words, cause in (
        (["starter", "--max-turns", 3], "runs no agent"),
        ([path, "--solver", "nop", "--max-turns", 3], "need a model"),
        ([path, "--solver", "reference"], "has no reference"),
        ([path, *endpoint.flags, "--agent", "codex"], "an outside agent needs a task with a box"),
        ([path, *endpoint.flags, "--time-limit", 5], "is for graded programs"),
        ([path, *endpoint.flags, "--role", "judge=m"], "a judge needs --judge"),
        ([path, *endpoint.flags, "--role", "judge"], "--role takes ROLE=MODEL"),
        (["missing.py", "--solver", "nop"], "missing.py: No such file"),
        (["py:own", "--solver", "nop"], "Name its file"),
    ):
        done = command("run", *words, "--dry-run")
        assert (done.code, cause in done.err) == (2, True), done.err


def test_a_bundle_or_folder_verifies_but_its_python_is_never_run(cli, here, monkeypatch):
    mark = here.path / "imported"
    path = own_taskset(here.path, SAYS_IT, head=f"open({str(mark)!r}, 'w')")
    assert cli("run", path, "--solver", "nop", "-o", "out").code == cli("export", "out", "-o", "run.zip").code == 0
    assert cli("delete", "out").code == 0
    mark.unlink()
    monkeypatch.setattr("evalplane.grading.packed.loader._modules", {})
    assert cli("verify", "run.zip").code == cli("show", "run.zip", "0").code == cli("report", "out").code == 0
    for words in (
        ["replay", "run.zip"],
        ["regrade", "run.zip"],
        ["regrade", "out"],
        ["resume", "out", "--retry-errors"],
    ):
        assert cli(*words).code != 0
    path.rename(here.path / "out/own.py")
    (here.path / "out/run.json").write_text(json.dumps(here.read("out/run.json") | {"source": "own.py"}))
    assert "cannot bring its own Python" in cli("run", "@", "out").err
    assert not mark.exists()


def test_a_folder_without_its_store_keeps_what_its_agents_and_its_judge_spent(cli, here, endpoint):
    (here.path / "rubric.toml").write_text('[[criteria]]\nname = "good"\ndescription = "It is good."')
    solver = in_turns(calling(("unknown", {})), {"content": "1"})
    endpoint.answer = lambda seen: (
        {"content": '{"criteria": {"good": 1}}'} if seen.body["model"] == "wise" else solver(seen)
    )
    judged = ["--judge", "rubric.toml", "--role", "judge=wise", "--input-price", 1000, "--output-price", 3000]
    job = ["run", own_taskset(here.path, SAYS_IT), *endpoint.flags, *judged, "-o", "out", "--json"]
    first = cli(*job).json["model"]
    assert cli("delete", "out").code == 0
    again = cli(*job, "--continue").json["model"]
    spent = ("calls", "input_tokens", "output_tokens", "cost")
    assert [again[name] for name in spent] == [first[name] for name in spent]
    assert (first["calls"], len(endpoint.seen), first["cost"] > 0) == (9, 9, True)
