"""Finds out whether the server's chat template opens the model's reasoning, as DeepSeek-R1's and QwQ's do.

A server that does not separate reasoning then sends replies that have only the closing tag. One that is cut off before
that tag looks like an answer, and is a draft.
"""

import asyncio
import re

from evalplane.domain.models import ModelSpec, Reply
from evalplane.domain.reasoning import split_reasoning
from evalplane.executor.gateway.transport import Transport

_ENDS_IN_OPENING_TAG = re.compile(r"(<[\w:]*think\w*>|\[THINK\])\s*$")
_TOKENS_READ = 16


def may_be_draft(reply: Reply) -> bool:
    is_plain = reply.content and not (reply.reasoning or reply.tool_calls)
    return bool(is_plain) and reply.is_cut_off and reply.separated().content == reply.content


class ReasoningPrefill:
    def __init__(self, transport: Transport, model: ModelSpec) -> None:
        self._transport, self._model = transport, model
        self._asking = asyncio.Lock()
        self._template_has_it: bool | None = None
        self._with_closing_tag_alone = self._others = 0

    @property
    def has_seen_replies(self) -> bool:
        return bool(self._with_closing_tag_alone or self._others)

    @property
    def is_in_replies(self) -> bool:
        return self._with_closing_tag_alone > self._others

    def note(self, reply: Reply) -> None:
        if not may_be_draft(reply):
            content = reply.content or ""
            reasoning = split_reasoning(content)[0]
            if reasoning.strip() and content.startswith(reasoning):
                self._with_closing_tag_alone += 1
            else:
                self._others += 1

    async def is_in_template(self) -> bool:
        """vLLM renders its template for free. Other servers have no such route, and then only replies tell."""
        async with self._asking:
            if self._template_has_it is None:
                self._template_has_it = bool(_ENDS_IN_OPENING_TAG.search(await self._end_of_template()))
            return self._template_has_it

    async def _end_of_template(self) -> str:
        model, extra = {"model": self._model.name}, self._model.extra_body
        options = {name: extra[name] for name in ("chat_template", "chat_template_kwargs") if extra.get(name)}
        question = {"messages": [{"role": "user", "content": "Hello"}], "add_generation_prompt": True}
        tokens = (await self._transport.ask_server("tokenize", model | question | options)).get("tokens")
        if not (tokens and isinstance(tokens, list)):
            return ""
        text = await self._transport.ask_server("detokenize", model | {"tokens": tokens[-_TOKENS_READ:]})
        return str(text.get("prompt"))
