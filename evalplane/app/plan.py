"""Checks what the user asked for, and freezes it into a manifest. Bad input ends here, before any work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from evalplane.app import agent_plan, downloads
from evalplane.app.answer_spool import SpooledAnswers, answers_digest, check_trial_count, spool_answers
from evalplane.app.batch_ids import result_files
from evalplane.app.endpoints import check_needs_no_model
from evalplane.app.notices import notify
from evalplane.app.settings import Settings
from evalplane.app.tier_choice import check_languages, choose_tier, inspect_runtime
from evalplane.domain.agents import JUDGE, PERSON, SOLVER
from evalplane.domain.audits import AUDIT_OPTION
from evalplane.domain.base import json_digest
from evalplane.domain.calls import CallHistory
from evalplane.domain.datasets import Cache, Dataset
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.limits import Limits
from evalplane.domain.models import Generation
from evalplane.domain.runs import (
    NO_RUNTIME,
    Manifest,
    Origin,
    Plan,
    PlannedTask,
    Run,
    RunSpec,
    RuntimeInfo,
    Shard,
    SolverSpec,
)
from evalplane.domain.runtimes import Runtime
from evalplane.domain.stop_rules import MAX_DRAWS, StopRule
from evalplane.domain.text import counted
from evalplane.domain.trials import Answer, StoredFile, Task
from evalplane.grading.registry import taskset_to_plan
from evalplane.grading.taskset import Taskset

_DEFAULT_K = (1, 10, 100)


class StoredAnswers(NamedTuple):
    """Another run's tasks and answers, as the input of a new run."""

    run: Run
    dataset: Dataset
    answers: dict[str, list[Answer | None]]  # None for a trial that never got one
    described_by: Run  # the run itself, or the source of a regrade that does not say what gave its answers
    calls: CallHistory


def plan_here(spec: RunSpec, settings: Settings, stored: StoredAnswers | None = None, *, is_dry: bool = False) -> Plan:
    """Plans a run with the Python of this machine's boxes. A dry run needs no container engine."""

    def runtime(declared: Runtime) -> RuntimeInfo:
        try:
            return inspect_runtime(choose_tier(spec, settings), settings, spec.python, declared)
        except StopRun as error:
            if not is_dry:
                raise
            notify(f"a real run would be refused: {error}")
            return inspect_runtime("namespace", settings, spec.python, declared)

    plan = plan_run(spec, settings, runtime, stored, is_dry=is_dry)
    if plan.manifest.models and (spec.engine != "local" or spec.ray_address) and not is_dry:
        check_languages(plan.manifest.tier, settings, plan.manifest.runtime.declared)
    return plan


