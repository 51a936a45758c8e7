"""`suite` and `gate`."""

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from evalplane.cli import flags
from evalplane.cli.exits import BAD_INPUT, INCOMPLETE, OK, complain, signals
from evalplane.cli.flags import AsJson, CommandOptions, Config, Server, parse_labels, with_flags
from evalplane.cli.parser import FlagsInSections
from evalplane.domain.errors import BadInput
from evalplane.domain.text import counted, printable, size_text

if TYPE_CHECKING:
    from evalplane.app.suites.evaluate import SuiteResults
    from evalplane.domain.gates import GateResult, GateRule

app = typer.Typer()
suite_app = typer.Typer(help="Run several models on several tasksets, as one table.", no_args_is_help=True)
app.add_typer(suite_app, name="suite")

_GATE = "The gate"
_Format = Literal["text", "markdown", "latex", "csv", "json"]
_GateOn = Literal["estimate", "low", "high"]

NamedSuite = Annotated[str, Argument(metavar="SUITE", help="A suite's id, its name, its folder, or its bundle.")]
Baseline = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="The baseline's label. Or else its suite or run.", rich_help_panel=_GATE),
]
FailBelow = Annotated[
    float | None,
    Option(metavar="POINTS", help="Such as -1.  [default: fail if significantly worse]", rich_help_panel=_GATE),
]
GateOn = Annotated[
    _GateOn | None,
    Option(help="What --fail-below holds: the difference or an end of its interval.", rich_help_panel=_GATE),
]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write the result as JUnit XML.", rich_help_panel=_GATE)]


@suite_app.command("run", cls=FlagsInSections)
@with_flags(
    flags.ANSWERS.only("repeats"),
    flags.TASKS.only(num_tasks="Only the first N tasks of each taskset."),
    flags.RESULTS.only(
        "as_json",
        output="Write the table and the run folders here.",
        dry_run="Check the input, list the runs, and start none.",
        label="A label of the suite and its runs. May be repeated.",
    ),
    flags.GENERATION.only("preset", "temperature", "top_p", "max_tokens", "seed", "extra_body", "model_revision"),
    flags.ENDPOINT.without("max_total_tokens", "max_cost", "max_time"),
    flags.ENDPOINT.only(
        max_total_tokens="The whole suite's budget in tokens.",
        max_cost="The whole suite's budget in money. Needs prices.",
        max_time="The whole suite's budget in working time, such as 2h.",
    ),
    flags.EXECUTION.only(concurrency="Requests at once, at each endpoint."),
    flags.EXECUTION.without("concurrency", "idempotency_key"),
)
def run_suite(
    config: Config,
    options: CommandOptions,
    source: Annotated[str, Argument(metavar="FILE | NAME", help="A suite's TOML file, or the ready suite `code`.")],
    model: Annotated[
        list[str] | None,
        Option("-m", "--model", metavar="NAME", help="Only this model, from the file or not. May be repeated."),
    ] = None,
    taskset: Annotated[list[str] | None, Option(metavar="NAME", help="Only this taskset. May be repeated.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Start every run anew, although it is done.")] = False,
    retry_errors: Annotated[bool, Option("--retry-errors", help="Give infra_error trials a new start.")] = False,
    layout: Annotated[_Format, Option("--format", help="Of the table.")] = "text",
    baseline: Baseline = None,
    fail_below: FailBelow = None,
    gate_on: GateOn = None,
    junit: Junit = None,
    stop_early: Annotated[
        bool, Option("--stop-early", help="End each run once --fail-below is decided for it.", rich_help_panel=_GATE)
    ] = False,
) -> None:
    """Run a suite and print its table. Repeat the command to resume it: what is done is skipped."""
    from evalplane.app.backends import require_server
    from evalplane.app.gate import check_baseline_exists, gate_runs, gated_cells, with_early_stops
    from evalplane.app.suites.config import Choices, load_suite
    from evalplane.app.suites.evaluate import SuiteOptions, preview_suite, start_suite
    from evalplane.app.suites.names import stored_suite
    from evalplane.cli.suite_progress import TerminalSuiteMonitor
    from evalplane.domain.suites import Restart
    from evalplane.reports import phrases, terminal

    layout = _one_format(layout, options.as_json)
    is_gated = baseline or fail_below is not None or gate_on or junit or stop_early
    rule = _rule(baseline or [], fail_below, gate_on) if is_gated else None
    if rule and options.detach:
        raise BadInput("--detach does not wait for the scores, so it does not go with a gate. Use `evalplane gate`.")
    if stop_early and (fail_below is None or gate_on):
        raise BadInput("--stop-early needs --fail-below POINTS, and has a test of its own in the place of --gate-on")
    suite = load_suite(source, Choices(model or (), taskset or (), config, options.offline))
    server = require_server(options.server, "--detach") if options.detach else options.server
    start = SuiteOptions(options.output, server, options.offline, Restart(fresh, retry_errors))
    if rule and stop_early:
        suite = with_early_stops(suite, rule, start)
    elif rule:
        check_baseline_exists(rule, server)
    if options.dry_run:
        previews = preview_suite(suite, start)
        print(*terminal.table([str(cell), phrases.scope(manifest)] for cell, manifest in previews), sep="\n")
        trials = counted(sum(manifest.trials for _, manifest in previews), "trial")
        print(f"dry run: {counted(len(previews), 'run')}, {trials}", file=sys.stderr)
        return
    monitor = TerminalSuiteMonitor()
    with start_suite(suite, start, monitor) as started, ExitStack() as stack:
        if options.detach:
            print(json.dumps({"suite_id": started.suite.id}) if options.as_json else started.suite.id)
            print("To follow it, repeat this command without --detach.", file=sys.stderr)
            return
        outcome = started.finish(monitor)
        code = _print_outcome(outcome, layout, server)
        if rule and not signals.exit_code:
            gated = gated_cells(stored_suite(started.backend, outcome.status))
            result = gate_runs(stack, suite.name, gated, rule, server)
            code = _print_gate(result, junit, to_stderr=layout != "text") or code
    raise typer.Exit(signals.exit_code or code)


