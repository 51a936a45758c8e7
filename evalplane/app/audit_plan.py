"""Plans an audit: finds what needs no box, such as duplicates, and gives each task the programs to try."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalplane.app import downloads
from evalplane.app.notices import notify
from evalplane.app.settings import Settings
from evalplane.domain.datasets import Cache, Dataset, Sample
from evalplane.domain.errors import EvalplaneError
from evalplane.domain.text import shorten
from evalplane.domain.trials import Answer, Task
from evalplane.grading.audit import copies
from evalplane.grading.audit.findings import AuditFinding
from evalplane.grading.audit.grader import AuditInput
from evalplane.grading.audit.taskset import AuditedTaskset
from evalplane.grading.packed.taskset import ImportedTaskset
from evalplane.grading.prompts import as_messages, as_text
from evalplane.grading.registry import load_taskset
from evalplane.grading.taskset import Taskset

# Whether each is downloaded for an audit. LiveCodeBench takes gigabytes, so it is used only once it is in the cache.
_USUAL_BENCHMARKS = {"humaneval+": True, "mbpp+": True, "bigcodebench": True, "livecodebench": False}
_MAX_STATEMENT_LENGTH = 50_000


def audit_answers(
    audit: Taskset[Any], whole: Dataset, dataset: Dataset, rollouts: Path | None, settings: Settings
) -> Iterator[Sample]:
    """Yields one answer for each task, whose state is its `AuditInput`. It also settles `audit.options.against`."""
    assert isinstance(audit, AuditedTaskset)
    taskset = audit.audited
    authored = taskset.authored if isinstance(taskset, ImportedTaskset) else taskset
    statements = {task_id: _statement(taskset, task) for task_id, task in dataset.tasks.items()}
    defects = {task_id: authored.find_defect(task) for task_id, task in dataset.tasks.items()}
    # A row without tests is dropped anyway, so a later copy that has tests is no duplicate.
    usable = ((task_id, statement) for task_id, statement in statements.items() if not defects[task_id])
    findings = _find_copies(audit, copies.fingerprint(usable), settings)
    answers: dict[str, list[Answer]] = defaultdict(list)
    for task_id, answer in taskset.read_samples(rollouts, whole, sanitize=True) if rollouts else ():
        answers[task_id].append(answer)
    for task_id, task in dataset.tasks.items():
        defect, references = defects[task_id], authored.all_references(task)[: audit.options.references]
        if defect:
            findings[task_id].append(AuditFinding("no_tests", defect))
        elif authored.lacks_tests(task):
            findings[task_id].append(AuditFinding("incomplete_tests", ""))
        given = AuditInput(
            statement=statements[task_id][:_MAX_STATEMENT_LENGTH],
            references=tuple(references),
            has_reference_hook=not references and taskset.has_reference(task),
            findings=tuple(findings[task_id]),
            rollouts=tuple(answers[task_id]),
        )
        state = given.model_dump(mode="json", exclude_defaults=True) or {"statement": ""}
        yield Sample(task_id, Answer(text=None, code=references[0] if references else "", state=state))


def _statement(taskset: Taskset[Any], task: Task) -> str:
    """What a model is asked. The default `statement` has all of a task's fields, its tests among them."""
    own = taskset.authored if isinstance(taskset, ImportedTaskset) else taskset
    if own.overrides("statement") or not own.overrides("prompt"):
        return own.statement(task)
    return as_text(as_messages(own.prompt(own.parse_task(task))))


def _find_copies(
    audit: AuditedTaskset, fingerprints: copies.Fingerprints, settings: Settings
) -> dict[str, list[AuditFinding]]:
    findings: dict[str, list[AuditFinding]] = defaultdict(list)
    for task_id, earlier, similarity in copies.find_duplicates(fingerprints):
        findings[task_id].append(AuditFinding("duplicate", f"its statement is {similarity:.0%} that of {earlier}"))
    benchmarks = dict(_load_benchmarks(audit, settings))
    for name, benchmark in benchmarks.items():
        for task_id, other, share in copies.find_copies(fingerprints, benchmark):
            findings[task_id].append(AuditFinding("benchmark_copy", f"it overlaps {share:.0%} with {other} of {name}"))
    audit.options = audit.options.model_copy(update={"against": tuple(benchmarks)})
    return findings


def _load_benchmarks(audit: AuditedTaskset, settings: Settings) -> Iterator[tuple[str, copies.Fingerprints]]:
    """A benchmark that the user named has to load. One of the usual ones is left out, with a notice, if it does not."""
    cache = downloads.open_cache(settings)
    if audit.options.against is not None:
        yield from ((name, _fingerprints(name, cache)) for name in audit.options.against)
        return
    missing, is_reachable = [], not settings.offline
    for name in (name for name in _USUAL_BENCHMARKS if name != audit.name):
        may_download = is_reachable and _USUAL_BENCHMARKS[name]
        try:
            own = downloads.open_cache(settings.model_copy(update={"offline": not may_download}))
            yield name, _fingerprints(name, own)
        except EvalplaneError as error:
            missing.append(name)
            if may_download:  # The other downloads would wait and fail in the same way.
                is_reachable = False
                notify(f"could not load {name}: {shorten(str(error), 200)}")
    if missing:
        notify(
            f"not looking for copies of {', '.join(missing)}. To do so, first run: evalplane fetch {' '.join(missing)}"
        )


def _fingerprints(name: str, cache: Cache) -> copies.Fingerprints:
    benchmark = load_taskset(name)
    tasks = benchmark.load_tasks(None, cache).tasks
    return copies.fingerprint((task_id, _statement(benchmark, task)) for task_id, task in tasks.items())
