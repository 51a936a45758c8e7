"""Converts a tar into the entries that a box takes, and a box's entries into a tar that is safe to unpack."""

import gzip
import lzma
import tarfile
import zlib
from typing import BinaryIO

from evalplane.domain.boxes import BoxFileError
from evalplane.domain.text import shorten, size_text
from evalplane.standalone.box.link import WINDOW, LinkStream, Message, ProtocolError
from evalplane.standalone.box.trees import DIRECTORY, FILE, HARD_LINK, LINK, MAX_DEPTH, MAX_ENTRIES, MAX_PATH_LENGTH

_MAX_NAME_BYTES = 64 << 20
_LATEST_TIME = (1 << 33) - 1  # the largest mtime that fits in a plain tar header
_TYPES = {FILE: tarfile.REGTYPE, DIRECTORY: tarfile.DIRTYPE, LINK: tarfile.SYMTYPE}
_DAMAGED = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)


def _below_top(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or len(name) > MAX_PATH_LENGTH:
        raise BoxFileError(f"the archive's entry {shorten(name)!r} leaves its folder", "refused")
    return "/".join(parts)


def _describe_member(member: tarfile.TarInfo) -> Message:
    entry = {"path": _below_top(member.name), "mode": member.mode, "time": min(max(0, member.mtime), _LATEST_TIME)}
    if member.isreg():
        return {**entry, "kind": FILE, "size": member.size}
    if member.isdir():
        return {**entry, "kind": DIRECTORY}
    if member.issym():
        return {**entry, "kind": LINK, "target": member.linkname[: MAX_PATH_LENGTH + 1]}
    if member.islnk():
        return {**entry, "kind": HARD_LINK, "target": _below_top(member.linkname)}
    raise BoxFileError(f"the archive's entry {shorten(member.name)!r} is a device or a pipe", "refused")


async def send_tar(archive: BinaryIO, stream: LinkStream) -> None:
    try:
        with tarfile.open(fileobj=archive, mode="r:*" if archive.seekable() else "r|*") as tar:
            for member in tar:
                entry = _describe_member(member)
                if entry["path"]:
                    content = tar.extractfile(member) if member.isreg() else None
                    await stream.write_message(entry, content.read(WINDOW) if content else b"")
                    while content and (data := content.read(WINDOW)):
                        await stream.write(data)
    except _DAMAGED as error:
        raise BoxFileError(f"the archive is damaged, or no tar: {error}", "refused") from None
    await stream.write_message({})


def _is_a_name(text: object) -> bool:
    if not isinstance(text, str) or "\0" in text or len(text) > MAX_PATH_LENGTH:
        return False
    try:
        return text.encode(errors="surrogateescape").decode(errors="surrogateescape") == text
    except UnicodeError:
        return False


def _stays_inside(target: str, depth: int) -> bool:
    """Whether a link's target stays in the tree. `..` may only come first: after a link, it could lead anywhere."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    return bool(target) and not target.startswith("/") and ups < depth and parts[:ups] == [".."] * ups


class TarBuilder:
    """Builds a tar from a box's entries. Each must come after its parent folder, so none is unpacked through a link."""

    def __init__(self, archive: BinaryIO, top: str, max_bytes: int) -> None:
        self._archive, self._top, self._max_bytes = archive, top, max_bytes
        self._kinds: dict[str, str] = {}
        self._content_bytes = self._name_bytes = 0

    async def build(self, stream: LinkStream) -> None:
        while entry := await stream.read_message():
            member = self._member(entry)
            if member:
                self._archive.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))
                for start in range(0, member.size, WINDOW):
                    self._archive.write(await stream.read_exactly(min(WINDOW, member.size - start)))
                self._archive.write(bytes(-member.size % tarfile.BLOCKSIZE))
        if not self._kinds:
            raise ProtocolError("a tree has no top")
        self._archive.write(bytes(2 * tarfile.BLOCKSIZE))

    def _member(self, entry: Message) -> tarfile.TarInfo | None:
        """Validates an entry and returns its tar header, or None for a link that leaves the tree."""
        kind, path, target = (entry.get(key, "") for key in ("kind", "path", "target"))
        numbers = mode, time, size = [entry.get(key, 0) for key in ("mode", "time", "size")]
        if not all(map(_is_a_name, (kind, path, target))) or any(type(number) is not int for number in numbers):
            raise ProtocolError("an entry of a tree is malformed")
        parts = path.split("/") if path else []
        has_its_place = self._kinds.get("/".join(parts[:-1])) == DIRECTORY if parts else kind != LINK
        if kind not in _TYPES or not has_its_place or path in self._kinds or {"", ".", ".."} & {*parts}:
            raise ProtocolError("an entry of a tree is out of place")
        if size < 0 or (size and kind != FILE):
            raise ProtocolError("an entry of a tree has an impossible size")
        self._kinds[path] = kind
        self._content_bytes += size
        self._name_bytes += len(path) + len(target)
        if self._content_bytes > self._max_bytes:
            raise BoxFileError(f"it holds more than {size_text(self._max_bytes)}", "too_large")
        if len(self._kinds) > MAX_ENTRIES or len(parts) > MAX_DEPTH or self._name_bytes > _MAX_NAME_BYTES:
            raise BoxFileError("it has too many entries, or too deep ones", "too_large")
        if kind == LINK and not _stays_inside(target, len(parts)):
            return None
        member = tarfile.TarInfo("/".join([self._top, *parts]))
        member.type, member.size, member.mode = _TYPES[kind], size, mode & 0o777
        member.mtime, member.linkname = min(max(0, time), _LATEST_TIME), target if kind == LINK else ""
        return member
