"""`compare`."""

import math
from collections.abc import Sequence

from evalplane.app import run_names
from evalplane.cli.exits import INCOMPLETE, OK
from evalplane.domain.comparison import Gate, GateOn
from evalplane.domain.errors import BadInput
from evalplane.domain.report import MEAN
from evalplane.reports import comparison, terminal
from evalplane.reports.comparison import ComparedRun, usual_metric
from evalplane.reports.run_folder import as_json as json_text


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
    print(json_text(result).rstrip() if as_json else "\n".join(terminal.comparison_lines(result)))
    return INCOMPLETE if any(contrast.passes_gate is False for contrast in result.contrasts) else OK
