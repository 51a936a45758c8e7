"""Models that think: no cap of evalplane's decides a verdict, and reasoning is never the answer."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalplane.domain.models import Reply, TokenUsage
from evalplane.domain.traces import without_reasoning
from evalplane.executor.gateway.caps import OutputCap, ReplyLengths
from evalplane.executor.gateway.faults import from_status
from testkit.agents import SOLVES, harbor_task
from testkit.contests import ADD, lcb_row
from testkit.providers import RIGHT, Refusal, Turn, counting_job, provider_fixture  # noqa: F401
from testkit.support import task_row
from tests.executor.test_outside_agents import python

LONG = pytest.mark.long
BUDGET = ["--max-total-tokens", 10**7]
DRAFT = Turn(f"Perhaps this:\n{RIGHT}\nBut wait", ending="length")
RUBRIC = '[[criteria]]\nname = "good"\ndescription = "It is good."\n'


def verdict(score):
    return json.dumps({"criteria": {"good": {"score": score, "reason": "So."}}})


@pytest.mark.parametrize("inline", [True, pytest.param(False, marks=LONG)], ids=["inline", "reasoning_content"])
@pytest.mark.parametrize("taskset", ["humaneval+", "livecodebench"])
def test_a_model_that_thinks_for_20000_tokens_scores_in_full_with_no_flags(cli, here, provider, taskset, inline):
    is_contest = taskset == "livecodebench"
    rows = [lcb_row(f"abc1_{n}") if is_contest else task_row(f"HumanEval/{n}") for n in range(3)]
    provider.model = lambda asked: Turn(f"```python\n{ADD}```" if is_contest else RIGHT, thinks=20_000, inline=inline)
    done = cli("run", taskset, "--dataset", here.jsonl("tasks.jsonl", rows), *provider.flags, "--json")
    assert (done.code, done.json["counts"], done.json["flags"], done.json["warnings"]) == (0, {"passed": 3}, {}, [])
    assert [asked.cap for asked in provider.asked] == [None] * 3


@pytest.mark.parametrize(
    ("api", "limit"),
    [("chat", BUDGET), ("responses", ["--tpm", 10**7]), ("messages", BUDGET)],
    ids=["chat", "responses", "messages"],
)
def test_a_reply_that_our_own_cap_cut_off_is_asked_for_again(cli, here, provider, api, limit):
    provider.model = lambda asked: Turn(thinks=40_000)
    report = cli(*here.model_job(provider, 3), "--api", api, "-c", 1, *limit, "-o", "out", "--json").json
    assert (report["counts"], report["flags"], report["model"]["faults"]) == ({"passed": 3}, {}, {"cut_off": 1})
    assert report["model"]["input_tokens"] + report["model"]["output_tokens"] == provider.tokens
    kept = [trial["answer"]["calls"][0]["request"] for trial in here.traces()]
    assert all(asked.body in kept for asked in provider.asked[1:])


@pytest.mark.parametrize(
    ("flags", "max_output"),
    [(["--max-tokens", 500], 10**9), ([], 500), (BUDGET, 500)],
    ids=["the user's", "the server's", "the server's, under a budget"],
)
def test_a_reply_that_another_limit_cut_off_counts_and_is_flagged(cli, here, provider, flags, max_output):
    provider.model, provider.max_output = lambda asked: Turn(thinks=1000), max_output
    report = cli(*here.model_job(provider, 2), *flags, "--json").json
    assert (report["counts"], report["flags"]) == ({"compile_error": 2}, {"cut_off": 2, "empty": 2})
    assert len(provider.asked) == 2


def test_a_budget_holds_for_a_thinking_model_and_leaves_no_trial_cut_off(cli, here, provider):
    provider.model = lambda asked: Turn(thinks=20_000)
    done = cli(*here.model_job(provider, 2), "-r", 5, "--max-total-tokens", 110_000, "-o", "out", "--json")
    assert (done.code, done.json["counts"], done.json["flags"]) == (1, {"passed": 5}, {})
    assert provider.tokens <= 110_000
    assert cli("resume", "out", "--max-total-tokens", 10**6, "--json").json["counts"] == {"passed": 10}


@LONG
def test_a_token_rate_holds_for_a_thinking_model(cli, here, provider):
    provider.model = lambda asked: Turn(thinks=20_000)
    report = cli(*here.model_job(provider, 2), "-r", 5, "--tpm", 110_000, "--max-time", "3s", "--json").json
    assert (report["flags"], 60_000 < provider.tokens <= 110_000) == ({}, True)


@pytest.mark.parametrize("limit", ["--max-total-tokens", pytest.param("--tpm", marks=LONG)])
def test_reservations_do_not_take_away_concurrency(cli, here, provider, limit):
    provider.latency = 0.3
    assert cli(*here.model_job(provider, 1), "-r", 20, "-c", 4, limit, 20_000).code == 0
    assert provider.max_at_once == 4


@pytest.mark.parametrize(
    "message",
    [
        # vLLM: renderers/params.py, and entrypoints/openai/serving_engine.py before that.
        "max_tokens={cap} cannot be greater than max_model_len=8192. Please request fewer output tokens.",
        "This model's maximum context length is 8192 tokens. However, you requested {total} tokens "
        "(100 in the messages, {cap} in the completion). Please reduce the length of the messages or completion.",
        # OpenAI's API.
        "max_tokens is too large: {cap}. This model supports at most 8092 completion tokens.",
    ],
    ids=["vLLM", "older vLLM", "OpenAI"],
)
def test_our_cap_gives_way_to_a_lower_limit_of_the_server(cli, here, provider, message):
    def model(asked):
        if (asked.cap or 0) > provider.max_output:
            raise Refusal(message.format(cap=asked.cap, total=asked.cap + 100))
        return Turn(thinks=8000)

    provider.model, provider.max_output = model, 8092
    report = cli(*here.model_job(provider, 1), "-r", 8, "-c", 1, *BUDGET, "--json").json
    assert (report["counts"], len(provider.answered)) == ({"passed": 8}, 8)
    assert len(provider.asked) <= 10, "the limit is remembered"


def test_a_cap_that_is_refused_as_too_low_is_raised_and_the_budget_holds(cli, here, provider):
    """Anthropic's refusal, as LiteLLM passes it on when it turns `reasoning_effort` into a thinking budget."""

    def model(asked):
        if asked.cap and asked.cap <= 16_000:
            raise Refusal("AnthropicException - `max_tokens` must be greater than `thinking.budget_tokens`.")
        return Turn(thinks=100 if len(provider.answered) < 4 else 500_000)

    provider.model = model
    prices = ["--input-price", 0, "--output-price", 10, "--max-cost", 1]
    report = cli(*here.model_job(provider, 4), "-c", 1, *prices, "--json").json
    assert (report["counts"], report["model"]["cost"] <= 1) == ({"passed": 3}, True)
    assert report["model"]["faults"]["setting_refused"] == 2, "the minimum is remembered"


