"""Finds the installed packages that a program imports, and recognises a failure to import one."""

import re
from collections.abc import Collection, Sequence

from evalplane.domain.programs import Failure, Outcome, Program, Script
from evalplane.executor.sandbox.runtime import DEFAULT_MODULES

# A search and not a parse: a grader may hold the program in a string literal, where a line break is `\n`.
# A false match costs only time.
_IMPORT = re.compile(
    r"(?:^|\\[nt]|[;:'\"])[ \t]{0,80}(?:from +(?P<package>[\w.]+) +)?import +\(?(?P<names>[\w., *]{1,400})",
    re.ASCII | re.MULTILINE,
)
_SCIPY_SUBMODULE = re.compile(r"\bscipy\.[a-z]+")  # `import scipy` leaves these to their first use.
_MAX_MODULES = 32
# As much of the message as is the same in a verdict's reason and in a traceback.
_IMPORT_ERROR = re.compile(r"(ModuleNotFoundError|ImportError|OSError): [^\\(]{0,100}")


def imported_modules(program: Program | Script, packages: Collection[str]) -> list[str]:
    """Dotted names below these top-level ones. `from a import b` gives `a.b`, which need not be a module."""
    found: list[str] = []
    for text in (program.preamble, program.source):
        if not any(package in text for package in packages):
            continue
        for match in _IMPORT.finditer(text):
            names = [part.split()[0] for part in match["names"].split(",") if part.strip()]
            package = match["package"]
            found += [package, *(f"{package}.{name}" for name in names if name != "*")] if package else names
        if "scipy" in found:
            found += _SCIPY_SUBMODULE.findall(text)
    return [name for name in dict.fromkeys(found) if name.partition(".")[0] in packages]


def modules_to_preload(program: Program | Script) -> list[str]:
    """Private modules are left out, since importing a `__main__` runs it."""
    return [name for name in imported_modules(program, DEFAULT_MODULES) if "._" not in name][:_MAX_MODULES]


def import_error(outcomes: Sequence[Outcome]) -> str | None:
    """The error of a program that does nothing but import a module."""
    found = _IMPORT_ERROR.match(outcomes[-1].reason) if outcomes and isinstance(outcomes[-1], Failure) else None
    return found[0].strip() if found else None


def shows_error(outcome: Outcome, error: str) -> bool:
    """A grader that runs the program in a child process returns the child's error as a value."""
    return error in outcome.reason if isinstance(outcome, Failure) else error.encode() in outcome.data