@suite_app.command("list")
def list_suites(server: Server = None, as_json: AsJson = False) -> None:
    """List the suites, newest first."""
    from evalplane.app.suites.backends import connect_suites
    from evalplane.reports import phrases, terminal

    with connect_suites(server) as backend:
        statuses = [backend.status(suite.id) for suite in backend.matching()]
    if as_json:
        print(json.dumps([status.model_dump(exclude={"runs"}) for status in statuses], indent=2, default=str))
        return
    rows = [["id", "name", "models", "tasksets", "state", "created", "labels"]]
    for status in statuses:
        suite = status.suite
        about = [phrases.first_few(suite.models, 3), str(len(suite.tasksets)), status.state]
        rows.append([suite.id, suite.name, *about, phrases.moment(suite.created_at), phrases.labels(suite.labels)])
    print("\n".join(terminal.table(rows)) if statuses else "there are no suites yet. Try: evalplane suite run --help")


@suite_app.command("report")
def report_suite(
    name: NamedSuite,
    layout: Annotated[_Format, Option("--format", help="Of the table.")] = "text",
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Print a suite's table, as text, Markdown, LaTeX, CSV or JSON."""
    from evalplane.app.suites.names import open_suite
    from evalplane.reports.suites.formats import table_text

    layout = _one_format(layout, as_json)
    with open_suite(name, server) as opened:
        print(table_text(opened.table(), layout), end="")


@suite_app.command("export")
def export_suite(
    name: NamedSuite,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="[default: SUITE_ID.zip]")] = None,
    tasks: Annotated[bool, Option(help="Put the tasks and their tests in, or only their digests.")] = True,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Write a suite as one bundle that anyone can verify, and print its root digest."""
    from evalplane.app.suites.bundles import export_suite

    suite, path, digest = export_suite(name, output, server, with_tasks=tasks)
    size = path.stat().st_size
    if as_json:
        print(json.dumps({"suite_id": suite.id, "path": str(path), "digest": digest, "bytes": size}))
        return
    print(f"suite {suite.id} is in {printable(str(path))} ({size_text(size)}). Its root digest:", file=sys.stderr)
    print(digest)


@suite_app.command("import", cls=FlagsInSections)
@with_flags(
    flags.ENDPOINT.only("base_url", "api_key_env"),
    flags.EXECUTION.only("sandbox", "python", "offline"),
)
def import_suite(
    config: Config,
    options: CommandOptions,
    name: Annotated[str, Argument(metavar="BUNDLE", help="A suite's bundle, or its folder.")],
) -> None:
    """Bring a suite and its runs into this store, as a baseline or to add models to."""
    from evalplane.app.suites.bundles import import_suite

    suite = import_suite(name, config, offline=options.offline)
    print(f"suite {suite.id} is in this store, with {counted(len(suite.run_ids), 'run')}")


@suite_app.command("cancel")
def cancel_suite(name: NamedSuite, server: Server = None) -> None:
    """End a suite's unfinished runs for good."""
    from evalplane.app.suites.backends import connect_suites
    from evalplane.app.suites.names import find_suite

    with connect_suites(server) as backend:
        status = backend.status(find_suite(backend, name).id)
        unfinished = [run.id for run in status.runs if not run.finished_at and run.state != "refused"]
        for run_id in unfinished:
            backend.runs.cancel(run_id)
    print(f"cancelled {counted(len(unfinished), 'run')} of suite {status.suite.id}")


