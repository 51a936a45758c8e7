"""Chooses the cap on a reply's tokens.

Evalplane sends a cap of its own only where a budget, a token rate or the API needs one. That cap never decides a
verdict: a reply that it cuts off is asked for again with more room, until the user's or the server's limit is reached.
"""

import re
from collections import deque
from dataclasses import dataclass, field

from evalplane.control_plane.store.ledger import OutputRange
from evalplane.domain.models import Api, Reply
from evalplane.executor.gateway.faults import Fault

_MAX_CAP = 1 << 20
_MESSAGES_CAP = 128_000  # The Messages API requires a cap. A lower limit is learned from the first refusal.
_BEFORE_ANY_REPLY = OutputRange(minimum=256, usual=32_768, maximum=32_768)
_MIN_USUAL, _MIN_MAXIMUM = 512, 4096
_GROWTH = 4
_CHARACTERS_PER_TOKEN = 3
_OUTPUT_LIMIT = re.compile(r"> (\d{1,9}), which is the maximum")
_CONTEXT_LIMIT = re.compile(r"(\d{1,9}) \+ \d+ > (\d{1,9})")


def output_tokens(reply: Reply) -> int:
    """An estimate, if the endpoint reported no usage."""
    if reply.usage:
        return reply.usage.output_tokens
    texts = [reply.content, reply.reasoning, *(call.arguments for call in reply.tool_calls)]
    return sum(len(text or "") for text in texts) // _CHARACTERS_PER_TOKEN


@dataclass
class ReplyLengths:
    """One model's recent reply lengths and known limits. Caps follow these lengths, so that one call's reservation
    leaves room for others."""

    recent: deque[int] = field(default_factory=lambda: deque(maxlen=100))
    min_cap: int = 0  # The endpoint has refused a lower cap.
    max_cap: int = _MAX_CAP  # as the endpoint stated it
    max_uncapped: int | None = None  # a known upper bound on the endpoint's own limit for a reply

    @property
    def expected(self) -> OutputRange:
        if not self.recent:
            return _BEFORE_ANY_REPLY
        lengths = sorted(self.recent)
        return OutputRange(
            minimum=max(_BEFORE_ANY_REPLY.minimum, lengths[len(lengths) // 2]),
            usual=max(_MIN_USUAL, 2 * lengths[len(lengths) * 9 // 10]),
            maximum=max(_MIN_MAXIMUM, _GROWTH * lengths[-1]),
        )


class OutputCap:
    """The cap for one request. `limit` comes from the user or an outside agent. The user's is sent unchanged."""

    def __init__(self, lengths: ReplyLengths, limit: int | None, *, is_fixed: bool, thinking_budget: int = 0) -> None:
        self._lengths, self._limit, self._is_fixed = lengths, limit, is_fixed
        self._too_small = thinking_budget  # Anthropic refuses a cap that is not above it.
        self._too_large = _MAX_CAP + 1  # the lowest cap that was refused for this request
        self._server_limit_is_below: int | None = None
        self._next: int | None = None
        self._cut_length = 0

    @property
    def wanted(self) -> OutputRange:
        if self._is_fixed and self._limit:
            return OutputRange(self._limit, self._limit, self._limit)
        minimum, usual, maximum = self._lengths.expected
        if self._next:
            usual = maximum = self._next
        elif self._max_uncapped and 2 * maximum > self._max_uncapped:
            maximum = self._max_uncapped  # At this size no cap is sent. A slightly lower one would be refused.
        floor = max(self._next_worth_asking, self._lengths.min_cap)
        maximum = min(max(maximum, floor), self._max_cap, self._max_uncapped or _MAX_CAP)
        minimum = min(max(minimum, floor), maximum)
        return OutputRange(minimum, min(max(usual, minimum), maximum), maximum)

    def to_send(self, granted: int | None, api: Api) -> int | None:
        """`granted` is what the ledger has reserved, or None where nothing limits tokens."""
        if self._is_fixed or not (granted or self._limit or api == "messages"):
            return self._limit
        cap = granted or min(self._next or self._limit or _MESSAGES_CAP, self._max_cap)
        is_bounded = api != "messages" and self._max_uncapped is not None and cap >= self._max_uncapped
        return None if is_bounded else cap

    def grow_if_cut_off(self, cap: int | None, reply: Reply, input_tokens: int) -> bool:
        """Whether this cap cut the reply off, so that it should be asked for again."""
        length = output_tokens(reply)
        self._lengths.recent.append(length)
        if cap is None and self._server_limit_is_below:
            # A shorter prompt may leave more of the context for its reply.
            bound = self._server_limit_is_below + input_tokens
            self._lengths.max_uncapped = min(bound, self._lengths.max_uncapped or bound)
        if cap is None or cap == self._limit or reply.finish_reason not in ("length", "max_tokens"):
            return False
        # A reply that ends well short of the cap, or where the last one did, has met a limit of the server's.
        if length < 0.9 * cap if reply.usage else 0 < length <= 1.1 * self._cut_length:
            return False
        self._too_small, self._cut_length = cap, length
        self._next = min(_GROWTH * cap, self._max_cap)
        return self._next >= self._next_worth_asking

    def change_if_refused(self, cap: int | None, fault: Fault, api: Api) -> bool:
        """Whether the endpoint refused this cap, and there is another way to ask."""
        if cap is None or self._is_fixed:
            return False
        if fault.is_cap_too_low and cap < self._max_cap:
            self._too_small, self._next = cap, min(2 * cap, self._max_cap)
            self._lengths.min_cap = max(self._lengths.min_cap, self._next)
            return True
        if not fault.is_cap_too_high:
            return False
        if api != "messages" and fault.cause == "rejected":
            # The endpoint's own limit is below the reservation, so the budget holds without a cap.
            self._server_limit_is_below = self._next = cap
            return True
        self._too_large, self._next = cap, (self._too_small + cap) // 2
        stated = _OUTPUT_LIMIT.search(str(fault))
        if stated:
            self._lengths.max_cap = max(1, int(stated[1]))
            self._next = self._max_cap
        elif stated := _CONTEXT_LIMIT.search(str(fault)):
            self._too_large = min(int(stated[2]) - int(stated[1]) + 1, cap)
            self._next = self._max_cap
        return self._next >= self._next_worth_asking

    @property
    def _max_cap(self) -> int:
        return min(self._limit or _MAX_CAP, self._lengths.max_cap, self._too_large - 1)

    @property
    def _max_uncapped(self) -> int | None:
        return min(filter(None, (self._server_limit_is_below, self._lengths.max_uncapped)), default=None)

    @property
    def _next_worth_asking(self) -> int:
        return self._too_small + max(self._too_small // 8, 64)
