"""Grades an answer on a task's base and plus tests, each in a process of its own, as EvalPlus does.

The expected values and the time limits come from running the reference. Results are compared outside the box.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, cast

from evalplane.adapters.evalplus.oracles import FLOAT_ATOL, Oracle, is_close, is_floats
from evalplane.adapters.evalplus.problems import SUITES, EvalPlusProblem
from evalplane.adapters.evalplus.reference import (
    RESULTS_KEY,
    pack_results,
    run_reference,
    suite_seconds,
    timed_cases,
    unpack_results,
)
from evalplane.grading import (
    INLINE_BYTES,
    Answer,
    Cases,
    Context,
    Failure,
    InfraFault,
    Program,
    Returned,
    Status,
    SuiteResult,
    Task,
    Verdict,
    count_passed,
    pack_inputs,
    preview,
    sha256,
)

_NO_CODE = Failure(Status.COMPILE_ERROR, "the answer holds no code", None, loaded=False)
# A larger result can match only by its digest.
MAX_COMPARED_BYTES = 32 << 20
# Values that compare equal differ in encoded size by at most this factor, that of a bool and a complex number.
_SIZE_RATIO = 17
# When counting passes, a program that raises is restarted for the next test, so inputs are packed in small batches.
_COUNT_BATCH_SIZE = 64
_MIN_SLOWDOWN, _MAX_SLOWDOWN = 1.03, 4.0


class EvalPlusGrader:
    needs: Literal["answer"] = "answer"

    def __init__(self, task: Task, oracles: Mapping[str, Oracle]) -> None:
        self._problem = EvalPlusProblem.from_task(task)
        self._oracle = oracles.get(self._problem.entry_point, Oracle())
        self._suites: dict[str, EvalPlusSuite] = {}
        self._reference_digest: str | None = None
        self._reference_error = ""
        self._preparing = asyncio.Lock()

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        if not answer.code.strip():
            return self._not_loaded(_NO_CODE, None)
        async with self._preparing:
            if self._reference_error:
                raise InfraFault(self._reference_error, retry=False)
            if not self._suites:
                try:
                    await self._prepare(ctx)
                except InfraFault as fault:
                    self._reference_error = "" if fault.retry else str(fault)  # Do not rerun it for each sample.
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
            test_results = partial(suite.test_results, self._program(answer.code), ctx)
            passed += await count_passed(verdict.suites[name], len(suite.expected), test_results)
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


@dataclass(frozen=True)
class EvalPlusSuite:
    cases: Cases
    arguments: list[list[Any]]
    expected: list[Returned]
    reference: Program
    oracle: Oracle
    atol: float

    @property
    def _inputs(self) -> bytes:
        return cast(bytes, self.cases.inputs)  # This grader never uses a Feed.

    async def run(self, program: Program, ctx: Context) -> SuiteResult | Failure:
        """Runs the suite. Returns a Failure only if the program did not load, so that other suites can be skipped."""
        result = await self._run(program, ctx)
        if isinstance(result, Failure) or result.status is not Status.TIMEOUT or result.failed_test is None:
            return result
        slowdown = await self._slowdown(result.failed_test, ctx)
        if slowdown < _MIN_SLOWDOWN:
            return result
        cases = timed_cases(self._inputs, self.expected, self.cases.load_seconds, ctx.limits, slowdown)
        return await replace(self, cases=cases)._run(program, ctx)

    async def _slowdown(self, case: int, ctx: Context) -> float:
        """The factor by which a test's limit would grow if the reference were timed again on this machine.

        The stored time may come from a faster or less busy machine.
        """
        stored, limit = self.expected[case].seconds, self.cases.seconds[case]
        if ctx.limits.time_factor * stored * _MAX_SLOWDOWN < limit:
            return 1.0
        (fresh,) = await run_reference(ctx, self.reference, pack_inputs([self.arguments[case]]), 1, {})
        is_binding = ctx.limits.time_factor * fresh.seconds > limit
        return min(fresh.seconds / stored, _MAX_SLOWDOWN) if is_binding else 1.0

    async def _run(self, program: Program, ctx: Context) -> SuiteResult | Failure:
        expected = self.expected
        if not expected:
            return SuiteResult(status=Status.PASSED, tests=0)
        undecided: dict[int, Returned] = {}
        result = SuiteResult(status=Status.PASSED, tests=len(expected))
        case = 0
        async with aclosing(ctx.execute(program, self.cases)) as outcomes:
            async for outcome in outcomes:
                if isinstance(outcome, Failure):
                    if not outcome.loaded:
                        return outcome
                    result = self.failed(outcome)
                    break
                if not (outcome.is_identical(expected[case]) or self.oracle.accepts_anything):
                    if self._needs_values(outcome, expected[case]):
                        undecided[case] = outcome
                    elif not self._accepts(case, outcome, expected[case]):
                        result = self._wrong(case, outcome)
                        break
                case += 1
        return await self._first_wrong(undecided, program, ctx) or result

    async def test_results(self, program: Program, ctx: Context, start: int) -> AsyncGenerator[bool | Failure, None]:
        """Yields whether each test of a batch from `start` passes. Unlike `run`, it continues after a wrong value."""
        part = self._slice(start, start + _COUNT_BATCH_SIZE, ctx)
        async with aclosing(ctx.execute(program, part.cases)) as stream:
            outcomes = [outcome async for outcome in stream]
        for case, outcome in enumerate(outcomes[: len(part.expected)], start):
            if isinstance(outcome, Failure):
                yield outcome
            elif outcome.is_identical(self.expected[case]) or self.oracle.accepts_anything:
                yield True
            elif self._needs_values(outcome, self.expected[case]):
                yield not await self._slice(case, case + 1, ctx)._first_wrong({0: outcome}, program, ctx)
            else:
                yield self._accepts(case, outcome, self.expected[case])

    def _slice(self, start: int, end: int, ctx: Context) -> "EvalPlusSuite":
        arguments, expected = self.arguments[start:end], self.expected[start:end]
        cases = timed_cases(pack_inputs(arguments), expected, self.cases.load_seconds, ctx.limits)
        return replace(self, cases=cases, arguments=arguments, expected=expected)

    def failed(self, failure: Failure, actual: str | None = None) -> SuiteResult:
        case = failure.case
        return SuiteResult(
            status=failure.status,
            tests=len(self.expected),
            reason=failure.reason,
            failed_test=case,
            cut_short=failure.cut_short,
            input=None if case is None else preview(self.arguments[case])[1:-1],
            expected=None if case is None else self.expected[case].preview(),
            actual=actual,
        )

    def _wrong(self, case: int, outcome: Returned) -> SuiteResult:
        reason = "returned something that is not plain data" if outcome.is_opaque else "wrong value"
        return self.failed(Failure(Status.TEST_FAILURE, reason, case), outcome.preview())

    @staticmethod
    def _needs_values(outcome: Returned, expected: Returned) -> bool:
        """Whether the full values are needed. Values with different digests may still be equal or close, unless their
        sizes rule that out."""
        if outcome.is_opaque or not (outcome.is_digest or expected.is_digest):
            return False
        smaller, larger = sorted((outcome.size, expected.size))
        return larger <= min(MAX_COMPARED_BYTES, _SIZE_RATIO * smaller + INLINE_BYTES)

    async def _first_wrong(self, undecided: dict[int, Returned], program: Program, ctx: Context) -> SuiteResult | None:
        """Finds the first wrong undecided result. Large values are not stored, so both programs rerun to send them."""
        for group in self._groups(undecided):
            count = group[-1] + 1
            fetch = {case: max(undecided[case].size, self.expected[case].size) * 2 for case in group}
            expected = await run_reference(ctx, self.reference, self._inputs, count, fetch)
            cases = replace(
                self.cases,
                seconds=self.cases.seconds[:count],
                digest_seconds={**dict.fromkeys(group, 1.0), **self.cases.digest_seconds},
                fetch=fetch,
            )
            async with aclosing(ctx.execute(program, cases)) as stream:
                outcomes = [outcome async for outcome in stream]
            for case, outcome in enumerate(outcomes):
                if isinstance(outcome, Failure):
                    return self.failed(outcome)
                if case in fetch and not await asyncio.to_thread(self._accepts, case, outcome, expected[case]):
                    return self._wrong(case, undecided[case])
        return None

    def _groups(self, undecided: dict[int, Returned]) -> Iterator[list[int]]:
        group: list[int] = []
        size = 0
        for case, outcome in undecided.items():
            if group and size + outcome.size > MAX_COMPARED_BYTES:
                yield group
                group, size = [], 0
            group.append(case)
            size += outcome.size
        if group:
            yield group

    def _accepts(self, case: int, outcome: Returned, reference: Returned) -> bool:
        try:
            expected = reference.value()
            result = outcome.value(like=expected)
        except ValueError:
            return False
        if result == expected:
            return True
        if self.oracle.also_accepts and self.oracle.accepts_instead(result, self.arguments[case], self.atol):
            return True
        if outcome.was_converted != reference.was_converted or not self.oracle.tolerant:
            return False
        if not is_close(result, expected, self.atol or FLOAT_ATOL):
            return False
        return bool(self.atol) or is_floats(expected) or self._first_float_case < case

    @cached_property
    def _first_float_case(self) -> int:
        small = ((case, output) for case, output in enumerate(self.expected) if not output.is_digest)
        return next((case for case, output in small if is_floats(output.value())), len(self.expected))
