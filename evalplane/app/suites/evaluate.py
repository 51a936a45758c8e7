"""Starts a suite or goes on with it, on this machine or on a server, and follows it to its end."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evalplane.app.backends import open_backend, remote_backend
from evalplane.app.baselines import with_baseline
from evalplane.app.endpoints import with_url_of_environment
from evalplane.app.follow import Follower
from evalplane.app.notices import notify
from evalplane.app.settings import Settings, load_settings
from evalplane.app.suites.backends import SuiteBackend
from evalplane.app.suites.config import naming
from evalplane.app.suites.names import stored_suite
from evalplane.app.suites.plan import PlannedCell, plan_suite
from evalplane.app.tier_choice import check_sandbox
from evalplane.domain.runs import Manifest, RunSpec
from evalplane.domain.service import RunStatus
from evalplane.domain.suite_config import CellSettings, SuiteConfig
from evalplane.domain.suites import Restart, StoredSuite, SuiteStatus, SuiteTable
from evalplane.reports import phrases
from evalplane.reports.run_folder import REPORT
from evalplane.reports.suites.folder import SuiteFolder

_POLL_SECONDS, _POLL_SECONDS_PER_RUN = 0.25, 0.025


class SuiteOptions(NamedTuple):
    output: Path | None = None
    server: str | None = None
    offline: bool = False
    restart: Restart = Restart()


class SuiteMonitor:
    """Receives a suite's progress, and can stop it. This base class ignores everything."""

    def should_stop(self) -> bool:
        return False

    def before_work(self) -> None:
        """From here on, an exception could lose work. Interrupt the suite only through `should_stop`."""

    def progress(self) -> AbstractContextManager[Callable[[SuiteStatus], None]]:
        return nullcontext(lambda status: None)

    def on_start(self, status: SuiteStatus) -> None:
        """Called when the suite is about to be followed."""


class SuiteResults(NamedTuple):
    table: SuiteTable
    status: SuiteStatus
    obstacles: dict[str, list[str]]  # the cells that cannot go on, by cause


@dataclass
class StartedSuite:
    backend: SuiteBackend
    suite: StoredSuite
    folder: SuiteFolder | None

    def finish(self, monitor: SuiteMonitor) -> SuiteResults:
        """Works until every run is over or blocked. A run that is blocked does not stop the others."""
        status = self.backend.status(self.suite.id)
        monitor.on_start(status)
        _announce_finished(status)
        pause = max(_POLL_SECONDS, _POLL_SECONDS_PER_RUN * len(status.runs))
        obstacles: Mapping[str, str] | None = None
        with _Mirror(self.backend, self.folder) as mirror:
            mirror.begin(status)
            with monitor.progress() as on_progress, self.backend.work(self.suite) as wait:
                while obstacles is None and not monitor.should_stop():
                    on_progress(status)
                    obstacles = _wait_unless_stopped(wait, pause, monitor)
                    before, status = status, self.backend.status(self.suite.id)
                    _announce_pauses(before, status)
                    mirror.update(status)
            status = self.backend.status(self.suite.id)
            mirror.update(status, is_last=True)
        table = stored_suite(self.backend, status).table()
        if self.folder:
            self.folder.write_table(table)
        causes: dict[str, list[str]] = {}
        for run in status.runs:
            cause = run.state != "finished" and ((obstacles or {}).get(run.id) or run.error)
            if cause:
                causes.setdefault(cause, []).append(status.suite.cell_name(run.id))
        return SuiteResults(table, status, causes)


@contextmanager
def start_suite(config: SuiteConfig, options: SuiteOptions, monitor: SuiteMonitor) -> Iterator[StartedSuite]:
    """Checks all the input, and submits the runs that are not done yet."""
    folder = SuiteFolder(options.output.absolute()) if options.output else None
    if folder:
        folder.check_usable()
    with ExitStack() as stack:
        backend: SuiteBackend
        if options.server:
            from evalplane.client.suite_backend import RemoteSuites

            specs = [(cell, _spec_for_server(cell, options.server)) for cell in config.cells()]
            if any(spec.boxes or spec.ray_address or spec.engine != "local" for _, spec in specs):
                notify("the server decides where its boxes run and how many, so the settings for that have no effect")
            stack.enter_context(folder.held() if folder else nullcontext())
            remote = stack.enter_context(remote_backend(options.server))
            backend = RemoteSuites(remote)
            suite = remote.client.suites.submit_cells(config, specs, options.restart).suite
        else:
            settings = load_settings(offline=options.offline)
            cells = plan_suite(config, settings, stack)
            stack.enter_context(folder.held() if folder else nullcontext())
            local = stack.enter_context(open_backend(settings, lambda: _check_sandboxes(cells, settings)))
            from evalplane.app.suites.local_backend import LocalSuites  # Only now that the servers have started.

            backend = here = LocalSuites(local)
            suite = here.start(config, cells, options.restart, folder)
            cells.clear()  # The store has the tasks now.
        monitor.before_work()
        yield StartedSuite(backend, suite, folder)


