"""Grades a program on a unittest class that was written to follow it in one file. Every test gets an outcome."""

import ast
import warnings
from collections.abc import Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import cached_property

from evalplane.domain.asserts import StepResult
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Outcome, Program, pack_inputs
from evalplane.domain.text import printable, size_text
from evalplane.domain.trials import TestOutcome, Verdict
from evalplane.grading.context import Context

# The arguments are in hex, so that the box does not take their imports for modules to load ahead.
_HARNESS = """\
from standalone.harness.unittest_module import start
run = start(*(bytes.fromhex(text).decode("utf-8", "surrogatepass") for text in {!r}))
"""
_START_SECONDS = 10.0
_TRIES_WHEN_KILLED = 3
_AFTER_THE_TESTS = "(class teardown and generated tests)"


@dataclass(frozen=True)
class UnittestModule:
    """The tests' source, whose class `case` is run. They share the program's globals, and may patch them."""

    tests: str
    case: str
    preamble: str = ""  # runs before the program, in the same module

    @cached_property
    def names(self) -> list[str]:
        """The test methods that the class defines, in unittest's order."""
        body = []
        with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError):  # The box reports these.
            body = ast.parse(self.tests).body
        classes = [node for node in body if isinstance(node, ast.ClassDef) and node.name == self.case]
        methods = [node.name for case in classes[-1:] for node in case.body if isinstance(node, ast.FunctionDef)]
        return sorted({name for name in methods if name.startswith("test")})

    async def run(
        self, program: str, ctx: Context, *, limits: Limits | None = None, may_skip: Collection[str] | None = None
    ) -> Verdict:
        """A skipped test fails, unless `may_skip` names it or is None. `limits` replaces the run's."""
        limits = limits or ctx.limits
        for _ in range(_TRIES_WHEN_KILLED):  # A SIGKILL may be the host's doing. If it is the program's, it recurs.
            results = await self._results(program, ctx, limits)
            if results[-1].kind != "killed":
                break
        failures = [] if results[0].kind == "passed" else [(results[0].kind, results[0].reason)]
        outcomes = []
        for name, result in zip([*self.names, _AFTER_THE_TESTS], results[1:], strict=False):
            if result.kind == "skipped" and not (may_skip is None or name in may_skip):
                result = StepResult("test_failure", "the test was skipped for this program")  # noqa: PLW2901
            if result.kind not in ("passed", "skipped"):
                failures.append((result.kind, f"{name}: {result.reason}"))
                outcomes.append(TestOutcome(name=name, status="failed", reason=result.reason))
            elif name != _AFTER_THE_TESTS:
                outcomes.append(TestOutcome(name=name, status="passed" if result.kind == "passed" else "skipped"))
        outcomes += [TestOutcome(name=name, status="not_run") for name in self.names[len(results) - 1 :]]
        verdict = Verdict.from_tests(outcomes)
        if failures:
            kind, reason = failures[-1] if results[-1].is_last else failures[0]
            status = Status.TEST_FAILURE if kind == "killed" else Status(kind)
            verdict = verdict.model_copy(update={"status": status, "reason": reason})
        return verdict.model_copy(update={"grading": "shared_process"})

    async def _results(self, program: str, ctx: Context, limits: Limits) -> list[StepResult]:
        """The result of loading the module, of each test, and of the teardown, as far as the process got."""
        given = program, self.preamble, self.tests, self.case
        texts = [text.encode("utf-8", "surrogatepass").hex() for text in given]
        steps = [[], *([name] for name in self.names), [""]]
        cases = Cases(
            inputs=pack_inputs([[step] for step in steps]),
            seconds=[limits.time] * len(steps),
            load_seconds=_START_SECONDS,
            total_seconds=limits.suite_time,
            limits=limits.model_copy(update={"processes": limits.processes + 1}),  # The job's own.
        )
        results = []
        async with aclosing(ctx.execute(Program(_HARNESS.format(texts), "run"), cases)) as outcomes:
            async for outcome in outcomes:
                results.append(_step_result(outcome, limits))
                if results[-1].is_last:
                    break
        if len(results) > len(steps):  # A limit was found to be broken after the last step.
            del results[-2]
        return results


def _step_result(outcome: Outcome, limits: Limits) -> StepResult:
    if isinstance(outcome, Failure):
        return StepResult(outcome.status.value, outcome.reason, is_last=True)
    result = StepResult(*outcome.value())
    if result.kind == Status.OOM:
        return result._replace(reason=f"over the memory limit of {size_text(limits.memory)}")
    return result._replace(reason=printable(result.reason))
