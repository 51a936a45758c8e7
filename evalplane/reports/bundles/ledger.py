"""Recomputes from rows the figures that the store sums in SQL."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter

from evalplane.domain.agents import SOLVER
from evalplane.domain.calls import CallRow
from evalplane.domain.failures import SETBACK_LIMITS
from evalplane.domain.report import ModelUse, Setbacks
from evalplane.domain.runs import Run, RunSpec
from evalplane.domain.trials import Attempt
from evalplane.reports.bundles.rows import OtherRoles

_TRIAL = attrgetter("task_id", "sample")


def count_setbacks(attempts: Iterable[Attempt], was_judged: Callable[[str, int], bool]) -> Setbacks:
    by_outcome: Counter[str] = Counter()
    retries = recovered = 0
    for trial, own in groupby(attempts, _TRIAL):
        outcomes = [attempt.outcome or "" for attempt in own]
        setbacks = [outcome for outcome in outcomes if outcome in SETBACK_LIMITS]
        if setbacks:
            by_outcome.update(setbacks)
            retries += len(setbacks) - (outcomes[-1] in SETBACK_LIMITS)
            recovered += was_judged(*trial)
    return Setbacks(by_outcome=dict(sorted(by_outcome.items())), retries=retries, recovered=recovered)


def sum_model_use(
    calls: Iterable[CallRow], reported_model: str | None, run: Run, others: OtherRoles
) -> ModelUse | None:
    outcomes: Counter[str] = Counter()
    priced: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    input_tokens = output_tokens = trials = at_once = answered = retries = reserved = 0
    for _, own in groupby(calls, _TRIAL):
        sent = []
        for call in own:
            input_tokens += call.input_tokens
            output_tokens += call.output_tokens
            priced[call.role][0] += call.input_tokens + call.surcharge_input_tokens
            priced[call.role][1] += call.output_tokens + call.surcharge_output_tokens
            if call.outcome != "unsent":
                sent.append(call.outcome)
                reserved += call.is_reserved
        outcomes.update(sent)
        trials, at_once, answered = (
            trials + bool(sent),
            at_once + (sent[:1] == ["ok"]),
            answered + (sent[-1:] == ["ok"]),
        )
        retries += sum(outcome != "ok" for outcome in sent[:-1])
    if not trials:
        return None
    return ModelUse(
        reported_model=reported_model,
        calls=outcomes.total(),
        first_attempt_success=at_once / trials,
        final_success=answered / trials,
        retries_per_trial=retries / trials,
        faults={outcome: number for outcome, number in sorted(outcomes.items()) if outcome != "ok"},
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        calls_charged_as_reserved=reserved,
        cost=_cost(priced, run.spec, others),
        paid_by=run.manifest.solver.paid_by,
    )


def _cost(tokens: dict[str, list[int]], spec: RunSpec, others: OtherRoles) -> float | None:
    if others == OtherRoles():
        return spec.compute_cost(tokens)
    given, made = tokens[SOLVER]
    own = spec.budget.compute_cost(given - others.input_tokens, made - others.output_tokens)
    return None if own is None and others.cost is None else (own or 0) + (others.cost or 0)
