"""The contract that every taskset implements, whether it is built in or not."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, ClassVar, Generic, cast

from pydantic import BaseModel, ConfigDict

from evalplane.domain.agents import AgentLimits
from evalplane.domain.boxes import BoxSpec, Build
from evalplane.domain.datasets import Cache, Dataset, Description, Download, Sample
from evalplane.domain.errors import BadInput
from evalplane.domain.explanation import Attribution
from evalplane.domain.limits import TEST_LIMITS, Limits
from evalplane.domain.models import Generation, ModelSpec, Preset
from evalplane.domain.report import Report
from evalplane.domain.runs import Run, SolverSpec
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.domain.sources import PREFIX
from evalplane.domain.text import BOM
from evalplane.domain.trials import Answer, Task, TrialRecord, Verdict
from evalplane.grading import samples
from evalplane.grading.agents.controls import REWARD, TRIAL_NOTES
from evalplane.grading.agents.judges import Rubric
from evalplane.grading.context import Context, Grader, Solver
from evalplane.grading.extraction.other_languages import extract_block
from evalplane.grading.extraction.program import Target, extract_program
from evalplane.grading.hooks import marked
from evalplane.grading.prompts import Prompt, as_messages, as_text
from evalplane.grading.tasks import TaskData, as_json, build_dataset, parse_stored, tests_in
from evalplane.grading.trial import TaskT, Trial
from evalplane.grading.upstream_results import UpstreamResult, read_plain_results

_SAMPLING_TEMPERATURE = 0.8
_BASE_MAX_TOKENS = 1024  # Without one, servers end a completion after 16 tokens.


class Options(BaseModel):
    """A taskset's settings, which `--option KEY=VALUE` and a config's `[options]` give."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


@dataclass(frozen=True)
class TaskNeeds:
    """What a task asks of a run, beyond warm boxes."""

    box: bool = False
    images: Sequence[str] = ()
    builds: bool = False
    volumes: bool = False  # whether its boxes have `mounts`
    layer: str = ""  # the name of its box's layer. With `images` too, it uses those on the tiers that run images.
    variables: Sequence[str] = ()
    live_box: str = ""  # why the task cannot be graded from stored answers alone
    fits_outside_agents: bool = False
    refusals: Sequence[str] = ()  # the task's requirements that no run can meet


