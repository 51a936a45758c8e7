"""Opens a bundle, or a run folder without its store. Neither is trusted."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evalplane.app.graders import has_other_grader
from evalplane.app.notices import notify
from evalplane.app.settings import Settings
from evalplane.domain.base import canonical_json
from evalplane.domain.datasets import Description
from evalplane.domain.errors import BadInput, DamagedArtifact
from evalplane.domain.runs import Run
from evalplane.domain.text import shorten
from evalplane.grading.registry import load_taskset, taskset_names
from evalplane.grading.taskset import Taskset
from evalplane.reports.bundles.bundle import Bundle
from evalplane.reports.bundles.folders import FolderRun
from evalplane.reports.bundles.run_from_files import RunFromFiles
from evalplane.reports.run_folder import RunFolder, read_saved_run


def audited(where: Path | RunFolder, name: str, stack: ExitStack, settings: Settings) -> RunFromFiles:
    """Opens the run and records every finding that `verify` would report, without refusing it for any."""
    file_run: RunFromFiles
    if isinstance(where, RunFolder):
        file_run = FolderRun(where, read_saved_run(where, name), name)
    else:
        file_run = Bundle(where, name, stack, settings.unpack_limit)
    file_run.audit(has_other_grader)
    if file_run.is_counted:
        _check_against_taskset(file_run)
    return file_run


def sound(file_run: RunFromFiles) -> RunFromFiles:
    """Refuses a run whose rows were changed. A wrong figure only gets a warning, since all figures are recomputed."""
    findings = list(file_run.findings.found)
    harm = [finding for finding in findings if finding.kind not in ("claim", "figure")]
    if harm:
        raise DamagedArtifact(f"{file_run.name} does not verify: {harm[0]}. `evalplane verify` says more.")
    claims = [finding for finding in findings if finding.kind == "claim"]
    if claims:
        file_run.mark_damaged(str(claims[0]))
    if findings:
        notify(f"warning: {file_run.name} does not verify: {(claims or findings)[0]}")
    return file_run


def plain_taskset(run: Run) -> Taskset[Any] | None:
    """The run's taskset, if it is installed here and declares that a stranger's tasks are safe to grade."""
    name = run.manifest.taskset
    if name not in taskset_names() or not load_taskset(name).has_plain_tasks:
        return None
    release = {key: value for key, value in run.spec.options.items() if key == "release"}
    return load_taskset(name, run.manifest.options | release)


def is_proven_release(file_run: RunFromFiles, taskset: Taskset[Any]) -> bool:
    """Whether the digests alone prove that the run's tasks are the published ones."""
    dataset = file_run.run.manifest.dataset
    is_whole = bool(file_run.tasks[0].digest) and not file_run.run.manifest.subset
    return is_whole and dataset.digest in taskset.release_digests.values()


def release_unchecked(run: Run) -> str:
    release = f"{run.manifest.taskset} {run.manifest.dataset.version}"
    return f"its tasks are not compared with the published {shorten(release)}"


def is_readable(path: Path | None) -> bool:
    """Whether it is a regular file or a folder. An untrusted path must not lead to a pipe or a device."""
    return path is not None and (os.path.isfile(path) or os.path.isdir(path))


def _check_against_taskset(file_run: RunFromFiles) -> None:
    manifest = file_run.run.manifest
    try:
        taskset = plain_taskset(file_run.run)
    except BadInput as error:
        file_run.note("claim", file_run.manifest_file, f"options: {error}")
        return
    if taskset is None:
        file_run.unchecked.append("its tasks, groups and notes are not checked by their taskset, which is never loaded")
        return
    if taskset.uses_only_warm_boxes and (manifest.agents or manifest.solver.agent):
        file_run.note("format", file_run.manifest_file, f"names agents, which a run of {manifest.taskset} never has")
    # An earlier grader may have given fewer rewards, but not another headline.
    first = -len(manifest.rewards) if file_run.is_from_other_version else 0
    if manifest.rewards != tuple(taskset.reward_names)[first:]:
        file_run.note("claim", file_run.manifest_file, f"rewards should be {', '.join(taskset.reward_names)}")
    known = taskset.release_digests
    if manifest.dataset.version == "custom" and manifest.dataset.digest in known.values():
        file_run.note("claim", file_run.manifest_file, "dataset.digest is that of a release, which custom data is not")
    if manifest.dataset.version != "custom" and not is_proven_release(file_run, taskset):
        if known.get(manifest.dataset.version) not in (None, manifest.dataset.digest):
            file_run.note("claim", file_run.manifest_file, f"dataset.digest is not that of {manifest.dataset.version}")
        file_run.unchecked.append(release_unchecked(file_run.run))
    if any(task.data is None for task in file_run.tasks):
        file_run.unchecked.append("it names its tasks and does not hold them, so their groups and notes are as it says")
        return
    try:
        # No digest in the manifest covers the ids, and comparisons pair by them.
        renamed = [task.task_id for task in file_run.tasks if _stored_id(task.data or b"") != task.task_id]
        described = taskset.describe(file_run.task(task.task_id) for task in file_run.tasks)
    except (ValueError, TypeError, KeyError, RecursionError):
        file_run.note("task", file_run.tasks_file, f"these are not tasks of {manifest.taskset}")
        return
    if renamed:
        file_run.note("task", file_run.tasks_file, f"{renamed[0]} holds another task")
    if _serialize(described) == _serialize(file_run.description):
        return
    if file_run.is_from_other_version and _has_same_facts(file_run.description, described):
        file_run.unchecked.append("its notes are in the words of the version that graded it")
    else:
        file_run.note(
            "figure", file_run.tasks_file, "the report's groups, qualifiers or notes are not those of these tasks"
        )
        file_run.description = described


def _stored_id(data: bytes) -> object:
    stored = json.loads(data)
    return stored["task_id"] if "task_id" in stored else stored["id"]


def _has_same_facts(stored: Description, described: Description) -> bool:
    """Whether the groups match and no qualifier is missing. Notes are not compared, since they change with the
    grader."""
    has_groups = canonical_json(stored.groups) == canonical_json(described.groups)
    return has_groups and set(described.qualifiers) <= set(stored.qualifiers)


def _serialize(description: Description) -> bytes:
    return canonical_json({**vars(description), "notes": [note.model_dump() for note in description.notes]})
