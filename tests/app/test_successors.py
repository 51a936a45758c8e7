"""A run goes on with a mended setting, and a regrade knows where its answers came from."""

import pytest

from evalplane.adapters.evalplus import taskset as evalplus
from evalplane.domain.errors import StopRun
from evalplane.domain.runs import successor_id
from testkit.agents import own_taskset
from testkit.runs import Parts
from testkit.support import ROOT

PRICES = ["--input-price", 1, "--output-price", 2]
NO_QUOTA = 402, {"error": {"message": "no quota"}}
ONLY_DEFAULT = {"message": "Unsupported value: 'temperature' does not support 0.3", "code": "unsupported_value"}


@pytest.fixture
def refused(cli, here, endpoint):
    """The command of a run that stopped because the endpoint takes no temperature but 1."""
    endpoint.script = lambda seen: None if seen.body.get("temperature", 1) == 1 else (400, {"error": ONLY_DEFAULT})
    job = [*here.model_job(endpoint, 3), "--max-total-tokens", 900_000, "-o", "out"]
    assert cli(*job, "--temperature", 0.3).code == 1
    return job


@pytest.mark.parametrize(
    "way",
    [
        "resume",
        "continue",
        *(pytest.param(way, marks=pytest.mark.long) for way in ("without the flag", "from the folder alone")),
    ],
)
def test_a_refused_setting_is_mended(cli, here, endpoint, refused, way):
    old, rejected = here.read("out/run.json")["run_id"], len(endpoint.seen)
    endpoint.script = lambda seen: (400, {"error": ONLY_DEFAULT}) if seen.body.get("temperature") == 0.3 else None
    words = [*refused, "--continue"] if way in ("continue", "without the flag") else ["resume", "out"]
    words += [] if way == "without the flag" else ["--temperature", 1]
    if way == "from the folder alone":
        assert cli("delete", "out").code == 0
        rejected = 0
    done = cli(*words, "--json")
    assert (done.code, done.json["run_id"], done.json["counts"]) == (0, successor_id(old), {"passed": 3})
    assert ("temperature is now" in done.err, done.json["model"]["calls"]) == (True, rejected + 3)
    config = here.read("out/run.json")
    assert config["manifest"]["solver"]["model"]["temperature"] == endpoint.seen[-1].body["temperature"] != 0.3
    assert config["budget"]["tokens"] == 900_000
    assert cli(*words, "--json").json == done.json


def test_another_model_does_not_get_the_first_ones_prices(cli, here, endpoint):
    unknown = 404, {"error": {"message": "no such model", "code": "model_not_found"}}
    endpoint.script = lambda seen: unknown if seen.body["model"] == "scripted" else None
    assert cli(*here.model_job(endpoint, 2), *PRICES, "-o", "out").code == 1
    report = cli("resume", "out", "-m", "other", "--json").json
    assert (report["counts"], report["model"]["cost"]) == ({"passed": 2}, None)


def test_no_setting_changes_once_a_reply_is_kept(cli, here, endpoint):
    endpoint.script = lambda seen: NO_QUOTA if len(endpoint.seen) > 1 else None
    job = [*here.model_job(endpoint, 3), "-c", 1, "-o", "out"]
    run_id = cli(*job, "--temperature", 0.3, "--json").json["run_id"]
    config, calls = here.read("out/run.json"), len(endpoint.seen)
    for words, had in (
        (["resume", "out", "--temperature", 1], "temperature 0.3"),
        (["resume", "out", "-m", "other"], "the model 'scripted'"),
        (["resume", "out", "--extra-body", '{"seed": null}'], "extra_body {}"),
        ([*job, "--continue"], "temperature 0.3"),
    ):
        done = cli(*words)
        assert (done.code, f"has kept replies with {had}" in done.err) == (2, True), done.err
    assert (here.read("out/run.json"), len(endpoint.seen)) == (config, calls)
    endpoint.script = lambda seen: None
    assert cli("resume", "out", "--temperature", 0.3, "--seed", 0, "--json").json["run_id"] == run_id


def test_a_run_without_a_model_is_given_none(cli, here):
    assert cli("run", "starter", "-n", 1, "-o", "out").code == 0
    for change in (["-m", "scripted"], ["--temperature", 1]):
        assert "has no model" in cli("resume", "out", *change).err


def test_a_refused_judge_is_replaced_and_the_answers_are_kept(cli, here, endpoint):
    unknown = 404, {"error": {"message": "no such model", "code": "model_not_found"}}
    endpoint.script = lambda seen: unknown if seen.body["model"] == "gone" else None
    endpoint.answer = lambda seen: {"content": '{"criteria": {"clear": {"reason": "so", "score": 1}}}'}
    (here.path / "rubric.toml").write_text('[[criteria]]\nname = "clear"\ndescription = "Is it clear?"\n')
    job = ["run", own_taskset(here.path, ""), "-n", 1, *endpoint.flags, "--judge", "rubric.toml", "-o", "out"]
    assert cli(*job, "--role", "judge=gone").code == 1
    done = cli("resume", "out", "--role", "judge=other", "--json")
    assert (done.code, "the judge's name is now 'other'" in done.err) == (0, True), done.err
    assert [seen.body["model"] for seen in endpoint.seen] == ["scripted", "gone", "other"]


