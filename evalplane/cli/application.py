"""The commands. Their implementations are imported lazily, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evalplane import __version__
from evalplane.cli import evidence_commands, flags, report_commands, service_commands
from evalplane.cli.commands import maintenance, play, proofs, run
from evalplane.cli.commands import tasksets as tasksets_command
from evalplane.cli.flag_values import parse_labels
from evalplane.cli.flags import AsJson, Offline, Output, RunName, Server
from evalplane.cli.help import CommandsInSections
from evalplane.domain.errors import BadInput

app = typer.Typer(
    cls=CommandsInSections,
    help="Grade code models in sandboxes: fast, crash-safe, and with the evidence for each number.",
    epilog="Start with: evalplane run starter",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"evalplane {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def cancel(name: RunName, server: Server = None, as_json: AsJson = False) -> None:
    """End a run for good. Finished trials are kept."""
    from evalplane.cli.commands import runs as runs_command

    runs_command.cancel(name, server, as_json)


@app.command()
def runs(
    label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Only runs with this label.")] = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    from evalplane.cli.commands import runs as runs_command

    runs_command.list_runs(parse_labels(label or []), server, as_json)


@app.command()
def show(
    name: RunName,
    task_id: Annotated[str | None, Argument(metavar="[TASK]", help="Show a trial of this task.")] = None,
    task: Annotated[str | None, Option("--task", metavar="ID", help="The same as TASK.")] = None,
    sample: Annotated[int, Option("--sample", min=0, metavar="N", help="Which of the task's trials, from 0.")] = 0,
    output: Output = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Show a run, or one trial with its code and first failing test."""
    from evalplane.cli.commands import show as show_command

    if task_id and task and task_id != task:
        raise BadInput("name one task, either as TASK or with --task")
    show_command.show(name, task_id or task, sample, output, server, as_json)


@app.command()
def delete(name: RunName, server: Server = None, as_json: AsJson = False) -> None:
    """Remove a run and its artifacts from the store. Its folder stays."""
    from evalplane.cli.commands import runs as runs_command

    runs_command.delete(name, server, as_json)


@app.command()
def fetch(
    tasksets: Annotated[list[str] | None, Argument(metavar="[TASKSET]...", help="Their datasets too.")] = None,
    dataset: Annotated[
        Path | None, Option(metavar="PATH", help="Take this copy of the dataset, and download nothing.")
    ] = None,
    release: Annotated[str | None, Option(metavar="NAME", help="Of LiveCodeBench.  [default: release_v6]")] = None,
    as_json: AsJson = False,
) -> None:
    """Download all that a later --offline run needs."""
    from evalplane.cli.commands import setup

    setup.fetch(tasksets or [], dataset, release, as_json)


@app.command()
def doctor(
    containment: Annotated[bool, Option("--containment", help="Run hostile programs in the sandbox instead.")] = False,
    sandbox: Annotated[flags.Tier | None, Option(metavar="TIER", help=f"{flags.TIERS}.")] = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Say what works on this machine, and how to mend what does not."""
    from evalplane.cli.commands import setup

    raise typer.Exit(setup.doctor(offline, as_json, sandbox, containment))


app.add_typer(tasksets_command.app)
app.add_typer(play.app)
app.add_typer(run.app)
app.add_typer(proofs.app)
app.add_typer(report_commands.app)
app.add_typer(evidence_commands.app)
app.add_typer(service_commands.app)
app.add_typer(maintenance.app)
