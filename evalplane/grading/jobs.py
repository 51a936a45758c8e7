"""Runs a grading job. Asserts have a grader of their own, and function cases and pairs go to that of contests."""

import re
from collections import OrderedDict
from dataclasses import astuple, replace

from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput, InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Program, Script
from evalplane.domain.rewards import GradingJob, Tests, ordered_json
from evalplane.domain.runtimes import Language, Runtime
from evalplane.domain.text import BOM
from evalplane.domain.trials import Answer, Task, Verdict
from evalplane.grading.asserts.grader import AssertsGrader, asserts_grader
from evalplane.grading.asserts.preambles import Preamble, check_preamble
from evalplane.grading.contest.checker import validate_checker
from evalplane.grading.contest.grader import CONTEST_VERSION, LIVECODEBENCH_RULES, BuildingGrader, ContestGrader, Rules
from evalplane.grading.contest.packs import IOPair, pack_inline
from evalplane.grading.contest.problems import ContestProblem
from evalplane.grading.context import Context, Grader
from evalplane.grading.extraction.program import Target
from evalplane.grading.program_rewrites import with_sole_function_renamed, with_top_level_in_a_function

# Raise this with any change that could alter a verdict, here or in the box. It retires cached rewards.
GRADER_VERSION = 3
JOBS_DIGEST = json_digest("inline", GRADER_VERSION, CONTEST_VERSION, astuple(LIVECODEBENCH_RULES))

_APPS_RULES = ("apps", "codecontests")
_MAX_GRADERS, _MAX_BYTES = 1024, 64 << 20


class JobRunner:
    """Keeps the graders of recent tests, since the programs for one task come close together."""

    def __init__(self) -> None:
        self._recent: OrderedDict[tuple[object, ...], tuple[Task, Grader]] = OrderedDict()
        self._bytes = 0

    async def run(self, job: GradingJob, ctx: Context) -> Verdict:
        """`ctx` must have the job's limits."""
        if job.runtime != ctx.runtime:
            raise InfraFault(f"the job needs {job.runtime}, and the taskset declares {ctx.runtime}", retry=False)
        job.runtime.find(job.language)  # A wrong language is the taskset's mistake, and not this task's.
        try:
            task, grader = self.prepare(job.tests, job.runtime, job.limits, job.language)
        except BadInput as error:
            raise InfraFault(f"the tests cannot run: {error}", retry=False) from None
        return await grader.grade(task, program_answer(job.program), ctx)

    def prepare(
        self, tests: Tests, runtime: Runtime, limits: Limits, language: str | None = None
    ) -> tuple[Task, Grader]:
        """A grader remembers whether its tests can run at all, which depends on the runtime and the limits."""
        key, recent = (tests.digest, runtime, limits, language), self._recent
        if key in recent:
            recent.move_to_end(key)
            return recent[key]
        recent[key] = prepared = Task("", tests.data), new_grader(tests, runtime.find(language))
        self._bytes += len(tests.data)
        while len(recent) > _MAX_GRADERS or (self._bytes > _MAX_BYTES and len(recent) > 1):
            self._bytes -= len(recent.popitem(last=False)[1][0].data)
        return prepared


def program_answer(program: str) -> Answer:
    return Answer(text=None, code=program.removeprefix(BOM))


class _PairsGrader(ContestGrader):
    """For function cases, and for pairs of input and output."""

    def __init__(self, problem: ContestProblem, tests: Tests) -> None:
        self._is_plain, self._preamble = tests.rules == "plain", Preamble.from_tests(tests)
        self._preamble_works = not tests.preamble
        self.dataset_rules, self._wrapping_programs = tests.rules, tests.may_wrap_results
        super().__init__(problem, Rules() if self._is_plain else LIVECODEBENCH_RULES, tests.float_tolerance)

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        verdict = await super().grade(task, answer, ctx)
        if verdict.status is Status.COMPILE_ERROR and (source := self._as_function_body(answer.code)) != answer.code:
            verdict = await super().grade(task, program_answer(source), ctx)
        if verdict.status is not Status.PASSED and not self._preamble_works:
            await check_preamble(self._preamble.source, is_script=not self.problem.method, ctx=ctx)
            self._preamble_works = True
        return verdict

    async def count(self, task: Task, answer: Answer, verdict: Verdict, ctx: Context) -> tuple[int, int]:
        return await super().count(task, program_answer(self._as_function_body(answer.code)), verdict, ctx)

    def _as_function_body(self, source: str) -> str:
        is_apps_script = self.dataset_rules in _APPS_RULES and not self.problem.method
        return with_top_level_in_a_function(source) if is_apps_script else source

    def _may_wrap_results(self, source: str) -> bool:
        return self._wrapping_programs == "any" or (self._wrapping_programs == "methods" and "class Solution" in source)

    def _program(self, source: str) -> Program | Script:
        program = replace(super()._program(source), preamble=self._preamble.for_program(source))
        if isinstance(program, Script):
            return program
        if program.owner and not re.search(r"(?m)^[^#\n]*\bclass Solution\b", source):  # It is only in a comment.
            program = replace(program, owner="")
        if program.preamble and not program.owner:  # A function such as `math.gcd` must not pass for the program's.
            program = replace(program, preamble=f"{program.preamble}\nglobals().pop({program.entry_point!r}, None)")
        return replace(program, view="value") if self._is_plain else program  # There a tuple is not a list.


class _RenamingGrader(AssertsGrader):
    """For KodCode's rules."""

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        return await super().grade(task, self._renamed(answer), ctx)

    async def count(self, task: Task, answer: Answer, verdict: Verdict, ctx: Context) -> tuple[int, int]:
        return await super().count(task, self._renamed(answer), verdict, ctx)

    def _renamed(self, answer: Answer) -> Answer:
        return program_answer(with_sole_function_renamed(answer.code, self.wanted_names))


def check_tests(tests: Tests, language: Language | None) -> None:
    """Raises BadInput if the tests do not fit the language, which is None for Python, or their checker is not one."""
    if language and (not tests.stdio or tests.preamble or tests.rules not in ("plain", *_APPS_RULES)):
        raise BadInput(f"a program in {language.title} takes only stdio tests, without a preamble or rules")
    try:
        if tests.checker:
            validate_checker(tests.checker.removeprefix(BOM))
    except ValueError as error:
        raise BadInput(f"checker {error}") from None


def new_grader(tests: Tests, language: Language | None) -> Grader:
    check_tests(tests, language)
    if tests.asserts:
        return asserts_grader(tests, _RenamingGrader if tests.rules == "kodcode" else AssertsGrader)
    if tests.cases:
        form = "cases"
        pairs = [IOPair(b"\n".join(map(ordered_json, case.args)), ordered_json(case.expected)) for case in tests.cases]
    else:
        texts = ((case.input, case.output) for case in tests.stdio or ())
        form, pairs = "stdio", [IOPair(*(text.encode("utf-8", "surrogatepass") for text in pair)) for pair in texts]
    problem = ContestProblem(
        task_id=form,
        statement="",
        tests=pack_inline(pairs),
        suites=((form, len(pairs)),),
        method=(tests.cases and tests.entry_point) or "",
        checker=tests.checker.removeprefix(BOM),
    )
    if language:
        return BuildingGrader(problem, language, tests.float_tolerance, tests.rules)
    return _PairsGrader(problem, tests)


def target_for(tests: Tests, grader: Grader) -> Target:
    """What to look for in a reply. `grader` is that of these tests."""
    if isinstance(grader, AssertsGrader):
        return Target(grader.wanted_names)
    return Target(frozenset([tests.entry_point])) if tests.cases and tests.entry_point else Target()
