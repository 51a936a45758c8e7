"""`run`, `resume`, `regrade`, `watch` and `validate`."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from evalplane.cli import flags
from evalplane.cli.exits import INCOMPLETE, OK, signals
from evalplane.cli.flags import AsJson, CommandOptions, Config, Output, RunName, Server, with_flags
from evalplane.cli.parser import FlagsInSections
from evalplane.domain.errors import BadInput
from evalplane.domain.text import counted, printable

app = typer.Typer()

TasksetOrFile = Annotated[
    list[str] | None,
    Argument(metavar="TASKSET | @ FILE", help="One that `tasksets` lists, a FILE.py, or a saved config."),
]


@app.command(cls=FlagsInSections)
@with_flags(*flags.RUN_FLAGS)
def run(
    config: Config,
    options: CommandOptions,
    words: TasksetOrFile = None,
) -> None:
    """Grade samples, a model or an agent, and report the score."""
    from evalplane.app.config import load_spec
    from evalplane.app.evaluate import evaluate

    taskset, path = taskset_and_file(words or [])
    spec, saved_output = load_spec({**config, "taskset": taskset} if taskset else config, path, offline=options.offline)
    _run_to_end(partial(evaluate, spec), options._replace(output=options.output or saved_output))


@app.command(cls=FlagsInSections)
@with_flags(
    flags.ANSWERS.only("model"),
    flags.TASKS.only("dataset", "role"),
    flags.RESULTS.only("output", "as_json"),
    flags.GENERATION.without("upstream_prompt"),
    flags.ENDPOINT,
    flags.EXECUTION.without("cache", "idempotency_key"),
)
def resume(
    config: Config,
    options: CommandOptions,
    name: RunName,
    retry_errors: Annotated[bool, Option("--retry-errors", help="Give infra_error trials a new start.")] = False,
    here: Annotated[bool, Option("--here", help="Go on with a server's run from its folder, without it.")] = False,
) -> None:
    """Go on with a run that was stopped. The model's settings can change until a reply has been kept."""
    from evalplane.app.resume import resume

    _run_to_end(partial(resume, name, config, retry_errors=retry_errors, leaves_server=here), options)


@app.command(cls=FlagsInSections)
@with_flags(
    flags.ANSWERS.only("repeats", "sanitize"),
    flags.TASKS,
    flags.RESULTS,
    flags.LIMITS,
    flags.EXECUTION.without("boxes"),
)
def regrade(config: Config, options: CommandOptions, name: RunName) -> None:
    """Grade a run's stored answers again, as a new run and with no model call."""
    from evalplane.app.regrade import regrade

    _run_to_end(partial(regrade, name, config), options)


@app.command()
def watch(name: RunName, output: Output = None, server: Server = None, as_json: AsJson = False) -> None:
    """Follow a run on a server until it ends. Ctrl-C leaves it running."""
    from evalplane.app.backends import require_server
    from evalplane.app.resume import watch
    from evalplane.cli.progress import finish_and_print

    with watch(name, output, require_server(server, "watch")) as started:
        raise typer.Exit(finish_and_print(started, CommandOptions(server=started.server, as_json=as_json)))


@app.command(cls=FlagsInSections)
@with_flags(
    flags.TASKS,
    flags.ANSWERS.only(repeats="Tries of each task, to find flaky ones.  [default: 1; 3 for swe-bench]"),
    flags.RESULTS.only("as_json"),
    flags.LIMITS,
    flags.EXECUTION.without("boxes", "cache", "detach", "priority", "idempotency_key"),
)
def validate(
    config: Config,
    options: CommandOptions,
    taskset: Annotated[str, Argument(metavar="TASKSET", help="One that `tasksets` lists, or a FILE.py.")],
) -> None:
    """Check that the reference passes and nop fails on every task."""
    from evalplane.app.config import load_spec
    from evalplane.app.validate import validate
    from evalplane.cli.progress import TerminalMonitor

    spec, _ = load_spec({**config, "taskset": taskset})
    monitor = TerminalMonitor(options.server, names_solver=True)
    result = validate(spec, monitor, server=options.server, offline=options.offline)
    if result is None:
        raise typer.Exit(signals.exit_code or INCOMPLETE)
    if options.as_json:
        print(json.dumps(result._asdict(), indent=2))
    else:
        for problem in result.problems:
            print(printable("{task_id}: {solver} got {status}: {reason}".format(**problem)))
        tried = "the reference passes and nop fails" if "reference" in result.runs else "nop fails"
        if result.without_reference:
            tried += f"; no reference to try for {counted(result.without_reference, 'task')}"
        if result.flaky:
            print(printable(f"flaky: {', '.join(result.flaky)}"))
        print(f"{result.taskset}: {result.passed}/{result.tasks} tasks are valid ({tried})")
    raise typer.Exit(INCOMPLETE if result.problems else OK)


def _run_to_end(use_case: Callable[..., AbstractContextManager[Any]], options: CommandOptions) -> None:
    """Starts the use case, on the user's own server if a flag needs one, and prints the outcome of its run."""
    from evalplane.app.backends import require_server
    from evalplane.app.evaluate import StartOptions
    from evalplane.cli.progress import TerminalMonitor, finish_and_print

    if options.detach or options.idempotency_key:
        needed_by = "--detach" if options.detach else "--idempotency-key"
        options = options._replace(server=require_server(options.server, needed_by))
    start = StartOptions(*(getattr(options, name) for name in StartOptions._fields))
    with use_case(start, TerminalMonitor(options.server)) as started:
        raise typer.Exit(finish_and_print(started, options))


def taskset_and_file(words: Sequence[str]) -> tuple[str | None, Path | None]:
    names, files = [], []
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("@"):
            names.append(word)
        elif file := word[1:] or next(remaining, ""):
            files.append(Path(os.path.expanduser(file)))
        else:
            raise BadInput("@ should be followed by a run.toml or a run.json")
    if len(names) > 1 or len(files) > 1:
        raise BadInput(
            f"expected one taskset, one @ FILE, or one of each, and got: {' '.join(words)}. Does a flag lack its value?"
        )
    if names and names[0].endswith((".toml", ".json")):
        raise BadInput(f"{names[0]} is no taskset. For a run's config, write @ {names[0]}. A suite has `suite run`.")
    return next(iter(names), None), next(iter(files), None)
