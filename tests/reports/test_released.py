"""What a release wrote must open in every later one. Add a folder for each new format, and change none."""

import json

import pytest

from evalplane.domain.report import Report
from evalplane.reports.run_folder import RunFolder, TraceLine
from testkit.support import ROOT


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/released").iterdir()), ids=lambda folder: folder.name)
def test_a_released_run_folder_opens_with_the_same_manifest_digest(folder):
    report = Report.from_bytes((folder / "report.json").read_bytes())
    assert RunFolder(folder).saved().manifest.digest == report.manifest_digest
    for line in (folder / "traces.jsonl").read_text().splitlines():
        assert TraceLine.from_bytes(line).answer.code == json.loads(line)["answer"]["code"]
