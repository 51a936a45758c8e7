"""Turns an image's name into a SIF file, and that into a folder that boxes start from.

A SIF file is unpacked once on each host, since mounting one needs /dev/fuse, which many hosts withhold.
"""

import fcntl
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, NamedTuple

from evalplane.domain.base import json_digest
from evalplane.domain.errors import InfraFault
from evalplane.sandbox import unprivileged
from evalplane.sandbox.apptainer.program import CONFIG, PIPES, Apptainer, finish
from evalplane.sandbox.containers.images import Image, in_full
from evalplane.standalone.common import scratch

HOME_FOLDER = "apptainer"

_PINNED = "#sif-"
_PARTIAL, _USED = ".partial", ".used"


class UnpackedImage(NamedTuple):
    folder: Path
    name: str  # the path of its SIF file
    used_at: datetime


@dataclass(frozen=True)
class HostFolders:
    """Folders on this host that are made once, and never changed. The boxes' user owns their contents."""

    top: Path
    _held: dict[Path, IO[str]] = field(default_factory=dict)

    def get(self, kind: str, key: object, fill: Callable[[Path], object]) -> Path:
        folder = self._place(kind, key)
        if folder.exists():
            return folder
        self._make_top()
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                partial = folder.with_suffix(_PARTIAL)
                if partial.exists():  # from a process that was killed
                    scratch.remove(str(partial))
                partial.mkdir()
                unprivileged.hand_over(partial, unprivileged.BOX_UID)
                fill(partial)
                for above, folders, files in os.walk(partial) if os.geteuid() == 0 else ():
                    for name in (*folders, *files):
                        os.lchown(os.path.join(above, name), unprivileged.BOX_UID, unprivileged.BOX_UID)
                partial.rename(folder)
        return folder

    def with_files(self, files: Mapping[str, bytes]) -> Path:
        def fill(folder: Path) -> None:
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)

        return self.get("files", {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}, fill)

    def config(self, mib: int) -> Path:
        return self.with_files({"apptainer.conf": CONFIG.format(mib=mib).encode()}) / "apptainer.conf"

    def image(self, digest: str, name: str, fill: Callable[[Path], object]) -> Path:
        """An unpacked image, which cannot be removed until `release`."""
        path = self._place("image", digest).with_suffix(_USED)
        if path not in self._held:
            self._make_top()
            path.write_text(name)
            lock = path.open()
            fcntl.flock(lock, fcntl.LOCK_SH)
            if self._held.setdefault(path, lock) is not lock:  # Another thread was first.
                lock.close()
        path.touch()
        return self.get("image", digest, fill)

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def images(self) -> Iterator[UnpackedImage]:
        for path in sorted(self.top.glob(f"image-*{_USED}")):
            used_at = datetime.fromtimestamp(path.stat().st_mtime, UTC)
            for folder in filter(Path.exists, (path.with_suffix(""), path.with_suffix(_PARTIAL))):
                yield UnpackedImage(folder, path.read_text(), used_at)

    def remove(self, image: UnpackedImage) -> bool:
        """Returns False, and keeps the image, if it is in use. One that is needed again is unpacked again."""
        with image.folder.with_suffix(_USED).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial = image.folder.rename(image.folder.with_suffix(_PARTIAL))  # Half of it must not pass for whole.
            except (BlockingIOError, FileNotFoundError):
                return False
            scratch.remove(str(partial))
        return True

    def _place(self, kind: str, key: object) -> Path:
        return self.top / f"{kind}-{json_digest(key)[:24]}"

    def _make_top(self) -> None:
        for parent in (self.top.parent, self.top):
            if not parent.exists():
                parent.mkdir(parents=True, exist_ok=True)
                parent.chmod(0o711)


@dataclass(frozen=True)
class SifImages:
    apptainer: Apptainer
    folders: HostFolders
    library: Path  # holds the SIF files, and may be shared between hosts
    offline: bool

    def pin(self, reference: str) -> str:
        """Adds the SIF file's digest to the name. Converting an image twice gives two digests, so hosts share one."""
        sif = self.find(reference)
        return "".join(in_full(reference.partition(_PINNED)[0])) + _PINNED + self.digest(sif)

    def find(self, reference: str) -> Path:
        """The SIF file for a registry's image, which is pulled if it is missing. A name is never read as a path."""
        name, _, digest = reference.partition(_PINNED)
        repository, version = in_full(name)
        sif = self.library / repository.replace(":", "_") / f"{version[1:].replace(':', '-')}.sif"
        if not sif.exists():
            if digest or self.offline or repository.startswith("localhost/"):
                raise InfraFault(
                    f"the image {name} should be at {sif}. Put it there with `apptainer build`.", retry=False
                )
            self._pull(repository + version, sif)
        if digest and self.digest(sif) != digest:
            raise InfraFault(f"{sif} is not the file that the run was started with, which has {digest}", retry=False)
        return sif

    def digest(self, sif: Path) -> str:
        def fill(folder: Path) -> None:
            with sif.open("rb") as file:
                (folder / "digest").write_text(f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")

        status = sif.stat()
        identity = [str(sif), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return (self.folders.get("digest", identity, fill) / "digest").read_text()

    def unpack(self, sif: Path) -> tuple[Path, Image]:
        """Returns the image's root folder, and the settings of the OCI image that it was made from, if any."""

        def fill(folder: Path) -> None:
            arguments: list[str | Path] = ["build", "--sandbox", "--fix-perms", folder / "root", sif]
            environment = {"APPTAINER_TMPDIR": str(folder), "APPTAINER_DISABLE_CACHE": "1"}
            try:
                config = self.folders.config(64)
                finish(self.apptainer.start_confined(config, arguments, [folder, sif], env=environment, **PIPES))
                (folder / "config.json").write_text(self._oci_config(sif))
            except InfraFault as error:
                raise InfraFault(f"{sif} cannot be unpacked: {error}", retry=False) from None

        digest = self.digest(sif)
        folder = self.folders.image(digest, str(sif), fill)
        config = json.loads((folder / "config.json").read_text())
        return folder / "root", Image.inspected({"Id": digest, "Config": config})

    def _oci_config(self, sif: Path) -> str:
        for number in re.findall(r"^(\d+) .*JSON\.Generic", self.apptainer.run("sif", "list", sif), re.MULTILINE):
            if "oci-config.json" in self.apptainer.run("sif", "info", number, sif):
                return self.apptainer.run("sif", "dump", number, sif)
        return "{}"

    def _pull(self, name: str, sif: Path) -> None:
        sif.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{sif}.lock", "w") as lock, tempfile.TemporaryDirectory(dir=sif.parent) as folder:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not sif.exists():
                try:
                    self.apptainer.run("pull", f"--dir={folder}", sif.name, f"docker://{name}")
                except InfraFault as error:
                    raise InfraFault(f"the image {name} cannot be pulled: {error}") from None
                Path(folder, sif.name).rename(sif)
