"""The taskset `livecodebench`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from evalplane.adapters.livecodebench import eval_all, releases
from evalplane.adapters.livecodebench.grader import OWN_REWARD, LeaderboardGrader
from evalplane.adapters.livecodebench.rows import PRIVATE, read_row
from evalplane.domain.errors import BadInput
from evalplane.domain.interface import Cache, Dataset, Download, Grader
from evalplane.domain.report import Note, Report
from evalplane.domain.runs import Run
from evalplane.domain.text import counted
from evalplane.domain.trials import Task, TrialRecord
from evalplane.grading.contest.extraction import Extractor
from evalplane.grading.contest.grader import REWARD
from evalplane.grading.contest.index import load_dataset
from evalplane.grading.contest.notes import FLOAT_NOTES, OWN_RULES_NOTES
from evalplane.grading.contest.options import ContestOptions
from evalplane.grading.contest.problems import ContestProblem
from evalplane.grading.contest.rules import ERRATA, RULES
from evalplane.grading.contest.taskset import ContestTaskset


def _check_release(name: str) -> str:
    releases.release_files(name)
    return name


class ReleaseOptions(ContestOptions):
    release: Annotated[str, AfterValidator(_check_release)] | None = None


class LiveCodeBenchByOwnRules(ContestTaskset[ReleaseOptions]):
    name = "livecodebench"
    rules = RULES
    upstream_names: Sequence[str] = (eval_all.NAME,)

    @property
    def downloads(self) -> Sequence[Download]:
        return releases.release_files(self._options.release or releases.LATEST)

    def load(self, path: Path | None, cache: Cache) -> Dataset:
        if path is None:
            paths = [cache.fetch(download) for download in self.downloads]
        else:
            paths = self._files_in(path) if os.path.isdir(path) else [path]
        dataset = load_dataset(self.name, paths, read_row, cache, releases.identify_release)
        release, version = self._options.release, dataset.info.version
        if release and version != releases.identify_release([download.sha256 for download in self.downloads]):
            cache.notify(f"{path} is not {release} as published. It is graded as it is, and labelled {version}.")
        return dataset

    def _files_in(self, folder: Path) -> list[Path]:
        """The release's files, or without --release those that are there."""
        paths = []
        for download in self.downloads:
            found = [path for suffix in ("", ".gz") if os.path.lexists(path := folder / (download.name + suffix))]
            if self._options.release and not found:
                raise BadInput(f"{folder} has no {download.name}, which is part of {self._options.release}")
            paths += found[:1]
        if not paths:
            names = ", ".join(download.name for download in self.downloads)
            raise BadInput(f"{folder} has none of {names}. For a file with another name, give the file itself.")
        return paths

    def _caveats(self, problems: Sequence[ContestProblem]) -> tuple[list[str], list[Note]]:
        qualifiers, notes = [], []
        bare = [problem.task_id for problem in problems if PRIVATE not in dict(problem.suites)]
        if bare:
            share = "" if len(bare) == len(problems) else f" for {counted(len(bare), 'task')}"
            qualifiers.append(f"public tests only{share}")
            text = "without private tests, so that a wrong answer may pass"
            notes.append(Note(kind="no_private_tests", text=text, tasks=bare))
        for kind, (text, names) in ERRATA.items():
            listed = [problem.task_id for problem in problems if problem.task_id in names or problem.title in names]
            if listed:
                notes.append(Note(kind=kind, text=text, tasks=listed))
        return qualifiers, notes

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        return {} if report.pending else {eval_all.NAME: eval_all.eval_all(records(), task)}


class LiveCodeBench(LiveCodeBenchByOwnRules):
    rewards: Sequence[str] = (OWN_REWARD, REWARD)
    extractor = Extractor(follows_leaderboard=True)
    trial_notes = FLOAT_NOTES | OWN_RULES_NOTES

    def grader(self, task: Task) -> Grader:
        return LeaderboardGrader(ContestProblem.from_task(task), self.rules, self._options.float_tolerance)

    def by_own_rules(self) -> LiveCodeBenchByOwnRules:
        return LiveCodeBenchByOwnRules(self._options)


LIVECODEBENCH = LiveCodeBench(ReleaseOptions())
