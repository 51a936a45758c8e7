"""Finds what a program uses and does not define, in the reply's other blocks and in the prompt."""

from collections.abc import Collection, Sequence

from evalplane.grading.extraction.examples import BUILTINS
from evalplane.grading.extraction.statements import Statement, by_name, reachable

# Set-up that a program relies on without naming it.
_INTERPRETER_SETTINGS = ("setrecursionlimit", "set_int_max_str_digits", "getcontext()")


def missing_statements(
    program: Sequence[Statement], others: Sequence[Sequence[Statement]], wanted: Collection[str]
) -> list[Statement]:
    """In the order in which to run them. Of the `others` that have a name, the first gives it.

    Only names that the program lacks are looked for, so one that works as it stands gets nothing."""
    defined = {name for statement in program for name in statement.defines}
    missing = {name for statement in program for name in statement.uses} - defined - BUILTINS
    taken: list[list[Statement]] = [[] for _ in others]
    is_growing = True
    while is_growing:
        is_growing = False
        for block, given in zip(others, taken, strict=True):
            asked = {name for statement in block if statement.is_definition for name in statement.defines}
            if found := _set_up(block, missing | (asked.intersection(wanted) - defined), defined):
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