def test_a_cost_budget_holds_with_no_cap_when_replies_grow_long(cli, here, provider):
    provider.model, provider.latency = lambda asked: Turn(thinks=100 if len(provider.asked) <= 4 else 60_000), 0.05
    prices = ["--input-price", 10, "--output-price", 10, "--max-cost", 3]
    done = cli(*here.model_job(provider, 1), "-r", 20, "-c", 8, *prices, "--json")
    assert (done.code, done.json["flags"], done.json["model"]["cost"]) == (1, {}, pytest.approx(provider.tokens / 1e5))
    assert 1 < done.json["model"]["cost"] <= 3


def test_messages_gets_the_highest_cap_that_the_model_takes(cli, here, provider):
    """`max_tokens` is required, and has a limit for each model: anthropic/types/message_create_params.py."""
    lengths = [100, 70_000]

    def model(asked):
        if asked.cap > 64_000:
            raise Refusal(f"max_tokens: {asked.cap} > 64000, which is the maximum allowed number of output tokens")
        return Turn(thinks=lengths.pop())

    provider.model = model
    report = cli(*here.model_job(provider, 2), "--api", "messages", "-c", 1, "--json").json
    assert (report["counts"], report["flags"]["cut_off"]) == ({"passed": 1, "compile_error": 1}, 1)
    assert [asked.cap for asked in provider.asked] == [128_000, 64_000, 64_000]


