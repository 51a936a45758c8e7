"""Turns an upload back into the file or the folder that it was."""

import errno
import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from evalplane.control_plane.files import fetch_file, open_file
from evalplane.control_plane.storage import Storage
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.service import UploadedFile
from evalplane.domain.text import shorten

_MAX_ENTRIES = 500_000
_DEEPEST = 16


def unpack(storage: Storage, upload: UploadedFile, target: Path) -> None:
    if upload.is_folder:
        with open_file(storage, upload.digest) as archive:
            extract(archive, target)
    else:
        with target.open("w+b") as file:
            fetch_file(storage, upload.digest, file)


def extract(file: BinaryIO, target: Path) -> None:
    """Extracts only plain files from an uncompressed tar, so nothing lands outside `target` or outgrows the archive."""
    target.mkdir(parents=True)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for number, entry in enumerate(archive):
                path = PurePosixPath(entry.name)
                if number >= _MAX_ENTRIES or len(path.parts) > _DEEPEST:
                    raise BadInput(f"{target}: a folder may have {_MAX_ENTRIES:,} files, up to {_DEEPEST} deep")
                if not (entry.isreg() or entry.isdir()) or entry.issparse() or path.is_absolute() or ".." in path.parts:
                    raise BadInput(f"{target}: {shorten(entry.name)!r} is not a plain file inside the folder")
                (target / path if entry.isdir() else (target / path).parent).mkdir(parents=True, exist_ok=True)
                if entry.isdir():
                    continue
                with (target / path).open("wb") as copy:
                    shutil.copyfileobj(archive.extractfile(entry), copy)  # type: ignore[arg-type]
                    os.fchmod(copy.fileno(), 0o755 if entry.mode & 0o100 else 0o644)
    except (tarfile.TarError, ValueError, OSError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise StopRun("the server's temporary folder is full") from error
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"{target}: cannot be unpacked as an uncompressed tar archive: {cause}") from None
