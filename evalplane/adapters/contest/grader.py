"""Runs an answer on a task's tests in order, up to the first that fails. Results are compared outside the box."""

import asyncio
import base64
import io
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import IO, Literal, NamedTuple

from evalplane.adapters.contest.checker import first_rejected
from evalplane.adapters.contest.comparison import Difference, compare_output, compare_value, parse_arguments, parse_json
from evalplane.adapters.contest.packs import Pack
from evalplane.adapters.contest.problems import Problem
from evalplane.adapters.counting import count_passed
from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.interface import Context
from evalplane.domain.programs import INLINE_BYTES, Cases, Failure, Program, Returned, Script
from evalplane.domain.text import shorten
from evalplane.domain.trials import Answer, SuiteResult, Task, Verdict

REWARD = "solved"
# The notes that a verdict can carry.
FLOAT_DIGITS, FLOAT_TOLERATED = "float_digits", "float_tolerated"
USUAL_TOLERANCE = 1e-6

_NO_CODE = Failure(Status.COMPILE_ERROR, "the answer holds no code", None, loaded=False)
_SHOWN = 1000
# No value's encoding is larger than this many times its JSON: "0," can come back as a float of nine bytes.
_ENCODING_RATIO = 5
# The meter cannot tell a call from the reading of its input and the sending of its result, so these get time too.
_HANDLED_BYTES_PER_SECOND = 5e6
_CHECKED_BYTES_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Rules:
    preamble: str = ""
    may_exit_with_any_code: bool = False


class _Miss(NamedTuple):
    failure: Failure
    actual: str | None = None


class ContestGrader:
    needs: Literal["answer"] = "answer"

    def __init__(self, problem: Problem, rules: Rules, tolerance: float | None) -> None:
        self._problem, self._rules, self._tolerance = problem, rules, tolerance

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        problem = self._problem
        if not answer.code.strip():
            return _verdict(problem, _Miss(_NO_CODE), None)
        with await self._open(ctx) as file:
            pack = Pack(file)
            trial = _Trial(problem, self._program(answer.code), pack, ctx)
            if problem.checker:
                return _verdict(problem, await trial.check(), pack)
            near, miss = await trial.compare(self._tolerance or USUAL_TOLERANCE)
            if self._tolerance or not near:
                return _verdict(problem, miss, pack, (FLOAT_TOLERATED,) if near and not miss else ())
            why = "float digits, but a later test fails too" if miss else "only float digits differ"
            failure = near.failure._replace(reason=f"{near.failure.reason} ({why})")
            return _verdict(problem, near._replace(failure=failure), pack, () if miss else (FLOAT_DIGITS,))

    async def count(self, task: Task, answer: Answer, verdict: Verdict, ctx: Context) -> tuple[int, int]:
        *earlier, last = verdict.suites.values()
        total = self._problem.tests.tests
        if last.failed_test is None:
            return total * (last.status is Status.PASSED), total
        with await self._open(ctx) as file:
            trial = _Trial(self._problem, self._program(answer.code), Pack(file), ctx)
            marks = partial(trial.marks, self._tolerance)
            return await count_passed(last, total, marks, sum(suite.tests for suite in earlier)), total

    async def _open(self, ctx: Context) -> IO[bytes]:
        tests = self._problem.tests
        return io.BytesIO(base64.b64decode(tests.inline)) if tests.inline else await ctx.open(tests.digest)

    def _program(self, source: str) -> Program | Script:
        rules = self._rules
        if method := self._problem.method:
            return Program(source, method, "list", rules.preamble, "Solution" if "class Solution" in source else "")
        return Script(source, rules.preamble, rules.may_exit_with_any_code)


