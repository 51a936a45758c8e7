"""Adjusts a program's top-level statements.

Example calls are dropped, since a wrong example should not fail a right function. Helpers that the program uses and
does not define are taken from the reply's other blocks and from the prompt.
"""

import ast
import builtins
from collections.abc import Collection, Sequence

from evalplane.grading.extraction.source import FUNCTIONS, Statement, by_name, reachable

BUILTINS = frozenset(dir(builtins)) - {"_"}

_READS_OR_ENDS = frozenset({"input", "exit", "quit", "unittest", "doctest", "pytest"})
# Set-up that a program relies on without naming it.
_INTERPRETER_SETTINGS = ("setrecursionlimit", "set_int_max_str_digits", "getcontext()")


def find_examples(statements: Sequence[Statement], wanted: Collection[str]) -> set[Statement]:
    """Finds statements that only try the code out and set up nothing for it, and the imports that only they need."""
    actions = [statement for statement in statements if not (statement.is_definition or statement.is_import)]
    if not actions:
        return set()
    definitions = by_name(statement for statement in statements if statement.is_definition)
    targets = {name for statement in statements for name in _targets(statement, wanted)}
    sources = by_name(statement for statement in statements if not statement.is_main_guard)
    imported = by_name(statement for statement in statements if statement.is_import).keys()
    # Calls into a module do not change the program's state, and data named like a builtin belongs to an example.
    set_up = {name: found for name, found in sources.items() if name not in BUILTINS or name in definitions}
    state = reachable(targets | (sources.keys() & wanted), set_up) - imported - BUILTINS
    needless = [found for found in actions if found.is_main_guard or not _sets_up(found, sources, targets) & state]

    examples: set[Statement] = set()
    lost: set[str] = set()
    arguments: set[str] = set()
    for statement in needless:
        is_call = bool(reachable(statement.uses, definitions) & (targets | lost))
        if statement.is_main_guard or is_call or statement.uses & _READS_OR_ENDS or _shows_or_checks(statement):
            examples.add(statement)
            lost |= statement.defines - state - BUILTINS
            if is_call:
                arguments |= statement.uses - imported
    variables = (state & sources.keys()) - definitions.keys()  # Any method call may mutate these.
    unrelated = {statement for statement in needless if statement.uses.isdisjoint(variables)}
    examples |= _example_data(
        arguments, unrelated, [statement for statement in statements if statement not in examples]
    )
    return examples | _used_only_by(examples, statements)


def _example_data(arguments: set[str], unrelated: set[Statement], kept: Sequence[Statement]) -> set[Statement]:
    """Finds statements that only build the examples' arguments. They may read a file or use an undefined class."""
    data: set[Statement] = set()
    used = {name for statement in kept if statement.is_definition for name in statement.uses}
    imported = {name for statement in kept if statement.is_import for name in statement.defines}
    for statement in reversed(kept):
        if statement in unrelated and statement.writes & arguments and statement.writes.isdisjoint(used | imported):
            data.add(statement)
            arguments = arguments | statement.uses
        else:
            used |= statement.uses
    return data


def _targets(statement: Statement, wanted: Collection[str]) -> set[str]:
    """The names that the statement defines and the tests call. For a method, the name of its class."""
    match statement.node:
        case ast.ClassDef(name, body=body) if any(isinstance(part, FUNCTIONS) and part.name in wanted for part in body):
            return {name}
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Assign(value=ast.Lambda()):
            return {name for name in statement.defines if name in wanted}
    return set()


def _shows_or_checks(statement: Statement) -> bool:
    return "print" in statement.uses or any(isinstance(node, ast.Assert) for node in ast.walk(statement.node))


def _sets_up(statement: Statement, sources: dict[str, list[Statement]], targets: set[str]) -> set[str]:
    """The names that the statement may change. A target's side effects count only if its result is discarded, as when a
    call fills a cache."""
    others = {name: found for name, found in sources.items() if name not in targets}
    called = reachable(statement.uses, others) - targets
    called |= reachable(statement.calls_for_effect & targets, sources)
    effects = (source.writes for name in called for source in sources.get(name, ()) if source.is_definition)
    aliased = reachable(statement.writes - statement.defines, others) - targets
    functions = {name for name, found in others.items() if found[-1].is_definition}
    passed = statement.uses - functions - targets if statement.calls_for_effect & functions else set()
    return statement.writes.union(aliased, passed, *effects)


