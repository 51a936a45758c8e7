"""Finds the program in a model's reply, drops example calls from it, and adds the helpers that it lacks.

Nothing else changes, so it runs as it would in Python: the last of two definitions wins, and set-up code stays.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from evalplane.grading.extraction.blocks import MAX_BLOCKS, Block, split_at_fences, split_at_prose, split_reply
from evalplane.grading.extraction.choice import (
    RETURNS,
    TOP_LEVEL_ACTION,
    Rating,
    Target,
    choose_block,
    rate_block,
    starting_block,
)
from evalplane.grading.extraction.repairs import (
    has_whole_body,
    programs_with_body,
    with_corrections,
    without_broken_end,
)
from evalplane.grading.extraction.source import Statement, dedented, masked, parse_statements, parses
from evalplane.grading.extraction.statements import find_examples, missing_statements, remove_statements

__all__ = ["Target", "extract_program"]

_LOOKS_LIKE_CODE = re.compile(r"^(?:def|class|import|from|pass)\b|[\w\])]\(|=", re.MULTILINE)
# These bound the work on a degenerate reply. A larger program is returned unchanged.
_MAX_STATEMENTS, _MAX_CHARACTERS = 500, 200_000


def extract_program(reply: str, target: Target, *, continues_prompt: bool = False) -> str:
    """Returns the program. If no block looks like an answer, returns the likeliest code, or "" if there is none."""
    fallback = ""
    if target.prompt:
        target = Target(target.names, _with_a_body(target.prompt))
    for answer in split_reply(reply)[:MAX_BLOCKS]:
        parts = split_at_fences(answer)
        blocks = _split_and_limit(part for part in parts if part.is_fenced)
        ratings = [rate_block(block, target) for block in blocks]
        if continues_prompt or max(ratings, default=Rating.NONE) < Rating.PARTIAL:
            blocks = _split_and_limit(parts)
            ratings = [rate_block(block, target) for block in blocks]
        program = _from_body(blocks[:1], blocks, target) if continues_prompt else ""
        program = program or _from_blocks(blocks, ratings, target)
        if program:
            return program
        fallback = fallback or _likeliest_code(blocks)
    return fallback


@lru_cache(maxsize=1024)
def _with_a_body(prompt: str) -> str:
    """Adds `pass` to a prompt that ends with a bare signature, so that it parses."""
    return prompt if parses(prompt) else f"{prompt.rstrip()}\n    pass\n"


def _split_and_limit(parts: Iterable[Block]) -> list[Block]:
    """Splits at prose, and keeps the first block, which may continue the prompt, and the last MAX_BLOCKS."""
    blocks = [block for part in parts for block in split_at_prose(part)]
    return [*blocks[:1], *blocks[1:][-MAX_BLOCKS:]]


def _from_blocks(blocks: list[Block], ratings: list[Rating], target: Target) -> str:
    if max(ratings, default=Rating.NONE) < Rating.PARTIAL and (program := _from_body(reversed(blocks), blocks, target)):
        return program
    if not any(ratings):
        return ""
    index = choose_block(blocks, ratings)
    if not target.names:
        index = starting_block(blocks, index)
    source = without_broken_end(blocks[index]._replace(text=dedented(blocks[index].text)), target)
    if len(source) <= _MAX_CHARACTERS:
        source = with_corrections(source, blocks[index + 1 :])
    return _complete_program(source, blocks, index, target)


def _from_body(candidates: Iterable[Block], blocks: list[Block], target: Target) -> str:
    for block in candidates if target.prompt else ():
        if RETURNS.search(block.text):
            for candidate in programs_with_body(target.prompt, block.text):
                source = without_broken_end(block._replace(text=candidate), target)
                if has_whole_body(source, target.prompt):
                    return _complete_program(source, blocks, blocks.index(block), Target(target.names))
    return ""


def _complete_program(source: str, blocks: Sequence[Block], index: int, target: Target) -> str:
    is_alone = len(blocks) == 1 and not target.prompt
    if is_alone and not (target.names and TOP_LEVEL_ACTION.search(masked(source))):
        return source.strip("\n")
    statements = parse_statements(source) if len(source) <= _MAX_CHARACTERS else []
    if not statements or len(statements) > _MAX_STATEMENTS:
        return source.strip("\n")
    dropped = find_examples(statements, target.names) if target.names else set()
    program = [statement for statement in statements if statement not in dropped]
    added = missing_statements(program, list(_other_sources(blocks, index, target)), target.names)
    futures = [statement for statement in program if statement.is_future_import] if added else []
    rest = remove_statements(dropped.union(futures), statements, source)
    return "\n".join([*(statement.text for statement in (*futures, *added)), rest.strip("\n")])


def _other_sources(blocks: Sequence[Block], index: int, target: Target) -> Iterator[list[Statement]]:
    """Yields where to look for missing names: later blocks first, since later definitions win, and the prompt last."""
    budget = _MAX_STATEMENTS
    for other, block in reversed(list(enumerate(blocks))):
        if other == index or (blocks[index].is_fenced and not block.is_fenced):
            continue
        statements = parse_statements(dedented(block.text))
        budget -= len(statements)
        if budget < 0:
            break
        examples = find_examples(statements, target.names) if target.names else set()
        # A later block usually shows how to use the program, so its variables and star imports are left out.
        yield [
            statement
            for statement in statements
            if statement not in examples
            and (other < index or statement.is_definition or (statement.is_import and "*" not in statement.defines))
        ]
    yield _prompt_statements(target.prompt)


_prompt_statements = lru_cache(maxsize=1024)(parse_statements)


def _likeliest_code(blocks: Sequence[Block]) -> str:
    likely = [block for block in blocks if block.is_fenced or _LOOKS_LIKE_CODE.search(masked(block.text))]
    best = max(likely, key=lambda block: (block.names_python, block.is_fenced, len(block.text)), default=None)
    return dedented(best.text).strip("\n") if best else ""
