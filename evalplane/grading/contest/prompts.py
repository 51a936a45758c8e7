"""How a model is asked to solve a contest problem."""

import re

from evalplane.domain.models import Generation, Preset
from evalplane.domain.runtimes import Language
from evalplane.grading.contest.problems import ContestProblem

# LiveCodeBench's layout and sampling settings, with our own wording.
_SYSTEM = "You are a skilled Python programmer. Write a correct program for the problem, one that passes every test."
_CHAT_TEMPLATE = """\
### Question:
{prompt}

### Format: {if starter_code}Complete this starter code, and put your whole solution in one code block.
```python
{starter_code}
```{else}Write a program that reads its input from stdin and prints the answer to stdout. Do not build the sample \
inputs into it. Put the whole program in one code block, like this.
```python
# your program
```{end}

### Answer: (in that format, between backticks)

"""
_BASE_TEMPLATE = """\
### Question
{if starter_code}Given a list of integers nums, return how many of them are even.

### Starter Code
class Solution:
    def countEven(self, nums: List[int]) -> int:

### Answer

class Solution:
    def countEven(self, nums: List[int]) -> int:
        return sum(x % 2 == 0 for x in nums){else}The first line of the input holds N, and the second holds N \
integers. Print how many of them are even.

### Answer

n = int(input())
print(sum(int(x) % 2 == 0 for x in input().split())){end}

### Question
{prompt}

{if starter_code}### Starter Code
{starter_code}

{end}### Answer

"""
_CHOICE = re.compile(r"\{if starter_code\}(.*?)(?:\{else\}(.*?))?\{end\}", re.DOTALL)
_PLACEHOLDER = re.compile(r"\{(prompt|starter_code)\}")

PRESETS: dict[Preset, Generation] = {
    "chat": Generation(system=_SYSTEM, template=_CHAT_TEMPLATE, temperature=0.2, top_p=0.95),
    "base": Generation(template=_BASE_TEMPLATE, temperature=0.2, top_p=0.95, max_tokens=2000, stop=("###",)),
}


def presets_for(language: Language) -> dict[Preset, Generation]:
    """The same prompts for another language. A base model gets an open code block in place of the Python example."""
    system, template = (
        _SYSTEM.replace("Python", language.title),
        _CHAT_TEMPLATE.replace("```python", f"```{language.name}"),
    )
    template = template.replace("Write a program", f"Write a {language.title} program").replace(
        "# your program", "(your program)"
    )
    base = f"### Question\n{{prompt}}\n\n### Answer\nA {language.title} program that reads stdin:\n```{language.name}\n"
    return {
        "chat": PRESETS["chat"].model_copy(update={"system": system, "template": template}),
        "base": PRESETS["base"].model_copy(update={"template": base, "stop": ("```",)}),
    }


def render(template: str, problem: ContestProblem) -> str:
    """Fills in the template. Braces in the problem's statement are left unchanged."""
    chosen = _CHOICE.sub(lambda choice: choice[1 if problem.starter_code else 2] or "", template)
    return _PLACEHOLDER.sub(
        lambda placeholder: problem.statement if placeholder[1] == "prompt" else problem.starter_code, chosen
    )