def _used_only_by(examples: set[Statement], statements: Sequence[Statement]) -> set[Statement]:
    """Finds the examples' own imports, which the box may lack, and their data that shadows a builtin."""
    used_by_examples = {name for example in examples for name in example.uses}
    used_by_others = {name for statement in statements if statement not in examples for name in statement.uses}
    last_definition = max((statement.first_line for statement in statements if statement.is_definition), default=0)
    found = set()
    for statement in statements:
        if statement.is_definition or not (statement.defines and statement.defines <= used_by_examples):
            continue
        hides_builtin = statement.defines <= BUILTINS and statement.first_line > last_definition
        if statement.defines.isdisjoint(used_by_others) if statement.is_import else hides_builtin:
            found.add(statement)
    return found


def remove_statements(dropped: set[Statement], statements: Sequence[Statement], source: str) -> str:
    """Removes the dropped statements from the source, and keeps all other text, including comments."""
    if not dropped:
        return source
    lines: list[str | None] = list(source.split("\n"))
    for statement in reversed(statements):
        if statement in dropped:
            first, last = statement.first_line - 1, (statement.node.end_lineno or 0) - 1
            before = (lines[first] or "").encode()[: statement.node.col_offset].decode()
            after = (lines[last] or "").encode()[statement.node.end_col_offset :].decode()
            lines[first : last + 1] = [None] * (last + 1 - first)
            if before or after.lstrip().startswith(";"):
                lines[first] = f"{before}pass{after}"
    return "\n".join(line for line in lines if line is not None)


def missing_statements(
    program: Sequence[Statement], others: Sequence[Sequence[Statement]], wanted: Collection[str]
) -> list[Statement]:
    """Finds the statements in `others` that define the names that the program lacks, in the order to run them.

    The first block that has a name provides it. A program that lacks nothing gets nothing.
    """
    defined = {name for statement in program for name in statement.defines}
    missing = {name for statement in program for name in statement.uses} - defined - BUILTINS
    taken: list[list[Statement]] = [[] for _ in others]
    is_growing = True
    while is_growing:
        is_growing = False
        for block, given in zip(others, taken, strict=True):
            asked = {name for statement in block if statement.is_definition for name in statement.defines}
            found = _set_up(block, missing | (asked.intersection(wanted) - defined), defined)
            if found:
                given.extend(found)
                defined |= {name for statement in found for name in statement.defines}
                missing = missing.union(*(statement.uses for statement in found)) - defined - BUILTINS
                is_growing = True
    for block, given in zip(others, taken, strict=True):
        given.extend(statement for statement in block if missing and "*" in statement.defines)
    return [
        statement
        for given in reversed(taken)
        for statement in sorted(given, key=lambda found: (found.first_line, found.node.col_offset))
    ]


def _set_up(block: Sequence[Statement], names: set[str], defined: set[str]) -> list[Statement]:
    """The statements of a block that define or fill these names, and those that they need in turn."""
    usable = [statement for statement in block if statement.defines.isdisjoint(defined) or statement.is_import]
    sources = by_name(statement for statement in usable if not statement.defines <= defined)
    if names.isdisjoint(sources):
        return []
    definitions = by_name(statement for statement in usable if statement.is_definition)
    imported = by_name(statement for statement in block if statement.is_import).keys()
    known = sources.keys() | defined | BUILTINS
    for statement in usable:
        if not (statement.is_definition or statement.is_import) and statement.uses <= known:
            called = (found for name in reachable(statement.uses, definitions) for found in definitions.get(name, ()))
            changed = statement.writes.union(*(definition.writes for definition in called)) - imported - defined
            if any(setting in statement.text for setting in _INTERPRETER_SETTINGS):
                changed |= names
            for name in changed & sources.keys():
                sources[name].append(statement)
    return list({statement for name in reachable(names, sources) for statement in sources.get(name, ())})
