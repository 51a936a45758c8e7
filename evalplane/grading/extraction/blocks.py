"""Splits a model's reply into blocks of code."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from evalplane.domain.reasoning import split_reasoning
from evalplane.grading.extraction.source import LONG_STRING, SHORT_STRING, dedented, is_prose, masked, parses

MAX_BLOCKS = 32  # This bounds the work on a degenerate reply.

_SPECIAL_TOKEN = re.compile(
    r"""
    (?: <[|｜] [\w▁ .-]{1,40} [|｜]>
      | </s>
      | ^\[/? (?:EOS|INST|PYTHON|BEGIN|DONE) \]$
      | <(?:eos|EOS|EOT|pad|end_of_turn|start_of_turn|file_sep|fim_\w{1,10}|seed:eos|turn\|)> )
    (?: (?:assistant|model)$ )?  # the role, where the token starts a turn
    """,
    re.MULTILINE | re.VERBOSE,
)
_MARKUP = re.compile(
    r"""
    \x1b\[ [0-9;]{0,32} [A-Za-z]  # a terminal's colours
    | </?(?:answer|solution)> | <\|(?:begin|end)_of_(?:solution|box)\|>
    | \ufeff
    """,
    re.VERBOSE,
)
_HTML_TAG = re.compile(r"^(?:<pre>)?<code>|</code>(?:</pre>)?$", re.MULTILINE)

_PYTHON = r"(?:python|py)(?:3[.\d]*)?"
_NOT_A_LANGUAGE = ("text", "txt", "plain", "plaintext", "code", "markdown", "md")
_OPENING_FENCE = re.compile(
    rf"""
    ``` (?:{_PYTHON}[ ])? (?=(?:def|import|from|class)[ ])  # with code on the same line
    | ^[ \t]*+ (?P<fence>```++|~~~++) [ \t]*+ (?P<language>[\w+\#.-]*+) [^`\n]*+ $\n?
      (?: (?P<below>{_PYTHON}) [ \t]*\n )?                  # The language may be on the next line.
    | (?<!`) ``` (?P<after_prose>{_PYTHON}) [ \t]* $\n?
    """,
    re.MULTILINE | re.IGNORECASE | re.VERBOSE,
)
_CLOSING_FENCE = r"""
    (?P<next> ^[ \t]*+ (?={fence} [ \t]*+ [\w+\#.-]++ [ \t]*$) )  # A fence with a language opens the next block.
    | (?P<end> ^[ \t]*+ {fence} | (?<!{mark}) {fence} [ \t]*+$ )
"""
_COMMENT_BEFORE_FENCE = r"\# (?: (?!```[ \t]*+$) [^\n] )*"


class Block(NamedTuple):
    text: str
    is_fenced: bool = False
    is_closed: bool = False  # Otherwise it may have been cut off.
    names_python: bool = False
    introduction: str = ""  # the prose before its fence


def split_reply(reply: str) -> list[str]:
    """Removes reasoning and markup, and splits at special tokens, since a model may write past its end marker."""
    text = split_reasoning(reply.replace("\r\n", "\n").replace("\r", "\n"))[1]
    text = "".join(_split_outside_strings(_MARKUP, text))
    text = "\n```\n".join(_split_outside_strings(_HTML_TAG, text))
    return [part for part in _split_outside_strings(_SPECIAL_TOKEN, text) if part.strip()]


def _split_outside_strings(pattern: re.Pattern[str], text: str) -> list[str]:
    if not pattern.search(text):
        return [text]
    edges = [0, *(edge for found in pattern.finditer(masked(text)) for edge in found.span()), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def split_at_fences(answer: str) -> list[Block]:
    """The fenced blocks that may be Python, and the text between the blocks, in order."""
    if "```" not in answer and "~~~" not in answer:
        return [Block(answer)] if answer.strip() else []
    if ('"""' in answer or "'''" in answer) and "```" not in masked(answer) and parses(answer):
        return [Block(answer)]
    blocks: list[Block] = []
    position = 0
    while opening := _OPENING_FENCE.search(answer, position):
        before = answer[position : opening.start()]
        language = (opening["language"] or opening["below"] or opening["after_prose"] or "").lower()
        if not position and opening["fence"] and not language and _is_all_code(before):
            # The prompt ended with the opening fence, so this one closes.
            blocks.append(Block(before, is_fenced=True, is_closed=True))
            position = opening.end()
            continue
        blocks.append(Block(before))
        is_python = not language or bool(re.fullmatch(_PYTHON, language))
        fence = opening["fence"] or "```"
        closing = _closing_fence(answer, opening.end(), fence, skips_strings=is_python)
        text = answer[opening.end() : closing.start() if closing else None]
        if is_python and len(blocks) < MAX_BLOCKS and "\n```python" in text and not parses(dedented(text)):
            # A draft left a docstring open, which would swallow the next block.
            closing = _closing_fence(answer, opening.end(), fence, skips_strings=False)
            text = answer[opening.end() : closing.start() if closing else None]
        if is_python:
            blocks.append(Block(text, True, bool(closing), bool(language), before))
        elif language in _NOT_A_LANGUAGE:
            blocks += split_at_fences(text)
        position = len(answer) if closing is None else closing.start() if closing["next"] is not None else closing.end()
    rest = answer[position:]
    if not position and (glued := _closing_fence(rest, 0, "```", skips_strings=True)):
        blocks.append(Block(rest[: glued.start()], is_closed=True))
        rest = rest[glued.end() :]
    return [block for block in (*blocks, Block(rest)) if block.text.strip()]


def _closing_fence(answer: str, start: int, opening: str, *, skips_strings: bool) -> re.Match[str] | None:
    for found in _closing_pattern(opening[:10], skips_strings).finditer(answer, start):
        if found["next"] is not None or found["end"]:
            return found
    return None


@lru_cache
def _closing_pattern(opening: str, skips_strings: bool) -> re.Pattern[str]:
    fence = _CLOSING_FENCE.format(fence=f"{opening}++", mark=opening[0])
    skipped = (LONG_STRING, SHORT_STRING, _COMMENT_BEFORE_FENCE) if skips_strings else ()
    first_character = r"""(?: ^ | (?=[`~bfrBFR"'\#]) )"""  # only for speed
    return re.compile(f"{first_character} (?:{'|'.join((fence, *skipped))})", re.MULTILINE | re.DOTALL | re.VERBOSE)


def _is_all_code(text: str) -> bool:
    return bool(re.search(r"[=(]|\breturn\b", masked(text))) and not any(_prose_lines(text))


def split_at_prose(block: Block) -> list[Block]:
    """Splits a block at its lines of prose. Valid Python inside a fence is never treated as prose."""
    prose = list(_prose_lines(block.text))
    if not prose or (block.is_fenced and parses(dedented(block.text))):
        return [block]
    runs, start = [], 0
    for prose_start, prose_end in prose:
        runs.append(block._replace(text=block.text[start:prose_start], is_closed=True))
        start = prose_end
    return [run for run in (*runs, block._replace(text=block.text[start:])) if run.text.strip()]


def _prose_lines(text: str) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each line of prose. A line inside brackets is code, up to the next empty line."""
    lines = masked(text).split("\n")
    if not any(map(is_prose, lines)):
        return
    start = depth = 0
    for line in lines:
        end = start + len(line) + 1
        if not depth and is_prose(line):
            yield start, end
        else:
            depth = max(0, depth + sum(map(line.count, "([{")) - sum(map(line.count, ")]}"))) if line else 0
        start = end
