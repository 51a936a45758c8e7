"""Counts committed trials into a report, in memory that grows only with the tasks."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from evalplane.domain.datasets import MEAN_OF_GROUPS, Description
from evalplane.domain.errors import BadInput
from evalplane.domain.failures import Status, Validity, trials_that_count, validity
from evalplane.domain.models import Flag, ModelCall
from evalplane.domain.report import (
    MEAN,
    Estimate,
    Group,
    ModelUse,
    Note,
    Percentiles,
    Reliability,
    Report,
    RewardSums,
    Scores,
    Setbacks,
)
from evalplane.domain.runs import Manifest, Run
from evalplane.domain.text import counted, shorten
from evalplane.domain.traces import Trace
from evalplane.domain.trials import TrialRecord
from evalplane.grading.registry import load_taskset
from evalplane.reports import sequential
from evalplane.reports.sequential import Draws
from evalplane.reports.statistics import estimate, interval_method, is_unbounded, metric_names, percentile

_MANY_FLAGGED = 0.05
_UNSAFE = "--sandbox unsafe was used: programs could read the tests' answers and change their own verdicts."
_LEFT_OUT = "left out of the score, as the reference solution fails here"
_MAX_MEASURES = 256
_CAPABILITY = frozenset(status for status in Status if status.is_capability)
_MAX_CAUSES_COUNTED, _MAX_CAUSES_LISTED, _OTHER = 1000, 20, "other"


class _Reward:
    def __init__(self, tasks: int) -> None:
        self.correct = [0] * tasks
        # by task: the sum of rewards other than 0 and 1, divided by the planned trials
        self.other_shares: dict[int, float] = {}
        self.lowest, self.highest = 0.0, 1.0

    def add_other(self, task: int, value: float, planned: int) -> None:
        self.other_shares[task] = self.other_shares.get(task, 0.0) + value / planned
        self.lowest, self.highest = min(self.lowest, value), max(self.highest, value)

    def sums(self, planned: Sequence[int], tasks: Sequence[int]) -> RewardSums:
        correct, shared = [self.correct[task] for task in tasks], tasks if self.other_shares else ()
        shares = [self.correct[task] / planned[task] + self.other_shares.get(task, 0.0) for task in shared]
        return RewardSums(correct=correct, shares=shares, lowest=self.lowest, highest=self.highest)


class Tally:
    def __init__(self, manifest: Manifest, trials_per_task: Mapping[str, int]) -> None:
        self.manifest = manifest
        self._positions = {task_id: position for position, task_id in enumerate(trials_per_task)}
        self._planned = list(trials_per_task.values())
        self.counts: Counter[Status] = Counter()
        self.damage: str | None = None
        self._first_error: str | None = None
        self.last_sequence = 0
        self._cached = self._flagged = self._in_text_mode = 0
        self._flags: Counter[Flag] = Counter()
        self._not_sent: Counter[str] = Counter()
        self._judged = [0] * len(self._planned)
        self._left_out: set[int] = set()
        self._noted: dict[str, dict[str, list[int]]] = {}
        self._rewards = {reward: _Reward(len(self._planned)) for reward in manifest.rewards}
        self._measures: dict[str, tuple[int, float]] = {}
        self._reliability = _ReliabilityTally()
        self.draws = Draws(manifest.until, trials_per_task, manifest.rewards) if manifest.until else None

    @property
    def committed(self) -> int:
        return self.counts.total()

    @property
    def pending(self) -> int:
        return self.manifest.trials - self.committed

    def counting(self, records: Iterable[TrialRecord]) -> Iterator[TrialRecord]:
        for record in records:
            self.add(record)
            yield record

    def add_all(self, records: Iterable[TrialRecord]) -> None:
        for record in records:
            self.add(record)

    def add(self, record: TrialRecord) -> None:
        verdict = record.verdict
        self.counts[verdict.status] += 1
        self.last_sequence = record.sequence
        self._cached += record.cached
        if record.answer and record.answer.flags:
            self._flagged += 1
            self._flags.update(record.answer.flags)
        if record.answer and (record.answer.calls or record.answer.traces):
            exchanges: list[ModelCall | Trace] = [*record.answer.calls, *record.answer.traces]
            self._not_sent.update({name for exchange in exchanges for name in exchange.not_sent})
            self._in_text_mode += any(trace.tool_instructions for trace in record.answer.traces)
        for kind in verdict.notes:
            self._noted.setdefault(kind, {}).setdefault(record.task_id, []).append(record.sample)
        self.damage = self.damage or record.damage
        self._reliability.add(record)
        if self.draws:
            self.draws.add(record.task_id, record.sample, verdict.status, verdict.rewards)
        if verdict.status in _CAPABILITY:
            self._add_rewards(self._positions[record.task_id], verdict.rewards)
            for name, value in verdict.metrics.items():
                self._measure(name, value)
        elif verdict.status is Status.LEFT_OUT:
            self._left_out.add(self._positions[record.task_id])
        elif verdict.status is Status.INFRA_ERROR:
            self._first_error = self._first_error or f"{record.task_id}: {verdict.reason}"

    def add_alike(self, status: Status, rewards: Mapping[str, float], tasks: Sequence[int]) -> None:
        """Adds trials that share an outcome, given by their tasks' positions. That is enough to compute the scores."""
        self.counts[status] += len(tasks)
        if status is Status.LEFT_OUT:
            self._left_out.update(tasks)
        for task in tasks if status in _CAPABILITY else ():
            self._add_rewards(task, rewards)

    def scores(self) -> Scores:
        """Has only the tasks that count. If too many were left out, it has those too, without verdicts."""
        task_ids, everything = list(self._positions), range(len(self._planned))
        counts_all = trials_that_count(self.manifest.trials, self.counts) == self.manifest.trials
        tasks = [task for task in everything if counts_all or task not in self._left_out] or everything
        counted_ids = [task_ids[task] for task in tasks]
        return Scores(
            task_ids=counted_ids,
            problems=[problems[task] for task in tasks] if (problems := self._problems) else [],
            planned=[self._planned[task] for task in tasks],
            judged=[self._judged[task] for task in tasks],
            rewards={name: reward.sums(self._planned, tasks) for name, reward in self._rewards.items()},
            is_scored=self.counts[Status.SCORED] > 0,
            cut_off=self._flags["cut_off"],
            damage=self.damage,
            early=self._early_scores(),
        )

    @cached_property
    def _problems(self) -> list[str]:
        """Empty if each task is its own problem, or if the taskset is not installed."""
        try:
            taskset = load_taskset(self.manifest.taskset, self.manifest.options)
        except BadInput:
            return []
        names = list(map(taskset.problem_name, self._positions))
        return [] if names == list(self._positions) else names

    def _early_scores(self) -> dict[str, Estimate]:
        """Empty unless the run was decided, and then ended without enough verdicts for a whole run."""
        if self.pending or not (self.draws and self.draws.is_decided):
            return {}
        judged = sum(self._judged)
        whole = validity(trials_that_count(self.manifest.trials, self.counts), judged, damaged=False)
        return self.draws.scores() if Status.SKIPPED in self.counts or whole is Validity.INVALID else {}

    def report(
        self, run: Run, model: ModelUse | None, description: Description, setbacks: Setbacks | None = None
    ) -> Report:
        manifest, damage, scores = self.manifest, run.damage or self.damage, self.scores()
        standing = scores.standing(damaged=damage is not None)
        is_early = standing is Validity.STOPPED_EARLY
        early = scores.early if is_early else {}
        scored = {} if is_early or standing is Validity.INVALID else scores.rewards
        problems = scores.shared_problems()
        tasks = {reward: (list if problems else Counter)(scores.sums(reward)) for reward in scored}

        def estimates(reward: str, metrics: Iterable[str]) -> dict[str, Estimate]:
            return {metric: estimate(tasks[reward], metric, scored[reward], problems) for metric in metrics}

        pass_all_metrics = [f"pass^{k}" for k in manifest.k if k > 1 and not scores.is_scored]
        has_unbounded = any(is_unbounded(MEAN, sums) for sums in scored.values())
        return Report(
            run_id=run.id,
            manifest_digest=manifest.digest,
            taskset=manifest.taskset,
            dataset_version=manifest.dataset.version,
            labels=run.spec.labels,
            validity=standing,
            subset=manifest.subset,
            tasks=manifest.tasks,
            taskset_tasks=manifest.dataset.tasks,
            trials=manifest.trials,
            pending=self.pending,
            cached=self._cached,
            counts={status: self.counts[status] for status in Status if self.counts[status]},
            metrics={reward: estimates(reward, metric_names(scores, reward, manifest.k)) for reward in scored}
            | {reward: {metric_names(scores, reward, manifest.k)[0]: score} for reward, score in early.items()},
            interval_method=sequential.METHOD if is_early else interval_method(has_unbounded=has_unbounded),
            flags=dict(sorted(self._flags.items())),
            warnings=list(self._warnings()),
            model=model,
            first_infra_error=self._first_error,
            damage=damage,
            options=manifest.options,
            qualifiers=[*description.qualifiers, *self._qualifiers()],
            breakdown=self._breakdown(scores, description) if scored else {},
            notes=[*description.notes, *self._notes(description)],
            pass_all={reward: estimates(reward, pass_all_metrics) for reward in scored if pass_all_metrics},
            mean_rewards={reward: estimates(reward, [MEAN])[MEAN] for reward in scored} | early,
            measures={name: value for name, (_, value) in sorted(self._measures.items())},
            reliability=self._reliability.reliability(self.counts, self._flags["cut_off"], setbacks),
            decision=self.draws.decision() if self.draws and not damage else None,
            sandbox_seconds=run.sandbox_seconds,
        )

    def _add_rewards(self, task: int, rewards: Mapping[str, float]) -> None:
        """Adds one verdict's rewards. A missing reward counts as 0."""
        self._judged[task] += 1
        for name, value in rewards.items():
            reward = self._rewards.get(name)
            if reward is None:
                self._measure(name, value)
            elif value == 1:
                reward.correct[task] += 1
            elif value and math.isfinite(value):
                reward.add_other(task, value, self._planned[task])

    def _measure(self, name: str, value: float) -> None:
        if math.isfinite(value) and (name in self._measures or len(self._measures) < _MAX_MEASURES):
            seen, so_far = self._measures.get(name, (0, 0.0))
            self._measures[name] = seen + 1, so_far + (value / (seen + 1) - so_far / (seen + 1))

    def _breakdown(self, scores: Scores, description: Description) -> dict[str, dict[str, Group]]:
        headline = self.manifest.rewards[-1]
        sums = dict(zip(scores.task_ids, scores.sums(headline), strict=True)) if description.groups else {}
        metrics = metric_names(scores, headline, self.manifest.k)

        def group(task_ids: Collection[str]) -> Group:
            tasks = Counter(sums[task_id] for task_id in task_ids if task_id in sums)
            estimates = {metric: estimate(tasks, metric, scores.rewards[headline]) for metric in metrics}
            return Group(tasks=tasks.total(), metrics=estimates)

        return {
            view: _with_mean({name: group(ids) for name, ids in groups.items() if not sums.keys().isdisjoint(ids)})
            for view, groups in description.groups.items()
        }

    def _notes(self, description: Description) -> Iterator[Note]:
        if self._left_out:
            tasks = [task_id for task_id, task in self._positions.items() if task in self._left_out]
            yield Note(kind=Status.LEFT_OUT.value, text=_LEFT_OUT, tasks=tasks)
        for kind, noted in sorted(self._noted.items()):
            samples = {task: sorted(noted[task]) for task in self._positions if task in noted}
            text, is_about_tasks = description.trial_notes.get(kind, kind), self.manifest.is_audit
            yield Note(kind=kind, text=text, tasks=list(samples), samples={} if is_about_tasks else samples)

    def _qualifiers(self) -> Iterator[str]:
        if self._left_out:
            yield f"{counted(len(self._left_out), 'task')} left out"
        if self.manifest.tier == "unsafe":
            yield "no sandbox"
        if self.manifest.solver.kind == "person":
            yield "played by a person"
        if self._not_sent["temperature"]:
            yield "endpoint's own temperature"
        if self._in_text_mode:
            yield "tool calls as text"

    def _warnings(self) -> Iterator[str]:
        if self.manifest.tier == "unsafe":
            yield _UNSAFE
        if self._flagged > _MANY_FLAGGED * self.committed:
            yield (
                f"{self._flagged:,} of {self.committed:,} {self._flagged_how()}. "
                f"They are graded as they stand, and count in the score.{self._cut_off_advice()}"
            )
        for name, trials in sorted(self._not_sent.items()):
            text = f"The endpoint does not take {name}, so it was not sent in {trials:,} of {self.committed:,} trials."
            yield f"{text} Those replies are sampled at its own default." if name == "temperature" else text

    def _flagged_how(self) -> str:
        if self._flags.keys() <= {"cut_off", "empty", "refused"} or not self.manifest.agents:
            return "replies were cut off, empty or refused"
        return f"answers are flagged: {', '.join(f'{count:,} {flag}' for flag, count in self._flags.most_common())}"

    def _cut_off_advice(self) -> str:
        if not self._flags["cut_off"]:
            return ""
        model = self.manifest.solver.model
        if model and model.max_tokens is None:
            return " The server's limit cut them off. If that is only its default, a high --max-tokens lifts it."
        return " A higher --max-tokens may raise it."


