"""Chart geometry. Horizontal positions are fractions of the width, so that text keeps its size on any screen."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from evalplane.domain.report import Estimate, Report
from evalplane.domain.text import counted
from evalplane.reports import phrases
from evalplane.reports.timeline import SLICES, Timeline
from evalplane.reports.trial_matrix import STATES, TrialMatrix

_KINDS = ("solved", "graded", "released", "failed", "open")
_TIMELINE_HEIGHT, _LANE = 132, 14
_MAX_SCORES, _MAX_VIEWS, _MAX_GROUPS = 40, 8, 36
_DAY = 86_400
_ROUND_SECONDS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400, 21_600, 43_200, _DAY)


class IntervalRow(NamedTuple):
    name: str
    detail: str
    estimate: Estimate
    metric: str
    tone: str


class Scale(NamedTuple):
    minimum: float
    maximum: float

    def share(self, value: float) -> float:
        return (value / 2 - self.minimum / 2) / (self.maximum / 2 - self.minimum / 2)  # Halved to avoid overflow.


class Segment(NamedTuple):
    state: str
    number: int
    start: float
    share: float


class ChartMark(NamedTuple):
    kind: str
    x: float
    width: float
    y: float
    height: float
    title: str


class TimelineChart(NamedTuple):
    marks: list[ChartMark]
    height: int
    ticks: list[tuple[float, str]]
    totals: dict[str, int]
    caption: str


def score_groups(report: Report, family: str) -> list[list[IntervalRow]]:
    """Groups the rows of `metrics` or `pass_all` into charts. A row outside 0 to 1 gets its own chart and scale."""
    rows = [
        IntervalRow(metric, reward, estimate, metric, f"series-{place % 2 * 2}")
        for place, (reward, estimates) in enumerate(reversed(getattr(report, family).items()))
        for metric, estimate in estimates.items()
    ][:_MAX_SCORES]
    shared = [row for row in rows if scale([row]) == (0, 1)]
    separate = [[row] for row in rows if row not in shared]
    return [shared, *separate] if shared else separate


def breakdowns(report: Report) -> list[tuple[str, list[IntervalRow], int]]:
    """Each view with its rows, and the number of groups that are left out."""
    found = []
    for view, groups in report.breakdown.items():
        if report.headline and len(groups) > 1:
            metric = report.headline[1]
            rows = [
                IntervalRow(name, counted(group.tasks, "task"), group.metrics[metric], metric, "series-0")
                for name, group in islice(groups.items(), _MAX_GROUPS)
            ]
            found.append((view, rows, len(groups) - len(rows)))
    return found[:_MAX_VIEWS]


def scale(rows: Sequence[Sequence[Any]]) -> Scale:
    estimates = [IntervalRow(*row).estimate for row in rows]
    return Scale(
        min(0.0, *(estimate.low for estimate in estimates)), max(1.0, *(estimate.high for estimate in estimates))
    )


def reach(low: float, high: float) -> float:
    """Returns the half-width of an axis that is centred on 0 and covers both values."""
    return round_up(min(max(abs(low), abs(high), 0.005), 1e307))


def samples_text(matrix: TrialMatrix) -> str:
    min_samples, max_samples = min(matrix.trials), max(matrix.trials)
    lower_end = f"{min_samples:,} to " if min_samples < max_samples else ""
    return f"{lower_end}{counted(max_samples, 'sample')} of each"


def segments(counts: Mapping[str, int], total: int) -> Iterator[Segment]:
    """Yields the segments of a stacked bar. Any part of `total` that is not counted stays empty."""
    start = 0.0
    for state in STATES:
        number = counts.get(state)
        if number:
            yield Segment(state, number, start, number / total)
            start += number / total


def timeline(timeline: Timeline) -> TimelineChart:
    seconds = max(timeline.end - timeline.start, 0.001)
    steps = [round_up(seconds / 5)] if seconds <= 50 else [*_ROUND_SECONDS, _DAY * round_up(seconds / 5 / _DAY)]
    step = next(size for size in steps if size >= seconds / 5.001)
    ticks = [(n * step / seconds, phrases.duration(n * step)) for n in range(5) if n * step / seconds < 0.93]
    return _lanes(timeline, seconds, ticks) if timeline.spans else _columns(timeline, seconds, ticks)


def round_up(value: float) -> float:
    """Rounds up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value * (1 - 1e-9))


def attempt_kind(stage: str, outcome: str | None) -> str:
    if outcome == "committed":
        return "solved" if stage == "solve" else "graded"
    return "open" if outcome is None else "released" if outcome in ("released", "cancelled") else "failed"


def _lanes(timeline: Timeline, seconds: float, ticks: list[tuple[float, str]]) -> TimelineChart:
    """Draws a bar for each attempt, in the first lane that is free."""
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    lanes = []
    for span in timeline.spans:
        while busy and busy[0][0] <= span.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        lanes.append(lane)
        heapq.heappush(busy, (max(span.end, span.start + seconds / 200), lane))
    pitch = min(_LANE, _TIMELINE_HEIGHT * 1.5 / (max(lanes) + 1))
    marks = [
        ChartMark(
            attempt_kind(span.stage, span.outcome),
            min((span.start - timeline.start) / seconds, 0.997),
            max((span.end - span.start) / seconds - 0.002, 0.003),
            round(lane * pitch, 2),
            round(pitch * 0.75, 2),
            f"{span.task_id}, sample {span.sample}: {span.stage}, {span.outcome or 'open'}, "
            + phrases.duration(span.end - span.start),
        )
        for span, lane in zip(timeline.spans, lanes, strict=True)
    ]
    totals = _by_kind(Counter(mark.kind for mark in marks))
    caption = "One bar for each attempt, from its claim to its commit."
    return TimelineChart(marks, math.ceil((max(lanes) + 1) * pitch), ticks, totals, caption)


def _columns(timeline: Timeline, seconds: float, ticks: list[tuple[float, str]]) -> TimelineChart:
    """Draws a histogram of attempts.

    Narrow slices are merged, or the chart would show only the rhythm of commits, which come about twice a second.
    """
    merged = next((count for count in (1, 2, 3, 5) if seconds / SLICES * count >= 1), 6)
    width, totals = merged / SLICES, Counter[str]()
    columns = [Counter[str]() for _ in range(SLICES // merged)]
    for part in timeline.slices:
        kind = attempt_kind(part.stage, part.outcome)
        columns[part.number // merged][kind] += part.attempts
        totals[kind] += part.attempts
    peak, marks = max(column.total() for column in columns), []
    for number, column in enumerate(columns):
        y, when = float(_TIMELINE_HEIGHT), phrases.duration(seconds * number * width)
        for kind, attempts in _by_kind(column).items():
            height = max(attempts / peak * (_TIMELINE_HEIGHT - 8), 2)
            y -= height
            title = f"at {when}: {attempts:,} {kind}"
            marks.append(ChartMark(kind, number * width, width - 0.002, round(y, 1), round(height, 1), title))
    caption = f"Attempts that ended in each {phrases.duration(seconds * width)}. The tallest column is {peak:,}."
    return TimelineChart(marks, _TIMELINE_HEIGHT, ticks, _by_kind(totals), caption)


def _by_kind(counts: Mapping[str, int]) -> dict[str, int]:
    return {kind: counts[kind] for kind in _KINDS if counts.get(kind)}
