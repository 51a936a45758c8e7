"""The page that lists runs."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import Query, Request, Response

from evalplane.app.stored_run import list_deadline, with_cut_off
from evalplane.control_plane.store import runs, submissions
from evalplane.domain.runs import Run
from evalplane.reports import phrases
from evalplane.server.access import visible_status
from evalplane.server.guard import TheToken
from evalplane.server.web import authentication
from evalplane.server.web.authentication import TheViewer
from evalplane.server.web.renderer import page

router = authentication.router()

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_RUNS_OF_A_PAGE, _RUNS_SEARCHED = 50, 2000
_REFUSALS_STAY = timedelta(hours=1)


@router.get("/")
def list_runs_page(
    viewer: TheViewer,
    token: TheToken,
    request: Request,
    q: Annotated[str, Query(max_length=200)] = "",
    after: Annotated[str, Query(pattern="^([0-9]{1,17}-[0-9a-f]{12})?$")] = "",
) -> Response:
    with viewer.making_a_page():
        microseconds, _, run_id = after.partition("-")
        before = (_EPOCH + int(microseconds) * _MICROSECOND, run_id) if after else None
        limit = _RUNS_SEARCHED if (search := q.strip()) else _RUNS_OF_A_PAGE + 1
        searched = runs.matching(viewer.database, "", before, limit)
        found = [run for run in searched if _fits(run, search) and run.id not in viewer.files]
        last = searched[-1] if len(searched) == limit else None  # A search goes on from where it stopped.
        last = found[_RUNS_OF_A_PAGE - 1] if len(found) > _RUNS_OF_A_PAGE else last
        files = [source.run for source in viewer.files.values() if _fits(source.run, search) and not after]
        recent = datetime.now(UTC) - _REFUSALS_STAY
        unadmitted = [] if after or search else submissions.unadmitted(viewer.database, "", None, 5)
        waiting = [status for status in unadmitted if status.is_active or (status.error and status.created_at > recent)]
        count_until = list_deadline()
        return page(
            request,
            "runs.html",
            runs=[*files, *(with_cut_off(viewer.storage, run, count_until) for run in found[:_RUNS_OF_A_PAGE])],
            waiting=[visible_status(token, status) for status in waiting],
            search=search,
            older=f"{(last.created_at - _EPOCH) // _MICROSECOND}-{last.id}" if last else "",
            is_paged=bool(after),
            is_live=True,
        )


def _fits(run: Run, search: str) -> bool:
    """Whether every word of the search occurs in the run's id, solver, taskset, state, owner or labels."""
    if not search:
        return True
    labels = (f"{key}={value}" for key, value in run.spec.labels.items())
    about = " ".join([run.id, phrases.solver(run), run.manifest.taskset, run.state, run.owner or "", *labels])
    return all(word in about.casefold() for word in search.casefold().split())
