"""Reads a bundle's files from a zip or an unpacked folder, within size limits. Nothing is extracted to disk."""

import io
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from evalplane.domain.errors import BadInput
from evalplane.domain.text import shorten, size_text
from evalplane.reports.bundles import rows
from evalplane.reports.run_folder import CONFIG

MAX_MEMBERS = 200_000
MIN_UNPACK_LIMIT, MAX_EXPANSION = 1 << 30, 100

_MAX_DIRECTORY_BYTES = 32 << 20
_SAFE_NAME = re.compile(r"([\w@+=-][\w@+=.-]*/){0,3}[\w@+=.-]*[\w@+=-]", re.ASCII)
# Metadata files that macOS and Windows add to folders and zips.
_OS_METADATA = re.compile(r"__MACOSX/.*|(.*/)?(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini)", re.DOTALL)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, UnicodeError, OverflowError)


class UnreadableFile(Exception):
    """A file of a bundle or run folder cannot be read or parsed."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.text = file, text


class _BoundedReader(io.BufferedReader):
    """Caps the size of a read, since zipfile reads an archive's directory at once, however large it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _MAX_DIRECTORY_BYTES:
            raise zipfile.BadZipFile(f"its directory is over the limit of {size_text(_MAX_DIRECTORY_BYTES)}")
        return super().read(size)


class Archive:
    def __init__(self, path: Path, stack: ExitStack, unpack_limit: int | None = None) -> None:
        self.path = path
        self._zip: zipfile.ZipFile | None = None
        self._entries: dict[str, zipfile.ZipInfo] = {}
        try:
            if path.is_dir():
                self.sizes = self._list_folder()
            else:
                self._zip = stack.enter_context(zipfile.ZipFile(stack.enter_context(_BoundedReader(io.FileIO(path)))))
                self.sizes = self._list_zip(self._zip, unpack_limit)
        except (*_ZIP_ERRORS, ValueError) as error:
            raise BadInput(f"{path}: not a bundle, since it is no zip file or a damaged one ({error})") from None
        except OSError as error:
            raise BadInput(f"{path}: {error.strerror}") from None
        if len(self.sizes) > MAX_MEMBERS:
            raise BadInput(f"{path}: holds more than the limit of {MAX_MEMBERS:,} files")
        if rows.SUMS not in self.sizes and CONFIG in self.sizes:
            raise BadInput(f"{path}: a zip of a run folder, and no bundle. Unpack it, and name the folder.")
        if rows.SUMS not in self.sizes:
            raise BadInput(f"{path}: not a bundle, since it has no {rows.SUMS}. `evalplane export` makes one.")

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        if name not in self.sizes:
            raise UnreadableFile(name, "is missing")
        try:
            with self._zip.open(self._entries[name]) if self._zip else (self.path / name).open("rb") as file:
                yield io.BufferedReader(file, 1 << 18) if self._zip else file  # type: ignore[type-var]
        except (*_ZIP_ERRORS, OSError, ValueError) as error:
            raise UnreadableFile(name, f"cannot be unpacked ({error})") from None

    def read(self, name: str, limit: int) -> bytes:
        if self.sizes.get(name, 0) > limit:
            raise UnreadableFile(name, f"is over the limit of {size_text(limit)}")
        with self.open(name) as file:
            return file.read(limit)

    def _list_zip(self, archive: zipfile.ZipFile, unpack_limit: int | None) -> dict[str, int]:
        """Validates the entries and returns their sizes. zipfile never reads more than an entry's declared size."""
        entries = [entry for entry in archive.infolist() if not _OS_METADATA.fullmatch(entry.orig_filename)]
        folder = _only_folder([entry.orig_filename for entry in entries])
        for entry in entries:
            name = entry.orig_filename.removeprefix(folder)
            if name in ("", rows.FILES):
                continue
            objection = "twice" if name in self._entries else _refusal_reason(name, entry)
            if objection:
                raise BadInput(f"{self.path}: refused, since it holds {shorten(name)!r} {objection}")
            self._entries[name] = entry
        sizes = {name: entry.file_size for name, entry in self._entries.items()}
        limit = unpack_limit or max(MIN_UNPACK_LIMIT, MAX_EXPANSION * self.path.stat().st_size)
        total = sum(sizes.values())
        if total > limit:
            raise BadInput(
                f"{self.path}: unpacks to {size_text(total)}, which is over the limit of {size_text(limit)}. "
                "If you trust it, raise EVALPLANE_UNPACK_LIMIT."
            )
        return sizes

    def _list_folder(self) -> dict[str, int]:
        """Returns the sizes of the regular files. Links, pipes and devices are skipped, and so count as missing."""
        sizes = {}
        for prefix in ("", rows.FILES):
            folder = self.path / prefix
            if folder.is_dir() and not (prefix and folder.is_symlink()):
                with os.scandir(folder) as entries:
                    for entry in islice(entries, MAX_MEMBERS + 1):
                        if entry.is_file(follow_symlinks=False) and not _OS_METADATA.fullmatch(entry.name):
                            sizes[prefix + entry.name] = entry.stat().st_size
        return sizes


def _only_folder(names: Sequence[str]) -> str:
    """Returns the top folder that all names share, as in a bundle that was unpacked and zipped again, or ""."""
    top, slash, _ = names[0].partition("/") if names else ("", "", "")
    is_plain = slash and top not in ("", "..") and not re.search(r"[\\:]", top)
    return top + slash if is_plain and all(name.startswith(top + slash) for name in names) else ""


def _refusal_reason(name: str, entry: zipfile.ZipInfo) -> str | None:
    if not _SAFE_NAME.fullmatch(name.removesuffix("/")):
        return "(a name that no bundle has)"
    if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
        return "as a link or a device"
    if entry.flag_bits & 1:
        return "encrypted"
    return None if entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) else "in another compression"
