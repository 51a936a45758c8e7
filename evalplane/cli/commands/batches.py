"""`prompts` and `merge`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evalplane.cli import flags
from evalplane.cli.commands.run import TasksetOrFile, taskset_and_file
from evalplane.cli.exits import INCOMPLETE, OK
from evalplane.cli.flags import AsJson, CommandOptions, Config, with_flags
from evalplane.cli.parser import FlagsInSections
from evalplane.domain.errors import BadInput
from evalplane.domain.text import counted, printable

app = typer.Typer()


@app.command(cls=FlagsInSections)
@with_flags(
    flags.ANSWERS.only("shard", model="The model's name in each request.", repeats="Samples per task."),
    flags.TASKS.without("role", "pass_env"),
    flags.GENERATION,
    flags.ENDPOINT.only("samples_per_request", api="chat, responses, or Anthropic's messages."),
    flags.EXECUTION.only("offline"),
)
def prompts(
    config: Config,
    options: CommandOptions,
    words: TasksetOrFile = None,
    file: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write them here.  [default: print them]")
    ] = None,
) -> None:
    """Write a run's requests as a batch file, for vLLM's run-batch, OpenAI or Anthropic."""
    from evalplane.app.batch_ids import first_fields, is_request
    from evalplane.app.config import load_spec
    from evalplane.app.output_files import replacing
    from evalplane.app.prompts import BatchPrompts
    from evalplane.app.settings import load_settings
    from evalplane.app.suites.config import ready_suites
    from evalplane.grading.registry import taskset_names

    taskset, path = taskset_and_file(words or [])
    spec, _ = load_spec({**config, "taskset": taskset} if taskset else config, path, offline=options.offline)
    if spec.taskset in ready_suites() and spec.taskset not in taskset_names():
        raise BadInput(f"{spec.taskset} is a suite, and a batch file is for one run. Name one of its tasksets.")
    batch = BatchPrompts(spec, load_settings(offline=options.offline))
    if file and file != Path("-"):
        if (fields := first_fields(file)) and not is_request(fields):  # Results may have cost hours of a GPU.
            raise BadInput(f"{file} holds other rows than prompts, and would be replaced. Name another file.")
        with replacing(file, inputs=[spec.dataset, spec.source, path]) as stream:
            stream.writelines(line.encode() for line in batch.lines())
    else:
        sys.stdout.writelines(batch.lines())
    size = f"{counted(batch.requests, 'request')} for {counted(batch.trials, 'trial')}"
    print(printable(f"wrote {size} of {counted(len(batch.tasks), 'task')}"), file=sys.stderr)
    print("Grade the results with `evalplane run`: these flags, but --samples FILE in place of -m.", file=sys.stderr)


@app.command()
def merge(
    names: Annotated[list[str], Argument(metavar="SHARD...", help="Folders, bundles or ids, or the folders' parent.")],
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Write the whole run's folder here.")],
    as_json: AsJson = False,
) -> None:
    """Join the shards of a run into one run folder. Overlaps, holes and unlike settings are refused."""
    from evalplane.app.merge import merge
    from evalplane.domain.failures import Validity
    from evalplane.reports import terminal
    from evalplane.reports.run_folder import as_json as json_text

    report = merge(names, output)
    print(json_text(report).rstrip() if as_json else "\n".join(terminal.outcome(report)))
    raise typer.Exit(OK if report.validity is Validity.VALID or report.only_generated else INCOMPLETE)
