"""Starts a task's boxes, and waits until they are healthy."""

import asyncio
import io
import tarfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from evalplane.adapters.harbor.config import TEMPLATE, Environment, Healthcheck
from evalplane.adapters.harbor.options import HarborOptions
from evalplane.adapters.harbor.task import Folder, HarborTask, Phase
from evalplane.grading import MIB, Box, BoxFileError, BoxSpec, Build, Context, Egress, ExecResult, InfraFault
from evalplane.grading.agents import as_setup_fault, upload_folder

LOG_BYTES = 32 << 10

_LOG_FOLDERS = ("agent", "verifier", "artifacts")
_USUAL_MEMORY_MB, _USUAL_STORAGE_MB = 2048, 10_240
_LIFETIME_SECONDS = 48 * 3600.0


def is_built(environment: Environment, folder: Folder | None, options: HarborOptions) -> bool:
    return bool(folder and folder.has_dockerfile and (options.build or not environment.docker_image))


def verifier_source(task: HarborTask, phase: Phase) -> tuple[Environment, Folder | None]:
    """Where a separate verifier's box comes from: its own image, its Dockerfile, or else the task's environment."""
    own, usual = phase.verifier.environment, task.config.environment
    if phase.brings_its_tests:
        tests = phase.files.tests
        given = own or usual.model_copy(update={"docker_image": None, "healthcheck": None})
        return given, tests if tests and tests.has_dockerfile else None
    return own.model_copy(update={"docker_image": usual.docker_image}) if own else usual, task.environment


@dataclass(frozen=True)
class Environments:
    task: HarborTask
    options: HarborOptions
    ctx: Context

    async def start(self, environment: Environment, folder: Folder | None, egress: Egress) -> Box:
        options, image = self.options, environment.docker_image
        is_build = folder is not None and is_built(environment, folder, options)
        seconds = options.seconds("build", environment.build_timeout_sec)
        spec = BoxSpec(
            image=Build(folder.digest, partial(self.ctx.open, folder.digest), seconds)
            if folder and is_build
            else image,
            folder=environment.workdir,
            environment=self.variables(environment.env),
            cpus=environment.cpus and environment.cpus * options.cpu_multiplier,
            memory=int((environment.memory_mb or _USUAL_MEMORY_MB) * options.memory_multiplier * MIB),
            disk=(environment.storage_mb or _USUAL_STORAGE_MB) * MIB,
            processes=4096,
            egress=egress,
            most_seconds=_LIFETIME_SECONDS,
            needs_own_paths=True,
            runs_entrypoint=True,
        )
        with as_setup_fault():
            try:
                box = await self.ctx.box(spec)
            except InfraFault as fault:
                fault.args = (f"set-up: {fault}",)
                raise
            await _make_log_folders(box)
            if folder and not folder.has_dockerfile:
                await upload_folder(self.ctx, box, folder.digest, box.folder, "set-up")
            await wait_until_healthy(box, environment.healthcheck)
        return box

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """Expands `${NAME}` values. Planning has already refused a variable that is not passed and has no default."""

        def resolved(value: str) -> str:
            found = TEMPLATE.fullmatch(value)
            return self.ctx.variable(found[1]) or found[2] or "" if found else value

        return {name: resolved(value) for name, value in given.items()}


async def _make_log_folders(box: Box) -> None:
    """Creates the world-writable log folders from a tar, without relying on any program in the box."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in _LOG_FOLDERS:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o777
            archive.addfile(entry)
    buffer.seek(0)
    try:
        await box.copy_in(buffer, "/logs")
    except BoxFileError as error:
        raise InfraFault(f"set-up: /logs could not be made: {error}") from None


async def wait_until_healthy(box: Box, check: Healthcheck | None) -> None:
    """As Docker does: a failure counts only once the start period is over."""
    started, failures = time.monotonic(), 0
    while check:
        is_starting = time.monotonic() - started < check.start_period_sec
        done = await box.exec(check.command, timeout=check.timeout_sec, max_output=LOG_BYTES)
        if not done.exit_code:
            return
        if not is_starting and (failures := failures + 1) >= check.retries:
            raise InfraFault(f"set-up: the health check failed {failures} times\n{format_log(done)}")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


def format_log(done: ExecResult) -> str:
    ending = "out of time" if done.timed_out else f"exit code {done.exit_code}"
    return f"{(done.stdout + done.stderr).decode(errors='replace').strip()}\n[{ending}]".lstrip()
