"""Detects that Ollama has dropped part of a conversation, which it does without an error when its context is full.

Its OpenAI routes have no way to turn that off. But it reports how many tokens the model read, and a tokenizer never
joins two words into one token, so a count below the number of words shows that some are missing.
"""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from evalplane.domain.models import ModelCall
from evalplane.domain.traces import Message, content_text, without_reasoning
from evalplane.executor.gateway.apis import read_conversation

FINGERPRINT = "fp_ollama"
ADVICE = "Start Ollama with a higher OLLAMA_CONTEXT_LENGTH."

_WORD = re.compile(r"[^\W_]+(?:'[a-z]+)?|(?<!\S)[^\w\s]+(?!\S)")
_MARGIN = 0.9  # for what a chat template trims
_CONVERSATIONS_KEPT = 16


class _Earlier(NamedTuple):
    messages: Sequence[Message]
    tools: Any
    input_tokens: int


class TruncationCheck:
    """Detects dropped input across the calls of one attempt."""

    def __init__(self) -> None:
        self._earlier: deque[_Earlier] = deque(maxlen=_CONVERSATIONS_KEPT)

    def has_lost_input(self, call: ModelCall) -> bool:
        usage = call.reply.usage
        if not usage:
            return False
        messages = read_conversation(call.api, call.request) or [
            {"role": "user", "content": call.request.get("prompt")}
        ]
        tools, expected = call.request.get("tools"), _min_tokens(messages)
        for earlier in self._earlier:
            known, added = messages[: len(earlier.messages)], messages[len(earlier.messages) :]
            # Chat templates leave out the reasoning of the turns before the user's last message.
            has_reasoning = any(_has_reasoning(message) for message in known)
            may_shrink = has_reasoning and any(message.get("role") == "user" for message in added)
            if known == earlier.messages and tools == earlier.tools and not may_shrink:
                expected = max(expected, earlier.input_tokens + _min_tokens(added))
        self._earlier.append(_Earlier(messages, tools, usage.input_tokens))
        return usage.input_tokens < expected


def context_length(running: Any, model: str) -> int | None:
    """Reads the model's context length from the reply of /api/ps, which lists the loaded models."""
    models = running.get("models") if isinstance(running, dict) else None
    for loaded in models if isinstance(models, list) else ():
        if isinstance(loaded, dict) and loaded.get("name") in (model, f"{model}:latest"):
            length = loaded.get("context_length")
            return length if type(length) is int and length > 0 else None
    return None


def _has_reasoning(message: Message) -> bool:
    return bool(message.get("reasoning")) or without_reasoning(message).get("content") != message.get("content")


def _min_tokens(messages: Sequence[Message]) -> int:
    texts = [content_text(without_reasoning(message).get("content")) for message in messages]
    return int(_MARGIN * sum(len(_WORD.findall(text)) for text in texts))
