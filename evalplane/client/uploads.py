"""Makes a user's file or folder ready to send."""

import hashlib
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from evalplane.domain import sources
from evalplane.domain.errors import BadInput


@contextmanager
def open_upload(path: Path, *, is_source: bool) -> Iterator[tuple[BinaryIO, str, int]]:
    """Yields the content to send, with its digest and size. A taskset's source is packed with its imports."""
    if is_source:
        packed = sources.pack(path)
        yield io.BytesIO(packed), hashlib.sha256(packed).hexdigest(), len(packed)
        return
    with ExitStack() as stack:
        try:
            file: BinaryIO
            if os.path.isfile(path):
                file = stack.enter_context(path.open("rb"))
            else:
                file = stack.enter_context(tempfile.TemporaryFile())
                if os.path.isdir(path):
                    _pack(path, file)
                else:  # A pipe can be read only once.
                    with path.open("rb") as pipe:
                        shutil.copyfileobj(pipe, file)
                file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise BadInput(f"{error.filename or path}: {error.strerror}") from None
        yield file, digest, file.tell()


def _pack(folder: Path, target: BinaryIO) -> None:
    """Writes a tar with no timestamps or owners, so that the same files give the same digest."""
    with tarfile.open(fileobj=target, mode="w") as archive:
        for path, is_of_a_task in _entries(folder, folder.resolve(), None, frozenset()):
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            if path.is_dir():
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
                continue
            entry.size = path.stat().st_size
            entry.mode = 0o755 if is_of_a_task and path.stat().st_mode & 0o100 else 0o644
            with path.open("rb") as file:
                archive.addfile(entry, file)


def _entries(folder: Path, root: Path, task: Path | None, ancestors: frozenset[Path]) -> Iterator[tuple[Path, bool]]:
    """Yields the paths to pack. Hidden files are skipped except in a Harbor task, whose links may not leave the
    dataset."""
    real = folder.resolve()
    if real in ancestors:
        return
    is_deep, task = task is not None, task or (real if (folder / "task.toml").exists() else None)
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") and not (is_deep or (task and path.name == ".harborignore")):
            continue
        if task and not any(path.resolve().is_relative_to(top) for top in (root, task)):
            raise BadInput(f"{path}: a link that leaves the dataset")
        if path.is_file() or (task and path.is_dir()):
            yield path, task is not None
        if path.is_dir():
            yield from _entries(path, root, task, ancestors | {real})
