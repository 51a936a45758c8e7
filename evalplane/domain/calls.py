"""A run's ledger of model calls, in the form in which it moves between stores, bundles and runs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, NamedTuple

from pydantic import Field

from evalplane.domain.agents import SOLVER, RoleName
from evalplane.domain.base import Frozen, optional
from evalplane.domain.trials import Answer

_MAX_TOKENS = (1 << 31) - 1

Tokens = Annotated[int, Field(ge=0, le=_MAX_TOKENS)]
Surcharge = Annotated[int, Field(gt=-(1 << 48), lt=1 << 48)]


class CallRow(Frozen):
    """A line of `calls.jsonl`: a request to a model, whatever came of it."""

    task_id: str
    sample: int
    role: RoleName = optional(SOLVER, "Whose prices apply.")
    outcome: str
    input_tokens: Tokens
    output_tokens: Tokens
    is_reserved: bool = Field(description="It reported no usage, so its worst case is counted.")
    surcharge_input_tokens: Surcharge = optional(0, "What cache writes and tiers add, in tokens at the standard price.")
    surcharge_output_tokens: Surcharge = optional(0)


class CallHistory(NamedTuple):
    """The calls that were made for a run's answers before the run was in this store."""

    rows: Callable[[], Iterable[CallRow]]
    reported_model: str | None


def calls_in_answer(task_id: str, sample: int, answer: Answer) -> Iterator[CallRow]:
    """Rebuilds ledger rows from the calls that an answer records, for sources with no ledger, such as a run folder."""
    for call in answer.calls:
        usage = {name: max(0, min(_MAX_TOKENS, tokens)) for name, tokens in call.reply.usage or ()}
        tokens = {"input_tokens": 0, "output_tokens": 0} | usage
        yield CallRow.model_validate(
            {"task_id": task_id, "sample": sample, "outcome": "ok", "is_reserved": False, **tokens}
        )
