"""Two players: evalplane run examples/kuhn_poker.py -m MODEL --role opponent=OTHER_MODEL

Without --role, the model plays both seats. The reward is the solver's winnings in chips.
"""

import itertools
import re

import evalplane as ep

CARDS = ("Jack", "Queen", "King")
RULES = (
    "You play Kuhn poker. The deck is Jack, Queen, King. Each player antes 1 chip and gets one card. In turn, each "
    "says PASS or BET. BET puts in 1 chip, and calls a bet. PASS checks, and folds to a bet. After two passes or a "
    "call, the higher card wins. End your reply with PASS or BET. Anything else loses 2 chips."
)
ENDINGS = ("PASS PASS", "BET PASS", "BET BET", "PASS BET PASS", "PASS BET BET")


class Deal(ep.TaskData):
    cards: tuple[str, str]  # by seat
    seat: int  # the solver's


class KuhnPoker(ep.Taskset[Deal]):
    """Every deal of Kuhn poker, from both seats."""

    group_by = ("seat",)

    def tasks(self):
        for cards, seat in itertools.product(itertools.permutations(CARDS, 2), (0, 1)):
            yield Deal(id=f"{cards[0]}-{cards[1]}-seat{seat}", cards=cards, seat=seat)

    def setup(self, trial):
        trial.state["moves"] = []

    def prompt(self, task):
        return RULES

    async def solve(self, trial):
        moves = trial.state["moves"]
        while " ".join(moves) not in ENDINGS and "FORFEIT" not in moves:
            seat = len(moves) % 2
            news = f"You hold the {trial.task.cards[seat]}. Moves so far: {' '.join(moves) or 'none'}. Your move."
            trace = await trial.agent(news, role="solver" if seat == trial.task.seat else "opponent", system=RULES)
            moves.append(["FORFEIT", *re.findall(r"\b(PASS|BET)\b", trace.text.upper())][-1])

    @ep.reward
    def chips(self, trial) -> float:
        moves, (cards, seat) = trial.state["moves"], (trial.task.cards, trial.task.seat)
        if not moves:
            return -2.0
        if moves[-1] == "FORFEIT" or moves[-2:] == ["BET", "PASS"]:
            loser, stake = (len(moves) - 1) % 2, 2 if moves[-1] == "FORFEIT" else 1
        else:
            loser, stake = int(CARDS.index(cards[0]) > CARDS.index(cards[1])), 2 if "BET" in moves else 1
        return float(-stake if loser == seat else stake)

    def reference(self, trial):
        """Against an opponent who never bets, and folds to any bet."""
        trial.state["moves"] += ["BET", "PASS"] if trial.task.seat == 0 else ["PASS", "BET", "PASS"]
