"""Runs tests in the program's own process, for tests that patch, subclass or inspect it.

That process is a child of the job's, and cannot report a result itself. A test counts once the child has answered for
it with that test's random token, so exiting or printing "passed" does not pass.
"""

from __future__ import annotations

import os
import sys
import types
from typing import Any

from ..runner import job
from .guards import Guard
from .link import Link
from .suite import PASSED, STATUSES, StepResult, Suite, SuitePlan, load_program


class _LoadReporter:
    """Takes the reporter's place, and keeps the reason why the program did not load."""

    result = PASSED

    def fail(self, kind: int, message: str) -> None:
        self.result = StepResult(STATUSES.get(kind, "test_failure"), message[:500], is_last=True)


def serve(source: str, preamble: types.ModuleType, plan: SuitePlan, suite: Suite, guard: Guard, link: Link) -> None:
    """Runs in the child: loads the program, and then runs each test that arrives."""
    pid, get_pid, token = os.getpid(), os.getpid, link.receive()[0]
    result = _load(source, preamble, plan, suite, guard)
    while get_pid() == pid:  # A process that the program forked may return into this loop.
        changed = guard.find_tampering()
        if changed:
            result = StepResult("policy_violation", f"changed {changed}, which the tests rely on", is_last=True)
        link.send(token, *result)
        token, steps = link.receive()
        try:
            result = suite.run(steps)
        except BaseException as error:
            result = suite.explain(error)


def _load(source: str, preamble: types.ModuleType, plan: SuitePlan, suite: Suite, guard: Guard) -> StepResult:
    """Loads the program into a copy of the preamble's namespace, so that it cannot redefine the tests' helpers."""
    module, reporter = types.ModuleType("solution"), _LoadReporter()
    vars(module).update(vars(preamble), __file__=os.path.abspath(job.FILENAME))
    try:
        with open(job.FILENAME, "w", encoding="utf-8", errors="surrogatepass") as file:
            file.write(source)
        find: Any = load_program(source, module, plan, reporter)
        if find:
            sys.modules["__main__"] = module  # For `patch("__main__.helper")`.
            suite.attach(find, guard)
    except BaseException as error:
        reporter.fail(*job.explain(error))
    return reporter.result
