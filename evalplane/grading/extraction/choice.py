"""Chooses the block of a reply that is the answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from evalplane.grading.extraction.blocks import Block
from evalplane.grading.extraction.source import DEFINITION, dedented, indentation, masked, parses, without_comments

# These patterns read masked code, in which a string is a row of zeros.
TOP_LEVEL_ACTION = re.compile(r"^(?![\s)\]}@0]|$|(?:async|def|class|import|from)\b)", re.MULTILINE)
RETURNS = re.compile(r"\b(?:return|yield)\b")
_END_OF_SIGNATURE = re.compile(r":[ \t]*+(?:\n|$|pass|\.\.\.)")
_EMPTY_BODY = re.compile(r"(?:\s|0|pass\b|\.\.\.|raise NotImplementedError.*)*+")
_TAKES_SELF = re.compile(r"\(\s*self\b")
_READS = re.compile(r"\b(?:input|stdin|open|fileinput|os\.read)\b")
_PRINTS = re.compile(r"\b(?:print|stdout|os\.write)\b")
_FAKES_INPUT = re.compile(r"\bstdin *= *(?:io\.)?StringIO\(\w+\)")

_ELLIPSIS_LINE = re.compile(r"^[ \t]*+(?:# *)?\.\.\..*", re.MULTILINE)
_DOCSTRING = re.compile(r'^[ \t]*+""".*?"""', re.MULTILINE | re.DOTALL)
_MAX_DEFINITIONS = 20  # Only this many of a block's last definitions of the target names are rated.


@dataclass(frozen=True)
class Target:
    """What the tests need of a program. With no names, it runs as a script on standard input."""

    names: frozenset[str] = frozenset()  # the functions, methods or classes that the tests may call
    prompt: str = ""  # code that the model was shown. It asks for a function that returns its result.


class Rating(IntEnum):
    """How much a block looks like the answer, whether or not its code is valid."""

    NONE = 0
    WEAK = 1
    PARTIAL = 2
    FULL = 3


def rate_block(block: Block, target: Target) -> Rating:
    code = masked(dedented(block.text))
    if not target.names:
        reads = bool(_READS.search(code)) or "input()" in without_comments(block.text)  # An f-string is masked.
        signs = reads + bool(_PRINTS.search(code))
        if not signs:
            return Rating.NONE
        return Rating.WEAK if _FAKES_INPUT.search(code) else Rating(signs + bool(TOP_LEVEL_ACTION.search(code)))
    definitions = [found for found in DEFINITION.finditer(code) if (found["name"] or found["assigned"]) in target.names]
    may_work_in_place = block.is_closed and not target.prompt
    ratings = (_rate_definition(found, may_work_in_place) for found in definitions[-_MAX_DEFINITIONS:])
    return max(ratings, default=Rating.NONE)


def _rate_definition(definition: re.Match[str], may_work_in_place: bool) -> Rating:
    if definition["assigned"]:
        return Rating.FULL if definition["lambda"] else Rating.WEAK
    next_statement = re.compile(rf"\n[ \t]{{0,{len(definition['indent'])}}}[^\s)\]}}]")
    end = next_statement.search(definition.string, definition.end())
    text = definition.string[definition.end() : end.start() if end else None]
    signature_end = _END_OF_SIGNATURE.search(text)
    if signature_end and _EMPTY_BODY.fullmatch(text, signature_end.start() + 1):
        return Rating.NONE
    if not definition["indent"] and _TAKES_SELF.match(text):
        return Rating.PARTIAL  # a method without its class
    return Rating.FULL if may_work_in_place or RETURNS.search(text) else Rating.PARTIAL


def choose_block(blocks: Sequence[Block], ratings: Sequence[Rating]) -> int:
    """Returns the index of the last best-rated block, skipping pseudocode and excerpts of earlier blocks."""
    best = max((rating, block.is_fenced) for rating, block in zip(ratings, blocks, strict=True))
    indexes = [index for index, block in enumerate(blocks) if (ratings[index], block.is_fenced) == best]
    if len(indexes) == 1:
        return indexes[0]
    if any(blocks[index].names_python for index in indexes):
        indexes = [index for index in indexes if blocks[index].names_python or parses(dedented(blocks[index].text))]
    listings = [code_lines(blocks[index].text) for index in indexes]
    while any(is_excerpt(listings[-1], earlier) for earlier in listings[:-1]):
        listings.pop()
    return indexes[len(listings) - 1]


def code_lines(text: str) -> list[str]:
    """The lines without comments and docstrings, which a quoted copy often changes. `# ...` counts as `...`."""
    code = _DOCSTRING.sub("", without_comments(_ELLIPSIS_LINE.sub("...", text)))
    return [line for line in code.split("\n") if line.strip()]


def is_excerpt(quoted: list[str], lines: list[str]) -> bool:
    """Whether `quoted` is part of `lines`: it omits some with `...`, or stops in the middle of a statement."""
    if not 0 < len(quoted) < len(lines):
        return False
    if "..." in quoted:
        return {line.strip() for line in quoted} <= {"...", *map(str.strip, lines)}
    quoted_text, text = ("\n".join(["", *map(str.strip, some), ""]) for some in (quoted, lines))
    position = text.find(quoted_text)
    first = text.count("\n", 0, position)
    if position < 0 or first + len(quoted) == len(lines):
        return False
    return len(indentation(lines[first + len(quoted)])) > len(indentation(lines[first]))


def starting_block(blocks: Sequence[Block], index: int) -> int:
    """Returns the block that starts a script. If the one at `index` only has definitions, a later one may call them."""
    code = masked(dedented(blocks[index].text))
    if TOP_LEVEL_ACTION.search(code):
        return index
    defined = {found["name"] for found in DEFINITION.finditer(code) if found["name"]}
    for later in range(index + 1, len(blocks)):
        code = masked(dedented(blocks[later].text))
        if TOP_LEVEL_ACTION.search(code) and not defined.isdisjoint(re.findall(r"\b(\w++)\(", code)):
            return later
    return index
