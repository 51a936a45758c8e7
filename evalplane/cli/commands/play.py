"""`play`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evalplane.cli.flags import (
    AGENT,
    ANSWERS,
    ENDPOINT,
    EXECUTION,
    GENERATION,
    LIMITS,
    TASKS,
    CommandOptions,
    Config,
    with_flags,
)
from evalplane.cli.parser import FlagsInSections

app = typer.Typer()


@app.command(cls=FlagsInSections)
@with_flags(
    TASKS.only(task="The task to play.  [default: the first]"),
    TASKS.without("task", "num_tasks"),
    GENERATION.only("preset", "system", "prompt_template"),
    ANSWERS.only(model="Plays the other seats."),
    ENDPOINT.only("base_url", "api_key_env"),
    AGENT.only("max_turns"),
    LIMITS,
    EXECUTION.only("sandbox", "python", "offline"),
)
def play(
    config: Config,
    options: CommandOptions,
    taskset: Annotated[str, Argument(metavar="TASKSET")],
    score: Annotated[bool, Option(help="Grade the trial.")] = True,
    save: Annotated[Path | None, Option(metavar="FILE", help="Write the trial's record here.")] = None,
    allow_external_images: Annotated[
        bool, Option("--allow-external-images", help="Load the images that URLs and paths name.")
    ] = False,
) -> None:
    """Take the model's place in one trial, and see what it would see."""
    from evalplane.app.config import load_spec
    from evalplane.cli.play import session

    spec, _ = load_spec({**config, "taskset": taskset})
    raise typer.Exit(session.play(spec, session.PlayOptions(score, save, allow_external_images, options.offline)))
