"""The taskset `multipl-e`."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NoReturn

from pydantic import AfterValidator, BeforeValidator

from evalplane.adapters.multipl_e import results, upstream_results
from evalplane.adapters.multipl_e.extraction import extract, fit_to_tests, is_whole_reply
from evalplane.adapters.multipl_e.layouts import DEFAULT_SECONDS, LAYOUTS, offered_name, short_name, toolchain
from evalplane.adapters.multipl_e.problems import (
    BARE_LIST,
    REVISION,
    Translation,
    download,
    parse_problem,
    row_benchmark,
    row_language,
    row_name,
    rows_in,
    text_field,
)
from evalplane.grading import (
    BOM,
    BUILDS_VERSION,
    MEAN_OF_GROUPS,
    Answer,
    Attribution,
    BadInput,
    Cache,
    Context,
    Dataset,
    Description,
    Download,
    Generation,
    Limits,
    Options,
    Preset,
    Report,
    Row,
    Run,
    Runtime,
    Sample,
    Status,
    Task,
    Taskset,
    TrialRecord,
    UpstreamResult,
    Verdict,
    check_sample_length,
    json_digest,
    parse_sample_row,
    printable,
    sha256,
    shorten,
    with_extra,
)

GRADER_VERSION = 3

_REPORT_ON_STDOUT = ("clj", "d", "elixir", "go", "jl", "rb")  # as their test frameworks do

_EXITED_EARLY = "exited with code 0 before the tests had all passed"


def _as_names(given: Any) -> Any:
    return [name for name in given.split(",") if name.strip()] if isinstance(given, str) else given


def _offered(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(set(map(offered_name, names))))


class MultiplEOptions(Options):
    """What is not given follows from the samples or the dataset, or else is all of HumanEval's languages."""

    benchmark: Literal["humaneval", "mbpp"] | None = None
    language: Annotated[tuple[str, ...], BeforeValidator(_as_names), AfterValidator(_offered)] = ()