class Taskset(Generic[TaskT]):
    """Derive from this, and write `tasks`, `prompt`, and either `grade` or methods marked with `@reward`.

    How a task is asked and how it is graded are independent. The model gives one reply, unless the taskset has tools,
    a box, or its own `setup` or `solve`. One instance serves many trials at once, so it keeps no state of a trial.
    """

    Options: ClassVar[type[BaseModel]] = Options
    name: str = ""  # as the manifest records it. evalplane sets it.

    def __init__(self, options: Any, dataset: Path | None = None) -> None:
        self.options = options
        self.dataset = dataset  # what --dataset names, or the first download. Only `tasks` may read it.

    # The tasks.

    samples: Path | None = None  # what --samples names, for a `load_tasks` that chooses its tasks by them
    endless: ClassVar[bool] = False
    group_by: Sequence[str] = ()  # fields of the task, by which the report breaks the score down
    # True if no task can make the taskset run code, read a file or reach an address outside a box. A stranger's bundle
    # may then be graded with the tasks that it holds.
    has_plain_tasks: bool = False

    def tasks(self) -> Iterable[TaskT]:
        raise NotImplementedError("a taskset needs the method tasks")

    def dataset_downloads(self) -> Sequence[Download]:
        """What to download if the user gives no `--dataset`."""
        return ()

    def problem_name(self, task_id: str) -> str:
        """Tasks with the same name, such as translations, count as one in intervals, in a run and across a suite."""
        return task_id

    # How a task is asked.

    system: str = ""
    generation_presets: Mapping[Preset, Generation] = {}  # the defaults for `--preset chat` and `--preset base`
    box: BoxSpec | None = None  # gives the agent a shell and file tools
    agent_limits: AgentLimits = AgentLimits()  # the benchmark's own, which apply where the user sets none
    hook_seconds: float = 600.0

    def prompt(self, task: TaskT) -> Prompt:
        raise NotImplementedError("a taskset needs the method prompt")

    def base_prompt(self, task: TaskT) -> str:
        """The text that a base model continues."""
        return as_text(as_messages(self.prompt(task)))

    def base_stop(self, task: TaskT) -> Sequence[str]:
        """Where a base model's reply ends, beside the run's own stop strings."""
        return ()

    def box_for(self, task: TaskT) -> BoxSpec | None:
        return self.box

    def setup(self, trial: Trial[TaskT]) -> Any:
        """Runs before any solver, including nop."""

    async def solve(self, trial: Trial[TaskT]) -> Any:
        """How a model answers. Replace it to compose agents."""
        await trial.agent()

    def reference(self, trial: Trial[TaskT]) -> Any:
        """A right answer. Text that it returns becomes `trial.text`, and is graded without extraction."""
        raise NotImplementedError

    # How an answer is graded.

    runtime: Runtime = DEFAULT_RUNTIME
    default_limits: Limits = TEST_LIMITS
    reward_names: Sequence[str] = (REWARD,)  # the keys of a verdict's `rewards`, the headline last
    grading_box: BoxSpec | None = None  # declares the full box that `grade` may start with `ctx.box`
    artifacts: Sequence[str] = ()  # If set, grading gets a fresh box with these files, not the agent's box.
    keep_processes: bool = False  # Leaves all the agent's processes running for grading.
    judge: Rubric | None = None

    def extract_code(self, task: TaskT, answer: Answer) -> str:
        """Finds the program in `answer.text`. By default it looks for what the task's `Tests` call, and reads a base
        model's reply together with its prompt."""
        from evalplane.grading.asserts.grader import names_called_by  # It is slow to import.

        start = self.base_prompt(task) if answer.continues_prompt else ""
        language = self.runtime.find(None)
        if language:
            return extract_block(start + (answer.text or ""), language)
        target = Target(frozenset().union(*map(names_called_by, tests_in(task))))
        return extract_program(start + (answer.text or ""), target, continues_prompt=answer.continues_prompt)

    async def grade(self, task: TaskT, answer: Answer, ctx: Context) -> Verdict:
        raise NotImplementedError

    # A large benchmark may replace the methods below, whose defaults call the ones above. They take stored tasks.

    def prepare_cache(self, cache: Cache) -> None:
        """Called when a run is planned, even one that takes its tasks from an earlier run."""

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        downloads = self.dataset_downloads()
        if path or downloads:
            self.dataset = path or cache.fetch(downloads[0])
        return build_dataset(self.tasks(), self.task_type, self.group_by).as_release(self.release_digests)

    def parse_task(self, task: Task) -> TaskT:
        return cast(TaskT, parse_stored(task, self.task_type))

    def select_tasks(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        """Filters the tasks by the options. `info` still describes the whole dataset."""
        return dataset

    def task_needs(self, task: Task, solver: str) -> TaskNeeds:
        """`solver` is the solver's kind. It is not asked of a taskset that `uses_only_warm_boxes`."""
        box = self.box_for(self.parse_task(task))
        boxes = [spec for spec in (box, self.grading_box) if spec]
        return TaskNeeds(
            box=bool(boxes),
            images=[spec.image for spec in boxes if isinstance(spec.image, str)],
            builds=any(isinstance(spec.image, Build) for spec in boxes),
            layer=next((spec.layer.name for spec in boxes if spec.layer), ""),
            fits_outside_agents=box is not None and not marked(self, "tool"),
        )

    def check_prompt(self, task: Task) -> None:
        """Raises BadInput if the prompt cannot be sent. Planning asks this of the first task."""

    def has_reference(self, task: Task) -> bool:
        return self.overrides("reference")

    def all_references(self, task: Task) -> Sequence[str]:
        """The programs that an audit tries, where a task has several. Otherwise it calls `reference`."""
        return ()

    def find_defect(self, task: Task) -> str:
        """Why the task cannot be graded, if `select_tasks` leaves it out for that. An audit reports it."""
        return ""

    def lacks_tests(self, task: Task) -> bool:
        """Whether the task is known to have only a part of its tests. An audit reports it."""
        return False

    def nop_program(self, task: Task) -> str:
        """What the solver that does nothing submits."""
        return ""

    def fill_template(self, task: Task, model: ModelSpec) -> str | None:
        """The text to send, where the run's template has more placeholders than `{prompt}`."""
        return None

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        """A `completion` is a model's reply. A `solution` is a program, unless `sanitize` says to extract one."""

        def to_answer(task: Task, entry: samples.SampleEntry) -> Answer:
            return self.with_code(task, Answer(text=entry.text, code=""), sanitize=sanitize or entry.is_completion)

        return samples.read_samples(path, dataset, to_answer)

    def with_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        """Fills in `answer.code`: by extraction if `sanitize` is set, and otherwise with the text as it stands."""
        if not self.grades_code:
            return answer if answer.state else answer.model_copy(update={"state": {"own": {}}})
        code = (answer.text or "").removeprefix(BOM)
        if code.strip() and sanitize:
            code = self.extract_code(self.parse_task(task), answer.model_copy(update={"text": code})) or ""
            if not isinstance(code, str):
                raise TypeError(f"extract_code should return text, and returned a {type(code).__name__}")
        elif code.strip() and answer.continues_prompt:
            code = self.base_prompt(self.parse_task(task)) + code
        return answer.model_copy(update={"code": code, "is_reply": sanitize and self._grade_reads_text})

    def with_new_code(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        """Extracts again for a changed grader. A program that a samples file gave beside the reply is kept."""
        sanitize = sanitize or answer.is_reply
        if self.grades_code and (sanitize or answer.continues_prompt or answer.text == answer.code):
            return self.with_code(task, answer, sanitize=sanitize)
        return answer

    def make_solver(self, spec: SolverSpec) -> Solver | None:
        """Replaces the standard solvers."""
        return None

    def make_grader(self, task: Task) -> Grader | None:
        """Replaces `grade` with an object that can keep what it prepares for the task's next answer. Replies with the
        same code share a verdict, so it must not read their text."""
        return None

    def for_rewards(self) -> "Taskset[TaskT]":
        """The taskset that rewards use, where the headline score follows a leaderboard's rules. One whose
        licence bars training raises BadInput, which also stops an export of training data."""
        return self

    def read_upstream_results(self, path: Path, tasks: Mapping[str, Task]) -> Iterable[UpstreamResult]:
        """Reads what the benchmark's own harness wrote, for `evalplane explain`. `tasks` are the run's."""
        return read_plain_results(path, self.reward_names[-1])

    def known_difference(
        self, task: Task, result: UpstreamResult, verdict: Verdict, open_file: Callable[[str], IO[bytes]]
    ) -> Attribution | None:
        """Why upstream gave a program `result`, where this taskset gives it `verdict`."""
        return None

    def prompt_downloads(self) -> Sequence[Download]:
        """The files that `upstream_prompt` reads."""
        return ()

    def upstream_prompt(self, preset: Preset, cache: Cache) -> Generation | None:
        """The system message and template of the benchmark's own harness, if it has a prompt for this preset."""
        return None

    def rule_variants(self) -> Sequence[Mapping[str, Any]]:
        """Changes of options that alter how programs are judged, and with which upstream may have run."""
        return ()

    # An installed taskset that has its own `grader_digest` is loaded by name, and may also replace the members below.
    # Any other is stored with the run as source, which reports never import.

    bundled_samples: Path | None = None
    validation_repeats: int = 1  # how often `validate` tries each task, to find the flaky ones
    full_reward: float | None = None  # what a correct reference earns, if the reward is a number
    release_digests: Mapping[str, str] = {}  # the dataset's digest, by the version of each published release
    prompt_fields: Sequence[str] = ()  # `fill_template` takes {prompt.NAME} for each, in place of {prompt}
    upstream_names: Sequence[str] = ()  # the files that `upstream_files` may give, or their folder as "NAME/"

    @cached_property
    def grader_digest(self) -> str:
        """A digest that changes whenever a verdict could change."""
        raise NotImplementedError

    def recorded_options(self) -> dict[str, Any]:
        """The options that the manifest records. Workers get no others."""
        return cast(dict[str, Any], as_json(self.options))

    def statement(self, task: Task) -> str:
        """What the task asks, for people to read."""
        stored = json.loads(task.data)
        return json.dumps(stored.get("fields", stored), indent=2, ensure_ascii=False)

    def describe(self, tasks: Iterable[Task]) -> Description:
        """Describes the tasks for the report. Each task is read from the store during iteration."""
        groups: dict[str, dict[str, list[str]]] = {}
        for task in tasks:
            for view, value in json.loads(task.data).get("groups", {}).items():
                groups.setdefault(view, {}).setdefault(value, []).append(task.id)
        views = {view: dict(sorted(ids.items())) for view, ids in groups.items()}
        return Description(views, ["model-judged"] if self.judge else [], trial_notes=TRIAL_NOTES)

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        """Results in the benchmark's own layout, as chunks of text by file name. Records come by task."""
        return {}

    # What evalplane derives from the members above.

    def overrides(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Taskset, name) for name in names)

    @cached_property
    def task_type(self) -> type[TaskData]:
        for cls in type(self).__mro__:
            for base in vars(cls).get("__orig_bases__", ()):
                for argument in typing.get_args(base):
                    if inspect.isclass(argument) and issubclass(argument, TaskData):
                        return argument
        name = type(self).__name__
        raise TypeError(f"{name} should name its tasks' class, as in: class {name}(Taskset[MyTask])")

    @cached_property
    def grades_code(self) -> bool:
        """Whether `grade` or `make_grader` decides. Methods marked with `@reward` take their place."""
        return has_own_grader(self)

    @cached_property
    def _grade_reads_text(self) -> bool:
        return not self.overrides("make_grader")

    @cached_property
    def _may_run_rows(self) -> bool:
        """Whether tests with limits of their own may reach `ctx.run_tests`."""
        return self.name.startswith(PREFIX) or not self.overrides("make_grader")

    @cached_property
    def fits_one_reply(self) -> bool:
        return not (self.box or self.overrides("box_for", "solve", "make_solver") or marked(self, "tool"))

    @cached_property
    def has_agent(self) -> bool:
        """Marked methods may read a trace, so they get an agent even where it has only one turn."""
        return not (self.fits_one_reply and self.grades_code) or self.overrides("setup") or bool(marked(self, "metric"))

    @cached_property
    def uses_only_warm_boxes(self) -> bool:
        """If so, a verdict follows from the answer alone, and can be cached and replayed."""
        return not (self.has_agent or self.judge or self.grading_box)

    def resolve_limits(self, given: Limits) -> Limits:
        """Whole limits are an earlier run's, and keep their meaning."""
        names = [] if given.is_whole else given.given
        if not self.grades_code:
            unusual = [name for name, value in given.amounts.items() if value != getattr(Limits(), name)]
            changed = [*names, *given.fixed, *unusual]
            if changed:
                raise BadInput(
                    f"limits.{changed[0]} is for graded programs. In {self.name}, each task sets its box's own."
                )
            return given
        limits = given.with_defaults(self.default_limits)
        if limits.time_factor and not self.default_limits.time_factor:
            raise BadInput(f"--time-factor does not apply to {self.name}, which times no reference. Give --time-limit.")
        return limits.with_fixed(names) if self._may_run_rows else limits.model_copy(update={"fixed": ()})

    def model_spec(self, name: str, given: Generation, repeats: int, *, is_solver: bool = True) -> ModelSpec:
        """Fills in the generation settings that the user did not set."""
        if given.upstream_prompt:
            raise BadInput("upstream_prompt can be chosen only for the main model of a new run")
        if given.preset == "base" and not (is_solver and self.fits_one_reply):
            raise BadInput(f"{self.name} holds a conversation, which --preset base cannot")
        settings: dict[str, Any] = {"revision": None, "system": "", "template": "{prompt}", "stop": ()}
        settings |= {"temperature": None, "top_p": None, "max_tokens": _BASE_MAX_TOKENS}
        # An agent's sampling is left to the endpoint. One reply is greedy, unless repeats would then be identical.
        if is_solver and (not self.has_agent or given.preset == "base"):
            settings["temperature"] = _SAMPLING_TEMPERATURE if repeats > 1 else 0.0
        preset = self.generation_presets.get(given.preset) if is_solver else None
        settings |= preset.model_dump(exclude_defaults=True) if preset else {}
        if given.preset == "chat":
            settings["max_tokens"] = None  # A benchmark's cap was chosen for models that do not think.
            if (settings["temperature"] if given.temperature is None else given.temperature) == 0:
                settings["top_p"] = None  # It changes nothing in greedy decoding, and Claude refuses the two together.
        chosen = {key: value for key, value in given if value is not None and key in ModelSpec.model_fields}
        chosen["extra_body"] = settings.get("extra_body", {}) | given.token_fields | given.extra_body
        return ModelSpec.model_validate({"name": name, **settings, **chosen})


def has_own_grader(taskset: Taskset[Any]) -> bool:
    """Reads no member of the instance but its marked methods, since an author may have given it another meaning."""
    is_hook = any("grade" in marked(taskset, kind) for kind in ("tool", "stop", "metric"))
    return Taskset.overrides(taskset, "grade", "make_grader") and not (is_hook or marked(taskset, "reward"))
