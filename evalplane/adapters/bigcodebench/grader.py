"""Grades a task's answers, once its reference has shown that the tests can pass here."""

import re
from dataclasses import replace

from evalplane.adapters.bigcodebench.problems import BigCodeBenchProblem
from evalplane.grading import Answer, Context, GraderNeeds, Limits, Status, Task, UnittestModule, Verdict

SOLVED = "solved"
# The time is upstream's, for all of a task's tests. TensorFlow needs the address space and the threads.
LIMITS = Limits(time=240, time_factor=0, suite_time=240, memory=8 << 30, processes=256, disk=1 << 30)

_GIVEN_NAMES = "import os, sys\nfrom os import environ\n"  # Upstream's module starts with these.
_STARTS_INDENTED = re.compile(r"(?:[ \t]*(?:#.*)?\r?\n)*[ \t]+[^\s#]")
_REFERENCE_RETRIES = 2  # The host may be at fault, and some tests read the clock or make up their data.
_READS_CLOCK = re.compile(r"\btime\.(time|perf_counter|monotonic)\(")
_TRIES_OF_A_TIMED_SLEEP = 3  # Such a test allows some milliseconds of wall time, which a busy machine can exceed.


class BigCodeBenchGrader:
    needs: GraderNeeds = "answer"

    def __init__(self, problem: BigCodeBenchProblem, *, is_calibrated: bool) -> None:
        self._problem = problem
        self._reference: Verdict | None = None
        self._calibration = calibration(problem) if is_calibrated else ""
        self._module = UnittestModule(problem.test, "TestCases", _GIVEN_NAMES)
        times_a_sleep = "sleep(" in problem.canonical_solution and _READS_CLOCK.search(problem.test)
        self._tries = _TRIES_OF_A_TIMED_SLEEP if times_a_sleep else 1

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        """The reference runs even for an answer that would pass, so that every model is scored on the same tasks."""
        reference = self._reference = self._reference or await self._check_reference(ctx)
        if reference.status is not Status.PASSED:
            return Verdict(status=Status.LEFT_OUT, reason=f"the reference solution fails here: {reference.reason}")
        if not answer.code.strip():
            return Verdict(status=Status.COMPILE_ERROR, reason="the answer holds no code", rewards={SOLVED: 0.0})
        if _STARTS_INDENTED.match(answer.code):  # A body alone goes on from the calibration's signature.
            module, program = self._module, self._calibration + answer.code
        else:  # Run apart, the calibration leaves the program its line numbers and its `__future__` imports.
            module, program = replace(self._module, preamble=_GIVEN_NAMES + self._calibration), answer.code
        skipped = [test.name for test in reference.tests if test.status == "skipped"]
        for _ in range(self._tries):
            verdict = await module.run(program, ctx, may_skip=skipped)
            if verdict.status is not Status.TEST_FAILURE:
                break
        return verdict.model_copy(update={"rewards": {SOLVED: float(verdict.status is Status.PASSED)}})

    async def _check_reference(self, ctx: Context) -> Verdict:
        """A pass is trusted across runs, and a failure is not, since its cause may have gone."""
        verdict = Verdict.from_bytes(await ctx.once("reference", self._run_reference))
        for _ in range(_REFERENCE_RETRIES):
            if verdict.status is not Status.PASSED:
                verdict = Verdict.from_bytes(await self._run_reference(ctx))
        return verdict

    async def _run_reference(self, ctx: Context) -> bytes:
        """Uses the default limits, so that a run's own limits cannot change which tasks count."""
        return (await self._module.run(self._problem.reference, ctx, limits=LIMITS)).to_bytes()


def calibration(problem: BigCodeBenchProblem) -> str:
    """What upstream puts before a program, which supplies the imports and constants that a model did not repeat."""
    return f"{problem.code_prompt}\n    pass\n"
