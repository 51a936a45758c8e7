"""What a solver or a grader may use, and what the worker expects of them.

Solvers and graders return what the candidate did, and raise what went wrong around it (`InfraFault`, `StopRun`). Only
the worker retries and commits.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any, BinaryIO, Literal, Protocol, cast, runtime_checkable

from evalplane.domain.agents import AgentInput
from evalplane.domain.boxes import Box, BoxSpec
from evalplane.domain.datasets import Cache
from evalplane.domain.errors import BadInput, InfraFault
from evalplane.domain.limits import Limits
from evalplane.domain.models import ModelCall, ModelRequest
from evalplane.domain.programs import Cases, Invocation, Outcome, ProgramResult, Runnable
from evalplane.domain.rewards import GradingJob, Tests, as_tests, is_published_row, read_row_tests
from evalplane.domain.runtimes import Runtime, check_file_name
from evalplane.domain.traces import Trace
from evalplane.domain.trials import Answer, Task, Verdict

# With `answer`, a verdict can be computed again. With `live_box`, the attempt that solves the task also grades it.
GraderNeeds = Literal["answer", "model", "live_box"]


class Model(Protocol):
    async def complete(self, request: ModelRequest) -> ModelCall:
        """Calls the model with the run's settings and the trial's seed, under rate limits, retries and the budget."""


class Context(ABC):
    """The only way from a solver or a grader to sandboxes, models and files. Each attempt and each reward has its own.

    A reward has only warm boxes and the task's files, so the other methods raise there.
    """

    limits: Limits
    runtime: Runtime
    sample: int = 0
    builds: dict[tuple[str, str], Invocation]  # by language and source, kept for counting the passed tests

    async def run_tests(self, program: str, tests: Tests | Mapping[str, Any], language: str | None = None) -> Verdict:
        """Runs the program on the tests in a warm box, with the taskset's runtime and the run's limits.

        `tests` may be a row of a published data set. Without `language`, the program is in the runtime's only other
        language, or else in Python.
        """
        if is_published_row(tests):
            read, defect = read_row_tests(cast(Mapping[str, Any], tests))
            if not read:
                raise InfraFault(f"the row has no usable tests: {defect}", retry=False)
            tests = read
        else:
            tests = as_tests(tests)
            tests.check_is_json()
        limits = tests.limits_from(self.limits, is_python=not self.runtime.find(language))
        job = GradingJob(program=program, tests=tests, runtime=self.runtime, limits=limits, language=language)
        return await self.run_job(job)

    async def run_program(
        self,
        source: str,
        language: str | None = None,
        *,
        stdin: str = "",
        files: Mapping[str, str | bytes] | None = None,
        limits: Limits | None = None,
    ) -> ProgramResult:
        """Builds a program in one of the runtime's other languages, and runs it once within `limits.time`.

        `files` lie beside the source during the build and the run. By default the limits are the run's.
        """
        from evalplane.grading.builds import run_program  # Imported late: most runs have only Python.

        found = self.runtime.find(language)
        if not found:
            raise BadInput("run_program needs a language beside Python: name one of the taskset's runtime")
        given = {
            check_file_name(path): content.encode("utf-8", "replace") if isinstance(content, str) else content
            for path, content in (files or {}).items()
        }
        return await run_program(self.execute, found, source, stdin.encode(), given, limits or self.limits)

    @abstractmethod
    async def run_job(self, job: GradingJob) -> Verdict:
        """Like `run_tests`, with the job's own limits."""

    @abstractmethod
    def execute(self, program: Runnable, cases: Cases) -> AsyncGenerator[Outcome, None]:
        """Yields the program's raw results, from a fresh process of a warm box. Closing the generator ends it."""

    @abstractmethod
    async def open(self, digest: str) -> BinaryIO:
        """Opens one of the task's files, checked against its digest. The caller closes it."""

    @abstractmethod
    async def once(self, key: str, make: Callable[["Context"], Awaitable[bytes]]) -> bytes:
        """Computes a value once for this task, grader and runtime, and caches it for all workers and runs."""

    async def box(self, spec: BoxSpec) -> Box:
        """Starts a full box, which is stopped when the attempt ends."""
        raise _unavailable("box")

    @property
    def runs_images(self) -> bool:
        """Whether a box may have an `image`. If not, it may have a `layer`."""
        return False

    @property
    def has_volumes(self) -> bool:
        """Whether a box may have `mounts`."""
        return False

    @property
    def cache(self) -> Cache:
        """The cache of the machine that runs the boxes, for what they are prepared from."""
        raise _unavailable("cache")

    def live_box(self) -> Box | None:
        """The solver's box. There is none when stored answers are graded."""
        return None

    def set_live_box(self, box: Box) -> None:
        raise _unavailable("set_live_box")

    def model(self, role: str) -> Model:
        raise _unavailable("model")

    async def agent(self, role: str, brief: AgentInput) -> Trace:
        """Runs an agent. Its trace is added to the answer or the verdict."""
        raise _unavailable("agent")

    async def store(self, file: BinaryIO) -> str:
        """Stores a file for as long as the run lasts, and returns the digest for `open`."""
        raise _unavailable("store")

    def variable(self, name: str) -> str | None:
        """Reads an environment variable that `--pass-env` names. Its value is kept out of answers and verdicts."""
        return None


def _unavailable(method: str) -> InfraFault:
    return InfraFault(f"this task's grader needs ctx.{method}, which a reward does not have", retry=False)


class Solver(Protocol):
    async def solve(self, task: Task, ctx: Context) -> Answer: ...


class Grader(Protocol):
    """Grades the answers to one task. A worker keeps a grader for each recent task, so it may cache what it parses."""

    @property
    def needs(self) -> GraderNeeds: ...

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict: ...


@runtime_checkable
class CountingGrader(Protocol):
    """A grader that can continue after a test has failed, for a reward that is a fraction."""

    async def count(self, task: Task, answer: Answer, verdict: Verdict, ctx: Context) -> tuple[int, int]:
        """How many tests pass, and how many there are. `verdict` is what `grade` returned."""
