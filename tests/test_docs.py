"""The commands and configs in the docs work, and their links lead somewhere."""

import os
import pty
import re
import select
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from typer.main import get_command

from evalplane.app import downloads
from evalplane.cli.application import app
from evalplane.cli.flags import read_rubric
from evalplane.server.config import load_config
from testkit.agents import EXAMPLES, SOLVES, bash, harbor_task, in_turns
from testkit.contests import ADD, lcb_row, stdio_row
from testkit.support import DOUBLE, ROOT, launch, task_row, wait_for
from tests.manual import FENCED, FOR_A_SERVER, PAGES, blocks

COMMANDS = get_command(app)
# These go on until they are stopped. Each has flags that keep it to itself, and a sign that it is up.
LASTING = {
    "serve": (["--no-workers", "--port", "0"], b"evalplane is serving"),
    "view": (["--port", "0"], b"Open that link"),
    "play": ([], b"Your turn"),
}


def lines_of(page):
    return [line for block in blocks("sh", page) for line in block.splitlines() if not line.startswith("make ")]


def needs_more(line):
    return line.split()[1] in LASTING or "--sandbox container" in line


@pytest.fixture
def follow(cli, here, endpoint, monkeypatch):
    """Runs a page's commands. Small files stand in for the downloads and for those that it names."""
    tasks = [task_row(f"HumanEval/{number}") for number in (3, 10)]
    contest = here.jsonl("test6.jsonl", [lcb_row(contest_date="2025-02-01T00:00:00")])
    releases = {
        "HumanEvalPlus.jsonl.gz": here.jsonl("humaneval.jsonl", tasks),
        "MbppPlus.jsonl.gz": here.jsonl("mbpp.jsonl", [task_row("Mbpp/3")]),
    }
    here.jsonl("samples.jsonl", [{"task_id": task["task_id"], "solution": DOUBLE} for task in tasks])
    here.jsonl("generations.json", [{"question_id": "abc1_a", "code_list": [ADD]}])
    here.jsonl("problems.jsonl", [stdio_row(solution=ADD)])
    here.jsonl("answers.jsonl", [{"task_id": "add", "solution": ADD}])
    harbor_task(here.path / "terminal-bench-2/hello")
    (here.path / "examples").symlink_to(EXAMPLES)
    monkeypatch.setattr(downloads, "fetch", lambda _, download: releases.get(download.name, contest))
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    plain, agent = endpoint.answer, in_turns(bash(SOLVES))
    endpoint.answer = lambda seen: agent(seen) if "answer.txt" in str(seen.body) else plain(seen)

    def run(lines):
        stand_ins = {"URL": endpoint.url, "http://localhost:8000/v1": endpoint.url}
        for line in lines:
            program, *words = (stand_ins.get(word, word) for word in shlex.split(line, comments=True))
            assert program == "evalplane", line
            if words[0] in LASTING:
                start_and_interrupt(words)
                continue
            done = cli(*words)
            assert done.code == 0, (line, done)
            if words[:2] == ["token", "create"]:
                stand_ins["ID"] = done.out.strip()

    return run


def start_and_interrupt(words):
    (flags, sign), (ours, theirs), said = LASTING[words[0]], pty.openpty(), bytearray()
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
        os.close(ours), os.close(theirs)
    assert sign in said, said.decode()
    assert process.returncode in (0, 130), said.decode()


WALKS = [page for page in PAGES if lines_of(page) and page not in FOR_A_SERVER]
ONLY_IN_FULL = ("harbor.md", "livecodebench.md", "play.md", "security.md", "stdio.md")


@pytest.mark.parametrize("page", [one for one in WALKS if one.name not in ONLY_IN_FULL], ids=lambda page: page.name)
def test_commands(follow, page):
    follow(line for line in lines_of(page) if not needs_more(line))


@pytest.mark.long
@pytest.mark.parametrize(
    "page",
    [one for one in WALKS if one.name in ONLY_IN_FULL or any(map(needs_more, lines_of(one)))],
    ids=lambda page: page.name,
)
def test_commands_in_full(follow, page, request, uncovered):
    if "--sandbox container" in "".join(lines_of(page)):
        request.getfixturevalue("podman")
    follow(lines_of(page))


def test_the_first_commands_name_targets_and_a_dry_make_installs_nothing(cli, here):
    for name in ("Makefile", "pyproject.toml", "requirements.lock"):
        shutil.copy(ROOT / name, here.path)
    first = [shlex.split(line, comments=True) for line in blocks("sh", PAGES[0])[0].splitlines()]
    demo, test, _ = (
        subprocess.check_output([*words, "--dry-run", "--no-print-directory"], text=True).splitlines()[-1].split()
        for words in [*first, ["make", "test-all"]]
    )
    assert (cli(*demo[1:]).code, "pytest" in test, (here.path / ".venv").exists()) == (0, True, False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_cannot_be_run_here_parse(page):
    for _, block in FENCED.findall(page.read_text()):
        for line in re.findall(r"(?m)(?:^|\$\(|=\S+ | -- |api )evalplane ([^)>\n]+)", block):
            command, words = COMMANDS, shlex.split(line, comments=True)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("evalplane", words)


@pytest.mark.parametrize("block", blocks("toml"), ids=lambda block: block[:20])
def test_configs(cli, here, block):
    (here.path / "given.toml").write_text(block)
    if block.startswith("# server.toml"):
        config, defaults = load_config(here.path / "given.toml"), load_config(None)
        assert config.model_copy(update={"tasksets": None, "endpoints": ()}) == defaults
    elif block.startswith("# rubric.toml"):
        assert read_rubric(Path("given.toml"))["criteria"]
    else:
        assert cli("run", "@", "given.toml", "--dry-run").code == 0


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def flags_of(command):
    own = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        path = page.parent / target
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), (target, anchor)
    ours = re.sub(r"(?s:```bash\n.*?```)|.*\b(curl|api) .*", "", page.read_text())
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", ours)) - flags_of(COMMANDS) - {"--help"} == set()


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    names = [page.relative_to(index.parent) for page in PAGES[1:] if page != index]
    assert [name for name in names if f"({name})" not in index.read_text()] == []


@pytest.mark.parametrize("name", ["", "run", "resume", "regrade", "validate"])
def test_help_in_sections_leaves_nothing_out(command, name):
    shown = set(re.findall(r"[\w-]+", command(*name.split(), "--help").out))
    assert (
        flags_of(COMMANDS.commands[name]) - {"words", "name", "taskset"} if name else set(COMMANDS.commands)
    ) <= shown
