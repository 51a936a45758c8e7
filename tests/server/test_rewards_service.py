"""Rewards from a real server: the routes, the records, and the file that trainers use."""

import ast
import asyncio
import base64
import gzip
import importlib.util
import json
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy
import psutil
import psycopg
import pytest

from evalplane import Client, ServerError
from evalplane.control_plane.store import rewards as store
from evalplane.grading.jobs import JOBS_DIGEST
from evalplane.standalone import trainer
from testkit.contests import stdio_row
from testkit.servers import ServerProcess
from testkit.support import ROOT, Workspace, descendants, wait_for

CONFIG = """
tasksets = ["starter"]
[rewards]
boxes = 2
queue = 24
retention = "2d"
[[rewards.datasets]]
name = "mine"
taskset = "stdio"
path = "{path}"
"""
TESTS = {"asserts": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}
WRONG = "def add(x, y): return 4"


def right(seconds=0.0):
    """Unique each time."""
    return f"import time\ntime.sleep({seconds})\ndef add(x, y):\n    return x + y  # {secrets.token_hex(4)}\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory, tier, storage, home):
    """On the tests' own storage, which outlives it."""
    folder = tmp_path_factory.mktemp("rewards")
    path = Workspace(folder).jsonl("mine.jsonl", [stdio_row("echo", [("a", "a")])])
    with ServerProcess(folder, "--no-workers", config=CONFIG.format(path=path), home=home) as served:
        yield served


@pytest.fixture(scope="module")
def token(server):
    return server.token("reward", "trainer")


@pytest.fixture
def rewards(server, token):
    with Client(server.url, token) as client:
        yield client.rewards


