"""Writes a run as a bundle, or in another tool's format."""

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from evalplane.app import run_names
from evalplane.app.output_files import replacing
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.runs import Run
from evalplane.reports.bundles.archive import UnreadableFile
from evalplane.reports.bundles.bundle import Bundle
from evalplane.reports.bundles.writer import bundle_blocks
from evalplane.reports.run_folder import CONFIG, INPUTS, TRACES

if TYPE_CHECKING:
    from evalplane.app.training_data.rows import TrainingData, TrainingFormat

ForeignFormat = Literal["parquet", "inspect", "samples"]
SUFFIXES: dict[ForeignFormat, str] = {"parquet": ".parquet", "inspect": ".eval", "samples": ".jsonl"}

_OTHER_SUFFIXES = (".csv", ".gz", ".html", ".json", ".md", ".tex", ".txt")


def export_as(kind: ForeignFormat, name: str, output: Path | None, server: str | None) -> tuple[Run, Path]:
    from evalplane.grading.samples import samples_jsonl
    from evalplane.reports.inspect_log import write_inspect_log
    from evalplane.reports.trial_table import TrialTable

    with run_names.open_run(name, server) as opened:
        run = opened.run
        path = output or Path(run.id + SUFFIXES[kind])
        with replacing(path, inputs=_inputs(name, run)) as file:
            if kind == "parquet":
                TrialTable.from_run(opened).write_parquet(file)
            elif kind == "inspect":
                write_inspect_log(opened, file)
            else:
                file.writelines(line.encode() for line in samples_jsonl(opened.records()))
    return run, path


def export_for_training(
    kind: "TrainingFormat", name: str, output: Path | None, server: str | None, min_reward: float | None
) -> tuple[Run, Path, "TrainingData"]:
    from evalplane.app.training_data.rows import TrainingData

    if output and output.suffix.lower() in (".parquet", ".zip", ".gz", ".csv", ".eval"):
        raise BadInput(f"--to {kind} writes JSON Lines: give -o a name that ends in .jsonl")
    with run_names.open_run(name, server) as opened:
        path, data = output or Path(f"{opened.run.id}-{kind}.jsonl"), TrainingData(opened, kind, min_reward)
        with replacing(path, inputs=_inputs(name, opened.run)) as file:
            data.write(file)
        return opened.run, path, data


def _inputs(name: str, run: Run) -> list[Path | None]:
    return [Path(name), *(Path(name, file) for file in (CONFIG, TRACES, INPUTS)), run.spec.samples, run.spec.dataset]


def export(name: str, output: Path | None, server: str | None, *, with_tasks: bool) -> tuple[Run, Path, str]:
    """Returns the run, the bundle's path and its root digest."""
    with run_names.open_run(name, server) as opened:
        path = output or Path(f"{opened.run.id}.zip")
        return opened.run, path, write_bundle(path, bundle_blocks(opened, with_tasks=with_tasks))


def write_bundle(path: Path, blocks: Iterable[bytes]) -> str:
    """Writes a run's or a suite's bundle atomically, and returns its root digest."""
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise BadInput(f"a bundle is a zip, so it cannot be {path}. For a report, use `report` or `suite report`.")
    if os.path.lexists(path) and not (os.path.isfile(path) and _root_digest(path)):
        raise BadInput(f"{path} is not a bundle, and would be replaced. Name another file.")
    with replacing(path) as file:
        file.writelines(blocks)
        file.flush()
        digest = _root_digest(Path(file.name))
        if not digest:
            raise StopRun("the bundle broke off while it was written")
    return digest


def _root_digest(path: Path) -> str | None:
    with ExitStack() as stack:
        try:
            return Bundle(path, str(path), stack, sys.maxsize).root_digest()
        except (BadInput, UnreadableFile):
            return None
