"""Grades an answer twice: by the leaderboard's rules for the headline score, and by evalplane's for comparison."""

from evalplane.grading import Answer, Context, Task, Verdict
from evalplane.grading.contest import (
    DEFAULT_TOLERANCE,
    SOLVED,
    ComparisonResult,
    ContestGrader,
    FailedTest,
    LeaderboardComparison,
    PackReader,
    contest_verdict,
)

OWN_REWARD = "own_rules"
FLOAT_DIGITS, FLOAT_TOLERATED = "float_digits", "float_tolerated"
OWN_RULES_PASS, OWN_RULES_FAIL = "own_rules_pass", "own_rules_fail"
TRIAL_NOTES = {
    FLOAT_DIGITS: f"failed only on float digits, which --float-tolerance {DEFAULT_TOLERANCE:g} accepts",
    FLOAT_TOLERATED: "passed only thanks to --float-tolerance",
    OWN_RULES_PASS: "failed by the leaderboard's rules, and passed by evalplane's extraction and comparison",
    OWN_RULES_FAIL: "passed by the leaderboard's rules, and failed by evalplane's extraction and comparison",
}


class LeaderboardGrader(ContestGrader):
    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        with await self.open_tests(ctx) as file:
            pack = PackReader(file)
            official, own = LeaderboardComparison(self.tolerance or DEFAULT_TOLERANCE), self.own_comparison(pack)
            if answer.own_code is None:
                result, own_result = await self.compare(answer.code, [official, own], pack, ctx)
            else:
                (result,) = await self.compare(answer.code, [official], pack, ctx)
                (own_result,) = await self.compare(answer.own_code, [own], pack, ctx)
            failed, notes = self._apply_tolerance(result)
            verdict = contest_verdict(self.problem, failed, pack)
            logs = {}
            if failed and not own_result.failed:
                notes.append(OWN_RULES_PASS)
            elif own_result.failed and not failed:
                notes.append(OWN_RULES_FAIL)
                logs[OWN_REWARD] = contest_verdict(self.problem, own_result.failed, pack).reason
        rewards = {OWN_REWARD: float(not own_result.failed), SOLVED: verdict.rewards[SOLVED]}
        return verdict.model_copy(update={"rewards": rewards, "notes": tuple(notes), "logs": logs})

    def _apply_tolerance(self, result: ComparisonResult) -> tuple[FailedTest | None, list[str]]:
        """Returns the failed test and notes. As on the leaderboard, a near miss fails unless the user set a
        tolerance."""
        if not result.near_miss:
            return result.failed, []
        if self.tolerance:
            return result.failed, [] if result.failed else [FLOAT_TOLERATED]
        why = "float digits, but a later test fails too" if result.failed else "only float digits differ"
        failure = result.near_miss.failure._replace(reason=f"{result.near_miss.failure.reason} ({why})")
        return result.near_miss._replace(failure=failure), [] if result.failed else [FLOAT_DIGITS]
