"""The pages of one run: its report, its trials, and one trial."""

from collections import Counter
from typing import Annotated, Any

from fastapi import Query, Request, Response

from evalplane.app.graders import grader_notice
from evalplane.control_plane.store import overview
from evalplane.domain.errors import BadInput, NotFound
from evalplane.domain.runs import MAX_TRIALS, Run
from evalplane.domain.service import HIDDEN
from evalplane.domain.text import counted, shorten
from evalplane.domain.trials import TrialRecord
from evalplane.reports import conversation, formats, phrases
from evalplane.reports.html.excerpts import Excerpts
from evalplane.reports.trial_matrix import STATES, UNSUCCESSFUL
from evalplane.server.access import may_read_tests, visible_report, visible_run
from evalplane.server.guard import TheToken
from evalplane.server.messages import LimitedStream, in_blocks
from evalplane.server.web import authentication, links, renderer
from evalplane.server.web.authentication import TheViewer

router = authentication.router()

_ANY_FAILURE = "failures"
_TRIALS_OF_A_PAGE, _SAMPLES_AROUND, _MAX_CONVERSATIONS = 50, 20, 12
_MEDIA_TYPES = {"html": "text/html", "md": "text/markdown", "json": "application/json", "csv": "text/csv"}


@router.get("/runs/{run_id}")
def report_page(viewer: TheViewer, token: TheToken, request: Request, run_id: str) -> Response:
    with viewer.making_a_page():
        data = viewer.open_for_scores(run_id).sheet()
        hides_tests, other_grader = not may_read_tests(token, data.run), grader_notice(data.run)
        if hides_tests:
            run, report = visible_run(token, data.run), visible_report(token, data.run, data.report)
            data = data._replace(run=run, report=report, failures=[], problem=data.problem and HIDDEN)
        is_live = run_id not in viewer.files and not (data.run.finished_at and data.is_checked)
        so_far = overview.spent(viewer.database, run_id, data.run.spec.budget) if is_live else None
        crumbs = _crumbs(data.run)
        return renderer.page(
            request,
            "report.html",
            data=data,
            so_far=so_far,
            is_live=is_live,
            hides_tests=hides_tests,
            other_grader=other_grader,
            crumbs=crumbs,
        )


@router.get("/runs/{run_id}/report.{kind}")
def download_report(viewer: TheViewer, token: TheToken, run_id: str, kind: formats.FileFormat) -> Response:
    opened = viewer.open(token, run_id).opened
    with viewer.downloads.taken():
        chunks = formats.chunks(opened, kind)
    response = LimitedStream(in_blocks(chunks), _MEDIA_TYPES[kind], viewer.downloads.taken())
    response.headers["Content-Disposition"] = f'attachment; filename="report-{run_id}.{kind}"'
    return response


@router.get("/runs/{run_id}/trials")
def trials_page(
    viewer: TheViewer,
    token: TheToken,
    request: Request,
    run_id: str,
    status: str = "",
    task: Annotated[str, Query(max_length=1000)] = "",
    tasks: Annotated[str, Query(pattern="^([1-9][0-9]{0,8}-[1-9][0-9]{0,8})?$")] = "",
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    """`tasks` is a stretch of the run's tasks, counted from 1."""
    if status not in ("", _ANY_FAILURE, *STATES):
        raise BadInput(f"there is no status {shorten(status)!r}. There are: {', '.join(STATES)}.")
    with viewer.making_a_page():
        source = viewer.open(token, run_id)
        matrix = source.board()
        if tasks:
            first, last = map(int, tasks.split("-"))
            selection = matrix.within(matrix.span(min(first - 1, len(matrix.task_ids)), max(last - first + 1, 0)))
        else:
            selection = matrix.of_tasks(task)
        counts = selection.counts()
        failures = [counts[state] for state in UNSUCCESSFUL if state in counts]
        is_offered = len(failures) > 1 or status == _ANY_FAILURE
        choices = {"": len(selection.slots), **({_ANY_FAILURE: sum(failures)} if is_offered else {}), **counts}
        last_page = max(1, -(-choices.setdefault(status, 0) // _TRIALS_OF_A_PAGE))
        skipped = ((page := min(page, last_page)) - 1) * _TRIALS_OF_A_PAGE
        states = UNSUCCESSFUL if status == _ANY_FAILURE else [status] if status else STATES
        cells = list(selection.cells(states, skipped, _TRIALS_OF_A_PAGE))
        return renderer.page(
            request,
            "trials.html",
            status=status,
            task=task,
            tasks=tasks,
            page=page,
            last_page=last_page,
            run=source.run,
            choices=choices,
            rows=list(zip(cells, source.reasons(cells), strict=True)),
            skipped=skipped,
            is_live=run_id not in viewer.files and not source.run.finished_at,
            crumbs=_crumbs(source.run, ("Trials", "")),
        )


@router.get("/runs/{run_id}/trial")
def trial_page(
    viewer: TheViewer,
    token: TheToken,
    request: Request,
    run_id: str,
    task: str,
    sample: Annotated[int, Query(ge=0, le=MAX_TRIALS)] = 0,
) -> Response:
    with viewer.making_a_page():
        source = viewer.open(token, run_id)
        matrix = source.board()
        if task not in matrix.positions:
            raise NotFound(f"run {run_id} has no task {shorten(task)!r}.")
        if sample >= len(slots := matrix.span(matrix.positions[task])):
            raise NotFound(f"{task} has {counted(len(slots), 'trial')} in this run, counted from 0.")
        cell, first = (
            matrix.cell(slots[sample]),
            max(0, min(sample - _SAMPLES_AROUND, len(slots) - 2 * _SAMPLES_AROUND)),
        )
        trial = source.trial(cell)
        talk = _talk(trial.record)
        return renderer.page(
            request,
            "trial.html",
            **talk,
            run=source.run,
            cell=cell,
            record=trial.record,
            attempts=trial.attempts,
            statement="" if talk["calls"] else trial.statement,
            samples=[matrix.cell(slot) for slot in slots[first : first + 2 * _SAMPLES_AROUND]],
            neighbours=matrix.nearest(slots[sample], UNSUCCESSFUL),
            excerpts=Excerpts(),
            is_live=run_id not in viewer.files and not trial.record,
            crumbs=_crumbs(source.run, ("Trials", links.trials(run_id)), (task, "")),
        )


def _crumbs(run: Run, *further: tuple[str, str]) -> list[tuple[str, str]]:
    return [(shorten(phrases.solver(run), 48), links.report(run.id) if further else ""), *further]


def _talk(record: TrialRecord | None) -> dict[str, Any]:
    """Collects the solver's and judges' conversations, and the connections that their boxes attempted."""
    stages = {"solve": record.answer, "grade": record.verdict} if record else {}
    traces = [trace for part in stages.values() if part for trace in part.traces]
    calls = record.answer.calls if record and record.answer else ()
    egress = Counter((stage, decision) for stage, part in stages.items() if part for decision in part.egress)
    return {
        "calls": [(call, conversation.turns_of_call(call)) for call in calls[:_MAX_CONVERSATIONS]],
        "traces": [(trace, conversation.turns(trace.messages)) for trace in traces[:_MAX_CONVERSATIONS]],
        "left_out": sum(max(0, len(some) - _MAX_CONVERSATIONS) for some in (calls, traces)),
        "egress": sorted(egress.items(), key=lambda pair: pair[0][1].allowed),
    }