class MultiplE(Taskset[Translation]):
    """HumanEval and MBPP in 22 other languages. Its licence bars use as training data."""

    Options = MultiplEOptions
    options: MultiplEOptions
    has_plain_tasks = True
    upstream_names = (results.FOLDER,)
    default_limits = Limits(time=DEFAULT_SECONDS, time_factor=0.0)
    generation_presets = {"base": Generation(top_p=0.95, max_tokens=1024)}

    @cached_property
    def grader_digest(self) -> str:
        return json_digest("multipl-e", GRADER_VERSION, BUILDS_VERSION)

    @property
    def runtime(self) -> Runtime:  # type: ignore[override]
        return Runtime(languages=tuple(map(toolchain, self.options.language or LAYOUTS)))

    def for_rewards(self) -> NoReturn:
        raise BadInput("multipl-e gives no rewards or training rows: MultiPL-E's licence bars its use as training data")

    # The tasks.

    def dataset_downloads(self) -> Sequence[Download]:
        return [download(self.options.benchmark or "humaneval", name) for name in self.options.language or LAYOUTS]

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        self._follow_samples()
        self._paths = [path] if path else [cache.fetch(file) for file in self.dataset_downloads()]
        self.dataset = self._paths[0]
        dataset = super().load_tasks(self.dataset, cache)
        return dataset if path else Dataset.from_tasks(dataset.tasks, version=REVISION[:7])

    def _follow_samples(self) -> None:
        """Takes the options that were not given from the samples, so that no unneeded language is installed."""
        samples, options = self.samples, self.options
        if not samples or not (os.path.isfile(samples) or os.path.isdir(samples)):  # A pipe can be read only once.
            return
        benchmarks, languages = set(), set()
        for row in self._sample_rows(samples):
            if row.fields.keys() == {BARE_LIST}:
                if len(options.language) != 1:
                    raise BadInput(f"{samples} does not say its language. Give --language NAME.")
                return
            benchmarks.add(row_benchmark(row))
            languages.add(_sample_language(row))
        if len(benchmarks) > 1:
            raise BadInput(f"{samples} has samples of both benchmarks. Give --option benchmark=humaneval or mbpp.")
        self.options = MultiplEOptions(
            benchmark=options.benchmark or next(iter(benchmarks), None),
            language=options.language or (() if "" in languages else tuple(languages)),
        )

    def tasks(self) -> Iterator[Translation]:
        benchmark, languages = self.options.benchmark, self.options.language
        found: dict[str, dict[str | None, Translation]] = {"humaneval": {}, "mbpp": {}}
        for row in (row for path in self._paths for row in rows_in(path, benchmark, languages)):
            if not languages or short_name(text_field(row, "language")) in languages:
                problem = parse_problem(row)
                if found[row_benchmark(row)].setdefault(problem.id, problem) != problem:
                    raise BadInput(f"{row.where}: a second, different version of {problem.id}")
        benchmark = benchmark or ("mbpp" if found["mbpp"] and not found["humaneval"] else "humaneval")
        problems = found[benchmark].values()
        missing = sorted(set(languages) - {problem.language for problem in problems})
        if missing or not problems:
            raise BadInput(f"{self.dataset} has no {benchmark} tasks{' in ' if missing else ''}{', '.join(missing)}")
        return iter(sorted(problems, key=_in_numeric_order))

    def select_tasks(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        """Settles the options, which the manifest records and the runtime follows."""
        languages = self.options.language or tuple({task_id.partition("/")[0] for task_id in dataset.tasks})
        tasks = {task_id: task for task_id, task in dataset.tasks.items() if task_id.partition("/")[0] in languages}
        if not tasks:
            raise BadInput(f"the run has no tasks in {', '.join(languages)}")
        is_mbpp = next(iter(tasks)).partition("/")[2].lower().startswith("mbpp")
        self.options = MultiplEOptions(benchmark="mbpp" if is_mbpp else "humaneval", language=languages)
        return Dataset(dataset.info, tasks)

    def problem_name(self, task_id: str) -> str:
        """`cpp/HumanEval_12_longest` is a translation of EvalPlus's `HumanEval/12`."""
        name = task_id.partition("/")[2]
        found = re.match(r"(?:(humaneval)|mbpp)_(\d+)", name, re.IGNORECASE)
        return f"{'HumanEval' if found[1] else 'Mbpp'}/{found[2]}" if found else name

    def statement(self, task: Task) -> str:
        return self.parse_task(task).prompt

    # Asking.

    def prompt(self, task: Translation) -> str:
        language = toolchain(task.language)
        return (
            f"Finish this {language.title} function. Reply with all of its code, with the same name and signature, "
            f"in one code block.\n\n```{language.name}\n{task.prompt.rstrip()}\n```"
        )

    def base_prompt(self, task: Translation) -> str:
        return task.prompt

    def base_stop(self, task: Translation) -> Sequence[str]:
        return task.stop_tokens

    def extract_code(self, task: Translation, answer: Answer) -> str:
        text = answer.text or ""
        if not answer.continues_prompt:
            return extract(task, text)
        for token in task.stop_tokens:
            text = text.partition(token)[0]
        return task.prompt + text

    # Samples.

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        languages = self.options.language
        prompts = cache(lambda: {name: self.parse_task(task).prompt.strip() for name, task in dataset.tasks.items()})
        for row in self._sample_rows(path):
            if row.fields.keys() == {BARE_LIST}:
                row = _as_completion_file(row, prompts(), languages)  # noqa: PLW2901
            language = _sample_language(row) or (languages[0] if len(languages) == 1 else "")
            if not language:
                raise BadInput(f'{row.where}: which language? Give --language NAME, or a "language" field.')
            task_id = f"{language}/{row_name(row).rpartition('/')[2]}"
            if task_id not in dataset.tasks:
                example = next(iter(dataset.tasks))
                raise BadInput(f"{row.where}: unknown task {shorten(task_id)!r}. The ids look like {example}.")
            task = dataset.tasks[task_id]
            read = self._from_completion_file if "completions" in row.fields else self._from_row
            for answer in read(row, task, sanitize=sanitize):
                yield Sample(task_id, answer)

    def _sample_rows(self, path: Path) -> Iterator[Row]:
        """Leaves out the samples of a benchmark or a language that was not chosen."""
        benchmark, languages = self.options.benchmark, self.options.language
        for row in rows_in(path, benchmark, languages):
            if row.fields.keys() == {BARE_LIST}:
                yield row
                continue
            language = _named_language(row)
            if benchmark in (None, row_benchmark(row)) and (not (language and languages) or language in languages):
                yield row

    def _from_completion_file(self, row: Row, task: Task, *, sanitize: bool) -> Iterator[Answer]:
        """As upstream does, it puts the file's own prompt first, which may be another wording, or empty."""
        problem, completions = self.parse_task(task), row.fields["completions"]
        if not (isinstance(completions, list) and all(isinstance(text, str) for text in completions)):
            raise BadInput(f'{row.where}: "completions" should be a list of strings')
        given = {name: text_field(row, name) for name in ("prompt", "tests") if name in row.fields}
        if given.get("tests", problem.tests).split() != problem.tests.split():
            raise BadInput(f"{row.where}: its tests are not the dataset's. To use them, give it as --dataset too.")
        problem = problem.model_copy(update={"prompt": given["prompt"]}) if "prompt" in given else problem
        for text in completions:
            check_sample_length(row.where, "completions", text)
            if sanitize:
                yield self._answer(task, text, is_completion=True, sanitize=True)
            else:
                yield Answer(text=text, code=problem.prompt + text, continues_prompt=True)

    def _from_row(self, row: Row, task: Task, *, sanitize: bool) -> Iterator[Answer]:
        fields = row.fields | {"task_id": task.id}
        if "generation" in fields and not fields.keys() & {"solution", "completion"}:
            fields["solution"] = fields.pop("generation")  # as DeepSeek-Coder's and Qwen's harnesses name it
        entry = parse_sample_row(Row(row.where, fields))
        answer = self._answer(task, entry.text, is_completion=entry.is_completion, sanitize=sanitize)
        yield with_extra(answer, entry)

    def _answer(self, task: Task, text: str | None, *, is_completion: bool, sanitize: bool) -> Answer:
        problem = self.parse_task(task)
        is_reply = is_completion and is_whole_reply(problem, (text or "").removeprefix(BOM))
        answer = Answer(text=text, code="", continues_prompt=is_completion and not is_reply)
        answer = self.with_code(task, answer, sanitize=sanitize or is_reply)
        if sanitize or is_reply or not answer.code.strip():
            return answer
        return answer.model_copy(update={"code": fit_to_tests(problem, answer.code)})

    # Grading.

    async def grade(self, task: Translation, answer: Answer, ctx: Context) -> Verdict:
        if not answer.code.strip():
            return Verdict(status=Status.COMPILE_ERROR, reason="the answer holds no code")
        layout = LAYOUTS[task.language]
        # An answer cannot hold its own digest, so it cannot print the marker by knowing this code.
        marker = "finished-" + sha256(answer.code.encode("utf-8", "replace"))[:32]
        limits = ctx.limits.model_copy(update={"time": ctx.limits.time * layout.seconds / DEFAULT_SECONDS})
        source = f"{answer.code}\n{layout.with_marker(task.tests, marker)}"
        result = await ctx.run_program(source, task.language, limits=limits)
        status, reason = result.status, result.reason
        if status is Status.PASSED and f"\n{marker}\n" not in result.stdout:
            status, reason = Status.TEST_FAILURE, _EXITED_EARLY
        elif status is Status.TEST_FAILURE and result.stdout.strip() and task.language in _REPORT_ON_STDOUT:
            report = " ".join(f"{result.stdout[:2000]} {result.stderr[:500]}".split())
            reason = printable(shorten(f"{reason.partition(':')[0]}: {report}", 500))
        return Verdict(status=status, reason=reason, grading="shared_process")

    # Reports.

    def describe(self, tasks: Iterable[Task]) -> Description:
        languages: dict[str, list[str]] = {}
        for task in tasks:
            languages.setdefault(task.id.partition("/")[0], []).append(task.id)
        names = ", ".join(languages) if len(languages) <= 3 else f"{len(languages)} languages"
        if len(languages) > 1:
            languages[MEAN_OF_GROUPS] = [task_id for task_ids in languages.values() for task_id in task_ids]
        return Description({"language": languages}, [f"{self.options.benchmark} in {names}"])

    def upstream_prompt(self, preset: Preset, cache: Cache) -> Generation | None:
        """Upstream continues the task's own text, as our preset does, and has no chat prompt."""
        return Generation() if preset == "base" else None

    def read_upstream_results(self, path: Path, tasks: Mapping[str, Task]) -> Iterable[UpstreamResult]:
        return upstream_results.read_results(path, self.options.language, self.reward_names[-1])

    def known_difference(
        self, task: Task, result: UpstreamResult, verdict: Verdict, open_file: Callable[[str], IO[bytes]]
    ) -> Attribution | None:
        if verdict.reason == _EXITED_EARLY:
            return Attribution("grader_rules", "recorded", "it exits before its tests end, which upstream accepts")
        return upstream_results.known_difference(task.id, result, verdict)

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        return {} if report.pending else results.result_files(run, records, lambda name: self.parse_task(task(name)))


def _as_completion_file(row: Row, prompts: Mapping[str, str], languages: tuple[str, ...]) -> Row:
    """BigCode's lists name no task, but each of their programs starts with its task's prompt."""
    programs = row.fields[BARE_LIST]
    if not (isinstance(programs, list) and programs and all(isinstance(program, str) for program in programs)):
        raise BadInput(f"{row.where}: expected a list of programs, each a string")
    for task_id, prompt in prompts.items():
        is_wanted = not languages or task_id.partition("/")[0] in languages
        if is_wanted and all(program.startswith(prompt) for program in programs):
            completions = [program.removeprefix(prompt) for program in programs]
            return Row(row.where, {"name": task_id, "prompt": prompt, "completions": completions})
    raise BadInput(f"{row.where}: these programs start with no task's prompt. Check the language and the benchmark.")


def _named_language(row: Row) -> str:
    """From the row's `language`, or else from an id such as cpp/HumanEval_23_strlen. Empty if neither says."""
    return short_name(text_field(row, "language") if row.fields.get("language") else row_name(row).rpartition("/")[0])


def _sample_language(row: Row) -> str:
    language = _named_language(row)
    return language and row_language(Row(row.where, {"language": language}))


def _in_numeric_order(problem: Translation) -> tuple[str, str]:
    return problem.language, re.sub(r"\d+", lambda number: number[0].zfill(9), problem.name)
