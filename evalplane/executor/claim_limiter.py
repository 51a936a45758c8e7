"""The attempts that one process holds, whatever their runs. If it dies they all count a loss, so a trial with
several losses is given less and less company."""

import asyncio
import math
import time
from collections.abc import Iterable, Sequence

from evalplane.control_plane.store.leases import Lease
from evalplane.domain.failures import max_company

# What is finished and not yet committed counts too, so this also bounds memory while the store is away.
_MAX_ATTEMPTS = 16_384
_RIGHT_OF_WAY_SECONDS = 1.0


class ClaimLimiter:
    def __init__(self) -> None:
        self.claiming = asyncio.Lock()
        self._tokens: set[int] = set()
        self._wary: dict[int, float] = {}
        self._right_of_way: tuple[object, float] = None, 0.0

    def room_for(self, asker: object, losses: Sequence[int]) -> int:
        """How many of these trials fit, in order. Others make way for one that is waiting for the room to empty."""
        holder, until = self._right_of_way
        if holder is not asker and time.monotonic() < until:
            return 0
        most = min([_MAX_ATTEMPTS, *self._wary.values()])
        self._right_of_way = None, 0.0
        for place, lost in enumerate(losses):
            most = min(most, own := max_company(lost))
            size = len(self._tokens) + place + 1
            if size > most:
                if size > own:
                    self._right_of_way = asker, time.monotonic() + _RIGHT_OF_WAY_SECONDS
                return place
        return len(losses)

    def enter(self, leases: Iterable[Lease]) -> None:
        for lease in leases:
            self._tokens.add(lease.token)
            company = max_company(lease.losses)
            if company < math.inf:
                self._wary[lease.token] = company

    def leave(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._tokens.discard(token)
            self._wary.pop(token, None)
