"""Runs a task's tests once, and reads the reward that they leave. `attribution.py` decides who caused a failure."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evalplane.adapters.harbor import missing_tools
from evalplane.adapters.harbor.environments import LOG_BYTES, Environments, format_log, verifier_source
from evalplane.adapters.harbor.log_folder import PUBLIC_PATH, LogFolder
from evalplane.adapters.harbor.task import Phase
from evalplane.grading import MIB, Box, BoxFileError, BoxLost, BoxOutOfMemory, InfraFault, Status, printable, shorten
from evalplane.grading.agents import REWARD

_OUTPUT = f"{PUBLIC_PATH}/test-stdout.txt"
_RUN_TESTS = (
    "[ -x /tests/test.sh ] || chmod +x /tests/test.sh; "
    f"/tests/test.sh > {_OUTPUT} 2>&1; code=$?; cat {_OUTPUT}; exit $code"
)

Restore = Callable[[Box], Awaitable[list[str]]]
_MAX_KEYS = 1000


@dataclass(frozen=True)
class VerifierRun:
    rewards: dict[str, float] = field(default_factory=dict)  # as the tests wrote them
    reward: float | None = None  # the one among them that counts, if that is clear
    log: str = ""
    problem: str = ""  # why there are no rewards
    status: Status = Status.TEST_FAILURE  # if the problem is the agent's doing
    missing_tools: frozenset[str] = frozenset()
    exited_at_failed_tests: bool = False  # as a script with `set -e` does, before it writes its 0

    @property
    def is_pass(self) -> bool:
        return are_all_one(self.rewards) if self.reward is None else self.reward >= 1


async def run_apart(environments: Environments, phase: Phase, restore: Restore) -> VerifierRun:
    """Runs the tests in a fresh box, which gets only the declared artifacts from the agent."""
    environment, folder = verifier_source(environments.task, phase)
    box = await environments.start(environment, folder, phase.verifier_baseline)
    try:
        remarks = await restore(box)
        run = await run_in(box, environments, phase)
        return replace(run, log="\n".join([*remarks, run.log]))
    finally:
        await box.stop()


async def run_in(box: Box, environments: Environments, phase: Phase) -> VerifierRun:
    try:
        return await _run(box, environments, phase)
    except BoxOutOfMemory as error:
        return VerifierRun(problem=str(error), status=Status.OOM)
    except BoxFileError as error:
        return VerifierRun(problem=f"the tests could not be put in place: {error}")


async def _run(box: Box, environments: Environments, phase: Phase) -> VerifierRun:
    verifier, options = phase.verifier, environments.options
    folder = await LogFolder.create(box, is_private=not phase.is_separate and await box.has_processes())
    if phase.files.tests and not phase.brings_its_tests:
        await box.remove("/tests")
        with await environments.ctx.open(phase.files.tests.digest) as given, folder.pointed_here(given) as tests:
            await box.copy_in(tests, "/tests")
    script = await _read_script(box)
    await box.set_egress(phase.verifier_egress)
    seconds = options.seconds("verifier", verifier.timeout_sec)
    variables = {name: folder.with_own_path(value) for name, value in environments.variables(verifier.env).items()}
    try:
        with box.agent_turn():  # The tests run the agent's code.
            done = await box.exec(
                _RUN_TESTS,
                timeout=seconds,
                user=verifier.user,
                environment=variables,
                max_output=LOG_BYTES,
                held_folder=folder.path if folder.is_private else None,
            )
    except BoxLost:
        raise
    except InfraFault as fault:  # For example, the verifier's user no longer exists.
        return VerifierRun(problem=f"the tests could not start: {fault}")
    run = VerifierRun(log=folder.with_public_path(format_log(done)))
    if done.timed_out:
        log = await _read_output(folder) + run.log
        run = replace(run, log=log, problem=f"the tests ran for over {seconds:g} s", status=Status.TIMEOUT)
    else:
        try:
            rewards = await read_rewards(box, folder.path)
            run = replace(run, rewards=rewards, reward=named_reward(rewards, options.reward_key))
        except (ValueError, BoxFileError) as error:
            status = Status.OOM if done.out_of_memory else Status.TEST_FAILURE
            run = replace(run, problem=folder.with_public_path(str(error)), status=status)
    output = f"{run.log}\n{await folder.read_logs()}"
    has_exited_early = bool(run.problem and done.exit_code and not done.timed_out)
    return replace(
        run,
        missing_tools=missing_tools.find_signs(output, script, environments.task.instructions),
        exited_at_failed_tests=has_exited_early and missing_tools.tests_failed(output),
    )


async def _read_script(box: Box) -> str:
    with contextlib.suppress(BoxFileError):
        return (await box.read("/tests/test.sh", max_bytes=MIB, user="root")).decode(errors="replace")
    return ""


async def _read_output(folder: LogFolder) -> str:
    """The end of what tests printed before they were killed."""
    with contextlib.suppress(BoxFileError):
        output = await folder.box.read(f"{folder.path}/test-stdout.txt")
        return folder.with_public_path(output[-LOG_BYTES:].decode(errors="replace"))
    return ""


async def read_rewards(box: Box, folder: str) -> dict[str, float]:
    """As in Harbor, reward.json outranks reward.txt. Raises ValueError or BoxFileError, with the cause."""
    given = await _read(box, folder, "reward.json")
    if given is None:
        given = await _read(box, folder, "reward.txt")
    elif len(given) > 1 and REWARD not in given:
        given |= await _read(box, folder, "reward.txt") or {}
    if given is None:
        raise ValueError("the tests wrote neither reward.json nor reward.txt")
    return given


async def _read(box: Box, folder: str, name: str) -> dict[str, float] | None:
    try:
        return parse_rewards(name, await box.read(f"{folder}/{name}", max_bytes=MIB))
    except BoxFileError as error:
        if error.cause != "missing":
            raise
        return None


def parse_rewards(name: str, content: bytes) -> dict[str, float]:
    """Parses reward.json or reward.txt. Raises ValueError with the cause if the content is invalid."""
    text, is_json = content.decode("utf-8-sig", "replace").strip(), name.endswith(".json")
    try:
        given: Any = json.loads(text) if is_json else float(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        given = {REWARD: given}
    if not (0 < len(given) <= _MAX_KEYS and all(map(_is_finite, given.values()))):
        wanted = "a finite number, or a flat object of them" if is_json else "one finite number"
        raise ValueError(f"{name} should hold {wanted}, and holds {shorten(text)!r}")
    return {shorten(printable(key), 100): float(value) for key, value in given.items()}


def named_reward(rewards: Mapping[str, float], chosen_key: str | None) -> float | None:
    """The key `reward`, or else the one that the user chose, or else the only one."""
    for key in (REWARD, chosen_key):
        if key is not None and key in rewards:
            return rewards[key]
    return next(iter(rewards.values())) if len(rewards) == 1 else None


def are_all_one(rewards: Mapping[str, float]) -> bool:
    return set(rewards.values()) == {1.0}


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100
