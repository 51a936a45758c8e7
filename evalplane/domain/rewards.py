"""The requests and responses of the reward API, which trainers call."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_serializer,
    model_validator,
)

from evalplane.domain.base import Frozen, optional, sha256, with_long_integers, without_pydantic_prefix
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import TEST_LIMITS, GivenLimits, Limits
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.domain.trials import Verdict

MAX_ITEMS, MAX_TESTS = 4096, 100_000
MAX_BODY_BYTES = 64 << 20

_MAX_CHARACTERS = 1 << 20
# Contests set their limits for compiled programs, and judge Python with PyPy or with more time.
_PYTHON_TIME_FACTOR = 3
# A problem may have hundreds of tests. The maximum is below the deadline of veRL's reward functions.
_SUITE_SECONDS_PER_TEST, _MAX_SUITE_SECONDS = 2.0, 240.0

RewardKind = Literal["all", "fraction"]
BUILT_IN_CHECKERS = ("any_case", "any_order")


def ordered_json(value: Any) -> bytes:
    """Raises TypeError for what JSON cannot hold."""
    return with_long_integers(json.dumps, value, separators=(",", ":")).encode()


def parse_ordered_json(text: str | bytes) -> Any:
    return with_long_integers(json.loads, text)


def _check_length(text: str) -> str:
    # pydantic's own `max_length` refuses a lone surrogate, which a model can produce.
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"should have at most {_MAX_CHARACTERS:,} characters")
    return text


def _check_name(name: str) -> str:
    name = name.removeprefix("Solution().").removeprefix("Solution.")  # LeetCode datasets use these prefixes.
    if not (len(name) <= 200 and name.isidentifier()):
        raise ValueError("should be the name of a function")
    return name


def _as_labels(given: Any) -> Any:
    """Validates labels. Numbers become strings, since a trainer passes its step as a number."""
    if not isinstance(given, dict):
        return given
    labels = {key: str(value) if type(value) in (int, float) else value for key, value in given.items()}
    if len(labels) > 16 or any(not 0 < len(str(key)) <= 100 or len(str(labels[key])) > 100 for key in labels):
        raise ValueError("takes up to 16 labels, with keys and values of up to 100 characters")
    return labels


Source = Annotated[str, AfterValidator(_check_length)]
Labels = Annotated[dict[str, str], BeforeValidator(_as_labels)]


class FunctionCase(Frozen):
    args: list[Any]
    expected: Any


class StdioCase(Frozen):
    input: str
    output: str


class Tests(Frozen):
    """A task's own tests, in one of three forms: `asserts`, `cases` or `stdio`."""

    __test__ = False  # Stops pytest from collecting this class.

    asserts: Source | list[Source] | None = Field(default=None, description="Python, as a module or as single tests.")
    cases: Annotated[list[FunctionCase], Field(max_length=MAX_TESTS)] | None = None
    stdio: Annotated[list[StdioCase], Field(max_length=MAX_TESTS)] | None = None
    entry_point: Annotated[str, AfterValidator(_check_name)] | None = None
    setup: Source = Field(default="", description="Runs before the asserts, in their process.")
    preamble: Source = Field(default="", description="Runs before the program. Asserts get a copy of their own.")
    checker: Source = Field(
        default="", description="`any_case` or `any_order`, or for `stdio` defines check(input, expected, output)."
    )
    float_tolerance: Annotated[float, Field(ge=0, le=0.1)] | None = Field(
        default=None, description="By default 1e-6 for `cases`, and none for `stdio`."
    )
    rules: Literal["plain", "livecodebench", "leetcode", "apps", "codecontests", "kodcode"] = Field(
        default="plain",
        description="`livecodebench` adds its imports, and in cases takes a returned tuple for a list. "
        "`leetcode` also adds the list and tree classes, and their helpers. The others are those data sets' own.",
    )
    time_limit: Annotated[float, Field(gt=0, le=60)] | None = Field(
        default=None, description="The seconds that the problem's judge allows a compiled program for each test."
    )
    may_wrap_results: Literal["none", "methods", "any"] = Field(
        default="none", description="For `cases` with `apps` rules: which programs may return [x] where x is expected."
    )

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [name for name in ("asserts", "cases", "stdio") if getattr(self, name) is not None]
        if len(forms) != 1:
            raise ValueError("should have one of asserts, cases and stdio")
        form = forms[0]
        if not getattr(self, form):
            raise ValueError(f"{form} is empty, and a task needs at least one test")
        if form == "cases" and not self.entry_point:
            raise ValueError("cases need an entry_point")
        foreign = {"asserts": ("checker", "float_tolerance"), "cases": ("setup", "checker"), "stdio": ("setup",)}
        for name in foreign[form]:
            if getattr(self, name) and (form, getattr(self, name)) != ("cases", "any_order"):
                raise ValueError(f"{name} does not go with {form}")
        return self

    @cached_property
    def data(self) -> bytes:
        """The tests as JSON. Keys keep their order, since a program can see the order of a dict that it is given."""
        return ordered_json(self.model_dump(exclude_defaults=True))

    @classmethod
    def from_data(cls, data: str | bytes) -> Self:
        return cls.model_validate(parse_ordered_json(data))

    @cached_property
    def digest(self) -> str:
        return sha256(self.data)

    def capped(self, max_tests: int | None) -> "Tests":
        """Keeps the tests with the longest inputs, in their order. A module of asserts is kept whole."""
        form = "stdio" if self.stdio else "cases" if self.cases else "asserts"
        tests = getattr(self, form)
        if max_tests is None or isinstance(tests, str) or len(tests) <= max_tests:
            return self
        sizes = {place: size for place, test in enumerate(tests) if (size := _input_size(test)) is not None}
        dropped = set(sorted(sizes, key=lambda place: -sizes[place])[max_tests:])
        kept = [test for place, test in enumerate(tests) if place not in dropped]
        return self.model_construct(**{**{name: getattr(self, name) for name in Tests.model_fields}, form: kept})

    def limits_from(self, limits: Limits, *, is_python: bool, maximums: Mapping[str, float] | None = None) -> Limits:
        """A published problem's own time limits take the place of those that were not given, up to a server's
        `maximums`."""
        own: dict[str, float] = {}
        if self.time_limit:
            own["time"] = self.time_limit * (_PYTHON_TIME_FACTOR if is_python else 1)
        if self.rules in ("apps", "codecontests"):
            tests = len(self.stdio or self.cases or ())
            own["suite_time"] = min(max(tests * _SUITE_SECONDS_PER_TEST, limits.suite_time), _MAX_SUITE_SECONDS)
        own = {name: min(value, (maximums or own)[name]) for name, value in own.items() if name in limits.replaceable()}
        return limits.model_copy(update={**own, "fixed": ()}) if own or limits.fixed else limits

    def check_is_json(self) -> None:
        """Raises BadInput unless the cases mean the same after they are stored as JSON."""
        if self._json_problem:
            raise BadInput(f"cases hold only what JSON can, so use asserts: {self._json_problem}")

    @cached_property
    def _json_problem(self) -> str:
        try:
            is_changed = self.cases and parse_ordered_json(self.data) != self.model_dump(exclude_defaults=True)
        except (TypeError, ValueError) as error:
            return str(error)
        return "a tuple would become a list, or a key a string" if is_changed else ""