class _Trial:
    def __init__(self, problem: Problem, program: Program | Script, pack: Pack, ctx: Context) -> None:
        self._problem, self._program, self._pack, self._ctx = problem, program, pack, ctx

    async def compare(self, tolerance: float) -> tuple[_Miss | None, _Miss | None]:
        """The first test that is missed only within the tolerance, which stops nothing, and the first that fails."""
        near, test = None, 0
        async with aclosing(self._ctx.execute(self._program, self._cases(0, 0.0))) as outcomes:
            async for outcome in outcomes:
                if isinstance(outcome, Failure):
                    await self._rule_out_a_broken_test(outcome)
                    return near, _Miss(outcome)
                difference = await self._compared(outcome, test, tolerance)
                if difference and not (near and difference.is_within_tolerance):
                    actual = outcome.preview() if self._problem.method else _shown(outcome.printed)
                    miss = _Miss(Failure(Status.TEST_FAILURE, difference.reason, test), actual)
                    if not difference.is_within_tolerance:
                        return near, miss
                    near = miss
                test += 1
        return near, None

    async def marks(self, tolerance: float | None, start: int) -> AsyncGenerator[bool | Failure, None]:
        """Unlike `compare`, it goes on after a wrong answer."""
        if self._problem.checker:
            miss = await self.check(start)
            for _ in range(start, len(self._pack.sizes) if miss is None else miss.failure.case or start):
                yield True
            if miss:
                yield miss.failure
            return
        test = start
        async with aclosing(self._ctx.execute(self._program, self._cases(start, 0.0))) as outcomes:
            async for outcome in outcomes:
                if isinstance(outcome, Failure):
                    yield outcome
                    return
                difference = await self._compared(outcome, test, tolerance or USUAL_TOLERANCE)
                yield not difference or bool(tolerance and difference.is_within_tolerance)
                test += 1

    async def _compared(self, outcome: Returned, test: int, tolerance: float) -> Difference | None:
        expected = self._pack.output(test)
        if len(expected) + len(outcome.data) > INLINE_BYTES:  # Leases must be renewed meanwhile.
            return await asyncio.to_thread(self._difference, outcome, expected, tolerance)
        return self._difference(outcome, expected, tolerance)

    async def check(self, start: int = 0) -> _Miss | None:
        """The program and the checker take turns in one slot, on batches that grow while all is well."""
        batch, spent = 2, 0.0
        while start < len(self._pack.sizes):
            printed: list[tuple[int, bytes]] = []
            miss, size = None, 0
            async with aclosing(self._ctx.execute(self._program, self._cases(start, spent, batch))) as outcomes:
                async for outcome in outcomes:
                    if isinstance(outcome, Failure):
                        miss = _Miss(outcome._replace(case=None if outcome.case is None else start + outcome.case))
                        break
                    printed.append((start + len(printed), outcome.printed))
                    spent += outcome.seconds
                    if (size := size + len(outcome.data)) > _CHECKED_BYTES_AT_ONCE:
                        break
            if printed and (rejected := await first_rejected(self._problem.checker, self._pack, printed, self._ctx)):
                test, reason = rejected
                return _Miss(Failure(Status.TEST_FAILURE, reason, test), _shown(printed[test - start][1]))
            if miss:
                return miss
            start, batch = start + len(printed), batch * 4
        return None

    def _cases(self, start: int, spent: float, count: int | None = None) -> Cases:
        limits, sizes = self._ctx.limits, self._pack.sizes[start:][:count]
        seconds = self._problem.time_limit or limits.time
        if self._problem.method:
            fetch = [_ENCODING_RATIO * wanted + INLINE_BYTES for _, wanted in sizes]
            handled = [given + wanted for given, wanted in sizes]
        else:
            fetch, handled = [limits.output + INLINE_BYTES] * len(sizes), [wanted for _, wanted in sizes]
        return Cases(
            inputs=lambda case: self._pack.input(start + case),
            seconds=[seconds] * len(sizes),
            load_seconds=max(seconds, 1.0),
            total_seconds=min(limits.suite_time - spent, (seconds + 1) * len(sizes)),
            limits=limits,
            digest_seconds={case: size / _HANDLED_BYTES_PER_SECOND for case, size in enumerate(handled)},
            fetch=dict(enumerate(fetch)),
        )

    def _difference(self, outcome: Returned, expected: bytes, tolerance: float) -> Difference | None:
        if not self._problem.method:
            return compare_output(outcome.printed, expected, tolerance)
        try:
            value = parse_json(expected)
        except ValueError as error:
            raise InfraFault(f"a test's expected output is not JSON: {error}", retry=False) from None
        return compare_value(outcome, value, tolerance)

    async def _rule_out_a_broken_test(self, failure: Failure) -> None:
        """Gigabytes of arguments are not parsed beforehand. The program is not blamed for those that cannot be."""
        if self._problem.method and failure.case is not None and failure.reason.startswith("JSONDecodeError"):
            try:
                await asyncio.to_thread(parse_arguments, self._pack.input(failure.case))
            except ValueError as error:
                raise InfraFault(f"a test's input is not one JSON value to a line: {error}", retry=False) from None


def _shown(data: bytes) -> str:
    return shorten(data[: _SHOWN + 1].decode("utf-8", "replace"), _SHOWN)


def _verdict(problem: Problem, miss: _Miss | None, pack: Pack | None, notes: tuple[str, ...] = ()) -> Verdict:
    """A suite that was not reached is left out."""
    suites, start = {}, 0
    for name, count in problem.suites:
        if miss and (miss.failure.case or 0) < start + count:
            failure, test = miss.failure, miss.failure.case
            suites[name] = SuiteResult(
                status=failure.status,
                tests=count,
                reason=failure.reason,
                failed_test=None if test is None else test - start,
                cut_short=failure.cut_short,
                input=_shown(pack.input(test, _SHOWN + 1)) if pack and test is not None else None,
                expected=_shown(pack.output(test, _SHOWN + 1)) if pack and test is not None else None,
                actual=miss.actual,
            )
            reason = failure.reason if test is None else f"{name} test {test - start}: {failure.reason}"
            return Verdict(status=failure.status, reason=reason, rewards={REWARD: 0.0}, suites=suites, notes=notes)
        suites[name] = SuiteResult(status=Status.PASSED, tests=count)
        start += count
    return Verdict(status=Status.PASSED, rewards={REWARD: 1.0}, suites=suites, notes=notes)