@settings(derandomize=True)
@given(st.integers(1, 300_000), st.integers(300, 300_000), st.sampled_from(["chat", "messages"]), st.integers(1, 9000))
def test_the_search_for_a_cap_ends_and_only_the_servers_limit_cuts_a_reply_off(needed, limit, api, earlier):
    lengths = ReplyLengths()
    lengths.recent.append(earlier)
    search, longest = OutputCap(lengths, None, is_fixed=False), 0
    for _ in range(25):
        reserved = search.wanted.maximum
        cap = search.to_send(reserved, api)
        if cap and cap > limit:
            if not search.change_if_refused(cap, from_status(400, "max_tokens is too large", {}), api):
                break
            continue
        longest = min(needed, cap or limit)
        assert longest <= reserved
        texts = {"content": "", "reasoning": None, "refusal": None, "tool_calls": (), "model": None}
        usage = TokenUsage(input_tokens=1, output_tokens=longest)
        reply = Reply(**texts, usage=usage, finish_reason="stop" if longest == needed else "length")
        if not search.grow_if_cut_off(cap, reply, 1):
            break
    else:
        pytest.fail("the search did not end")
    # Where a cap is required and the server does not state its limit, that limit is only approached.
    assert longest >= min(needed, limit if api == "chat" else 0.7 * limit)


def test_replies_that_fill_llama_cpps_shared_cache_are_asked_for_alone(cli, here, provider):
    """Its default server gives every open call this error when they fill the context together. One alone is cut off."""
    provider.model, provider.max_output, provider.latency = lambda asked: Turn(thinks=10_000), 8192, 0.4
    error = {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}
    provider.when_crowded = f"data: {json.dumps({'error': error})}\n\n".encode()
    report = cli(*here.model_job(provider, 3), "--max-retries", 0, "--json").json
    assert (report["counts"], report["flags"]["cut_off"]) == ({"compile_error": 3}, 3)


def test_a_reply_that_never_ends_is_the_models_outcome(cli, here, provider):
    provider.model = lambda asked: Turn(thinks=1_500_000)
    report = cli(*here.model_job(provider, 1), "--json").json
    assert (report["counts"], report["flags"]["cut_off"], len(provider.asked)) == ({"compile_error": 1}, 1, 1)


@pytest.mark.parametrize("sanitize", ["--sanitize", pytest.param("--no-sanitize", marks=LONG)])
def test_a_draft_gives_one_verdict_wherever_the_reasoning_is(cli, here, provider, sanitize):
    turns = [
        Turn(deltas=[{"reasoning_content": RIGHT}], ending="length"),
        Turn(f"<think>\n{RIGHT}", ending="length"),
        Turn(deltas=[{"reasoning_content": RIGHT}]),
        Turn(f"<think>\n{RIGHT}"),
    ]
    provider.model = lambda asked: turns.pop()
    cli(*here.model_job(provider, 4), sanitize, "-o", "out")
    outcomes = sorted((trial["status"], trial["answer"]["flags"], trial["answer"]["text"]) for trial in here.traces())
    assert outcomes == [("compile_error", ["cut_off", "empty"], None)] * 2 + [("compile_error", ["empty"], None)] * 2
    contents = [trial["answer"]["calls"][0]["reply"]["content"] for trial in here.traces()]
    assert contents.count(f"<think>\n{RIGHT}") == 2, "the record has the reply as it came"


@pytest.mark.parametrize(
    ("template_ends_in", "passed"), [("<|Assistant|><think>\n", 0), ("<think>\n\n</think>\n\n", 1), ("assistant\n", 1)]
)
def test_a_cut_off_reply_is_a_draft_if_the_template_opened_the_reasoning(cli, here, provider, template_ends_in, passed):
    """The routes are vLLM's: TokenizeChatRequest and DetokenizeRequest in its OpenAI protocol."""
    provider.routes = {
        "/tokenize": lambda body: {"tokens": list(f"{body['messages'][0]['content']}{template_ends_in}".encode())},
        "/detokenize": lambda body: {"prompt": bytes(body["tokens"]).decode()},
    }
    provider.model = lambda asked: Turn(RIGHT, ending="length")
    assert cli(*here.model_job(provider, 1), "--json").json["counts"].get("passed", 0) == passed


def test_llama_cpp_shows_its_template_too(cli, here, provider):
    """The route is in llama.cpp's tools/server/README.md."""
    provider.routes = {"/apply-template": lambda body: {"prompt": "<|Assistant|><think>\n"}}
    provider.model = lambda asked: DRAFT
    assert (cli(*here.model_job(provider, 1), "--json").json["counts"], len(provider.asked)) == (
        {"compile_error": 1},
        1,
    )


