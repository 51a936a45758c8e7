"""What can answer an EvalPlus task, and how a reply becomes a program."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from evalplane.adapters.evalplus.problems import EvalPlusProblem, signature
from evalplane.domain.interface import Context
from evalplane.domain.models import Generation, ModelSpec
from evalplane.domain.text import BOM
from evalplane.domain.trials import Answer, Task
from evalplane.grading.extraction.program import Target, extract_program
from evalplane.grading.prompts import ask, with_defaults

_SYSTEM = "You are a capable programming assistant."
_CHAT_TEMPLATE = (
    "Solve the problem below. Answer with a complete Python script that stands on its own, "
    "in one Markdown code block.\n```python\n{prompt}\n```"
)
_BASE_TEMPLATE = "{prompt}\n"
_ENDS_OF_A_COMPLETION = ("\nif __name__", "\ndef main(", "\nprint(", "<|endoftext|>", "<|endofmask|>", "</s>")
_MAX_TOKENS, _TOP_P = 768, 0.95
_SAMPLING_TEMPERATURE = 0.8


def model_spec(name: str, given: Generation, repeats: int, base_stop: Sequence[str]) -> ModelSpec:
    """A single trial per task decodes greedily, as on the leaderboard. Repeats sample, or they would be identical."""
    is_chat = given.preset == "chat"
    return with_defaults(
        name,
        given,
        system=_SYSTEM if is_chat else "",
        template=_CHAT_TEMPLATE if is_chat else _BASE_TEMPLATE,
        temperature=_SAMPLING_TEMPERATURE if repeats > 1 else 0.0,
        top_p=_TOP_P,
        max_tokens=_MAX_TOKENS,
        stop=() if is_chat else (*base_stop, *_ENDS_OF_A_COMPLETION),
    )


def build_program(task: Task, text: str | None, *, continues_prompt: bool, sanitize: bool) -> str:
    if not (text and text.strip()):
        return ""
    prompt, entry_point = signature(task)
    if sanitize:
        return extract_program(text, Target(frozenset({entry_point}), prompt), continues_prompt=continues_prompt)
    code = text.removeprefix(BOM)
    return prompt + code if continues_prompt else code


class ReferenceSolver:
    async def solve(self, task: Task, ctx: Context) -> Answer:
        source = EvalPlusProblem.from_task(task).reference
        return Answer(text=source, code=source)


class NopSolver:
    async def solve(self, task: Task, ctx: Context) -> Answer:
        return Answer(text="", code="")


class ModelSolver:
    def __init__(self, model: ModelSpec, *, sanitize: bool) -> None:
        self._model, self._sanitize = model, sanitize
        # One thread only: more would compete with the model calls for the GIL.
        self._extractor = ThreadPoolExecutor(1, "extraction")

    async def solve(self, task: Task, ctx: Context) -> Answer:
        prompt, entry_point = signature(task)
        text = self._model.template.replace("{entry_point}", entry_point).replace("{prompt}", prompt.strip())
        answer = await ask(self._model, text, ctx)
        extract = partial(
            build_program, task, answer.text, continues_prompt=answer.continues_prompt, sanitize=self._sanitize
        )
        code = await asyncio.get_running_loop().run_in_executor(self._extractor, extract)
        return answer.model_copy(update={"code": code})
