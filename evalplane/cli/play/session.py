"""One trial, from its plan to its verdict, with the worker in a thread beside the UI."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from evalplane.app.backends import open_backend
from evalplane.app.endpoints import with_endpoint
from evalplane.app.local_backend import LocalBackend
from evalplane.app.plan import plan_here
from evalplane.app.settings import load_settings
from evalplane.app.tier_choice import check_sandbox
from evalplane.cli.exits import INCOMPLETE, OK, signals
from evalplane.cli.play.screen import Ended, PlayApp, TurnCame
from evalplane.cli.play.transcript import outcome_lines
from evalplane.domain.agents import OTHERS, RoleConfig
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.failures import Status
from evalplane.domain.runs import Run, RunSpec, new_run_id
from evalplane.domain.text import printable
from evalplane.domain.trials import TrialRecord
from evalplane.executor.person import Person
from evalplane.reports.run_folder import trace_fields

_MAX_ENDLESS_TASKS = 1000
_POLL_SECONDS = 0.05


class PlayOptions(NamedTuple):
    is_scored: bool = True
    save: Path | None = None
    loads_images: bool = False
    offline: bool = False


class PlaySession:
    def __init__(self, backend: LocalBackend, run: Run, task_id: str, options: PlayOptions) -> None:
        self._backend, self.run, self.task_id = backend, run, task_id
        title = f"{run.manifest.taskset}, task {task_id}"
        self._make_app = partial(
            PlayApp, title, loads_images=options.loads_images, should_leave=lambda: bool(signals.received)
        )
        self.person = Person(lambda turn: self.app.post_message(TurnCame(turn)), is_scored=options.is_scored)
        self.record: TrialRecord | None = None
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="play-session")

    @cached_property
    def app(self) -> PlayApp:
        app = self._make_app()
        app.on_start = self._thread.start
        return app

    def close(self) -> None:
        """Ends the trial with a verdict and removes its box, however the UI exited."""
        self.person.quit()
        if self._thread.ident:
            self._thread.join()
        if not self.record:
            self._backend.cancel(self.run.id)

    def _work(self) -> None:
        try:
            with self._backend.work(self.run, self.person) as wait:
                while not self._backend.run(self.run.id).finished_at:
                    wait(_POLL_SECONDS)
            self.record = next(self._backend.read(self.run).records())
        except Exception as error:
            self.error = error
        self.app.post_message(Ended(self.record, self.error))


@contextmanager
def open_session(spec: RunSpec, options: PlayOptions) -> Iterator[PlaySession]:
    if len(spec.tasks) > 1:
        raise BadInput("play takes one --task")
    if options.save and (options.save.is_dir() or not os.access(options.save.absolute().parent, os.W_OK)):
        raise BadInput(f"--save: {options.save} cannot be written")
    settings = load_settings(offline=options.offline)
    changes = {
        "played": True,
        "cache": False,
        "model": None,
        "roles": ({OTHERS: RoleConfig(model=spec.model)} if spec.model else {}) | spec.roles,
        "num_tasks": _MAX_ENDLESS_TASKS if spec.tasks else 1,
    }
    plan = plan_here(with_endpoint(spec.model_copy(update=changes), settings), settings)
    with open_backend(settings, lambda: check_sandbox(plan.spec, settings)) as backend:
        signals.defer()
        session = PlaySession(backend, backend.submit(new_run_id(), plan), plan.tasks[0].task.id, options)
        try:
            yield session
        finally:
            session.close()
    if options.save and session.record:
        options.save.write_text(json.dumps(trace_fields(session.record)) + "\n")


def play(spec: RunSpec, options: PlayOptions) -> int:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        raise BadInput("play needs a terminal. Over ssh, add -t; in a container, -it.")
    with open_session(spec, options) as session:
        try:
            session.app.run()
        except Exception as error:
            raise StopRun(f"the terminal UI failed: {type(error).__name__}: {error}") from None
    if session.error:
        raise session.error
    if session.app.return_code or not session.record:
        raise StopRun("the terminal UI failed, and the trial is cancelled")
    print(printable(f"run {session.run.id}, task {session.task_id}, played by a person:"))
    print(*outcome_lines(session.record), sep="\n")
    return signals.exit_code or (INCOMPLETE if session.record.verdict.status is Status.INFRA_ERROR else OK)
