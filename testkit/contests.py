"""Small contest problems, in LiveCodeBench's rows and in our own."""

import base64
import json
import pickle
import secrets
import zlib

ADD = "a, b = map(int, input().split())\nprint(a + b)\n"
SUMS = (("1 2\n", "3\n"), ("5 5\n", "10\n"), ("-1 1\n", "0\n"))


def listed(pairs):
    return [{"input": given, "output": wanted} for given, wanted in pairs]


def wrapped(pickled):
    return base64.b64encode(zlib.compress(pickled, 1)).decode()


def lcb_row(question_id="abc1_a", public=SUMS[:1], private=SUMS[1:], method=None, **changes):
    """A LiveCodeBench row. Each is unique, so that tests share no cached verdicts."""
    return {
        "question_title": "Add",
        "question_content": f"Add two numbers {{a}} and {{b}}. {secrets.token_hex(4)}",
        "platform": "leetcode" if method else "atcoder",
        "question_id": question_id,
        "contest_id": "abc1",
        "contest_date": "2024-01-06T00:00:00",
        "starter_code": f"class Solution:\n    def {method}(self, a, b):\n        " if method else "",
        "difficulty": "easy",
        "public_test_cases": json.dumps(listed(public)),
        "private_test_cases": wrapped(pickle.dumps(json.dumps(listed(private)))),
        "metadata": json.dumps({"func_name": method} if method else {}),
        **changes,
    }


def stdio_row(task_id="add", tests=SUMS, **changes):
    return {"task_id": task_id, "statement": f"Add. {secrets.token_hex(4)}", "tests": listed(tests), **changes}


def contest_job(here, *rows_and_programs):
    """The arguments of a run, from pairs of a row and the programs to grade on it."""
    rows = [row for row, _ in rows_and_programs]
    taskset, key = ("livecodebench", "question_id") if "question_id" in rows[0] else ("stdio", "task_id")
    samples = [{"question_id": row[key], "code_list": list(programs)} for row, programs in rows_and_programs]
    return ["run", taskset, "--dataset", here.jsonl("tasks.jsonl", rows), "--samples", here.jsonl("s.json", samples)]
