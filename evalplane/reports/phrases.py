"""Figures and facts in words, for every format of a report. Each format escapes them in its own way."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from evalplane.domain.failures import Status, Validity, validity
from evalplane.domain.models import ModelCall
from evalplane.domain.report import MEAN, Estimate, Note, Percentiles, Report
from evalplane.domain.runs import Manifest, Run
from evalplane.domain.text import counted, printable, shorten, size_text
from evalplane.domain.traces import Trace
from evalplane.domain.trials import TrialRecord
from evalplane.reports.comparison import solver_title
from evalplane.reports.trial_matrix import PENDING, STATES

Facts = list[tuple[str, str]]

SHARED_PROCESS = "the tests had to run in the program's own process, where a result is easier to forge"

_TASKS_NAMED, _MAX_FACTS = 8, 40


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def value(number: float, metric: str) -> str:
    return figure(number) if metric == MEAN else f"{number:.1%}"


def score(estimate: Estimate, metric: str) -> str:
    if estimate.value_if_missing_pass > estimate.value:
        return f"{value(estimate.value, metric)} to {value(estimate.value_if_missing_pass, metric)}"
    return value(estimate.value, metric)


def interval(estimate: Estimate, metric: str) -> str:
    return f"{value(estimate.low, metric)} to {value(estimate.high, metric)}"


def estimate(estimate: Estimate, metric: str) -> str:
    return f"{score(estimate, metric)} [{value(estimate.low, metric)}, {value(estimate.high, metric)}]"


def difference(number: float, metric: str) -> str:
    """Formats a signed difference, in percentage points unless the metric is a mean."""
    return (f"{number:+.4g}" if metric == MEAN else f"{number * 100:+.1f}").replace("-", "\N{MINUS SIGN}", number < 0)


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds * 1000:.3g} ms" if 0 < seconds < 0.9995 else f"{round(seconds, 1):g} s"
    for large, large_unit, small, small_unit in ((86_400, "d", 3600, "h"), (3600, "h", 60, "min")):
        whole = round(seconds / small) * small
        if whole >= large:
            remainder = f" {whole % large // small} {small_unit}" if whole % large else ""
            return f"{whole // large} {large_unit}{remainder}"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if rest else f"{minutes} min"


def solver(run: Run) -> str:
    return solver_title(run)


def cut_off(replies: int) -> str:
    if not replies:
        return ""
    return "1 reply cut off" if replies == 1 else f"{replies:,} replies cut off"


def taskset(name: str, version: str, tasks: int, total: int) -> str:
    version = "(custom dataset)" if version == "custom" else version
    return f"{name} {version}, " + (f"subset of {tasks:,}/{total:,} tasks" if tasks < total else counted(tasks, "task"))


def scope(manifest: Manifest) -> str:
    dataset = manifest.dataset
    about = taskset(manifest.taskset, dataset.version, manifest.tasks, dataset.tasks)
    return printable(f"{about}, {counted(manifest.trials, 'trial')}")


def counts(by_state: Mapping[Any, int]) -> str:
    return ", ".join(f"{by_state[state]:,} {state}" for state in STATES if by_state.get(state))


def in_order(counts: Mapping[Any, int], total: int) -> dict[str, int]:
    """Returns the counts in display order, with the rest of `total` as pending."""
    known = {**counts, PENDING: total - sum(counts.values())}
    return {state: known[state] for state in STATES if known.get(state)}


def note(note: Note, tasks: int) -> str:
    trials = sum(map(len, note.samples.values()))
    if not trials and len(note.tasks) == tasks > _TASKS_NAMED:
        return f"all {tasks:,} tasks {note.text}"
    named = _first_few(
        [_with_samples(task_id, note.samples.get(task_id, [])) for task_id in note.tasks[: _TASKS_NAMED + 1]]
    )
    return f"{counted(trials, 'answer') if trials else counted(len(note.tasks), 'task')} {note.text}: {named}"


def _with_samples(task_id: str, samples: Sequence[int]) -> str:
    if not any(samples):  # Sample 0 is the one that is shown when none is named.
        return task_id
    return f"{task_id} ({'sample' if len(samples) == 1 else 'samples'} {_first_few(list(map(str, samples)))})"


def _first_few(names: Sequence[str]) -> str:
    return ", ".join([*names[:_TASKS_NAMED], "..."] if len(names) > _TASKS_NAMED else names)


def reward_meanings(taskset: str, rewards: Collection[str]) -> str:
    """Explains rewards whose names are not self-explanatory, or returns ""."""
    if taskset != "livecodebench" or "own_rules" not in rewards:
        return ""
    return "solved is by the leaderboard's rules, and own_rules by evalplane's extraction and comparison"


def judged(by_status: Mapping[Status, int]) -> int:
    return sum(number for status, number in by_status.items() if status.is_capability)


def passed_share(run: Run) -> str:
    """Formats the pass rate.

    While a run is active, it is over the verdicts so far. Afterwards, missing verdicts make it a range, so that they
    cannot raise it.
    """
    verdicts, passed, trials = judged(run.counts), run.counts.get(Status.PASSED, 0), run.manifest.trials
    if not verdicts or run.counts.get(Status.SCORED) or run.damage:
        return ""
    if run.state in ("running", "queued") or verdicts == trials:
        return f"{passed / verdicts:.1%}"
    if validity(trials, verdicts, damaged=False) is Validity.INVALID:
        return ""
    return f"{passed / trials:.1%} to {(passed + trials - verdicts) / trials:.1%}"


def standing(report: Report) -> str:
    if report.validity is Validity.VALID:
        return "Every trial has a capability verdict."
    if report.damage:
        return f"An artifact cannot be trusted, so there is no score: {report.damage}"
    gap = f"No capability verdict for {report.trials - judged(report.counts):,} of {counted(report.trials, 'trial')}"
    if report.validity is Validity.INVALID:
        return f"{gap}. That is over a tenth, so there is no score."
    return f"{gap}. Each score is a range, from all of them failing to all passing."


def provenance(run: Run) -> Facts:
    manifest, limits = run.manifest, run.manifest.limits
    scaled = f" or {limits.time_factor:g} times the reference" if limits.time_factor else ""
    model = manifest.solver.model
    sampling = model.model_dump(include={"temperature", "top_p", "max_tokens", "seed"}) if model else {}
    return _given(
        ("Run", f"{run.id} ({run.state})"),
        ("Started", f"{run.created_at:%Y-%m-%d %H:%M} UTC" + (f" by {run.owner}" if run.owner else "")),
        ("Taskset", scope(manifest)),
        ("Options", _pairs(manifest.options)),
        ("Solver", solver(run) + (", sanitized" if manifest.solver.sanitize else "")),
        *lineage(run),
        ("Sampling", _pairs({name: setting for name, setting in sampling.items() if setting is not None})),
        ("Labels", _pairs(run.spec.labels)),
        ("Sandbox", f"{manifest.tier}, {manifest.runtime.python}"),
        ("Limits", f"{size_text(limits.memory)}, {limits.time:g} s{scaled} for each test"),
        ("Manifest", manifest.digest),
        ("Dataset", manifest.dataset.digest),
        ("Grader", manifest.grader_digest),
    )


def lineage(run: Run) -> Facts:
    """The runs that this one took its answers from, or passed them on to."""
    continued = [
        f"run {earlier.run_id} (grader {earlier.grader_digest[:12]}), keeping {counted(earlier.answers_kept, 'answer')}"
        for earlier in run.manifest.predecessors
    ]
    source = run.manifest.solver.run_id
    return _given(
        ("Answers from", source and f"run {source}"),
        ("Continues", "; ".join(continued)),
        ("Continued as", run.successor and f"run {run.successor}"),
    )


def reliability(report: Report) -> Facts:
    return _given(*_machinery(report), *_model_use(report), ("First infra_error", report.first_infra_error))


def measures(report: Report) -> Facts:
    return [(name, figure(mean)) for name, mean in report.measures.items()]


def _machinery(report: Report) -> Iterator[tuple[str, object]]:
    stats = report.reliability
    if stats:
        yield "Got a capability verdict", _share(stats.final_success, "of trials")
        yield "At the first attempt", _share(stats.first_attempt_success, "of trials")
        yield "Retries per trial", stats.retries_per_trial is not None and f"{stats.retries_per_trial:.2f}"
        yield "Failed attempts", stats.setbacks and _numbers(stats.setbacks.by_outcome)
        yield "Infra errors", _numbers(stats.infra_errors, "; ")
        yield "CPU for a program", _percentiles(stats.grading_cpu)
        yield "Model latency", _percentiles(stats.model_latency)
        yield "Recorded", stats.recorded and f"{counted(stats.recorded, 'verdict')} that needed a judge or a live box"
        yield (
            "Shared process",
            stats.shared_process and f"for {counted(stats.shared_process, 'verdict')}, {SHARED_PROCESS}",
        )
    yield "From the cache", report.cached and counted(report.cached, "verdict")
    yield "Flagged replies", _numbers(report.flags)


def _model_use(report: Report) -> Iterator[tuple[str, object]]:
    use = report.model
    if use:
        yield "Model calls", f"{use.calls:,}, with {use.retries_per_trial:.2f} retries per trial"
        yield "Answered", f"{use.first_attempt_success:.1%} at the first call, {use.final_success:.1%} in the end"
        yield "Failed calls", _numbers(use.faults)
        unknown = use.calls_charged_as_reserved
        worst = f" ({counted(unknown, 'call')} without usage, counted at the worst case)" if unknown else ""
        yield "Tokens", f"{use.input_tokens:,} in, {use.output_tokens:,} out{worst}"
        yield "Cost", use.cost is not None and f"{use.cost:,.4f}"
        yield "Paid by", use.paid_by and f"run {use.paid_by}, which made the answers' calls"


def verdict(record: TrialRecord) -> Facts:
    verdict, used = record.verdict, record.verdict.resources
    suites = list(verdict.suites.items())[:_MAX_FACTS]
    return _given(
        ("Status", verdict.status + (" (recorded: it cannot be replayed)" if verdict.recorded else "")),
        ("Grading", verdict.grading == "shared_process" and "shared process"),
        ("Rewards", figures(verdict.rewards)),
        ("Metrics", figures(verdict.metrics)),
        *((f"{name.capitalize()} tests", f"{suite.status}, {counted(suite.tests, 'test')}") for name, suite in suites),
        ("CPU time", used.cpu_seconds and duration(used.cpu_seconds)),
        ("Peak memory", used.peak_memory_bytes and size_text(used.peak_memory_bytes)),
        ("Flags", record.answer and ", ".join(record.answer.flags)),
        ("Notes", ", ".join(verdict.notes)),
    )


def call(call: ModelCall) -> str:
    usage = call.reply.usage
    tokens = usage and f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    return _listed(call.reply.model, tokens, duration(call.latency_seconds), f"ended with {call.reply.finish_reason}")


def trace(trace: Trace) -> str:
    tokens = (
        trace.input_tokens or trace.output_tokens
    ) and f"{trace.input_tokens:,} tokens in, {trace.output_tokens:,} out"
    turns, took = trace.turns and counted(trace.turns, "turn"), trace.seconds and duration(trace.seconds)
    return _listed(trace.agent, trace.model, turns, tokens, took, trace.ending and f"ended with {trace.ending}")


def as_json(data: object, indent: int | None = 2) -> str:
    return json.dumps(data, indent=indent, ensure_ascii=False, default=str)


def _given(*facts: tuple[str, object]) -> Facts:
    return [(name, shorten(str(text), 2000)) for name, text in facts if text]


def _listed(*parts: object) -> str:
    return " \N{MIDDLE DOT} ".join(str(part) for part in parts if part)


def _pairs(given: Mapping[str, Any]) -> str:
    texts = {name: ",".join(map(str, item)) if isinstance(item, list) else str(item) for name, item in given.items()}
    return " ".join(f"{name}={shorten(text, 200)}" for name, text in texts.items())


def figures(by_name: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {figure(number)}" for name, number in by_name.items())


def _numbers(by_name: Mapping[Any, int], separator: str = ", ") -> str:
    return separator.join(f"{number:,} {name}" for name, number in by_name.items())


def _share(share: float | None, suffix: str) -> str:
    return "" if share is None else f"{share:.1%} {suffix}"


def _percentiles(times: Percentiles | None) -> str:
    names = ("p50", "p90", "p99", "max") if times else ()
    return ", ".join(f"{name} {duration(getattr(times, name))}" for name in names)
