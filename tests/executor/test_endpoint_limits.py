"""Limits and budgets, by the endpoint's own count. How fully a limit is used is measured in benchmarks/.

The runs have few tasks and many repeats, since equal answers to a task are graded once.
"""

import time

import pytest

from testkit.support import finish, start, wait_for


def two_runs_at_once(here, endpoint, trials, first, second):
    job = [*here.model_job(endpoint, 1), "-r", trials]
    return [finish(command) for command in [start(*job, *first), start(*job, *second)]]


def test_concurrency_holds_across_runs(cli, here, endpoint):
    endpoint.latency = 0.2
    assert [done.code for done in two_runs_at_once(here, endpoint, 40, ["-c", "6"], ["-c", "6"])] == [0, 0]
    assert endpoint.max_at_once == 6


def test_more_calls_are_made_at_once_than_one_transaction_grants(cli, here, endpoint):
    endpoint.latency = 3
    assert cli(*here.model_job(endpoint, 1), "-r", 150, "-c", 150).code == 0
    assert endpoint.max_at_once == len(endpoint.seen) == 150


def test_requests_per_second_hold_across_runs(cli, here, endpoint):
    assert [done.code for done in two_runs_at_once(here, endpoint, 30, ["--rps", "15"], ["--rps", "15"])] == [0, 0]
    # Over the whole, since a busy machine may stamp a few arrivals late. The benchmark counts each second.
    assert endpoint.seen[-1].at - endpoint.seen[0].at > 59 / 15 - 0.5


@pytest.mark.long
def test_tokens_per_minute_hold_across_runs(cli, here, endpoint):
    job = [*here.model_job(endpoint, 2), "-r", "50", "--tpm", "6000", "--max-tokens", "50"]
    commands = [start(*job), start(*job)]
    wait_for(lambda: endpoint.tokens > 5400)
    time.sleep(1)
    for command in commands:
        command.terminate()
    assert [finish(command).code for command in commands] == [143, 143]
    assert endpoint.max_within(60, lambda seen: seen.tokens) <= 6000


def test_a_call_that_could_never_fit_the_token_rate_stops_the_run(cli, here, endpoint):
    assert "can take more than --tokens-per-minute 500" in cli(*here.model_job(endpoint, 1), "--tpm", "500").err


def test_it_backs_off_when_the_endpoint_pushes_back_and_recovers(cli, here, endpoint):
    def in_flight(at):
        return sum(seen.at <= at and (seen.ended_at or at) >= at and seen.outcome != "429" for seen in endpoint.seen)

    def crowded_at_first(seen):
        endpoint.latency = 0.1 if len(endpoint.seen) < 240 else 1.0  # Long enough for a busy machine to fill up.
        is_refused = len(endpoint.seen) < 150 and in_flight(seen.at) > 4
        return (429, {"error": {"message": "busy"}}) if is_refused else None

    endpoint.script = crowded_at_first
    assert cli(*here.model_job(endpoint, 8), "-r", "40", "-c", "16", "--json").json["counts"] == {"passed": 320}
    assert sum(seen.outcome == "429" for seen in endpoint.seen) < 60
    assert max(in_flight(seen.at) for seen in endpoint.seen[-100:]) > 12


@pytest.mark.parametrize("usage", [True, False], ids=["with usage", "without usage"])
def test_a_token_budget_is_never_exceeded_and_can_be_raised(cli, here, endpoint, usage):
    endpoint.usage, endpoint.latency = usage, 0.01
    endpoint.fail_at_random(0.2)
    job = [*here.model_job(endpoint, 8), "-r", "30", "--max-tokens", "60", "--request-timeout", "1", "-o", "out"]
    done = cli(*job, "--max-total-tokens", "15000", "--json")
    use = done.json["model"]
    assert (done.code, "the budget is spent" in done.err) == (1, True)
    assert endpoint.tokens <= use["input_tokens"] + use["output_tokens"] <= 15_000
    assert use["input_tokens"] + use["output_tokens"] > 14_000
    assert len(here.traces()) == sum(seen.outcome == "ok" for seen in endpoint.seen)

    calls = len(endpoint.seen)
    assert (cli("resume", "out").code, len(endpoint.seen)) == (1, calls)
    assert (cli(*job, "--continue").code, len(endpoint.seen)) == (1, calls)
    endpoint.script = lambda seen: None
    assert cli("resume", "out", "--max-total-tokens", "1000000").code == 0
    assert sum(seen.outcome == "ok" for seen in endpoint.seen) == 240


@pytest.mark.long
def test_two_workers_of_one_run_share_its_cost_budget(cli, here, endpoint, monkeypatch):
    monkeypatch.setenv("EVALPLANE_PRICES", '{"scripted": [1000, 1000]}')
    endpoint.latency = 0.1
    job = [*here.model_job(endpoint, 4), "-r", "100", "--max-tokens", "60"]
    run_id = cli(*job, "--max-cost", "0.1", "--json").json["run_id"]
    assert endpoint.seen == []
    workers = [start("resume", run_id, "--max-cost", "20") for _ in range(2)]
    assert [finish(worker).code for worker in workers] == [1, 1]
    assert 19_000 < endpoint.tokens <= 20_000


def test_working_time_adds_up_over_resumes(cli, here, endpoint):
    endpoint.latency = 0.2
    assert "--max-time" in cli(*here.model_job(endpoint, 2), "-r", "10", "-c", "1", "--max-time", "1s", "-o", "out").err
    calls = len(endpoint.seen)
    assert (cli("resume", "out").code, len(endpoint.seen)) == (1, calls)
    assert cli("resume", "out", "--max-time", "1h", "-c", "8").code == 0
