"""Converts the tests of a row, in any of the published layouts, to the fields of `Tests`."""

import re
from collections.abc import Mapping
from typing import Any

from evalplane.domain.base import with_long_integers
from evalplane.domain.dataset_rows import statements
from evalplane.domain.dataset_rows.calls import call_tests
from evalplane.domain.dataset_rows.fields import decoded, first_text, nested, objects, present
from evalplane.domain.text import shorten

OWN_FORMS = ("asserts", "cases", "stdio")
# Fields that hold all of a row's tests in one of the other layouts.
WRAPPERS = ("tests", "ground_truth", "reward_model", "verification_info", "test_cases", "official_tests")
ASSERT_FIELDS = ("assert_case", "test_list", "test", "test_code", "pytest", "functional")
CODECONTESTS_FIELDS = ("public_tests", "private_tests", "generated_tests")
TEST_FIELDS = frozenset((*WRAPPERS, *ASSERT_FIELDS, *CODECONTESTS_FIELDS, "input_output", "inputs"))
SETTINGS = ("checker", "float_tolerance", "preamble", "rules")

_OWN_SETTINGS = (*SETTINGS, "setup", "entry_point", "fn_name", "test_setup_code", "test_imports")

# veRL and CodeContests' own judge both allow this much.
_USUAL_TOLERANCE = 1e-5
_MAX_WRAPPERS = 8
_CHECK_CALL = re.compile(r"check\(([\w().]+)\)\s*")
_STREAMS = re.compile(r"""\s*\{\s*["']std(?:in|out)["']\s*:""")
_SECONDS = re.compile(r"(\d+(?:\.\d+)?)\s*(ms\b|millis)?")

# open-r1's checkers take three files and print a score. Many crash on an output of the wrong shape, which is a wrong
# answer if they accept the expected output.
_FILE_CHECKER = """\
import contextlib, io, sys

def accepts(*texts):
    sys.argv = ["checker.py", "input.txt", "correct_output.txt", "solution_output.txt"]
    for name, text in zip(sys.argv[1:], texts):
        with open(name, "w") as file:
            file.write(text)
    with contextlib.redirect_stdout(io.StringIO()) as score, contextlib.suppress(SystemExit):
        exec(compile({source!r}, "checker.py", "exec"), {{"__name__": "__main__"}})
    return float(score.getvalue().split()[0]) in (1, 100)

def check(given, expected, output):
    try:
        return accepts(given, expected, output)
    except Exception as error:
        if not accepts(given, expected, expected):
            raise
        return False, type(error).__name__
"""
# For problems whose programs read input.txt and write output.txt.
_FILES_AS_STREAMS = """\
def open(file, mode="r", *arguments, _open=open, **options):
    stream = {"input.txt": 0, "output.txt": 1}.get(file) if isinstance(file, str) else None
    return _open(file, mode, *arguments, **options) if stream is None else _open(stream, mode, closefd=False)
"""


def read_tests(given: Any) -> dict[str, Any]:
    """Takes a whole row, or only the field with its tests. Raises ValueError if it cannot be read."""
    try:
        row = _flattened(given)
        setup = [*row.pop("test_imports", ()), row.pop("test_setup_code", ""), row.pop("setup", "")]
        names = [row.pop(key) for key in ("fn_name", "entry_point") if key in row]
        settings = {name: row[name] for name in SETTINGS if name in row}
        settings |= {"setup": "\n".join(setup).strip(), "entry_point": names[0] if names else None}
        if row.keys() & OWN_FORMS:
            return row | settings  # An unknown field is kept, so that a typo is refused.
        form = next((name for name in ASSERT_FIELDS if any(row.get(name, ()))), None)
        return _assert_tests(row, form, settings) if form else _pair_tests(row, settings)
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"the tests have an unknown layout ({type(error).__name__}: {shorten(str(error))})") from None


def _flattened(given: Any) -> dict[str, Any]:
    """Merges the fields that hold the tests into the row. The row's own settings come first."""
    row = _as_fields(given, "the tests")
    if row.get("ability") == "math":
        raise ValueError("it is a math problem")
    if isinstance(row.get("test"), Mapping) or _STREAMS.match(first_text(row, "test")):
        row["tests"] = row.pop("test")  # KodCode's style `online_judge` has pairs in the field of its pytest modules.
    for _ in range(_MAX_WRAPPERS):
        if row.keys() & {*OWN_FORMS, *ASSERT_FIELDS, "inputs"}:
            break
        # In LeetCodeDataset, `input_output` is only for people to read. Examples are the tests only if none is hidden.
        examples = () if any(nested(row, name).get("input") for name in CODECONTESTS_FIELDS) else ("examples",)
        name = next((name for name in (*WRAPPERS, "input_output", *examples) if name in row), None)
        if name is None:
            break
        given = decoded(row.pop(name), name)
        inner = _as_fields(given, name) if given else {}
        is_own = bool(inner.keys() & OWN_FORMS)  # An own form takes no field that it does not know.
        row = inner | ({key: row[key] for key in _OWN_SETTINGS if key in row} if is_own else row)
    return row


