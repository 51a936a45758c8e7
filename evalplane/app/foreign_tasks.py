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
    taskset = plain_taskset(run)
    if taskset:
        return taskset
    raise BadInput(
        f"{name} is a run of {shorten(run.manifest.taskset)}, whose tasks can name code, images, addresses or "
        "variables, so they are never run from a bundle or a folder. To finish it, repeat its `evalplane run` with "
        "your own copy of the taskset, and add -o DIR --continue."
    )


def find_tasks(
    file_run: RunFromFiles, given: Path | None, settings: Settings, stack: ExitStack, *, prefers_release: bool = False
) -> Dataset:
    """Loads the tasks from the `given` dataset, the run's own files, the published release, or the path that a folder
    names. Whatever their source, they must match the manifest's digests."""
    taskset, cache = gradable_taskset(file_run.run, file_run.name), downloads.open_cache(settings)
    if given:
        return _matching(file_run, taskset.load(given, cache), str(given), BadInput)
    files = {digest for task in file_run.tasks for digest in task.files}
    is_held = all(task.data is not None for task in file_run.tasks) and len(file_run.file_sizes(list(files))) == len(
        files
    )
    is_published = file_run.run.manifest.dataset.version != "custom"
    if is_held and not (prefers_release and is_published and not is_proven_release(file_run, taskset)):
        return _held(file_run, stack)
    if not is_held and file_run.run.folder and is_readable(named := file_run.run.spec.dataset):
        with suppress(BadInput):
            return _matching(file_run, taskset.load(named, cache), str(named), BadInput)
    cause = ""
    if is_published:
        try:
            release = taskset.load(None, cache)
        except EvalplaneError as error:
            cause = f" The release cannot be had: {error}"
        else:
            return _matching(file_run, release, f"the published {release.info.version}", DamagedArtifact)
    if is_held:
        return _held(file_run, stack)
    raise BadInput(f"{file_run.name} does not hold its tasks' tests: give the dataset with --dataset PATH.{cause}")


def _held(file_run: RunFromFiles, stack: ExitStack) -> Dataset:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalplane-tests-")))

    def unpacked(digests: tuple[str, ...]) -> Iterator[StoredFile]:
        for digest in digests:
            path = scratch / digest
            if not path.exists():
                with file_run.open_file(digest) as file, path.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
            yield StoredFile(digest, path)

    tasks = {
        listed.task_id: Task(listed.task_id, listed.data or b"", tuple(unpacked(listed.files)))
        for listed in file_run.tasks
    }
    return Dataset(file_run.run.manifest.dataset, tasks)


def _matching(file_run: RunFromFiles, dataset: Dataset, source: str, error: type[EvalplaneError]) -> Dataset:
    for listed in file_run.tasks:
        task = dataset.tasks.get(listed.task_id)
        if task is None:
            raise error(f"{source} has no task {listed.task_id}, which {file_run.name} has")
        if listed.digest not in ("", task.digest):
            raise error(f"task {listed.task_id} of {file_run.name} is not the one in {source}")
    trials = file_run.trials_per_task()
    tasks = {task_id: task for task_id, task in dataset.tasks.items() if task_id in trials}
    if json_digest(*((task.digest, trials[task.id]) for task in tasks.values())) != file_run.run.manifest.trials_digest:
        raise error(f"the tasks of {file_run.name} are not those in {source}")
    claimed, found = file_run.run.manifest.dataset, dataset.info
    if found.version == claimed.version != "custom":
        if (found.digest, found.tasks) != (claimed.digest, claimed.tasks):  # A subset must not pass as the release.
            raise error(
                f"{file_run.name} gives its release {claimed.tasks:,} tasks and the digest {claimed.digest[:12]}, "
                f"but {source} has {found.tasks:,} and {found.digest[:12]}"
            )
        doubt = release_unchecked(file_run.run)
        if doubt in file_run.unchecked:
            file_run.unchecked.remove(doubt)
    return Dataset(claimed, tasks)
