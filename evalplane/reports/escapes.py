"""Keeps users' and models' text from becoming markup in Markdown, or a formula in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from evalplane.domain.text import printable

# An underscore inside a word is plain text. The last three would start a link or a list.
_MARKUP = re.compile(r"[\\`*\[\]<>|#~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]", re.IGNORECASE)
# Where the decimal mark is a comma, a spreadsheet starts a new cell at each semicolon.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[ "]{0,100}[-+=@\uff0d\uff0b\uff1d\uff20])|^(?=[ "]{100})""")


def markdown_text(text: str) -> str:
    """On one line, and fit for a table's cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def markdown_table(rows: Iterable[Sequence[str]]) -> list[str]:
    """The first row is the head."""
    head, *body = ([markdown_text(cell) for cell in row] for row in rows)
    return [f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body]]


def csv_lines(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """Numbers stay numbers. An apostrophe goes before text that would be taken for a formula."""
    line = io.StringIO()
    writer = csv.writer(line, lineterminator="\n")
    for row in rows:
        writer.writerow([_FORMULA.sub("'", printable(cell)) if isinstance(cell, str) else cell for cell in row])
        yield line.getvalue()
        line.seek(0)
        line.truncate()
