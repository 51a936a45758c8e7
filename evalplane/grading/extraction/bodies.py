"""Puts a function's body that came without its signature under the prompt's."""

import ast
import textwrap
from collections.abc import Iterator

from evalplane.grading.extraction.source_text import first_code_line, indentation, masked
from evalplane.grading.extraction.statements import FUNCTIONS, statements_in


def programs_with_body(prompt: str, body: str) -> Iterator[str]:
    """The readings of a body, the most literal first. Servers strip replies, and models pick their own indent."""
    given = statements_in(prompt)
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
    statements, given = statements_in(program), statements_in(prompt)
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
    """The further lines of a string stay as they are."""
    lines, start = [], 0
    for line in masked(body).split("\n"):
        lines.append(indent + body[start : start + len(line)])
        start += len(line) + 1
    return "\n".join(lines)
