"""`compare`."""

import json
import math
from collections.abc import Iterator, Sequence

from evalplane.app import run_names
from evalplane.cli import report_text
from evalplane.cli.exits import INCOMPLETE, OK
from evalplane.domain.comparison import Comparison, Contrast, Gate, GateOn, ManifestDifference, Side, TaskChange
from evalplane.domain.errors import BadInput
from evalplane.domain.failures import Validity
from evalplane.domain.report import MEAN
from evalplane.domain.text import counted, printable, shorten
from evalplane.reports import comparison, phrases
from evalplane.reports.comparison import ComparedRun, usual_metric
from evalplane.reports.run_folder import as_json as json_text

_TASKS_NAMED, _DIFFERENCES_LISTED = 8, 20
_GATED = {"estimate": "the difference", "low": "the interval's low end", "high": "the interval's high end"}


def compare(
    names: Sequence[str],
    reward: str | None,
    metric: str | None,
    fail_below: float | None,
    gate_on: GateOn,
    server: str | None,
    *,
    force: bool,
    as_json: bool,
) -> int:
    if len(names) < 2:
        raise BadInput("name a baseline and at least one more run, as in: evalplane compare A B")
    if fail_below is not None and not math.isfinite(fail_below):
        raise BadInput("--fail-below takes a number of points, such as -1")
    if fail_below is None and gate_on != "estimate":
        raise BadInput("--gate-on goes with --fail-below POINTS")
    with run_names.open_runs(names, server) as opened:
        compared = [ComparedRun(source.name, source.run, source.scores()) for source in opened]
    metric = metric or usual_metric(compared, reward or compared[0].run.manifest.rewards[-1])
    gate = None if fail_below is None else Gate(threshold=fail_below / (1 if metric == MEAN else 100), on=gate_on)
    result = comparison.compare(compared, reward=reward, metric=metric, force=force, gate=gate)
    print(json_text(result).rstrip() if as_json else "\n".join(map(printable, _lines(result))))
    return INCOMPLETE if any(contrast.passes_gate is False for contrast in result.contrasts) else OK


def difference_lines(differences: Sequence[ManifestDifference]) -> Iterator[str]:
    def text(key: str, value: object) -> str:
        if isinstance(value, str) and ("digest" in key or key.endswith(("sha256", "md5"))):
            return value[:12]
        return shorten(json.dumps(value), 50)

    listed = differences[:_DIFFERENCES_LISTED]
    rows = [
        [
            printable(difference.key),
            f"{text(difference.key, difference.baseline)} -> {text(difference.key, difference.candidate)}",
        ]
        for difference in listed
    ]
    yield from (f"    {line}" for line in report_text.table(rows))
    if len(differences) > len(listed):
        yield f"    and {len(differences) - len(listed):,} more, with --json"


def _lines(result: Comparison) -> Iterator[str]:
    yield f"{result.taskset}: {result.reward} {result.metric} on {counted(result.tasks, 'task')}"
    sides = [result.baseline, *(contrast.candidate for contrast in result.contrasts)]
    yield from report_text.table([_side(side, result.metric) for side in sides])
    for contrast in result.contrasts:
        yield ""
        yield from _contrast(contrast, result)
    yield ""
    yield f"method: {result.method}" + (f"; {result.correction}" if result.correction else "")
    gate = result.gate
    if gate:
        failed = [contrast.candidate.name for contrast in result.contrasts if not contrast.passes_gate]
        threshold = _amount(gate.threshold, result.metric) + _unit(result.metric)
        if failed:
            yield f"gate failed: {_GATED[gate.on]} is below {threshold} for {', '.join(failed)}"
        else:
            yield f"gate passed: {_GATED[gate.on]} is not below {threshold}"


def _side(side: Side, metric: str) -> list[str]:
    validity = "" if side.validity is Validity.VALID else side.validity
    standing = "; ".join(filter(None, [validity, phrases.cut_off(side.cut_off)]))
    return [
        printable(side.name),
        side.solver,
        report_text.score(side.score, metric),
        standing,
        report_text.labels(side.labels),
    ]


def _contrast(contrast: Contrast, result: Comparison) -> Iterator[str]:
    metric, name, baseline = result.metric, contrast.candidate.name, result.baseline.name
    size = _amount(contrast.difference, metric)
    if contrast.difference_at_best > contrast.difference:
        size += f" to {_amount(contrast.difference_at_best, metric)}"
    interval = (
        f"{result.confidence * 100:.4g}% interval {_amount(contrast.low, metric)} to {_amount(contrast.high, metric)}"
    )
    p_value = _p(contrast.p_value)
    if result.correction:
        p_value += f", corrected {_p(contrast.adjusted_p_value)}"
    finding = "no difference is shown" if not contrast.significant else "better" if contrast.difference > 0 else "worse"
    yield f"{name} against {baseline}: {size}{_unit(metric)} ({interval}; {p_value}): {finding}"
    yield from (f"  warning: forced, though {why}" for why in contrast.forced)
    yield f"  won {_tasks(contrast.won)}"
    yield f"  lost {_tasks(contrast.lost)}"
    undecided = f", and {contrast.undecided:,} hang on missing verdicts" if contrast.undecided else ""
    yield f"  tied {contrast.tied:,}{undecided}"
    least = _amount(contrast.smallest_detectable, metric).lstrip("+") + _unit(metric)
    yield f"  smallest difference that {counted(result.tasks, 'such task')} would show four times in five: {least}"
    yield "  the manifests differ in:" if contrast.manifest_differences else "  the manifests are the same"
    yield from difference_lines(contrast.manifest_differences)


def _tasks(changes: Sequence[TaskChange]) -> str:
    named = ", ".join(change.task_id for change in changes[:_TASKS_NAMED])
    if len(changes) > _TASKS_NAMED:
        named += ", ..."
    return f"{len(changes):,}: {named}" if changes else "0"


def _amount(value: float, metric: str) -> str:
    return f"{value:+z.4g}" if metric == MEAN else f"{value * 100:+z.1f}"


def _unit(metric: str) -> str:
    return "" if metric == MEAN else " points"


def _p(value: float) -> str:
    return "p < 0.0001" if value < 1e-4 else f"p = {value:.3g}"
