"""Repairs an answer: applies the reply's later corrections, drops a broken end, and gives a bare body its signature."""

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator

from evalplane.grading.extraction.blocks import Block
from evalplane.grading.extraction.choice import TOP_LEVEL_ACTION, Rating, Target, code_lines, is_excerpt, rate_block
from evalplane.grading.extraction.source import (
    DEFINITION,
    FUNCTIONS,
    Statement,
    dedented,
    first_code_line,
    indentation,
    masked,
    parse_statements,
    tree_or_error,
)

# Without such a word, a repeated function may just be a simplified copy in an explanation.
_ANNOUNCES_CORRECTION = re.compile(
    r"\b(?:fix|fixed|corrected|correction|updated|revised|replace)\b|修正|修复|更正", re.I
)
_STATEMENT_START = re.compile(r"^(?![\s)\]}]|(?:else|elif|except|finally)\b|\Z)", re.MULTILINE)
_MAX_INTRODUCTION, _MAX_CORRECTIONS, _MAX_CUTS = 200, 8, 4


def with_corrections(source: str, later_blocks: Iterable[Block]) -> str:
    """Replaces each function or method of which a later block gives a corrected version."""
    corrections = [
        statement
        for block in later_blocks
        if block.is_closed and _ANNOUNCES_CORRECTION.search(block.introduction[-_MAX_INTRODUCTION:])
        for statement in parse_statements(dedented(block.text))
    ]
    for correction in corrections[-_MAX_CORRECTIONS:]:
        source = _with_function_replaced(source, correction)
    return source


def _with_function_replaced(source: str, new: Statement) -> str:
    if not isinstance(new.node, FUNCTIONS) or not rate_block(Block(new.text), Target(frozenset(new.defines))):
        return source
    functions = (node for old in parse_statements(source) for node in ast.walk(old.node) if isinstance(node, FUNCTIONS))
    same_name = [node for node in functions if node.name == new.node.name]
    if len(same_name) != 1:
        return source
    (old,), lines = same_name, source.split("\n")
    start = min(part.lineno for part in (old, *old.decorator_list)) - 1
    if is_excerpt(code_lines(new.text), code_lines("\n".join(lines[start : old.end_lineno]))):
        return source
    lines[start : old.end_lineno] = [textwrap.indent(new.text, indentation(lines[start]))]
    return "\n".join(lines)


def without_broken_end(block: Block, target: Target) -> str:
    """Drops a truncated end, or trailing examples or prose that do not parse. A script is never shortened."""
    source = block.text
    if not target.names or (block.is_closed and not TOP_LEVEL_ACTION.search(masked(source))):
        return source
    before_last = source[: _last_statement_start(masked(source))]
    if not any(name in before_last for name in target.names):
        return source  # Any cut would drop the answer, so there is no need to parse.
    cut = _end_of_valid_code(source)
    if target.prompt and not block.is_closed:
        cut = _before_unfinished_repeat(source[:cut], target)
    if cut == len(source) or not rate_block(Block(source[:cut]), target):
        return source
    end = masked(source[cut:])
    defined = [found for found in DEFINITION.finditer(end) if found["name"]]
    if not block.is_closed:
        can_drop = not any(found["name"] in target.names and found.start() for found in defined)
    else:
        is_example = not {"print", "assert", "__name__", *target.names}.isdisjoint(re.findall(r"\w+", end))
        can_drop = not defined and (is_example or not block.is_fenced)
    return source[:cut] if can_drop else source


def _end_of_valid_code(source: str) -> int:
    """Where the valid code ends. It may take several cuts, since the parser may report a later error first."""
    for _ in range(_MAX_CUTS):
        error = tree_or_error(source)
        if not isinstance(error, SyntaxError):
            return len(source)
        through_error = "\n".join(source.split("\n")[: error.lineno])
        source = source[: _last_statement_start(masked(source)[: len(through_error)])]
    return 0


def _before_unfinished_repeat(source: str, target: Target) -> int:
    """Where to cut off an unfinished second copy of the function. Base models often start one, and it may parse."""
    start = _last_statement_start(masked(source))
    last = DEFINITION.match(source, start)
    is_unfinished = last and last["name"] in target.names and rate_block(Block(source[start:]), target) < Rating.FULL
    return start if is_unfinished and rate_block(Block(source[:start]), target) == Rating.FULL else len(source)


def _last_statement_start(code: str) -> int:
    return max((found.start() for found in _STATEMENT_START.finditer(code)), default=0)


def programs_with_body(prompt: str, body: str) -> Iterator[str]:
    """Yields ways to join a body to the prompt, the most literal first. Servers strip replies, and indents vary."""
    given = parse_statements(prompt)
    if not given or not isinstance(signature := given[-1].node, FUNCTIONS):
        return
    lines = prompt.rstrip().split("\n")
    start = signature.body[0].lineno - 1
    head, docstring = "\n".join(lines[:start]), textwrap.dedent("\n".join(lines[start:]))
    usual, own = indentation(lines[start]), indentation(first_code_line(body))
    yield f"{prompt.rstrip()}\n{body}"
    yield f"{prompt.rstrip()}\n{usual}{body.lstrip()}"
    if own:
        yield f"{head}\n{textwrap.indent(docstring, own)}\n{body}"
    else:
        yield f"{prompt.rstrip()}\n{_indented(body, usual)}"


def has_whole_body(program: str, prompt: str) -> bool:
    """Whether the prompt's function now returns something, and no `return` is left outside it."""
    statements, given = parse_statements(program), parse_statements(prompt)
    if len(statements) < len(given) or any(_returns(statement.node) for statement in statements):
        return False
    return any(map(_returns, getattr(statements[len(given) - 1].node, "body", ())))


def _returns(root: ast.AST) -> bool:
    nodes = [root]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(node, FUNCTIONS | ast.ClassDef | ast.Lambda):
            nodes += ast.iter_child_nodes(node)
    return False


def _indented(body: str, indent: str) -> str:
    """Indents the body, except for the continuation lines of multi-line strings."""
    lines, start = [], 0
    for line in masked(body).split("\n"):
        lines.append(indent + body[start : start + len(line)])
        start += len(line) + 1
    return "\n".join(lines)
