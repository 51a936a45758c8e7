"""The images of hosted boxes. Each is built once in the user's account, and found again by its recipe's digest."""

import asyncio
import logging
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from evalplane.domain.base import json_digest
from evalplane.domain.boxes import Build
from evalplane.domain.errors import BadInput, InfraFault
from evalplane.domain.shared_tasks import SharedTasks
from evalplane.domain.text import shorten
from evalplane.sandbox.box_python import BoxPython
from evalplane.sandbox.containers.images import Image
from evalplane.sandbox.hosted import oci_registry
from evalplane.sandbox.hosted.client import ProviderClient
from evalplane.sandbox.hosted.dockerfile import read_stage
from evalplane.sandbox.hosted.runtime_archives import pack_runtime, runtime_folders

_BUILD_SECONDS = 3600.0
# The supervisor runs as root, and the box's main process applies the image's own user and entry point.
_LAST_STEPS = "\n\nUSER root\nENTRYPOINT []\n"
# The supervisor closes the other folders that anyone may write to. /usr is too large to search at each start.
_WITH_RUNTIME = """\
FROM {base}
COPY runtime.tar.gz /runtime.tar.gz
RUN tar -xzf /runtime.tar.gz -C / && rm /runtime.tar.gz && chmod a+x /root \\
    && find /usr -perm -0002 ! -type l -exec chmod o-w {{}} +
"""


class HostedImage(NamedTuple):
    name: str  # at the provider
    settings: Image | None = None  # None for our own


class HostedImages:
    def __init__(self, client: ProviderClient) -> None:
        self._client = client
        self._images = SharedTasks[HostedImage]()

    async def with_runtime(self, base: str, python: BoxPython) -> HostedImage:
        dockerfile = _WITH_RUNTIME.format(base=base)

        def write_context(folder: Path) -> None:
            (folder / "Dockerfile").write_text(dockerfile)
            pack_runtime(python, folder / "runtime.tar.gz")

        async def make() -> HostedImage:
            return HostedImage(await self._find_or_build(tag, "the runtime", write_context))

        tag = runtime_tag(base, python)
        return await self._images.get(tag, make)

    async def for_task(self, image: str | Build) -> HostedImage:
        try:
            if isinstance(image, str):
                return await self._images.get(image, partial(self._from_registry, image))
            tag = _tag(image.digest, dict(image.arguments), image.target)
            return await self._images.get(tag, partial(self._from_dockerfile, tag, image))
        except BadInput as error:
            raise InfraFault(str(error), retry=False) from None

    async def close(self) -> None:
        await self._images.close()

    async def _from_registry(self, reference: str) -> HostedImage:
        name = pinned = await oci_registry.pin(reference)
        settings = _settings(await oci_registry.read_config(pinned))
        if not self._client.provider.pulls_images:

            def write_context(folder: Path) -> None:
                (folder / "Dockerfile").write_text(f"FROM {pinned}")

            name = await self._find_or_build(_tag(pinned), reference, write_context)
        return HostedImage(name, settings)

    async def _from_dockerfile(self, tag: str, build: Build) -> HostedImage:
        with await build.context() as context, tarfile.open(fileobj=context) as archive:
            dockerfile = await asyncio.to_thread(_read_dockerfile, archive)
            stage = read_stage(dockerfile, build.arguments, build.target)
            if not stage:
                raise BadInput(f"the Dockerfile has no stage {build.target or 'at all'}")
            base = {} if stage.base == "scratch" else await oci_registry.read_config(stage.base)

            def write_context(folder: Path) -> None:
                unpack_context(archive, folder)
                (folder / "Dockerfile").unlink()  # It may be a link.
                (folder / "Dockerfile").write_text(
                    f"{dockerfile}\n\nFROM {build.target}" if build.target else dockerfile
                )

            name = await self._find_or_build(tag, "a task's Dockerfile", write_context, build.arguments)
        return HostedImage(name, _settings(stage.applied_to(base)))

    async def _find_or_build(
        self,
        tag: str,
        source: str,
        write_context: Callable[[Path], None],
        arguments: Mapping[str, str] | None = None,
    ) -> str:
        client, provider = self._client, self._client.provider
        found = await client.call(partial(provider.find_image, tag))
        if found:
            return found
        logging.getLogger("evalplane").info(f"building an image of {source} at {provider.title} (only this once)")
        with tempfile.TemporaryDirectory() as folder:
            try:
                await asyncio.to_thread(write_context, Path(folder))
                with Path(folder, "Dockerfile").open("a") as dockerfile:  # noqa: ASYNC230
                    dockerfile.write(_LAST_STEPS)
                async with asyncio.timeout(_BUILD_SECONDS):
                    return await client.call(partial(provider.build_image, tag, Path(folder), arguments or {}))
            except TimeoutError:
                raise InfraFault(f"{provider.title} did not build the image within {_BUILD_SECONDS:g} s") from None
            except (OSError, tarfile.TarError) as error:
                raise InfraFault(f"the files for an image of {source} could not be packed: {error}") from None


def runtime_tag(base: str, python: BoxPython) -> str:
    folders = {place: str(folder) for place, folder in runtime_folders(python).items()}
    return _tag(_WITH_RUNTIME, base, python.info.digest, folders)


def _tag(*recipe: Any) -> str:
    return json_digest(_LAST_STEPS, *recipe)[:40]


def _read_dockerfile(archive: tarfile.TarFile) -> str:
    entry = next((entry for entry in archive if entry.name in ("Dockerfile", "./Dockerfile")), None)
    file = entry and archive.extractfile(entry)
    return file.read().decode(errors="replace") if file else ""


def unpack_context(archive: tarfile.TarFile, folder: Path) -> None:
    """A task's files are untrusted, so nothing is written outside the folder or through a link."""
    for entry in archive:
        path = folder / entry.name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise BadInput(f"the build's file {shorten(entry.name)!r} is outside its folder")
        (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if entry.issym():
            path.symlink_to(entry.linkname)
        elif content := archive.extractfile(entry):
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            path.chmod(entry.mode & 0o777 | 0o400)


def _settings(config: Mapping[str, Any]) -> Image:
    return Image.inspected({"Id": "", "Config": config})
