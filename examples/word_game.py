"""Tools, a stop condition and an image: evalplane run examples/word_game.py -m MODEL"""

import struct
import zlib
from collections import Counter
from typing import Annotated

from pydantic import Field

import evalplane as ep

WORDS = ("crane", "globe", "mirth", "plumb", "shard", "vivid")
COLOURS = {"green": b"\x43\xa0\x47", "yellow": b"\xf9\xc8\x2e", "grey": b"\x75\x75\x75"}
TILE = 24


class Puzzle(ep.TaskData):
    secret: str


class WordGame(ep.Taskset[Puzzle]):
    """Find a word of five letters from coloured hints."""

    class Options(ep.Options):
        guesses: int = 6

    def tasks(self):
        return [Puzzle(secret=word) for word in WORDS]

    def setup(self, trial):
        trial.state["guesses"] = []

    def prompt(self, task):
        rules = (
            f"Find my word of five letters in {self.options.guesses} guesses. Green is the right letter in its place, "
            "yellow is in the word elsewhere, and grey is not. The picture shows the hint for the free guess STARE."
        )
        return [rules, ep.image(picture(hint(task.secret, "stare")))]

    @ep.tool
    def guess(self, trial, word: Annotated[str, Field(pattern="^[A-Za-z]{5}$")]):
        """Try a word, and get a colour for each letter."""
        if self.is_over(trial):
            raise ep.ToolError("the game is over")
        trial.state["guesses"].append(word.lower())
        colours = hint(trial.task.secret, word.lower())
        return [" ".join(colours), ep.image(picture(colours))]

    @ep.stop
    def is_over(self, trial) -> bool:
        return self.found(trial) or len(trial.state["guesses"]) >= self.options.guesses

    @ep.reward(weight=3)
    def found(self, trial) -> bool:
        return trial.task.secret in trial.state["guesses"]

    @ep.reward(weight=1)
    def quick(self, trial) -> float:
        return 1 / len(trial.state["guesses"]) if self.found(trial) else 0.0

    def reference(self, trial):
        self.guess(trial, trial.task.secret)


def hint(secret, word):
    unmatched = Counter(right for right, letter in zip(secret, word, strict=True) if right != letter)
    colours = []
    for right, letter in zip(secret, word, strict=True):
        colours.append("green" if right == letter else "yellow" if unmatched[letter] > 0 else "grey")
        unmatched[letter] -= right != letter
    return colours


def picture(colours):
    """A PNG of one row of tiles."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + b"".join(COLOURS[colour] * (TILE - 2) + b"\xff" * 6 for colour in colours)
    header = struct.pack(">IIBBBBB", TILE * len(colours), TILE, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(row * TILE)) + chunk(b"IEND", b"")
    )
