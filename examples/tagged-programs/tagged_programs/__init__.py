"""A benchmark in a package of its own. Install this folder with pip, then: evalplane run tagged-programs -m MODEL"""

import re
from pathlib import Path

import evalplane as ep

PROGRAM = re.compile(r"<program>\n?(.*?)</program>", re.DOTALL)


class Problem(ep.TaskData):
    statement: str
    difficulty: str
    solution: str
    tests: ep.Tests


class TaggedPrograms(ep.Taskset[Problem]):
    """Programs that read standard input, which the model writes between <program> tags."""

    system = "You are a careful Python programmer."
    generation_presets = {"base": ep.Generation(max_tokens=1024, stop=("</program>",))}
    group_by = ("difficulty",)

    def tasks(self):
        for row in ep.read_rows(self.dataset or Path(__file__).with_name("problems.jsonl")):
            fields = row.fields
            yield Problem(
                id=fields["task_id"],
                statement=fields["statement"],
                difficulty=fields.get("difficulty", "unknown"),
                solution=fields.get("solution", ""),
                tests=ep.Tests(stdio=fields["tests"]),
            )

    def prompt(self, task):
        return f"{task.statement}\n\nRead standard input. Put the whole program between <program> and </program>."

    def base_prompt(self, task):
        return f"Problem: {task.statement}\nA solution in Python:\n<program>\n"

    def extract_code(self, task, answer):
        if answer.continues_prompt:  # The prompt opened the tag, and the stop string closed it.
            return answer.text
        programs = PROGRAM.findall(answer.text)
        return programs[-1] if programs else ""

    async def grade(self, task, answer, ctx):
        return await ctx.run_tests(answer.code, task.tests)

    def reference(self, trial):
        return trial.task.solution