def plan_run(
    spec: RunSpec,
    settings: Settings,
    runtime: Callable[[Runtime], RuntimeInfo],
    stored: StoredAnswers | None = None,
    *,
    is_dry: bool = False,
) -> Plan:
    """Validates `spec`, whose endpoint must already be resolved, and builds its plan.

    `runtime` is called last, since it may have to install a Python. `stored` holds the answers that `spec.answers_from`
    names.
    """
    cache = downloads.open_cache(settings)
    taskset = taskset_to_plan(spec, cache)
    is_plain = taskset.uses_only_warm_boxes
    agent_plan.check_settings(spec, taskset)
    if is_dry and not (is_plain or spec.samples or spec.model or spec.solver or spec.answers_from):
        spec = spec.model_copy(update={"solver": "nop"})
    limits = Limits(**dict(taskset.resolve_limits(spec.limits)))  # Marks every limit as set.
    spec = spec.model_copy(update={"limits": limits, "generation": _with_upstream_prompt(spec, taskset, cache)})
    if not (spec.grade or (is_plain and spec.model)):
        raise BadInput("--no-grade needs -m MODEL, and a taskset with no agent or judge")
    if spec.until and (spec.shard or not spec.grade):
        raise BadInput("a run that stops early needs all its verdicts, so it takes neither --shard nor --no-grade")
    is_audit = AUDIT_OPTION in spec.options
    if is_audit and (spec.model or spec.solver or spec.until):
        raise BadInput("an audit has its own programs, and takes no model, solver or rule for stopping early")
    samples = spec.samples if is_audit else _samples_path(spec, taskset)
    batch_files = result_files(samples) if samples and not is_audit else []
    taskset.samples = None if batch_files else samples
    if samples and not batch_files:
        check_needs_no_model(spec, allows_generation=False)
    taskset.prepare_cache(cache)
    if stored and not _names_a_dataset(spec, stored.run.spec):
        whole = stored.dataset
    else:
        whole = taskset.load_tasks(spec.dataset, cache)
    batch = None
    if batch_files:
        from evalplane.app.batch_results import BatchResults  # The gateway's readers are slow to import.

        batch = BatchResults(batch_files, spec, taskset, whole)
        whole = batch.narrowed(whole)
    dataset = _selected(spec, taskset, whole)
    dataset, needs = (dataset, {}) if is_plain else agent_plan.runnable(spec, taskset, dataset)
    if stored:
        tasks, solver = _from_run(spec, taskset, dataset, stored)
    elif is_audit:
        from evalplane.app.audit_plan import audit_answers  # Other runs need none of it.

        chosen_tasks = Dataset(dataset.info, {task.id: task for task, _ in _unanswered(spec, dataset)})
        given = spool_answers(audit_answers(taskset, whole, chosen_tasks, samples, settings))
        tasks = _with_answers(spec, dataset, given, "the audit")
        solver = SolverSpec(kind="samples", answers_digest=answers_digest(tasks))
    elif batch:
        given = spool_answers(batch.answers(dataset))
        tasks = _with_answers(spec, dataset, given, str(samples))
        sanitize = spec.sanitize is not False and taskset.grades_code
        solver = SolverSpec(kind="samples", answers_digest=answers_digest(tasks), sanitize=sanitize, model=batch.model)
    elif samples:
        read = taskset.read_samples(samples, whole, sanitize=bool(spec.sanitize))
        given = spool_answers(sample for sample in read if sample.task_id in dataset.tasks)
        if not given:
            is_filtered = len(dataset.tasks) < len(whole.tasks)
            scope = " for the tasks that pass the filters" if is_filtered else ""
            raise BadInput(f"{samples}: holds no samples{scope}")
        tasks = _with_answers(spec, dataset, given, str(samples))
        solver = SolverSpec(kind="samples", answers_digest=answers_digest(tasks), sanitize=bool(spec.sanitize))
    else:
        tasks, repeats = _unanswered(spec, dataset), spec.repeats or 1
        for task, _ in tasks if spec.solver == "reference" else ():
            if not taskset.has_reference(task):
                raise BadInput(f"--solver reference: {task.id} has no reference solution")
        name = PERSON if spec.played else spec.model
        model = taskset.model_spec(name, spec.generation, repeats) if name else None
        if model:
            taskset.check_prompt(tasks[0].task)
        agent = agent_plan.solver_agent(spec, settings, taskset) if taskset.has_agent else None
        sanitize = bool(model) and spec.sanitize is not False and taskset.grades_code
        solver = SolverSpec(
            kind="person" if spec.played else spec.solver or "model", model=model, sanitize=sanitize, agent=agent
        )
    k = _values_of_k(spec, tasks)
    tasks, shard = take_shard(tasks, spec.shard)
    if shard and solver.answers_digest:
        solver = solver.model_copy(update={"answers_digest": answers_digest(tasks)})
    chosen = [needs[task.id] for task, _ in tasks if not is_plain]
    manifest = Manifest(
        taskset=taskset.name,
        options=taskset.recorded_options(),
        dataset=dataset.info,
        tasks=len(tasks),
        trials=sum(len(answers) for _, answers in tasks),
        trials_digest=_trials_digest(tasks),
        solver=solver,
        grader_digest=taskset.grader_digest,
        rewards=tuple(taskset.reward_names),
        k=k,
        tier=choose_tier(spec, settings),
        runtime=runtime(taskset.runtime) if spec.grade else NO_RUNTIME,
        limits=spec.limits,
        cache=spec.cache and is_plain and spec.grade,
        shard=shard,
        grades=spec.grade,
        agents=None if is_plain else agent_plan.agent_plan(spec, settings, taskset, chosen, is_dry=is_dry),
        until=spec.until,
    )
    if spec.until:
        _check_stop_rule(spec.until, manifest, tasks)
    if manifest.agents and manifest.agents.agent_runtime:
        runtime(manifest.agents.agent_runtime)  # Installs it, so that a failure is reported before the run.
    calls = batch.calls() if batch else None
    if stored and (solver.model or (solver.origin and solver.origin.kind == "samples")):
        calls = _inherited_calls(stored)
    return Plan(spec, manifest, tasks, calls=calls)


def tasks_to_ask(spec: RunSpec, taskset: Taskset[Any], cache: Cache) -> list[PlannedTask]:
    """The tasks of a model's run, before it is split into shards."""
    dataset = _selected(spec, taskset, taskset.load_tasks(spec.dataset, cache))
    return _unanswered(spec, dataset)


def _unanswered(spec: RunSpec, dataset: Dataset) -> list[PlannedTask]:
    ids, repeats = _chosen(spec, dataset, list(dataset.tasks)), spec.repeats or 1
    check_trial_count(len(ids) * repeats)
    return [PlannedTask(dataset.tasks[task_id], [None] * repeats) for task_id in ids]


