"""Holds a suite's runs, or single runs, against a baseline."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from evalplane.app import run_names
from evalplane.app.backends import remote_backend
from evalplane.app.baselines import read_baseline
from evalplane.app.output_files import replacing
from evalplane.app.suites.backends import SuiteBackend, connect_suites
from evalplane.app.suites.config import naming
from evalplane.app.suites.evaluate import SuiteOptions, preview_suite
from evalplane.app.suites.names import OpenedSuite, names_suite_files, open_suite
from evalplane.domain.comparison import GateOn
from evalplane.domain.errors import BadInput, NotFound
from evalplane.domain.gates import GateResult, GateRule
from evalplane.domain.report import MEAN
from evalplane.domain.runs import RunSpec
from evalplane.domain.suite_config import Override, SuiteConfig
from evalplane.reports import phrases
from evalplane.reports.gates import BaselineRun, GatedRun, baseline_name, check_gate, choose_baseline, junit_xml
from evalplane.reports.reader import RunReader


def gate_rule(baseline: Mapping[str, object] | str, fail_below: float | None, on: GateOn | None) -> GateRule:
    """With no threshold, the gate fails a run that is significantly worse."""
    if fail_below is not None and not math.isfinite(fail_below):
        raise BadInput("--fail-below takes a number of points, such as -1")
    if not baseline:
        raise BadInput("name the baseline, as in: --baseline step=1000")
    default: GateOn = "high" if fail_below is None else "estimate"
    return GateRule.model_validate({"baseline": baseline, "fail_below": fail_below or 0.0, "on": on or default})


def gate(names: Sequence[str], rule: GateRule, server: str | None) -> GateResult:
    """Each name is a suite's or a run's."""
    with ExitStack() as stack:
        gated = [run for name in names for run in _open(stack, name, server)]
        return gate_runs(stack, ", ".join(names), gated, rule, server)


def gate_runs(stack: ExitStack, name: str, gated: Sequence[GatedRun], rule: GateRule, server: str | None) -> GateResult:
    """Where only some of the runs have the baseline's labels, those are the baselines of the others. Where all have
    them, as on a main branch, their baselines are earlier runs."""
    labels = rule.baseline
    if isinstance(labels, str):
        return check_gate(name, gated, open_baselines(stack, rule, server), rule)
    own = [BaselineRun(run.model, run.reader) for run in gated if run.reader and _has_labels(run.reader, labels)]
    ids = {baseline.reader.run.id for baseline in own}
    others = [run for run in gated if not (run.reader and run.reader.run.id in ids)]
    if own and any(run.reader for run in others):
        return check_gate(name, others, own, rule)
    baselines = open_baselines(stack, rule, server)
    if own:
        first = min(baseline.reader.run.created_at for baseline in own)
        baselines = [baseline for baseline in baselines if baseline.reader.run.created_at < first]
    return check_gate(name, gated, baselines, rule)


def with_early_stops(config: SuiteConfig, rule: GateRule, options: SuiteOptions) -> SuiteConfig:
    """Gives each run a stop rule against its baseline. A stop rule tests only the headline score, so a column with
    another is run whole."""
    columns, overrides = {column.name: column for column in config.layout().tasksets}, []
    with ExitStack() as stack:
        baselines = open_baselines(stack, rule, options.server)
        remote = stack.enter_context(remote_backend(options.server)) if options.server else None
        owner = remote.client.info().token.owner if remote else None
        for cell, manifest in preview_suite(config, options):
            column = columns[cell.taskset]
            if column.reward not in (None, manifest.rewards[-1]) or column.metric not in (None, "pass@1", MEAN):
                continue
            with naming(cell):
                # When the suite is resumed, its own runs are in the store, and may have the baseline's labels.
                labels = cell.parsed(RunSpec).labels
                others = [baseline for baseline in baselines if baseline.reader.run.spec.labels != labels or not labels]
                baseline = choose_baseline(cell.model, manifest, owner, others)
                if baseline is None:
                    raise BadInput(f"{baseline_name(rule)} has no run on the same tasks")
                until = {"baseline": read_baseline(baseline.reader).model_dump(), "fail_below": rule.fail_below}
            overrides.append(Override.model_validate({"models": cell.model, "tasksets": cell.taskset, "until": until}))
    return config.model_copy(update={"overrides": (*config.overrides, *overrides)})


def check_baseline_exists(rule: GateRule, server: str | None) -> None:
    """Only a baseline that is named has to. One with labels may be among the runs that are about to start."""
    if isinstance(rule.baseline, str):
        with ExitStack() as stack:
            open_baselines(stack, rule, server)


def open_baselines(stack: ExitStack, rule: GateRule, server: str | None) -> list[BaselineRun]:
    if isinstance(rule.baseline, str):
        return [BaselineRun(run.model, run.reader) for run in _open(stack, rule.baseline, server) if run.reader]
    return _labelled(stack.enter_context(connect_suites(server)), rule.baseline)


def gated_cells(opened: OpenedSuite) -> list[GatedRun]:
    columns = {column.name: column for column in opened.suite.tasksets}
    return [
        GatedRun(
            cell.model,
            cell.taskset,
            opened.readers.get(cell.run_id),
            columns[cell.taskset].reward,
            columns[cell.taskset].metric,
        )
        for cell in opened.suite.cells
    ]


def write_junit(path: Path, result: GateResult) -> None:
    with suppress(OSError):  # Writing the file then gives the cause.
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(junit_xml(result).encode())


def _open(stack: ExitStack, name: str, server: str | None) -> list[GatedRun]:
    if names_suite_files(name) or not run_names.named_files(name):
        with suppress(NotFound):
            return gated_cells(stack.enter_context(open_suite(name, server)))
    reader = stack.enter_context(run_names.open_run(name, server))
    return [GatedRun(phrases.solver_name(reader.run), reader.run.manifest.taskset, reader)]


def _labelled(backend: SuiteBackend, labels: Mapping[str, str]) -> list[BaselineRun]:
    rows = {cell.run_id: cell.model for suite in backend.matching() for cell in suite.cells}
    readers = (backend.runs.read(run) for run in backend.runs.runs())
    found = []
    for reader in readers:
        run, origin = reader.run, reader.run.manifest.solver.origin
        if _has_labels(reader, labels):
            row = rows.get(run.id) or (rows.get(origin.run_id) if origin else None)
            found.append(BaselineRun(row or phrases.solver_name(run), reader, is_found_by_label=True))
    return found


def _has_labels(reader: RunReader, labels: Mapping[str, str]) -> bool:
    return labels.items() <= reader.run.spec.labels.items()
