"""Who may read the tests that an owner uploaded, and what others see of a run that has such tests.

They see how far it is and what it scored. Anything that a test could have written or shaped is kept from them: tasks,
answers, verdicts, reasons, errors, and options such as a checker or a rubric.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from evalplane.domain.errors import Forbidden
from evalplane.domain.report import Report
from evalplane.domain.runs import Manifest, Run, RunSpec
from evalplane.domain.service import EVERYONE, HIDDEN, RunStatus, Token

_Model = TypeVar("_Model", RunSpec, Manifest, Report)

# These choose among a benchmark's tasks or set a number. Any other option may hold a test.
_PUBLIC_OPTIONS = frozenset(
    {"release", "start_date", "end_date", "difficulty", "platform", "float_tolerance", "skip_unknown"}
    | {"split", "subset", "calibrated"}
)


def may_read_tests(token: Token, run: Run | RunStatus) -> bool:
    if token.reads_all_tests or token.owner == run.owner or {token.owner, EVERYONE}.intersection(run.shared_with):
        return True
    return _is_published_benchmark(run)


def check_may_read_tests(token: Token, run: Run | RunStatus) -> None:
    if not may_read_tests(token, run):
        raise Forbidden(
            f"run {run.id} has tests of its own, so its tasks and trials are for {run.owner or 'its maker'} and for "
            f"the roles read and admin. Its owner or an admin can share them: evalplane share {run.id} {token.owner}"
        )


def visible_run(token: Token, run: Run) -> Run:
    if may_read_tests(token, run):
        return run
    hidden = {"spec": _without_options(run.spec), "manifest": _without_options(run.manifest)}
    return run.model_copy(update={**hidden, "obstacle": run.obstacle and HIDDEN, "pause": run.pause and HIDDEN})


def visible_status(token: Token, status: RunStatus) -> RunStatus:
    if may_read_tests(token, status):
        return status
    hidden = {
        "spec": status.spec and _without_options(status.spec),
        "manifest": status.manifest and _without_options(status.manifest),
        "error": status.error and HIDDEN,
        "pause": status.pause and HIDDEN,
    }
    return status.model_copy(update=hidden)


def visible_report(token: Token, run: Run, report: Report) -> Report:
    if may_read_tests(token, run):
        return report
    hidden: dict[str, object] = {"first_infra_error": report.first_infra_error and HIDDEN, "notes": [], "breakdown": {}}
    if report.reliability and report.reliability.infra_errors:
        causes = {HIDDEN: sum(report.reliability.infra_errors.values())}
        hidden["reliability"] = report.reliability.model_copy(update={"infra_errors": causes})
    return _without_options(report).model_copy(update=hidden)


def _is_published_benchmark(run: Run | RunStatus) -> bool:
    """The manifest decides, since a regrade has its source's tests and names no upload."""
    if run.spec is None or run.manifest is None:  # The reason for a refusal may quote the dataset.
        return False
    options = run.spec.options.keys() | run.manifest.options.keys()
    is_own_dataset = run.manifest.dataset.version == "custom" or run.manifest.agents is not None
    return not is_own_dataset and options <= _PUBLIC_OPTIONS


def _without_options(model: _Model) -> _Model:
    options: Mapping[str, Any] = model.options
    shown = {name: value if name in _PUBLIC_OPTIONS else HIDDEN for name, value in options.items()}
    return model.model_copy(update={"options": shown})
