"""How a reply to a contest problem becomes a program."""

from dataclasses import dataclass
from functools import lru_cache

from evalplane.domain.reasoning import split_reasoning
from evalplane.domain.text import BOM
from evalplane.domain.trials import Answer, Task
from evalplane.grading.contest.problems import ContestProblem
from evalplane.grading.extraction.program import Target, extract_program


@dataclass(frozen=True)
class Extractor:
    follows_leaderboard: bool

    def with_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        text = (answer.text or "").removeprefix(BOM)
        code, own_code = text, None
        if sanitize:
            code = extract_program(text, _target(task), continues_prompt=answer.continues_prompt)
        if sanitize and self.follows_leaderboard:
            official = as_leaderboard(split_reasoning(text)[1], continues_prompt=answer.continues_prompt)
            code, own_code = official, None if _trimmed(code) == _trimmed(official) else code
        return answer.model_copy(update={"code": code, "own_code": own_code})


@lru_cache(maxsize=1024)
def _target(task: Task) -> Target:
    method = ContestProblem.from_task(task).method
    return Target(frozenset({method}) if method else frozenset())


def as_leaderboard(text: str, *, continues_prompt: bool) -> str:
    """What stands between the last two lines that hold a fence."""
    if continues_prompt:
        return text.strip()
    lines = text.split("\n")
    fences = [place for place, line in enumerate(lines) if "```" in line]
    return "\n".join(lines[fences[-2] + 1 : fences[-1]]) if len(fences) > 1 else ""


def _trimmed(code: str) -> str:
    return code.replace("\r\n", "\n").lstrip("\n").rstrip()
