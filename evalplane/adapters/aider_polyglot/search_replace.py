"""SEARCH/REPLACE blocks: how Aider finds them in a reply, and how it matches them against a file."""

import difflib
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Fence = tuple[str, str]

_SEARCH, _DIVIDER, _REPLACE = map(re.compile, (r"<{5,9} SEARCH>?", r"={5,9}", r">{5,9} REPLACE"))
_SHELL_FENCE = re.compile(r"```(bash|sh|cmd|batch|powershell|ps1|zsh|fish|ksh|csh|tcsh)")
# It also matches without the dots, so that a run of blank lines is passed once and not from each of its lines.
_ELLIPSIS = re.compile(r"^\s*(\.\.\.\n)?", re.MULTILINE)
_BACKTICKS = "```"
_MAX_COMPARISONS = 250_000  # of lines, in the search for a hint


class MalformedReply(Exception):
    """The message tells the model what to correct."""


class EditBlock(NamedTuple):
    name: str
    search: str
    replace: str


def find_blocks(reply: str, fence: Fence, names: Sequence[str]) -> Iterator[EditBlock]:
    """`names` are the files that the model was shown."""
    lines = reply.splitlines(keepends=True)
    bare = [line.strip() for line in lines]

    def next_line(start: int, *patterns: re.Pattern[str]) -> int:
        for place in range(start, len(lines)):
            if any(pattern.fullmatch(bare[place]) for pattern in patterns):
                return place
        raise MalformedReply(f"{reply}\n^^^ `{'>>>>>>> REPLACE' if _REPLACE in patterns else '======='}` is missing.")

    place, name = 0, ""
    while place < len(lines):
        if _SHELL_FENCE.match(bare[place]) and not any(map(_SEARCH.fullmatch, bare[place + 1 : place + 3])):
            ends = (end for end in range(place + 1, len(lines)) if bare[end].startswith(_BACKTICKS))
            place = next(ends, len(lines))
        elif _SEARCH.fullmatch(bare[place]):
            is_new = any(map(_DIVIDER.fullmatch, bare[place + 1 : place + 2]))
            name = _file_name(lines[max(0, place - 3) : place], fence, () if is_new else names) or name
            if not name:
                advice = f"The file's name is missing. Put it on a line of its own, before the fence {fence[0]}"
                raise MalformedReply(f"{''.join(lines[: place + 1])}\n^^^ {advice}")
            middle = next_line(place + 1, _DIVIDER)
            end = next_line(middle + 1, _DIVIDER, _REPLACE)
            yield EditBlock(name, "".join(lines[place + 1 : middle]), "".join(lines[middle + 1 : end]))
            place = end
        place += 1


def _file_name(before: Sequence[str], fence: Fence, names: Sequence[str]) -> str:
    """Looks back across fences, and prefers what is or resembles one of `names`."""
    candidates = []
    for line in reversed(before):
        candidates.append(_name_in(line.strip(), fence))
        if not line.startswith((fence[0], _BACKTICKS)):
            break
    candidates = [candidate for candidate in candidates if candidate]
    ranked = (
        *(candidate for candidate in candidates if candidate in names),
        *(name for candidate in candidates for name in names if posixpath.basename(name) == candidate),
        *(name for candidate in candidates for name in difflib.get_close_matches(candidate, names, 1, 0.8)),
        *(candidate for candidate in candidates if "." in candidate),
        *candidates,
    )
    return ranked[0] if ranked else ""


def _name_in(line: str, fence: Fence) -> str:
    for opening in (fence[0], _BACKTICKS):
        if line.startswith(opening):
            rest = line.removeprefix(opening)
            return rest if "." in rest or "/" in rest else ""
    return "" if line == "..." else line.rstrip(":").lstrip("#").strip().strip("`").strip("*")


