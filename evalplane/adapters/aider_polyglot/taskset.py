"""The taskset `aider-polyglot`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from evalplane.adapters.aider_polyglot import exercises, prompts, results
from evalplane.adapters.aider_polyglot.edits import EditFormat
from evalplane.adapters.aider_polyglot.exercises import TRACKS, Exercise, Track, read_exercises
from evalplane.adapters.aider_polyglot.runners import linter, run_tests, runner
from evalplane.adapters.aider_polyglot.solver import (
    AiderSolver,
    Tries,
    first_message,
    format_program,
    parse_program,
    run_tests_once,
)
from evalplane.grading import (
    BOM,
    BUILDS_VERSION,
    MIB,
    Answer,
    BadInput,
    Cache,
    Context,
    Dataset,
    Description,
    Download,
    Limits,
    Options,
    Report,
    Run,
    Runtime,
    Solver,
    SolverSpec,
    Status,
    SuiteResult,
    Task,
    TaskNeeds,
    Taskset,
    Trial,
    TrialRecord,
    Verdict,
    json_digest,
    split_reasoning,
)

GRADER_VERSION = 2

_ALIASES = {"c++": "cpp", "golang": "go", "js": "javascript", "py": "python", "rs": "rust"}


def _as_tracks(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    return [_ALIASES.get(name, name) for name in given.lower().replace(",", " ").split()]


class AiderPolyglotOptions(Options):
    language: Annotated[
        tuple[Track, ...], BeforeValidator(_as_tracks), AfterValidator(lambda names: tuple(sorted(set(names))))
    ] = ()
    edit_format: EditFormat = "diff"
    tries: Annotated[int, Field(ge=1, le=9)] = 2


class AiderPolyglot(Taskset[Exercise]):
    """Aider's polyglot benchmark: 225 exercises in six languages, with a second try after the tests' output."""

    Options = AiderPolyglotOptions
    options: AiderPolyglotOptions
    has_plain_tasks = True
    group_by = ("language",)
    upstream_names = (results.FOLDER,)
    release_digests = {exercises.COMMIT[:7]: "a7f03f91c7816c47f437062856b03072d68cb5e60ba4c5745deaf0844c86421e"}
    # The tests of bank-account start 1,000 threads.
    default_limits = Limits(time=180.0, time_factor=0.0, disk=1024 * MIB, processes=2048)

    @cached_property
    def grader_digest(self) -> str:
        return json_digest("aider-polyglot", GRADER_VERSION, BUILDS_VERSION)

    @property
    def runtime(self) -> Runtime:  # type: ignore[override]
        return Runtime(languages=(*map(runner, self.options.language or TRACKS), linter()))

    @property
    def reward_names(self) -> Sequence[str]:  # type: ignore[override]
        return [f"pass_rate_{number}" for number in range(1, self.options.tries + 1)]

    # The tasks.

    def dataset_downloads(self) -> Sequence[Download]:
        return [exercises.DOWNLOAD, *prompts.DOWNLOADS]

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        own = path / "prompts" if path and os.path.isdir(path / "prompts") else None
        self._prompts = prompts.read_prompts(lambda download: own / download.name if own else cache.fetch(download))
        return super().load_tasks(path, cache)

    def tasks(self) -> Iterator[Exercise]:
        return read_exercises(Path(str(self.dataset)), self._prompts)

    def select_tasks(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        """Settles the languages, which the manifest records and the runtime follows."""
        present = {task_id.partition("/")[0] for task_id in dataset.tasks}
        missing = sorted(set(self.options.language) - present)
        if missing:
            raise BadInput(f"the dataset has no exercises in {', '.join(missing)}")
        self.options = AiderPolyglotOptions(**dict(self.options) | {"language": self.options.language or present})
        chosen = self.options.language
        return Dataset(
            dataset.info, {name: task for name, task in dataset.tasks.items() if name.split("/")[0] in chosen}
        )

    def task_needs(self, task: Task, solver: str) -> TaskNeeds:
        refusal = self.parse_task(task).refusal()
        return TaskNeeds(refusals=[refusal] if refusal else [])

    def statement(self, task: Task) -> str:
        return self.parse_task(task).instructions

    # Answers.

    def prompt(self, task: Exercise) -> list[dict[str, Any]]:
        templates = task.prompts[self.options.edit_format]
        return templates.request(task.workspace(), [], [{"role": "user", "content": first_message(task, templates)}])

    def make_solver(self, spec: SolverSpec) -> Solver | None:
        if not spec.model or spec.model.preset == "base":  # The standard solver refuses a base model.
            return None
        return AiderSolver(self.parse_task, spec.model, self.options.edit_format, self.options.tries)

    def has_reference(self, task: Task) -> bool:
        return bool(self.parse_task(task).reference)

    def reference(self, trial: Trial[Exercise]) -> str:
        return format_program(trial.task.reference)

    def with_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        """A reply from a file or a trainer is one try, with no corrections."""
        if Tries.from_answer(answer).session:
            return answer
        exercise, text = self.parse_task(task), (answer.text or "").removeprefix(BOM)
        if not sanitize:
            return Tries(files=[parse_program(exercise, text)]).stored_in(answer)
        workspace = exercise.workspace()
        complaint = workspace.apply(split_reasoning(text)[1], self.options.edit_format).complaint
        tries = Tries(files=[workspace.changed], malformed_replies=int(bool(complaint)))
        return tries.stored_in(answer.model_copy(update={"is_reply": True}))

    # Grading.

    async def grade(self, task: Exercise, answer: Answer, ctx: Context) -> Verdict:
        if task.refusal():  # A run has left it out, but a reward may name it.
            return Verdict(status=Status.LEFT_OUT, reason=task.refusal())
        tries, runs = Tries.from_answer(answer), {}
        for number, files in enumerate(tries.files[: self.options.tries], start=1):
            if tries.session and number < self.options.tries:
                last = await run_tests_once(task, files, f"{tries.session} {number}", ctx)
            else:
                last = await run_tests(task, files, ctx)
            runs[f"try {number}"] = last
            if last.status is Status.PASSED:
                break
        passed_at = len(runs) if last.status is Status.PASSED else self.options.tries + 1
        return Verdict(
            status=last.status,
            reason=last.reason,
            rewards={name: float(number >= passed_at) for number, name in enumerate(self.reward_names, start=1)},
            suites={
                name: SuiteResult(status=run.status, tests=run.tests, reason=run.reason) for name, run in runs.items()
            },
            metrics={"well_formed": not tries.malformed_replies, "malformed_replies": tries.malformed_replies},
            logs={name: run.output for name, run in runs.items()},
            grading="shared_process",
        )

    # Reports.

    def describe(self, tasks: Iterable[Task]) -> Description:
        return Description(super().describe(tasks).groups, [f"{self.options.edit_format} format"])

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        return {} if report.pending else results.result_files(run, records())
