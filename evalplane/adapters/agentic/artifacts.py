"""Carries an agent's declared files from its box to the store, and from there to a fresh box."""

import posixpath
import tarfile
import tempfile
from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

from evalplane.domain.boxes import Box, BoxFileError
from evalplane.domain.errors import InfraFault
from evalplane.domain.interface import Context

TOO_LARGE = "is too large to be stored"


class Artifact(NamedTuple):
    path: str  # in the box
    name: str  # in the answer
    exclude: tuple[str, ...] = ()
    is_implied: bool = False  # No task declared it, so it is not worth an upload while it is empty.

    @classmethod
    def at(cls, path: str, name: str | None = None, exclude: Iterable[str] = ()) -> "Artifact":
        path = posixpath.normpath(path)
        return cls(path, posixpath.normpath(name or path).lstrip("/"), tuple(exclude))


async def gather(ctx: Context, box: Box, artifacts: Iterable[Artifact]) -> tuple[dict[str, str], list[str]]:
    """Digests by name, and why any is missing. That is the agent's doing, and no fault."""
    files, remarks = {}, []
    for artifact in artifacts:
        with tempfile.TemporaryFile() as archive:
            try:
                await box.copy_out(artifact.path, archive, exclude=artifact.exclude)
            except BoxFileError as error:
                remarks.append(_remark(artifact, error))
                continue
            if not (artifact.is_implied and _is_an_empty_folder(archive)):
                files[artifact.name] = await ctx.workshop.put(archive)
    return files, remarks


def _remark(artifact: Artifact, error: BoxFileError) -> str:
    outcome = TOO_LARGE if error.cause == "too_large" else "was not gathered"
    return f"{artifact.path} {outcome}: {error}"


def _is_an_empty_folder(archive: BinaryIO) -> bool:
    archive.seek(0)
    with tarfile.open(fileobj=archive) as entries:
        return (top := entries.next()) is None or (top.isdir() and entries.next() is None)


async def restore(ctx: Context, box: Box, artifacts: Iterable[Artifact], files: Mapping[str, str]) -> list[str]:
    """Over what the fresh box has there. Gives why any could not be put back."""
    remarks = []
    for artifact in (artifact for artifact in artifacts if artifact.name in files):
        with await ctx.open(files[artifact.name]) as archive:
            try:
                await box.copy_in(archive, posixpath.dirname(artifact.path) or ".")
            except BoxFileError as error:
                remarks.append(f"{artifact.path} was not restored: {error}")
    return remarks


async def copy_between(source: Box, target: Box, artifacts: Iterable[Artifact]) -> list[str]:
    """As `gather` and `restore` do together, but nothing is stored."""
    remarks = []
    for artifact in artifacts:
        with tempfile.TemporaryFile() as archive:
            try:
                await source.copy_out(artifact.path, archive, exclude=artifact.exclude)
                archive.seek(0)
                await target.copy_in(archive, posixpath.dirname(artifact.path) or ".")
            except BoxFileError as error:
                remarks.append(_remark(artifact, error))
    return remarks


async def stage(ctx: Context, box: Box, digest: str, path: str, phase: str) -> None:
    """Unpacks one of the task's own folders."""
    with await ctx.open(digest) as archive:
        try:
            await box.copy_in(archive, path)
        except BoxFileError as error:
            raise InfraFault(f"{phase}: {path} could not be filled: {error}") from None
