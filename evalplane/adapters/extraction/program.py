"""Chooses the block of a reply that is the answer. Example calls may be dropped from it, and what it lacks is added.
Nothing else changes, so it runs as it would in Python: of two definitions the last counts, and set-up code stays."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from evalplane.adapters.extraction.blocks import Block, answers_in, dedented, masked, split_at_fences, split_at_prose
from evalplane.adapters.extraction.bodies import has_whole_body, programs_with_body
from evalplane.adapters.extraction.examples import examples_in, without
from evalplane.adapters.extraction.helpers import missing_statements
from evalplane.adapters.extraction.statements import Statement, parse, parses, statements_in

_DEFINITION = re.compile(
    r"^(?P<indent>[ \t]*)(?:(?:async[ \t]+)?def|class)[ \t]+(?P<name>\w+)"
    r"|^(?P<assigned>\w+)[ \t]*=(?!=)[ \t]*(?P<lambda>lambda\b)?",
    re.MULTILINE,
)
_STUB = re.compile(r"(?:\s|0|pass\b|\.\.\.|raise NotImplementedError.*)*+")
_STATEMENT_START = re.compile(r"^(?![\s)\]}]|(?:else|elif|except|finally)\b)", re.MULTILINE)
_TOP_LEVEL_ACTION = re.compile(r"^(?![\s)\]}@0]|$|(?:async|def|class|import|from)\b)", re.MULTILINE)
_READS = re.compile(r"\b(?:input|stdin|open|fileinput|os\.read)\b")
_PRINTS = re.compile(r"\b(?:print|stdout|os\.write)\b")
_LOOKS_LIKE_CODE = re.compile(r"^(?:def|class|import|from|pass)\b|[\w\])]\(|=", re.MULTILINE)

_FULL_FIT = 3
# These bound the work on a degenerate reply. Earlier blocks are not read, and a larger program is taken as it stands.
_MAX_BLOCKS, _MAX_STATEMENTS, _MAX_DEFINITIONS, _MAX_CHARACTERS = 32, 500, 500, 200_000


@dataclass(frozen=True)
class Target:
    """What the tests need of a program. With no names, it runs as a script on standard input."""

    names: frozenset[str] = frozenset()  # of the functions, methods or classes that they may call
    prompt: str = ""  # code that the model was shown, which may end in the function's signature


def extract_program(reply: str, target: Target, *, continues_prompt: bool = False) -> str:
    """Gives the likeliest block as it stands if none is an answer, and nothing if there is no code."""
    fallback = ""
    if target.prompt:
        target = Target(target.names, _with_a_body(target.prompt))
    for answer in answers_in(reply)[:_MAX_BLOCKS]:
        parts = split_at_fences(answer)
        fenced = [block for part in parts if part.is_fenced for block in _blocks(part)]
        is_found = any(_fit(block.text, target) == _FULL_FIT for block in fenced[-_MAX_BLOCKS:])
        with_unfenced = continues_prompt or not is_found
        blocks = [block for part in parts for block in _blocks(part)] if with_unfenced else fenced
        blocks = [*blocks[:-_MAX_BLOCKS][:1], *blocks[-_MAX_BLOCKS:]]
        if program := _program(blocks, target, continues_prompt):
            return program
        fallback = fallback or _likeliest(blocks)
    return fallback


@lru_cache(maxsize=1024)
def _with_a_body(prompt: str) -> str:
    """A prompt may end with a bare signature, which does not parse."""
    return prompt if parses(prompt) else f"{prompt.rstrip()}\n    pass\n"


def _blocks(part: Block) -> list[Block]:
    """Valid Python inside a fence is never taken for prose."""
    runs = list(split_at_prose(part))
    is_one_run = len(runs) == 1 and runs[0].text == part.text
    return [part] if is_one_run or (part.is_fenced and parses(dedented(part.text))) else runs


def _program(blocks: list[Block], target: Target, continues_prompt: bool) -> str:
    if continues_prompt and (program := _from_body(blocks[:1], blocks, target)):
        return program
    fits = [_fit(block.text, target) for block in blocks]
    if not any(fits):
        return _from_body(reversed(blocks), blocks, target)
    place = max(range(len(blocks)), key=lambda at: (fits[at], blocks[at].is_fenced, at))
    if fits[place] < _FULL_FIT and (program := _from_body(reversed(blocks), blocks, target)):
        return program
    if not target.names:
        place = _starting_block(blocks, place)
    source = _without_broken_end(dedented(blocks[place].text), blocks[place].is_closed, target)
    return _completed(source, blocks, place, target)


def _fit(text: str, target: Target) -> int:
    """How much a block looks like the answer, from 0 (not at all) to 3. A broken answer is still the answer."""
    code = masked(dedented(text))
    if not target.names:
        signs = bool(_READS.search(code)) + bool(_PRINTS.search(code))
        return signs and signs + bool(_TOP_LEVEL_ACTION.search(code))
    definitions = [
        found for found in _DEFINITION.finditer(code) if (found["name"] or found["assigned"]) in target.names
    ]
    return max((_completeness(found, code) for found in definitions[-_MAX_DEFINITIONS:]), default=0)


def _completeness(definition: re.Match[str], code: str) -> int:
    """Explanations repeat a signature, or the first lines of a function."""
    if definition["assigned"]:
        return _FULL_FIT if definition["lambda"] else 1
    next_statement = re.compile(rf"\n[ \t]{{0,{len(definition['indent'])}}}[^\s)\]}}]").search(code, definition.end())
    text = code[definition.end() : next_statement.start() if next_statement else None]
    if re.search(r"\b(?:return|yield)\b", text):
        return _FULL_FIT
    header_end = re.search(r":[ \t]*(?:\n|$|pass|\.\.\.)", text)
    return 0 if header_end and _STUB.fullmatch(text, header_end.start() + 1) else 2


def _starting_block(blocks: Sequence[Block], place: int) -> int:
    """A script that only defines its functions may be started by a later block."""
    code = masked(dedented(blocks[place].text))
    if _TOP_LEVEL_ACTION.search(code):
        return place
    defined = {found["name"] for found in _DEFINITION.finditer(code) if found["name"]}
    for later in range(place + 1, len(blocks)):
        code = masked(dedented(blocks[later].text))
        if _TOP_LEVEL_ACTION.search(code) and not defined.isdisjoint(re.findall(r"\b(\w+)\(", code)):
            return later
    return place


def _from_body(candidates: Iterable[Block], blocks: list[Block], target: Target) -> str:
    for block in candidates if target.prompt else ():
        if re.search(r"\b(?:return|yield)\b", block.text):
            for reading in programs_with_body(target.prompt, block.text):
                source = _without_broken_end(reading, block.is_closed, target)
                if has_whole_body(source, target.prompt):
                    return _completed(source, blocks, blocks.index(block), Target(target.names))
    return ""


def _without_broken_end(source: str, is_closed: bool, target: Target) -> str:
    """Drops a last statement that was cut off, or last examples that do not parse. A script needs all of itself."""
    if not target.names:
        return source
    try:
        parse(source)
        return source
    except SyntaxError as error:
        error_at = len("\n".join(source.split("\n")[: error.lineno]))
    code = masked(source)
    starts = [found.start() for found in _STATEMENT_START.finditer(code, 0, len(code.rstrip()))]
    cut = max((start for start in starts if start < error_at), default=0)
    first_word = re.findall(r"^(?:if __name__|\w*)", code[cut:])[0]
    is_example = first_word in {"print", "assert", "if __name__", *target.names}
    is_example = is_example and not any(found["name"] for found in _DEFINITION.finditer(code, cut))
    is_cut_off = not is_closed and starts[-1:] == [cut]
    kept = source[:cut]
    return kept if (is_example or is_cut_off) and _fit(kept, target) and parses(kept) else source


def _completed(source: str, blocks: Sequence[Block], place: int, target: Target) -> str:
    is_alone = len(blocks) == 1 and not target.prompt
    if is_alone and not (target.names and _TOP_LEVEL_ACTION.search(masked(source))):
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
