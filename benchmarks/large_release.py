"""Generates a release of any size, in upstream's format, with an answer to each problem."""

import base64
import json
import random
import zlib
from pathlib import Path
from typing import NamedTuple

_PROGRAM = "import sys\nprint(len(sys.stdin.buffer.read()))\n"
_NUMBERS_IN_A_TEST = (10, 100, 1000, 10_000, 30_000, 100_000, 200_000)
_LARGEST_SHARE = 0.05  # of all bytes, in the one largest problem


class _Piece(NamedTuple):
    text: bytes
    deflated: bytes  # complete in itself, so that pieces can be joined in any order


def _piece(text: bytes, flush: int = zlib.Z_FULL_FLUSH) -> _Piece:
    deflater = zlib.compressobj(1, wbits=-15)
    return _Piece(text, deflater.compress(text) + deflater.flush(flush))


def _test(given: str) -> dict[str, str]:
    return {"input": given, "output": f"{len(given)}\n", "testtype": "stdin"}


def _private_tests(tests: list[_Piece], last: str) -> str:
    """Joins pieces that are already compressed, since compressing gigabytes would take too long."""
    ending = json.dumps(_test(last)).encode() + b"]"
    length = 1 + sum(len(test.text) for test in tests) + len(ending)
    pieces = [
        _piece(b"\x80\x04X" + length.to_bytes(4, "little") + b"["),
        *tests,
        _piece(ending + b"\x94.", zlib.Z_FINISH),
    ]
    checksum = 1
    for piece in pieces:
        checksum = zlib.adler32(piece.text, checksum)
    stream = b"".join([b"\x78\x01", *(piece.deflated for piece in pieces), checksum.to_bytes(4, "big")])
    return base64.b64encode(stream).decode()


def generate(dataset: Path, samples: Path, problems: int, size: int) -> None:
    rng = random.Random(0)
    inputs = (" ".join(str(rng.randrange(10**9)) for _ in range(count)) + "\n" for count in _NUMBERS_IN_A_TEST * 3)
    pool = [_piece(json.dumps(_test(given)).encode() + b", ") for given in inputs]
    weights = [rng.expovariate(1) for _ in range(problems)]
    weights[problems // 2] = _LARGEST_SHARE * sum(weights)
    with dataset.open("w") as file:
        for number, weight in enumerate(weights):
            tests, wanted = [], (size - file.tell()) * weight / sum(weights[number:])
            while wanted > 0:
                tests.append(rng.choice(pool))
                wanted -= len(tests[-1].deflated) * 4 / 3
            row = {
                "question_id": f"generated_{number}",
                "question_content": "Print the length of the input. " * 50,
                "platform": "atcoder",
                "difficulty": ("easy", "medium", "hard")[number % 3],
                "contest_date": f"{2023 + number % 2}-{1 + number // 2 % 12:02}-01T00:00:00",
                "public_test_cases": json.dumps([_test("1\n")]),
                "private_test_cases": _private_tests(tests, f"{number}\n"),
            }
            print(json.dumps(row), file=file)
    samples.write_text(
        json.dumps([{"question_id": f"generated_{n}", "code_list": [_PROGRAM]} for n in range(problems)])
    )
