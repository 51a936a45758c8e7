"""Given answers, on their way from a samples file to the store."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.app import answer_spool
from evalplane.domain.base import json_digest
from evalplane.domain.trials import Answer, GivenAnswer

TEXT = st.text(st.characters(), max_size=20) | st.sampled_from(["", "%s", "\ud800", "\x7f"])
OTHER_FIELDS = {
    "continues_prompt": st.booleans(),
    "is_reply": st.booleans(),
    "own_code": st.none() | TEXT,
    "unfinished": st.booleans(),
    "flags": st.sampled_from([(), ("cut_off",)]),
    "extra": st.sampled_from([{}, {"seed": 1}]),
    "state": st.sampled_from([{}, {"own": {}}]),
}


@given(st.none() | TEXT, TEXT, st.data())
def test_a_given_answer_has_the_bytes_and_digests_of_any_other(text, code, data):
    names = data.draw(st.sets(st.sampled_from(sorted(OTHER_FIELDS)), max_size=2))
    changes = {name: data.draw(OTHER_FIELDS[name]) for name in sorted(names)}
    answer = Answer(text=text, code="").model_copy(update={"code": code, **changes})
    assert GivenAnswer.from_answer(answer) == (answer.to_bytes(), answer.code_digest, json_digest(text, code))


@pytest.mark.parametrize("buffer_bytes", [1, 5000, 1 << 22])
def test_answers_come_back_by_task_and_in_order(monkeypatch, buffer_bytes):
    monkeypatch.setattr(answer_spool, "_BUFFER_BYTES", buffer_bytes)
    rng = random.Random(buffer_bytes)
    pool = [None, *(Answer(text=f"text {number}", code="x" * number) for number in range(400))]
    rows = [(rng.choice("abc"), rng.choice(pool)) for _ in range(1000)]
    spooled = answer_spool.spool_answers(rows)
    spooled["b"].keep_first(40)
    for task_id, count in (("a", None), ("b", 40), ("c", None)):
        expected = [answer and GivenAnswer.from_answer(answer) for name, answer in rows if name == task_id][:count]
        assert list(spooled[task_id]) == list(spooled[task_id]) == expected
        assert len(spooled[task_id]) == len(expected)