def _input_size(test: StdioCase | FunctionCase | str) -> int | None:
    """None for an item of `asserts` that may set up the others."""
    if isinstance(test, str):
        return len(test) if test.startswith(("assert ", "_result = ")) else None
    return len(test.input) if isinstance(test, StdioCase) else len(ordered_json(test.args))


def _from_row(given: Any) -> Any:
    if isinstance(given, Tests) or (isinstance(given, dict) and _is_own_layout(given)):
        return given
    from evalplane.domain.dataset_rows.layouts import read_tests  # Its patterns take a while to compile.

    return read_tests(given)


def _is_own_layout(given: Mapping[str, Any]) -> bool:
    has_form = any(given.get(name) is not None for name in ("asserts", "cases", "stdio"))
    return has_form and all(name in Tests.model_fields and value is not None for name, value in given.items())


# `Tests`, or a row of a published data set.
GivenTests = Annotated[
    Tests, BeforeValidator(_from_row, json_schema_input_type=Tests | dict[str, Any] | list[Any] | str)
]


def as_tests(given: object) -> Tests:
    """Raises ValueError unless this is `Tests`, its fields, or a row of a published data set."""
    return Tests.model_validate(_from_row(given))


def read_row_tests(row: Mapping[str, Any]) -> tuple[Tests | None, str]:
    """Returns the tests of a published row, or else why it has none."""
    try:
        tests = as_tests(row)
        tests.data  # noqa: B018  # A Python repr may hold what JSON cannot.
    except ValidationError as error:
        first = error.errors()[0]
        return None, ": ".join([*map(str, first["loc"][:1]), without_pydantic_prefix(first["msg"])])
    except (TypeError, ValueError) as error:
        return None, str(error)
    return tests, ""


def is_published_row(given: Any) -> bool:
    if not isinstance(given, Mapping) or _is_own_layout(given):
        return False
    from evalplane.domain.dataset_rows.layouts import TEST_FIELDS

    return not TEST_FIELDS.isdisjoint(given)


class GradingJob(Frozen):
    """Everything that decides a program's verdict, as plain data. It runs the same in a trial or a reward request, in
    this process or in a Ray actor."""

    program: str
    tests: Tests
    runtime: Runtime = DEFAULT_RUNTIME
    limits: Limits = TEST_LIMITS
    language: str | None = optional(None, "By default, the runtime's only other language, or else Python.")


