"""Finds the tasks with which a bundle's or a folder's answers can be graded here."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from evalplane.app import downloads
from evalplane.app.foreign_runs import is_proven_release, is_readable, plain_taskset, release_unchecked
from evalplane.app.settings import Settings
from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput, DamagedArtifact, EvalplaneError
from evalplane.domain.interface import Dataset, Taskset
from evalplane.domain.runs import Run
from evalplane.domain.text import shorten
from evalplane.domain.trials import StoredFile, Task
from evalplane.reports.bundles.run_from_files import RunFromFiles


def gradable_taskset(run: Run, name: str) -> Taskset:
    if taskset := plain_taskset(run):
        return taskset
    raise BadInput(
        f"{name} is a run of {shorten(run.manifest.taskset)}, whose tasks can name code, images, addresses or "
        "variables, so they are never run from a bundle or a folder. To finish it, repeat its `evalplane run` with "
        "your own copy of the taskset, and add -o DIR --continue."
    )


def find_tasks(
    filed: RunFromFiles, given: Path | None, settings: Settings, stack: ExitStack, *, prefers_release: bool = False
) -> Dataset:
    """From the user's `given` dataset, the files themselves, the release, or the path that a folder names. Whichever it
    is, they have the manifest's digests."""
    taskset, cache = gradable_taskset(filed.run, filed.name), downloads.open_cache(settings)
    if given:
        return _matching(filed, taskset.load(given, cache), str(given), BadInput)
    files = {digest for task in filed.tasks for digest in task.files}
    is_held = all(task.data is not None for task in filed.tasks) and len(filed.file_sizes(list(files))) == len(files)
    is_published = filed.run.manifest.dataset.version != "custom"
    if is_held and not (prefers_release and is_published and not is_proven_release(filed, taskset)):
        return _held(filed, stack)
    if not is_held and filed.run.folder and is_readable(named := filed.run.spec.dataset):
        with suppress(BadInput):
            return _matching(filed, taskset.load(named, cache), str(named), BadInput)
    cause = ""
    if is_published:
        try:
            release = taskset.load(None, cache)
        except EvalplaneError as error:
            cause = f" The release cannot be had: {error}"
        else:
            return _matching(filed, release, f"the published {release.info.version}", DamagedArtifact)
    if is_held:
        return _held(filed, stack)
    raise BadInput(f"{filed.name} does not hold its tasks' tests: give the dataset with --dataset PATH.{cause}")


def _held(filed: RunFromFiles, stack: ExitStack) -> Dataset:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalplane-tests-")))

    def unpacked(digests: tuple[str, ...]) -> Iterator[StoredFile]:
        for digest in digests:
            if not (path := scratch / digest).exists():
                with filed.open_file(digest) as file, path.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
            yield StoredFile(digest, path)

    tasks = {one.task_id: Task(one.task_id, one.data or b"", tuple(unpacked(one.files))) for one in filed.tasks}
    return Dataset(filed.run.manifest.dataset, tasks)


def _matching(filed: RunFromFiles, dataset: Dataset, source: str, error: type[EvalplaneError]) -> Dataset:
    for listed in filed.tasks:
        if (task := dataset.tasks.get(listed.task_id)) is None:
            raise error(f"{source} has no task {listed.task_id}, which {filed.name} has")
        if listed.digest not in ("", task.digest):
            raise error(f"task {listed.task_id} of {filed.name} is not the one in {source}")
    trials = filed.trials_per_task()
    tasks = {task_id: task for task_id, task in dataset.tasks.items() if task_id in trials}
    if json_digest(*((task.digest, trials[task.id]) for task in tasks.values())) != filed.run.manifest.trials_digest:
        raise error(f"the tasks of {filed.name} are not those in {source}")
    claimed, found = filed.run.manifest.dataset, dataset.info
    if found.version == claimed.version != "custom":
        if (found.digest, found.tasks) != (claimed.digest, claimed.tasks):  # A part must not pass for the whole.
            raise error(
                f"{filed.name} gives its release {claimed.tasks:,} tasks and the digest {claimed.digest[:12]}, "
                f"but {source} has {found.tasks:,} and {found.digest[:12]}"
            )
        if (doubt := release_unchecked(filed.run)) in filed.unchecked:
            filed.unchecked.remove(doubt)
    return Dataset(claimed, tasks)
