"""Finds why two graders judge one program differently, by regrading it with one thing changed at a time."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import IO, Any, NamedTuple

from evalplane.app.config import CEILINGS, with_changes
from evalplane.app.graders import has_other_grader
from evalplane.app.notices import notify
from evalplane.app.regrader import Regrader
from evalplane.domain.explanation import Attribution, GapCause
from evalplane.domain.failures import Status
from evalplane.domain.limits import MIN_MEMORY, Limits
from evalplane.domain.sources import PREFIX
from evalplane.domain.text import counted
from evalplane.domain.trials import Answer, Task, Verdict
from evalplane.grading.registry import load_taskset
from evalplane.grading.taskset import Taskset
from evalplane.reports import phrases
from evalplane.reports.comparison import differing_fields
from evalplane.reports.gaps.bounds import SLOWER_MACHINE
from evalplane.reports.gaps.pairs import Pair, describe_verdict
from evalplane.reports.gaps.parts import GapLedger
from evalplane.reports.reader import RunReader

_FIRST_TRIES, _LAST_TRIES = 2, 8
_MORE_TIME, _MORE_ROOM = 10, 4
_MAX_SECONDS = 86_400
_TIME, _ROOM = ("time", "time_factor", "suite_time"), ("memory", "processes", "disk", "output")
_OVER_A_LIMIT = (Status.OOM, Status.POLICY_VIOLATION)
_NOT_INSTALLED = re.compile("No module named|: command not found")


@dataclass
class Disagreement:
    """The other side's answer, to which our grading gives `verdict`. Each cause that is found updates that."""

    pair: Pair
    answer: Answer
    verdict: Verdict


class _Change(NamedTuple):
    cause: GapCause
    text: str
    regrader: Regrader
    applies: Callable[[Disagreement], bool] = lambda case: True


def regrade(regrader: Regrader, answers: Sequence[tuple[str, Answer]], how: str, tries: int = 1) -> list[list[Verdict]]:
    """Returns each answer's verdicts. Equal answers to a task are graded only once for each try."""
    unique = {(task_id, answer.code_digest): answer for task_id, answer in answers}
    if unique:
        notify(f"grading {counted(len(unique), 'program')} {how}")
    keys = sorted(unique)
    with regrader.graded((key[0], unique[key]) for key in keys for _ in range(tries)) as verdicts:
        found = {key: [next(verdicts) for _ in range(tries)] for key in keys}
    return [found[task_id, answer.code_digest] for task_id, answer in answers]


