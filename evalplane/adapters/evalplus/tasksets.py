"""The tasksets `humaneval+`, `mbpp+` and `starter`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from evalplane.adapters.evalplus.eval_results import eval_results
from evalplane.adapters.evalplus.grader import EvalPlusGrader
from evalplane.adapters.evalplus.index import load_tasks
from evalplane.adapters.evalplus.oracles import HUMANEVAL_ORACLES, MBPP_ORACLES, Oracle
from evalplane.adapters.evalplus.problems import SUITES, signature
from evalplane.adapters.evalplus.samples import read_samples
from evalplane.adapters.evalplus.solvers import ModelSolver, NopSolver, ReferenceSolver, build_program, model_spec
from evalplane.adapters.evalplus.time_limits import LIKELY_SECONDS
from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput
from evalplane.domain.interface import Cache, Dataset, Description, Download, Grader, Sample, Solver
from evalplane.domain.limits import Limits
from evalplane.domain.models import Generation, ModelSpec
from evalplane.domain.report import Report
from evalplane.domain.runs import DatasetInfo, Run, SolverSpec
from evalplane.domain.text import shorten
from evalplane.domain.trials import Answer, Task, TrialRecord
from evalplane.grading.samples import samples_jsonl

# Raise this with any change that could alter a verdict, here or in the box. It retires cached verdicts.
GRADER_VERSION = 2

_AFTER_A_FUNCTION = ("\ndef ", "\nclass ", "\nassert ", "\nimport ", "\nfrom ")
_STARTER = Path(__file__).parent / "starter"


@dataclass(frozen=True)
class EvalPlusTaskset:
    version: str
    tasks_digest: str  # identifies the official release, however its file was saved
    source: Download | Path
    oracles: Mapping[str, Oracle]
    base_stop: Sequence[str]  # stop strings that mark the end of the function in a base model's completion
    bundled_samples: Path | None = None
    rewards: Sequence[str] = SUITES
    upstream_names: Sequence[str] = ("eval_results.json", "samples.jsonl")

    def with_options(self, given: Mapping[str, Any]) -> Self:
        if given:
            raise BadInput(
                f"--{shorten(min(given)).replace('_', '-')} is not an option of this taskset, which has none"
            )
        return self

    @property
    def options(self) -> dict[str, Any]:
        return {}

    @property
    def grader_digest(self) -> str:
        return json_digest("evalplus", GRADER_VERSION, sorted(self.oracles))

    @property
    def downloads(self) -> Sequence[Download]:
        return [self.source] if isinstance(self.source, Download) else []

    def limits(self, given: Limits) -> Limits:
        return given

    def load(self, path: Path | None, cache: Cache) -> Dataset:
        path = path or (cache.fetch(self.source) if isinstance(self.source, Download) else self.source)
        tasks, file_sha256, file_md5 = load_tasks(path, cache.folder)
        tasks = {name: replace(task, likely_seconds=LIKELY_SECONDS.get(name, 0)) for name, task in tasks.items()}
        digest = json_digest(*(task.digest for task in tasks.values()))
        info = DatasetInfo(
            version=self.version if digest == self.tasks_digest else "custom",
            digest=digest,
            tasks=len(tasks),
            file_sha256=file_sha256,
            file_md5=file_md5,
        )
        return Dataset(info, tasks)

    def select(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        return dataset

    def has_reference(self, task: Task) -> bool:
        return True

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        return read_samples(path, dataset, sanitize=sanitize)

    def model_spec(self, name: str, given: Generation, repeats: int) -> ModelSpec:
        return model_spec(name, given, repeats, self.base_stop)

    def extract_again(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        code = build_program(task, answer.text, continues_prompt=answer.continues_prompt, sanitize=sanitize)
        return answer.model_copy(update={"code": code})

    def solver(self, spec: SolverSpec) -> Solver:
        if spec.model:
            return ModelSolver(spec.model, sanitize=spec.sanitize)
        return ReferenceSolver() if spec.kind == "reference" else NopSolver()

    def grader(self, task: Task) -> Grader:
        return EvalPlusGrader(task, self.oracles)

    def statement(self, task: Task) -> str:
        return signature(task)[0]

    def describe(self, tasks: Iterable[Task]) -> Description:
        return Description()

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        files = {"samples.jsonl": samples_jsonl(records())}
        # EvalPlus takes an existing results file as final.
        return files if report.pending else {**files, "eval_results.json": eval_results(run, report, records(), task)}


def _release(name: str, version: str, sha256: str) -> Download:
    url = f"https://github.com/evalplus/{name.lower()}_release/releases/download/{version}/{name}.jsonl.gz"
    return Download(url, sha256)


HUMANEVAL = EvalPlusTaskset(
    version="v0.1.10",
    tasks_digest="ddda102005ff3c6bee5a1028b62ec833ee6f3c74d70d9c15cc15526cd02e5bee",
    source=_release("HumanEvalPlus", "v0.1.10", "42526ec0e7d5f3ee0b06d6ced98f8c8bae3d76519151bfb3d36f79010645bd7f"),
    oracles=HUMANEVAL_ORACLES,
    base_stop=_AFTER_A_FUNCTION,
)
MBPP = EvalPlusTaskset(
    version="v0.2.0",
    tasks_digest="c032d421dcd19fca9a948e68ac3fc1d70810bfac76df5a9e039e9d37519160ef",
    source=_release("MbppPlus", "v0.2.0", "b54e762755248ca411b523c917fa9f93c07b5ff2966bf60b3917b853926a3dad"),
    oracles=MBPP_ORACLES,
    base_stop=('\n"""', "\nassert"),
)
STARTER = EvalPlusTaskset(
    version="v1",
    tasks_digest="a3b76693150f588c35bc47fbc34b99c394724aeee202b3c17d2c0f2f6fe2d697",
    source=_STARTER / "tasks.jsonl",
    oracles={},
    base_stop=_AFTER_A_FUNCTION,
    bundled_samples=_STARTER / "samples.jsonl",
)