class RewardTarget(Frozen):
    """What an answer is graded on."""

    taskset: Annotated[str, Field(max_length=200)] | None = None
    task_id: Annotated[str, Field(max_length=200)] | None = None
    tests: GivenTests | None = None
    language: Annotated[str, Field(max_length=100)] | None = optional(
        None, "Of a program with `stdio` tests of its own. By default, python."
    )
    is_row: bool = optional(
        False, "Set when `tests` is a published row. If its tests are broken, only its rewards are missing."
    )
    row_defect: str = optional("", "Set in place of `tests` for a row whose tests cannot be read.")

    @model_validator(mode="before")
    @classmethod
    def _read_row(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and is_published_row(fields.get("tests"))):
            return fields
        tests, defect = read_row_tests(fields["tests"])
        return {**fields, "tests": tests, "is_row": True, "row_defect": defect}

    @field_serializer("tests", mode="wrap")
    def _dump_tests(self, tests: Tests | None, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """Some rows expect a number that is not finite, which a request's body can hold only inside JSON text."""
        if tests and self.is_row and tests.cases and (b"Infinity" in tests.data or b"NaN" in tests.data):
            return {"tests": tests.data.decode()}
        return dump(tests)

    @property
    def has_own_tests(self) -> bool:
        return bool(self.tests or self.row_defect)


class RewardItem(RewardTarget):
    """One answer, and what to grade it on: its own `tests`, or a `taskset` and a `task_id`."""

    completion: Source | None = Field(default=None, description="A model's reply. The program is found in it.")
    code: Source | None = Field(default=None, description="A program, which is graded as it stands.")

    @model_validator(mode="after")
    def _has_one_answer(self) -> Self:
        if (self.completion is None) == (self.code is None):
            raise ValueError("should have a completion or code, and not both")
        return self


class RewardRequest(RewardTarget):
    """A batch of answers to grade. Its `taskset`, `task_id` and `tests` are the defaults for its items."""

    items: Annotated[list[RewardItem], Field(min_length=1, max_length=MAX_ITEMS)]
    reward: RewardKind = Field(default="all", description="1 if every test passes, or the share that do.")
    max_tests: Annotated[int, Field(ge=1)] | None = optional(None, "Run only this many, with the longest inputs.")
    limits: GivenLimits = Limits()
    labels: Labels = {}
    cache: bool = True
    deadline: Annotated[float, Field(gt=0, le=86_400)] = Field(
        default=600.0, description="Seconds after which what is not graded is reported as missing."
    )
    wait: Annotated[float, Field(ge=0, le=86_400)] | None = Field(
        default=None, description="Seconds after which the answer is a ticket. By default it waits for the rewards."
    )


Completions = Sequence[str | Mapping[str, Any] | RewardItem]


def build_request(completions: Completions, settings: Mapping[str, Any]) -> RewardRequest:
    """Builds a request from Python values, and checks that its tests can be stored as JSON."""
    if isinstance(completions, str):
        raise BadInput("give a list of completions, and not one string")
    items = [{"completion": item} if isinstance(item, str) else item for item in completions]
    try:
        request = RewardRequest.model_validate({**settings, "items": items})
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{'.'.join(map(str, first['loc']))}: {without_pydantic_prefix(first['msg'])}") from None
    for target in (request, *request.items):
        if target.tests and not target.is_row:
            target.tests.check_is_json()
    return request


class Reward(Frozen):
    reward: float | None = Field(description="Null if the grader had a fault, which is never reported as 0.")
    verdict: Verdict
    passed_tests: int | None = Field(default=None, description="Counted only for a fraction.")
    total_tests: int | None = None
    key: str = Field(
        description="The digest of program, tests, grader, runtime, limits and kind of reward. Empty for a broken item."
    )
    grader_digest: str | None = optional(None, "The grader's digest. The first release's records have none.")
    cached_from: str | None = Field(default=None, description="The request that first computed it.")


class RewardSummary(Frozen):
    id: str
    state: Literal["pending", "finished"]
    owner: str
    labels: dict[str, str]
    created_at: datetime
    expires_at: datetime
    items: int
    missing: int = 0
    mean: float | None = Field(default=None, description="The mean of the rewards that are not missing.")


class Grading(Frozen):
    """The machine and runtime that computed the rewards."""

    version: str
    host: str
    tier: str
    python: str
    runtime_digest: str


class RewardBatch(RewardSummary):
    """A request's rewards. While it is pending, it is a ticket whose `id` can be polled."""

    format_version: Literal[1] = 1
    rewards: list[Reward] | None = Field(default=None, description="In the order of the items.")
    graded_by: Grading | None = None


class Replayed(Frozen):
    item: int
    recorded: Reward
    replayed: Reward


class Replay(Frozen):
    id: str
    items: int
    differences: list[Replayed] = Field(description="Items whose reward or status has changed.")
    changed_keys: int = Field(description="Items whose tests, grader, runtime or limits have changed.")
    recorded_graders: list[str | None] = Field(default=[], description="Their digests. Null is the first release's.")
    replayed_graders: list[str] = []


class Deleted(Frozen):
    requests: int


class CountingTimedOut(Exception):
    """Raised by `Context.execute` when the time for counting passes is over. The remaining tests count as failed."""
