"""Finds a program in a reply, for a language other than Python. It goes by the fences, and parses no code."""

import re
from collections.abc import Iterator

from evalplane.domain.reasoning import split_reasoning
from evalplane.domain.runtimes import Language
from evalplane.domain.text import BOM

_FENCE = re.compile(r"[ \t]*+(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<tag>[\w+#.-]*+)[^`]*+")
_FENCE_AFTER_PROSE = re.compile(r"(?<!`)(?P<fence>```)(?P<tag>[\w+#.-]{1,40})[ \t]*$")
# A reply often ends with a short block that shows how to call the program, or that repeats one of its lines.
_MIN_SHARE_OF_LONGEST = 0.4


def extract_block(reply: str, language: Language) -> str:
    """The last sizeable block that names the language, or else that names none. A reply without fences is all code."""
    text = split_reasoning(reply.removeprefix(BOM).replace("\r\n", "\n"))[1]
    blocks = list(_fenced_blocks(text))
    if not blocks:
        return text
    names = {language.name, language.title.lower(), *language.aliases}
    found = [code for tag, code in blocks if tag in names] or [code for tag, code in blocks if not tag]
    longest = max(map(len, found), default=0)
    return next((code for code in reversed(found) if len(code) >= _MIN_SHARE_OF_LONGEST * longest), "")


def _fenced_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yields each block's tag and code. The last block may have been cut off."""
    fence, tag, lines = "", "", list[str]()
    for line in text.split("\n"):
        found = _FENCE.match(line)
        if not fence:
            found = _FENCE.fullmatch(line) or _FENCE_AFTER_PROSE.search(line)
            if found:
                fence, tag, lines = found["fence"], found["tag"].lower(), []
        elif found and found["fence"].startswith(fence):
            yield tag, "".join(lines)
            fence, tag, lines = fence if found["tag"] else "", found["tag"].lower(), []
        elif line.rstrip().endswith(fence):
            yield tag, "".join(lines) + line.rstrip().rstrip(fence[0]) + "\n"
            fence = ""
        else:
            lines.append(line + "\n")
    if fence:
        before = text.partition(fence)[0]
        # A lone fence after code, and not after a sentence, closes a block that the prompt had opened.
        closes = not tag and text.count(fence) == 1 and before.strip() and not before.rstrip().endswith((":", "."))
        yield tag, before if closes else "".join(lines)
