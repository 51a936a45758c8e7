"""Tries a tier with a known program before any work, and fails closed."""

import os
import platform
import socket
from contextlib import aclosing

from evalplane import __version__
from evalplane.domain.errors import InfraFault, StopRun
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Program, pack_inputs
from evalplane.domain.trials import WorkerFacts
from evalplane.executor.host import process_identity
from evalplane.executor.sandbox.pool import Boxes
from evalplane.executor.sandbox.runner import Killed, Usage

_WITNESS = """
import os
def look_around():
    with open("/proc/self/status") as file:
        status = dict(line.split(":", 1) for line in file)
    return {
        "processes": " ".join(name for name in os.listdir("/proc") if name.isdigit()),
        "capabilities": str(int(status["CapPrm"], 16) | int(status["CapBnd"], 16)),
        "no_new_privileges": status["NoNewPrivs"].strip(),
        "seccomp_mode": status["Seccomp"].strip(),
        "root": "read-only" if os.statvfs("/").f_flag & os.ST_RDONLY else "writable",
        "network_namespace": os.readlink("/proc/self/ns/net"),
    }
"""
_EXPECTED = {
    "processes": "1",
    "capabilities": "0",
    "no_new_privileges": "1",
    "seccomp_mode": "2",
    "root": "read-only",
    "network": "private",
}


def facts_without_boxes() -> WorkerFacts:
    return WorkerFacts(
        host=socket.gethostname(),
        process=process_identity(),
        version=__version__,
        kernel=platform.release(),
        machine=platform.machine(),
        tier=None,
        proof={},
        enforced_by={},
    )


async def prove(boxes: Boxes, limits: Limits) -> WorkerFacts:
    """The run's own limits apply, so that one that this host cannot set is found now."""
    pool = boxes.pool
    cases = Cases(pack_inputs([[]]), [30.0], 30.0, 30.0, limits)
    try:
        async with boxes.runner(0) as runner:
            async with aclosing(runner.execute(Program(_WITNESS, "look_around"), cases, Usage())) as batches:
                outcome = [outcome async for batch in batches for outcome in batch][-1]
            counts_processes = runner.abilities["process_rlimit"]
    except (InfraFault, Killed) as error:
        raise StopRun(f"the {pool.tier.name} sandbox cannot start: {error}. {pool.tier.cure(str(error))}") from error
    if isinstance(outcome, Failure):
        raise StopRun(f"the {pool.tier.name} sandbox fails a known-good program: {outcome.reason}")
    proof = outcome.value()
    is_shared = proof.pop("network_namespace") == os.readlink("/proc/self/ns/net")
    proof["network"] = "shared" if is_shared else "private"
    if proof != _EXPECTED:
        raise StopRun(f"the {pool.tier.name} sandbox does not isolate: a program inside it saw {proof}")
    proof |= await pool.tier.attest(proof)
    enforced_by = {
        "time": "meter",
        "memory": "rlimit, meter",
        "processes": "rlimit, meter" if counts_processes else "meter",
        "disk": "tmpfs",
        "output": "meter",
    }
    return facts_without_boxes().model_copy(update={"tier": pool.tier.name, "proof": proof, "enforced_by": enforced_by})