@suite_app.command("delete")
def delete_suite(name: NamedSuite, server: Server = None) -> None:
    """Delete a suite, and keep its runs."""
    from evalplane.app.suites.backends import connect_suites
    from evalplane.app.suites.names import find_suite

    with connect_suites(server) as backend:
        suite = find_suite(backend, name)
        backend.delete(suite.id)
    print(f"deleted suite {suite.id}. Its runs are kept: {' '.join(suite.run_ids)}")


@app.command(cls=FlagsInSections)
def gate(
    names: Annotated[list[str], Argument(metavar="SUITE | RUN...", help="Ids, folders or bundles.")],
    baseline: Baseline = None,
    fail_below: FailBelow = None,
    gate_on: GateOn = None,
    junit: Junit = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Fail if a suite or a run is worse than a baseline, and write JUnit XML."""
    from evalplane.app.gate import gate
    from evalplane.reports.run_folder import as_json as json_text

    result = gate(names, _rule(baseline or [], fail_below, gate_on), server)
    if as_json:
        print(json_text(result), end="")
    raise typer.Exit(_print_gate(result, junit, to_stderr=as_json))


def _one_format(layout: _Format, as_json: bool) -> _Format:
    if as_json and layout not in ("text", "json"):
        raise BadInput(f"--json does not go together with --format {layout}")
    return "json" if as_json else layout


def _rule(baseline: Sequence[str], fail_below: float | None, on: _GateOn | None) -> "GateRule":
    from evalplane.app.gate import gate_rule

    # A folder may be called step=1000 too, and is then named as ./step=1000 or step=1000/.
    is_name = len(baseline) == 1 and ("=" not in baseline[0] or ("/" in baseline[0] and Path(baseline[0]).exists()))
    if not is_name and not all(word.find("=") > 0 for word in baseline):
        raise BadInput("--baseline takes one suite or run, or else labels as KEY=VALUE")
    return gate_rule(baseline[0] if is_name else parse_labels(baseline), fail_below, on)


def _print_outcome(outcome: "SuiteResults", layout: _Format, server: str | None) -> int:
    from evalplane.reports import phrases
    from evalplane.reports.suites.formats import spending, table_text

    table, status, obstacles = outcome
    print(table_text(table, layout), end="", flush=True)
    spent = spending(status)
    print(f"suite {status.suite.id} is {status.state}" + (f"; spent: {spent}" if spent else ""), file=sys.stderr)
    for cause, cells in obstacles.items():
        complain(f"{phrases.first_few(cells, 3)}: {cause}")
    if status.state != "finished":
        fate = "It goes on on the server" if server and status.state == "running" else "Finished trials are kept"
        print(f"{fate}. To go on, repeat the command, without --fresh.", file=sys.stderr)
    elif not table.is_valid:
        print("Some trials have no verdict. To try them again, add --retry-errors.", file=sys.stderr)
    return OK if status.state == "finished" and table.is_valid else INCOMPLETE


def _print_gate(result: "GateResult", junit: Path | None, *, to_stderr: bool) -> int:
    from evalplane.app.gate import write_junit
    from evalplane.reports.gates import gate_lines

    print(*gate_lines(result), sep="\n", file=sys.stderr if to_stderr else sys.stdout)
    if junit:
        write_junit(junit, result)
    return OK if result.passed else INCOMPLETE if result.count("failed") else BAD_INPUT
