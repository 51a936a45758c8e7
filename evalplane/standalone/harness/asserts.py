"""Runs tests that are code in the job's own process, and the program in a child process.

The child is forked before any test arrives, keeps no descriptor but its link, and cannot inspect its parent. So it can
neither read an expected value nor report a result. Tests that need the program's process are forwarded to the child:
see `shared_process`.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from ..common import linux
from ..runner import job, wire
from ..runner.job import NotPlain, preview, to_plain
from .frameworks import UnknownFixture
from .link import Link, LinkBroken, record_classes
from .proxies import Proxy
from .suite import (
    PASSED,
    STATUSES,
    CannotRun,
    StepResult,
    Suite,
    SuitePlan,
    is_from_the_program,
    load_program,
    run_preamble,
)

_PR_SET_DUMPABLE = 4


class _LinkReporter:
    """Reports a failure to load over the link, since the child has no access to the real reporter."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def fail(self, kind: int, message: str) -> None:
        self._link.send(kind, message)


class _Session:
    """The function that the job calls. The first call loads the program, and each later call runs one test."""

    def __init__(self, source: str, preamble: str, plan: SuitePlan) -> None:
        self._source, self._plan, self._preamble = source, plan, run_preamble(preamble)
        self._suite = Suite(plan, self._preamble)
        self._ending: StepResult | None = None
        self._child = 0

    def __call__(self, given: Any) -> tuple[Any, ...]:
        if not self._ending:
            result = self._run(given) if self._child else self._load(self._source)
            if self._link.is_broken:
                result = self._explain_loss()
            self._ending = result if result.is_last else None
        return tuple(self._ending or result)

    def _load(self, source: str) -> StepResult:
        raise NotImplementedError

    def _run(self, steps: list[str]) -> StepResult:
        raise NotImplementedError

    def _fork(self, child_main: Callable[[Link], None]) -> None:
        linux.prctl(_PR_SET_DUMPABLE, 0)
        (reading, childs_writing), (childs_reading, writing) = os.pipe(), os.pipe()
        self._child = linux.fork_plainly()
        if not self._child:
            _run_child(child_main, childs_reading, childs_writing)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # As pid 1, this process then takes no signal from the program.
        os.close(childs_reading)
        os.close(childs_writing)
        self._link = Link(reading, writing, is_guarded=True)

    def _explain_loss(self) -> StepResult:
        if not self._link.has_ended:
            return StepResult("policy_violation", "wrote to the grader's channel", is_last=True)
        code = os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1])
        if code == -signal.SIGSYS:
            return StepResult("policy_violation", "made a forbidden system call", is_last=True)
        how = f"exited with code {code}" if code >= 0 else f"crashed, or was ended by signal {-code}"
        return StepResult("killed" if code == -signal.SIGKILL else "test_failure", how, is_last=True)


def _run_child(child_main: Callable[[Link], None], reading: int, writing: int) -> NoReturn:
    leave = os._exit
    try:
        linux.prctl(_PR_SET_DUMPABLE, 1)
        for descriptor in set(range(3, 32)) - {reading, writing}:
            os.closerange(descriptor, descriptor + 1)
        child_main(Link(reading, writing, is_guarded=False))
    finally:
        leave(0)


class _IsolatedSession(_Session):
    def _load(self, source: str) -> StepResult:
        self._fork(lambda link: self._serve_program(source, link))
        self._link.share_records(record_classes(vars(self._preamble)))
        try:
            kind, payload = self._link.receive()
            if kind != wire.LOADED:
                return StepResult(STATUSES.get(kind, "test_failure"), str(payload)[:500], is_last=True)
            find = self._link.unpack(payload)
        except (LinkBroken, Exception):
            find = None
        if type(find) is not Proxy:
            self._link.is_broken = True
            return PASSED
        found: dict[str, Any] = {}

        def find_once(name: str) -> Any:
            """Caches functions and classes. Data is fetched each time, since it may change."""
            if type(found.get(name)) is not Proxy or name not in self._plan.asked:
                found[name] = self._link.ask("find", find, name)
            return found[name]

        try:
            self._suite.attach(find_once)
        except BaseException as error:
            return self._suite.explain(error)._replace(is_last=True)
        return PASSED

    def _serve_program(self, source: str, link: Link) -> None:
        reporter, module = _LinkReporter(link), self._preamble
        classes = record_classes(vars(module))
        try:
            find = load_program(source, module, self._plan, reporter)
            if find is None:
                return
        except BaseException as error:
            reporter.fail(*job.explain(error))
        else:
            # Many programs define the node classes again, and then get the tests' nodes as their own.
            link.share_records(classes)
            link.share_records({name: kind for name, kind in record_classes(vars(module)).items() if name in classes})
            link.send(wire.LOADED, link.pack(find))
            link.serve()

    def _run(self, steps: list[str]) -> StepResult:
        self._link.last_result = ...
        try:
            return self._suite.run(steps)
        except BaseException as error:
            result = self._suite.explain(error)
            if not isinstance(error, AssertionError) or is_from_the_program(error):
                return result
        if self._link.last_result is ...:
            return result._replace(is_doubtful=len(steps) > 1)
        actual = "<not plain data>"
        with contextlib.suppress(NotPlain, RecursionError):
            actual = preview(to_plain(self._link.last_result))
        return result._replace(actual=actual)


