"""Builds a run's report and folder from its trials as they are committed."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from evalplane.app.notices import notify
from evalplane.domain.backend import Backend
from evalplane.domain.errors import DamagedArtifact, EvalplaneError
from evalplane.domain.interface import Description, Taskset
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.grading.registry import load_taskset
from evalplane.reports.run_folder import CONFIG, INPUTS, REPORT, TRACES, FolderGone, RunFolder
from evalplane.reports.tally import Tally

_POLL_SECONDS = 0.25


def build_report(backend: Backend, run: Run, tally: Tally | None = None) -> Report:
    """The run's current report. A caller that has already counted the trials passes the `tally`."""
    tally = tally or count_trials(backend, run)
    try:
        description = load_run_taskset(run).describe(backend.task(run.id, task_id) for task_id in tally.task_ids)
    except DamagedArtifact as error:
        tally.damage, description = str(error), Description()
    return tally.report(run, backend.model_use(run), description, backend.setbacks(run.id))


def count_trials(backend: Backend, run: Run) -> Tally:
    tally = Tally(run.manifest, backend.trials_per_task(run.id))
    deque(tally.counting(backend.records(run.id)), maxlen=0)
    return tally


def load_run_taskset(run: Run) -> Taskset:
    return load_taskset(run.manifest.taskset, run.manifest.options)


class Follower:
    """Mirrors a run's committed trials into its folder, so the folder is never ahead of the store and holds no trial
    twice.

    The folder is only a copy, so the run continues if it is removed.
    """

    def __init__(self, backend: Backend, run: Run, folder: RunFolder | None) -> None:
        self._backend, self._folder, self.run = backend, folder, run
        self.tally = Tally(run.manifest, backend.trials_per_task(run.id))
        self._written: list[str] = []
        if folder:
            with suppress(FolderGone):
                self._fill(folder)

    def work(self, should_stop: Callable[[], bool], on_progress: Callable[[Tally], None]) -> None:
        """Works until the run finishes or `should_stop` returns true. Raises StopRun if the run cannot continue."""
        self._catch_up()
        if self.run.finished_at:
            return
        folder = self._folder
        if folder:  # A summary must not outlive the trials that it describes.
            names = [REPORT, *load_run_taskset(self.run).upstream_names]
            with suppress(FolderGone):
                folder.remove(name for name in names if not folder.is_input(name, self.run.spec))
        on_progress(self.tally)
        with self._backend.work(self.run) as work:
            while not (self.run.finished_at or should_stop()):
                work.wait(_POLL_SECONDS)
                was_paused = self.run.pause
                self._catch_up()
                if bool(self.run.pause) != bool(was_paused) and self.run.state == "running":
                    notify(self.run.pause or "the endpoint answers again")
                on_progress(self.tally)

    def conclude(self) -> Report:
        """Returns the current report and writes it to the folder, restoring any files that were removed meanwhile."""
        folder = self._folder
        if folder and folder.location() and not all(map(folder.has, self._written)):
            with suppress(FolderGone):
                self._fill(folder)
        self._catch_up()
        report = build_report(self._backend, self.run, self.tally)
        if folder:
            with suppress(FolderGone):
                try:
                    self._write_upstream_files(folder, report)
                except DamagedArtifact as error:
                    self.tally.damage = str(error)
                    report = build_report(self._backend, self.run, self.tally)
                folder.write_report(report)
        return report

    def _fill(self, folder: RunFolder) -> None:
        backend, run = self._backend, self.run
        folder.write_config(run.id, run.spec, run.manifest, run.owner)
        if not (folder.has_same_inputs(run.manifest) or folder.is_input(INPUTS, run.spec)):
            try:
                folder.write(INPUTS, backend.inputs(run.id))
            except FolderGone:
                raise
            except EvalplaneError as error:  # The run can continue without this file.
                notify(f"the folder will not work without its store: {error}")
        self._written = [CONFIG, TRACES, INPUTS] if folder.has(INPUTS) else [CONFIG, TRACES]
        self.tally = Tally(run.manifest, backend.trials_per_task(run.id))
        folder.replace_traces(self.tally.counting(backend.records(run.id)))

    def _write_upstream_files(self, folder: RunFolder, report: Report) -> None:
        backend, run = self._backend, self.run
        records, task = partial(backend.records_by_task, run.id), partial(backend.task, run.id)
        for name, chunks in load_run_taskset(run).upstream_files(run, report, records, task).items():
            if not folder.is_input(name, run.spec):
                folder.write(name, chunks)

    def _catch_up(self) -> None:
        self.run = self._backend.run(self.run.id)
        if self.run.last_sequence > self.tally.last_sequence:
            records = self.tally.counting(self._backend.records(self.run.id, self.tally.last_sequence))
            if self._folder:
                with suppress(FolderGone):
                    self._folder.append_traces(records)
            deque(records, maxlen=0)
            if not self.tally.pending:
                self.run = self._backend.run(self.run.id)
