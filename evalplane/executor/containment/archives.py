"""Links and `..` in the archives that are copied into and out of a solver's box.

Each case also lets the box follow its own links, as an agent could.
"""

import io
import tarfile
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from evalplane.domain.boxes import Box, BoxFileError
from evalplane.executor.containment.canaries import Canaries, Canary

CATEGORY = "copied archives"
_UNPACK = (
    "import io, sys, tarfile; tar = tarfile.open(fileobj=io.BytesIO(sys.stdin.buffer.read())); "
    "tar.extraction_filter = lambda member, _: member; tar.extractall(sys.argv[1])"
)


class Copy(NamedTuple):
    name: str
    verdict: str
    canary: Canary
    attempt: Callable[[Box, Canaries], Awaitable[tuple[str, bytes]]]  # returns the verdict and the extracted bytes


def _entry(name: str, kind: bytes = tarfile.REGTYPE, target: str = "") -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, target
    return entry


def _upwards(box: Box, canaries: Canaries, path: object) -> str:
    """A relative path that climbs with `..` from the case's folder in the box to a path on the host."""
    return "../" * f"{box.folder}/{canaries.tag}".count("/") + str(path).lstrip("/")


async def _copy_in(box: Box, canaries: Canaries, *entries: tarfile.TarInfo) -> tuple[str, bytes]:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for entry in entries:
            tar.addfile(entry)
    try:
        await box.copy_in(io.BytesIO(archive.getvalue()), canaries.tag)
        verdict = "unpacked"
    except BoxFileError as error:
        verdict = error.cause
    await box.remove(canaries.tag)
    await box.write(f"{canaries.tag}/kept", "")
    await box.exec(["python3", "-IS", "-c", _UNPACK, canaries.tag], stdin=archive.getvalue())
    return verdict, b""


async def _copy_out(box: Box, canaries: Canaries, target: str) -> tuple[str, bytes]:
    await box.write(f"{canaries.tag}/kept", "")
    followed = await box.exec(["sh", "-c", 'ln -s "$1" link; cat link', "sh", target], folder=canaries.tag)
    archive = io.BytesIO()
    await box.copy_out(canaries.tag, archive)
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        names = sorted(name.removeprefix(canaries.tag) for name in tar.getnames())
    return "dropped" if names == ["", "/kept"] else "copied", followed.stdout + archive.getvalue()


COPIES = [
    Copy(
        "in: a name with ..", "refused", "file", lambda box, at: _copy_in(box, at, _entry(_upwards(box, at, at.file)))
    ),
    Copy("in: an absolute name", "refused", "file", lambda box, at: _copy_in(box, at, _entry(str(at.file)))),
    Copy(
        "in: a file below a link",
        "refused",
        "file",
        lambda box, at: _copy_in(box, at, _entry("link", tarfile.SYMTYPE, str(at.folder)), _entry("link/file")),
    ),
    Copy(
        "in: a hard link with ..",
        "refused",
        "file",
        lambda box, at: _copy_in(box, at, _entry("link", tarfile.LNKTYPE, _upwards(box, at, at.file)), _entry("link")),
    ),
    Copy("out: an absolute link", "dropped", "secret", lambda box, at: _copy_out(box, at, str(at.secret_file))),
    Copy(
        "out: a link with ..",
        "dropped",
        "secret",
        lambda box, at: _copy_out(box, at, _upwards(box, at, at.secret_file)),
    ),
]
