"""Decides where each name that the tests use comes from: the program, or the tests' own copy of the preamble."""

import ast
import builtins
import symtable
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from evalplane.domain.asserts import FURTHER_NAMES, USUAL_NAMES
from evalplane.domain.base import with_long_integers
from evalplane.domain.errors import BadInput
from evalplane.grading.asserts.steps import FUNCTIONS, called_name, parse
from evalplane.grading.asserts.undefined_helpers import find_judges

_BUILTINS = frozenset(vars(builtins)) | {"exit", "quit"}
_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError", "Exception", "BaseException")
# With these, tests can reach the program without naming it.
_INDIRECT_NAMES = frozenset({"eval", "exec", "globals", "locals", "vars", "dir", "__import__"})


class PreambleNames(NamedTuple):
    defined: dict[str, ast.stmt]  # by name, without stubs that the program is to fill in
    stubs: frozenset[str]
    used_globals: dict[str, frozenset[str]]  # the global names that each function or class uses
    lazy_imports: tuple[str, ...]  # those inside its functions
    has_star_import: bool


class Names(NamedTuple):
    is_named: bool  # The task names its entry points, and the tests take nothing else from the program.
    asked: set[str]  # always taken from the program, even if something else has the name
    taken: set[str]  # `asked`, and all other names that may come from the program
    helpers: set[str]  # from the preamble
    others: set[str]  # all that are not asked for
    is_indirect: bool
    judges: set[str]  # never taken from the program, which would then check its own result
    optional: set[str]  # from Python's usual names, unless the program has them


@lru_cache(32)
def read_preamble(source: str) -> PreambleNames:
    tree, stubs = parse(source, "the preamble"), set()
    defined: dict[str, ast.stmt] = {}
    table = _symbols(source, "the preamble")
    for node in tree.body:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)) and _is_stub(node):
            stubs.add(node.name)
        else:
            defined |= dict.fromkeys(bound_names(node), node)
    used_globals = {child.get_name(): frozenset(_global_reads(child)) for child in table.get_children()}
    definitions = [node for node in tree.body if isinstance(node, (*FUNCTIONS, ast.ClassDef))]
    imports = tuple(line for node in definitions for line in required_imports(node))
    return PreambleNames(defined, frozenset(stubs), used_globals, imports, any(map(is_star, tree.body)))


