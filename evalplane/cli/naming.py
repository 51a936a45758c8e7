"""Finds the run that the user means: by its id, or by its folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from evalplane.adapters.registry import load_taskset
from evalplane.app.open_runs import StoredRun
from evalplane.cli.connecting import connect
from evalplane.domain.backend import Backend, OpenRun
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import Run
from evalplane.domain.text import shorten
from evalplane.reports.run_folder import CONFIG, RunFolder


@contextmanager
def open_run(name: str, server: str | None) -> Iterator[OpenRun]:
    with open_runs([name], server) as (opened,):
        yield opened


@contextmanager
def open_runs(names: Sequence[str], server: str | None) -> Iterator[list[OpenRun]]:
    with connect(server) as backend:
        yield [StoredRun(backend, find_run(backend, name)) for name in names]


def named_folder(name: str) -> RunFolder | None:
    path = Path(name).absolute()
    try:
        if path.name == CONFIG and path.is_file():
            return RunFolder(path.parent)
        return RunFolder(path) if (path / CONFIG).is_file() else None
    except OSError:
        return None


def find_run(backend: Backend, name: str) -> Run:
    if (folder := named_folder(name)) and (saved := folder.saved()):
        if saved.run_id is None:
            raise BadInput(f"{name} holds only a dry run. Start it with: evalplane run @ {folder.path / CONFIG}")
        if run := backend.find(saved.run_id):
            return run
        raise not_in_store(folder, saved.run_id)
    if run := backend.find(name):
        return run
    raise BadInput(f"no run has the id or the folder {shorten(name)!r}. `evalplane runs` lists them.")


def not_in_store(folder: RunFolder, run_id: str) -> BadInput:
    return BadInput(
        f"{folder.path} belongs to run {run_id}, which is not in this store. "
        "It was deleted, or made with another EVALPLANE_HOME, database or --server."
    )


def check_writable_for(folder: RunFolder, run: Run) -> None:
    if folder.holds_trials and not ((saved := folder.saved()) and saved.run_id == run.id):
        raise BadInput(f"{folder.path} already holds the trials of another run")
    folder.check_no_foreign_files(load_taskset(run.manifest.taskset).upstream_names, run.spec)


def own_folder(run: Run) -> RunFolder | None:
    """The folder that the run last wrote to, unless it has been removed or given to another run."""
    folder = RunFolder(run.folder) if run.folder else None
    saved = folder and folder.saved()
    return folder if saved and saved.run_id == run.id else None
