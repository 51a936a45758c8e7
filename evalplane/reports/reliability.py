"""The reliability of a run's infrastructure, as distinct from the candidate's score."""

import math
from collections import Counter
from collections.abc import Mapping

from evalplane.domain.failures import Status
from evalplane.domain.report import Percentiles, Reliability, Setbacks
from evalplane.domain.text import shorten
from evalplane.domain.trials import TrialRecord
from evalplane.reports.statistics import percentile

_CAUSES_COUNTED, _CAUSES_LISTED, _OTHER = 1000, 20, "other"


class Times:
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


class ReliabilityTally:
    def __init__(self) -> None:
        self._causes: Counter[str] = Counter()
        self._latency, self._cpu = Times(), Times()
        self._recorded = self._shared_process = 0

    def add(self, record: TrialRecord) -> None:
        verdict, answer = record.verdict, record.answer
        self._recorded += verdict.recorded
        self._shared_process += verdict.grading == "shared_process"
        if verdict.status is Status.INFRA_ERROR:
            cause = shorten(verdict.reason.partition("\n")[0].partition(": ")[0], 100)
            self._causes[cause if cause in self._causes or len(self._causes) < _CAUSES_COUNTED else _OTHER] += 1
        if record.graded_as is None and verdict.resources.cpu_seconds:
            self._cpu.add(verdict.resources.cpu_seconds)
        if answer:
            for call in answer.calls:
                self._latency.add(call.latency_seconds)
            for trace in answer.traces:
                for proxied in trace.calls:
                    self._latency.add(proxied.latency_seconds)

    def reliability(self, counts: Mapping[Status, int], cut_off: int, setbacks: Setbacks | None) -> Reliability:
        judged = sum(number for status, number in counts.items() if status.is_capability)
        ended = judged + counts.get(Status.INFRA_ERROR, 0)
        ranked = sorted(self._causes.items(), key=lambda pair: (-pair[1], pair[0]))
        causes = Counter(dict(ranked[:_CAUSES_LISTED]))
        rest = sum(number for _, number in ranked[_CAUSES_LISTED:])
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