class GradingGaps:
    """Moves each disagreement's verdict towards the other side's, and adds every step to the ledger."""

    def __init__(self, ledger: GapLedger, reward: str, cases: Sequence[Disagreement]) -> None:
        self._ledger, self._reward, self._cases = ledger, reward, cases

    def against_run(self, ours: Regrader, theirs: Regrader) -> None:
        """Both settings are known, so ours are turned into theirs, one group after another."""
        self._repeat(ours, _FIRST_TRIES, is_outdated=has_other_grader(ours.source.run.manifest))
        regrader = ours
        for change in _changes_towards(ours, theirs):
            self._try(change, keeps_any_step=True)
            regrader = change.regrader
        their_manifest = theirs.source.run.manifest
        if has_other_grader(their_manifest):
            detail = f"{theirs.source.name} was graded by another version of evalplane, which cannot be run here"
            self._settle(lambda case: Attribution("grader_rules", "inferred", detail))
        elif self._open() and regrader.here.runtime != their_manifest.runtime:
            detail = f"{theirs.source.name} had another Python or other packages than this machine"
            self._settle(lambda case: Attribution("environment", "inferred", detail))
        self._repeat(regrader, _LAST_TRIES)
        self._settle(_by_their_record)

    def against_upstream(
        self, run: RunReader, taskset: Taskset[Any], tasks: Mapping[str, Task], regrader: Regrader | None
    ) -> None:
        """Upstream's settings are not known, so each likely one is tried alone. Stronger evidence goes first."""

        def known(case: Disagreement) -> Attribution | None:
            task, result = tasks[case.pair.ours.task_id], case.pair.theirs.upstream
            assert result
            paths = dict(task.files)

            def open_file(digest: str) -> IO[bytes]:
                path = paths.get(digest)
                return path.open("rb") if path else run.open_file(digest)

            return taskset.known_difference(task, result._replace(code=case.answer.code), case.verdict, open_file)

        def other_dataset(case: Disagreement) -> Attribution | None:
            own, theirs = run.run.manifest.dataset.file_md5, case.pair.theirs.upstream
            if own and theirs and theirs.dataset_md5 not in (None, own):
                return Attribution("data", "inferred", "upstream's results name another version of the dataset")
            return None

        self._settle(lambda case: why if (why := known(case)) and why.basis == "recorded" else None)
        self._settle(_by_missing_package)
        if regrader:
            self._repeat(regrader, _FIRST_TRIES, is_outdated=has_other_grader(run.run.manifest))
            for change in _likely_changes(regrader, taskset):
                self._try(change, keeps_any_step=False)
        self._settle(_by_their_record)
        if regrader:
            self._repeat(regrader, _LAST_TRIES)
        self._settle(known)
        self._settle(other_dataset)

    def give_up(self) -> None:
        def both_outcomes(case: Disagreement) -> Attribution:
            detail = f"here {describe_verdict(case.verdict)}; there {case.pair.theirs.outcome}"
            return Attribution("unexplained", "inferred", detail)

        self._settle(both_outcomes)

    def _open(self) -> list[Disagreement]:
        return [case for case in self._cases if self._value(case.verdict) != case.pair.theirs.value]

    def _value(self, verdict: Verdict) -> Fraction:
        return Fraction(verdict.rewards.get(self._reward, 0.0))

    def _move(self, case: Disagreement, verdict: Verdict, why: Attribution) -> None:
        self._ledger.add(case.pair, self._value(case.verdict) - self._value(verdict), why)
        case.verdict = verdict

    def _settle(self, find_cause: Callable[[Disagreement], Attribution | None]) -> None:
        """Gives all that is left of a disagreement to the cause that is found for it, if any."""
        for case in self._open():
            why = find_cause(case)
            if why:
                rewards = {self._reward: case.pair.theirs.reward}
                self._move(case, case.verdict.model_copy(update={"rewards": rewards}), why)

    def _graded(
        self, regrader: Regrader, cases: Sequence[Disagreement], how: str, tries: int = 1
    ) -> Iterator[tuple[Disagreement, list[Verdict]]]:
        cases = [case for case in cases if not case.verdict.recorded]
        graded = regrade(regrader, [(case.pair.ours.task_id, case.answer) for case in cases], how, tries)
        for case, verdicts in zip(cases, graded, strict=True):
            yield case, [verdict for verdict in verdicts if verdict.status.is_capability]

    def _repeat(self, regrader: Regrader, tries: int, *, is_outdated: bool = False) -> None:
        """Changes nothing, so that chance is not taken for the effect of a change."""
        for case, verdicts in self._graded(regrader, self._open(), "again, with nothing changed", tries):
            changed = [verdict for verdict in verdicts if self._value(verdict) != self._value(case.verdict)]
            if not changed:
                if tries == _LAST_TRIES and case.pair.theirs.reward and fails_only_by_chance([case.verdict, *verdicts]):
                    detail = f"none of {len(verdicts) + 1} tries passed, but each failing test passed in another try"
                    rewards = {self._reward: case.pair.theirs.reward}
                    why = Attribution("flaky", "inferred", detail)
                    self._move(case, case.verdict.model_copy(update={"rewards": rewards}), why)
                continue
            why = _by_chance(case.verdict, changed[0], f"{len(changed)} of {len(verdicts)} tries with nothing changed")
            if is_outdated and len(changed) == len(verdicts):
                why = Attribution("grader_rules", "regraded", "this version of evalplane judges it otherwise")
            self._move(case, changed[0], why)

    def _try(self, change: _Change, *, keeps_any_step: bool) -> None:
        cases = list(filter(change.applies, self._open()))
        for case, verdicts in self._graded(change.regrader, cases, change.text):
            for verdict in verdicts:
                detail = f"{change.text}, {case.verdict.status} becomes {verdict.status}"
                why = Attribution(change.cause, "regraded", detail)
                if change.cause == "time_limits" and Status.TIMEOUT not in (verdict.status, case.verdict.status):
                    why = _by_chance(case.verdict, verdict, "a try with another time limit")
                if keeps_any_step or self._value(verdict) == case.pair.theirs.value:
                    self._move(case, verdict, why)


def fails_only_by_chance(tries: Sequence[Verdict]) -> bool:
    """Whether every test that fails in one try passes in another. All of them at once may be too rare to see."""
    tests = [test for verdict in tries for test in verdict.tests]
    failed = {test.name for test in tests if test.status in ("failed", "not_run")}
    return bool(failed) and failed <= {test.name for test in tests if test.status == "passed"}


def _by_chance(before: Verdict, after: Verdict, when: str) -> Attribution:
    cause: GapCause = "time_limits" if Status.TIMEOUT in (before.status, after.status) else "flaky"
    return Attribution(cause, "regraded", f"{before.status} became {after.status} in {when}")


def _by_their_record(case: Disagreement) -> Attribution | None:
    theirs = case.pair.theirs.verdict or case.pair.theirs.upstream
    if theirs and theirs.status is Status.TIMEOUT and not case.pair.theirs.reward:
        return Attribution("time_limits", "recorded", "the other side records a timeout, and here it has none")
    return None


def _by_missing_package(case: Disagreement) -> Attribution | None:
    theirs = case.pair.theirs
    if _NOT_INSTALLED.search(case.verdict.reason) and theirs.reward:
        return Attribution("environment", "recorded", f"here {describe_verdict(case.verdict)}")
    if theirs.upstream and _NOT_INSTALLED.search(theirs.upstream.reason) and not theirs.reward:
        return Attribution("environment", "recorded", f"there {theirs.outcome}")
    return None


