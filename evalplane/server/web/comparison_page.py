"""Two runs side by side."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import Query, Request, Response

from evalplane.control_plane.store import runs
from evalplane.domain.comparison import Comparison
from evalplane.domain.errors import BadInput
from evalplane.reports.comparison import ComparedRun, compare
from evalplane.reports.statistics import metric_names
from evalplane.server.access import visible_run
from evalplane.server.guard import TheToken
from evalplane.server.web import authentication, links
from evalplane.server.web.authentication import TheViewer
from evalplane.server.web.renderer import page

router = authentication.router()

_RUNS_OFFERED = 200


@router.get("/compare")
def compare_page(
    viewer: TheViewer,
    token: TheToken,
    request: Request,
    run: Annotated[tuple[str, ...], Query()] = (),
    score: Annotated[str, Query(max_length=300)] = "",
    force: bool = False,
) -> Response:
    """`score` is a metric and a reward, as in `pass@1 plus`."""
    with viewer.making_a_page():
        given = [run_id for run_id in run if run_id]
        sources = [viewer.open_for_scores(run_id) for run_id in given[:2]]
        chosen = [visible_run(token, source.run) for source in sources]
        recent = [
            *(source.run for source in viewer.files.values()),
            *runs.matching(viewer.database, "", None, _RUNS_OFFERED),
        ]
        offered = list({choice.id: choice for choice in [*recent, *chosen]}.values())
        if chosen:  # Runs on the same dataset as the first choice come first.
            offered.sort(key=lambda choice: choice.manifest.dataset.digest != chosen[0].manifest.dataset.digest)
        values: dict[str, Any] = {"comparison": None, "refusal": "", "can_force": False, "scores": []}
        if len(sources) == 2:
            with ThreadPoolExecutor(2) as both:
                compared_runs = list(map(ComparedRun, "AB", chosen, both.map(lambda source: source.scores(), sources)))
            values |= _compared(compared_runs, score, force)
        return page(
            request,
            "compare.html",
            **values,
            chosen=chosen,
            offered=offered,
            ignored=len(given) - len(sources),
            forcing=links.compare(*given[:2]) + "&force=1",
            is_forced=force,
            crumbs=[("Compare", "")],
        )


def _compared(compared_runs: list[ComparedRun], score: str, force: bool) -> dict[str, Any]:
    scores = [name for name in _format_scores(compared_runs[0]) if name in _format_scores(compared_runs[1])]
    metric, _, reward = (score if score in scores else "").partition(" ")
    try:
        comparison: Comparison = compare(compared_runs, reward=reward or None, metric=metric or None, force=force)
    except BadInput as error:
        refusal, hint, _ = str(error).partition(" To compare them anyway")
        return {"refusal": refusal, "can_force": bool(hint)}
    return {"comparison": comparison, "scores": scores}


def _format_scores(compared: ComparedRun) -> list[str]:
    scores, ks = compared.scores, compared.run.manifest.k
    return [f"{metric} {reward}" for reward in reversed(scores.rewards) for metric in metric_names(scores, reward, ks)]
