"""`compare`."""

import math
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from evalplane.cli.exits import INCOMPLETE, OK
from evalplane.cli.flags import AsJson, MetricName, RewardName, Server
from evalplane.domain.errors import BadInput

app = typer.Typer()


@app.command()
def compare(
    names: Annotated[list[str], Argument(metavar="BASELINE RUN...", help="Ids, folders or bundles.")],
    reward: RewardName = None,
    metric: MetricName = None,
    fail_below: Annotated[
        float | None, Option(metavar="POINTS", help="Exit with 1 if a run's difference is below this, such as -1.")
    ] = None,
    gate_on: Annotated[
        Literal["estimate", "low", "high"],
        Option(help="What --fail-below holds: the difference or an end of its interval."),
    ] = "estimate",
    force: Annotated[
        bool, Option("--force", help="Compare although data or graders differ, or a run is invalid.")
    ] = False,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs with a baseline, task by task."""
    from evalplane.app import run_names
    from evalplane.domain.comparison import Gate
    from evalplane.domain.report import MEAN
    from evalplane.reports import comparison, terminal
    from evalplane.reports.comparison import ComparedRun, default_metric
    from evalplane.reports.run_folder import as_json as json_text

    if len(names) < 2:
        raise BadInput("name a baseline and at least one more run, as in: evalplane compare A B")
    if fail_below is not None and not math.isfinite(fail_below):
        raise BadInput("--fail-below takes a number of points, such as -1")
    if fail_below is None and gate_on != "estimate":
        raise BadInput("--gate-on goes with --fail-below POINTS")
    with run_names.open_runs(names, server) as opened:
        compared = [ComparedRun(source.name, source.run, source.scores()) for source in opened]
    metric = metric or default_metric(compared, reward or compared[0].run.manifest.rewards[-1])
    gate = None if fail_below is None else Gate(threshold=fail_below / (1 if metric == MEAN else 100), on=gate_on)
    result = comparison.compare(compared, reward=reward, metric=metric, force=force, gate=gate)
    print(json_text(result).rstrip() if as_json else "\n".join(terminal.comparison_lines(result)))
    raise typer.Exit(INCOMPLETE if any(contrast.passes_gate is False for contrast in result.contrasts) else OK)