class _Histogram:
    """A histogram of durations, rounded to three significant digits so that a million need little memory."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()

    def add(self, seconds: float) -> None:
        if math.isfinite(seconds):
            self._counts[float(f"{seconds:.3g}")] += 1

    def percentiles(self) -> Percentiles | None:
        if not self._counts:
            return None
        p50, p90, p99 = (percentile(self._counts, percent) for percent in (50, 90, 99))
        return Percentiles(count=self._counts.total(), p50=p50, p90=p90, p99=p99, max=max(self._counts))


class _ReliabilityTally:
    """Counts how the infrastructure did, as distinct from the candidate."""

    def __init__(self) -> None:
        self._causes: Counter[str] = Counter()
        self._latency, self._cpu = _Histogram(), _Histogram()
        self._recorded = self._shared_process = 0

    def add(self, record: TrialRecord) -> None:
        verdict, answer = record.verdict, record.answer
        self._recorded += verdict.recorded
        self._shared_process += verdict.grading == "shared_process"
        if verdict.status is Status.INFRA_ERROR:
            cause = shorten(verdict.reason.partition("\n")[0].partition(": ")[0], 100)
            self._causes[cause if cause in self._causes or len(self._causes) < _MAX_CAUSES_COUNTED else _OTHER] += 1
        if record.graded_as is None and verdict.resources.cpu_seconds:
            self._cpu.add(verdict.resources.cpu_seconds)
        if answer:
            for call in answer.calls:
                if call.latency_seconds:  # A batch does not report it.
                    self._latency.add(call.latency_seconds)
            for trace in answer.traces:
                for proxied in trace.calls:
                    self._latency.add(proxied.latency_seconds)

    def reliability(self, counts: Mapping[Status, int], cut_off: int, setbacks: Setbacks | None) -> Reliability:
        judged = sum(number for status, number in counts.items() if status.is_capability)
        ended = judged + counts.get(Status.INFRA_ERROR, 0)
        ranked = sorted(self._causes.items(), key=lambda pair: (-pair[1], pair[0]))
        causes = Counter(dict(ranked[:_MAX_CAUSES_LISTED]))
        rest = sum(number for _, number in ranked[_MAX_CAUSES_LISTED:])
        if rest:
            causes[_OTHER] += rest
        return Reliability(
            # While a run goes on, the setbacks may be newer than the counts.
            first_attempt_success=max(0, judged - setbacks.recovered) / ended if setbacks and ended else None,
            final_success=judged / ended if ended else None,
            retries_per_trial=setbacks.retries / ended if setbacks and ended else None,
            setbacks=setbacks,
            infra_errors=causes,
            cut_off=cut_off,
            model_latency=self._latency.percentiles(),
            grading_cpu=self._cpu.percentiles(),
            recorded=self._recorded,
            shared_process=self._shared_process,
        )


def _with_mean(groups: dict[str, Group]) -> dict[str, Group]:
    """The bounds are averaged too, so the interval holds even if the groups are versions of the same problems."""
    others = [group for name, group in groups.items() if name != MEAN_OF_GROUPS]
    if MEAN_OF_GROUPS not in groups or not others:
        return groups

    def mean(metric: str) -> Estimate:
        estimates = [dict(group.metrics[metric]) for group in others]
        return Estimate(**{name: math.fsum(row[name] for row in estimates) / len(others) for name in estimates[0]})

    means = {metric: mean(metric) for metric in others[0].metrics}
    return groups | {MEAN_OF_GROUPS: Group(tasks=groups[MEAN_OF_GROUPS].tasks, metrics=means)}
