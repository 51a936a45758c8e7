"""Follows a run to its successor, tells the user, and hands the run's folder over."""

from evalplane.app.backends import Backend
from evalplane.app.follow import load_run_taskset
from evalplane.app.graders import grader_notice
from evalplane.app.notices import notify
from evalplane.domain.agents import SOLVER
from evalplane.domain.runs import Manifest, Predecessor, Run
from evalplane.domain.text import counted, printable, shorten
from evalplane.reports.run_folder import CONFIG, INPUTS, REPORT, TRACES, RunFolder


def latest(backend: Backend, run: Run) -> Run:
    while run.successor:
        run = backend.run(run.successor)
    return run


def predecessor_in(folder: RunFolder, run: Run) -> str | None:
    """The id of the folder's run, if that is a predecessor of `run`."""
    saved = folder.saved()
    earlier = {(before.run_id, before.manifest_digest) for before in run.manifest.predecessors}
    return saved.run_id if saved and (saved.run_id, saved.manifest.digest) in earlier else None


def switch_to(run: Run, named_id: str, folder: RunFolder | None) -> None:
    """Switches from the run that the user named to `run`, which is the same run or its successor."""
    if run.id != named_id and run.manifest.predecessors:
        notify(printable(_explanation(run.id, run.manifest, run.manifest.predecessors[-1])))
    elif notice := grader_notice(run):
        notify(notice)
    if folder and (earlier := predecessor_in(folder, run)):
        _hand_over(folder, earlier, run)


def _hand_over(folder: RunFolder, earlier_id: str, run: Run) -> None:
    """Removes the old verdicts before `run.json` names the successor, so that a crash cannot attribute them to it."""
    upstream = [name for name in load_run_taskset(run).upstream_names if not folder.is_input(name, run.spec)]
    if folder.holds_trials:
        subfolder = f"run-{earlier_id}"
        folder.copy_to(subfolder, [CONFIG, INPUTS, TRACES, REPORT, *upstream])
        notify(f"the files of run {earlier_id} are now in {printable(str(folder.path / subfolder))}")
    folder.remove([REPORT, *upstream, TRACES])
    folder.write_config(run.id, run.spec, run.manifest, run.owner)


def _explanation(run_id: str, manifest: Manifest, before: Predecessor) -> str:
    changes = []
    if before.grader_digest != manifest.grader_digest:
        changes.append(f"the grader has changed ({before.grader_digest[:12]} -> {manifest.grader_digest[:12]})")
    for role, old in before.models.items():
        for field, value in manifest.models.get(role, old):
            if value != getattr(old, field):
                whose = "the model's" if role == SOLVER else f"the {role}'s"
                changes.append(f"{whose} {field} is now {_text(value)} and was {_text(getattr(old, field))}")
    causes = "; ".join(changes) or "the Python or the packages in the boxes have changed"
    sentences = [f"run {before.run_id} goes on as run {run_id}, since {causes}."]
    if before.answers_kept:
        sentences.append(f"It keeps {counted(before.answers_kept, 'answer')}, and grades all of them again.")
    if before.answers_redone:
        why = "cut off by the earlier default cap"
        if manifest.agents and manifest.agents.has_boxes:
            why = f"graded in an agent's box that is gone, or {why}"
        sentences.append(f"The model is asked again for {counted(before.answers_redone, 'trial')}, {why}.")
    return " ".join(sentences)


def _text(value: object) -> str:
    return "not set" if value is None else shorten(repr(value), 60)
