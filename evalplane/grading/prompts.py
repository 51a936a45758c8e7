"""Asks a model one question."""

from typing import Any

from evalplane.domain.interface import Context
from evalplane.domain.models import Generation, ModelRequest, ModelSpec
from evalplane.domain.trials import Answer


def with_defaults(name: str, given: Generation, **defaults: Any) -> ModelSpec:
    """A benchmark's cap was chosen for models that do not think, so it holds only for a base model."""
    if given.preset == "chat":
        defaults["max_tokens"] = None
        if (defaults["temperature"] if given.temperature is None else given.temperature) == 0:
            defaults["top_p"] = None  # It changes nothing in greedy decoding, and Claude refuses the two together.
    chosen = {key: value for key, value in given if value is not None}
    return ModelSpec.model_validate({"name": name, "revision": None, **defaults, **chosen})


async def ask(model: ModelSpec, text: str, ctx: Context) -> Answer:
    """Asks the model, and returns an answer whose code has not been extracted yet."""
    is_base = model.preset == "base"
    system = [{"role": "system", "content": model.system}] if model.system else []
    messages = (*system, {"role": "user", "content": text})
    call = await ctx.model("solver").complete(ModelRequest(prompt=text) if is_base else ModelRequest(messages=messages))
    call = call.model_copy(update={"reply": call.reply.for_record()})
    content, flags = call.reply.separated().content, call.reply.flags
    for stop in model.stop:  # The server is sent only the first few stop strings.
        if content and stop in content:
            content, flags = content.partition(stop)[0], tuple(flag for flag in flags if flag != "cut_off")
    return Answer(text=content, code="", continues_prompt=is_base, flags=flags, calls=(call,))
