"""Reads Python that may be broken or mixed with prose, and so cannot be parsed."""

import keyword
import re
import textwrap
from functools import lru_cache

LONG_STRING = r"""(?<!\\) (?: "{3} (?:\\.|[^\\])*? "{3} | '{3} (?:\\.|[^\\])*? '{3} )"""
SHORT_STRING = r"""
    (?<![\w\\]) [bfrBFR]{0,2}              # An apostrophe inside a word starts no string.
    (?: "(?!"") (?:\\.|[^\\"\n])* "?       # One that is left open ends with its line.
      | '(?!'') (?:\\.|[^\\'\n])* '? )
"""
_STRING_OR_COMMENT = re.compile(
    rf"""(?=[bfrBFR"'\#])  # Looking at the first character first is several times faster.
    (?: {LONG_STRING} | {SHORT_STRING} | \#[^\n]* )""",
    re.DOTALL | re.VERBOSE,
)

DEFINITION = re.compile(
    r"""
    ^(?P<indent>[ \t]*) (?: (?:async[ \t]+)? def | class ) [ \t]+ (?P<name>\w+)
    | ^(?P<assigned>\w+) [ \t]* =(?!=) [ \t]* (?P<lambda>lambda\b)?
    """,
    re.MULTILINE | re.VERBOSE,
)

_STARTS_CODE = re.compile(
    r"""
    (?:def|async|class|import|from|if|elif|else|for|while|with|try|except|finally|return|print|assert|match)\b
    | [@)\]}\s]                                                    # a decorator, or a statement that goes on
    | [\w.,*()\[\] ]+? (?::[\w.,|\[\] ]+?)? [-+*/%&|^]{0,2}=(?!=)  # an assignment, perhaps annotated
    """,
    re.VERBOSE,
)
_LOOKS_LIKE_PROSE = re.compile(
    r"""
    \*\* | [-*>][ ] | >>> | \d+[.)][ ] | --- | [|`<]  # Markdown, or an interpreter's prompt
    | [^\Wa-z\d_]\w* (?: [:：] | [.!,]?\s*$ )         # a capitalised word, as a label or alone
    | .* [.!?。：] \s*$                               # the end of a sentence
    """,
    re.VERBOSE,
)
_NAME = rf"\b(?!(?:{'|'.join([*keyword.kwlist, *keyword.softkwlist])})\b)\w++"
# No line of Python has two names in a row. A slip can give two, but hardly three.
_TWO_NAMES, _THREE_NAMES = re.compile(f"{_NAME} {_NAME}"), re.compile(f"{_NAME} {_NAME} {_NAME}")
_NESTED_BULLET = re.compile(r"\s+(?:[-*•]|\d+\.) ")
_MAX_LINE_LENGTH = 300


@lru_cache(maxsize=4)  # Each step of the extraction asks for the same block's.
def masked(text: str) -> str:
    """The same length, with each string as a row of zeros and each comment as spaces."""
    return _STRING_OR_COMMENT.sub(lambda found: (" " if found[0][0] == "#" else "0") * len(found[0]), text)


def without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else found[0], text)


def first_code_line(text: str) -> str:
    return next((line for line in masked(text).split("\n") if line.strip()), "")


def indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def dedented(text: str) -> str:
    """Code at the margin stays as it is: `dedent` would also empty a string's lines of spaces."""
    return textwrap.dedent(text) if text[:1].isspace() and first_code_line(text)[:1].isspace() else text


def is_prose(masked_line: str) -> bool:
    line = masked_line[:_MAX_LINE_LENGTH]
    if not line or line[0].isspace():
        return bool(_NESTED_BULLET.match(line) and _TWO_NAMES.search(line))
    if _STARTS_CODE.match(line):
        return bool(_THREE_NAMES.search(line))
    return bool(_LOOKS_LIKE_PROSE.match(line) or _TWO_NAMES.search(line))
