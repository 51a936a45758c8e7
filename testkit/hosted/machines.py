"""One provider's account: its images and sandboxes, and the faults that a test injects.

Like a provider's, a sandbox starts as root on a writable root file system, and cannot mount or make namespaces. Its
commands' stdin stays open when the client goes away.
"""

import asyncio
import contextlib
import re
import secrets
import shutil
import subprocess
import time
from dataclasses import dataclass, field

_GVISOR = [f"--runtime={shutil.which('runsc')}", "--runtime-flag=network=none"]


class BuildFailed(Exception):
    pass


class Command:
    """A command's output is kept as numbered events, since both protocols can resume a stream."""

    def __init__(self, process):
        self.process, self.events, self.received = process, [], 0
        self._changed = asyncio.Event()
        self.ending = asyncio.create_task(self._collect())

    async def _collect(self):
        async def read(name):
            while data := await getattr(self.process, name).read(1 << 18):
                self.events.append((name, data))
                self._changed.set()

        await asyncio.gather(read("stdout"), read("stderr"))
        code = await self.process.wait()
        self.events.append(("end", code))
        self._changed.set()

    async def follow(self):
        position = 0
        while True:
            while position == len(self.events):
                self._changed.clear()
                await self._changed.wait()
            kind, content = self.events[position]
            position += 1
            yield position, kind, content
            if kind == "end":
                return

    async def write(self, data):
        self.received += len(data)
        with contextlib.suppress(ConnectionError):
            self.process.stdin.write(data)
            await self.process.stdin.drain()


@dataclass
class Machine:
    id: str
    request: object  # as the SDK sent it
    tags: dict
    engine: list
    started_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None
    ending: str | None = None  # "terminated", "timeout" or "oom"
    commands: dict = field(default_factory=dict)


class Account:
    def __init__(self, podman, *, is_gvisor):
        self.podman, self.is_gvisor = podman, is_gvisor
        self.machines, self.builds = {}, []
        self.named_images = {}  # by tag
        self.mounts = {}  # more arguments for the containers of an image
        self.refusals = []  # one for each of the next requests to create a sandbox: "busy", "down" or "unpaid"
        self.holds_commands_after, self.held = None, 0  # Past this many machines, commands never start.
        self._chores = set()

    @property
    def live(self):
        return [machine for machine in list(self.machines.values()) if not machine.ending]

    async def _podman(self, *arguments):
        process = await asyncio.create_subprocess_exec(
            self.podman.program, *map(str, arguments), stdin=subprocess.DEVNULL, stdout=-1, stderr=subprocess.STDOUT
        )
        output = (await process.communicate())[0].decode(errors="replace")
        return process.returncode, output

    async def build(self, folder, dockerfile, arguments=()):
        dockerfile = re.sub(r"(?im)^(FROM\s+)(\S+)", lambda found: found[1] + _local_name(found[2]), dockerfile)
        self.builds.append(dockerfile)
        (folder / ".Dockerfile").write_text(dockerfile)
        name, values = f"localhost/built:{secrets.token_hex(8)}", [f"--build-arg={a}={b}" for a, b in arguments]
        flags = ["--network=none", "--pull=never", "--format=docker", "--layers=false", "--force-rm", *values]
        code, log = await self._podman("build", *flags, "--file", folder / ".Dockerfile", "--tag", name, folder)
        if code:
            raise BuildFailed(log[-1000:])
        return name

    async def create(self, name, request, tags, *, image, command, memory, seconds):
        """It never has a network, whatever was asked for. Tests read the request to see that."""
        machine = self.machines[name] = Machine(name, request, tags, _GVISOR if self.is_gvisor else [])
        flags = ["--detach", "--network=none", "--pull=never", "--user=0:0", "--log-driver=none", "--http-proxy=false"]
        limits = [f"--memory={memory + (256 << 20) * self.is_gvisor}", "--pids-limit=2000"]
        own = [f"--name={name}", "--entrypoint=", *self.mounts.get(image, ()), _local_name(image), *command]
        code, log = await self._podman(*machine.engine, "run", *flags, *limits, *own)
        assert code == 0, log
        self._chores.add(asyncio.create_task(self._expire(machine, seconds)))
        return machine

    def assume_running(self, tags):
        """Adds a sandbox with no container behind it."""
        labels = [f"{name}_{value}" for name, value in tags.items()]
        numbers = dict.fromkeys(("cpu_cores", "memory_gb", "disk_size_gb", "gpu_count", "timeout_minutes"), 1)
        machine = Machine(
            f"sb-{secrets.token_hex(13)}", {"name": "", "docker_image": "", "labels": labels, **numbers}, tags, []
        )
        self.machines[machine.id] = machine
        return machine

    async def _expire(self, machine, seconds):
        await asyncio.sleep(seconds)
        await self.end(machine, "timeout")

    async def run(self, machine, name, arguments):
        if (
            self.holds_commands_after is not None
            and len(self.machines) > self.holds_commands_after
            and "-ISB" in str(arguments)
        ):
            self.held += 1
            while not machine.ending:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*machine.engine, "exec", "--interactive", "--detach-keys=", machine.id, *arguments]
        machine.commands[name] = Command(await asyncio.create_subprocess_exec(self.podman.program, *command, **streams))
        return machine.commands[name]

    async def end(self, machine, ending="terminated"):
        """Like a provider, it answers at once, and removes the machine afterwards."""
        if not machine.ending:
            machine.ending, machine.ended_at = ending, time.monotonic()
            removal = self._podman(*machine.engine, "rm", "--force", "--time=0", machine.id)
            self._chores.add(asyncio.create_task(removal, name="removal"))

    async def close(self):
        for machine in self.live:
            await self.end(machine)
        for chore in self._chores:
            if chore.get_name() != "removal":
                chore.cancel()
        commands = [command for machine in self.machines.values() for command in machine.commands.values()]
        await asyncio.gather(*self._chores, *(command.ending for command in commands), return_exceptions=True)
        for command in commands:
            command.process.stdin.close()


def _local_name(reference):
    """Podman's name for an image of the local registry, which has only the tag 1."""
    found = re.fullmatch(r"127\.0\.0\.1:\d+/([\w-]+)(:1)?(@\S+)?", reference)
    return f"localhost/{found[1]}:1" if found else reference
