"""The commands and configs in the docs work, and their links lead somewhere."""

import re
import shlex

import pytest
from typer.main import get_command

from evalplane.cli.agent_config import read_rubric
from evalplane.cli.commands import app
from evalplane.server.config import load_config
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize(
    "block", [block for block in blocks("sh") if block.startswith("evalplane")], ids=lambda block: block[:40]
)
def test_commands(cli, block):
    for line in block.splitlines():
        assert cli(*shlex.split(line, comments=True)[1:]).code == 0


@pytest.mark.parametrize("block", blocks("toml"), ids=lambda block: block[:20])
def test_configs(cli, here, block):
    (here.path / "given.toml").write_text(block)
    if block.startswith("# server.toml"):
        config, defaults = load_config(here.path / "given.toml"), load_config(None)
        assert config.model_copy(update={"tasksets": None, "endpoints": ()}) == defaults
    elif block.startswith("# rubric.toml"):
        assert read_rubric("given.toml")["criteria"]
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
    ours = re.sub(r"```bash\n.*?```", "", page.read_text(), flags=re.DOTALL)
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", ours)) - flags_of(get_command(app)) - {"--help"} == set()
