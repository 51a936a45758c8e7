"""The README and docs/, and a reader who follows their examples.

docs/how-to/development.md says what each kind of code block means.
"""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from testkit.support import ROOT, launch, wait_for

INDEX = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Its examples need workers, and so Ray. tests/isolated/test_service.py follows it.
FOR_WORKERS = ROOT / "docs/how-to/service.md"
DEFAULT_SERVER = "http://127.0.0.1:8740"
# Commands that last until they are stopped: their extra flags, and what they print once they are up.
INTERACTIVE = {"view": (["--port", "0"], b"Open that link"), "play": ([], b"Your turn")}

FENCED = re.compile(r"(?:`([\w/.-]+\.\w+)`:\n\n)?^ *```([^\n]*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    file: str | None  # The name that the page tells the reader to save it under.


def read_blocks(page):
    blocks = []
    for name, language, text in FENCED.findall(page.read_text()):
        comment = re.match(r"# ([\w/.-]+\.\w+)\n", text)
        is_content = language not in ("sh", "bash", "text diagram")
        blocks.append(Block(language, text, (name or (comment and comment[1])) if is_content else None))
    return blocks


class Reader:
    """Does what a page says, in the current folder.

    `stand_ins` replace the page's placeholders. `serve(flags)` starts a server and returns its URL.
    """

    def __init__(self, command, monkeypatch, capsys, stand_ins, serve=None):
        self._command, self._monkeypatch, self._capsys, self._serve = command, monkeypatch, capsys, serve
        self._stand_ins = dict(stand_ins)
        self._globals = {"__name__": "__main__"}
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        monkeypatch.syspath_prepend(Path.cwd())

    def follow(self, page):
        output = ""
        for block in read_blocks(page):
            if block.file:
                Path(block.file).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file).write_text(block.text)
            elif block.language == "sh":
                output = self._run_shell(block.text)
            elif block.language == "python":
                output = self._run_python(block.text)
            elif block.language == "text":
                assert shows(output, block.text), f"the page has:\n{block.text}\nbut the output is:\n{output}"

    def _fill_in(self, text):
        for placeholder, value in self._stand_ins.items():
            text = re.sub(rf"(?<![\w-]){re.escape(placeholder)}(?!\w)", value, text)
        assert DEFAULT_SERVER not in text, "the page uses a server that it did not start"
        return text

    def _run_python(self, source):
        self._capsys.readouterr()
        exec(self._fill_in(source), self._globals)
        return self._capsys.readouterr().out

    def _run_shell(self, script):
        """Plain evalplane commands run in this process, which is quicker. The first other line hands over to bash."""
        lines, output = script.splitlines(), ""
        while lines and re.match(r"evalplane [^$|<>]*$", lines[0]):
            output += self._run_command(shlex.split(self._fill_in(lines.pop(0)), comments=True)[1:])
        return output + self._run_bash("\n".join(lines)) if lines else output

    def _run_command(self, words):
        if words[0] == "serve":
            self._stand_ins[DEFAULT_SERVER] = self._serve(words[1:])
            return ""
        if words[0] in INTERACTIVE:
            return start_and_interrupt(words)
        done = self._command(*words)
        assert done.code == 0, (words, done)
        if words[:2] == ["token", "create"]:
            self._stand_ins["ID"] = done.out.strip()
        return done.out

    def _run_bash(self, script):
        script = f"{self._fill_in(script)}\nenv -0 > .exported"
        done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done
        for name, value in re.findall(r"(?:^|\0)(EVALPLANE_\w+)=([^\0]*)", Path(".exported").read_text()):
            self._monkeypatch.setenv(name, value)
        return done.stdout


def shows(output, expected):
    """Whether these whole lines are in the output. Three dots match anything."""
    pattern = ".*".join(re.escape(part) for part in re.split(r"\.\.\.\n?", expected.rstrip("\n")))
    return re.search(f"^{pattern}$", output, re.DOTALL | re.MULTILINE) is not None


def start_and_interrupt(words):
    flags, sign = INTERACTIVE[words[0]]
    ours, theirs = pty.openpty()
    said = bytearray()
    process = launch([*words, *flags], {**os.environ, "TERM": "xterm"}, stdin=theirs, stdout=theirs, stderr=theirs)

    def has_ended():
        while select.select([ours], [], [], 0)[0]:
            said.extend(os.read(ours, 1 << 16))
        return process.poll() is not None

    try:
        wait_for(lambda: has_ended() or sign in said)
        process.send_signal(signal.SIGINT)
        wait_for(has_ended)
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert sign in said, said.decode()
    assert process.returncode in (0, 130), said.decode()
    return said.decode()
