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
_MAIN = re.compile(r"\b[mM]ain ?\(")
_USAGE = re.compile(r"^(\$ |chmod |\./)", re.MULTILINE)
_NOT_THE_PROGRAM = frozenset({"text", "txt", "plaintext", "input", "output", "console", "python", "py", "python3"})
_COMMENT = re.compile(r"[ \t]*+(//|#|\*|--)")


def extract_block(reply: str, language: Language) -> str:
    """The last sizeable block that names the language, or else that names none. A reply without fences is all code."""
    text = split_reasoning(reply.removeprefix(BOM).replace("\r\n", "\n"))[1]
    blocks = list(_fenced_blocks(text))
    if not blocks:
        return text
    names = {language.name, language.title.lower(), *language.aliases}
    named = [code for tag, code in blocks if tag in names or tag.rstrip("0123456789") in names]
    untagged = [code for tag, code in blocks if not tag]
    found = named or untagged or [code for tag, code in blocks if tag not in _NOT_THE_PROGRAM]
    found = [code for code in found if not _USAGE.search(code)] or found
    found = [code for code in found if _MAIN.search(code)] or found
    longest = max(map(len, found), default=0)
    return next((code for code in reversed(found) if len(code) >= _MIN_SHARE_OF_LONGEST * longest), "")


def _fenced_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yields each block's tag and code. The last block may have been cut off."""
    fence, tag, lines, quotes = "", "", list[str](), 0
    for line in text.split("\n"):
        # Documentation in a program may hold fences of its own.
        is_documentation = _COMMENT.match(line) or (fence and tag in ("julia", "jl") and quotes % 2)
        found = _FENCE.match(line)
        quotes = quotes + line.count('"""') if fence else 0
        if is_documentation and (fence or line.lstrip().startswith("//")):
            lines.append(line + "\n")
        elif not fence:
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