def test_a_reply_that_was_paid_for_and_never_committed_is_not_bought_again(cli, here, endpoint, monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evalplane.executor.stages.grade_key", stop_the_run)
        assert cli(*here.model_job(endpoint, 1), "-o", "out").code == 1
    monkeypatch.setattr(evalplus, "GRADER_VERSION", evalplus.GRADER_VERSION + 1)
    done = cli("resume", "out", "--json")
    assert ("goes on as run" in done.err, done.json["counts"], len(endpoint.seen)) == (True, {"passed": 1}, 1)


def test_a_surcharge_is_in_the_bundles_cost_and_in_the_budget_of_a_run_from_it(cli, here, endpoint):
    job = [*here.model_job(endpoint, 2), *PRICES, "--extra-body", '{"service_tier": "priority"}', "-c", 1]
    endpoint.script = lambda seen: NO_QUOTA if len(endpoint.seen) > 1 else None
    use = cli(*job, "-o", "out", "--json").json["model"]
    assert use["cost"] > (use["input_tokens"] + 2 * use["output_tokens"]) / 1e6
    assert cli("export", "out", "-o", "run.zip").code == cli("delete", "out").code == 0
    assert cli("verify", "run.zip", "--json").json["report"]["model"] == use
    done = cli("resume", "run.zip", "--base-url", endpoint.url, "--max-cost", use["cost"], "--json")
    assert (done.json["model"], "budget is spent" in done.err) == (use, True)


def stop_the_run(*_):
    raise StopRun("stopped between the reply and its commit")


@pytest.mark.parametrize("source", ["the store", "a bundle", pytest.param("a folder", marks=pytest.mark.long)])
def test_a_regrade_names_the_model_and_holds_its_calls_at_no_cost(cli, here, endpoint, source):
    endpoint.script = lambda seen: "429 seconds" if len(endpoint.seen) == 1 else None
    first = cli(*here.model_job(endpoint, 3), *PRICES, "--temperature", 0.3, "-o", "first", "--json").json
    assert cli("export", "first", "-o", "first.zip").code == 0
    calls = Parts.from_zip("first.zip").rows("calls.jsonl")
    if source == "a folder":
        calls = [call for call in calls if call["outcome"] == "ok"]
    earlier = "first"
    for name in ("second", "third"):
        if source != "the store":
            assert cli("delete", earlier).code == 0
        report = cli("regrade", f"{earlier}.zip" if source == "a bundle" else earlier, "-o", name, "--json").json
        solver, use = here.read(f"{name}/run.json")["manifest"]["solver"], report["model"]
        assert solver["model"] == here.read("first/run.json")["manifest"]["solver"]["model"]
        assert solver["origin"] == {"run_id": first["run_id"], "kind": "model"}
        assert (use["cost"], use["paid_by"], use["reported_model"]) == (None, first["run_id"], "scripted-1")
        assert use["output_tokens"] == first["model"]["output_tokens"]
        assert cli("export", name, "-o", f"{name}.zip").code == 0
        assert Parts.from_zip(f"{name}.zip").rows("calls.jsonl") == calls
        assert cli("verify", f"{name}.zip", "--json").json["report"]["model"] == use
        earlier = name
    assert len(endpoint.seen) == 4
    assert cli("delete", "third").code == 0
    assert cli("resume", "third.zip", "--json").json["model"] == use


def test_a_regrade_of_a_part_holds_the_calls_of_that_part_in_every_role(cli, here, endpoint):
    endpoint.answer = lambda seen: {"content": "BET"}
    job = ["run", ROOT / "examples/kuhn_poker.py", "-n", 3, *endpoint.flags, "--role", "opponent=other"]
    assert cli(*job, "-o", "first").code == cli("export", "first", "-o", "first.zip").code == 0
    calls = Parts.from_zip("first.zip").rows("calls.jsonl")
    task_id = next(call["task_id"] for call in calls if call.get("role") == "opponent")
    assert cli("regrade", "first", "--task", task_id, "-o", "part").code == 0
    assert cli("export", "part", "-o", "part.zip").code == cli("verify", "part.zip").code == 0
    assert Parts.from_zip("part.zip").rows("calls.jsonl") == [call for call in calls if call["task_id"] == task_id]
    assert here.read("part/run.json")["manifest"]["solver"]["origin"]["roles"]["opponent"]["name"] == "other"
