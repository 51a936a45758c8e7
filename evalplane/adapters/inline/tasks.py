"""Makes a task and its grader from tests. Function cases and pairs go to the grader of contest problems."""

from dataclasses import replace

from evalplane.adapters.contest import taskset as contest
from evalplane.adapters.contest.checker import check_source
from evalplane.adapters.contest.grader import USUAL_TOLERANCE, ContestGrader, Rules
from evalplane.adapters.contest.packs import Pair, pack_inline
from evalplane.adapters.contest.problems import Problem
from evalplane.adapters.inline.asserts import AssertsGrader
from evalplane.adapters.inline.extraction import program_in
from evalplane.adapters.inline.literals import literals_of
from evalplane.adapters.inline.steps import steps_of
from evalplane.adapters.livecodebench.rules import RULES
from evalplane.domain.base import digest_of
from evalplane.domain.errors import BadInput
from evalplane.domain.interface import Grader
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Program, Script
from evalplane.domain.rewards import Tests, ordered_json

# Raise this with any change that could alter a verdict, here or in the box. It retires cached rewards.
GRADER_VERSION = 1
GRADER_DIGEST = digest_of("inline", GRADER_VERSION, contest.GRADER_VERSION, vars(RULES))

# A contest's time for each test. The total keeps one program from outlasting a request's deadline.
_LIMITS = {"time": 6.0, "time_factor": 0.0, "suite_time": 60.0}


class _ExactGrader(ContestGrader):
    """A tuple is not a list."""

    def _program(self, source: str) -> Program | Script:
        program = super()._program(source)
        return replace(program, view="value") if isinstance(program, Program) else program


def limits_for(given: Limits) -> Limits:
    limits = Limits(**_LIMITS | given.model_dump(exclude_unset=True))
    if limits.time_factor:
        raise BadInput("limits.time_factor does not apply to a request's own tests, which have no reference to time")
    return limits


def grader_for(tests: Tests) -> Grader:
    rules = RULES if tests.rules == "livecodebench" else Rules()
    rules = replace(rules, preamble="\n".join(filter(None, [rules.preamble, tests.preamble])))
    if tests.asserts:
        steps = steps_of(tests)
        is_bare = not (tests.setup or rules.preamble)
        literals = literals_of(steps[bool(tests.entry_point) :], tests.entry_point) if is_bare else None
        return AssertsGrader(steps, rules.preamble, literals)
    tolerance = tests.float_tolerance
    if tests.cases:
        form, tolerance = "cases", USUAL_TOLERANCE if tolerance is None else tolerance
        pairs = [Pair(b"\n".join(map(ordered_json, case.args)), ordered_json(case.expected)) for case in tests.cases]
    else:
        texts = ((case.input, case.output) for case in tests.stdio or ())
        form, pairs = "stdio", [Pair(*(text.encode("utf-8", "surrogatepass") for text in pair)) for pair in texts]
    problem = Problem(
        task_id=form,
        statement="",
        tests=pack_inline(pairs),
        suites=((form, len(pairs)),),
        method=(tests.cases and tests.entry_point) or "",
        checker=_checker(tests.checker),
    )
    return (ContestGrader if tests.rules == "livecodebench" else _ExactGrader)(problem, rules, tolerance or None)


def program_for(tests: Tests, reply: str) -> str:
    if tests.stdio:
        return program_in(reply, r"\b(input|stdin|open)\b")
    return program_in(reply, rf"^[ \t]*(async def|def|class) {tests.entry_point or ''}")


def _checker(source: str) -> str:
    try:
        return source and check_source(source)
    except ValueError as error:
        raise BadInput(f"checker {error}") from None
