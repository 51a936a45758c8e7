"""Answers to four of MultiPL-E's HumanEval tasks, for the languages that have no published generations here.

A model wrote them. Each follows its task's prompt, and `ENDS` closes its function.
"""

import random
import re
from collections.abc import Iterator

TASKS = (
    "HumanEval_8_sum_product",
    "HumanEval_13_greatest_common_divisor",
    "HumanEval_42_incr_list",
    "HumanEval_48_is_palindrome",
)
BODIES = {
    "go": (
        "s, p := 0, 1; for _, n := range numbers { s = s + n; p = p * n }; return []interface{}{s, p}",
        "g := 1; for d := range a { if a % (d + 1) + b % (d + 1) == 0 { g = d + 1 } }; return g",
        "r := make([]int, 0); for _, n := range l { r = append(r, n + 1) }; return r",
        "for i := range text { if text[i] != text[len(text) - 1 - i] { return false } }; return true",
    ),
    "jl": (
        "(reduce(+, numbers; init = 0), foldl((p, n) -> p * n, numbers; init = 1))",
        "maximum(d for d in 1:a if a % d + b % d == 0)",
        "Int64[n + 1 for n in l]",
        "all(i -> text[i] == text[length(text) + 1 - i], 1:length(text))",
    ),
    "lua": (
        "local s, p = 0, 1 for _, n in ipairs(numbers) do s = s + n p = p * n end return {s, p}",
        "for d = a, 1, -1 do if a % d + b % d == 0 then return d end end",
        "local r = {} for i = 1, #l do r[i] = l[i] + 1 end return r",
        "for i = 1, #text do if text:byte(i) ~= text:byte(#text + 1 - i) then return false end end return true",
    ),
    "pl": (
        "my ($s, $p) = (0, 1); for my $n (@$numbers) { $s = $s + $n; $p = $p * $n } return [$s, $p];",
        "for my $d (reverse 1 .. $a) { return $d if $a % $d + $b % $d == 0 }",
        "return [map { $_ + 1 } @$l];",
        "return substr($text, 0) eq reverse($text) && length($text) + 1 != 0;",
    ),
    "r": (
        "c(0 + sum(numbers), 1 * prod(numbers))",
        "max(Filter(function(d) a %% d + b %% d == 0, 1:a))",
        "if (length(l) == 0) c() else l + 1",
        "x <- strsplit(text, '')[[1]]; sum(x != rev(x)) == 0",
    ),
    "rb": (
        "[numbers.reduce(0) { |s, n| s + n }, numbers.reduce(1) { |p, n| p * n }]",
        "a.downto(1).find { |d| a % d + b % d == 0 }",
        "l.map { |n| n + 1 }",
        "(0...text.size).all? { |i| text[i] == text[text.size - 1 - i] }",
    ),
    "rs": (
        "numbers.iter().fold((0, 1), |(s, p), n| (s + n, p * n))",
        "(1..=a).filter(|d| a % d + b % d == 0).max().unwrap()",
        "l.iter().map(|n| n + 1).collect()",
        "let t = text.as_bytes(); (0..t.len()).all(|i| t[i] == t[t.len() - 1 - i])",
    ),
}
ENDS = {"go": "\n}", "jl": "\nend", "lua": "\nend", "pl": "\n}", "r": "\n}", "rb": "\nend", "rs": ""}

_CHANGES = {"0": "12", "1": "02", " + ": "-*", " - ": "+*", " * ": "+-", " % ": "*+", " == ": "<>", ")": ",;"}


def completions(language: str, mutants: int) -> Iterator[tuple[str, list[str]]]:
    """For each task: the reference, then up to that many mutants with one operator, number or bracket changed."""
    for name, body in zip(TASKS, BODIES[language], strict=True):
        changed = [
            f"{body[: found.start()]}{f' {new} ' if ' ' in found[0] else new}{body[found.end() :]}"
            for found in re.finditer("|".join(map(re.escape, _CHANGES)), body)
            for new in _CHANGES[found[0]]
        ]
        chosen = random.Random(name).sample(changed, min(mutants, len(changed)))
        yield name, [f"\n    {text}{ENDS[language]}" for text in (body, *chosen)]