@pytest.mark.parametrize(
    ("thought", "counts"), [("So.</think>", {"compile_error": 2, "passed": 1}), ("", {"passed": 3})]
)
def test_a_drafts_verdict_does_not_depend_on_the_replies_before_it(cli, here, provider, thought, counts):
    turns = [DRAFT, Turn(f"{thought}{RIGHT}"), DRAFT]
    provider.model = lambda asked: Turn(f"{thought}OK") if len(asked.conversation) == 1 else turns.pop()
    report = cli(*here.model_job(provider, 3), "-c", 1, "--json").json
    assert (report["counts"], report["model"]["calls"], len(provider.asked)) == (counts, 4, 4)
    assert cli("export", report["run_id"], "-o", "run.zip").code == cli("verify", "run.zip").code == 0


@pytest.mark.parametrize(
    ("turn", "status", "flags"),
    [
        (Turn("done", thinks=20_000, inline=True), "passed", []),
        (Turn("<think>done", ending="length"), "test_failure", ["cut_off", "empty"]),
        (Turn(deltas=[{"reasoning_content": "done"}], ending="length"), "test_failure", ["cut_off", "empty"]),
    ],
    ids=["closed", "unclosed", "in its own field"],
)
def test_an_agents_answer_holds_no_reasoning(cli, here, provider, turn, status, flags):
    provider.model = lambda asked: turn
    cli(*counting_job(here, provider))
    (trial,) = here.traces()
    assert (trial["status"], trial["answer"]["flags"], provider.asked[0].cap) == (status, flags, None)
    assert trial["answer"]["traces"][0]["messages"][-1]["reasoning"]


def test_a_judge_has_room_to_think_and_neither_sees_nor_counts_reasoning(cli, here, provider):
    def model(asked):
        if asked.body["model"] != "judge":
            return Turn("<think>secret plan</think>done")
        is_first = len(asked.conversation) == 2
        return Turn(f"<think>{verdict(1)}") if is_first else Turn(verdict(0.25), thinks=40_000, inline=True)

    provider.model = model
    (here.path / "rubric.toml").write_text(RUBRIC)
    cli(*counting_job(here, provider), "--judge", "rubric.toml", "--role", "judge=judge", *BUDGET)
    assert here.traces()[0]["rewards"]["judge"] == 0.25
    assert "secret plan" not in json.dumps([asked.body for asked in provider.asked[1:]])


@pytest.mark.parametrize(
    ("flags", "calls", "raised"), [([], 1, []), (BUDGET, 2, []), (["--max-tokens", 2000], 1, ["cut_off"])]
)
def test_the_proxy_adds_no_cap_that_cuts_an_outside_agent_off(cli, here, provider, flags, calls, raised):
    provider.model = lambda asked: Turn("done", thinks=40_000, inline=True)
    harbor_task(here.path / "task")
    command = f"{python('ask()')}; {SOLVES}"
    cli("run", "harbor", "--dataset", "task", "--agent-command", command, *provider.flags, *flags, "-o", "out")
    answer = here.traces()[0]["answer"]
    assert (answer["text"], answer["flags"], len(provider.asked)) == ("" if raised else "done", raised, calls)


def test_an_outside_agents_own_cap_stands_unless_the_server_refuses_it(cli, here, provider):
    def model(asked):
        if (asked.cap or 0) > 8192:
            raise Refusal(f"max_tokens={asked.cap} cannot be greater than max_model_len=8192.")
        return Turn("done", thinks=100)

    provider.model = model
    harbor_task(here.path / "task")
    program = "for cap in 1, 32000: assert ask(body=json.dumps({'messages': [{'content': 'hi'}], 'max_tokens': cap}).encode()) == 200"
    cli("run", "harbor", "--dataset", "task", "--agent-command", python(program), *provider.flags, "-o", "out")
    assert ([asked.cap for asked in provider.asked], here.traces()[0]["answer"]["flags"]) == ([1, 32000, None], [])


def test_what_a_judge_sees_of_an_outside_agents_turn_has_no_reasoning():
    call = {"id": "c0", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    hidden = {"reasoning_content": "plan", "reasoning_details": [{"text": "plan"}]}
    turn = {"role": "assistant", "content": "<think>plan</think>ls", "tool_calls": [call | {"extra_content": {}}]}
    assert without_reasoning(turn | hidden) == {"role": "assistant", "content": "ls", "tool_calls": [call]}
