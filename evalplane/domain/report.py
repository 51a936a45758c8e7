"""The shape of `report.json`, and the sums for each task from which every score and comparison follows."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field

from evalplane.domain.base import Frozen, optional
from evalplane.domain.failures import Status, Validity, validity
from evalplane.domain.models import Flag

MEAN = "mean"  # The only metric in the reward's own units. The others, pass@k and pass^k, are fractions.

# The interval lies above or below the stop rule's threshold, or is as narrow as the rule asks.
StopFinding = Literal["above", "below", "narrow", "undecided"]


class Estimate(Frozen):
    value: float = Field(description="Trials without a verdict count as failures here.")
    low: float
    high: float
    value_if_missing_pass: float = Field(description="Equals `value` in a valid run.")


class ModelUse(Frozen):
    """Over the trials that made a call. Every call counts, failed ones too."""

    reported_model: str | None
    calls: int
    first_attempt_success: float
    final_success: float
    retries_per_trial: float
    faults: dict[str, int]
    input_tokens: int
    output_tokens: int
    calls_charged_as_reserved: int = Field(description="They reported no usage, so their worst case is counted.")
    cost: float | None
    paid_by: str | None = optional(None, "The run that made and paid for the answers' calls. `cost` leaves them out.")


class Setbacks(Frozen):
    """Attempts that ended in a fault or were lost. One that a stopped command gave back is not counted."""

    by_outcome: dict[str, int] = {}
    retries: int = Field(default=0, description="Those that another attempt followed.")
    recovered: int = Field(default=0, description="Trials that had one, and a capability verdict in the end.")


class Percentiles(Frozen):
    """By nearest rank, of values rounded to three digits."""

    count: int
    p50: float
    p90: float
    p99: float
    max: float


class Reliability(Frozen):
    """How the machinery did. Shares are of the trials that have a capability verdict or an `infra_error`, and null
    while there is none. Retries within an attempt, tokens and cost are in the report's `model`."""

    first_attempt_success: float | None = Field(description="Null too where the attempts are not known.")
    final_success: float | None
    retries_per_trial: float | None
    setbacks: Setbacks | None = Field(description="Null where the attempts are not known.")
    infra_errors: dict[str, int] = Field(description="Trials by cause, the commonest first.")
    cut_off: int = Field(description="Replies that ran into a limit on tokens.")
    model_latency: Percentiles | None = Field(description="Seconds for each reply that a trial kept.")
    grading_cpu: Percentiles | None = Field(description="Seconds of CPU for each program that this run graded.")
    recorded: int = Field(description="Verdicts that needed a judge or a live box, and cannot be replayed.")
    shared_process: int = optional(0, "Verdicts of tests that ran in the program's own process.")


class Group(Frozen):
    tasks: int
    metrics: dict[str, Estimate] = Field(description="Of the headline reward, by metric.")


class Note(Frozen):
    """What a reader of the score should know about some tasks, or about some of their trials."""

    kind: str
    text: str
    tasks: list[str]
    samples: dict[str, list[int]] = Field(default={}, description="By task. Empty if the note is about whole tasks.")


class StopDecision(Frozen):
    """What a run's stop rule found. Figures are fractions."""

    finding: StopFinding
    draws: int = Field(description="The trials that the test took, in their random order.")
    baseline: str | None = Field(description="The id of the run that this one is compared with.")
    estimate: Estimate | None = Field(
        description="The difference from the baseline, or else the score. Null for rewards beyond 0 to 1."
    )
    threshold: float | None
    width: float | None
    passes_gate: bool | None = Field(description="Null without a gate, and until the test is over.")


class Report(Frozen):
    format_version: Literal[1] = 1
    run_id: str
    manifest_digest: str
    taskset: str
    dataset_version: str
    labels: dict[str, str]
    validity: Validity
    subset: bool
    tasks: int
    taskset_tasks: int
    trials: int
    pending: int
    cached: int
    counts: dict[Status, int] = Field(description="Only the statuses that occur.")
    metrics: dict[str, dict[str, Estimate]] = Field(
        description="By reward, then pass@k, after `mean` for a reward that is not just 0 or 1. Empty when invalid."
    )
    interval_method: str
    flags: dict[Flag, int] = Field(description="Replies that were cut off, empty or refused.")
    warnings: list[str]
    model: ModelUse | None
    first_infra_error: str | None
    damage: str | None
    options: dict[str, Any] = Field(default={}, description="The taskset's own, such as filters.")
    qualifiers: list[str] = Field(default=[], description="What has to be quoted with the score.")
    breakdown: dict[str, dict[str, Group]] = Field(default={}, description="By view, then value. Empty when invalid.")
    notes: list[Note] = []
    pass_all: dict[str, dict[str, Estimate]] = Field(default={}, description="By reward, then pass^k for k over 1.")
    mean_rewards: dict[str, Estimate] = Field(default={}, description="Empty when invalid.")
    measures: dict[str, float] = Field(
        default={}, description="The mean of each further figure of the verdicts, over those that have it."
    )
    reliability: Reliability | None = None
    decision: StopDecision | None = optional(None, "Only for a run with a stop rule.")
    sandbox_seconds: float = optional(0.0, "The time in rented sandboxes, summed over them.")

    @property
    def cut_off(self) -> int:
        return self.flags.get("cut_off", 0)

    @property
    def only_generated(self) -> bool:
        """Whether the run stored its answers without grading them, and has an answer for every trial."""
        return self.counts.get(Status.UNGRADED) == self.trials and not self.damage

    @property
    def headline(self) -> tuple[str, str, Estimate] | None:
        """The reward, the metric and the score to quote. An invalid run has none."""
        if not self.metrics:
            return None
        reward, estimates = list(self.metrics.items())[-1]
        return reward, *next(iter(estimates.items()))


class TaskSums(NamedTuple):
    planned: int
    judged: int
    correct: int
    share: float


class RewardSums(Frozen):
    correct: list[int] = Field(description="Trials with a reward of 1.")
    shares: list[float] = Field(
        description="The sum of the rewards, each divided by the task's planned trials. Empty if all are 0 or 1."
    )
    lowest: float = Field(default=0.0, description="The lowest reward, or 0.")
    highest: float = Field(default=1.0, description="The highest reward, or 1.")


class Scores(Frozen):
    """Each list has an entry for each task."""

    task_ids: list[str]
    planned: list[int]
    judged: list[int] = Field(description="Trials with a capability verdict.")
    rewards: dict[str, RewardSums] = Field(description="The headline last.")
    is_scored: bool = Field(default=False, description="Some trial was graded by a number, and not by pass or fail.")
    cut_off: int = Field(default=0, description="Trials whose reply was cut off by a limit on tokens.")
    damage: str | None = Field(default=None, description="Why the run cannot be trusted.")
    problems: list[str] = optional([], "The problem that each task poses. Empty if those are the task ids.")
    early: dict[str, Estimate] = optional({}, "If the run stopped early, its scores by reward. The sums are not whole.")

    def shared_problems(self) -> list[str]:
        """Empty if the tasks are independent."""
        return self.problems if len(set(self.problems)) < len(self.problems) else []

    def standing(self, *, damaged: bool) -> Validity:
        if self.early and not damaged:
            return Validity.STOPPED_EARLY
        return validity(sum(self.planned), sum(self.judged), damaged=damaged)

    def sums(self, reward: str) -> Iterator[TaskSums]:
        totals = self.rewards[reward]
        shares = totals.shares or map(int.__truediv__, totals.correct, self.planned)
        return map(TaskSums._make, zip(self.planned, self.judged, totals.correct, shares, strict=True))
