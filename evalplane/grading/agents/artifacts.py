"""Copies an agent's declared files from its box to the store, and from the store to a fresh box."""

import posixpath
import tarfile
import tempfile
from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

from evalplane.domain.boxes import Box, BoxFileError
from evalplane.domain.errors import InfraFault
from evalplane.grading.context import Context

ARTIFACT_TOO_LARGE = "is too large to be stored"


class Artifact(NamedTuple):
    path: str  # in the box
    name: str  # in the answer
    exclude: tuple[str, ...] = ()
    is_implied: bool = False  # Not declared by the task, so it is uploaded only if it has content.

    @classmethod
    def at(cls, path: str, name: str | None = None, exclude: Iterable[str] = ()) -> "Artifact":
        path = posixpath.normpath(path)
        return cls(path, posixpath.normpath(name or path).lstrip("/"), tuple(exclude))


async def gather_artifacts(ctx: Context, box: Box, artifacts: Iterable[Artifact]) -> tuple[dict[str, str], list[str]]:
    """Stores the artifacts. Returns their digests by name, and a remark for each missing one. A missing artifact is the
    agent's failure, not an infrastructure fault."""
    files, remarks = {}, []
    for artifact in artifacts:
        with tempfile.TemporaryFile() as archive:
            try:
                await box.copy_out(artifact.path, archive, exclude=artifact.exclude)
            except BoxFileError as error:
                remarks.append(_remark(artifact, error))
                continue
            if not (artifact.is_implied and _is_an_empty_folder(archive)):
                files[artifact.name] = await ctx.store(archive)
    return files, remarks


def _remark(artifact: Artifact, error: BoxFileError) -> str:
    outcome = ARTIFACT_TOO_LARGE if error.cause == "too_large" else "was not gathered"
    return f"{artifact.path} {outcome}: {error}"


def _is_an_empty_folder(archive: BinaryIO) -> bool:
    archive.seek(0)
    with tarfile.open(fileobj=archive) as entries:
        top = entries.next()
        return top is None or (top.isdir() and entries.next() is None)


async def restore_artifacts(
    ctx: Context, box: Box, artifacts: Iterable[Artifact], files: Mapping[str, str]
) -> list[str]:
    """Copies the artifacts over the fresh box's own files. Returns a remark for each that could not be restored."""
    remarks = []
    for artifact in (artifact for artifact in artifacts if artifact.name in files):
        with await ctx.open(files[artifact.name]) as archive:
            try:
                await box.copy_in(archive, posixpath.dirname(artifact.path) or ".")
            except BoxFileError as error:
                remarks.append(f"{artifact.path} was not restored: {error}")
    return remarks


async def copy_artifacts(source: Box, target: Box, artifacts: Iterable[Artifact]) -> list[str]:
    """Copies artifacts from one box to another, without storing them."""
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


async def upload_folder(ctx: Context, box: Box, digest: str, path: str, phase: str) -> None:
    """Unpacks one of the task's stored folders at `path`. `phase` starts the error message."""
    with await ctx.open(digest) as archive:
        try:
            await box.copy_in(archive, path)
        except BoxFileError as error:
            raise InfraFault(f"{phase}: {path} could not be uploaded: {error}") from None
