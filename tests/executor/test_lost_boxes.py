"""When an agent is blamed for a lost box."""

import asyncio

import pytest

from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import BoxLost, InfraFault
from evalplane.executor.lost_boxes import lost_box_verdict

LOST, NO_START = BoxLost("it ended"), InfraFault("the box did not start")


def ending_in(fault):
    async def repeat():
        if fault:
            raise fault

    return repeat


@pytest.mark.parametrize(
    ("with_actions", "without_actions", "is_last_try", "is_blamed"),
    [
        (LOST, None, False, True),
        (BoxOutOfMemory("full"), None, False, True),
        (None, None, True, True),
        (None, None, False, False),
        (NO_START, None, False, False),
        (LOST, LOST, True, False),
        (LOST, NO_START, True, False),
    ],
)
def test_an_agent_fails_only_if_an_idle_one_keeps_its_box(with_actions, without_actions, is_last_try, is_blamed):
    deciding = lost_box_verdict(
        LOST, ["solved"], ending_in(with_actions), ending_in(without_actions), is_last_try=is_last_try
    )
    if is_blamed:
        assert asyncio.run(deciding).rewards == {"solved": 0}
    else:
        with pytest.raises(InfraFault, match="it ended"):
            asyncio.run(deciding)
