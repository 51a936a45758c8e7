import codecs
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.domain import user_files
from evalplane.domain.errors import BadInput
from evalplane.domain.user_files import read_rows

SAVED_AS = {
    "plain": lambda rows, text: text.encode(),
    "no last newline": lambda rows, text: text.rstrip("\n").encode(),
    "bom and crlf": lambda rows, text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "blank lines": lambda rows, text: ("\n \n" + text.replace("\n", "\n\t\n")).encode(),
    "gzip": lambda rows, text: gzip.compress(text.encode()),
    "utf-16": lambda rows, text: text.encode("utf-16"),
    "array": lambda rows, text: json.dumps(rows).encode(),
    "indented array": lambda rows, text: json.dumps(rows, indent=2).encode(),
    "indented objects": lambda rows, text: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
}
fields = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
tables = st.lists(st.dictionaries(st.text(), fields | st.lists(fields), max_size=3), max_size=4)


@given(tables, st.sampled_from(sorted(SAVED_AS)), st.integers(2, 50))
def test_every_way_of_saving_gives_the_same_rows_at_any_block_size(tmp_path_factory, rows, form, block):
    path = tmp_path_factory.getbasetemp() / "rows"
    path.write_bytes(SAVED_AS[form](rows, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(user_files, "_BLOCK", block)
        assert [row.fields for row in read_rows(path)] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": "cut\n{"a": 2}\n', "line 3: not valid JSON: the line ends inside a string"),
        (b'{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: not valid JSON"),
        (b'{"a": 1}\n{"a": "cut', "line 2: not valid JSON: Unterminated string"),
        (b"{'a': 1}\n", "line 1: not valid JSON"),
        (b'{"a": 1}\n7\n', "line 2: expected a JSON object"),
        (b'{"a": 1}\n{"a": "caf\xe9"}\n', "line 2: not UTF-8"),
        (b'[{"a": 1},\n{"a": 2}', "line 2: the JSON array is not closed"),
        (b'[{"a": 1}\n{"a": 2}]', "line 2: not valid JSON: expected ','"),
        (b'[{"a": 1}]\nmore', "line 2: text follows"),
        (b'{"a": ' + b"[" * 200_000, "line 1: the JSON is nested too deeply"),
        (b'{"a": ' + b"9" * 5000 + b"}", "line 1: a number has more than"),
        (gzip.compress(b'{"a": 1}\n' * 99)[:-9], "gzip data is damaged"),
        ('{"a": 1}'.encode("utf-16")[:-1], "not valid UTF-16"),
    ],
    ids=range(13),
)
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match=message) as error:
        list(read_rows(tmp_path / "rows.jsonl"))
    assert "rows.jsonl" in str(error.value)


def test_a_row_that_never_ends_is_refused_at_the_limit(tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(b'{"a": "') + gzip.compress(b"x" * (1 << 20)) * 900)
    with pytest.raises(BadInput, match="line 1: a row is over the limit of 64 MiB"):
        list(read_rows(tmp_path / "bomb"))


def test_a_file_past_its_limit_is_refused(tmp_path):
    (tmp_path / "big").write_bytes(gzip.compress(b" " * 5000))
    with pytest.raises(BadInput, match="larger than the limit of 4 KiB"):
        user_files.read_text(tmp_path / "big", 4096)
