"""Grades programs on tests that are Python code: asserts, `check(candidate)`, pytest and unittest."""
