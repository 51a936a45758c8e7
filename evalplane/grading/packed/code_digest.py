"""A digest of what a taskset's source does. Comments, blank lines and layout are no part of it.

It is the same on every supported Python, whose own `ast.dump` changes from one version to the next.
"""

import ast
import inspect
import io
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from evalplane.domain import sources
from evalplane.domain.base import json_digest, sha256

_LAYOUT_FIELDS = ("kind", "type_comment", "type_ignores")
_READS_SOURCE = {"getsource", "getsourcelines"}


def code_digest(packed: bytes) -> str:
    """Only the modules that are imported count as code. Any other file may be data, such as a program that a prompt
    shows, so all its bytes count."""
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        files, entry = {name: archive.read(name) for name in archive.namelist()}, sources.entry_name(archive)
    modules = _imported_modules(files, entry)
    names = {name for tree in modules.values() for name in _names_used(tree)}
    if names & _READS_SOURCE:
        modules = {}
    data = {name for module, tree in modules.items() for name in _declared_data(module, tree)}
    digests = {name: sha256(content) for name, content in files.items()}
    for name, tree in modules.items():
        if name not in data:
            if "__doc__" not in names:  # A tool's description is a docstring without its indentation.
                _clean_docstrings(tree)
            digests[name] = json_digest(list(_tokens(tree)))
    return json_digest(entry, digests)


def _imported_modules(files: dict[str, bytes], entry: str) -> dict[str, ast.Module]:
    modules: dict[str, ast.Module] = {}
    waiting = [entry, *_module_files(PurePosixPath(entry).parent.parts)]
    while waiting:
        name = waiting.pop()
        if name in modules or name not in files:
            continue
        try:
            modules[name] = ast.parse(files[name])
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        waiting += _imports(name, modules[name])
    return modules


def _imports(name: str, tree: ast.Module) -> Iterator[str]:
    package = PurePosixPath(name).parent.parts
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(tuple(alias.name.split(".")))
        elif isinstance(node, ast.ImportFrom):
            start = package[: max(0, len(package) - node.level + 1)] if node.level else ()
            module = node.module.split(".") if node.module else []
            for alias in node.names:
                yield from _module_files((*start, *module, alias.name))


def _module_files(parts: tuple[str, ...]) -> Iterator[str]:
    """The files that importing this dotted name may run."""
    for length in range(1, len(parts) + 1):
        path = "/".join(parts[:length])
        yield from (f"{path}.py", f"{path}/__init__.py")


def _names_used(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Name):
            yield node.id


def _declared_data(module: str, tree: ast.Module) -> Iterator[str]:
    """A module that EVALPLANE_FILES lists is read as text too."""
    for node in sources.file_lists(tree):
        for part in ast.walk(node.value):
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                yield str(PurePosixPath(module).parent / part.value)


def _clean_docstrings(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) and node.body:
            first = node.body[0]
            if isinstance(first, ast.Expr) and isinstance(first.value, ast.Constant):
                text = first.value.value
                if isinstance(text, str):
                    lines = inspect.cleandoc(text).strip().split("\n")
                    first.value.value = "\n".join(line.rstrip() for line in lines)


def _tokens(tree: ast.Module) -> Iterator[str]:
    """The tree in preorder. Empty fields are left out, since newer versions of Python add some."""
    waiting: list[Any] = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Constant):
            yield hex(node.value) if type(node.value) is int else ascii(node.value)
        elif isinstance(node, ast.AST):
            fields = {name: value for name, value in ast.iter_fields(node) if name not in _LAYOUT_FIELDS}
            if isinstance(node, ast.JoinedStr):
                fields["values"] = _joined(node.values)
            names = sorted(name for name, value in fields.items() if value is not None and value != [])
            yield f"<{type(node).__name__} {' '.join(names)}>"
            waiting += [fields[name] for name in reversed(names)]
        elif isinstance(node, list):
            yield f"[{len(node)}]"
            waiting += reversed(node)
        else:
            yield f"={node!a}"


def _joined(parts: list[ast.expr]) -> list[ast.expr]:
    """An f-string's parts. Versions of Python differ in where they split its text, and in keeping empty pieces."""
    joined: list[ast.expr] = []
    for part in parts:
        if not isinstance(part, ast.Constant):
            joined.append(part)
        elif joined and isinstance(joined[-1], ast.Constant):
            joined[-1] = ast.Constant(f"{joined[-1].value!s}{part.value!s}")
        elif part.value:
            joined.append(part)
    return joined