def preview_suite(config: SuiteConfig, options: SuiteOptions) -> list[tuple[CellSettings, Manifest]]:
    """Checks all the input, and returns each cell with its manifest."""
    if not options.server:
        with ExitStack() as stack:
            planned = plan_suite(config, load_settings(offline=options.offline), stack, is_dry=True)
        return [(cell, plan.manifest) for cell, (*_, plan) in zip(config.cells(), planned, strict=True)]
    previews = []
    with remote_backend(options.server) as remote:
        for cell in config.cells():
            with naming(cell):
                spec = config.budget.bound(_spec_for_server(cell, options.server))
                previews.append((cell, remote.client.preview(spec).manifest))
    return previews


def _spec_for_server(cell: CellSettings, server: str) -> RunSpec:
    spec = with_baseline(cell.parsed(RunSpec), server)
    has_address = spec.endpoint.name or spec.endpoint.base_url
    return with_url_of_environment(spec) if spec.model and not has_address else spec


def _check_sandboxes(cells: list[PlannedCell], settings: Settings) -> None:
    for spec in {(cell.plan.manifest.tier, cell.plan.manifest.limits): cell.plan.spec for cell in cells}.values():
        check_sandbox(spec, settings)


def _wait_unless_stopped(
    wait: Callable[[float], Mapping[str, str] | None], seconds: float, monitor: SuiteMonitor
) -> Mapping[str, str] | None:
    deadline = time.monotonic() + seconds
    while True:
        obstacles = wait(_POLL_SECONDS)
        if obstacles is not None or monitor.should_stop() or time.monotonic() >= deadline:
            return obstacles


def _announce_finished(status: SuiteStatus) -> None:
    """No server says which weights it has, so only the user can tell that an earlier score is of another model."""
    asked = {run.id: run for run in status.runs if run.state == "finished" and run.spec and run.spec.model}
    for model in status.suite.models:
        cells = [cell for cell in status.suite.cells if cell.model == model and cell.run_id in asked]
        if cells:
            since = phrases.moment(min(asked[cell.run_id].created_at for cell in cells))
            notify(
                f"not asking {model} again for {phrases.first_few([cell.taskset for cell in cells])}, done since "
                f"{since}. If it now has other weights, add --label KEY=VALUE or --fresh."
            )


def _announce_pauses(before: SuiteStatus, now: SuiteStatus) -> None:
    for pause in sorted({run.pause for run in now.runs if run.pause} - {run.pause for run in before.runs}):
        notify(pause)


class _Mirror(ExitStack):
    """Keeps the folder of each run that is making progress up to date."""

    def __init__(self, backend: SuiteBackend, folder: SuiteFolder | None) -> None:
        super().__init__()
        self._backend, self._runs, self._folder = backend, backend.runs, folder
        self._following: dict[str, tuple[Follower, ExitStack]] = {}
        self._written: set[str] = set()

    def begin(self, status: SuiteStatus) -> None:
        """Replaces the table of an earlier call, which must not outlive a crash of this one."""
        if self._folder and status.state != "finished":
            self._folder.write_table(stored_suite(self._backend, status).table())

    def update(self, status: SuiteStatus, *, is_last: bool = False) -> None:
        for run in status.runs:
            if self._folder and run.last_sequence and run.id not in self._written:
                self._update_run(self._folder, status.suite, run, is_last)

    def _update_run(self, folder: SuiteFolder, suite: StoredSuite, run: RunStatus, is_last: bool) -> None:
        if run.id not in self._following:
            run_folder = folder.run_folder(suite, run.id)
            if run.finished_at and run_folder.has(REPORT) and run_folder.count_trials() == run.last_sequence:
                self._written.add(run.id)
                return
            lock = self.enter_context(ExitStack())
            lock.enter_context(run_folder.held())
            follower = Follower(self._runs.read(self._runs.run(run.id)), run_folder)
            follower.discard_summaries()
            self._following[run.id] = follower, lock
        follower, lock = self._following[run.id]
        if run.finished_at or is_last:
            follower.conclude()
            lock.close()
            del self._following[run.id]
            self._written.add(run.id)
        elif run.last_sequence > follower.tally.last_sequence:
            follower.catch_up()
