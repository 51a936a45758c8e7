"""Decides whether an agent is to blame for a box that ended under it. Runs and trainers' boxes share this rule."""

from collections.abc import Awaitable, Callable, Iterable

from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import BoxLost, InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.trials import Verdict
from evalplane.grading.agents.controls import BROKE_GRADING

LOST_ONCE = "a box was lost, and not again when the agent's actions were repeated: "

# Solves and grades the trial again in fresh boxes, without calling a model.
Repeat = Callable[[], Awaitable[object]]


def out_of_memory_verdict(error: BoxOutOfMemory, reward_names: Iterable[str]) -> Verdict:
    return Verdict(status=Status.OOM, reason=str(error), rewards=dict.fromkeys(reward_names, 0.0))


async def lost_box_verdict(
    loss: BoxLost, reward_names: Iterable[str], with_actions: Repeat, without_actions: Repeat, *, is_last_try: bool
) -> Verdict:
    """Raises InfraFault unless the agent is to blame.

    It is to blame if its actions lose a fresh box too, or every try lost one, while a box survives an agent that does
    nothing.
    """
    if not isinstance(await _fault_in(with_actions), BoxLost) and not is_last_try:
        raise InfraFault(f"{LOST_ONCE}{loss}")
    fault = await _fault_in(without_actions)
    if fault and fault.retry:
        raise loss
    reason, rewards = f"the agent's work wrecked its box: {loss}", dict.fromkeys(reward_names, 0.0)
    return Verdict(status=Status.TEST_FAILURE, reason=reason, rewards=rewards, notes=(BROKE_GRADING,))


async def _fault_in(repeat: Repeat) -> InfraFault | None:
    try:
        await repeat()
    except BoxOutOfMemory as error:
        return BoxLost(str(error))
    except InfraFault as fault:
        return fault
    return None
