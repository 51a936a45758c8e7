"""The tasks that upstream knows to be flawed."""

# By kind: what is wrong, and the tasks. LeetCode's are listed by title.
ERRATA = {
    "errata_several_answers": (
        "on upstream's errata list, as several answers are right and one is accepted",
        (
            *("abc311_c", "abc326_d", "abc327_b", "abc333_e", "abc343_a", "abc343_e", "abc362_c", "arc185_c"),
            *("find-words-containing-character", "find-the-peaks", "generate-binary-strings-without-adjacent-zeros"),
        ),
    ),
    "errata_interactive": (
        "on upstream's errata list, as interactive and so not solvable here",
        ("abc337_e", "abc355_e"),
    ),
    "errata_faulty_tests": (
        "on upstream's errata list, for a faulty test",
        ("abc350_c", "arc189_a", "apply-operations-to-make-string-empty", "most-frequent-ids"),
    ),
}
