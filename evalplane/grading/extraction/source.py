"""Reads Python that may be broken or mixed with prose: its top-level statements, and the names that link them."""

import ast
import keyword
import re
import symtable
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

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
# No line of Python has two names in a row. A typo can produce two, but rarely three.
_TWO_NAMES, _THREE_NAMES = re.compile(f"{_NAME} {_NAME}"), re.compile(f"{_NAME} {_NAME} {_NAME}")
_NESTED_BULLET = re.compile(r"\s+(?:[-*•]|\d+\.) ")
_MAX_LINE_LENGTH = 300
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_DEFINITIONS = FUNCTIONS | ast.ClassDef
_IMPORTS = ast.Import | ast.ImportFrom


@lru_cache(maxsize=4)  # Each step of the extraction masks the same block.
def masked(text: str) -> str:
    """Replaces each string with zeros and each comment with spaces, keeping the text's length."""
    return _STRING_OR_COMMENT.sub(lambda found: (" " if found[0][0] == "#" else "0") * len(found[0]), text)


def without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else found[0], text)


def first_code_line(text: str) -> str:
    return next((line for line in masked(text).split("\n") if line.strip()), "")


def indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def dedented(text: str) -> str:
    """Dedents only indented code, since `dedent` also empties whitespace-only lines inside strings."""
    return textwrap.dedent(text) if text[:1].isspace() and first_code_line(text)[:1].isspace() else text


def is_prose(masked_line: str) -> bool:
    line = masked_line[:_MAX_LINE_LENGTH]
    if not line or line[0].isspace():
        return bool(_NESTED_BULLET.match(line) and _TWO_NAMES.search(line))
    if _STARTS_CODE.match(line):
        return bool(_THREE_NAMES.search(line))
    return bool(_LOOKS_LIKE_PROSE.match(line) or _TWO_NAMES.search(line))


def parse(source: str) -> ast.Module:
    """Parses the source, and raises SyntaxError for any kind of failure."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError):
        raise SyntaxError from None


@lru_cache(maxsize=8)  # Each way of reading a reply tries the same few cuts of it.
def tree_or_error(source: str) -> ast.Module | SyntaxError:
    """Callers share the tree, so they must not edit it."""
    try:
        return parse(source)
    except SyntaxError as error:
        return error


def parses(source: str) -> bool:
    return isinstance(tree_or_error(source), ast.Module)


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    first_line: int  # counted from 1, with its decorators
    text: str

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITIONS)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, _IMPORTS)

    @property
    def is_future_import(self) -> bool:
        return isinstance(self.node, ast.ImportFrom) and self.node.module == "__future__"

    @property
    def is_main_guard(self) -> bool:
        match self.node:
            case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()]), orelse=[]):
                return True
        return False

    @cached_property
    def uses(self) -> set[str]:
        """The global names that it reads. A function's own locals are not among them."""
        try:
            with warnings.catch_warnings(action="ignore"):
                tables = [symtable.symtable(self.text, "reply", "exec")]
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return set()
        names = {_root_name(self.node.target)} if isinstance(self.node, ast.AugAssign) else set()
        for table in tables:
            tables += table.get_children()
            for symbol in table.get_symbols():
                if symbol.is_declared_global() or (symbol.is_global() and symbol.is_referenced()):
                    names.add(symbol.get_name())
        return names

    @cached_property
    def defines(self) -> set[str]:
        """The global names that it binds. A star import gives "*"."""
        return {name for name, is_new in _effects(self.node) if is_new}

    @cached_property
    def writes(self) -> set[str]:
        """The globals that it may assign or mutate. For a definition, those that calling it may change."""
        if not self.is_definition:
            return {name for name, _ in _effects(self.node)}
        names = set(self.defines) if _may_hold_a_cache(self.node) else set()
        for node in ast.walk(self.node):
            if isinstance(node, _DEFINITIONS):
                names |= {name for inner in node.body for name, _ in _effects(inner)} & self.uses
        return names

    @cached_property
    def calls_for_effect(self) -> set[str]:
        """The functions that it calls without looking at the result."""
        calls = (node.value for node in ast.walk(self.node) if isinstance(node, ast.Expr))
        return {_root_name(call.func) for call in calls if isinstance(call, ast.Call)}


def parse_statements(source: str) -> list[Statement]:
    """Returns the top-level statements, or an empty list if the source does not parse."""
    tree = tree_or_error(source)
    if isinstance(tree, SyntaxError):
        return []
    data = source.encode()  # Columns count bytes, and statements can share a line: `a = 1; print(a)`.
    line_starts = [0, *accumulate(len(line) + 1 for line in data.split(b"\n"))]
    statements = []
    for node in tree.body:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        start = line_starts[first - 1] + node.col_offset
        end = line_starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
        statements.append(Statement(node, first, data[start:end].decode()))
    return statements


def by_name(statements: Iterable[Statement]) -> dict[str, list[Statement]]:
    found: dict[str, list[Statement]] = {}
    for statement in statements:
        for name in statement.defines:
            found.setdefault(name, []).append(statement)
    return found


def reachable(names: Iterable[str], sources: dict[str, list[Statement]]) -> set[str]:
    """These names, and all names that their statements use, directly or indirectly."""
    found, waiting = set(), list(names)
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            waiting += (used for statement in sources.get(name, ()) for used in statement.uses)
    return found


def _effects(root: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each name that a statement touches, and whether it is given a new value."""
    nodes = [root]
    while nodes:
        node = nodes.pop()
        if isinstance(node, _DEFINITIONS):
            yield node.name, True
        elif isinstance(node, _IMPORTS):
            yield from ((alias.asname or alias.name.partition(".")[0], True) for alias in node.names)
        elif isinstance(node, ast.AugAssign):
            yield _root_name(node.target), False
        elif isinstance(node, ast.Tuple | ast.List) and isinstance(node.ctx, ast.Store):
            nodes += node.elts
        elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            yield _root_name(node), isinstance(node, ast.Name | ast.Starred)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            if isinstance(node.value.func, ast.Attribute):
                yield _root_name(node.value.func), False
        elif not isinstance(node, ast.expr):
            nodes += ast.iter_child_nodes(node)


def _may_hold_a_cache(definition: ast.stmt) -> bool:
    defaults = definition.args.defaults if isinstance(definition, FUNCTIONS) else []
    has_mutable_default = any(isinstance(value, ast.Dict | ast.List | ast.Call) for value in defaults)
    return has_mutable_default or bool(getattr(definition, "decorator_list", None))


def _root_name(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
