"""The core interface. Every kind of task, solver and grader reaches the worker through these types.

Solvers and graders return what the candidate did, and raise what went wrong around it (`InfraFault`,
`StopRun`). Only the worker retries and commits.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol, runtime_checkable

from evalplane.domain.agents import Brief
from evalplane.domain.boxes import Box, BoxSpec
from evalplane.domain.limits import Limits
from evalplane.domain.models import Generation, ModelCall, ModelRequest, ModelSpec
from evalplane.domain.programs import Cases, Outcome, Program, Script
from evalplane.domain.report import Note, Report
from evalplane.domain.runs import DatasetInfo, Run, SolverSpec
from evalplane.domain.traces import Trace
from evalplane.domain.trials import Answer, Task, TrialRecord, Verdict
from evalplane.domain.user_files import MAX_FILE_BYTES

GraderNeeds = Literal["answer", "model", "live_box"]


class Model(Protocol):
    async def complete(self, request: ModelRequest) -> ModelCall:
        """Calls the model with the run's sampling settings and the trial's seed, under rate limits, retries and the
        budget."""


class Context(Protocol):
    """An attempt's only access to models, sandboxes and files. Each attempt has its own."""

    @property
    def limits(self) -> Limits: ...

    def model(self, role: str) -> Model: ...

    def execute(self, program: Program | Script, cases: Cases) -> AsyncGenerator[Outcome, None]:
        """Runs the program in a fresh process of a warm box. Closing the generator ends it."""

    async def open(self, digest: str) -> BinaryIO:
        """Opens one of the task's files, checked against its digest. The caller closes it."""

    async def once(self, key: str, make: Callable[["Context"], Awaitable[bytes]]) -> bytes:
        """Computes a value once for this task, grader and runtime, and caches it for all workers and runs."""

    @property
    def workshop(self) -> "Workshop":
        """The attempt's workshop. Only tasksets for agents have one."""


class Workshop(Protocol):
    """Starts the boxes and agents of one attempt. Their traces and egress decisions are added to the answer or
    verdict."""

    @property
    def sample(self) -> int: ...

    async def box(self, name: str, spec: BoxSpec) -> Box:
        """Starts a box, which is stopped when the attempt ends."""

    def started(self, name: str) -> Box | None:
        """Returns the named live box, for a grader that needs it. There is none when stored answers are regraded."""

    def keep(self, name: str, box: Box) -> None:
        """Makes this the box that `started` gives for the name."""

    async def agent(self, role: str, brief: Brief) -> Trace: ...

    async def put(self, file: BinaryIO) -> str:
        """Stores a file for as long as the run lasts, and gives the digest for `Context.open`."""

    def variable(self, name: str) -> str | None:
        """Reads an environment variable that the user passed explicitly. Its value is kept out of answers and
        verdicts."""


class Solver(Protocol):
    async def solve(self, task: Task, ctx: Context) -> Answer: ...


class Grader(Protocol):
    """Grades the answers to one task. A worker keeps a grader for each recent task, so it may cache what it parses."""

    @property
    def needs(self) -> GraderNeeds:
        """What grading requires. With `answer`, a verdict can be recomputed. With `live_box`, the solver's attempt also
        grades."""

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict: ...


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str  # of the decompressed content

    max_bytes: int = MAX_FILE_BYTES

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Cache:
    """What a taskset may use to load its dataset. Anything in `folder` may be deleted at any time."""

    folder: Path
    fetch: Callable[[Download], Path]
    notify: Callable[[str], None]
    is_offline: bool = False


@dataclass(frozen=True)
class Dataset:
    info: DatasetInfo
    tasks: Mapping[str, Task]


class Sample(NamedTuple):
    task_id: str
    answer: Answer


@dataclass(frozen=True)
class Description:
    """What a report says about a run's tasks, beyond the score."""

    groups: Mapping[str, Mapping[str, Sequence[str]]] = field(default_factory=dict)  # task ids, by view and value
    qualifiers: Sequence[str] = ()
    notes: Sequence[Note] = ()
    trial_notes: Mapping[str, str] = field(default_factory=dict)  # the text of each kind of `Verdict.notes`


class Taskset(Protocol):
    """A benchmark's tasks, solver and grader. `solver` and `grader` run on workers, which never have the whole
    dataset."""

    def with_options(self, given: Mapping[str, Any]) -> "Taskset":
        """Returns the taskset with these options. Raises BadInput for an unknown option or an invalid value."""

    @property
    def options(self) -> dict[str, Any]:
        """The options to record in the manifest, in canonical form. Workers get no others."""

    @property
    def grader_digest(self) -> str:
        """A digest that changes whenever a verdict could change."""

    @property
    def rewards(self) -> Sequence[str]:
        """The names of the rewards, the headline last."""

    @property
    def downloads(self) -> Sequence[Download]: ...

    @property
    def bundled_samples(self) -> Path | None: ...

    @property
    def upstream_names(self) -> Sequence[str]:
        """The files that `upstream_files` may give."""

    def limits(self, given: Limits) -> Limits:
        """Fills in the taskset's defaults for the limits that the user did not set."""

    def load(self, path: Path | None, cache: Cache) -> Dataset: ...

    def select(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        """Filters the tasks by the taskset's options. `info` still describes the whole dataset."""

    def has_reference(self, task: Task) -> bool: ...

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]: ...

    def model_spec(self, name: str, given: Generation, repeats: int) -> ModelSpec:
        """Fills in the generation settings that the user did not set."""

    def extract_again(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer: ...

    def solver(self, spec: SolverSpec) -> Solver: ...

    def grader(self, task: Task) -> Grader: ...

    def describe(self, tasks: Iterable[Task]) -> Description:
        """Describes the tasks for the report. `tasks` is lazy: each task is read from the store during iteration."""

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        """Results in the benchmark's own layout, as chunks of text by file name. Records come by task."""


@runtime_checkable
class LeaderboardTaskset(Taskset, Protocol):
    """A taskset whose headline reward follows a leaderboard's rules, even where they misjudge an answer."""

    def by_own_rules(self) -> Taskset:
        """The same tasks with evalplane's extraction and comparison alone, as rewards need them."""


@dataclass(frozen=True)
class Needs:
    """What an agent's task asks of a run."""

    box: bool = False
    images: Sequence[str] = ()
    builds: bool = False
    variables: Sequence[str] = ()
    live_box: str = ""  # why the task cannot be graded from stored answers alone
    fits_outside_agents: bool = False
    refusals: Sequence[str] = ()  # the task's requirements that no run can meet


@runtime_checkable
class AgentTaskset(Taskset, Protocol):
    """A taskset for agents. Its attempts have a `Workshop`, and its verdicts are never cached."""

    @property
    def name(self) -> str:
        """The name to record in the manifest."""

    @property
    def is_judged(self) -> bool: ...

    @property
    def full_reward(self) -> float | None:
        """The reward that a correct reference solution earns, if known."""

    def needs(self, task: Task, solver: str) -> Needs:
        """What the task requires of a run. `solver` is the solver's kind."""
