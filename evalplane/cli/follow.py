"""Follows a run to its end, and says how it went."""

import json
import shlex
import sys

from evalplane.app.backends import Backend
from evalplane.app.follow import Follower
from evalplane.cli import report_text, successors
from evalplane.cli.exits import INCOMPLETE, OK, complain, signals
from evalplane.cli.options import CommandOptions
from evalplane.cli.progress import progress_display
from evalplane.domain.errors import StopRun
from evalplane.domain.failures import Validity
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.domain.text import printable
from evalplane.reports.run_folder import CONFIG, RunFolder, as_json


def see_through(backend: Backend, run: Run, folder: RunFolder | None, options: CommandOptions) -> int:
    print(f"run {run.id}: {report_text.scope(run.manifest)}", file=sys.stderr)
    if options.detach:
        if folder:
            folder.write_config(run.id, run.spec, run.manifest, run.owner)
        print(f"Follow it with: {_command('watch', run.id, folder, options)}", file=sys.stderr)
        print(json.dumps({"run_id": run.id, "state": run.state}) if options.as_json else run.id)
        return OK
    report = work(backend, run, folder, options)
    print(as_json(report).rstrip() if options.as_json else "\n".join(report_text.outcome(report)))
    if folder and not folder.is_in_place:
        # A script that went on would find nothing at that path, or another run's results.
        complain(_displacement(report.run_id, folder, options))
        return signals.exit_code or INCOMPLETE
    return signals.exit_code or (OK if report.validity is Validity.VALID else INCOMPLETE)


def work(backend: Backend, run: Run, folder: RunFolder | None, options: CommandOptions) -> Report:
    """Works until the run is over, stopped or stuck, and says how to go on in the last two cases."""
    follower, is_stuck = Follower(backend.read(run), folder), False
    try:
        try:
            while not _follow(backend, follower, options):
                successor = successors.latest(backend, follower.run)
                successors.switch_to(successor, follower.run.id, folder)
                follower = Follower(backend.read(successor), folder)
        except StopRun as error:
            is_stuck = True
            complain(error)
        return follower.conclude()
    finally:
        run_id = follower.run.id
        if follower.tally.pending and options.server and not is_stuck:
            print(f"The run goes on. Follow it with: {_command('watch', run_id, folder, options)}", file=sys.stderr)
        elif follower.tally.pending:
            say_how_to_resume(run_id, folder, options)


def _follow(backend: Backend, follower: Follower, options: CommandOptions) -> bool:
    """Follows the run. Returns False if a server replaced it with a successor, as after an upgrade."""
    try:
        with progress_display() as show:
            follower.work(backend.work, lambda: signals.received is not None, show)
    except StopRun:
        if not (options.server and follower.run.successor):
            raise
        return False
    return True


def say_how_to_resume(run_id: str, folder: RunFolder | None, options: CommandOptions) -> None:
    print(f"Finished trials are kept. Go on with: {_command('resume', run_id, folder, options)}", file=sys.stderr)


def _displacement(run_id: str, folder: RunFolder, options: CommandOptions) -> str:
    location = folder.location()
    if location:
        return f"{folder.path} was moved during the run. The results of run {run_id} are in {location}"
    command = _command("show", run_id, None, options)
    return f"{folder.path} was removed during the run. The results are in the store. Get them with: {command} -o DIR"


def _command(name: str, run_id: str, folder: RunFolder | None, options: CommandOptions) -> str:
    server = ["--server", options.server] if options.server else []
    location = folder.location() if folder and folder.has(CONFIG) else None
    return printable(shlex.join(["evalplane", name, str(location or run_id), *server]))
