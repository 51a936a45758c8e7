"""Where a container's Python comes from: this host's files, or an image that has one."""

import hashlib
import io
import json
import re
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evalplane.sandbox import namespace_shell
from evalplane.sandbox.box_python import BoxPython
from evalplane.sandbox.containers.builds import file_lock
from evalplane.sandbox.containers.engine import ContainerEngine, in_thread
from evalplane.sandbox.containers.images import Image, Images

_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nbox:x:1000:1000::/home/box:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": "root:x:0:\nbox:x:1000:\nnogroup:x:65534:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
}
_FOLDERS = {"etc": 0o755, "home": 0o755, "home/box": 0o755, "root": 0o700, "usr": 0o755, "var": 0o755}
_FOLDERS |= {"tmp": 0o1777, "var/tmp": 0o1777, "workspace": 0o777}


@dataclass(frozen=True)
class ContainerBase:
    """A container's image and mounts, and the command that starts Python in it."""

    image: Image
    python: Sequence[str]
    mounts: Sequence[str] = ()  # arguments for the engine
    description: Mapping[str, object] = field(default_factory=dict)  # overrides the image's settings in an agent's box


def read_only(mounts: Mapping[str, Path]) -> list[str]:
    """Returns arguments for read-only bind mounts. Nested mounts are listed too, or they would stay writable."""
    lines = Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines()
    points = {Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), line.split()[1])) for line in lines}
    below = {
        str(place / point.relative_to(source)): point
        for place, source in mounts.items()
        for point in points
        if source in point.parents
    }
    return [
        f"--mount=type=bind,{_field('source', source)},{_field('target', place)},readonly"
        for place, source in sorted({**mounts, **below}.items())
    ]


def _field(name: str, value: object) -> str:
    """Quotes one field of `--mount`, which both engines parse as a line of CSV."""
    text = f"{name}={value}"
    return '"' + text.replace('"', '""') + '"' if re.search('[,"\n]', text) else text


async def on_host_files(
    engine: ContainerEngine, images: Images, locks: Path, python: BoxPython, *, with_tools: bool
) -> ContainerBase:
    """Mounts the same host files as the `namespace` tier on an almost empty image. No registry is needed."""
    links, mounts = namespace_shell.host_files(python)
    skeleton = _skeleton(links)
    key = hashlib.sha256(skeleton).hexdigest()[:40]
    image = await images.find(tag := f"localhost/evalplane-empty:{key}")
    if not image:
        async with file_lock(locks / key):
            if not await images.find(tag):
                with tempfile.TemporaryFile() as file:
                    file.write(skeleton)
                    file.seek(0)
                    await in_thread(lambda: engine.call("import", "-", tag, stdin=file))
        image = await images.get(tag)
    if not with_tools:
        return ContainerBase(image, [python.for_runner.executable], read_only(python.for_runner.mounts))
    usual = json.loads(namespace_shell.description(python))
    environment = {name: value for name, value in usual["environment"].items() if name != "HOME"}
    return ContainerBase(
        image, [python.executable], read_only(mounts), {"folder": usual["folder"], "environment": environment}
    )


def _skeleton(links: Mapping[str, str]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:

        def add(name: str, kind: bytes, mode: int, content: str = "", target: str = "") -> None:
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(content), target
            entry.uid = entry.gid = 1000 if name == "home/box" else 0
            archive.addfile(entry, io.BytesIO(content.encode()))

        for name, mode in _FOLDERS.items():
            add(name, tarfile.DIRTYPE, mode)
        for name, content in _FILES.items():
            add(name, tarfile.REGTYPE, 0o644, content)
        for name, target in links.items():
            add(name, tarfile.SYMTYPE, 0o777, target=target)
        for folder in sorted({Path(name).resolve() for name in links} - set(map(Path, links))):
            add(str(folder), tarfile.DIRTYPE, 0o755)
    return data.getvalue()
