"""Runs a program with no tests, and reports as SandboxFusion does."""

import base64
import glob
import json
import signal
from contextlib import aclosing

from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.programs import INLINE_BYTES, Cases, Failure, Finish, Invocation, Outcome, Program
from evalplane.domain.run_code import CommandResult, RunCodeRequest, RunCodeResponse
from evalplane.domain.runtimes import Language
from evalplane.domain.text import size_text
from evalplane.grading import builds
from evalplane.grading.context import Context
from evalplane.sandbox.runner import TRIES_WHEN_KILLED

MAX_OUTPUT_BYTES = 16 << 20

_HARNESS = Program("from standalone.harness.whole_program import run", "run")
# For names and for writing the files, which is not the program's time.
_SPARE_BYTES, _HANDLED_BYTES_PER_SECOND = 1 << 20, 5e6


async def run_once(request: RunCodeRequest, ctx: Context) -> RunCodeResponse:
    files = {path: content for path, content in request.files.items() if content is not None}
    language = ctx.runtime.find(None)
    if language:
        return await _build_and_run(request, language, {path: base64.b64decode(files[path]) for path in files}, ctx)
    arguments = request.code, request.stdin or "", files, request.fetch_files, MAX_OUTPUT_BYTES
    given, seconds = "\n".join(map(json.dumps, arguments)).encode(), request.run_timeout
    cases = Cases(
        inputs=lambda _: given,
        seconds=[seconds + len(given) / _HANDLED_BYTES_PER_SECOND],
        load_seconds=10.0,
        total_seconds=seconds + len(given) / _HANDLED_BYTES_PER_SECOND + 1,
        limits=ctx.limits.model_copy(update={"processes": ctx.limits.processes + 1}),  # The one that waits is ours.
        fetch={0: MAX_OUTPUT_BYTES + _SPARE_BYTES + INLINE_BYTES},
    )
    for _ in range(TRIES_WHEN_KILLED):
        async with aclosing(ctx.execute(_HARNESS, cases)) as outcomes:
            response = _response([outcome async for outcome in outcomes][-1], seconds)
        if response.message or not response.run_result or response.run_result.return_code != -signal.SIGKILL:
            break
    return response


async def _build_and_run(
    request: RunCodeRequest, language: Language, given: dict[str, bytes], ctx: Context
) -> RunCodeResponse:
    files, compile_result = builds.source_files(language, request.code, given), None
    if language.build:
        seconds = min(request.compile_timeout or language.build_limits.time, language.build_limits.time)
        command = Invocation(language, language.build, files, is_build=True, collect=language.built)
        built = await builds.finish_once(
            ctx.execute, command, language.build_limits.model_copy(update={"time": seconds})
        )
        compile_result = _command_result(built, seconds)
        if isinstance(built, Failure) or built.exit_code:
            return RunCodeResponse(status="Failed", compile_result=compile_result, run_result=None)
        files |= built.files
    command = Invocation(language, (language.run,), files, collect=[glob.escape(path) for path in request.fetch_files])
    limits = ctx.limits.model_copy(update={"output": MAX_OUTPUT_BYTES})
    ran = await builds.finish_once(ctx.execute, command, limits, (request.stdin or "").encode("utf-8", "surrogatepass"))
    run_result = _command_result(ran, request.run_timeout)
    fetched = {} if isinstance(ran, Failure) else ran.files
    return RunCodeResponse(
        status="Success" if run_result.return_code == 0 else "Failed",
        message=run_result.stderr if isinstance(ran, Failure) else "",
        compile_result=compile_result,
        run_result=run_result,
        files={path: base64.b64encode(content).decode() for path, content in fetched.items()},
    )


def _command_result(finish: Finish | Failure, seconds: float) -> CommandResult:
    if isinstance(finish, Finish):
        stdout, stderr = finish.stdout.decode(errors="replace"), finish.stderr.decode(errors="replace")
        return CommandResult(
            status="Finished", execution_time=finish.seconds, return_code=finish.exit_code, stdout=stdout, stderr=stderr
        )
    if finish.status is Status.TIMEOUT:
        return CommandResult(status="TimeLimitExceeded", execution_time=seconds, return_code=None)
    return CommandResult(status="Finished", execution_time=0.0, return_code=-signal.SIGKILL, stderr=finish.reason)


def _response(outcome: Outcome, seconds: float) -> RunCodeResponse:
    too_slow = CommandResult(status="TimeLimitExceeded", execution_time=seconds, return_code=None)
    if isinstance(outcome, Failure):
        if not outcome.loaded:
            raise InfraFault(f"the program's parent did not start: {outcome.reason}")
        if outcome.status is Status.TIMEOUT:
            return RunCodeResponse(status="Failed", run_result=too_slow)
        return _ended(outcome.reason)
    try:
        code, printed, complained, files, spent = outcome.value()
        size = len(printed) + len(complained) + sum(map(len, files.values()))
        result = CommandResult(
            status="Finished",
            execution_time=spent,
            return_code=code,
            stdout=printed.decode(errors="replace"),
            stderr=complained.decode(errors="replace"),
        )
        fetched = {str(path): base64.b64encode(content).decode() for path, content in files.items()}
    except (ValueError, TypeError, AttributeError):
        return _ended("wrote to the grader's channel")
    if size > MAX_OUTPUT_BYTES:
        return _ended(f"over the output limit of {size_text(MAX_OUTPUT_BYTES)}")
    if spent > seconds:
        return RunCodeResponse(status="Failed", run_result=too_slow)
    return RunCodeResponse(status="Failed" if code else "Success", run_result=result, files=fetched)


def _ended(reason: str) -> RunCodeResponse:
    result = CommandResult(status="Finished", execution_time=0.0, return_code=-signal.SIGKILL, stderr=reason)
    return RunCodeResponse(status="Failed", message=reason, run_result=result)
