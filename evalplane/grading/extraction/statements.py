"""A program's top-level statements, and the global names that link them."""

import ast
import symtable
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_DEFINITIONS = FUNCTIONS | ast.ClassDef
_IMPORTS = ast.Import | ast.ImportFrom


def parse(source: str) -> ast.Module:
    """Raises SyntaxError, whatever is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError):
        raise SyntaxError from None


def parses(source: str) -> bool:
    try:
        parse(source)
    except SyntaxError:
        return False
    return True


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
        """The global names that it gives a value, with "*" for an import whose names are not known."""
        return {name for name, is_new in _effects(self.node) if is_new}

    @cached_property
    def writes(self) -> set[str]:
        """The globals that it may assign or change in place. For a definition, those that a call of it may."""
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


def statements_in(source: str) -> list[Statement]:
    """None of a source that does not parse."""
    try:
        body = parse(source).body
    except SyntaxError:
        return []
    data = source.encode()  # Columns count bytes, and statements can share a line: `a = 1; print(a)`.
    line_starts = [0, *accumulate(len(line) + 1 for line in data.split(b"\n"))]
    statements = []
    for node in body:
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
    """These names, and all that their statements use in turn."""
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
