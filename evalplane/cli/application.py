"""The commands. Their implementations are imported lazily, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evalplane import __version__
from evalplane.cli import evidence_commands, flags, report_commands, service_commands
from evalplane.cli.commands import maintenance
from evalplane.cli.commands import tasksets as tasksets_command
from evalplane.cli.flags import AsJson, Offline, Output, RunName, Server
from evalplane.cli.help import CommandsInSections, FlagsInSections
from evalplane.cli.options import CommandOptions
from evalplane.cli.play import command as play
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


@app.command(cls=FlagsInSections)
def run(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        Argument(metavar="TASKSET | @ FILE", help="One that `tasksets` lists, a FILE.py, or a saved config."),
    ] = None,
    samples: flags.Samples = None,
    model: flags.Model = None,
    solver: flags.Solver = None,
    dataset: flags.Dataset = None,
    sanitize: flags.Sanitize = None,
    skip_unknown: flags.SkipUnknown = None,
    num_tasks: flags.NumTasks = None,
    task: flags.Tasks = None,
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
    repeats: flags.Repeats = None,
    k: flags.K = None,
    label: flags.Labels = None,
    output: Output = None,
    resume: flags.Continue = False,
    dry_run: flags.DryRun = False,
    server: Server = None,
    detach: flags.Detach = False,
    priority: flags.Priority = None,
    idempotency_key: flags.IdempotencyKey = None,
    offline: Offline = False,
    as_json: AsJson = False,
    concurrency: flags.Concurrency = None,
    boxes: flags.Boxes = None,
    engine: flags.Engine = None,
    ray_address: flags.RayAddress = None,
    cache: flags.Cache = None,
    sandbox: flags.Sandbox = None,
    python: flags.Python = None,
    time_limit: flags.TimeLimit = None,
    time_factor: flags.TimeFactor = None,
    suite_time_limit: flags.SuiteTimeLimit = None,
    memory_limit: flags.MemoryLimit = None,
    process_limit: flags.ProcessLimit = None,
    disk_limit: flags.DiskLimit = None,
    output_limit: flags.OutputLimit = None,
    model_revision: flags.ModelRevision = None,
    preset: flags.Preset = None,
    system: flags.System = None,
    prompt_template: flags.PromptTemplate = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    max_tokens: flags.MaxTokens = None,
    stop: flags.Stop = None,
    seed: flags.Seed = None,
    extra_body: flags.ExtraBody = None,
    agent: flags.Agent = None,
    agent_command: flags.AgentCommand = None,
    agent_setup: flags.AgentSetup = None,
    max_turns: flags.MaxTurns = None,
    max_agent_tokens: flags.MaxAgentTokens = None,
    max_agent_time: flags.MaxAgentTime = None,
    endpoint: flags.Endpoint = None,
    base_url: flags.BaseUrl = None,
    api: flags.Api = None,
    api_key_env: flags.ApiKeyEnv = None,
    requests_per_second: flags.RequestsPerSecond = None,
    tokens_per_minute: flags.TokensPerMinute = None,
    stream: flags.Stream = None,
    request_timeout: flags.RequestTimeout = None,
    wait_for_endpoint: flags.WaitForEndpoint = None,
    max_retries: flags.MaxRetries = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    max_cost: flags.MaxCost = None,
    max_time: flags.MaxTime = None,
    input_price: flags.InputPrice = None,
    output_price: flags.OutputPrice = None,
) -> None:
    """Grade samples, a model or an agent, and report the score."""
    from evalplane.cli import config
    from evalplane.cli.commands import run as run_command

    spec, saved_output = config.resolve(words or [], config.from_flags(context.params))
    raise typer.Exit(run_command.run(spec, output or saved_output, CommandOptions.from_parameters(context.params)))


@app.command(cls=FlagsInSections)
def resume(
    context: typer.Context,
    name: RunName,
    retry_errors: Annotated[bool, Option("--retry-errors", help="Give infra_error trials a new start.")] = False,
    here: Annotated[bool, Option("--here", help="Go on with a server's run from its folder, without it.")] = False,
    dataset: flags.Dataset = None,
    sandbox: flags.Sandbox = None,
    python: flags.Python = None,
    output: Output = None,
    server: Server = None,
    detach: flags.Detach = False,
    priority: flags.Priority = None,
    offline: Offline = False,
    as_json: AsJson = False,
    concurrency: flags.Concurrency = None,
    boxes: flags.Boxes = None,
    engine: flags.Engine = None,
    ray_address: flags.RayAddress = None,
    model: flags.Model = None,
    model_revision: flags.ModelRevision = None,
    preset: flags.Preset = None,
    system: flags.System = None,
    prompt_template: flags.PromptTemplate = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    max_tokens: flags.MaxTokens = None,
    stop: flags.Stop = None,
    seed: flags.Seed = None,
    extra_body: flags.ExtraBody = None,
    role: flags.Roles = None,
    endpoint: flags.Endpoint = None,
    base_url: flags.BaseUrl = None,
    api: flags.Api = None,
    api_key_env: flags.ApiKeyEnv = None,
    requests_per_second: flags.RequestsPerSecond = None,
    tokens_per_minute: flags.TokensPerMinute = None,
    stream: flags.Stream = None,
    request_timeout: flags.RequestTimeout = None,
    wait_for_endpoint: flags.WaitForEndpoint = None,
    max_retries: flags.MaxRetries = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    max_cost: flags.MaxCost = None,
    max_time: flags.MaxTime = None,
    input_price: flags.InputPrice = None,
    output_price: flags.OutputPrice = None,
) -> None:
    """Go on with a run that was stopped. The model's settings can change until a reply has been kept."""
    from evalplane.cli import config
    from evalplane.cli.commands import resume as resume_command

    changes, options = config.from_flags(context.params), CommandOptions.from_parameters(context.params)
    raise typer.Exit(
        resume_command.resume(name, output, changes, options, retry_errors=retry_errors, leaves_server=here)
    )


