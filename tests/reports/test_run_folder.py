"""A run writes only into the folder that it locked, whatever happens to that folder's name."""

import errno
import fcntl
import os
import re
import shutil
import signal
import stat
from contextlib import contextmanager

import pytest

from evalplane.domain.errors import BadInput
from evalplane.reports.run_folder import RunFolder
from testkit.support import finish, start, wait_for

FILES = {"run.json", "traces.jsonl", "report.json", "run-inputs.jsonl", "samples.jsonl", "eval_results.json"}


@contextmanager
def paused_run(here, ended):
    """A run into out/ that stands still with trials left. How it ended is added to `ended`."""
    process = start(*here.slow_job(tasks=4, samples=8, seconds=0.05), "-c", 1, "-o", "out", "--json")
    try:
        wait_for(here.has_trials)
        os.kill(process.pid, signal.SIGSTOP)
        assert not (here.path / "out" / "report.json").exists()
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)
        ended.append(finish(process))


def assert_whole(here, folder, report):
    assert {path.name for path in (here.path / folder).iterdir()} == FILES
    assert here.read(f"{folder}/run.json")["run_id"] == here.read(f"{folder}/report.json")["run_id"] == report["run_id"]
    assert len({trial[:2] for trial in here.verdicts(folder)}) == len(here.verdicts(folder)) == report["trials"]


def test_a_folder_that_is_removed_and_made_again_belongs_to_the_second_run(cli, here):
    ended = []
    with paused_run(here, ended):
        shutil.rmtree("out")
        second = cli("run", "starter", "-o", "out", "--json")
    (first,) = ended
    assert (first.code, first.json["validity"], second.code) == (1, "valid", 0)
    assert_whole(here, "out", second.json)
    advice = re.search(r"out was removed during the run.* evalplane (.*) DIR\n", first.err)[1]
    assert cli(*advice.split(), "again").code == 0
    assert_whole(here, "again", first.json)


def test_a_folder_that_is_renamed_gets_the_rest_of_its_run(cli, here):
    ended = []
    with paused_run(here, ended):
        os.rename("out", "moved")
        second = cli("run", "starter", "-o", "out", "--json")
        assert "another evalplane command is writing" in cli("resume", "moved").err
    (first,) = ended
    assert (first.code, f"are in {here.path / 'moved'}" in first.err) == (1, True)
    assert_whole(here, "out", second.json)
    assert_whole(here, "moved", first.json)


def test_a_folder_that_is_emptied_stays_locked_and_is_filled_again(cli, here):
    ended = []
    with paused_run(here, ended):
        for path in (here.path / "out").iterdir():
            path.unlink()
        assert "another evalplane command is writing" in cli("run", "starter", "-o", "out").err
    assert ended[0].code == 0
    assert_whole(here, "out", ended[0].json)


def test_a_link_that_is_pointed_elsewhere_is_not_followed(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    link = tmp_path / "latest"
    link.symlink_to("first")
    with RunFolder(link).held() as folder:
        link.unlink()
        link.symlink_to("second")
        folder.write("report.json", ["{}"])
        assert folder.location() == tmp_path / "first"
    assert [os.listdir(tmp_path / name) for name in ("first", "second")] == [["report.json"], []]


def test_where_a_directory_cannot_be_locked_a_file_in_it_is(tmp_path, monkeypatch):
    """As on NFS, where flock(2) wants a descriptor that is open for writing."""
    flock = fcntl.flock

    def files_only(descriptor, operation):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", files_only)
    with RunFolder(tmp_path).held(), pytest.raises(BadInput, match="another evalplane"), RunFolder(tmp_path).held():
        pass
