"""The taskset `bigcodebench`."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from evalplane.adapters.bigcodebench import upstream_prompt, upstream_results
from evalplane.adapters.bigcodebench.grader import LIMITS, SOLVED, BigCodeBenchGrader, calibration
from evalplane.adapters.bigcodebench.problems import RELEASES, VERSION, BigCodeBenchProblem, read_problems
from evalplane.adapters.bigcodebench.runtime import RUNTIME
from evalplane.grading import (
    SCRIPT_REQUEST,
    Answer,
    BadInput,
    Cache,
    Checksums,
    Dataset,
    Description,
    Download,
    Generation,
    Grader,
    ModelSpec,
    Options,
    Preset,
    Report,
    Run,
    Sample,
    SampleEntry,
    Status,
    Target,
    Task,
    Taskset,
    Trial,
    TrialRecord,
    UpstreamResult,
    extract_program,
    json_digest,
    read_samples,
    samples_jsonl,
)

# Raise this with any change that could alter a verdict, here or in the box. It retires cached verdicts.
GRADER_VERSION = 2

_CHAT_TEMPLATE = SCRIPT_REQUEST + "\n{prompt}\n"
_ENDS_OF_A_FUNCTION = ("\ndef ", "\nclass ", "\nimport ", "\nfrom ", "\nassert ", "\nif __name__", "\nprint(")
_ENDS_OF_A_TEXT = ("<|endoftext|>", "<|endofmask|>", "</s>")


class BigCodeBenchOptions(Options):
    split: Literal["complete", "instruct"] = "complete"
    subset: Literal["full", "hard"] = "full"
    calibrated: bool = True


class BigCodeBench(Taskset[BigCodeBenchProblem]):
    """BigCodeBench: complete or instruct, full or hard."""

    Options = BigCodeBenchOptions
    runtime = RUNTIME
    default_limits = LIMITS
    reward_names = (SOLVED,)
    has_plain_tasks = True
    prompt_fields = ("text",)
    upstream_names = ("eval_results.json", "pass_at_k.json", "samples.jsonl")
    generation_presets = {
        "chat": Generation(template=_CHAT_TEMPLATE, top_p=0.95),
        "base": Generation(top_p=0.95, max_tokens=1280, stop=(*_ENDS_OF_A_FUNCTION, *_ENDS_OF_A_TEXT)),
    }

    @cached_property
    def grader_digest(self) -> str:
        return json_digest("bigcodebench", GRADER_VERSION, self.options.calibrated, RUNTIME.model_dump(mode="json"))

    def dataset_downloads(self) -> Sequence[Download]:
        """A run takes the first, and `evalplane fetch` both."""
        return list(dict.fromkeys([RELEASES[self.options.subset], *RELEASES.values()]))

    def tasks(self) -> Iterable[BigCodeBenchProblem]:
        assert self.dataset
        self._checksums = Checksums()
        problems = list(read_problems(self.dataset, self._checksums, self.options.split, self.options.subset))
        if not problems:
            raise BadInput(f"{self.dataset}: holds no tasks of the {self.options.subset} set")
        return problems

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        tasks = super().load_tasks(path, cache).tasks
        sha256 = self._checksums.sha256.hexdigest()
        is_published = any(release.sha256 == sha256 for release in RELEASES.values())
        return Dataset.from_tasks(tasks, VERSION if is_published else "custom", sha256)

    def prompt(self, task: BigCodeBenchProblem) -> str:
        return task.instruct_prompt.strip() or f"```python\n{task.complete_prompt.strip()}\n```"

    def base_prompt(self, task: BigCodeBenchProblem) -> str:
        return task.complete_prompt

    def model_spec(self, name: str, given: Generation, repeats: int, *, is_solver: bool = True) -> ModelSpec:
        if given.preset == "base" and self.options.split == "instruct":
            raise BadInput("the instruct split has no code for a base model to continue: give --split complete")
        return super().model_spec(name, given, repeats, is_solver=is_solver)

    async def reference(self, trial: Trial[BigCodeBenchProblem]) -> str:
        return trial.task.reference

    def extract_code(self, task: BigCodeBenchProblem, answer: Answer) -> str:
        """Extraction takes what a reply lacks from the prompt, which an uncalibrated run must not get."""
        prompt = task.complete_prompt if answer.continues_prompt or self.options.calibrated else ""
        target = Target(frozenset({task.entry_point}), prompt)
        return extract_program(answer.text or "", target, continues_prompt=answer.continues_prompt)

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        """A `completion` continues the complete prompt. Samples for the full set serve for the hard one too."""

        def to_answer(task: Task, entry: SampleEntry) -> Answer:
            answer = Answer(text=entry.text, code="", continues_prompt=entry.is_completion)
            return self.with_code(task, answer, sanitize=sanitize)

        return read_samples(path, dataset, to_answer, skip_unknown=self.options.subset == "hard")

    def make_grader(self, task: Task) -> Grader:
        return BigCodeBenchGrader(self.parse_task(task), is_calibrated=self.options.calibrated)

    def statement(self, task: Task) -> str:
        problem = self.parse_task(task)
        return problem.instruct_prompt or problem.complete_prompt

    def describe(self, tasks: Iterable[Task]) -> Description:
        options = self.options
        unusual = {"hard": options.subset == "hard", "not calibrated": not options.calibrated}
        return Description(qualifiers=[options.split, *(name for name, applies in unusual.items() if applies)])

    def prompt_downloads(self) -> Sequence[Download]:
        return upstream_prompt.FILES

    def upstream_prompt(self, preset: Preset, cache: Cache) -> Generation | None:
        return upstream_prompt.read_prompt(preset, self.options.split, cache)

    def fill_template(self, task: Task, model: ModelSpec) -> str | None:
        """`{prompt.text}` is the task's text without the code fence that `{prompt}` puts around it."""
        if "{prompt.text}" not in model.template:
            return None
        return model.template.replace("{prompt.text}", self.statement(task).strip())

    def read_upstream_results(self, path: Path, tasks: Mapping[str, Task]) -> Iterable[UpstreamResult]:
        def prefix(task_id: str) -> str:
            return calibration(self.parse_task(tasks[task_id])) if task_id in tasks else ""

        return upstream_results.read_results(path, SOLVED, prefix)

    def rule_variants(self) -> Sequence[Mapping[str, Any]]:
        return [{"calibrated": not self.options.calibrated}]

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        files: dict[str, Iterable[str]] = {"samples.jsonl": samples_jsonl(records())}
        if report.pending:  # Upstream takes an existing results file as final.
            return files
        files["eval_results.json"] = self._eval_results(run, records(), task)
        files["pass_at_k.json"] = [json.dumps(self._summary(report), indent=2) + "\n"]
        return files

    def _eval_results(self, run: Run, records: Iterable[TrialRecord], task: Callable[[str], Task]) -> Iterator[str]:
        """Has only the trials that count, since upstream's layout would make a failure of any other."""
        yield f'{{"date": "{run.finished_at or run.created_at:%Y-%m-%d %H:%M}", "eval": {{'
        judged = (record for record in records if record.verdict.status.is_capability)
        for place, (task_id, trials) in enumerate(itertools.groupby(judged, lambda record: record.task_id)):
            prefix = calibration(self.parse_task(task(task_id))) if self.options.calibrated else ""
            entries = [_entry(record, prefix) for record in trials]
            yield f"{', ' if place else ''}{json.dumps(task_id)}: {json.dumps(entries)}"
        yield "}}\n"

    def _summary(self, report: Report) -> dict[str, Any]:
        scores = {name: estimate.value for name, estimate in report.metrics.get(SOLVED, {}).items()}
        left_out = [task_id for note in report.notes if note.kind == Status.LEFT_OUT for task_id in note.tasks]
        references = {"gt_pass_rate": 1 - len(left_out) / report.tasks, "failed_tasks": left_out}
        return {**scores, **self.recorded_options(), **references}


def _entry(record: TrialRecord, prefix: str) -> dict[str, Any]:
    verdict = record.verdict
    details = {test.name: test.reason for test in verdict.tests if test.status == "failed"}
    return {
        "task_id": record.task_id,
        "solution": record.answer and prefix + record.answer.code,
        "status": {Status.PASSED: "pass", Status.TIMEOUT: "timeout"}.get(verdict.status, "fail"),
        "details": details or ({} if verdict.status is Status.PASSED else {"ALL": verdict.reason}),
    }
