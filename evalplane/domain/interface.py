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
        """Limited, retried and budgeted, with the run's sampling settings and the trial's seed."""


class Context(Protocol):
    """One for each attempt, and its only way to the world."""

    @property
    def limits(self) -> Limits: ...

    def model(self, role: str) -> Model: ...

    def execute(self, program: Program | Script, cases: Cases) -> AsyncGenerator[Outcome, None]:
        """Runs the program in a fresh process of a warm box. Closing the generator ends it."""

    async def open(self, digest: str) -> BinaryIO:
        """One of the task's files, checked against its digest. The caller closes it."""

    async def once(self, key: str, make: Callable[["Context"], Awaitable[bytes]]) -> bytes:
        """Makes something once for this task, grader and runtime, and shares it with all workers and runs."""

    @property
    def workshop(self) -> "Workshop":
        """Only a taskset for agents has one."""


class Workshop(Protocol):
    """What an attempt has for an agent's work. Its traces and egress decisions are added to the answer or verdict."""

    @property
    def sample(self) -> int: ...

    async def box(self, name: str, spec: BoxSpec) -> Box:
        """Starts a box, which is stopped when the attempt ends."""

    def started(self, name: str) -> Box | None:
        """A grader that needs the live box finds it here. There is none when stored answers are graded again."""

    def keep(self, name: str, box: Box) -> None:
        """Makes this the box that `started` gives for the name."""

    async def agent(self, role: str, brief: Brief) -> Trace: ...

    async def put(self, file: BinaryIO) -> str:
        """Stores a file for as long as the run lasts, and gives the digest for `Context.open`."""

    def variable(self, name: str) -> str | None:
        """Only one that the user passed on purpose. Its value is kept out of answers and verdicts."""


class Solver(Protocol):
    async def solve(self, task: Task, ctx: Context) -> Answer: ...


class Grader(Protocol):
    """A worker keeps one for each recent task, so it may hold what it has parsed."""

    @property
    def needs(self) -> GraderNeeds:
        """A verdict that needs only the answer can be derived again. With `live_box`, the solver's attempt grades."""

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict: ...


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str  # of the content, after gzip is undone

    max_bytes: int = MAX_FILE_BYTES

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Cache:
    """What loading a dataset may use. All in `folder` can be lost at any time."""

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
    """`solver` and `grader` run on workers, which have the task and never the dataset."""

    def with_options(self, given: Mapping[str, Any]) -> "Taskset":
        """Raises BadInput for an option that it does not have, or cannot take."""

    @property
    def options(self) -> dict[str, Any]:
        """Those that the manifest needs, in one spelling. A worker gets no others."""

    @property
    def grader_digest(self) -> str:
        """Changes whenever a verdict could."""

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
        """Fills in its own defaults where the user set nothing."""

    def load(self, path: Path | None, cache: Cache) -> Dataset: ...

    def select(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        """The tasks that its options admit. `info` stays that of the whole."""

    def has_reference(self, task: Task) -> bool: ...

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]: ...

    def model_spec(self, name: str, given: Generation, repeats: int) -> ModelSpec:
        """Fills in what the user left open."""

    def extract_again(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer: ...

    def solver(self, spec: SolverSpec) -> Solver: ...

    def grader(self, task: Task) -> Grader: ...

    def describe(self, tasks: Iterable[Task]) -> Description:
        """Each task is read from the store as it is taken."""

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        """Results in the benchmark's own layout, as chunks of text by file name. Records come by task."""


@runtime_checkable
class LeaderboardTaskset(Taskset, Protocol):
    """Its headline follows a leaderboard's rules, even where those fail a right answer or pass a wrong one."""

    def by_own_rules(self) -> Taskset:
        """The same tasks with evalplane's extraction and comparison alone, as rewards need them."""


@dataclass(frozen=True)
class Needs:
    """What an agent's task asks of a run."""

    box: bool = False
    images: Sequence[str] = ()
    builds: bool = False
    variables: Sequence[str] = ()
    live_box: str = ""  # why its stored answers are not enough to grade it
    fits_outside_agents: bool = False
    refusals: Sequence[str] = ()  # what it asks for that no run can give


@runtime_checkable
class AgentTaskset(Taskset, Protocol):
    """Its attempts have a workshop. Their verdicts are never cached."""

    @property
    def name(self) -> str:
        """For the manifest."""

    @property
    def is_judged(self) -> bool: ...

    @property
    def full_reward(self) -> float | None:
        """What a sound reference earns, where that is known."""

    def needs(self, task: Task, solver: str) -> Needs:
        """`solver` is its kind."""
