"""Counts committed trials into a report, in memory that grows only with the tasks."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from evalplane.domain.failures import Status, Validity, validity
from evalplane.domain.interface import Description
from evalplane.domain.models import Flag
from evalplane.domain.report import Estimate, Group, ModelUse, Note, Report
from evalplane.domain.runs import Manifest, Run
from evalplane.domain.trials import TrialRecord
from evalplane.reports.statistics import INTERVAL_METHOD, interval, mean, pass_at_k

_MANY_FLAGGED = 0.05
_UNSAFE = "--sandbox unsafe was used: programs could read the tests' answers and change their own verdicts."


class Tally:
    def __init__(self, manifest: Manifest, trials_per_task: Mapping[str, int]) -> None:
        self.manifest, self._planned = manifest, trials_per_task
        self.counts: Counter[Status] = Counter()
        self.damage: str | None = None
        self._first_error: str | None = None
        self.last_sequence = 0
        self._cached = self._flagged = 0
        self._flags: Counter[Flag] = Counter()
        self._judged: Counter[str] = Counter()
        self._noted: dict[str, dict[str, list[int]]] = {}
        self._correct: dict[str, Counter[str]] = {reward: Counter() for reward in manifest.rewards}

    @property
    def task_ids(self) -> Collection[str]:
        return self._planned.keys()

    @property
    def committed(self) -> int:
        return self.counts.total()

    @property
    def pending(self) -> int:
        return self.manifest.trials - self.committed

    def counting(self, records: Iterable[TrialRecord]) -> Iterator[TrialRecord]:
        for record in records:
            verdict = record.verdict
            self.counts[verdict.status] += 1
            self.last_sequence = record.sequence
            self._cached += record.cached
            if record.answer and record.answer.flags:
                self._flagged += 1
                self._flags.update(record.answer.flags)
            for kind in verdict.notes:
                self._noted.setdefault(kind, {}).setdefault(record.task_id, []).append(record.sample)
            self.damage = self.damage or record.damage
            if verdict.status is Status.INFRA_ERROR:
                self._first_error = self._first_error or f"{record.task_id}: {verdict.reason}"
            if verdict.status.is_capability:
                self._judged[record.task_id] += 1
                for reward, correct in self._correct.items():
                    correct[record.task_id] += verdict.rewards.get(reward) == 1
            yield record

    def report(self, run: Run, model: ModelUse | None, description: Description) -> Report:
        manifest, damage = self.manifest, run.damage or self.damage
        standing = validity(manifest.trials, self._judged.total(), damaged=damage is not None)
        scored = () if standing is Validity.INVALID else manifest.rewards
        is_unsafe = manifest.tier == "unsafe"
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
            metrics={reward: self._estimates(reward, self._planned) for reward in scored},
            interval_method=INTERVAL_METHOD,
            flags=dict(sorted(self._flags.items())),
            warnings=[_UNSAFE] * is_unsafe + self._warnings(),
            model=model,
            first_infra_error=self._first_error,
            damage=damage,
            options=manifest.options,
            qualifiers=[*description.qualifiers, *["no sandbox"] * is_unsafe],
            breakdown={view: self._groups(groups) for view, groups in description.groups.items() if scored},
            notes=[*description.notes, *(self._note(kind, description) for kind in sorted(self._noted))],
        )

    def _groups(self, groups: Mapping[str, Collection[str]]) -> dict[str, Group]:
        headline = self.manifest.rewards[-1]
        return {name: Group(tasks=len(ids), metrics=self._estimates(headline, ids)) for name, ids in groups.items()}

    def _note(self, kind: str, description: Description) -> Note:
        samples = {task: sorted(self._noted[kind][task]) for task in self._planned if task in self._noted[kind]}
        return Note(kind=kind, text=description.trial_notes.get(kind, kind), tasks=list(samples), samples=samples)

    def _warnings(self) -> list[str]:
        if self._flagged <= _MANY_FLAGGED * self.committed:
            return []
        cure = " A higher --max-tokens may raise it." if self._flags["cut_off"] else ""
        share = f"{self._flagged:,} of {self.committed:,} replies"
        return [f"{share} were cut off, empty or refused. They are graded as they stand, and count in the score.{cure}"]

    def _estimates(self, reward: str, tasks: Iterable[str]) -> dict[str, Estimate]:
        planned = {task: self._planned[task] for task in tasks}
        return {f"pass@{k}": self._estimate(reward, k, planned) for k in self.manifest.k}

    def _estimate(self, reward: str, k: int, planned: Mapping[str, int]) -> Estimate:
        """A missing verdict widens the range, and never raises the score."""
        correct = self._correct[reward]
        worst = [pass_at_k(n, correct[task], k) for task, n in planned.items()]
        best = [pass_at_k(n, correct[task] + n - self._judged[task], k) for task, n in planned.items()]
        return Estimate(
            value=mean(worst),
            low=interval(worst)[0],
            high=interval(best)[1],
            value_if_missing_pass=mean(best),
        )
