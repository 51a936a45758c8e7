"""Builds the pages' URLs, for the templates."""

from urllib.parse import urlencode

from evalplane.reports.html.grid import GridColumn

SIGN_IN, SIGN_OUT = "/sign-in", "/sign-out"


def invitation(code: str, first_page: str) -> str:
    return _address(SIGN_IN, code=code, next=first_page)


def runs(search: str = "", after: str = "") -> str:
    return _address("/", q=search, after=after)


def report(run_id: str) -> str:
    return f"/runs/{run_id}"


def download(run_id: str, suffix: str) -> str:
    return f"{report(run_id)}/report.{suffix}"


def trials(run_id: str, status: str = "", task: str = "", tasks: str = "", page: int = 1) -> str:
    return _address(f"{report(run_id)}/trials", status=status, task=task, tasks=tasks, page=page if page > 1 else "")


def trial(run_id: str, task_id: str, sample: int) -> str:
    """The task id goes in the query, since a path would not preserve its slashes and dots."""
    return _address(f"{report(run_id)}/trial", task=task_id, sample=sample)


def column(run_id: str, column: GridColumn) -> str:
    if column.tasks > 1:
        return trials(run_id, tasks=f"{column.first_task + 1}-{column.first_task + column.tasks}")
    return trial(run_id, column.task_id, 0) if column.trials == 1 else trials(run_id, task=column.task_id)


def compare(*run_ids: str) -> str:
    return "/compare?" + urlencode({"run": run_ids}, doseq=True, errors="replace")


def _address(path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value != ""}, safe="/", errors="replace")
    return f"{path}?{given}" if given else path
