"""The files of `livecodebench/code_generation_lite`, the names of its releases, and its known flaws."""

import re
from collections.abc import Sequence

from evalplane.grading import Download

REVISION = "0fe84c3912ea0c4d4a78037083943e8f0c4dd505"
LATEST = "release_v6"

_SHA256 = {
    "test.jsonl": "2bd02b38beb48e8c46b5b9987095d999ff38cd8efc255ea5d58974317c48f63f",
    "test2.jsonl": "095df7c5daf15f882c51a9deb84085cff1e073495a5dbcf95015a564d485f3a3",
    "test3.jsonl": "28ed26cc83363ce3f1fe2d5fad9f8393077beb1907b167a31bd3b32f80801b79",
    "test4.jsonl": "d711138ddaebfcf5f8ec6a4283ee677298c0f5c5d374a235af92aaf0584510da",
    "test5.jsonl": "7f77571c2a6df0c2a72a3277650309f67e01e0008e18117e624633df53f81214",
    "test6.jsonl": "bb4c364f71921c4495a6ad15abe1a927350b720009f4933e2e71f8af0f6fd1f5",
}
_FOLDER = f"https://huggingface.co/datasets/livecodebench/code_generation_lite/resolve/{REVISION}"
# The six files have 4.5 GB together.
FILES = [Download(f"{_FOLDER}/{name}", sha256, max_bytes=5 << 30) for name, sha256 in _SHA256.items()]
# Maps each kind of flaw to its description and its tasks. LeetCode tasks are listed by title.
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


def release_files(release: str) -> Sequence[Download]:
    """Follows upstream's names: release_v3 is the first three files, v3 is the third, and v2_v3 is a range."""
    name = LATEST if release == "release_latest" else release
    match = re.fullmatch(r"(?:(release)_|v(\d)_)?v(\d)", name)
    if match:
        first, last = 1 if match[1] else int(match[2] or match[3]), int(match[3])
        if 1 <= first <= last <= len(FILES):
            return FILES[first - 1 : last]
    raise ValueError(
        f"should be release_v1 to {LATEST} (all problems up to then), v1 to v{len(FILES)} (those that one release "
        "added) or a range such as v4_v6"
    )


def identify_release(digests: Sequence[str | None]) -> str:
    pinned = [file.sha256 for file in FILES]
    if digests[0] not in pinned:
        return "custom"
    first = pinned.index(digests[0]) + 1
    last = first + len(digests) - 1
    if list(digests) != pinned[first - 1 : last]:
        return "custom"
    return f"release_v{last}" if first == 1 else f"v{first}" if first == last else f"v{first}_v{last}"
