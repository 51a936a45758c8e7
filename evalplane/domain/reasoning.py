"""Separates a model's reasoning from its answer, where the server left both in one text."""

import re

_NAMES = "think|thinking|thought|reasoning|seed:think"
_OPENING = (
    rf"<(?:{_NAMES})>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|START_THINKING)\|>"
    r"|<\|channel\|>analysis<\|message\|>"
)
_CLOSING = (
    rf"</(?:{_NAMES})>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|END_THINKING)\|>"
    r"|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>"
)
_TAG = re.compile(f"(?P<opening>{_OPENING})|{_CLOSING}")
_QUOTED = re.compile(r"""(?<!\w)[bfrBFR]{0,2}(?:"[^"]*"|'[^']*')|(?<!`)`[^`]+`(?!`)""")
_MAX_CONTEXT = 200  # characters on each side of a tag in which its quotes are looked for


def split_reasoning(text: str) -> tuple[str, str]:
    """Gives the reasoning and the answer.

    Reasoning that is never closed runs to the end. A closing tag alone ends reasoning that the chat template opened.
    A tag that a program only mentions, in a string or a docstring, is part of the answer."""
    reasoning: list[str] = []
    answer: list[str] = []
    start, is_reasoning = 0, False
    counted_to, fences = 0, 0
    for tag in _TAG.finditer(text):
        before = text[max(start, tag.start() - _MAX_CONTEXT) : tag.start()].rpartition("\n")[2]
        fences += text.count("```", counted_to, tag.start())
        counted_to = tag.start()
        is_in_code = not is_reasoning and fences % 2 == 1
        if tag["opening"]:
            if is_reasoning or is_in_code or before.strip() or (before and text[start : tag.start()].strip()):
                continue
            answer.append(text[start : tag.start()])
        else:
            if _is_quoted(before, text[tag.start() : tag.end() + _MAX_CONTEXT]) or (
                is_in_code and before[:1].isspace()
            ):
                continue
            if not is_reasoning:
                reasoning += answer
                answer = []
            reasoning.append(text[start : tag.start()])
        start, is_reasoning = tag.end(), bool(tag["opening"])
        counted_to, fences = start, 0
    (reasoning if is_reasoning else answer).append(text[start:])
    return "".join(reasoning), "".join(answer)


def _is_quoted(before: str, after: str) -> bool:
    line = before + after.partition("\n")[0]
    return any(quoted.start() < len(before) < quoted.end() for quoted in _QUOTED.finditer(line))