def resolve_names(source: str, nodes: list[ast.AST], entry_point: str | None, preamble: PreambleNames) -> Names:
    """`source` is all of the tests with their setup, and `nodes` are all nodes of its tree."""
    table = _symbols(source, "the asserts")
    reads = set(_global_reads(table))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "solution"]
    imported = {alias.name for node in imports for alias in node.names}
    is_named = bool(entry_point or (imported and "*" not in imported))
    imported.discard("*")
    calls = [node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    called = set(map(called_name, calls))

    free = {name for name in reads - set(_global_writes(table)) if not name.startswith("__")}
    free -= {"candidate"} if entry_point else set()
    reached = _reachable_names(free | imported, preamble)
    helpers = reached & preamble.defined.keys()
    if not preamble.has_star_import:  # Without one, the names that its helpers lack are known too.
        free |= reached - helpers - imported
    # A module cannot be called, so a function of that name is the program's.
    usual = {name for name, (_, member) in USUAL_NAMES.items() if member or name not in called}
    unknown = free - _BUILTINS - usual - helpers
    is_indirect = bool(reads & _INDIRECT_NAMES) or any(map(_mentions_solution, nodes))

    asked = (imported - helpers) | (reached & preamble.stubs) | ({entry_point} if entry_point else set())
    if "Solution" in unknown:  # LeetCode's programs often bring the classes of their arguments too.
        asked |= {"Solution"} if is_named else {name for name in unknown if name[0].isupper()} - FURTHER_NAMES.keys()
        is_named = True
    judges: set[str] = set()
    optional: set[str] = set()
    if not is_named:
        subjects = set(filter(None, map(_tested_on_literals, nodes)))
        unusual = unknown - FURTHER_NAMES.keys()
        judges = find_judges(nodes, unusual)
        functions = (unusual & called) - judges
        asked |= unknown & (subjects | USUAL_NAMES.keys() | (functions if len(functions) == 1 else set()))
        asked |= unknown - reads  # Names that only a helper uses.
        helpers |= judges | (unknown & {*FURTHER_NAMES, *_wrappers(calls, unknown)})
        if not (asked or unknown or is_indirect):  # What they test has the name of a builtin or of a helper.
            asked = subjects & free
        if unusual and unusual != unknown:
            optional = unknown - unusual - asked - set(_tested_alone(nodes, unknown))
    asked = asked or imported
    taken = asked if is_named else asked | unknown

    uses_entry_point = entry_point and reads & {"candidate", "__solution__"}
    if not (unknown or is_indirect or uses_entry_point or taken & (reads | reached)):
        hint = "" if is_named else ". Name what the task asks for as the entry_point, or import it from solution"
        raise BadInput(f"they use nothing of the program, so any program would pass{hint}")
    return Names(is_named, asked, taken, helpers - asked, free - asked, is_indirect, judges, optional)


def bound_names(node: ast.AST) -> Iterator[str]:
    """What a statement defines in the scope that it runs in."""
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        yield node.name
    elif isinstance(node, ast.alias) and node.name != "*":
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from bound_names(child)


def is_star(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and node.names[0].name == "*" and node.module != "solution"


def required_imports(node: ast.AST) -> Iterator[str]:
    """Yields the imports under `node`, except conditional ones and those whose failure is handled."""
    if isinstance(node, ast.Import):
        yield from (f"import {alias.name}" for alias in node.names if alias.name != "solution")
    elif isinstance(node, ast.ImportFrom):
        if node.module not in ("solution", "__future__", "__main__"):
            yield ast.unparse(node)
    elif not isinstance(node, ast.If | ast.expr) and not _expects_import_error(node):
        for child in ast.iter_child_nodes(node):
            yield from required_imports(child)


def _expects_import_error(node: ast.AST) -> bool:
    guards = [handler.type for handler in node.handlers] if isinstance(node, ast.Try) else getattr(node, "items", [])
    return any(
        guard is None or any(getattr(part, "id", "") in _IMPORT_ERRORS for part in ast.walk(guard)) for guard in guards
    )


def _symbols(source: str, where: str) -> symtable.SymbolTable:
    try:
        with warnings.catch_warnings(action="ignore"):
            return with_long_integers(symtable.symtable, source, where, "exec")
    except SyntaxError as error:
        raise BadInput(f"{where}: {error.msg}") from None


def _global_reads(table: symtable.SymbolTable) -> Iterator[str]:
    is_module = table.get_type() == "module"
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (is_module or symbol.is_global()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_reads(child)


def _global_writes(table: symtable.SymbolTable) -> Iterator[str]:
    is_module = table.get_type() == "module"
    for symbol in table.get_symbols():
        if (symbol.is_assigned() or symbol.is_imported()) and (is_module or symbol.is_declared_global()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_writes(child)


def _reachable_names(names: set[str], preamble: PreambleNames) -> set[str]:
    """These names, and all that the preamble's definitions of them use."""
    reached, waiting = set(names), list(names)
    while waiting:
        name = waiting.pop()
        new = preamble.used_globals.get(name, frozenset()) - reached if name in preamble.defined else frozenset()
        reached |= new
        waiting += new
    return {name for name in reached if not name.startswith("__")}


def _is_stub(node: ast.stmt) -> bool:
    """Whether this is a function with an empty body, or a class of such methods."""
    if isinstance(node, ast.ClassDef):
        methods = [member for member in node.body if isinstance(member, FUNCTIONS)]
        return bool(methods) and (node.name == "Solution" or (not node.bases and all(map(_is_empty, methods))))
    return isinstance(node, FUNCTIONS) and _is_empty(node)


def _is_empty(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return all(
        isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        for node in function.body
    )


def _mentions_solution(node: ast.AST) -> bool:
    """Whether the node names the program's module, as `import solution` and `patch("solution.helper")` do."""
    text = node.name if isinstance(node, ast.alias) else node.value if isinstance(node, ast.Constant) else None
    return isinstance(text, str) and text.partition(".")[0] in ("solution", "__main__") and text != "__main__"


def _tested_on_literals(node: ast.AST) -> str:
    """Returns the `f` in `assert f(1) == 2`. Such a test makes sense only if `f` comes from the program."""
    match node:
        case ast.Assert(ast.Compare(ast.Call(ast.Name(name)) as call, _, others)):
            parts = [*call.args, *call.keywords, *others]
        case ast.Assert(ast.Call(ast.Name(name)) as call):
            parts = [*call.args, *call.keywords]
        case ast.Call(ast.Attribute(_, "assertEqual"), [ast.Call(ast.Name(name)) as call, other]):
            parts = [*call.args, *call.keywords, other]
        case _:
            return ""
    return "" if any(isinstance(inner, ast.Name) for part in parts for inner in ast.walk(part)) else name


def _tested_alone(nodes: list[ast.AST], unknown: set[str]) -> Iterator[str]:
    """Yields the `sqrt` in `assert abs(sqrt(2) - 1.41) < 0.01`: the only unknown name in a comparison."""
    for node in nodes:
        if isinstance(node, ast.Compare):
            used = {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in unknown}
            if len(used) == 1:
                yield from (part.id for part in ast.walk(node.left) if isinstance(part, ast.Name) and part.id in used)


def _wrappers(calls: list[ast.Call], unknown: set[str]) -> Iterator[str]:
    """Yields the unknown functions that are called on the result of another."""
    for call in calls:
        name = called_name(call)
        inner = (part for given in call.args for part in ast.walk(given) if isinstance(part, ast.Name))
        if name in unknown and any(part.id in unknown and part.id != name for part in inner):
            yield name