@app.command(cls=FlagsInSections)
def regrade(
    context: typer.Context,
    name: RunName,
    dataset: flags.Dataset = None,
    sanitize: Annotated[bool | None, Option(help="Extract again, or take the raw text.  [default: same code]")] = None,
    num_tasks: flags.NumTasks = None,
    task: flags.Tasks = None,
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
    repeats: flags.Repeats = None,
    k: flags.K = None,
    label: flags.Labels = None,
    output: Output = None,
    resume: flags.Continue = False,
    dry_run: flags.DryRun = False,
    server: Server = None,
    detach: flags.Detach = False,
    priority: flags.Priority = None,
    idempotency_key: flags.IdempotencyKey = None,
    offline: Offline = False,
    as_json: AsJson = False,
    concurrency: flags.Concurrency = None,
    engine: flags.Engine = None,
    ray_address: flags.RayAddress = None,
    cache: flags.Cache = None,
    sandbox: flags.Sandbox = None,
    python: flags.Python = None,
    time_limit: flags.TimeLimit = None,
    time_factor: flags.TimeFactor = None,
    suite_time_limit: flags.SuiteTimeLimit = None,
    memory_limit: flags.MemoryLimit = None,
    process_limit: flags.ProcessLimit = None,
    disk_limit: flags.DiskLimit = None,
    output_limit: flags.OutputLimit = None,
) -> None:
    """Grade a run's stored answers again, as a new run and with no model call."""
    from evalplane.cli import config
    from evalplane.cli.commands import run as run_command

    raise typer.Exit(
        run_command.regrade(
            name, output, config.from_flags(context.params), CommandOptions.from_parameters(context.params)
        )
    )


@app.command()
def watch(
    context: typer.Context, name: RunName, output: Output = None, server: Server = None, as_json: AsJson = False
) -> None:
    """Follow a run on a server until it ends. Ctrl-C leaves it running."""
    from evalplane.cli.commands import resume as resume_command

    raise typer.Exit(resume_command.watch(name, output, CommandOptions.from_parameters(context.params)))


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
    from evalplane.cli import config
    from evalplane.cli.commands import runs as runs_command

    runs_command.list_runs(config.parse_labels(label or []), server, as_json)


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


@app.command(cls=FlagsInSections)
def validate(
    context: typer.Context,
    taskset: Annotated[str, Argument(metavar="TASKSET", help="One that `tasksets` lists, or a FILE.py.")],
    dataset: flags.Dataset = None,
    num_tasks: flags.NumTasks = None,
    task: flags.Tasks = None,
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
    concurrency: flags.Concurrency = None,
    engine: flags.Engine = None,
    ray_address: flags.RayAddress = None,
    sandbox: flags.Sandbox = None,
    python: flags.Python = None,
    time_limit: flags.TimeLimit = None,
    memory_limit: flags.MemoryLimit = None,
    server: Server = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Check that the reference passes and nop fails on every task."""
    from evalplane.cli import config
    from evalplane.cli.commands import validate as validate_command

    spec, _ = config.resolve([], config.from_flags(context.params))
    raise typer.Exit(validate_command.validate(spec, CommandOptions.from_parameters(context.params)))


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
    release: flags.Release = None,
    as_json: AsJson = False,
) -> None:
    """Download all that a later --offline run needs."""
    from evalplane.cli.commands import setup

    setup.fetch(tasksets or [], dataset, release, as_json)


@app.command()
def doctor(
    containment: Annotated[bool, Option("--containment", help="Run hostile programs in the sandbox instead.")] = False,
    sandbox: flags.Sandbox = None,
    offline: Offline = False,
    as_json: AsJson = False,
) -> None:
    """Say what works on this machine, and how to mend what does not."""
    from evalplane.cli.commands import setup

    raise typer.Exit(setup.doctor(offline, as_json, sandbox, containment))


app.add_typer(tasksets_command.app)
app.add_typer(play.app)
app.add_typer(report_commands.app)
app.add_typer(evidence_commands.app)
app.add_typer(service_commands.app)
app.add_typer(maintenance.app)
