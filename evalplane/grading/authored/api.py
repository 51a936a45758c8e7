"""The public API for authors of tasksets."""

import base64
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, overload

from pydantic import BaseModel, ConfigDict, Field

from evalplane.domain.boxes import BoxSpec
from evalplane.grading.agents.rubrics import Rubric

if TYPE_CHECKING:
    from evalplane.grading.authored.trial import Trial

MARK = "__evalplane_hook__"

Prompt = str | Sequence[str | dict[str, Any]]  # text, the parts of one message, or chat messages
HookT = TypeVar("HookT", bound=Callable[..., Any])

_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}


class TaskData(BaseModel):
    """One task. It is stored as JSON, and workers get it from there."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )

    id: str | None = Field(default=None, description="By default, its place in the taskset.")


class Options(BaseModel):
    """A taskset's settings, which `--option KEY=VALUE` and a config's `[options]` give."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


TaskT = TypeVar("TaskT", bound=TaskData)


class Taskset(Generic[TaskT]):
    """Derive from this. Any method but `tasks`, `prompt` and `box_for` may be `async`. One instance serves many
    trials at once, so what belongs to a trial goes in `trial.state`."""

    Options: ClassVar[type[BaseModel]] = Options
    system: str = ""
    endless: ClassVar[bool] = False
    box: BoxSpec | None = None  # gives the agent a shell and file tools
    artifacts: Sequence[str] = ()  # If set, rewards run in a fresh box with these files, not the agent's box.
    keep_processes: bool = False  # Leaves all the agent's processes running for the rewards.
    judge: Rubric | None = None
    group_by: Sequence[str] = ()  # fields of the task, by which the report breaks the score down
    hook_seconds: float = 600.0

    def __init__(self, options: Any, dataset: Path | None = None) -> None:
        self.options = options
        self.dataset = dataset  # what --dataset names. Only `tasks` may read it.

    def tasks(self) -> Iterable[TaskT]:
        raise NotImplementedError("a taskset needs the method tasks")

    def prompt(self, task: TaskT) -> Prompt:
        raise NotImplementedError("a taskset needs the method prompt")

    def box_for(self, task: TaskT) -> BoxSpec | None:
        return self.box

    def setup(self, trial: "Trial[TaskT]") -> Any:
        """Runs before any solver, including nop."""

    async def solve(self, trial: "Trial[TaskT]") -> Any:
        """How a model answers. Replace it to compose agents."""
        await trial.agent()

    def reference(self, trial: "Trial[TaskT]") -> Any:
        """A right answer. Text that it returns becomes `trial.text`."""
        raise NotImplementedError


class Mark(NamedTuple):
    kind: str
    weight: float = 0.0


def _marked(function: HookT, mark: Mark) -> HookT:
    setattr(function, MARK, mark)
    return function


def tool(method: HookT) -> HookT:
    """Marks a method as a tool for the model. Its types give the schema, and its docstring the description. A parameter
    called `trial` is filled in. A `ToolError` goes back to the model."""
    return _marked(method, Mark("tool"))


def stop(method: HookT) -> HookT:
    """Marks a stop condition, which is checked after each round of tool calls. Returning True ends the agent's work."""
    return _marked(method, Mark("stop"))


def metric(method: HookT) -> HookT:
    """Marks a method whose value is recorded, but is not part of the reward."""
    return _marked(method, Mark("metric"))


@overload
def reward(method: HookT, /) -> HookT: ...
@overload
def reward(*, weight: float) -> Callable[[HookT], HookT]: ...
def reward(method: Any = None, /, *, weight: float = 1.0) -> Any:
    """Marks a reward. The trial's reward is their weighted mean. If all return a bool, the trial passes or fails."""
    if not (isinstance(weight, int | float) and 0 <= weight <= 1e6):
        raise ValueError("a reward's weight should be from 0 to 1,000,000. For a penalty, return a negative number.")
    mark = Mark("reward", weight)
    return _marked(method, mark) if method else lambda method: _marked(method, mark)


def image(data: bytes) -> dict[str, Any]:
    """A PNG, JPEG, GIF or WebP, as a part of a prompt or of a tool's result."""
    kind = next((kind for start, kind in _IMAGE_TYPES.items() if data.startswith(start)), None)
    if not kind:
        raise ValueError("an image should be the bytes of a PNG, JPEG, GIF or WebP file")
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{base64.b64encode(data).decode()}"}}
