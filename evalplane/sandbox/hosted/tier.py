"""The `modal` and `prime` tiers, which differ only in their provider's SDK."""

import asyncio
import json
import logging
import math
import posixpath
import secrets
import shlex
from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import ClassVar, Self

from evalplane.domain.boxes import MIB, BoxOutOfMemory, BoxSpec
from evalplane.domain.errors import BadInput, InfraFault, StopRun
from evalplane.domain.limits import Limits
from evalplane.domain.runs import RuntimeInfo
from evalplane.sandbox.box_python import BoxPython, LanguageFolders
from evalplane.sandbox.hosted import oci_registry, tags
from evalplane.sandbox.hosted.channel import HostedChannel
from evalplane.sandbox.hosted.client import ProviderClient
from evalplane.sandbox.hosted.images import HostedImage, HostedImages
from evalplane.sandbox.hosted.options import PREFIX, HostedOptions
from evalplane.sandbox.hosted.provider import MAX_LIFETIME_SECONDS, Provider, SandboxShape
from evalplane.sandbox.hosted.runtime_archives import LENT_FOLDER, LENT_PYTHON, pack_lent_python, runtime_folders
from evalplane.sandbox.owners import OwnedBox, Owner, note_remote_use
from evalplane.sandbox.tier import Channel, Launch, LiveAttempts, Tier, TierSetup
from evalplane.standalone.container import supervisor

# The box enforces its own limits, which kills only one program. The sandbox's are a backstop, with room for our own.
_OUR_MEMORY = 256 * MIB
_RUNNER_SECONDS = 4 * 3600
_START_SECONDS = 600
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Says when it is done, since `head` may read past its count. The timeout ends it if the worker has died.
_RECEIVE_PYTHON = "mkdir -p {folder} && timeout 600 head -c {size} | tar -xzf - -C {folder} && echo && exec {command}"
_LISTENERS_PORT = 8000
_LISTEN = f"import socket; server = socket.create_server(('', {_LISTENERS_PORT})); print(flush=True); input()"


@dataclass
class _Session:
    """What belongs to one event loop."""

    loop: asyncio.AbstractEventLoop
    client: ProviderClient
    images: HostedImages
    boxes: set[HostedChannel] = field(default_factory=set)


