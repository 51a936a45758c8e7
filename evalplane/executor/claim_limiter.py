"""Limits how many attempts one process holds, across all runs.

If the process dies, each of its trials counts a loss. The more losses a trial has, the fewer attempts may share its
process.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Sequence

from evalplane.control_plane.store.leases import Lease
from evalplane.domain.failures import max_company

# Finished but uncommitted attempts count too, so this also bounds memory during a storage outage.
_MAX_ATTEMPTS = 16_384
_RIGHT_OF_WAY_SECONDS = 1.0


class ClaimLimiter:
    def __init__(self) -> None:
        self.claiming = asyncio.Lock()
        self._tokens: set[int] = set()
        self._wary: dict[int, float] = {}
        self._right_of_way: tuple[object, float] = None, 0.0

    def room_for(self, asker: object, losses: Sequence[int]) -> int:
        """How many of these trials may be claimed, in order. While a trial waits for the process to hold fewer
        attempts, other callers get none."""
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
