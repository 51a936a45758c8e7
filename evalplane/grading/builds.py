"""Builds and runs a program in a language other than Python.

The build is a job of its own, with its own limits and without the tests' inputs. Its files come back as plain bytes,
and each later job starts from them.
"""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.programs import NO_CODE, Cases, Failure, Finish, Invocation, Outcome, ProgramResult
from evalplane.domain.runtimes import Language
from evalplane.domain.text import printable, shorten

Execute = Callable[[Invocation, Cases], AsyncGenerator[Outcome, None]]

# Raise this with any change that could alter a verdict, here or in the box. It retires cached verdicts.
BUILDS_VERSION = 3

_STDERR_BYTES, _REASON_LENGTH = 1 << 20, 1000
_SPARE_BYTES = 2 << 20  # for the names of files
# For collecting and sending the result, which is not the program's time.
_HANDLING_SECONDS = 1.0
LOAD_SECONDS = 10.0


def source_files(language: Language, source: str, files: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
    return {**(files or {}), language.source: source.encode("utf-8", "replace")}


async def build(execute: Execute, language: Language, files: Mapping[str, bytes]) -> Invocation | Failure:
    """Returns the command that runs the program, or a `compile_error`."""
    if not language.build:
        return Invocation(language, (language.run,), files)
    command = Invocation(language, language.build, files, is_build=True, collect=language.built)
    finish = await finish_once(execute, command, language.build_limits)
    if isinstance(finish, Failure):
        return Failure(Status.COMPILE_ERROR, f"the build failed: {finish.reason}", None, loaded=False)
    if finish.exit_code or not finish.files:
        return _compile_error(finish)
    return Invocation(language, (language.run,), {**files, **finish.files})


async def syntax_error(execute: Execute, language: Language, files: Mapping[str, bytes]) -> Failure | None:
    """Tells whether a program of a language that has no build failed because it cannot be parsed."""
    if not language.check:
        return None
    finish = await finish_once(
        execute, Invocation(language, (language.check,), files, is_build=True), language.build_limits
    )
    return _compile_error(finish) if isinstance(finish, Finish) and finish.exit_code > 0 else None


async def run_program(
    execute: Execute, language: Language, source: str, stdin: bytes, files: Mapping[str, bytes], limits: Limits
) -> ProgramResult:
    files = source_files(language, source, files)
    command = await build(execute, language, files) if source.strip() else NO_CODE
    finish = command if isinstance(command, Failure) else await finish_once(execute, command, limits, stdin)
    if isinstance(finish, Failure):
        return ProgramResult(finish.status, finish.reason)
    status, reason, stderr = Status.PASSED, "", finish.stderr.decode(errors="replace")
    if finish.exit_code:
        error = await syntax_error(execute, language, files) if language.syntax_error in stderr else None
        status, reason = (error.status, error.reason) if error else (Status.TEST_FAILURE, _exit_reason(finish))
    return ProgramResult(status, reason, finish.exit_code, finish.stdout.decode(errors="replace"), stderr)


async def finish_once(execute: Execute, command: Invocation, limits: Limits, stdin: bytes = b"") -> Finish | Failure:
    """Runs the command to its end within `limits.time`, whatever its exit code."""
    seconds = limits.time + command.language.start_seconds
    cases = Cases(
        inputs=lambda _: stdin,
        seconds=[seconds],
        load_seconds=LOAD_SECONDS,
        total_seconds=seconds,
        limits=limits,
        digest_seconds={0: _HANDLING_SECONDS},
        fetch={0: limits.output + limits.disk + command.size + _STDERR_BYTES + _SPARE_BYTES},
    )
    async with aclosing(execute(replace(command, stderr_bytes=_STDERR_BYTES), cases)) as outcomes:
        outcome = [outcome async for outcome in outcomes][-1]
    if isinstance(outcome, Failure):
        check_started(command, outcome)
        return outcome._replace(case=None)
    try:
        return Finish.from_outcome(outcome)
    except ValueError:
        return Failure(Status.POLICY_VIOLATION, "wrote to the grader's channel", None)


def check_started(command: Invocation, failure: Failure) -> None:
    """Until a job has loaded, none of the program has run. So a failure until then is the toolchain's."""
    if not failure.loaded:
        raise InfraFault(f"{command.language.title} could not start in the box: {failure.reason}")


def _compile_error(finish: Finish) -> Failure:
    message = (finish.stderr + finish.stdout).decode(errors="replace").strip()
    lines: Sequence[str] = message.splitlines()
    # Warnings, and the chain of templates or includes, may come before the first error.
    first = next((place for place, line in enumerate(lines) if "error" in line.lower()), 0)
    message = "\n".join(lines[first:] if len(message) > _REASON_LENGTH else lines)
    fallback = f"the build {_exit_reason(finish)}" if finish.exit_code else "the build made no program"
    reason = printable(shorten(message, _REASON_LENGTH), keep="\n\t") or fallback
    return Failure(Status.COMPILE_ERROR, reason, None, loaded=False)


def _exit_reason(finish: Finish) -> str:
    code, message = finish.exit_code, " ".join(finish.stderr[:2000].decode(errors="replace").split())
    how = f"exited with code {code}" if code > 0 else f"crashed, or was ended by signal {-code}"
    return printable(shorten(f"{how}: {message}", 500)) if message else how