def take_shard(tasks: list[PlannedTask], wanted: str | None) -> tuple[list[PlannedTask], Shard | None]:
    """Deals the tasks out in turn, so that a dataset that is sorted by difficulty gives shards of equal work."""
    if not wanted:
        return tasks, None
    index, count = map(int, wanted.split("/"))
    if count > len(tasks):
        raise BadInput(f"--shard {wanted}: the run has only {counted(len(tasks), 'task')}. Use fewer shards.")
    return tasks[index::count], Shard(index=index, count=count, trials_digest=_trials_digest(tasks))


def _trials_digest(tasks: Sequence[PlannedTask]) -> str:
    return json_digest(*((task.digest, len(answers)) for task, answers in tasks))


def _with_upstream_prompt(spec: RunSpec, taskset: Taskset[Any], cache: Cache) -> Generation:
    """Puts the text itself into the run's config, so that resuming it needs no download."""
    given = spec.generation
    template = given.template or "{prompt}"
    if not any(f"{{prompt{field}}}" in template for field in ("", *(f".{name}" for name in taskset.prompt_fields))):
        raise BadInput(f"the template should contain {{prompt}}, where the task of {taskset.name} goes")
    if not given.upstream_prompt:
        return given
    if given.template or given.system is not None:
        raise BadInput("--upstream-prompt sets the system message and the template, so give neither of them")
    try:
        found = taskset.upstream_prompt(given.preset, cache)
    except StopRun as error:
        command = f"evalplane fetch {taskset.name} --upstream-prompt [--dataset COPY]"
        raise StopRun(f"{error} For a prompt's file, the command is: {command}") from None
    if found is None:
        raise BadInput(f"{taskset.name} has no upstream prompt for --preset {given.preset}")
    system = None if given.preset == "base" else found.system or ""
    return given.model_copy(update={"system": system, "template": found.template, "upstream_prompt": False})


def _check_stop_rule(rule: StopRule, manifest: Manifest, tasks: Sequence[PlannedTask]) -> None:
    samples, baseline = len(tasks[0].answers), rule.baseline_rewards
    if manifest.trials > MAX_DRAWS:
        raise BadInput(f"a run that stops early may plan up to {MAX_DRAWS:,} trials")
    if any(len(answers) != samples for _, answers in tasks):
        fewest = min(len(answers) for _, answers in tasks)
        raise BadInput(f"a run that stops early needs as many samples of every task: give -r {fewest}")
    if baseline is None:
        if rule.baseline:
            raise BadInput("until.baseline should hold the baseline's rewards, which evalplane's client fills in")
        return
    if baseline.dataset_digest != manifest.dataset.digest:
        raise BadInput(f"the baseline, run {baseline.run_id}, has other data than this run")
    if baseline.grader_digest != manifest.grader_digest:
        raise BadInput(f"the baseline has another grader. Update it with: evalplane regrade {baseline.run_id}")
    for task, _ in tasks:
        known = len(baseline.by_task.get(task.id, "").split())
        if known < samples:
            raise BadInput(
                f"each trial is paired with one of the baseline's, and run {baseline.run_id} has "
                f"{counted(known, 'trial')} of {task.id}, where this run would have {samples}"
            )


def _names_a_dataset(spec: RunSpec, earlier: RunSpec) -> bool:
    names = ("release", "git", "split", "subset")
    changed = (spec.options.get(name) not in (None, earlier.options.get(name)) for name in names)
    return bool(spec.dataset) or any(changed)


def _selected(spec: RunSpec, taskset: Taskset[Any], whole: Dataset) -> Dataset:
    dataset = taskset.select_tasks(whole, notify)
    for task_id in spec.tasks:
        if task_id in whole.tasks and task_id not in dataset.tasks:
            raise BadInput(f"--task: {task_id} does not pass the filters")
    return dataset


def _samples_path(spec: RunSpec, taskset: Taskset[Any]) -> Path | None:
    sources = {"--samples": spec.samples, "-m": spec.model, "--solver": spec.solver, "answers_from": spec.answers_from}
    sources |= {"play": PERSON if spec.played else None}
    given = [name for name, value in sources.items() if value]
    if spec.solver and spec.sanitize:
        given.append("--sanitize")
    if len(given) > 1:
        raise BadInput(f"{given[0]} and {given[1]} do not go together: give one or the other")
    if not (given or taskset.bundled_samples):
        raise BadInput(f"nothing to grade for {spec.taskset}: give --samples FILE, -m MODEL or --solver reference")
    return spec.samples if given else taskset.bundled_samples


