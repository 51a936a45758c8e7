"""Grades an answer on a task's base and plus tests, each in a process of its own, as EvalPlus does."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Literal

from evalplane.adapters.evalplus.oracles import Oracle
from evalplane.adapters.evalplus.problems import SUITES, EvalPlusProblem
from evalplane.adapters.evalplus.reference import RESULTS_KEY, pack_results, run_reference, unpack_results
from evalplane.adapters.evalplus.suite import EvalPlusSuite
from evalplane.adapters.evalplus.time_limits import suite_seconds, timed_cases
from evalplane.domain.base import sha256
from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.interface import Context
from evalplane.domain.programs import Failure, Program, pack_inputs
from evalplane.domain.trials import Answer, SuiteResult, Task, Verdict
from evalplane.grading.pass_counts import count_passed

_NO_CODE = Failure(Status.COMPILE_ERROR, "the answer holds no code", None, loaded=False)


class EvalPlusGrader:
    needs: Literal["answer"] = "answer"

    def __init__(self, task: Task, oracles: Mapping[str, Oracle]) -> None:
        self._problem = EvalPlusProblem.from_task(task)
        self._oracle = oracles.get(self._problem.entry_point, Oracle())
        self._suites: dict[str, EvalPlusSuite] = {}
        self._reference_digest: str | None = None
        self._broken = ""
        self._preparing = asyncio.Lock()

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        if not answer.code.strip():
            return self._not_loaded(_NO_CODE, None)
        async with self._preparing:
            if self._broken:
                raise InfraFault(self._broken, retry=False)
            if not self._suites:
                try:
                    await self._prepare(ctx)
                except InfraFault as fault:
                    self._broken = "" if fault.retry else str(fault)  # No need to see it fail for each sample.
                    raise
        results: dict[str, SuiteResult] = {}
        for name, suite in self._suites.items():
            result = await suite.run(self._program(answer.code), ctx)
            if isinstance(result, Failure) and not results:
                return self._not_loaded(result, self._reference_digest)
            results[name] = suite.failed(result) if isinstance(result, Failure) else result
        return _verdict(results, self._reference_digest)

    async def count(self, task: Task, answer: Answer, verdict: Verdict, ctx: Context) -> tuple[int, int]:
        passed = 0
        for name, suite in self._suites.items():
            marks = partial(suite.marks, self._program(answer.code), ctx)
            passed += await count_passed(verdict.suites[name], len(suite.expected), marks)
        return passed, sum(result.tests for result in verdict.suites.values())

    def _not_loaded(self, failure: Failure, reference_digest: str | None) -> Verdict:
        results = {
            name: SuiteResult(
                status=failure.status,
                tests=len(self._problem.inputs(name)),
                reason=failure.reason,
                cut_short=failure.cut_short,
            )
            for name in SUITES
        }
        return _verdict(results, reference_digest)

    def _program(self, source: str) -> Program:
        return Program(source, self._problem.entry_point, self._oracle.view)

    async def _prepare(self, ctx: Context) -> None:
        reference = self._program(self._problem.reference)
        arguments = {name: self._problem.arguments(name) for name in SUITES}
        inputs = {name: pack_inputs(arguments[name]) for name in SUITES}

        async def make(ctx: Context) -> bytes:
            results = []
            for name in SUITES:
                results += await run_reference(ctx, reference, inputs[name], len(arguments[name]), {})
            return pack_results(results)

        packed = await ctx.once(RESULTS_KEY, make)
        results, split = unpack_results(packed), len(arguments["base"])
        expected = {"base": results[:split], "plus": results[split:]}
        # Loading has no limit of its own upstream. It has to fit in the time of the base suite.
        load_seconds = suite_seconds(expected["base"], ctx.limits)
        self._reference_digest = sha256(packed)
        for name in SUITES:
            cases = timed_cases(inputs[name], expected[name], load_seconds, ctx.limits)
            self._suites[name] = EvalPlusSuite(
                cases, arguments[name], expected[name], reference, self._oracle, self._problem.atol
            )


def _verdict(results: dict[str, SuiteResult], reference_digest: str | None) -> Verdict:
    failed = [(name, result) for name, result in results.items() if result.status is not Status.PASSED]
    status, reason = Status.PASSED, ""
    if failed:
        name, first = failed[0]
        where = "" if first.failed_test is None else f"{name} test {first.failed_test}: "
        status, reason = first.status, where + first.reason
    rewards = {"base": float(results["base"].status is Status.PASSED), "plus": float(not failed)}
    return Verdict(status=status, reason=reason, rewards=rewards, suites=results, reference_digest=reference_digest)