def apply_block(block: EditBlock, name: str, content: str, fence: Fence) -> str:
    """Returns the file's new content. It is empty if the block does not match, so no block can empty a file."""
    search, replace = (_unwrapped(text, name, fence) for text in (block.search, block.replace))
    if not search.strip():
        return content + replace
    content += "\n" if content and not content.endswith("\n") else ""
    lines, wanted, new = (text.splitlines(keepends=True) for text in (content, search, replace))
    result = _replace_exactly(lines, wanted, new) or _replace_indented(lines, wanted, new)
    if not result and len(wanted) > 2 and not wanted[0].strip():
        result = _replace_exactly(lines, wanted[1:], new) or _replace_indented(lines, wanted[1:], new)
    return result or _replace_around_ellipses(content, search, replace)


def _unwrapped(text: str, name: str, fence: Fence) -> str:
    """Drops the file's name and fences, which a model may repeat inside a section."""
    lines = text.splitlines()
    if lines and lines[0].strip().endswith(posixpath.basename(name)):
        del lines[0]
    if lines and lines[0].startswith(fence[0]) and lines[-1].startswith(fence[1]):
        lines = lines[1:-1]
    text = "\n".join(lines)
    return f"{text}\n" if text and not text.endswith("\n") else text


def _starts(lines: list[str], wanted: list[str]) -> Iterator[int]:
    for start in range(len(lines) - len(wanted) + 1):
        if lines[start] == wanted[0] and lines[start : start + len(wanted)] == wanted:
            yield start


def _replace_exactly(lines: list[str], wanted: list[str], new: list[str]) -> str:
    for start in _starts(lines, wanted):
        return "".join(lines[:start] + new + lines[start + len(wanted) :])
    return ""


def _replace_indented(lines: list[str], wanted: list[str], new: list[str]) -> str:
    """Matches lines that all lack the same indentation, and adds it to the new ones."""
    common = min(len(line) - len(line.lstrip()) for line in wanted + new if line.strip())
    wanted, new = ([line[common:] if line.strip() else line for line in part] for part in (wanted, new))
    for start in _starts([line.lstrip() for line in lines], [line.lstrip() for line in wanted]):
        end = start + len(wanted)
        pairs = zip(lines[start:end], wanted, strict=True)
        indents = {line[: len(line) - len(given)] for line, given in pairs if line.strip()}
        if len(indents) == 1:
            indent = indents.pop()
            return "".join(lines[:start] + [indent + line if line.strip() else line for line in new] + lines[end:])
    return ""


def _split_at_ellipses(text: str) -> list[str]:
    """Every second part is a line of `...`, with the white space before it."""
    parts, start = [], 0
    for match in _ELLIPSIS.finditer(text):
        if match[1]:
            parts += [text[start : match.start()], match[0]]
            start = match.end()
    return [*parts, text[start:]]


def _replace_around_ellipses(content: str, search: str, replace: str) -> str:
    """Lines of `...` in both sections divide a block into smaller ones, each of which must match once."""
    old_parts, new_parts = _split_at_ellipses(search), _split_at_ellipses(replace)
    if len(old_parts) == 1 or old_parts[1::2] != new_parts[1::2]:
        return ""
    for old, new in zip(old_parts[::2], new_parts[::2], strict=True):
        if old and content.count(old) != 1:
            return ""
        if old:
            content = content.replace(old, new)
        elif new:
            content += new if content.endswith("\n") else f"\n{new}"
    return content


def similar_lines(search: str, content: str) -> str:
    """The part of a file that a failed block most likely meant, or nothing."""
    wanted, lines = search.splitlines(), content.splitlines()
    if not 0 < len(wanted) <= len(lines) or len(wanted) * len(lines) > _MAX_COMPARISONS:
        return ""
    starts = range(len(lines) - len(wanted) + 1)
    ratios = [difflib.SequenceMatcher(None, wanted, lines[start : start + len(wanted)]).ratio() for start in starts]
    if max(ratios) < 0.6:
        return ""
    start = ratios.index(max(ratios))
    end = start + len(wanted)
    margin = 0 if (lines[start], lines[end - 1]) == (wanted[0], wanted[-1]) else 5
    return "\n".join(lines[max(0, start - margin) : end + margin])
