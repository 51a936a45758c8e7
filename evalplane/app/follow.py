"""Builds a run's report and folder from its trials as they are committed."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from evalplane.app.notices import notify
from evalplane.domain.backend import Work
from evalplane.domain.errors import DamagedArtifact, EvalplaneError
from evalplane.domain.interface import Taskset
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.grading.registry import load_taskset
from evalplane.reports.reader import RunReader
from evalplane.reports.run_folder import CONFIG, INPUTS, REPORT, TRACES, FolderGone, RunFolder
from evalplane.reports.tally import Tally

_POLL_SECONDS = 0.25


def load_run_taskset(run: Run) -> Taskset:
    return load_taskset(run.manifest.taskset, run.manifest.options)


class Follower:
    """Mirrors a run's committed trials into its folder, so the folder is never ahead of the store and holds no trial
    twice.

    The folder is only a copy, so the run continues if it is removed.
    """

    def __init__(self, reader: RunReader, folder: RunFolder | None) -> None:
        self._reader, self._folder, self.tally = reader, folder, reader.empty_tally()
        self._written: list[str] = []
        if folder:
            with suppress(FolderGone):
                self._fill(folder)

    @property
    def run(self) -> Run:
        return self._reader.run

    def work(
        self,
        start: Callable[[Run], AbstractContextManager[Work]],
        should_stop: Callable[[], bool],
        on_progress: Callable[[Tally], None],
    ) -> None:
        """Works until the run finishes or `should_stop` returns true. Raises StopRun if the run cannot continue."""
        self._catch_up()
        if self.run.finished_at:
            return
        folder = self._folder
        if folder:  # A summary must not outlive the trials that it describes.
            names = [REPORT, *self._reader.taskset.upstream_names]
            with suppress(FolderGone):
                folder.remove(name for name in names if not folder.is_input(name, self.run.spec))
        on_progress(self.tally)
        with start(self.run) as work:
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
        report = self._reader.report_from(self.tally)
        if folder:
            with suppress(FolderGone):
                try:
                    self._write_upstream_files(folder, report)
                except DamagedArtifact as error:
                    self.tally.damage = str(error)
                    report = self._reader.report_from(self.tally)
                folder.write_report(report)
        return report

    def _fill(self, folder: RunFolder) -> None:
        reader, run = self._reader, self.run
        folder.write_config(run.id, run.spec, run.manifest, run.owner)
        if not (folder.has_same_inputs(run.manifest) or folder.is_input(INPUTS, run.spec)):
            try:
                folder.write(INPUTS, reader.inputs())
            except FolderGone:
                raise
            except EvalplaneError as error:  # The run can continue without this file.
                notify(f"the folder will not work without its store: {error}")
        self._written = [CONFIG, TRACES, INPUTS] if folder.has(INPUTS) else [CONFIG, TRACES]
        self.tally = reader.empty_tally()
        folder.replace_traces(self.tally.counting(reader.records_after()))

    def _write_upstream_files(self, folder: RunFolder, report: Report) -> None:
        reader, run = self._reader, self.run
        for name, chunks in reader.taskset.upstream_files(run, report, reader.records, reader.task).items():
            if not folder.is_input(name, run.spec):
                folder.write(name, chunks)

    def _catch_up(self) -> None:
        self._reader = self._reader.refreshed()
        if self.run.last_sequence > self.tally.last_sequence:
            records = self.tally.counting(self._reader.records_after(self.tally.last_sequence))
            if self._folder:
                with suppress(FolderGone):
                    self._folder.append_traces(records)
            deque(records, maxlen=0)
            if not self.tally.pending:
                self._reader = self._reader.refreshed()
