"""An outside agent: any command in the box, whose only way to the model is the attempt's proxy."""

import asyncio
import secrets
import time

from evalplane.domain.agents import AgentInput, AgentSpec
from evalplane.domain.boxes import Box, BoxFileError, Egress, ExecResult
from evalplane.domain.errors import InfraFault
from evalplane.domain.traces import content_text
from evalplane.executor.agents.record import TraceRecorder
from evalplane.executor.gateway.trial_model import TrialModel
from evalplane.executor.proxy.model import ModelProxy

_SETUP_SECONDS = 900.0
_OUTPUT_BYTES = 16 << 10
_TICK_SECONDS = 0.1


async def install(spec: AgentSpec, box: Box) -> None:
    """Runs the agent's setup command with egress open. The caller must restrict egress again."""
    if spec.setup:
        await box.set_egress(Egress(mode="open"))
        variables = {"EVALPLANE_AGENT_HOME": await _home(box)}
        done = await box.exec(spec.setup, timeout=_SETUP_SECONDS, environment=variables, max_output=_OUTPUT_BYTES)
        if done.exit_code:
            raise InfraFault(f"set-up: the agent could not be installed ({_ending(done)})\n{_output(done)}")


async def act(spec: AgentSpec, model: TrialModel, brief: AgentInput, box: Box, record: TraceRecorder) -> None:
    home, turns = await _home(box), record.turns
    state = f"{home}-{secrets.token_hex(4)}"
    prompt = "\n\n".join(content_text(message.get("content")) for message in brief.messages)
    try:
        await box.write(f"{state}/prompt.txt", prompt.encode(errors="replace"), user=brief.user)
    except BoxFileError as error:
        raise InfraFault(f"set-up: {error}") from None
    async with ModelProxy(model, record) as proxy:
        url = f"http://127.0.0.1:{await box.forward(proxy.socket_path)}"
        variables = {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": proxy.secret,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": proxy.secret,
            "EVALPLANE_MODEL": model.name,
            "EVALPLANE_PROMPT_FILE": f"{state}/prompt.txt",
            "EVALPLANE_AGENT_HOME": home,
            "EVALPLANE_AGENT_STATE": state,
        }
        command = f'exec < "$EVALPLANE_PROMPT_FILE"\n{spec.command}'
        process = await box.spawn(command, user=brief.user, environment=variables, max_output=_OUTPUT_BYTES)
        ended = asyncio.create_task(process.wait())
        try:
            await _watch(ended, proxy, record)
            if not ended.done():
                await process.kill()
            done = await ended
        finally:
            ended.cancel()
    record.output = _output(done)
    if proxy.fault:
        raise proxy.fault
    if record.turns == turns and (proxy.rejections or (done.exit_code and not record.ending)):
        raise InfraFault(f"agent: it failed before it got any reply ({_ending(done)})\n{record.output}")
    if done.exit_code:
        record.end(_ending(done), "agent_failed")
    record.end("done")


async def _home(box: Box) -> str:
    """The agent's install folder. It is outside the task's folder, which a verifier may inspect."""
    found = await box.exec('printf %s "${TMPDIR:-/tmp}"', max_output=1024)
    return f"{found.stdout.decode(errors='replace') or '/tmp'}/evalplane-agent"


async def _watch(ended: asyncio.Task[ExecResult], proxy: ModelProxy, record: TraceRecorder) -> None:
    """Counts the agent's time until it ends. The clock pauses during model calls, whose latency the proxy adds."""
    while not (ended.done() or proxy.fault or (record.ending and not proxy.calls_under_way)):
        started, was_waiting = time.monotonic(), proxy.calls_under_way
        await asyncio.wait([ended], timeout=_TICK_SECONDS)
        record.seconds += 0 if was_waiting else time.monotonic() - started
        if record.seconds_left <= 0:
            record.end_at("out_of_time")


def _ending(done: ExecResult) -> str:
    return "out of time" if done.timed_out else "out of memory" if done.out_of_memory else f"exit code {done.exit_code}"


def _output(done: ExecResult) -> str:
    return (done.stdout + done.stderr).decode(errors="replace").strip()