class _SharedSession(_Session):
    def __init__(self, source: str, preamble: str, plan: SuitePlan) -> None:
        from . import guards, shared_process

        super().__init__(source, preamble, plan)
        self._guard, self._serve = guards.Guard(), shared_process.serve

    def _load(self, source: str) -> StepResult:
        self._fork(lambda link: self._serve(source, self._preamble, self._plan, self._suite, self._guard, link))
        result = self._run([])
        return result if result == PASSED else result._replace(is_last=True)

    def _run(self, steps: list[str]) -> StepResult:
        token = os.urandom(16).hex()
        with contextlib.suppress(LinkBroken, TypeError, ValueError):
            self._link.send(token, steps)
            echo, kind, reason, _, is_last, is_doubtful = self._link.receive()
            if echo == token and (kind == "passed" or (kind == "skipped" and steps)):
                return StepResult(kind)
            if echo == token and kind in ("test_failure", *STATUSES.values()):
                return StepResult(kind, str(reason)[:500], "", bool(is_last), bool(is_doubtful))
        self._link.is_broken = True
        return PASSED


class _NeedsProgram(BaseException):
    pass


class _DryRun:
    """Runs each test without a program, up to its first use of one. A failure here is a fault in the tests."""

    def __init__(self, preamble: str, plan: SuitePlan) -> None:
        self._suite = Suite(plan._replace(entry_point="", is_named=False), run_preamble(preamble))
        self._asked = plan.asked
        self._suite.attach(self._refuse)
        sys.modules["__main__"] = sys.modules["solution"]
        self._has_asked = self._asks_now = False

    def __call__(self, given: Any) -> tuple[Any, ...]:
        """The first call says whether the tests can reach the program in ways that this run cannot detect."""
        if isinstance(given, bool):
            self._has_asked = given
            return tuple(PASSED)
        result = PASSED
        for place, step in enumerate(given, start=1):
            self._asks_now = False
            for name in self._asked:  # A stub of the tests' own.
                vars(self._suite.module).pop(name, None)
            try:
                result = self._suite.run([step])
            except BaseException as error:
                result = PASSED
                if not self._asks_now and self._is_at_fault(error, is_test=place == len(given)):
                    return tuple(StepResult("broken", self._suite.explain(error).reason))
        return tuple(PASSED if self._asks_now else result)

    def _refuse(self, name: str) -> NoReturn:
        self._has_asked = self._asks_now = True
        raise _NeedsProgram

    def _is_at_fault(self, error: BaseException, *, is_test: bool) -> bool:
        """Whether the tests are broken. After a step was cut short, later ones may fail just because of that."""
        if not self._has_asked:
            return not (is_test and isinstance(error, AssertionError))
        lacks_member = isinstance(error, AttributeError) and isinstance(getattr(error, "obj", None), types.ModuleType)
        is_about_solution = "'solution'" in str(error)
        return (lacks_member or isinstance(error, (ImportError, UnknownFixture))) and not is_about_solution


def start(source: str | None, preamble: str, plan: dict[str, Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Returns the function to call once to load the program, and then once for each test."""
    try:
        if source is None:
            return _DryRun(preamble, SuitePlan(**plan))
        return (_SharedSession if plan["shares_process"] else _IsolatedSession)(source, preamble, SuitePlan(**plan))
    except CannotRun as error:
        result = tuple(StepResult("broken", str(error)[:500], is_last=True))
        return lambda _: result


def warm_up(add: Callable[[int, int], int]) -> None:
    """Runs one assert in the fork server. Both ends of the link are in it, so the answer is sent before the call."""
    (answers, answers_end), (calls, calls_end) = os.pipe(), os.pipe()
    tests, program = Link(answers, calls_end, is_guarded=True), Link(calls, answers_end, is_guarded=False)
    suite = Suite(SuitePlan(), types.ModuleType("solution"))
    vars(suite.module)["add"] = tests.unpack(program.pack(add))
    program.send("returned", 3, [], [], [])
    suite.run(["assert abs(add(1, 2) - 3) < 1e-6"])
    tests.send("end")
    with contextlib.suppress(LinkBroken):
        program.serve()
    tests.close()
    program.close()
