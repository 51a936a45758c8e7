"""`table`."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from evalplane.app import run_names
from evalplane.app.backends import connect
from evalplane.domain.comparison import Table
from evalplane.domain.errors import BadInput
from evalplane.domain.report import MEAN, Estimate
from evalplane.domain.text import printable
from evalplane.reports import phrases, terminal
from evalplane.reports.formats import csv_lines, markdown_table, markdown_text
from evalplane.reports.reader import RunReader
from evalplane.reports.run_folder import as_json
from evalplane.reports.tables import Checkpoint, checkpoint_series, has_score, lay_out, left_out, usual_keys


class Choice(NamedTuple):
    names: Sequence[str]
    labels: Mapping[str, str]
    by: Sequence[str]
    reward: str | None
    metric: str | None


def table(choice: Choice, across: str | None, output: Path | None, layout: str, server: str | None) -> None:
    if output and not (across and output.suffix.lower() in (".html", ".svg")):
        raise BadInput("-o writes a chart: give --chart KEY, and a name that ends in .html or .svg")
    with _opened(choice.names, server) as everything:
        opened, notes = _chosen(everything, choice, across)
        by = choice.by or usual_keys([source.run for source in opened])
        by = [*(key for key in by if key != across), *filter(None, [across])]
        result = lay_out(opened, by, choice.reward, choice.metric)
    result = result.model_copy(update={"notes": [*result.notes, *notes]})
    series = checkpoint_series(result, across) if across else {}
    metric = MEAN if any(column.metric == MEAN for column in result.columns) else result.columns[0].metric
    if output and across:
        _write_chart(output, across, series, metric, [*result.notes, *left_out(_invalid(result), "without a score")])
    note_lines = [printable(f"note: {note}") for note in result.notes]
    if layout == "json":
        print(as_json(result), end="")
    elif layout == "csv":
        print("".join(csv_lines(_long_rows(result))), end="")
        sys.stderr.writelines(f"{line}\n" for line in note_lines)
    elif layout == "markdown":
        print("\n".join([*markdown_table(_rows(result)), *(f"\n{markdown_text(note)}" for note in result.notes)]))
    else:
        cells = terminal.table([[cell or "-" for cell in row] for row in _rows(result)])
        print(
            "\n".join(
                [
                    *cells,
                    f"intervals: {result.interval_method}",
                    *note_lines,
                    *terminal.checkpoint_lines(across or "", series, metric),
                ]
            )
        )


@contextmanager
def _opened(names: Sequence[str], server: str | None) -> Iterator[Sequence[RunReader]]:
    if names:
        with run_names.open_runs(names, server) as opened:
            yield opened
    else:
        with connect(server) as backend:
            yield [backend.read(run) for run in backend.runs()]


def _chosen(everything: Sequence[RunReader], choice: Choice, across: str | None) -> tuple[list[RunReader], list[str]]:
    """The runs for the table, and notes on the omitted runs that the user may expect to see."""
    chosen, omitted = [], defaultdict(list)
    # If no run has the reward, the table's error lists those that there are.
    has_reward = any(choice.reward in source.run.manifest.rewards for source in everything)
    for source in everything:
        run = source.run
        if not choice.labels.items() <= run.spec.labels.items():
            if choice.names:
                omitted[f"without the label {phrases.labels(choice.labels)}"].append(run.id)
        elif across and across not in run.spec.labels:
            omitted[f"without the label {across}"].append(run.id)
        elif has_reward and choice.reward not in run.manifest.rewards:
            omitted[f"without the reward {choice.reward}"].append(run.id)
        elif not choice.names and run.manifest.solver.kind == "person":
            omitted["played by a person"].append(run.id)
        elif not choice.names and run.successor and not has_score(run):
            omitted["with no score, continued as a newer one"].append(run.id)
        else:
            chosen.append(source)
    notes = [note for why, run_ids in omitted.items() for note in left_out(run_ids, why)]
    if not chosen and has_reward and f"without the reward {choice.reward}" in omitted:
        raise BadInput(f"none of these runs has the reward {choice.reward}")
    if not chosen:
        wanted = ", ".join(filter(None, [phrases.labels(choice.labels), across]))
        raise BadInput(f"no run has the label {wanted}" if wanted else "there are no runs yet")
    return chosen, notes


def _invalid(result: Table) -> list[str]:
    return [cell.run_id for row in result.rows for cell in row.cells if cell and cell.score is None]


def _rows(result: Table) -> list[list[str]]:
    head = [*result.by, *(f"{column.title}: {column.reward} {column.metric}" for column in result.columns)]
    metrics = [column.metric for column in result.columns]
    return [head, *([*row.key, *map(phrases.table_cell, row.cells, metrics)] for row in result.rows)]


def _long_rows(result: Table) -> Iterator[list[object]]:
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
    from evalplane.reports.html.checkpoints import checkpoint_page, checkpoint_svg  # Its templates are slow to load.

    draw = checkpoint_svg if path.suffix.lower() == ".svg" else checkpoint_page
    try:
        path.write_text(draw(f"Score by {across}", across, series, metric, notes), encoding="utf-8")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
