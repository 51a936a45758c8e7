"""The few-shot prompts. They have upstream's layout and tags, in words and with examples of our own."""

from typing import NamedTuple

from evalplane.adapters.cruxeval.answers import Mode


class _Example(NamedTuple):
    code: str
    arguments: str
    output: str
    thoughts: dict[Mode, str]


_INSTRUCTIONS: dict[Mode, str] = {
    "input": "Each assertion below calls a Python function f, and its arguments are missing. Find arguments for which "
    "f returns the given value. If several work, give one.",
    "output": "Each assertion below calls a Python function f, and the value that it returns is missing. Give that "
    "value as a literal, with no calls or unevaluated expressions, even if the function looks wrong or unfinished.",
}
_DIRECTLY = "Write the whole assertion between [ANSWER] and [/ANSWER], as the examples do, and nothing else."
_STEP_BY_STEP = "First reason step by step. Then write the whole assertion between [ANSWER] and [/ANSWER]."
_EXAMPLES = (
    _Example(
        "def f(numbers):\n    total = 0\n    for n in numbers:\n        if n > 2:\n            total += n\n"
        "    return total",
        "[1, 4, 5]",
        "9",
        {
            "input": "The function adds up the numbers that are above 2. The sum has to be 9, and 4 + 5 is 9. "
            "A number such as 1 is skipped, so it changes nothing.",
            "output": "The total starts at 0.\n1. n is 1, which is not above 2, so the total stays 0.\n"
            "2. n is 4, so the total becomes 4.\n3. n is 5, so the total becomes 9.\nThe function returns 9.",
        },
    ),
    _Example(
        "def f(word, mark):\n    return mark + word[::-1]",
        '"tide", "#"',
        '"#edit"',
        {
            "input": 'The result is mark, followed by word in reverse. If mark is "#", the rest is "edit", '
            'which is "tide" in reverse.',
            "output": '1. word[::-1] reverses "tide", which gives "edit".\n2. mark is "#", and goes in front.\n'
            'The function returns "#edit".',
        },
    ),
)


def few_shot_prompt(code: str, arguments: str, output: str, mode: Mode, *, reasons: bool) -> str:
    """It ends with the tag that opens the model's thought or its answer."""

    def question(code: str, arguments: str, output: str) -> str:
        assertion = f"f(??) == {output}" if mode == "input" else f"f({arguments}) == ??"
        return f"[PYTHON]\n{code}\nassert {assertion}\n[/PYTHON]\n"

    parts = [f"{_INSTRUCTIONS[mode]} {_STEP_BY_STEP if reasons else _DIRECTLY}\n"]
    for example in _EXAMPLES:
        thought = f"[THOUGHT]\n{example.thoughts[mode]}\n[/THOUGHT]\n" if reasons else ""
        answer = f"[ANSWER]\nassert f({example.arguments}) == {example.output}\n[/ANSWER]\n"
        parts.append(question(example.code, example.arguments, example.output) + thought + answer)
    return "\n".join([*parts, question(code, arguments, output) + ("[THOUGHT]\n" if reasons else "[ANSWER]\n")])
