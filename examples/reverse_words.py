"""A taskset of one turn: evalplane run examples/reverse_words.py -n 20 -m MODEL"""

import difflib
import random

import evalplane as ep

WORDS = ("amber", "brook", "cedar", "dune", "ember", "fjord", "grove", "heath", "inlet", "jetty", "knoll", "ledge")


class Sentence(ep.TaskData):
    words: tuple[str, ...]


class ReverseWords(ep.Taskset[Sentence]):
    """Say a sentence's words in the opposite order."""

    endless = True

    class Options(ep.Options):
        length: int = 6

    def tasks(self):
        chance = random.Random(0)
        while True:
            yield Sentence(words=chance.choices(WORDS, k=self.options.length))

    def prompt(self, task):
        return "Give these words in the opposite order, and nothing else: " + " ".join(task.words)

    @ep.reward
    def exact(self, trial) -> bool:
        return trial.text.lower().split() == list(reversed(trial.task.words))

    @ep.metric
    def similarity(self, trial) -> float:
        return difflib.SequenceMatcher(None, trial.text.lower().split(), trial.task.words[::-1]).ratio()

    def reference(self, trial):
        return " ".join(reversed(trial.task.words))
