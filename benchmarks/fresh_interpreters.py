"""The baseline: a judge that starts one interpreter for each test, with no sandbox and no store.

It runs models' code on the host. So it is given only the published generations, and drops root if it has it.
"""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from evalplane.grading.contest.comparison import LeaderboardComparison
from evalplane.grading.contest.grader import LIVECODEBENCH_RULES
from evalplane.sandbox.host import usable_cores

_CALL = """
import json as _json, sys as _sys
_target = Solution().{method} if "Solution" in globals() else {method}
_result = _target(*map(_json.loads, _sys.stdin))
print("\\n" + _json.dumps(_result))
"""
_SECONDS = 6
_NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def grade(rows: list[dict[str, Any]], codes: dict[str, str], scratch: Path) -> tuple[float, int]:
    """Returns the seconds taken, and the number of programs that passed."""
    python = Programs(Settings()).box_python().mounts["/runtime"] / "bin" / "python"

    def passes(row: dict[str, Any]) -> bool:
        method = json.loads(row["metadata"]).get("func_name")
        path = scratch / f"{row['question_id']}.py"
        path.write_text(
            "\n".join(
                [LIVECODEBENCH_RULES.preamble, codes[row["question_id"]], _CALL.format(method=method) if method else ""]
            )
        )
        for test in json.loads(row["public_test_cases"]):
            try:
                given = {"input": test["input"].encode(), "timeout": _SECONDS, "cwd": scratch, "env": {}, **_NOBODY}
                printed = subprocess.run([python, "-I", path], capture_output=True, check=True, **given).stdout
            except subprocess.SubprocessError:
                return False
            if method:
                if json.loads(printed.splitlines()[-1]) != json.loads(test["output"]):
                    return False
            elif LeaderboardComparison(0).compare_output(printed, test["output"].encode()):
                return False
        return True

    started = time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as threads:
        passed = sum(threads.map(passes, rows))
    return time.perf_counter() - started, passed
