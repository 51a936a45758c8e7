"""Prompts that are chat messages."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.grading.prompts import BadPrompt, as_messages
from evalplane.reports.conversation import turns
from testkit.agents import own_taskset
from tests.cli.test_play import play as play

SYSTEM, ASKS, SAYS = ({"role": role, "content": role} for role in ("system", "user", "assistant"))
CALLS = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{}"}}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "2"}
FEW_SHOT = """
    system = "The taskset's."
    def prompt(self, task):
        return [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Say 9."},
            {"role": "assistant", "content": "9"},
            {"role": "user", "content": f"Say {task.value}."},
        ]
    @ep.reward
    def said(self, trial):
        return trial.text == str(trial.task.value)
"""
SENT = [("system", "Be brief."), ("user", "Say 9."), ("assistant", "9"), ("user", "Say 0.")]


def pairs(messages):
    return [(message["role"], message["content"]) for message in messages]


def test_the_model_gets_the_messages_and_the_trial_shows_them(cli, here, endpoint):
    endpoint.answer, path = lambda seen: {"content": "0"}, own_taskset(here.path, FEW_SHOT)
    assert cli("run", path, "-n", 1, *endpoint.flags, "-o", "out").code == 0
    (trial,) = here.traces()
    (trace,) = trial["answer"]["traces"]
    assert (pairs(endpoint.seen[0].body["messages"]), trial["status"], trace["turns"]) == (SENT, "passed", 1)
    assert [(turn.role, turn.parts[0].content) for turn in turns(trace["messages"])] == [*SENT, ("assistant", "0")]
    assert "Say 9." in cli("show", "out", "0").out

    (here.path / "run.toml").write_text('[generation]\nsystem = "The run\'s."\ntemplate = "{prompt} Now."')
    assert cli("run", path, "@", "run.toml", "-n", 1, *endpoint.flags, "-o", "own").code == 0
    assert pairs(endpoint.seen[1].body["messages"]) == [("system", "The run's."), *SENT[1:3], ("user", "Say 0. Now.")]


def test_a_person_plays_at_the_same_messages(play, here):
    async def moves(player):
        await player.until("Say 0.")
        assert all(text in player.shown for text in ("Be brief.", "Say 9.", "assistant"))
        await player.say("0")
        await player.until("passed")

    assert pairs(play(own_taskset(here.path, FEW_SHOT), moves).record.answer.traces[0].messages)[:-1] == SENT


def test_a_faulty_prompt_is_refused_before_the_run_or_costs_only_its_trial(cli, here, endpoint):
    done = cli("run", own_taskset(here.path, FEW_SHOT.replace('"assistant"', '"bot"')), *endpoint.flags)
    assert (done.code, endpoint.seen) == (2, [])
    assert all(text in done.err for text in ("task 0: message 3 of the prompt has the role 'bot'", "own.py, line 16"))
    cli(
        "run",
        own_taskset(here.path, FEW_SHOT.replace('"9"', '"9" if task.value < 2 else 9')),
        *endpoint.flags,
        "-o",
        "out",
    )
    assert [trial["status"] == "infra_error" for trial in here.traces()] == [False, False, True]
    assert "message 3 of the prompt should have text" in here.traces()[2]["reason"]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (None, "should be text, a list of parts or a list of messages"),
        (ASKS, "should be text, a list of parts or a list of messages"),
        ([], "should be text"),
        ([SYSTEM, "hello"], "message 2 of the prompt should be a dict"),
        ([{"role": "user", "text": "hello"}], "has the key 'text'"),
        ([{"role": "user"}], "should have text or a list of parts"),
        (["hello", b"bytes"], "neither text nor image"),
        ([ASKS, SYSTEM, ASKS], "only the first may have"),
        ([ASKS, SAYS], "should end with a user's message"),
        ([ASKS, CALLS, ASKS], "should be the result of the tool call '1'"),
        ([ASKS, RESULT], "should have the tool_call_id"),
        ([ASKS, {"role": "assistant", "tool_calls": [{}]}, ASKS], "needs in each of its tool_calls"),
    ],
)
def test_what_is_no_prompt(prompt, cause):
    with pytest.raises(BadPrompt, match=cause):
        as_messages(prompt)


def test_an_example_may_call_a_tool():
    messages = as_messages([SYSTEM, ASKS, CALLS, RESULT, SAYS, ASKS])
    assert (messages[2]["content"], messages[2]["tool_calls"][0]["type"]) == ("", "function")


WORDS = st.sampled_from(["role", "content", "user", "assistant", "tool", "tool_calls", "type", "text", "name"])
VALUES = st.recursive(
    WORDS | st.none() | st.binary(), lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=8
)


@given(
    st.lists(
        st.sampled_from([SYSTEM, ASKS, SAYS, CALLS, RESULT]) | st.builds(dict, role=WORDS, content=VALUES) | VALUES,
        max_size=4,
    )
)
def test_any_value_is_refused_or_becomes_messages_that_can_be_sent(prompt):
    with contextlib.suppress(BadPrompt):
        messages = as_messages(prompt)
        assert as_messages(json.loads(json.dumps(messages))) == messages