def _from_run(
    spec: RunSpec, taskset: Taskset[Any], dataset: Dataset, stored: StoredAnswers
) -> tuple[list[PlannedTask], SolverSpec]:
    """Plans a regrade. A trial with no answer stays in, without a verdict, since dropping it could raise the score."""
    run = stored.run
    if taskset.name != run.manifest.taskset:
        raise BadInput(f"run {run.id} holds answers for {run.manifest.taskset}, and not for {spec.taskset}")
    if run.manifest.solver.kind == "person":
        raise BadInput(f"run {run.id} was played by a person, and its answer is not graded as a model's")
    if not stored.answers.keys() & dataset.tasks.keys():
        raise BadInput(f"{spec.dataset or 'the release'} has none of the tasks of run {run.id}")
    sanitize, is_outdated = spec.sanitize, taskset.grader_digest != run.manifest.grader_digest

    if sanitize is not None and not taskset.grades_code:
        raise BadInput(f"--sanitize does not apply to {taskset.name}")

    def again(task_id: str, answer: Answer | None) -> Answer | None:
        if answer and answer.unfinished and answer.text is not None and (is_outdated or sanitize is not None):
            answer = answer.model_copy(update={"unfinished": False})  # Only the extraction had failed.
        if answer is None or answer.unfinished:
            return None
        if sanitize is not None:
            return taskset.with_code(dataset.tasks[task_id], answer, sanitize=sanitize)
        if is_outdated:  # So that the score is the one that this version gives to these replies.
            return taskset.with_new_code(dataset.tasks[task_id], answer, sanitize=run.manifest.solver.sanitize)
        return answer

    known = (task_id for task_id in stored.answers if task_id in dataset.tasks)
    given = spool_answers((task_id, again(task_id, answer)) for task_id in known for answer in stored.answers[task_id])
    tasks = [
        PlannedTask(_with_artifacts(task, stored.answers[task.id]), answers)
        for task, answers in _with_answers(spec, dataset, given, f"run {run.id}")
    ]
    first = stored.described_by.manifest.solver
    return tasks, SolverSpec(
        kind="run",
        answers_digest=answers_digest(tasks),
        sanitize=run.manifest.solver.sanitize if sanitize is None else sanitize,
        run_id=run.id,
        run_manifest_digest=run.manifest.digest,
        model=first.model,
        agent=first.agent,
        origin=_origin(stored.described_by),
    )


def _origin(run: Run) -> Origin | None:
    solver = run.manifest.solver
    if solver.kind == "run":
        return solver.origin
    roles = {role: model for role, model in run.manifest.models.items() if role not in (SOLVER, JUDGE)}
    return Origin(run_id=run.id, kind=solver.kind, roles=roles)


def _inherited_calls(stored: StoredAnswers) -> CallHistory:
    """The source run's calls without the judge's, which belong to the earlier verdicts."""
    return stored.calls._replace(rows=lambda: (call for call in stored.calls.rows() if call.role != JUDGE))


def _with_artifacts(task: Task, answers: Sequence[Answer | None]) -> Task:
    """Adds the answers' files to the task, so that they are kept as long as the new run is."""
    digests = {digest for answer in answers if answer for digest in answer.files.values()}
    digests -= {file.digest for file in task.files}
    if not digests:
        return task
    return replace(task, files=(*task.files, *(StoredFile(digest, None) for digest in sorted(digests))))


def _with_answers(
    spec: RunSpec, dataset: Dataset, answers: Mapping[str, SpooledAnswers], source: str
) -> list[PlannedTask]:
    tasks = []
    for task_id in _chosen(spec, dataset, [task_id for task_id in dataset.tasks if task_id in answers]):
        count = len(answers.get(task_id, ()))
        if count < (spec.repeats or 1):
            wanted = f", fewer than -r {spec.repeats}" if spec.repeats else ""
            raise BadInput(f"{source}: {task_id} has {counted(count, 'sample')}{wanted}")
        answers[task_id].keep_first(spec.repeats or count)
        tasks.append(PlannedTask(dataset.tasks[task_id], answers[task_id]))
    return tasks


def _chosen(spec: RunSpec, dataset: Dataset, available: list[str]) -> list[str]:
    for task_id in spec.tasks:
        if task_id not in dataset.tasks:
            raise BadInput(f"--task: unknown task id {task_id!r}. The dataset's ids look like {available[0]}.")
    named = set(spec.tasks)
    if spec.num_tasks and spec.num_tasks < len(named):
        raise BadInput(f"-n {spec.num_tasks} would leave out some of the {len(named)} tasks that are named")
    return ([task_id for task_id in dataset.tasks if task_id in named] or available)[: spec.num_tasks]


def _values_of_k(spec: RunSpec, tasks: Sequence[PlannedTask]) -> tuple[int, ...]:
    task, answers = min(tasks, key=lambda planned: len(planned.answers))
    if spec.k and max(spec.k) > len(answers):
        raise BadInput(
            f"-k {max(spec.k)} is above the samples per task: {task.id} has {counted(len(answers), 'sample')}"
        )
    return tuple(sorted(set(spec.k))) or tuple(k for k in _DEFAULT_K if k <= len(answers))
