"""What tasksets of contest problems share. It is part of the public contract."""

from evalplane.grading.contest.checker import check_source
from evalplane.grading.contest.comparison import USUAL_TOLERANCE, LeaderboardComparison, parse_arguments, parse_json
from evalplane.grading.contest.grader import (
    LIVECODEBENCH_RULES,
    SOLVED,
    ComparisonResult,
    ContestGrader,
    Miss,
    verdict_for,
)
from evalplane.grading.contest.index import load_problems
from evalplane.grading.contest.options import ContestOptions
from evalplane.grading.contest.packs import MAX_PACK_BYTES, MAX_TEST_BYTES, Pack, Pair, write_pack
from evalplane.grading.contest.problems import (
    ContestProblem,
    date_field,
    json_field,
    listed_pairs,
    name_field,
    parse_pair,
    text_field,
)
from evalplane.grading.contest.taskset import ContestTaskset

__all__ = [
    "LIVECODEBENCH_RULES",
    "MAX_PACK_BYTES",
    "MAX_TEST_BYTES",
    "SOLVED",
    "USUAL_TOLERANCE",
    "ComparisonResult",
    "ContestGrader",
    "ContestOptions",
    "ContestProblem",
    "ContestTaskset",
    "LeaderboardComparison",
    "Miss",
    "Pack",
    "Pair",
    "check_source",
    "date_field",
    "json_field",
    "listed_pairs",
    "load_problems",
    "name_field",
    "parse_arguments",
    "parse_json",
    "parse_pair",
    "text_field",
    "verdict_for",
    "write_pack",
]
