"""`compare`, `table`, `export`, `share`, `verify` and `replay`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from evalplane.cli.flag_values import parse_labels
from evalplane.cli.flags import AsJson, RunName, Server
from evalplane.domain.errors import BadInput

app = typer.Typer()

Reward = Annotated[str | None, Option(metavar="NAME", help="Which reward, such as base.  [default: the headline]")]
Metric = Annotated[str | None, Option(metavar="NAME", help="pass@K, pass^K or mean.  [default: the headline]")]


@app.command()
def compare(
    names: Annotated[list[str], Argument(metavar="BASELINE RUN...", help="Ids, folders or bundles.")],
    reward: Reward = None,
    metric: Metric = None,
    fail_below: Annotated[
        float | None, Option(metavar="POINTS", help="Exit with 1 if a run's difference is below this, such as -1.")
    ] = None,
    gate_on: Annotated[
        Literal["estimate", "low", "high"],
        Option(help="What --fail-below holds: the difference or an end of its interval."),
    ] = "estimate",
    force: Annotated[
        bool, Option("--force", help="Compare although data or graders differ, or a run is invalid.")
    ] = False,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs with a baseline, task by task."""
    from evalplane.cli.commands import compare as compare_command

    raise typer.Exit(
        compare_command.compare(names, reward, metric, fail_below, gate_on, server, force=force, as_json=as_json)
    )


@app.command()
def table(
    names: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="By default, all in the store.")] = None,
    label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Only runs with this label.")] = None,
    by: Annotated[
        list[str] | None, Option(metavar="KEY", help="A label, solver or run, for the rows.  [default: every label]")
    ] = None,
    chart: Annotated[str | None, Option(metavar="KEY", help="Chart the score across this label, such as step.")] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the chart as .html or .svg.")
    ] = None,
    reward: Reward = None,
    metric: Metric = None,
    layout: Annotated[Literal["text", "markdown", "csv"], Option("--format", help="Of the table.")] = "text",
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Lay out many runs by label and taskset, or chart a score across checkpoints."""
    from evalplane.cli.commands import table as table_command

    if as_json and layout != "text":
        raise BadInput(f"--json does not go together with --format {layout}")
    choice = table_command.Choice(names or [], parse_labels(label or []), by or [], reward, metric)
    table_command.table(choice, chart, output, "json" if as_json else layout, server)


@app.command()
def export(
    name: RunName,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="[default: RUN_ID.zip]")] = None,
    tasks: Annotated[bool, Option(help="Put the tasks and their tests in, or only their digests.")] = True,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Write a run as a bundle that anyone can verify, and print its root digest."""
    from evalplane.cli.commands import export as export_command

    export_command.export(name, output, server, with_tasks=tasks, as_json=as_json)


@app.command()
def share(
    name: RunName,
    owners: Annotated[list[str] | None, Argument(metavar="[OWNER]...", help="As their tokens name them.")] = None,
    everyone: Annotated[bool, Option("--everyone", help="Every owner, instead of those named.")] = False,
    revoke: Annotated[
        bool, Option("--revoke", help="Stop sharing with them, or with anyone if none is named.")
    ] = False,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Let other owners on a server read a run's uploaded tests and its trials."""
    from evalplane.cli.commands import runs

    runs.share(name, owners or [], server, everyone=everyone, revoke=revoke, as_json=as_json)
