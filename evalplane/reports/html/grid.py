"""The task-by-sample grid. It draws a cell for each trial, or for a large run each verdict's share of a column."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from evalplane.domain.text import counted
from evalplane.reports import phrases
from evalplane.reports.trial_matrix import STATES, TrialMatrix

COLUMNS_PER_BLOCK = 10

_MAX_TASKS, _MAX_SAMPLES, _MAX_CELLS = 1200, 64, 16_000
_MAX_SHARED_COLUMNS, _SHARED_HEIGHT = 400, 64


class GridColumn(NamedTuple):
    x: int
    title: str
    task_id: str
    first_task: int
    tasks: int
    trials: int


class GridBlock(NamedTuple):
    """A group of columns. Blocks wrap like words, so that the grid fits any screen."""

    label: str
    columns: list[GridColumn]
    paths: dict[str, str]  # SVG path data, by state


class Grid(NamedTuple):
    blocks: list[GridBlock]
    pitch: int  # the distance from one column to the next
    width: int
    height: int
    caption: str


def lay_out(matrix: TrialMatrix) -> Grid:
    tasks, samples = len(matrix.task_ids), max(matrix.trials)
    is_exact = tasks <= _MAX_TASKS and samples <= _MAX_SAMPLES and tasks * samples <= _MAX_CELLS
    step = 1 if is_exact else -(-tasks // _MAX_SHARED_COLUMNS)
    pitch = 21 if tasks <= 50 else 15 if is_exact and samples <= 4 and tasks <= 420 else 10
    row = pitch if samples <= 4 or (pitch == 21 and samples <= 10) else max(2, 80 // samples)
    blocks, width = [], pitch - (2 if pitch > 10 else 1)
    for first in range(0, tasks, step * COLUMNS_PER_BLOCK):
        columns, paths = [], defaultdict[str, list[str]](list)
        for place, task in enumerate(range(first, min(first + step * COLUMNS_PER_BLOCK, tasks), step)):
            slots, x = matrix.span(task, step), place * pitch
            counts, last = matrix.counts(slots), min(task + step, tasks) - 1
            for state, y, height in _cells(matrix, slots, row, width) if is_exact else _shares(counts):
                paths[state].append(f"M{x} {y:g}h{width}v{height:g}h-{width}z")
            name = matrix.task_ids[task] + (f" to {matrix.task_ids[last]}" if last > task else "")
            title = f"{name}: {phrases.counts(counts)}"
            columns.append(GridColumn(x, title, matrix.task_ids[task], task, last - task + 1, len(slots)))
        blocks.append(
            GridBlock(matrix.task_ids[first], columns, {state: "".join(parts) for state, parts in paths.items()})
        )
    return Grid(blocks, pitch, width, samples * row if is_exact else _SHARED_HEIGHT, _caption(is_exact, samples, step))


def _cells(matrix: TrialMatrix, slots: range, row: int, width: int) -> Iterator[tuple[str, float, float]]:
    codes = matrix.codes[slots.start : slots.stop]
    if row >= 8:
        yield from ((STATES[code], sample * row, min(width, row - 1)) for sample, code in enumerate(codes))
        return
    y = 0
    for code, alike in groupby(codes):
        height = row * len(list(alike))
        yield STATES[code], y, height
        y += height


def _shares(counts: dict[str, int]) -> Iterator[tuple[str, float, float]]:
    """Stacks the states' shares from the bottom up. A minimum height keeps rare states visible."""
    total = sum(counts.values())
    heights = {state: max(number / total, 1.5 / _SHARED_HEIGHT) for state, number in counts.items()}
    y, scale = float(_SHARED_HEIGHT), _SHARED_HEIGHT / sum(heights.values())
    for state, height in heights.items():
        y -= height * scale
        yield state, round(y, 1), round(height * scale, 1)


def _caption(is_exact: bool, samples: int, step: int) -> str:
    if is_exact:
        return (
            "One square for each task." if samples == 1 else "One column for each task, with its samples from the top."
        )
    return f"One column for {'each task' if step == 1 else counted(step, 'task')}, with the share of each verdict."