def _as_fields(value: Any, name: str) -> dict[str, Any]:
    value = decoded(value.tolist() if hasattr(value, "tolist") else value, name)
    if isinstance(value, Mapping):
        fields = present(value)
        if isinstance(fields.get("stdin"), list) and "stdout" in fields:
            return {"inputs": fields.pop("stdin"), "outputs": fields.pop("stdout"), **fields}
        if isinstance(fields.get("input"), list) and "output" in fields:
            return {"inputs": fields.pop("input"), "outputs": fields.pop("output"), "is_codecontests": True, **fields}
        return fields
    if isinstance(value, list) and value and all(isinstance(test, Mapping) for test in value):
        first = value[0]
        facts = {
            "fn_name": first.get("fn_name") or nested(first, "metadata").get("func_name"),
            "testtype": first.get("testtype"),
            **{name: _common_setting(value, name) for name in SETTINGS},
        }
        columns = {"inputs": [test["input"] for test in value], "outputs": [test["output"] for test in value]}
        return columns | present(facts)
    if isinstance(value, str | list):
        return {"asserts": value}
    raise ValueError(f"{name} should be an object, a list or Python source")


def _common_setting(tests: list[Mapping[str, Any]], name: str) -> Any:
    first, *others = (present({name: test.get(name)}).get(name) for test in tests)
    if any(other != first for other in others):
        raise ValueError(f"{name} differs between its tests, and has to be the same for all")
    return first


def _assert_tests(row: Mapping[str, Any], form: str, settings: dict[str, Any]) -> dict[str, Any]:
    asserts, defaults = row[form], dict[str, Any]()
    if form == "functional" or str(settings["entry_point"]).startswith("Solution()."):
        defaults["rules"] = "leetcode"
        if first_text(row, "prompt").lstrip().startswith(("import ", "from ")):  # LeetCodeDataset's is code.
            defaults["preamble"] = row["prompt"]
        asserts, settings["entry_point"] = _split_check(asserts, settings["entry_point"])
    elif "canonical_solution" in row and "prompt" in row:  # HumanEval's tests use the helpers in its prompt.
        defaults["preamble"] = row["prompt"]
    elif "test_info" in row:
        defaults["rules"] = "kodcode"
        # Some tests define the function that they test. As the entry point, it comes from the program instead.
        names = [first_text(info, "function_name") for info in objects(row["test_info"])]
        defined = set(re.findall(r"(?m)^def (\w+)\(", str(asserts)))
        settings["entry_point"] = settings["entry_point"] or next(filter(defined.__contains__, names), None)
    return {"asserts": asserts, **defaults, **settings}


def _split_check(source: Any, entry_point: str | None) -> tuple[Any, str | None]:
    """Makes a test of each assert in a `check` function that has nothing else, so that each has its own time limit."""
    lines = [line for line in source.split("\n") if line.strip()] if isinstance(source, str) else []
    call = _CHECK_CALL.fullmatch(lines[-1]) if lines else None
    body, name = lines[1 : -1 if call else None], entry_point or (call[1] if call else None)
    is_plain = all(line.startswith("    assert ") for line in body)
    if name and body and lines[0].strip() == "def check(candidate):" and is_plain:
        return [line.strip() for line in body], name
    return source, entry_point


def _pair_tests(row: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    inputs, outputs = row.get("inputs", []), row.get("outputs", [])
    suites = [nested(row, name) for name in CODECONTESTS_FIELDS if name in row]
    if suites and not inputs:
        inputs, outputs = ([text for suite in suites for text in suite.get(key, ())] for key in ("input", "output"))
    if len(inputs) != len(outputs):
        raise ValueError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    if not inputs:
        others = f", only: {shorten(', '.join(row), 200)}" if row and not (suites or "inputs" in row) else ""
        raise ValueError(f"it has no tests{others}. A task needs at least one test")
    name = settings["entry_point"] = settings["entry_point"] or nested(row, "metadata").get("func_name")
    if row.get("testtype") == "functional" and not name:
        raise ValueError("functional tests need the function's name, as fn_name")
    if name and row.get("testtype") != "stdin":
        return call_tests(inputs, outputs, row, settings)
    pairs = [{"input": _lines(given), "output": _lines(wanted)} for given, wanted in zip(inputs, outputs, strict=True)]
    # open-r1's problems are from Codeforces too, whose judge compares word by word.
    is_codecontests = bool(suites) or "is_codecontests" in row or "input_mode" in row
    return {"stdio": pairs, "rules": "codecontests" if is_codecontests else "apps", **_judging(row, pairs), **settings}


def _judging(row: Mapping[str, Any], pairs: list[dict[str, str]]) -> dict[str, Any]:
    """The settings of a standard-input problem that follow from its other fields and its statement."""
    statement = statements.read_statement(row)
    found: dict[str, Any] = {"time_limit": _seconds(row.get("time_limit"))}
    if "generated_checker" in row:
        found["checker"] = _FILE_CHECKER.format(source=row["generated_checker"])
    elif statements.allows_any_case(statement):
        found["checker"] = "any_case"
    if any(re.search(r"\d\.\d", pair["output"]) for pair in pairs):
        found["float_tolerance"] = max(statements.stated_tolerance(statement) or 0, _USUAL_TOLERANCE)
    if row.get("input_mode") == "file" or row.get("input_file") == "input.txt":
        found["preamble"] = _FILES_AS_STREAMS
    return found


def _seconds(limit: Any) -> float | None:
    """Reads a number, CodeContests' seconds and nanoseconds, or the last number of TACO's prose."""
    if isinstance(limit, Mapping):
        limit = (limit.get("seconds") or 0) + (limit.get("nanos") or 0) / 1e9
    elif isinstance(limit, str):
        numbers = _SECONDS.findall(limit[:200])
        limit = float(numbers[-1][0]) / (1000 if numbers[-1][1] else 1) if numbers else None
    return float(limit) if isinstance(limit, int | float) and 0 < limit <= 60 else None


def _lines(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        raise ValueError("a test's input or output is null")
    return "\n".join(with_long_integers(str, line) for line in (value if isinstance(value, list) else [value]))
