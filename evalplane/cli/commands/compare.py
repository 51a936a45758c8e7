"""`compare` and `table`."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from evalplane.cli.exits import INCOMPLETE, OK
from evalplane.cli.flags import AsJson, MetricName, RewardName, Server, parse_labels
from evalplane.domain.errors import BadInput
from evalplane.domain.text import printable

if TYPE_CHECKING:
    from evalplane.domain.comparison import Table
    from evalplane.reports.reader import RunReader
    from evalplane.reports.tables import Checkpoint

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


@app.command()
def table(
    names: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="By default, all in the store.")] = None,
    label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Only runs with this label.")] = None,
    by: Annotated[
        list[str] | None, Option(metavar="KEY", help="A label, solver or run, for the rows.  [default: every label]")
    ] = None,
    chart: Annotated[str | None, Option(metavar="KEY", help="Chart the score across this label, such as step.")] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the chart as .html or .svg.")
    ] = None,
    reward: RewardName = None,
    metric: MetricName = None,
    layout: Annotated[Literal["text", "markdown", "csv"], Option("--format", help="Of the table.")] = "text",
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Lay out many runs by label and taskset, or chart a score across checkpoints."""
    from evalplane.domain.report import MEAN
    from evalplane.reports import terminal
    from evalplane.reports.formats import csv_lines, markdown_table, markdown_text
    from evalplane.reports.run_folder import as_json as json_text
    from evalplane.reports.tables import build_table, checkpoint_series, default_keys, left_out

    if as_json and layout != "text":
        raise BadInput(f"--json does not go together with --format {layout}")
    if output and not (chart and output.suffix.lower() in (".html", ".svg")):
        raise BadInput("-o writes a chart: give --chart KEY, and a name that ends in .html or .svg")
    with _opened(names or [], server) as everything:
        opened, notes = _chosen(everything, parse_labels(label or []), reward, chart, are_named=bool(names))
        keys = by or default_keys([source.run for source in opened])
        keys = [*(key for key in keys if key != chart), *filter(None, [chart])]
        result = build_table(opened, keys, reward, metric)
    result = result.model_copy(update={"notes": [*result.notes, *notes]})
    series = checkpoint_series(result, chart) if chart else {}
    charted = MEAN if any(column.metric == MEAN for column in result.columns) else result.columns[0].metric
    if output and chart:
        _write_chart(output, chart, series, charted, [*result.notes, *left_out(_invalid(result), "without a score")])
    note_lines = [printable(f"note: {note}") for note in result.notes]
    if as_json:
        print(json_text(result), end="")
    elif layout == "csv":
        print("".join(csv_lines(_long_rows(result))), end="")
        sys.stderr.writelines(f"{line}\n" for line in note_lines)
    elif layout == "markdown":
        print("\n".join([*markdown_table(_rows(result)), *(f"\n{markdown_text(note)}" for note in result.notes)]))
    else:
        cells = terminal.table([[cell or "-" for cell in row] for row in _rows(result)])
        print(*cells, f"intervals: {result.interval_method}", *note_lines, sep="\n")
        for line in terminal.checkpoint_lines(chart or "", series, charted):
            print(line)


@contextmanager
def _opened(names: Sequence[str], server: str | None) -> Iterator[Sequence[RunReader]]:
    from evalplane.app import run_names
    from evalplane.app.backends import connect

    if names:
        with run_names.open_runs(names, server) as opened:
            yield opened
    else:
        with connect(server) as backend:
            yield [backend.read(run) for run in backend.runs()]


def _chosen(
    everything: Sequence[RunReader],
    labels: Mapping[str, str],
    reward: str | None,
    across: str | None,
    *,
    are_named: bool,
) -> tuple[list[RunReader], list[str]]:
    """The runs for the table, and notes on the omitted runs that the user may expect to see."""
    from evalplane.reports import phrases
    from evalplane.reports.tables import has_score, left_out

    chosen, omitted = [], defaultdict(list)
    # If no run has the reward, the table's error lists those that there are.
    has_reward = any(reward in source.run.manifest.rewards for source in everything)
    for source in everything:
        run = source.run
        if not labels.items() <= run.spec.labels.items():
            if are_named:
                omitted[f"without the label {phrases.labels(labels)}"].append(run.id)
        elif across and across not in run.spec.labels:
            omitted[f"without the label {across}"].append(run.id)
        elif has_reward and reward not in run.manifest.rewards:
            omitted[f"without the reward {reward}"].append(run.id)
        elif not are_named and run.manifest.solver.kind == "person":
            omitted["played by a person"].append(run.id)
        elif not are_named and run.successor and not has_score(run):
            omitted["with no score, continued as a newer one"].append(run.id)
        else:
            chosen.append(source)
    notes = [note for why, run_ids in omitted.items() for note in left_out(run_ids, why)]
    if not chosen and has_reward and f"without the reward {reward}" in omitted:
        raise BadInput(f"none of these runs has the reward {reward}")
    if not chosen:
        wanted = ", ".join(filter(None, [phrases.labels(labels), across]))
        raise BadInput(f"no run has the label {wanted}" if wanted else "there are no runs yet")
    return chosen, notes


def _invalid(result: Table) -> list[str]:
    return [cell.run_id for row in result.rows for cell in row.cells if cell and cell.score is None]


def _rows(result: Table) -> list[list[str]]:
    from evalplane.reports import phrases

    head = [*result.by, *(f"{column.title}: {column.reward} {column.metric}" for column in result.columns)]
    metrics = [column.metric for column in result.columns]
    return [head, *([*row.key, *map(phrases.table_cell, row.cells, metrics)] for row in result.rows)]


def _long_rows(result: Table) -> Iterator[list[object]]:
    from evalplane.domain.report import Estimate

    head = [*result.by, "taskset", "tasks", "reward", "metric", "run_id", "validity", *Estimate.model_fields]
    yield [*head, "cut_off", "grader_digest", "regrade_of", "older_runs"]
    for row in result.rows:
        for column, cell in zip(result.columns, row.cells, strict=True):
            if cell:
                figures = dict(cell.score).values() if cell.score else [""] * len(Estimate.model_fields)
                about = [column.title, column.tasks, column.reward, column.metric, cell.run_id, cell.validity]
                origin = [column.grader_digest, cell.regrade_of, " ".join(cell.older_runs)]
                yield [*row.key, *about, *figures, cell.cut_off, *origin]


def _write_chart(
    path: Path, across: str, series: Mapping[str, Sequence[Checkpoint]], metric: str, notes: Sequence[str]
) -> None:
    from evalplane.app.output_files import replacing
    from evalplane.reports.html.checkpoints import draw_checkpoints

    chart = draw_checkpoints(path.suffix.lower(), f"Score by {across}", across, series, metric, notes)
    with replacing(path) as file:
        file.write(chart.encode())
