"""The README and docs/, and their blocks of code."""

import re

from testkit.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Their examples need a server with workers, and so run in tests/isolated/test_service.py.
FOR_A_SERVER = [ROOT / "docs/how-to/service.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(language, *pages):
    return [block for page in pages or PAGES for tag, block in FENCED.findall(page.read_text()) if tag == language]
