"""Finds the program in a reply. Example calls may be dropped from it, and what it lacks is added.
Nothing else changes, so it runs as it would in Python: of two definitions the last counts, and set-up code stays."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from evalplane.grading.extraction.blocks import MAX_BLOCKS, Block, answers_in, split_at_fences, split_at_prose
from evalplane.grading.extraction.choice import RETURNS, TOP_LEVEL_ACTION, Fit, Target, choose, rate, starting_block
from evalplane.grading.extraction.repairs import (
    has_whole_body,
    programs_with_body,
    with_corrections,
    without_broken_end,
)
from evalplane.grading.extraction.source import Statement, dedented, masked, parses, statements_in
from evalplane.grading.extraction.statements import examples_in, missing_statements, without

__all__ = ["Target", "extract_program"]

_LOOKS_LIKE_CODE = re.compile(r"^(?:def|class|import|from|pass)\b|[\w\])]\(|=", re.MULTILINE)
# These bound the work on a degenerate reply. A larger program is taken as it stands.
_MAX_STATEMENTS, _MAX_CHARACTERS = 500, 200_000


def extract_program(reply: str, target: Target, *, continues_prompt: bool = False) -> str:
    """Gives the likeliest block as it stands if none is an answer, and nothing if there is no code."""
    fallback = ""
    if target.prompt:
        target = Target(target.names, _with_a_body(target.prompt))
    for answer in answers_in(reply)[:MAX_BLOCKS]:
        parts = split_at_fences(answer)
        blocks = _split_and_limit(part for part in parts if part.is_fenced)
        fits = [rate(block, target) for block in blocks]
        if continues_prompt or max(fits, default=Fit.NONE) < Fit.PARTIAL:
            blocks = _split_and_limit(parts)
            fits = [rate(block, target) for block in blocks]
        program = _from_body(blocks[:1], blocks, target) if continues_prompt else ""
        if program := program or _from_blocks(blocks, fits, target):
            return program
        fallback = fallback or _likeliest(blocks)
    return fallback


@lru_cache(maxsize=1024)
def _with_a_body(prompt: str) -> str:
    """A prompt may end with a bare signature, which does not parse."""
    return prompt if parses(prompt) else f"{prompt.rstrip()}\n    pass\n"


def _split_and_limit(parts: Iterable[Block]) -> list[Block]:
    """The first block, which may continue the prompt, and the last ones."""
    blocks = [block for part in parts for block in split_at_prose(part)]
    return [*blocks[:1], *blocks[1:][-MAX_BLOCKS:]]


def _from_blocks(blocks: list[Block], fits: list[Fit], target: Target) -> str:
    if max(fits, default=Fit.NONE) < Fit.PARTIAL and (program := _from_body(reversed(blocks), blocks, target)):
        return program
    if not any(fits):
        return ""
    place = choose(blocks, fits)
    if not target.names:
        place = starting_block(blocks, place)
    source = without_broken_end(blocks[place]._replace(text=dedented(blocks[place].text)), target)
    if len(source) <= _MAX_CHARACTERS:
        source = with_corrections(source, blocks[place + 1 :])
    return _completed(source, blocks, place, target)


def _from_body(candidates: Iterable[Block], blocks: list[Block], target: Target) -> str:
    for block in candidates if target.prompt else ():
        if RETURNS.search(block.text):
            for reading in programs_with_body(target.prompt, block.text):
                source = without_broken_end(block._replace(text=reading), target)
                if has_whole_body(source, target.prompt):
                    return _completed(source, blocks, blocks.index(block), Target(target.names))
    return ""


def _completed(source: str, blocks: Sequence[Block], place: int, target: Target) -> str:
    is_alone = len(blocks) == 1 and not target.prompt
    if is_alone and not (target.names and TOP_LEVEL_ACTION.search(masked(source))):
        return source.strip("\n")
    statements = statements_in(source) if len(source) <= _MAX_CHARACTERS else []
    if not statements or len(statements) > _MAX_STATEMENTS:
        return source.strip("\n")
    dropped = examples_in(statements, target.names) if target.names else set()
    program = [statement for statement in statements if statement not in dropped]
    added = missing_statements(program, list(_other_sources(blocks, place, target)), target.names)
    futures = [statement for statement in program if statement.is_future_import] if added else []
    rest = without(dropped.union(futures), statements, source)
    return "\n".join([*(statement.text for statement in (*futures, *added)), rest.strip("\n")])


def _other_sources(blocks: Sequence[Block], place: int, target: Target) -> Iterator[list[Statement]]:
    """Later blocks go first, as later definitions do in Python, and the prompt goes last."""
    room = _MAX_STATEMENTS
    for other, block in reversed(list(enumerate(blocks))):
        if other == place or (blocks[place].is_fenced and not block.is_fenced):
            continue
        statements = statements_in(dedented(block.text))
        if (room := room - len(statements)) < 0:
            break
        examples = examples_in(statements, target.names) if target.names else set()
        # A later block shows the program's use, so its variables and star imports are no part of it.
        yield [
            statement
            for statement in statements
            if statement not in examples
            and (other < place or statement.is_definition or (statement.is_import and "*" not in statement.defines))
        ]
    yield _prompt_statements(target.prompt)


_prompt_statements = lru_cache(maxsize=1024)(statements_in)


def _likeliest(blocks: Sequence[Block]) -> str:
    likely = [block for block in blocks if block.is_fenced or _LOOKS_LIKE_CODE.search(masked(block.text))]
    best = max(likely, key=lambda block: (block.names_python, block.is_fenced, len(block.text)), default=None)
    return dedented(best.text).strip("\n") if best else ""
