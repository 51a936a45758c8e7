"""What tasksets of contest problems share. It is part of the public contract."""

from evalplane.grading.contest.checker import validate_checker
from evalplane.grading.contest.comparison import DEFAULT_TOLERANCE, LeaderboardComparison, parse_arguments, parse_json
from evalplane.grading.contest.grader import (
    LIVECODEBENCH_RULES,
    SOLVED,
    ComparisonResult,
    ContestGrader,
    FailedTest,
    contest_verdict,
)
from evalplane.grading.contest.index import load_problems
from evalplane.grading.contest.options import ContestOptions
from evalplane.grading.contest.packs import MAX_PACK_BYTES, MAX_TEST_BYTES, IOPair, PackReader, write_pack
from evalplane.grading.contest.problems import (
    ContestProblem,
    date_field,
    json_field,
    name_field,
    pairs_field,
    parse_pair,
    text_field,
)
from evalplane.grading.contest.taskset import ContestTaskset

__all__ = [
    "DEFAULT_TOLERANCE",
    "LIVECODEBENCH_RULES",
    "MAX_PACK_BYTES",
    "MAX_TEST_BYTES",
    "SOLVED",
    "ComparisonResult",
    "ContestGrader",
    "ContestOptions",
    "ContestProblem",
    "ContestTaskset",
    "FailedTest",
    "IOPair",
    "LeaderboardComparison",
    "PackReader",
    "contest_verdict",
    "date_field",
    "json_field",
    "load_problems",
    "name_field",
    "pairs_field",
    "parse_arguments",
    "parse_json",
    "parse_pair",
    "text_field",
    "validate_checker",
    "write_pack",
]
