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
    """Escapes text for Markdown, on one line so that it fits in a table cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def markdown_table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Returns the lines of a table whose header is the first row."""
    head, *body = ([markdown_text(cell) for cell in row] for row in rows)
    return [f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body]]


def csv_lines(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """Yields CSV lines, with an apostrophe before text that would be read as a formula. Numbers are unchanged."""
    line = io.StringIO()
    writer = csv.writer(line, lineterminator="\n")
    for row in rows:
        writer.writerow([_FORMULA.sub("'", printable(cell)) if isinstance(cell, str) else cell for cell in row])
        yield line.getvalue()
        line.seek(0)
        line.truncate()
