"""The `apptainer` tier: Apptainer makes a container without root, and our first process in it finishes the box."""

import asyncio
import io
import itertools
import json
import os
import random
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from evalplane.domain.boxes import MIB, BoxSpec, Build
from evalplane.domain.errors import BadInput, InfraFault, StopRun
from evalplane.domain.runs import RuntimeInfo
from evalplane.sandbox import host_tools
from evalplane.sandbox.apptainer.images import HOME_FOLDER, HostFolders, SifImages
from evalplane.sandbox.apptainer.program import ISOLATION, PIPES, find_apptainer, finish
from evalplane.sandbox.box_python import PROBE, BoxPython, LanguageFolders, lent_python_command
from evalplane.sandbox.containers.arguments import read_only, skeleton
from evalplane.sandbox.namespace import cure_for
from evalplane.sandbox.process_channel import ProcessChannel
from evalplane.sandbox.tier import ROOT_CAPABILITIES, Channel, Launch, Tier, TierSetup, standalone_files
from evalplane.standalone.container import pod

_ENTER = "import sys; sys.path.append('/evalplane'); from standalone.container.apptainer import main; main()"
_LENT = "/.evalplane"
_LENT_PYTHON = lent_python_command(_LENT)
_READ_ONLY_MIB = 16
_core_numbers = itertools.count(random.randrange(1 << 16))  # Boxes take the cores in turn.


class _Container(NamedTuple):
    root: Path
    python: Sequence[str]
    mounts: Mapping[str, Path] = {}  # read-only, by their place
    description: Mapping[str, Any] = {}  # of an agent's box. Without `environment`, that is the image's.
    variables: Mapping[str, str] = {}  # override the image's


