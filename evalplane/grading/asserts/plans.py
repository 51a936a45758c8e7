"""Analyses tests that are code once, and builds the plan by which the box runs them."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalplane.domain.asserts import SuitePlan
from evalplane.domain.errors import BadInput
from evalplane.grading.asserts.isolation import needs_shared_process
from evalplane.grading.asserts.names import Names, bound_names, is_star, read_preamble, required_imports, resolve_names
from evalplane.grading.asserts.steps import FUNCTIONS, FUTURE_IMPORT, Step, is_test_case, parse, with_futures

_SKIPS = re.compile(r"skip|skipif|skipIf|skipUnless|skipTest|SkipTest|importorskip|xfail|expectedFailure")
_PYTEST_FEATURES = frozenset({"*", "fixture", "importorskip", "mark", "skip", "xfail"})
_PYTEST_NAMES = frozenset(
    {"pytestmark", "pytest_generate_tests", "setup_function", "setup_module", "teardown_function", "teardown_module"}
)
_ONLY_TAKES_NAMES = re.compile(
    r"(from __future__ .*\n)*(from solution import ([\w ,*]+|\([\w\s,]+\))|[\w =]+ = __solution__\.\w+)"
)


class PlannedTests(NamedTuple):
    plan: SuitePlan
    steps: list[Step]
    ending: str  # code that follows the last test
    is_indirect: bool  # The tests can reach the program without naming it.
    wanted_names: frozenset[str]


def plan_tests(steps: Sequence[Step], entry_point: str | None, preamble_source: str) -> PlannedTests:
    """Raises BadInput if the tests cannot grade any program."""
    source = "\n".join(step.code for step in steps)
    futures = FUTURE_IMPORT.findall(source)
    if futures:
        source = "\n".join([*futures, FUTURE_IMPORT.sub("", source)])
    try:
        return _plan(steps, source, entry_point, preamble_source)
    except RecursionError:
        raise BadInput("they are nested too deeply") from None


def only_takes_names(step: Step) -> bool:
    return bool(_ONLY_TAKES_NAMES.fullmatch(step.code))


def _plan(steps: Sequence[Step], source: str, entry_point: str | None, preamble_source: str) -> PlannedTests:
    tree, preamble = parse(source, "the asserts"), read_preamble(preamble_source)
    nodes = _walk(tree)
    names = resolve_names(source, nodes, entry_point, preamble)
    members = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    words = members | {node.id for node in nodes if isinstance(node, ast.Name)}
    cases = [step.case for step in steps if step.case]
    needs_pytest = bool(cases) and _needs_pytest(tree, cases, nodes, words)
    uses_pytest = needs_pytest or "pytest" in words
    imports = [line for line in required_imports(tree) if uses_pytest or line != "import pytest"]
    plan = SuitePlan(
        entry_point=entry_point or "",
        is_named=names.is_named,
        asked=tuple(sorted(names.asked)),
        helpers=tuple(sorted(names.helpers)),
        others=tuple(sorted(names.others)),
        judges=tuple(sorted(names.judges)),
        optional=tuple(sorted(names.optional)),
        imports=tuple(dict.fromkeys([*imports, *preamble.lazy_imports, *(["import pytest"] if uses_pytest else [])])),
        shares_process=needs_shared_process(nodes, names, preamble),
        needs_pytest=needs_pytest,
        may_skip=any(map(_SKIPS.fullmatch, words)),
    )
    # Many modules import pytest and never use it, and that import takes longer than their tests.
    kept = [step for step in steps if uses_pytest or step.code != "import pytest"]
    kept = list(with_futures(_with_program_names(kept, names, entry_point)))
    known = sorted({*cases, *(node.name for node in tree.body if isinstance(node, FUNCTIONS))})
    # LeetCode's tests call a method, and others a member of the module `solution`.
    wanted = names.taken | (members if names.is_indirect or "Solution" in names.taken else set())
    ending = f"\n__finish__(*{known!r})" if cases else ""
    return PlannedTests(plan, kept, ending, names.is_indirect, frozenset(wanted or ["solution"]))


def _walk(tree: ast.Module) -> list[ast.AST]:
    """Like `ast.walk`, but skips the literals that make up most of a large test."""
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            nodes += [item for item in node.elts if type(item) is not ast.Constant]
        elif not isinstance(node, ast.Constant | ast.Name):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _needs_pytest(tree: ast.Module, cases: list[str], nodes: list[ast.AST], words: set[str]) -> bool:
    """Whether the tests need pytest. Plain functions need no framework, and unittest runs its own classes."""
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    functions = {node.name: node for node in tree.body if isinstance(node, FUNCTIONS)}
    if _PYTEST_NAMES & (words | functions.keys()) or not _PYTEST_FEATURES.isdisjoint(_taken_from_pytest(nodes)):
        return True
    for case in cases:
        owner, _, name = case.rpartition(".")
        if not (is_test_case(classes[owner], classes) if owner else _is_plain_function(functions[name], words)):
            return True
    return False


def _taken_from_pytest(nodes: list[ast.AST]) -> Iterator[str]:
    aliases = {"pytest", *(node.asname for node in nodes if isinstance(node, ast.alias) and node.name == "pytest")}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "pytest":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in aliases:
            yield node.attr


def _is_plain_function(node: ast.FunctionDef | ast.AsyncFunctionDef, words: set[str]) -> bool:
    is_generator = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in _own_nodes(node))
    has_fixtures = len(node.args.args) > len(node.args.defaults) or bool(node.args.kwonlyargs)
    is_unusual = is_generator or has_fixtures or node.decorator_list or "SkipTest" in words
    return isinstance(node, ast.FunctionDef) and not is_unusual


def _own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(function):
        if not isinstance(child, (*FUNCTIONS, ast.Lambda, ast.Assert)):
            yield child
            yield from _own_nodes(child)


def _with_program_names(steps: list[Step], names: Names, entry_point: str | None) -> Iterator[Step]:
    """Rebinds the program's names after any step that overwrites them, such as a stub or a copy of a solution."""
    if entry_point:
        yield Step(f"{entry_point} = candidate = __solution__.{entry_point}")
    for step in steps:
        yield step
        if not step.name and re.search(r"\b(def|class|import)\b", step.code) and not only_takes_names(step):
            body = parse(step.code, "the asserts").body
            defined = {name for node in body if not isinstance(node, ast.Assign) for name in bound_names(node)}
            for name in sorted(names.asked if any(map(is_star, body)) else names.asked & defined):
                yield Step(f"{name} = __solution__.{name}")
