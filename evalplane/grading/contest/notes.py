"""The notes that a verdict on a contest problem can carry, and what a report says of each."""

from evalplane.grading.contest.comparison import USUAL_TOLERANCE

FLOAT_DIGITS, FLOAT_TOLERATED = "float_digits", "float_tolerated"
OWN_RULES_PASS, OWN_RULES_FAIL = "own_rules_pass", "own_rules_fail"
FLOAT_NOTES = {
    FLOAT_DIGITS: f"failed only on float digits, which --float-tolerance {USUAL_TOLERANCE:g} accepts",
    FLOAT_TOLERATED: "passed only thanks to --float-tolerance",
}
OWN_RULES_NOTES = {
    OWN_RULES_PASS: "failed by the leaderboard's rules, and passed by evalplane's extraction and comparison",
    OWN_RULES_FAIL: "passed by the leaderboard's rules, and failed by evalplane's extraction and comparison",
}
