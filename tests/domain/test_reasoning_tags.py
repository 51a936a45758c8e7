import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.domain.reasoning import split_reasoning

MENTIONS = [
    'def f(s):\n    return s.split("</think>")[-1]',
    "```python\ndef f(s):\n    return re.sub(r'<think>.*</think>', '', s)\n```",
    '```python\ndef f(s):\n    """Drops\n    <think>\n    and\n    </think>\n    """\n```',
    '```python\nTEMPLATE = """\n<think>\n"""\n```',
    "It strips the `</think>` tag.",
]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("plain", "", "plain"),
        ("<think>a</think>b", "a", "b"),
        ("\n <think>a</think>b", "a", "\n b"),
        ("<think>\n```python\ndraft\n```\nand so", "\n```python\ndraft\n```\nand so", ""),
        ("Sure.\n<think>draft", "draft", "Sure.\n"),
        ("opened by the template</think>b", "opened by the template", "b"),
        ("Let's go.</think>Here's the code", "Let's go.", "Here's the code"),
        ("```python\na\n```</think>```python\nb\n```", "```python\na\n```", "```python\nb\n```"),
        ("```python\nunclosed draft\n</think>b", "```python\nunclosed draft\n", "b"),
        ("<think>a</think>b\n<think>c", "ac", "b\n"),
        ("<think>a</think>b</think>c", "ab", "c"),
        ("[THINK]a[/THINK]b", "a", "b"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", "a", "b"),
        *((text, "", text) for text in MENTIONS),
        *((f"<think>a</think>{text}", "a", text) for text in MENTIONS),
    ],
)
def test_reasoning_and_answer_are_told_apart(text, reasoning, answer):
    assert split_reasoning(text) == (reasoning, answer)


@given(st.lists(st.sampled_from(["```", "\n", "    ", "x", "def f():", "<think>", "<", ">"])).map("".join))
def test_nothing_in_unclosed_reasoning_is_an_answer(draft):
    assert split_reasoning("<think>" + draft) == (draft, "")
