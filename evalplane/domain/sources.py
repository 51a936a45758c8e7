"""Packs a taskset's Python file with its local imports, so that it has a digest and can be sent to any worker.

The imports are found without running any code. The pack is a zip whose comment names the module to import.
"""

import ast
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from evalplane.domain.errors import BadInput
from evalplane.domain.text import size_text

PREFIX = "py:"
MAX_SOURCE_BYTES = 32 << 20
# The option with which a run of version 0.1 is continued. That version sorted the dicts in tasks and options.
SORTED_DICTS = "evalplane.sorted_dicts"

_MAX_FILES = 5000
_COMMENT_PREFIX = b"evalplane taskset 1 "


def pack(path: Path) -> bytes:
    """Builds a pack deterministically. A file that is already a pack is returned unchanged."""
    content = _read(path)
    if content.startswith(b"PK\x03\x04"):
        return content
    root, module = path.parent, ([] if path.stem == "__init__" else [path.stem])
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, module = root.parent, [root.name, *module]
    files: dict[Path, bytes] = {}
    size = 0
    waiting = [path, *(_list_files(root / module[0]) if path.parent != root else ())]
    while waiting:
        file = waiting.pop()
        if file not in files:
            files[file] = _read(file)
            size += len(files[file])
            if len(files) > _MAX_FILES or size > MAX_SOURCE_BYTES:
                limits = f"{_MAX_FILES:,} files and {size_text(MAX_SOURCE_BYTES)}"
                raise BadInput(f"{path}: a taskset's source may have {limits}. Give data with --dataset.")
            if file.suffix == ".py":
                waiting += _dependencies(file, files[file], root, is_entry=file == path)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file in sorted(files):
            archive.writestr(zipfile.ZipInfo(file.relative_to(root).as_posix()), files[file])
        archive.comment = _COMMENT_PREFIX + path.relative_to(root).as_posix().encode()
    return buffer.getvalue()


def unpack(packed: bytes, folder: Path) -> Path:
    """Extracts a pack into `folder`, and returns the file to import."""
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            entry = entry_name(archive)
            if (
                entry not in archive.namelist()
                or sum(member.file_size for member in archive.infolist()) > MAX_SOURCE_BYTES
            ):
                raise zipfile.BadZipFile
            archive.extractall(folder)
            return Path(archive.extract(entry, folder))
    except (zipfile.BadZipFile, ValueError):
        raise BadInput("the taskset's source is neither Python nor a pack that this evalplane made") from None


def entry_name(archive: zipfile.ZipFile) -> str:
    return archive.comment.removeprefix(_COMMENT_PREFIX).decode()


def file_lists(tree: ast.Module) -> Iterator[ast.Assign]:
    for node in tree.body:
        if isinstance(node, ast.Assign) and [ast.unparse(target) for target in node.targets] == ["EVALPLANE_FILES"]:
            yield node


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SOURCE_BYTES + (1 << 20))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    if path.suffix == ".py" and len(content) <= MAX_SOURCE_BYTES:  # So that the digest is the same on any system.
        return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return content


def _dependencies(file: Path, source: bytes, root: Path, *, is_entry: bool) -> Iterator[Path]:
    try:
        tree = ast.parse(source, str(file))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        if not is_entry:  # It may be data, or never be imported.
            return
        number = getattr(error, "lineno", None)
        line = f", line {number}" if number else ""
        raise BadInput(f"{file}{line}: not valid Python: {getattr(error, 'msg', error)}") from None
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []
        for top in {name.partition(".")[0] for name in names} - {"evalplane"}:
            if root.name in ("site-packages", "dist-packages"):  # Modules beside it are installed dependencies.
                continue
            if (root / f"{top}.py").is_file():
                yield root / f"{top}.py"
            elif (root / top / "__init__.py").is_file():
                yield from _list_files(root / top)
    for assignment in file_lists(tree):
        yield from _declared_files(file, assignment)


def _declared_files(file: Path, node: ast.Assign) -> Iterator[Path]:
    where = f"{file}, line {node.lineno}: EVALPLANE_FILES"
    try:
        names = [Path(name) for name in [*ast.literal_eval(node.value)]]
    except (ValueError, TypeError):
        raise BadInput(f"{where} should be a plain list of paths") from None
    for name in names:
        if name.is_absolute() or ".." in name.parts or not (file.parent / name).exists():
            raise BadInput(f"{where} names {name}, which is not in its folder")
        yield from _list_files(file.parent / name)


def _list_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for entry in sorted(path.iterdir()):
        if not entry.name.startswith((".", "__pycache__")) and not (entry.is_symlink() and entry.is_dir()):
            yield from _list_files(entry) if entry.exists() else ()


def find_tasksets(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields the name and the first docstring line of each taskset that the folder's files define."""
    for path in sorted(folder.glob("*.py")):
        try:
            source = _read(path)
            tree = ast.parse(source) if b"evalplane" in source else ast.Module([], [])
        except (BadInput, SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        classes = [
            node
            for node in tree.body
            if isinstance(node, ast.ClassDef) and any("Taskset[" in ast.unparse(base) for base in node.bases)
        ]
        for node in classes:
            summary = ast.get_docstring(node) or ast.get_docstring(tree) or ""
            yield f"./{path.name}" + (f":{node.name}" if len(classes) > 1 else ""), summary.partition("\n")[0]