@pytest.fixture
def database(storage):
    with psycopg.connect(storage.address.database_url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def named(server, token, monkeypatch):
    monkeypatch.setenv("EVALPLANE_SERVER", server.url)
    monkeypatch.setenv("EVALPLANE_TOKEN", token)


def values(batch):
    return [item.reward for item in batch.rewards]


def test_a_batch_mixes_own_tests_and_named_tasks_and_is_recorded(rewards):
    label = {"experiment": secrets.token_hex(4), "step": 7}
    items = [right(), {"code": WRONG}, {"completion": "```\nprint(input())\n```", "taskset": "mine", "task_id": "echo"}]
    batch = rewards.grade(items, tests=TESTS, reward="fraction", labels=label)
    assert (values(batch), batch.missing, batch.mean) == ([1, 0.5, 1], 0, 2.5 / 3)
    assert (batch.rewards[1].verdict.reason, batch.graded_by.tier) == ("test 0: AssertionError", "namespace")
    assert round((batch.expires_at - batch.created_at).total_seconds() / 3600) == 48
    assert rewards.get(batch.id) == batch
    assert [summary.id for summary in rewards.list(label)] == [batch.id]
    assert list(rewards.list({**label, "step": 8})) == []
    request = rewards.request(batch.id)
    assert (request.items[1].code, request.tests.asserts, request.labels["step"]) == (WRONG, TESTS["asserts"], "7")


def test_any_text_is_recorded(rewards):
    odd = "def add(x, y): raise ValueError('\\0\\ud800')\n# \ud800 \0 '\"\\"
    batch = rewards.grade([odd, odd.partition("\n")[0]], tests=TESTS, labels={"a\ud800": "\0'"})
    assert (values(batch), rewards.request(batch.id).items[0].completion) == ([0, 0], odd)


def test_a_large_row_that_is_being_parsed_holds_up_no_other_request(server, rewards):
    def grade(size):
        row = json.dumps({"inputs": ["x" * size], "outputs": [str(size)]})
        codes = [f"print(len(input()) + {wrong})  # {secrets.token_hex(4)}" for wrong in (0, 1)]
        body = {"tests": row, "items": [{"code": code} for code in codes]}
        answer = server.request("POST", "/v1/rewards", server.admin_token, json=body).json()
        return [reward["reward"] for reward in answer["rewards"]]

    def subprocesses():
        children = psutil.Process(server.process.pid).children()
        (fork_server,) = (child for child in children if "multiprocessing.forkserver" in " ".join(child.cmdline()))
        return set(fork_server.children())

    assert grade(20_000) == [1, 0]
    others = subprocesses()
    assert grade(3 << 20) == [1, 0]
    (parser,) = subprocesses() - others
    parser.suspend()
    with ThreadPoolExecutor() as threads:
        large = threads.submit(grade, 3 << 20)
        try:
            assert [grade(size) for size in (1, 20_000)] == [[1, 0], [1, 0]]
            assert not large.done()
        finally:
            parser.kill()
        assert large.result() == [1, 0]
    for body, status, cause in [
        ("{" + " " * 20_000, 400, "not valid JSON"),
        ("{}" + " " * 20_000, 422, "items: Field"),
    ]:
        refused = server.request("POST", "/v1/rewards", server.admin_token, body=body)
        assert (refused.status, cause in refused.json()["detail"]) == (status, True)


def test_a_killed_worker_changes_no_reward(server, rewards):
    rewards.grade([right()], tests=TESTS)
    *_, ready = (entry for entry in server.log if entry["message"] == "a reward worker is ready")
    worker = psutil.Process(int(ready["worker"].split()[1]))
    worker.suspend()
    ticket = rewards.grade([right(), WRONG], tests=TESTS, wait=0, cache=False)
    with suppress(psutil.NoSuchProcess):  # On a slow machine, the server has found it silent and ended it.
        worker.kill()
    assert values(rewards.get(ticket.id, wait=60)) == [1, 0]


def test_a_key_gives_the_same_answer_once(rewards):
    code, key = "import os\ndef add(x, y): return os.urandom(8)", secrets.token_hex(4)
    with ThreadPoolExecutor(4) as threads:
        batches = list(
            threads.map(
                lambda n: rewards.grade([code], tests=TESTS, idempotency_key=key, cache=False, deadline=100 + n),
                range(4),
            )
        )
    assert batches == [rewards.grade([code], tests=TESTS, idempotency_key=key, cache=False)] * 4
    with pytest.raises(ServerError, match="asked for something else") as refusal:
        rewards.grade([WRONG], tests=TESTS, idempotency_key=key)
    assert refusal.value.status == 409


def test_the_cache_names_its_source_and_can_be_turned_off(rewards):
    code = right()
    first, *others = (
        rewards.grade([code], tests=TESTS, **settings)
        for settings in ({}, {}, {"cache": False}, {"limits": {"time": 2}})
    )
    assert [batch.rewards[0].cached_from for batch in (first, *others)] == [None, first.id, None, None]
    assert others[0].rewards[0].verdict == first.rewards[0].verdict


def test_a_ticket_is_polled_and_a_deadline_leaves_rewards_missing(rewards):
    late = right(50)
    ticket = rewards.grade([right(), late], tests=TESTS, wait=0, deadline=2, limits={"time": 55})
    assert (ticket.state, ticket.rewards) == ("pending", None)
    with pytest.raises(ServerError, match="still pending"):
        rewards.replay(ticket.id)
    batch = rewards.get(ticket.id, wait=60)
    assert (values(batch), batch.missing, batch.rewards[1].verdict.status) == ([1, None], 1, "infra_error")
    again = rewards.grade([late], tests=TESTS, deadline=0.01, limits={"time": 55})
    assert again.rewards[0].cached_from is None


def test_a_trainers_token_does_nothing_else(server, token, rewards):
    batch, other = rewards.grade([WRONG], tests=TESTS), server.token("reward")
    for method, path in [("GET", "/v1/runs"), ("POST", "/v1/runs"), ("GET", "/metrics"), ("DELETE", "/v1/rewards")]:
        assert server.request(method, path, token).status == 403
    for method, ending in [("GET", ""), ("GET", "/request"), ("POST", "/replay")]:
        assert server.request(method, f"/v1/rewards/{batch.id}{ending}", other).status == 404
    assert server.request("GET", "/v1/rewards", other).json()["items"] == []
    assert server.request("GET", f"/v1/rewards/{batch.id}", server.token("read")).status == 200
    for settings, message in [
        ({"taskset": "mbpp+", "task_id": "x"}, "offers: mine, starter"),
        ({"tests": TESTS, "limits": {"time": 61}}, "up to 60"),
    ]:
        with pytest.raises(ServerError, match=message):
            rewards.grade([WRONG], **settings)


def test_the_commands_audit_replay_and_delete(server, rewards, command, database):
    name = secrets.token_hex(4)
    coin = "import os\ndef add(x, y): return x + y  # \x1b[31m"
    large = {"asserts": [f"assert add({n}, 1) == {n + 1}  # {name}" for n in range(200)]}
    first, second = (rewards.grade([coin, WRONG], tests=large, labels={"run": name, "step": n}) for n in (1, 2))
    assert database.execute(
        "SELECT count(*) FROM reward_tests WHERE position(%s in data) > 0", [name.encode()]
    ).fetchone() == (1,)
    listed = command("rewards", "list", "--label", f"run={name}").out.splitlines()
    assert [line.split()[0] for line in listed] == ["ID", second.id, first.id]
    page = server.request("GET", f"/v1/rewards?label=run={name}&limit=1", server.admin_token).json()
    assert (
        server.request("GET", f"/v1/rewards?label=run={name}&after={page['next']}", server.admin_token).json()["items"][
            0
        ]["id"]
        == first.id
    )
    assert f"cached from {first.id}" in command("rewards", "show", second.id).out
    assert "\\x1b[31m" in command("rewards", "show", first.id, "--item", 0).out
    assert "actual: 4" in command("rewards", "show", first.id, "--item", 1).out
    assert command("rewards", "show", first.id, "--json").json["request"]["tests"] == large
    assert command("rewards", "replay", "--label", f"run={name}")[:2] == (
        0,
        "4 of 4 rewards are the same, in 2 requests\n",
    )

    forge = (
        "UPDATE reward_requests SET {0} = convert_to(replace(convert_from({0}, 'UTF8'), %s, %s), 'UTF8') WHERE id = %s"
    )
    database.execute(forge.format("result"), ['"reward":0.0', '"reward":1.0', first.id])
    done = command("rewards", "replay", first.id)
    assert (done.code, f"{first.id} item 1: was 1 " in done.out) == (1, True)
    database.execute(forge.format("request"), ["return 4", "return 5", second.id])
    assert "does not match its digest" in command("rewards", "replay", second.id).err

    assert command("rewards", "delete", "--label", f"run={name}", "--older-than", "1h").out.endswith(" 0 requests\n")
    assert command("rewards", "delete", "--label", f"run={name}", "--label", "step=1").out.endswith(" 1 request\n")
    assert [summary["id"] for summary in command("rewards", "list", "--label", f"run={name}", "--json").json] == [
        second.id
    ]
    for wrong in (
        ["delete"],
        ["replay"],
        ["list", "--label", "x"],
        ["show", first.id],
        ["show", second.id, "--item", 2],
    ):
        assert command("rewards", *wrong).code == 2


def test_a_record_says_which_kind_of_grading_a_reward_had(rewards, command):
    patching = {"asserts": "from unittest import mock\nwith mock.patch('time.sleep'):\n    assert add(1, 2) == 3"}
    batch = rewards.grade([{"code": right(), "tests": TESTS}, {"code": right(), "tests": patching}])
    assert [reward.verdict.grading for reward in rewards.get(batch.id).rewards] == ["isolated", "shared_process"]
    rows = command("rewards", "show", batch.id).out.splitlines()[-2:]
    assert ["shared the program's process" in row for row in rows] == [False, True]


def test_a_record_of_the_first_release_opens_and_replays(rewards, command, database):
    """That release wrote it. Its grader let item 1 judge itself, and blamed item 2 for a broken preamble."""
    stored = json.loads((ROOT / "tests/recorded/released_rewards.json").read_text())
    request_id = json.loads(stored["result"])["id"]
    database.execute(
        """
        INSERT INTO reward_requests (id, owner, intent_digest, labels, created_at, deadline, expires_at, items, request, tests, missing, mean, result)
        VALUES (%s, 'trainer', %s, '{}', now(), now(), now() + interval '1 hour', 4, %s, '{}', 0, 0.5, %s)
        """,
        [request_id, stored["intent_digest"], stored["request"].encode(), stored["result"].encode()],
    )
    assert values(rewards.get(request_id)) == [1, 1, 0, 0]
    assert command("rewards", "show", request_id).out.count("first release") == 4
    replay = rewards.replay(request_id)
    assert [(change.item, change.replayed.reward) for change in replay.differences] == [(1, None), (2, None)]
    assert (replay.recorded_graders, replay.replayed_graders) == ([None], [JOBS_DIGEST])
    told = f"grader of the records: first release. Grader of the replay: {JOBS_DIGEST[:12]}"
    assert told in command("rewards", "replay", request_id).out


@pytest.mark.parametrize("digits", [4400, 50_000])
def test_long_integers_are_graded_recorded_and_replayed(named, rewards, command, digits):
    number, codes = 10**digits, ["def same(x): return x", "def same(x): return x + 1"]
    batch = rewards.grade(codes, tests={"entry_point": "same", "cases": [{"args": [number], "expected": number}]})
    assert (values(batch), rewards.replay(batch.id).differences) == ([1, 0], [])
    assert "0" * digits in command("rewards", "show", batch.id, "--json").out
    text = "1" + "0" * (digits - 1)
    for truth in (
        f'{{"fn_name": "same", "inputs": [[{text}]], "outputs": [{text}]}}',
        f"assert same({text}) == {text}",
    ):
        assert [trainer.compute_score("d", code, truth)["score"] for code in codes] == [1, 0]


def test_records_expire_with_their_tests_and_cached_rewards(rewards, database, storage):
    code, large = right(), {"asserts": f"assert add(1, 2) == 3  # {secrets.token_hex(2000)}"}
    old, kept = rewards.grade([code], tests=large), rewards.grade([code], tests={"asserts": large["asserts"] + "!"})
    database.execute("UPDATE reward_requests SET expires_at = now() WHERE id = %s", [old.id])
    database.execute("UPDATE reward_tests SET used_at = now() - interval '1 hour'")
    with pytest.raises(ServerError, match="has expired"):
        rewards.get(old.id)
    store.sweep(storage.database, 100)
    marked = "SELECT count(*) FROM reward_tests WHERE position(%s in data) > 0"
    assert database.execute(marked, [large["asserts"].encode()]).fetchone() == (1,)
    assert rewards.replay(kept.id).differences == []
    assert rewards.grade([code], tests=large).rewards[0].cached_from is None


def run_code(server, token, code, **fields):
    return server.request("POST", f"/t/{token}/run_code", json={"code": code, "language": "python", **fields})


def test_run_code_takes_other_languages(server, token):
    code = '#include "lib/n.h"\n#include <cstdio>\nint main() { putchar(getchar()); fputs("x", fopen("out", "w")); return N; }'
    files = {"lib/n.h": base64.b64encode(b"#define N 3").decode()}
    answer = run_code(server, token, code, language="cpp", stdin="a", files=files, fetch_files=["out"]).json()
    assert (answer["status"], answer["compile_result"]["return_code"], answer["files"]) == (
        "Failed",
        0,
        {"out": "eA=="},
    )
    assert (answer["run_result"]["return_code"], answer["run_result"]["stdout"]) == (3, "a")
    answer = run_code(server, token, code, language="cpp").json()
    assert (answer["status"], answer["run_result"]) == ("Failed", None)
    assert "lib/n.h: No such file" in answer["compile_result"]["stderr"]
    answer = run_code(server, token, "console.log(1)", language="nodejs").json()
    assert (answer["status"], answer["compile_result"], answer["run_result"]["stdout"]) == ("Success", None, "1\n")
    tests = {"stdio": [{"input": "", "output": "1"}]}
    body = {"items": [{"code": "console.log(1)"}], "tests": tests, "language": "js"}
    assert server.request("POST", "/v1/rewards", token, json=body).json()["rewards"][0]["reward"] == 1


def test_run_code_answers_as_sandboxfusion_does(server, token):
    def ran(code, **fields):
        answer = run_code(server, token, code, **fields).json()
        return answer["status"], *(answer["run_result"][name] for name in ("status", "return_code", "stdout", "stderr"))

    assert ran("import sys\nprint(input()[::-1]); print('e', file=sys.stderr)", stdin="ab") == (
        "Success",
        "Finished",
        0,
        "ba\n",
        "e\n",
    )
    assert ran("print(__name__, end=''); exit(3)") == ("Failed", "Finished", 3, "__main__", "")
    assert ran("raise SystemExit('why')") == ("Failed", "Finished", 1, "", "why\n")
    assert ran("x = 0\n1 / x")[4].splitlines()[1:3] == ['  File "solution.py", line 2, in <module>', "    1 / x"]
    assert "SyntaxError" in ran("def (")[4]
    assert ran("while True: pass", run_timeout=0.1) == ("Failed", "TimeLimitExceeded", None, "", "")
    assert "MemoryError" in ran("b'x' * (300 << 20)", memory_limit_MB=256)[4]
    assert len(ran("print('x' * 1_000_000)")[3]) == 1_000_001
    assert ran("print('x' * (17 << 20))")[::4] == ("Failed", "over the output limit of 16 MiB")
    files = {"lib/m.py": base64.b64encode(b"x = b'\\xff'").decode()}
    answer = run_code(
        server, token, "from lib.m import x\nopen('out', 'wb').write(x)", files=files, fetch_files=["out", "no", "lib"]
    ).json()
    assert (answer["status"], answer["files"], answer["compile_result"]) == ("Success", {"out": "/w=="}, None)
    assert server.request("POST", "/run_code", token, json={"code": "", "language": "python"}).status == 200
    for fields in ({"language": "cobol"}, {"files": {"../x": ""}}, {"files": {"x": "a"}}):
        assert run_code(server, token, "", **fields).status == 422


def test_a_token_in_the_path_is_a_trainers_and_is_never_logged(server, token):
    secrets_sent = [token, server.token("submit"), "misspelt_" + token[3:]]
    assert [run_code(server, secret, "", run_timeout=-1).status for secret in secrets_sent] == [422, 403, 401]
    assert server.request("GET", f"/t/{token}/run_code").status == 405
    seen = (server.folder / "log").read_text() + server.request("GET", "/metrics", server.admin_token).data.decode()
    assert '"path": "/t/TOKEN/run_code"' in seen
    assert 'route="/t/{token}/run_code"' in seen
    assert [secret for secret in secrets_sent if secret[-64:] in seen] == []


def test_a_full_queue_refuses_rewards_and_holds_run_code_until_504(server, token, rewards):
    rewards.grade([right(50)] * 24, tests=TESTS, wait=0, deadline=9, limits={"time": 55})
    refused = server.request("POST", "/v1/rewards", token, json={"items": [{"code": WRONG}], "tests": TESTS})
    assert (refused.status, refused.headers["Retry-After"]) == (429, "2")
    with ThreadPoolExecutor() as threads:
        patient = threads.submit(run_code, server, token, "print(1)")
        assert run_code(server, token, "", compile_timeout=0, run_timeout=0.01).status == 504
        assert patient.result().json()["status"] == "Success"


def test_the_adapter_is_one_file_of_the_standard_library(server, token, command, here):
    source = server.request("GET", "/v1/adapters/evalplane_rewards.py", token).data
    assert (command("rewards", "adapter").code, (here.path / "evalplane_rewards.py").read_bytes()) == (0, source)
    imports = [
        node
        for node in ast.walk(ast.parse(source, feature_version=(3, 9)))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert {
        getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports
    } <= sys.stdlib_module_names
    spec = importlib.util.spec_from_file_location("custom_module", here.path / "evalplane_rewards.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.compute_score("x", right(), TESTS, url=server.url, token=token)["score"] == 1


SCRIPT = "```python\nprint(sum(map(int, open(0).read().split())))\n```"
METHOD = "```python\nclass Solution:\n    def add(self, x: int, y: Optional[int]): return x + y\n```"
LAYOUTS = [
    (SCRIPT, json.dumps({"inputs": ["1 2\n", "3"], "outputs": ["3\n", "3"]})),
    (SCRIPT, {"inputs": numpy.array([["1", "2"]]), "outputs": [["3"]], "fn_name": None, "assert_case": None}),
    (SCRIPT, json.dumps(json.dumps([{"input": "1 2", "output": "3", "testtype": "stdin"}]))),
    (SCRIPT, {"stdio": [{"input": "1 2", "output": "3"}]}),
    (METHOD, {"inputs": ["1\n2", '"a"\n"b"'], "outputs": ["3", "ab"], "fn_name": "add"}),
    (METHOD, {"inputs": [[1, 2], [[1], [2]]], "outputs": [[3], [[1, 2]]], "fn_name": "add"}),
    (METHOD, {"inputs": [[[1], []]], "outputs": [[1]], "fn_name": "add"}),
    (right(), {"inputs": ["1\n2", "0.1\n0.2"], "outputs": ["[3]", "[0.3]"], "fn_name": "add"}),
    (
        "def shift(d): return {k + 1: (v,) for k, v in d.items()}",
        {"inputs": [[{"1": 2}]], "outputs": [[{"2": [2]}]], "fn_name": "shift"},
    ),
    (METHOD, [{"input": "1\n2", "output": "3", "testtype": "functional", "metadata": {"func_name": "add"}}]),
    (right(), {"inputs": [""], "outputs": [None], "assert_case": ["assert add(1, 2) == 3"]}),
    (right(), "\ufeff" + json.dumps(TESTS["asserts"], indent=1).replace("\n", "\r\n")),
    (right(), "assert add(1, 2) == 3"),
    (right(), {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"}),
    (right(), {"test_list": ["assert add(x, 2) == 3"], "test_setup_code": "x = 1"}),
    ("```\nprint(input())\n```", {"taskset": "mine", "task_id": "echo"}),
]


@pytest.mark.parametrize(("reply", "truth"), LAYOUTS, ids=range(len(LAYOUTS)))
def test_compute_score_reads_each_layout(named, reply, truth):
    good, bad = (
        trainer.compute_score(data_source="d", solution_str=text, ground_truth=truth, other=1)
        for text in (reply, "No.")
    )
    assert (good["score"], good["acc"], bad["score"], bad["missing"]) == (1, 1, 0, 0)
    assert (
        list(good)
        == list(bad)
        == ["score", "acc", "missing", "status", "request_id", "reason", "passed_tests", "total_tests"]
    )
    assert good["passed_tests"] == good["total_tests"] > bad["passed_tests"] == 0 and "no code" in bad["reason"]


def test_a_loosely_written_row_still_fails_a_wrong_result(named):
    truth = {"inputs": [[1]], "outputs": [[{"1": 0.5}]], "fn_name": "f"}
    results = ["{1: 0.5}", "{'1': 0.5000001}", "{2: 0.5}", "{1: 0.6}", "{1: 0, '1': 0.5}", "[{1: 0.5}]", "None"]
    scores = [trainer.compute_score("d", f"def f(x): return {result}", truth)["score"] for result in results]
    assert scores == [1, 1, 0, 0, 0, 0, 0]


def test_a_missing_reward_raises_or_is_masked(named, server, monkeypatch):
    broken, masking = {"asserts": "import absent\nassert add(1, 2)"}, {"on_missing": "mask", "missing_score": -1}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for truth, options, cause in [
            (broken, {}, "absent"),
            ('{"inputs": [', {}, "not valid JSON"),
            ({"inputs": [], "outputs": []}, {}, "needs at least one test"),
            ({"inputs": ["1"], "outputs": []}, {}, "1 inputs and 0 outputs"),
            (TESTS, {"url": nowhere, "deadline": 0.1}, "does not answer"),
        ]:
            with pytest.raises(trainer.RewardError, match=cause):
                trainer.compute_score("d", right(), truth, **options)
            masked = trainer.compute_score("d", right(), truth, **options, **masking)
            assert (masked["score"], masked["missing"], masked["status"]) == (-1, 1, "infra_error")
        assert trainer.compute_score("d", right(), TESTS, url=f"{nowhere},{server.url},{nowhere}")["score"] == 1
    with pytest.raises(trainer.RewardError, match="401"):
        trainer.compute_score("d", right(), TESTS, token="wrong", **masking)
    for wrong in ({"limits": {"tme": 1}}, {"limits": {"time_factor": 1}}, {"labels": {"run": "x" * 101}}):
        with pytest.raises(trainer.RewardError, match="422"):
            trainer.compute_score("d", right(), TESTS, **wrong, **masking)
    with pytest.raises(trainer.RewardError, match="time-factor"):
        trainer.compute_score(
            "d", right(), {"taskset": "mine", "task_id": "echo"}, limits={"time_factor": 1}, **masking
        )
    with pytest.raises(trainer.RewardError, match="missing_score"):
        trainer.compute_score("d", right(), TESTS, on_missing="mask")
    assert trainer.TrlReward(on_missing="mask")(completions=[right()] * 2, tests=[broken, TESTS]) == [None, 1]
    monkeypatch.setattr(trainer, "_WAIT_SECONDS", 0.05)
    assert trainer.compute_score("d", right(0.3), TESTS)["score"] == 1


def test_a_broken_row_is_recorded_as_missing_and_costs_no_other_reward(named, rewards):
    rows = [{"test_code": "def test(:"}, {"test_code": ""}, {"test_code": "assert add(1, 2) == 3"}]
    batch = rewards.grade([{"code": right(), "tests": row} for row in rows])
    assert (values(batch), rewards.replay(batch.id).differences) == ([None, None, 1], [])
    assert "line 1" in batch.rewards[0].verdict.reason and "no tests" in batch.rewards[1].verdict.reason
    for chosen, expected in [(rows[:1], [None]), ([rows[2], rows[0], rows[2]], [1, None, 1])]:
        batch = rewards.grade([{"code": right(), "tests": row} for row in chosen])
        assert (values(batch), rewards.replay(batch.id).differences) == (expected, [])
    columns = {"completions": [right()] * 3, "test_code": [row["test_code"] for row in rows]}
    assert trainer.TrlReward(on_missing="mask")(**columns) == [None, None, 1]
    with pytest.raises(trainer.RewardError, match=r"no usable tests.*audit --cleaned"):
        trainer.TrlReward()(**columns)


def test_a_row_may_expect_an_infinite_result(rewards):
    row = {"input_output": '{"fn_name": "f", "inputs": [[1]], "outputs": [[Infinity]]}'}
    batch = rewards.grade(["def f(x): return float('inf')", "def f(x): return 1e308"], tests=row)
    assert values(batch) == [1, 0] and rewards.request(batch.id).tests.cases[0].expected == float("inf")


def test_trl_honours_what_the_prompt_allows(named):
    allowed = "You may print each letter in any case."
    prompts = [
        "Say it.",
        allowed,
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": allowed}]}],
    ]
    tests = [{"inputs": [""], "outputs": ["Maybe"]}] * 3
    assert trainer.TrlReward()(prompts=prompts, completions=["print('MAYBE')"] * 3, input_output=tests) == [0, 1, 1]


BESIDE = {
    "checker": ("def check(given, expected, output): return int(output) % 2 == 0", "print(4)", {"inputs": [""], "outputs": ["2"]}),
    "float_tolerance": (0.01, "print(0.501)", [{"input": "", "output": "0.5"}]),
    "preamble": ("ONE = 1", "def add(x, y): return ONE * x + y", {"test_list": ["assert add(1, 2) == 3"]}),
}  # fmt: skip


@pytest.mark.parametrize("name", BESIDE)
def test_a_setting_beside_a_rows_tests_is_honoured(named, name):
    value, code, tests = BESIDE[name]
    inside = {**tests, name: value} if isinstance(tests, dict) else [{**case, name: value} for case in tests]
    calls = [(tests, None), (inside, None), ({"tests": json.dumps(tests), name: value}, None), (tests, {name: value})]
    assert [trainer.compute_score("d", code, truth, info)["score"] for truth, info in calls] == [0, 1, 1, 1]
    assert trainer.TrlReward()(completions=[code] * 2, tests=[tests] * 2, **{name: [value, float("nan")]}) == [1, 0]


def test_a_setting_that_cannot_be_honoured_is_refused(named):
    for truth in ({"test_list": TESTS["asserts"]}, {"taskset": "mine", "task_id": "echo"}):
        with pytest.raises(trainer.RewardError, match="checker does not go with"):
            trainer.compute_score("d", right(), {**truth, "checker": BESIDE["checker"][0]})


def test_deepcoders_leetcode_references_pass_and_an_empty_class_does_not(named, data):
    with gzip.open(data / "rl" / "deepcoder-leetcode.jsonl.gz") as file:
        rows = [json.loads(line) for line in file]
    rows = [row for place, row in enumerate(rows) if place % 10 == 0 or "_node(" in row["tests"]["functional"]]
    for row in rows:
        replies = [f"```python\n{code}\n```" for code in (row["solutions"], "class Solution:\n    pass")]
        assert trainer.TrlReward()(completions=replies, tests=[json.dumps(row["tests"])] * 2) == [1, 0]


# What veRL does around a reward function, after its source at verl-project/verl 1dda039 and its release 0.9.1.


async def rate_limited_manager(reward, seconds=300):
    """`run_single` in verl/experimental/reward_loop/reward_manager/limited.py scores any error or time-out as 0."""
    try:
        return (await asyncio.wait_for(reward(), seconds))["score"]
    except Exception:
        return 0.0


def prime_manager(reward):
    """verl/workers/reward_manager/prime.py takes a result's item 0, and scores any error as 0."""
    try:
        return float(reward()[0])
    except Exception:
        return 0.0


@pytest.mark.parametrize(
    ("truth", "options"),
    [("import absent\nassert add(1, 2)", {}), ("{", {}), (TESTS, {"token": "wrong"}), (TESTS, {"reward": "some"})],
)
def test_no_reward_manager_of_verl_turns_a_missing_reward_into_zero(named, truth, options):
    """The other managers catch nothing. verl/trainer/ppo/v1/agent_loop_tq.py then logs the error and stores no
    trajectory, so the sample is not trained on."""
    given = {"data_source": "d", "solution_str": right(), "ground_truth": truth, **options}
    for reward in (
        lambda: trainer.compute_score_async(**given),
        lambda: asyncio.to_thread(trainer.compute_score, **given),
    ):
        with pytest.raises(trainer.RewardError):
            asyncio.run(rate_limited_manager(reward))
    with pytest.raises(trainer.RewardError):
        prime_manager(lambda: trainer.compute_score(**given))


def test_verls_managers_get_a_reward_that_is_there_and_no_zero_for_a_late_one(named):
    assert prime_manager(lambda: trainer.compute_score("d", right(), TESTS, {})) == 1
    assert asyncio.run(rate_limited_manager(lambda: trainer.compute_score_async("d", right(), TESTS))) == 1
    with pytest.raises(trainer.RewardError, match="stopped waiting"):
        asyncio.run(rate_limited_manager(lambda: trainer.compute_score_async("d", right(0.5), TESTS), 0.05))


def test_trl_gets_an_error_or_none_for_a_missing_reward(named, caplog):
    """`_calculate_rewards` in trl/trainer/grpo_trainer.py (TRL 1.21) catches nothing, and takes None for no reward."""
    columns = {"completions": [right()], "tests": ["import absent\nassert add(1, 2)"]}
    with pytest.raises(trainer.RewardError, match="absent") as raised:
        trainer.TrlReward()(**columns)
    assert isinstance(raised.value, RuntimeError)
    logged = {}
    assert trainer.TrlReward(on_missing="mask")(**columns, log_metric=logged.__setitem__) == [None]
    assert (logged, "1 of 1 rewards are missing" in caplog.text) == ({"evalplane/missing": 1}, True)


def test_trl_gets_a_reward_for_each_completion(named, rewards):
    name, logged = secrets.token_hex(4), {}
    reward = trainer.TrlReward(reward="fraction", labels={"experiment": name})
    talk = [
        {"role": "assistant", "content": WRONG},
        {"role": "tool", "content": "?"},
        {"role": "assistant", "content": [{"type": "text", "text": right()}]},
    ]
    columns = {"prompts": [""] * 4, "trainer_state": SimpleNamespace(global_step=3), "log_metric": logged.__setitem__}
    lists = [TESTS["asserts"], ["assert add(0, 0) == 4"]] * 2
    assert reward(completions=[WRONG, right(), talk, []], test_list=lists, **columns) == [0.5, 0, 1, 0]
    assert (logged, [summary.items for summary in rewards.list({"experiment": name, "step": 3})]) == (
        {"evalplane/missing": 0},
        [2, 2],
    )
    assert trainer.TrlReward(taskset="mine")(completions=["```\nprint('a')\n```"], task_id=["echo"]) == [1]
    shown = [[{"input": "x = 1, y = 2", "output": "3"}]]
    assert reward(completions=[right()], input_output=shown, test=["assert add(1, 2) == 3"]) == [1]
    with pytest.raises(trainer.RewardError, match="needs a column"):
        reward(completions=[WRONG], answer=[1])


async def scores(codes, **options):
    async def score(code):
        return (await trainer.compute_score_async("d", code, TESTS, **options))["score"], time.monotonic()

    return await asyncio.gather(*map(score, codes))


def test_overload_is_waited_out(named, server):
    codes = [f"while True: {n}" if n % 20 == 0 else right() if n % 3 else f"{WRONG}  # {n}" for n in range(60)]
    scored = asyncio.run(scores(codes, limits={"time": 0.2}, cache=False))
    assert [score for score, _ in scored] == [float("x + y" in code) for code in codes]


FEW_FILES = """
import asyncio, resource, runpy, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
score = runpy.run_path(sys.argv[1])["compute_score_async"]
async def step():
    calls = [score("d", "import time; time.sleep(0.2); f = int", "assert f() == 0", deadline=60) for _ in range(24)]
    print(sum(one["score"] for one in await asyncio.gather(*calls)), len(open(sys.argv[1]).read(1)))
asyncio.run(step())
"""


def test_a_trainer_with_more_calls_than_it_may_open_files_gets_them_all(named):
    done = subprocess.run([sys.executable, "-IS", "-c", FEW_FILES, trainer.__file__], capture_output=True, check=False)
    assert (done.stdout, done.stderr) == (b"24.0 1\n", b"")


def test_a_server_that_stays_away_is_told_of_while_the_trainer_waits(monkeypatch, caplog):
    monkeypatch.setattr(trainer, "_MAX_PAUSE_SECONDS", 0.02)
    with socket.socket() as closed, pytest.raises(trainer.RewardError):
        closed.bind(("127.0.0.1", 0))
        trainer.compute_score(
            "d", "", TESTS, url=f"http://127.0.0.1:{closed.getsockname()[1]}", token="t", deadline=0.3
        )
    assert "still waiting for rewards: the server does not answer" in caplog.text


def test_a_restart_and_killed_boxes_change_no_reward(named, server, rewards):
    name, codes = secrets.token_hex(4), [right(0.5) if n % 3 else WRONG for n in range(6)]
    ticket = rewards.grade([right(1), WRONG], tests=TESTS, wait=0)
    with ThreadPoolExecutor() as threads:
        scored = threads.submit(asyncio.run, scores(codes, labels={"run": name}))
        wait_for(lambda: list(rewards.list({"run": name})))
        for box in descendants(server.process, "bwrap"):
            with suppress(psutil.NoSuchProcess):  # It may have ended with its parent.
                box.kill()
        server.process.kill()
        server.process.wait()
        server.start()
        assert [score for score, _ in scored.result()] == [0, 1, 1, 0, 1, 1]
    assert len(list(rewards.list({"run": name}))) == 6
    assert values(rewards.get(ticket.id, wait=60)) == [1, 0]


def test_a_server_that_stops_answers_run_code_with_504(server, token):
    with ThreadPoolExecutor() as threads:
        code = "import os, sys\nos.execl(sys.executable, sys.executable, '-c', 'import time; time.sleep(50)')"
        answer = threads.submit(run_code, server, token, code, run_timeout=55)
        wait_for(lambda: descendants(server.process, "time.sleep(50)"), pause=0.1)
        server.stop()
        assert answer.result().status == 504
    server.start()
