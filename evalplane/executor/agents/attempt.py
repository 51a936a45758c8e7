"""One attempt at an agent's task. If grading needs the solver's live box, the attempt both solves and grades."""

import asyncio
from collections import defaultdict, deque
from dataclasses import replace

from evalplane.control_plane.store import setbacks
from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import BoxLost, DamagedArtifact, InfraFault
from evalplane.domain.failures import Setback, Status, is_spent
from evalplane.domain.interface import Grader, Solver
from evalplane.domain.runs import SolverSpec
from evalplane.domain.trials import Answer, Verdict
from evalplane.executor.agents.replies import Replies
from evalplane.executor.agents.workshop import Site, Workshop
from evalplane.executor.context import AttemptContext
from evalplane.executor.products import NewVerdict, fault_verdict
from evalplane.grading.agents.base import BROKE_GRADING
from evalplane.grading.registry import load_taskset

_LOST_ONCE = "a box was lost, and not again when the agent's actions were repeated: "


async def in_a_workshop(
    site: Site, ctx: AttemptContext, solver: Solver, grader: Grader, stored: Answer | None
) -> Answer | NewVerdict:
    """Runs the attempt in a new workshop. Solving is skipped if there is a `stored` answer."""
    ctx.own_workshop = workshop = Workshop(site, ctx.lease, ctx.task.id)
    try:
        return await _solve_or_grade(site, workshop, ctx, solver, grader, stored)
    except InfraFault as fault:
        fault.args = (workshop.redacted(str(fault)),)
        raise
    finally:
        await workshop.close()


async def _solve_or_grade(
    site: Site, workshop: Workshop, ctx: AttemptContext, solver: Solver, grader: Grader, stored: Answer | None
) -> Answer | NewVerdict:
    """A fault that ends the trial is committed as its verdict, so that what the agents did stays on record."""
    answer, is_solving, nothing = stored, stored is None, dict.fromkeys(ctx.manifest.rewards, 0.0)
    try:
        if answer is None:
            answer = workshop.completed(await solver.solve(ctx.task, ctx))
            if grader.needs != "live_box":
                return answer
        verdict = await grader.grade(ctx.task, answer, ctx)
    except BoxOutOfMemory as error:
        verdict = Verdict(status=Status.OOM, reason=str(error), rewards=nothing)
    except InfraFault as fault:
        if isinstance(fault, BoxLost) and fault.retry:
            await workshop.close()
            await _check_agent_ended_box(fault, site, ctx, solver, grader, stored, workshop.replies)
            reason = f"the agent's work wrecked its box: {fault}"
            verdict = Verdict(status=Status.TEST_FAILURE, reason=reason, rewards=nothing, notes=(BROKE_GRADING,))
        elif fault.retry or isinstance(fault, DamagedArtifact):
            raise
        else:
            verdict = fault_verdict(fault)
    is_recorded = verdict.status.is_capability and (is_solving or grader.needs == "model")
    answer = answer or workshop.completed(Answer(text=None, code="", unfinished=True, by_person=bool(ctx.person)))
    verdict = workshop.completed(verdict.model_copy(update={"recorded": is_recorded or verdict.recorded}))
    return NewVerdict(ctx.lease.token, verdict, answer=answer if is_solving else None)


async def _check_agent_ended_box(
    loss: BoxLost,
    site: Site,
    ctx: AttemptContext,
    solver: Solver,
    grader: Grader,
    stored: Answer | None,
    replies: Replies,
) -> None:
    """Raises InfraFault unless the agent is to blame for the lost box.

    The agent is to blame if replaying its actions loses a fresh box too, or every attempt lost one, while a box
    survives an agent that does nothing.
    """
    if not isinstance(await _repeat(site, ctx, solver, grader, stored, replies), BoxLost):
        database, trial = site.storage.database, ctx.lease.trial
        earlier = await asyncio.to_thread(setbacks.count_faults, database, site.run.id, trial, _LOST_ONCE)
        if not is_spent(Setback.FAULT, earlier + 1):
            raise InfraFault(f"{_LOST_ONCE}{loss}")
    nop = load_taskset(ctx.manifest.taskset, ctx.manifest.options).solver(SolverSpec(kind="nop"))
    fault = await _repeat(site, ctx, nop, grader, None, defaultdict(deque))
    if fault and fault.retry:
        raise loss


async def _repeat(
    site: Site, ctx: AttemptContext, solver: Solver, grader: Grader, stored: Answer | None, replies: Replies
) -> InfraFault | None:
    """Replays the attempt in fresh boxes without calling the model. Returns only the fault that ended it, if any."""
    workshop = Workshop(site, ctx.lease, ctx.task.id, replies)
    ctx = replace(ctx, own_workshop=workshop)
    try:
        answer = stored or workshop.completed(await solver.solve(ctx.task, ctx))
        await grader.grade(ctx.task, answer, ctx)
    except BoxOutOfMemory as error:
        return BoxLost(str(error))
    except InfraFault as fault:
        return fault
    finally:
        await workshop.close()
    return None
