"""Reads the reward files that a task's tests leave, and finds the reward among their keys."""

import json
from collections.abc import Mapping
from typing import Any

from evalplane.grading import MIB, Box, BoxFileError, printable, shorten
from evalplane.grading.agents import REWARD

_MAX_KEYS = 1000


async def read_rewards(box: Box, folder: str) -> dict[str, float]:
    """As in Harbor, reward.json outranks reward.txt. Raises ValueError or BoxFileError, with the cause."""
    given = await _read(box, folder, "reward.json")
    if given is None:
        given = await _read(box, folder, "reward.txt")
    elif len(given) > 1 and REWARD not in given:
        given |= await _read(box, folder, "reward.txt") or {}
    if given is None:
        raise ValueError("the tests wrote neither reward.json nor reward.txt")
    return given


async def _read(box: Box, folder: str, name: str) -> dict[str, float] | None:
    try:
        return parse_rewards(name, await box.read(f"{folder}/{name}", max_bytes=MIB))
    except BoxFileError as error:
        if error.cause != "missing":
            raise
        return None


def parse_rewards(name: str, content: bytes) -> dict[str, float]:
    """Parses reward.json or reward.txt. Raises ValueError with the cause if the content is invalid."""
    text, is_json = content.decode("utf-8-sig", "replace").strip(), name.endswith(".json")
    try:
        given: Any = json.loads(text) if is_json else float(text)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        given = {REWARD: given}
    if not (0 < len(given) <= _MAX_KEYS and all(map(_is_finite, given.values()))):
        wanted = "a finite number, or a flat object of them" if is_json else "one finite number"
        raise ValueError(f"{name} should hold {wanted}, and holds {shorten(text)!r}")
    return {shorten(printable(key), 100): float(value) for key, value in given.items()}


def named_reward(rewards: Mapping[str, float], chosen_key: str | None) -> float | None:
    """The key `reward`, or else the one that the user chose, or else the only one."""
    for key in (REWARD, chosen_key):
        if key is not None and key in rewards:
            return rewards[key]
    return next(iter(rewards.values())) if len(rewards) == 1 else None


def are_all_one(rewards: Mapping[str, float]) -> bool:
    return set(rewards.values()) == {1.0}


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100
