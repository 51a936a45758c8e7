"""Joins the shards of a run into the folder that the whole run would have written."""

from collections.abc import Sequence
from pathlib import Path

from evalplane.app import run_names
from evalplane.app.follow import Follower
from evalplane.domain.report import Report
from evalplane.reports.merged_run import MergedRun
from evalplane.reports.run_folder import CONFIG, RunFolder


def merge(names: Sequence[str], output: Path) -> Report:
    """Needs no store for folders and bundles, and runs none of their code."""
    with run_names.open_runs([shard for name in names for shard in _shards_in(name)], None) as shards:
        merged = MergedRun(shards)
        with RunFolder(output.absolute()).held() as folder:
            run_names.check_writable_for(folder, merged.run)
            return Follower(merged, folder).conclude()


def _shards_in(name: str) -> list[str]:
    """The run folders in a folder that is no run's, or else the name itself."""
    inside = [] if run_names.named_files(name) else sorted(Path(name).glob(f"*/{CONFIG}"))
    return [str(config.parent) for config in inside] or [name]