class ApptainerTier(Tier):
    confinement = "namespaces"
    runs_images = True

    def __init__(self, setup: TierSetup) -> None:
        self._setup, self._folders = setup, HostFolders(setup.home / HOME_FOLDER)
        self._own_image = os.environ.get("EVALPLANE_APPTAINER_IMAGE", "")

    @classmethod
    def create(cls, setup: TierSetup) -> Tier:
        if not cls.installs_runtimes(setup):
            setup.refuse_declared_runtime("the image that EVALPLANE_APPTAINER_IMAGE names")
            if setup.has_python_flag:
                raise BadInput("--python does not go with EVALPLANE_APPTAINER_IMAGE, which brings its own Python")
        return cls(setup)

    @classmethod
    def installs_runtimes(cls, setup: TierSetup) -> bool:
        return not os.environ.get("EVALPLANE_APPTAINER_IMAGE")

    def runtime_info(self) -> RuntimeInfo:
        if not self._own_image:
            return self._python.info
        try:
            root, image = self._images.unpack(self._own_sif)
            probe = ["-IB", "-c", f"{PROBE}print(platform.machine())"]
            printed = finish(self._exec(_Container(root, ["python3"]), None, probe)(**PIPES))
        except InfraFault as error:
            raise StopRun(f"EVALPLANE_APPTAINER_IMAGE needs Python 3.9 or later, as `python3`: {error}") from None
        *_, facts, machine = printed.splitlines()
        found = json.loads(facts)
        return RuntimeInfo(python=found["python"], machine=machine, packages=found["packages"], image=image.id)

    def language_folders(self) -> Mapping[str, LanguageFolders]:
        return {} if self._own_image else self._python.languages

    async def pin(self, image: str) -> str:
        try:
            return await asyncio.to_thread(lambda: self._images.pin(image))
        except InfraFault as error:
            raise StopRun(str(error)) from None

    async def start(self, launch: Launch) -> Channel:
        try:
            start = await asyncio.to_thread(self._prepare, launch)
        except OSError as error:
            raise InfraFault(f"the box did not start: {error}") from error
        return await ProcessChannel.open(start)

    async def close(self) -> None:
        self._folders.release()

    def cure(self, error: str) -> str:
        return cure_for(error, Path("/")) if "namespace" in error or "unshare" in error else ""

    async def attest(self, seen: Mapping[str, str]) -> Mapping[str, str]:
        return {"engine": f"Apptainer {self._images.apptainer.version}"}

    @cached_property
    def _python(self) -> BoxPython:
        return self._setup.box_python()

    @cached_property
    def _images(self) -> SifImages:
        apptainer = find_apptainer(os.environ.get("EVALPLANE_APPTAINER") or "apptainer")
        library = os.environ.get("EVALPLANE_APPTAINER_IMAGES") or self._setup.cache.folder / "apptainer"
        return SifImages(apptainer, self._folders, Path(library).expanduser().absolute(), self._setup.offline)

    @property
    def _own_sif(self) -> Path:
        """Only the operator's image may be a path."""
        path = Path(self._own_image).expanduser().absolute()
        if path.is_file():
            return path
        if path.suffix == ".sif" or self._own_image.startswith(("/", ".", "~")):
            raise StopRun(f"EVALPLANE_APPTAINER_IMAGE names {path}, which is not a file")
        return self._images.find(self._own_image.removeprefix("docker://"))

    def _prepare(self, launch: Launch) -> "partial[subprocess.Popen[bytes]]":
        spec, cores = launch.spec, _choose_cores(launch.spec)
        container = self._for_agent(spec) if spec else self._for_runner()
        files = standalone_files("common/linux", "common/seccomp", "container/apptainer") | dict(launch.files)
        own = self._folders.with_files({path.removeprefix("/evalplane/"): content for path, content in files.items()})
        mounts = {**container.mounts, "/evalplane": own}
        plan: dict[str, object] = {
            "python": container.python,
            "arguments": launch.python_arguments,
            "environment": dict(launch.environment),
            "mounts": list(mounts),
            "agent": None,
        }
        if spec:
            plan["agent"] = {
                "description": {**host_tools.abilities(), **container.description},
                "variables": container.variables,
                "capabilities": ROOT_CAPABILITIES.split(),
                "cores": cores,
                "shared_memory": min(spec.disk, 64 * MIB),
                "hosts": host_tools.FILES["/etc/hosts"].decode(),
            }
        elif self._setup.runtime.allow:
            plan["environment"] = {**launch.environment, "EVALPLANE_ALLOW": " ".join(self._setup.runtime.allow)}
        return self._exec(container._replace(mounts=mounts), spec, ["-ISB", "-c", _ENTER, json.dumps(plan)])

    def _exec(
        self, container: _Container, spec: BoxSpec | None, python_arguments: Sequence[str]
    ) -> "partial[subprocess.Popen[bytes]]":
        config = self._folders.config(max(1, spec.disk // MIB) if spec else _READ_ONLY_MIB)
        options = [*ISOLATION.split(), *(["--writable-tmpfs"] if spec else []), *read_only(container.mounts)]
        arguments: list[str | Path] = ["exec", *options, container.root, *container.python, *python_arguments]
        needs = [container.root, *container.mounts.values()]
        return partial(self._images.apptainer.start_confined, config, arguments, needs)

    def _for_runner(self) -> _Container:
        if self._own_image:
            return _Container(self._images.unpack(self._own_sif)[0], ["python3"])
        python = self._python.for_runner
        return _Container(self._empty_root({}), [python.executable], python.mounts)

    def _for_agent(self, spec: BoxSpec) -> _Container:
        if isinstance(spec.image, Build):
            raise StopRun(
                "the apptainer sandbox cannot build an image from a Dockerfile. Build it elsewhere and name it as the "
                "task's image, or use --sandbox container or gvisor."
            )
        if spec.image is None and not self._own_image:
            links, mounts = host_tools.host_files(self._python)
            description = json.loads(host_tools.description(self._python))
            return _Container(self._empty_root(links), [self._python.executable], mounts, description)
        try:
            root, image = self._images.unpack(self._images.find(spec.image) if spec.image else self._own_sif)
        except BadInput as error:
            raise InfraFault(str(error), retry=False) from None
        if spec.user is None and image.user.partition(":")[0] not in ("", "0", "root"):
            raise InfraFault(
                f"the image runs as the user {image.user}, and a box of the apptainer sandbox has only root. "
                "Ask for root in the task, or use --sandbox container or gvisor.",
                retry=False,
            )
        description = {"folder": image.folder, "image": image.defaults.model_dump() if spec.image else None}
        # Apptainer's start-up scripts give the variables, which a definition file can add to, but garble these.
        literal = {name: value for name, value in image.environment.items() if set(value) & set('$`"\\')}
        if not spec.image:
            return _Container(root, ["python3"], {}, description, literal)
        return _Container(root, _LENT_PYTHON, {_LENT: self._lent_python()}, description, literal)

    def _empty_root(self, links: Mapping[str, str]) -> Path:
        archive, hosts = skeleton(links), host_tools.FILES["/etc/hosts"]

        def fill(folder: Path) -> None:
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                tar.extraction_filter = lambda entry, _: entry  # It is our own, and may link to absolute paths.
                tar.extractall(folder)
            (folder / "etc/hosts").write_bytes(hosts)
            for name in ("dev", "proc"):
                (folder / name).mkdir()

        return self._folders.get("empty", (archive + hosts).hex(), fill)

    def _lent_python(self) -> Path:
        """Our Python with its loader and libraries, since an image may have neither Python nor glibc."""
        source = f"{Path(pod.__file__).read_text()}\ncopy_python(sys.argv[1])"

        def fill(folder: Path) -> None:
            subprocess.run([self._python.on_host, "-ISB", "-c", source, folder], check=True)

        return self._folders.get("python", [source, self._python.info.digest], fill)


def _choose_cores(spec: BoxSpec | None) -> list[int]:
    """Without cgroups, a box can be held to its share of the processor only by the cores that it may run on."""
    if not (spec and spec.cpus):
        return []
    if spec.cpus % 1:
        raise InfraFault(f"the apptainer sandbox limits a box to whole cores, and not to {spec.cpus:g}", retry=False)
    usable = sorted(os.sched_getaffinity(0))
    turns = list(itertools.islice(_core_numbers, min(int(spec.cpus), len(usable))))
    return [usable[turn % len(usable)] for turn in turns]
