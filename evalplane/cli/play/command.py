"""The flags of `play`. Its implementation is imported lazily."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evalplane.cli import flags

app = typer.Typer()


@app.command()
def play(
    context: typer.Context,
    taskset: Annotated[str, Argument(metavar="TASKSET")],
    task: Annotated[list[str] | None, Option("--task", metavar="ID", help="[default: the first]")] = None,
    dataset: flags.Dataset = None,
    release: flags.Release = None,
    start_date: flags.StartDate = None,
    end_date: flags.EndDate = None,
    difficulty: flags.Difficulty = None,
    platform: flags.Platform = None,
    float_tolerance: flags.FloatTolerance = None,
    checker: flags.Checker = None,
    option: flags.TasksetOptions = None,
    timeout_multiplier: flags.TimeoutMultiplier = None,
    pass_env: flags.PassEnv = None,
    judge: flags.Judge = None,
    role: flags.Roles = None,
    model: Annotated[str | None, Option("-m", "--model", metavar="NAME", help="Plays the other seats.")] = None,
    base_url: flags.BaseUrl = None,
    api_key_env: flags.ApiKeyEnv = None,
    preset: flags.Preset = None,
    system: flags.System = None,
    prompt_template: flags.PromptTemplate = None,
    max_turns: flags.MaxTurns = None,
    sandbox: flags.Sandbox = None,
    python: flags.Python = None,
    time_limit: flags.TimeLimit = None,
    memory_limit: flags.MemoryLimit = None,
    offline: flags.Offline = False,
    score: Annotated[bool, Option(help="Grade the trial.")] = True,
    save: Annotated[Path | None, Option(metavar="FILE", help="Write the trial's record here.")] = None,
    allow_external_images: Annotated[
        bool, Option("--allow-external-images", help="Load the images that URLs and paths name.")
    ] = False,
) -> None:
    """Take the model's place in one trial, and see what it would see."""
    from evalplane.cli import config
    from evalplane.cli.play import session

    spec, _ = config.resolve([], config.from_flags(context.params))
    options = session.PlayOptions(is_scored=score, save=save, loads_images=allow_external_images, offline=offline)
    raise typer.Exit(session.play(spec, options))