class HostedTier(Tier):
    confinement = "user"
    runs_images = is_remote = True
    min_default_boxes = 8  # Each job waits for a round trip, and uses none of this machine's cores.
    package: ClassVar[str]

    def __init__(self, setup: TierSetup) -> None:
        self.name, self._setup, self._options, self._owner = setup.name, setup, HostedOptions.load(), Owner()
        self._opened: _Session | None = None

    @classmethod
    def create(cls, setup: TierSetup) -> Self:
        if not find_spec(cls.package.replace("-", "_")):
            cure = f"In evalplane's folder, run: pip install '.[{setup.name}]'"
            raise StopRun(f"the {setup.name} sandbox needs {cls.package}. {cure}")
        if setup.has_python_flag:
            raise BadInput(f"--python does not go with the {setup.name} sandbox, which gets a copy of evalplane's own")
        return cls(setup)

    @abstractmethod
    def _connect(self) -> Provider:
        """Imports the SDK, which is slow, and makes a client."""

    def runtime_info(self) -> RuntimeInfo:
        return self._python.info

    @cached_property
    def _python(self) -> BoxPython:
        python = self._setup.box_python()
        if python.on_host.as_posix() == python.executable:
            raise BadInput(f"EVALPLANE_PYTHON does not go with the {self.name} sandbox, which needs evalplane's own")
        if python.info.machine != "x86_64":
            raise StopRun(f"the {self.name} sandbox gets a copy of this machine's runtime, which has to be x86-64")
        return python

    def language_folders(self) -> Mapping[str, LanguageFolders]:
        return self._python.languages

    def backstops(self) -> Mapping[str, str]:
        return {"memory": "provider"}

    def cure(self, error: str) -> str:
        return f"Check {PREFIX}BASE_IMAGE, and see docs/how-to/hosted.md."

    async def attest(self, seen: Mapping[str, str]) -> Mapping[str, str]:
        return {"sdk": f"{self.package} {version(self.package)}", "base_image": self._options.base_image}

    async def pin(self, image: str) -> str:
        try:
            return await oci_registry.pin(image)
        except InfraFault as error:
            raise StopRun(str(error)) from None

    async def start(self, launch: Launch) -> Channel:
        return await self._start(launch)

    @asynccontextmanager
    async def outside_listener(self) -> AsyncIterator[tuple[str, int] | None]:
        if not self._session().client.provider.has_tunnels:
            yield None
            return
        box = await self._start(Launch(["-ISB", "-c", _LISTEN], {}, {}, BoxSpec(most_seconds=600)), _LISTENERS_PORT)
        try:
            await box.receive(1)
            yield await box.public_address(_LISTENERS_PORT)
        finally:
            await box.stop()

    async def _start(self, launch: Launch, public_port: int | None = None) -> HostedChannel:
        spec, session = launch.spec, self._session()
        await asyncio.to_thread(self.runtime_info)  # The first call may install the runtime.
        if spec and spec.image:
            image = await session.images.for_task(spec.image)
            lent = await asyncio.to_thread(pack_lent_python, self._python.on_host)
        else:
            image, lent = await session.images.with_runtime(self._options.base_image, self._python), b""
        python = LENT_PYTHON if lent else (self._python.executable,)
        command = [*python, "-ISB", "-c", supervisor.BOOT]
        if lent:
            script = _RECEIVE_PYTHON.format(folder=LENT_FOLDER, size=len(lent), command=shlex.join(command))
            command = ["/bin/sh", "-c", script]
        note_remote_use(self._setup.home, self.name)
        shape = replace(self._shape(launch, image), public_port=public_port)
        box = HostedChannel(session.client, shape, session.boxes.discard)
        session.boxes.add(box)
        try:
            await box.run(command)
            if lent:
                box.send_unframed(lent)
                await _await_python(box)
            box.send_unframed(supervisor.boot_message(**self._plan(launch, image, python)))
            box.start_heartbeats(ends_when_unused=not spec)
        except BaseException:
            await box.stop()
            raise
        return box

    async def reap(self, live: LiveAttempts) -> None:
        await self._owner.dead([], live)  # Lets the owner learn its store's id, even if the provider is down.
        session, home = self._session(), tags.home_tag(self._setup.home)
        client, provider = session.client, session.client.provider
        found = await client.call(partial(provider.find, home, {box.id for box in session.boxes}))
        boxes = [
            OwnedBox(name, tags.from_tags(given)) for name, given in found.items() if home.items() <= given.items()
        ]
        dead = await self._owner.dead(boxes, live)
        await asyncio.gather(*(client.call(partial(provider.terminate, name)) for name in dead))
        if dead:
            logging.getLogger("evalplane").info(f"ended {len(dead)} of a dead worker's sandboxes at {provider.title}")

    async def close(self) -> None:
        session = self._opened
        if session and not session.boxes:  # Several pools may share the tier.
            self._opened = None
            await session.images.close()
            await session.client.provider.close()

    def _session(self) -> _Session:
        loop = asyncio.get_running_loop()
        if not self._opened or self._opened.loop is not loop:
            client = ProviderClient(self._connect(), self._options.queue_seconds)
            self._opened = _Session(loop, client, HostedImages(client))
        return self._opened

    def _shape(self, launch: Launch, image: HostedImage) -> SandboxShape:
        spec, limits = launch.spec, launch.limits or Limits()
        owner = {**tags.home_tag(self._setup.home), **tags.to_tags(self._owner.labels(launch.attempt))}
        if spec:
            seconds = math.ceil(min(spec.most_seconds + _START_SECONDS, MAX_LIFETIME_SECONDS))
            cpus, memory = spec.cpus or self._options.cpus, spec.memory + _OUR_MEMORY
            return SandboxShape(image.name, cpus, bool(spec.cpus), memory, spec.disk, seconds, owner)
        scratch = 2 * (limits.disk + limits.output)
        memory = limits.memory + scratch + _OUR_MEMORY
        return SandboxShape(image.name, self._options.cpus, False, memory, scratch, _RUNNER_SECONDS, owner)

    def _plan(self, launch: Launch, image: HostedImage, python: tuple[str, ...]) -> dict[str, object]:
        """The arguments of the supervisor's `main`."""
        plan = {"command": [*python, *launch.python_arguments], "files": dict(launch.files)}
        if launch.spec:
            description = json.dumps(self._describe(launch.spec, image))
            environment = {**launch.environment, "EVALPLANE_BOX": description}
            return {**plan, "environment": environment, "hidden": f"{self.name.upper()}_", "disk": launch.spec.disk}
        environment = {"PATH": posixpath.dirname(python[0]), **launch.environment}
        # Not a fixed user, since Linux keeps some quotas for each user across the boxes that share its kernel.
        user = 20_000 + secrets.randbelow(40_000)
        return {**plan, "environment": environment, "user": user, "sealed": ["/usr", *runtime_folders(self._python)]}

    def _describe(self, spec: BoxSpec, image: HostedImage) -> dict[str, object]:
        limits = {"meter": True, "process_rlimit": True, "largest_file": spec.disk}
        if image.settings:
            return {**limits, "user": image.settings.user, "image": image.settings.defaults.model_dump()}
        path = f"{posixpath.dirname(self._python.executable)}:{_USUAL_PATH}"
        return {**limits, "folder": "/workspace", "environment": {"PATH": path, "LANG": "C.UTF-8"}}


async def _await_python(box: HostedChannel) -> None:
    try:
        async with asyncio.timeout(_START_SECONDS):
            await box.receive(1)
    except TimeoutError:
        raise InfraFault(f"the box did not start: its Python was not copied in {_START_SECONDS} s") from None
    except (InfraFault, BoxOutOfMemory) as error:
        raise InfraFault(f"{error}. A task's image needs sh, sleep, mkdir, timeout, head, tar and gzip.") from None


class ModalTier(HostedTier):
    package = "modal"

    def _connect(self) -> Provider:
        from evalplane.sandbox.hosted.modal_provider import ModalProvider

        return ModalProvider()


class PrimeTier(HostedTier):
    package = "prime-sandboxes"

    def _connect(self) -> Provider:
        from evalplane.sandbox.hosted.prime_provider import PrimeProvider

        return PrimeProvider()
