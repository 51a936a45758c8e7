"""Finds the default packages that a program imports, so that the box can load them before its time limits start."""

import re

from evalplane.domain.programs import Program, Script
from evalplane.domain.runtimes import DEFAULT_PACKAGES

_PACKAGES = frozenset({"gmpy2", "mpmath", *(name.replace("-", "_") for name in DEFAULT_PACKAGES)})
# A regex rather than a parser: a grader may hold the program in a string literal, where a line break is `\n`. A false
# match costs only time.
_IMPORT = re.compile(
    r"(?:^|\\[nt]|[;:'\"])[ \t]{0,80}(?:from +(?P<package>[\w.]+) +)?import +\(?(?P<names>[\w., *]{1,400})",
    re.ASCII | re.MULTILINE,
)
_SCIPY_SUBMODULE = re.compile(r"\bscipy\.[a-z]+")  # `import scipy` loads its submodules lazily, on first use.
_MAX_MODULES = 32


def modules_to_preload(program: Program | Script) -> list[str]:
    """Returns dotted module names. `from a import b` gives `a.b`, which need not be a module."""
    found: list[str] = []
    for text in (program.preamble, program.source):
        if not any(package in text for package in _PACKAGES):
            continue
        for match in _IMPORT.finditer(text):
            names = [part.split()[0] for part in match["names"].split(",") if part.strip()]
            package = match["package"]
            found += [package, *(f"{package}.{name}" for name in names if name != "*")] if package else names
        if "scipy" in found:
            found += _SCIPY_SUBMODULE.findall(text)
    # Private modules are left out, since importing a `__main__` runs it.
    modules = [name for name in dict.fromkeys(found) if name.partition(".")[0] in _PACKAGES and "._" not in name]
    return modules[:_MAX_MODULES]