def _with_limits(regrader: Regrader, limits: dict[str, Any], fixed: Sequence[str] | None = None) -> Regrader:
    """A limit that is set at its default value comes before a problem's own, unless `fixed` leaves it out."""
    spec = with_changes(regrader.spec, {"limits": limits})
    if fixed is not None:
        spec = spec.model_copy(update={"limits": spec.limits.model_copy(update={"fixed": tuple(fixed)})})
    return replace(regrader, spec=spec)


def _changes_towards(ours: Regrader, theirs: Regrader) -> Iterator[_Change]:
    """Each change keeps the earlier ones."""
    first, second, name = ours.source.run.manifest, theirs.source.run.manifest, theirs.source.name
    regrader = ours
    groups: dict[GapCause, Sequence[str]] = {"time_limits": _TIME, "other_limits": _ROOM}
    for cause, fields in groups.items():
        changed = {field: new for field, new in second.limits if field in fields and new != dict(first.limits)[field]}
        if cause == "time_limits":
            changed |= {field: dict(second.limits)[field] for field in {*second.limits.fixed} ^ {*first.limits.fixed}}
        if changed:
            regrader = _with_limits(regrader, changed, second.limits.fixed)
            yield _Change(cause, f"with the limits {phrases.labels(changed)}", regrader)
    has_other_data = first.dataset.digest != second.dataset.digest
    is_packed = first.taskset.startswith(PREFIX)  # Its tasks carry its source, so the two can only change together.
    if has_other_data and not is_packed:
        regrader = replace(regrader, tasks=theirs.tasks)
        yield _Change("data", f"with the tests of {name}", regrader)
    if first.options != second.options or (has_other_data and is_packed):
        spec = regrader.spec.model_copy(update={"options": theirs.spec.options})
        regrader = replace(regrader, spec=spec, taskset=theirs.taskset, tasks=theirs.tasks)
        if is_packed:
            yield _Change("data" if has_other_data else "grader_rules", f"with the taskset of {name}", regrader)
        else:
            options = {field: new for field, _, new in differing_fields(first.options, second.options)}
            yield _Change("grader_rules", f"with the options {phrases.labels(options)}", regrader)
    where = theirs.spec.model_dump(include={"sandbox", "python"})
    is_elsewhere = (first.tier, first.runtime) != (second.tier, second.runtime)
    if is_elsewhere and where != ours.spec.model_dump(include=set(where)):
        regrader = replace(regrader, spec=regrader.spec.model_copy(update=where))
        yield _Change("environment", f"with the sandbox and Python of {name}", regrader)


def _likely_changes(ours: Regrader, taskset: Taskset[Any]) -> Iterator[_Change]:
    """Each change is from our own settings. A limit is lowered only if upstream may have failed the program by it."""
    limits: Limits = ours.spec.limits

    def times(factor: float) -> Regrader:
        ceilings = {"time": _MAX_SECONDS, "suite_time": _MAX_SECONDS, "time_factor": 1000}
        return _with_limits(ours, {field: min(getattr(limits, field) * factor, ceilings[field]) for field in _TIME})

    def failed_there_by(*statuses: Status) -> Callable[[Disagreement], bool]:
        def applies(case: Disagreement) -> bool:
            theirs = case.pair.theirs
            return not theirs.reward and bool(theirs.upstream and theirs.upstream.status in (None, *statuses))

        return applies

    for options in taskset.rule_variants():
        spec = ours.spec.model_copy(update={"options": {**ours.spec.options, **options}})
        variant = replace(ours, spec=spec, taskset=cache(lambda spec=spec: load_taskset(spec.taskset, spec.options)))
        yield _Change("grader_rules", f"with the options {phrases.labels(options)}", variant)
    if not taskset.uses_only_warm_boxes:  # Each task sets the limits of its own box.
        return
    more_time, less_time = f"with {_MORE_TIME} times the time", f"with 1/{SLOWER_MACHINE} of the time"
    yield _Change("time_limits", more_time, times(_MORE_TIME), lambda case: case.verdict.status is Status.TIMEOUT)
    yield _Change("time_limits", less_time, times(1 / SLOWER_MACHINE), failed_there_by(Status.TIMEOUT))
    more = {field: max(own, min(own * _MORE_ROOM, CEILINGS[field])) for field, own in limits if field in _ROOM}
    more["memory"] = max(more["memory"], Limits().memory)
    more_room, less_memory = "with more memory, processes, disk and output", f"with 1/{_MORE_ROOM} of the memory"
    roomy = _with_limits(ours, more)
    yield _Change("other_limits", more_room, roomy, lambda case: case.verdict.status in _OVER_A_LIMIT)
    # A program may be over two limits, and only the first that it meets shows in its status.
    both, over_any = _with_limits(times(_MORE_TIME), more), (Status.TIMEOUT, *_OVER_A_LIMIT)
    yield _Change("other_limits", f"{more_room}, and more time", both, lambda case: case.verdict.status in over_any)
    less = _with_limits(ours, {"memory": max(limits.memory // _MORE_ROOM, MIN_MEMORY)})
    yield _Change("other_limits", less_memory, less, failed_there_by(*_OVER_A_LIMIT))
