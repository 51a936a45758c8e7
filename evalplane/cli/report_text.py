"""Runs and reports as lines of text."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from evalplane.domain.report import Estimate, ModelUse, Percentiles, Reliability, Report
from evalplane.domain.text import counted, printable, shorten
from evalplane.reports import phrases

_GROUPS_LISTED = 48

scope, counts, score, solver = phrases.scope, phrases.counts, phrases.estimate, phrases.solver


def labels(pairs: Mapping[str, str]) -> str:
    return printable(" ".join(f"{key}={value}" for key, value in pairs.items()))


def options(given: Mapping[str, Any]) -> str:
    texts = {
        name: ",".join(map(str, value)) if isinstance(value, list) else str(value) for name, value in given.items()
    }
    return labels({name: shorten(text, 40) for name, text in texts.items()})


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def outcome(report: Report) -> list[str]:
    """The breakdown, the notes, the scores, the counts, and last the summary line."""
    lines = [*_breakdown(report), *(printable(f"note: {phrases.note(note, report.tasks)}") for note in report.notes)]
    if report.notes:
        lines.append("")
    lines += [*_scores(report.metrics), *_scores(report.pass_all)]
    meanings = phrases.reward_meanings(report.taskset, report.metrics)
    if meanings:
        lines.append(f"rewards: {meanings}")
    if report.metrics:
        lines.append(f"intervals: {printable(report.interval_method)}")
    if report.measures:
        lines.append(printable("means: " + ", ".join(f"{name} {value:.4g}" for name, value in report.measures.items())))
    if report.reliability:
        lines += _reliability(report.reliability)
    if report.model:
        lines += _model_use(report.model)
    if report.flags:
        lines.append("replies: " + ", ".join(f"{number:,} {flag}" for flag, number in report.flags.items()))
    lines += [f"warning: {warning}" for warning in report.warnings]
    if report.first_infra_error:
        lines.append(f"first infra_error: {printable(report.first_infra_error)}")
    parts = [counts(report.counts), f"{report.pending:,} pending" if report.pending else ""]
    cached = f" ({report.cached:,} from the cache)" if report.cached else ""
    return [*lines, ", ".join(filter(None, parts)) + cached, printable(_summary(report))]


def _scores(by_reward: Mapping[str, Mapping[str, Estimate]]) -> list[str]:
    names = list(dict.fromkeys(chain.from_iterable(by_reward.values())))
    rows = [
        [printable(reward), *(score(estimates[name], name) if name in estimates else "" for name in names)]
        for reward, estimates in by_reward.items()
    ]
    return table([["", *(f"{name} [95% interval]" for name in names)], *rows]) if rows else []


def _reliability(figures: Reliability) -> Iterator[str]:
    if figures.final_success is not None:
        line = f"reliability: {figures.final_success:.1%} of trials got a verdict"
        if figures.first_attempt_success is not None:
            line += f", {figures.first_attempt_success:.1%} at the first attempt"
            line += f", with {figures.retries_per_trial:.2f} retries per trial"
        failed = figures.setbacks.by_outcome if figures.setbacks else {}
        yield line + (f" (attempts: {_numbers(failed)})" if failed else "")
    if figures.infra_errors:
        yield f"infra errors: {_numbers(figures.infra_errors, '; ')}"
    for name, times in (("model latency", figures.model_latency), ("CPU for a program", figures.grading_cpu)):
        if times:
            yield f"{name}: {_percentiles(times)}"
    if figures.recorded:
        yield f"recorded: {counted(figures.recorded, 'verdict')} that needed a judge or a live box"
    if figures.shared_process:
        yield f"shared process: for {counted(figures.shared_process, 'verdict')}, {phrases.SHARED_PROCESS}"


def _numbers(by_name: Mapping[str, int], separator: str = ", ") -> str:
    return printable(separator.join(f"{number:,} {name}" for name, number in by_name.items()))


def _percentiles(times: Percentiles) -> str:
    return f"p50 {times.p50:g} s, p90 {times.p90:g} s, p99 {times.p99:g} s, max {times.max:g} s"


def _breakdown(report: Report) -> Iterator[str]:
    """Tables of the first metric for each view. A view `from_X` is shown beside the view X if they have the same
    groups."""
    for view, groups in report.breakdown.items():
        if view.startswith("from_") or len(groups) < 2:
            continue
        metric = next(iter(next(iter(groups.values())).metrics))
        columns = {f"{metric} [95% interval]": groups}
        onward = report.breakdown.get(f"from_{view}", {})
        if onward.keys() == groups.keys():
            columns[f"from that {view} on"] = onward
        rows = [[printable(view), *(cell for title in columns for cell in ("tasks", title))]]
        for name in islice(groups, _GROUPS_LISTED):
            cells = (
                (f"{column[name].tasks:,}", score(column[name].metrics[metric], metric)) for column in columns.values()
            )
            rows.append([printable(name), *chain.from_iterable(cells)])
        yield from table(rows)
        if len(groups) > _GROUPS_LISTED:
            yield f"and {len(groups) - _GROUPS_LISTED:,} more, in report.json"
        yield ""


def _model_use(use: ModelUse) -> list[str]:
    faults = _numbers(use.faults)
    calls = (
        f"calls: {use.calls:,}; {use.first_attempt_success:.1%} of trials answered at the first attempt and "
        f"{use.final_success:.1%} in the end, with {use.retries_per_trial:.2f} retries per trial"
    )
    tokens = f"tokens: {use.input_tokens:,} in, {use.output_tokens:,} out"
    if use.cost is not None:
        tokens += f", cost {use.cost:,.4f}"
    if use.calls_charged_as_reserved:
        tokens += f" ({counted(use.calls_charged_as_reserved, 'call')} without usage, counted at the worst case)"
    if use.paid_by:
        tokens += f"; run {printable(use.paid_by)} made and paid for the answers' calls"
    return [calls, *([f"faults: {faults}"] if faults else []), tokens]


def _summary(report: Report) -> str:
    about = phrases.taskset(report.taskset, report.dataset_version, report.tasks, report.taskset_tasks)
    missing = report.trials - sum(number for status, number in report.counts.items() if status.is_capability)
    gap = f"{missing:,} of {counted(report.trials, 'trial')} without a capability verdict"
    if report.headline is None:
        return f"{about}: no score; invalid ({printable(report.damage or gap)}); run {report.run_id}"
    reward, name, estimate = report.headline
    standing = f"partial ({gap})" if missing else report.validity
    qualifiers = f" ({', '.join(report.qualifiers)})" if report.qualifiers else ""
    quoted = f"{about}: {reward} {name} {score(estimate, name)}{qualifiers}"
    return "; ".join(filter(None, [quoted, phrases.cut_off(report.cut_off), standing, f"run {report.run_id}"]))
