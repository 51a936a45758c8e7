"""Cuts a reply into blocks of code. The code may be broken, so this mostly reads it with patterns."""

import keyword
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from evalplane.adapters.extraction.statements import parses
from evalplane.domain.reasoning import split_reasoning

_LONG_STRING = r'''(?<!\\)(?:"""(?:\\.|[^\\])*?"""|\'\'\'(?:\\.|[^\\])*?\'\'\')'''
# An apostrophe inside a word starts no string.
_SHORT_STRING = r"""(?<![\w\\])[bfrBFR]{0,2}(?:"(?!"")(?:\\.|[^\\"\n])*"?|'(?!'')(?:\\.|[^\\'\n])*'?)"""
_STRING_OR_COMMENT = re.compile(rf"{_LONG_STRING}|{_SHORT_STRING}|#[^\n]*", re.DOTALL)

_SPECIAL_TOKEN = re.compile(
    r"(?:<[|｜][\w▁ .-]{1,40}[|｜]>|</s>|^\[/?(?:EOS|INST|PYTHON|BEGIN|DONE)\]$"
    r"|<(?:eos|EOS|EOT|pad|end_of_turn|start_of_turn|file_sep|fim_\w{1,10}|seed:eos|turn\|)>)"
    r"(?:(?:assistant|model)$)?",
    re.MULTILINE,
)
_COLOUR_OR_ANSWER_TAG = re.compile(r"\x1b\[[0-9;]{0,32}[A-Za-z]|</?(?:answer|solution)>|\ufeff")
_HTML_TAG = re.compile(r"^(?:<pre>)?<code>|</code>(?:</pre>)?$", re.MULTILINE)

_PYTHON = ("python", "python3", "py", "py3")
_OPENING_FENCE = re.compile(
    r"```(?:python3? )?(?=(?:def|import|from|class) )"  # Code on the fence's own line.
    r"|^[ \t]*(?P<fence>`{3,}+|~{3,}+)[ \t]*(?P<language>[\w+#.-]*)[^`\n]*$\n?(?:(?P<below>python3?|py)[ \t]*\n)?"
    r"|(?<!`)```(?P<after_prose>python3?|py)[ \t]*$\n?",
    re.MULTILINE | re.IGNORECASE,
)
_CLOSING_FENCE = (
    r"(?P<next>^[ \t]*(?={fence}{mark}*+[ \t]*[\w+#.-]+[ \t]*$))"  # A fence with a language opens the next block.
    r"|(?P<end>^[ \t]*{fence}{mark}*+|(?<!{mark}){fence}{mark}*+[ \t]*$)"
)
_WITHIN_CODE = rf"|{_LONG_STRING}|{_SHORT_STRING}|#(?:(?!```[ \t]*$)[^\n])*"

_STARTS_CODE = re.compile(
    r"(?:def|async|class|import|from|if|elif|else|for|while|with|try|except|finally|return|print|assert|match)\b"
    r"|[@)\]}\s]|[\w.,*()\[\] ]+?(?::[\w.,|\[\] ]+?)?[-+*/%&|^]{0,2}=(?!=)"
)
_LOOKS_LIKE_PROSE = re.compile(r"\*\*|[-*>] |>>>|\d+[.)] |---|[|`<]|[^\Wa-z\d_]\w*(?:[:：]|[.!,]?\s*$)|.*[.!?。：]\s*$")
_WORD = re.compile(r"\w+(?= \w)|\w+(?P<last>)")
_MAX_LINE_READ = 300


class Block(NamedTuple):
    text: str
    is_fenced: bool = False
    is_closed: bool = False  # Otherwise it may have been cut off.
    names_python: bool = False


def masked(text: str) -> str:
    """The same length, with each string as a row of zeros and each comment as spaces."""
    return _STRING_OR_COMMENT.sub(lambda found: (" " if found[0][0] == "#" else "0") * len(found[0]), text)


def answers_in(reply: str) -> list[str]:
    """The reply without its reasoning and markup, cut at special tokens: a model may write on past its end marker."""
    text = split_reasoning(reply.replace("\r\n", "\n").replace("\r", "\n"))[1]
    text = "".join(_split_outside_strings(_COLOUR_OR_ANSWER_TAG, text))
    text = "\n```\n".join(_split_outside_strings(_HTML_TAG, text))
    return [part for part in _split_outside_strings(_SPECIAL_TOKEN, text) if part.strip()]


def _split_outside_strings(pattern: re.Pattern[str], text: str) -> list[str]:
    if not pattern.search(text):
        return [text]
    edges = [0, *(edge for found in pattern.finditer(masked(text)) for edge in found.span()), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def split_at_fences(answer: str) -> list[Block]:
    """The fenced blocks that may be Python, and the text between the blocks, in order."""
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
        is_python = language in ("", *_PYTHON)
        closing = _closing_fence(answer, opening.end(), opening["fence"] or "```", is_python)
        if is_python:
            text = answer[opening.end() : closing.start() if closing else None]
            blocks.append(Block(text, is_fenced=True, is_closed=bool(closing), names_python=bool(language)))
        position = len(answer) if closing is None else closing.start() if closing["next"] is not None else closing.end()
    rest = answer[position:]
    if not position and (glued := _closing_fence(rest, 0, "```", is_python=True)):
        blocks.append(Block(rest[: glued.start()], is_closed=True))
        rest = rest[glued.end() :]
    return [block for block in (*blocks, Block(rest)) if block.text.strip()]


def _closing_fence(answer: str, start: int, opening: str, is_python: bool) -> re.Match[str] | None:
    """A fence inside one of the program's strings closes nothing."""
    pattern = _CLOSING_FENCE.format(fence=opening[:10], mark=opening[0]) + (_WITHIN_CODE if is_python else "")
    for found in re.compile(pattern, re.MULTILINE | re.DOTALL).finditer(answer, start):
        if found["next"] is not None or found["end"]:
            return found
    return None


def _is_all_code(text: str) -> bool:
    lines = [line for line in masked(text).split("\n") if line.strip()]
    return any(re.search(r"[=(]|\breturn\b", line) for line in lines) and not any(map(_is_prose, lines))


def split_at_prose(block: Block) -> Iterator[Block]:
    """The runs of lines between lines of prose."""
    start = position = 0
    for line in masked(block.text).split("\n"):
        if _is_prose(line):
            if block.text[start:position].strip():
                yield block._replace(text=block.text[start:position], is_closed=True)
            start = position + len(line) + 1
        position += len(line) + 1
    if block.text[start:].strip():
        yield block._replace(text=block.text[start:])


def _is_prose(line: str) -> bool:
    line = line[:_MAX_LINE_READ]
    if not line or _STARTS_CODE.match(line):
        return False
    return bool(_LOOKS_LIKE_PROSE.match(line)) or _has_two_names_in_a_row(line)


def _has_two_names_in_a_row(line: str) -> bool:
    """No line of Python has."""
    return any(
        first["last"] is None and not (keyword.iskeyword(first[0]) or keyword.iskeyword(second[0]))
        for first, second in pairwise(_WORD.finditer(line))
    )


def dedented(text: str) -> str:
    """Code at the margin stays as it is: `dedent` would also empty a string's lines of spaces."""
    first = next((line for line in masked(text).split("\n") if line.strip()), "") if text[:1].isspace() else ""
    return textwrap.dedent(text) if first[:1].isspace() else text
