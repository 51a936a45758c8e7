"""Finds the program in a reply to a task of which only the tests are known."""

import re
import textwrap

_END_OF_THOUGHT = re.compile(r"</(?:think|thinking|reasoning)>")
_PYTHON = ("", "python", "python3", "py")


def program_in(reply: str, wanted: str) -> str:
    """The last block of Python in which the pattern `wanted` is found, or else the last. So a closing example of
    use does not count. A reply without a fence is taken whole."""
    reply = _END_OF_THOUGHT.split(reply)[-1].replace("\r\n", "\n")
    blocks: list[tuple[str, list[str]]] = []
    is_open = False
    for line in reply.split("\n"):
        before, fence, after = line.partition("```")
        language = after.strip("` \t").lower()
        if is_open and fence and not language:
            blocks[-1][1].append(before)
            is_open = False
        elif is_open and not (fence and not before.strip() and language.isalnum()):
            blocks[-1][1].append(line)
        elif fence and (not before.strip() or language in _PYTHON[1:]):
            blocks.append((language, []))
            is_open = True
    if not blocks:
        return reply
    programs = [textwrap.dedent("\n".join(lines)) for language, lines in reversed(blocks) if language in _PYTHON]
    return next((one for one in programs if re.search(wanted, one, re.MULTILINE)), programs[0] if programs else "")
