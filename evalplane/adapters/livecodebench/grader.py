"""Grades an answer twice: by the leaderboard's rules for the headline, and by evalplane's own beside it."""

from evalplane.domain.interface import Context
from evalplane.domain.trials import Answer, Task, Verdict
from evalplane.grading.contest.comparison import USUAL_TOLERANCE, LeaderboardComparison
from evalplane.grading.contest.grader import REWARD, ComparisonResult, ContestGrader, Miss, verdict_for
from evalplane.grading.contest.notes import FLOAT_DIGITS, FLOAT_TOLERATED, OWN_RULES_FAIL, OWN_RULES_PASS
from evalplane.grading.contest.packs import Pack

OWN_REWARD = "own_rules"


class LeaderboardGrader(ContestGrader):
    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        with await self._open(ctx) as file:
            pack = Pack(file)
            official, own = LeaderboardComparison(self._tolerance or USUAL_TOLERANCE), self._own_comparison(pack)
            if answer.own_code is None:
                found, found_by_own = await self._compare(answer.code, [official, own], pack, ctx)
            else:
                (found,) = await self._compare(answer.code, [official], pack, ctx)
                (found_by_own,) = await self._compare(answer.own_code, [own], pack, ctx)
            miss, notes = self._ruling(found)
            verdict = verdict_for(self._problem, miss, pack)
            logs = {}
            if miss and not found_by_own.miss:
                notes.append(OWN_RULES_PASS)
            elif found_by_own.miss and not miss:
                notes.append(OWN_RULES_FAIL)
                logs[OWN_REWARD] = verdict_for(self._problem, found_by_own.miss, pack).reason
        rewards = {OWN_REWARD: float(not found_by_own.miss), REWARD: verdict.rewards[REWARD]}
        return verdict.model_copy(update={"rewards": rewards, "notes": tuple(notes), "logs": logs})

    def _ruling(self, found: ComparisonResult) -> tuple[Miss | None, list[str]]:
        """The leaderboard has no tolerance, unless the user asks for one."""
        if not found.near:
            return found.miss, []
        if self._tolerance:
            return found.miss, [] if found.miss else [FLOAT_TOLERATED]
        why = "float digits, but a later test fails too" if found.miss else "only float digits differ"
        failure = found.near.failure._replace(reason=f"{found.near.failure.reason} ({why})")
        return found.near._replace(failure=failure), [] if found.miss else [FLOAT_DIGITS]
