"""Marks a taskset's methods as hooks, and calls an author's code so that it cannot harm other trials."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from evalplane.domain.agents import ToolError
from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import InfraFault, StopRun

_OURS = (str(Path(__file__).parents[1]), str(Path(asyncio.__file__).parent), contextlib.__file__, "<frozen")
_THREAD = "taskset hook"
_MARK = "__evalplane_hook__"

HookT = TypeVar("HookT", bound=Callable[..., Any])


class HookTimeout(InfraFault):
    pass


class Mark(NamedTuple):
    kind: str
    weight: float = 0.0
    method: Any = None  # bound to the taskset by `marked`


def _marked(function: HookT, mark: Mark) -> HookT:
    setattr(function, _MARK, mark)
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


def marked(taskset: object, kind: str) -> dict[str, Mark]:
    """The methods marked as `kind`, in definition order. An override of a marked method keeps the mark."""
    taskset = getattr(taskset, "__wrapped__", taskset)
    marks: dict[str, Mark] = {}
    for cls in reversed(type(taskset).__mro__):
        marks |= {
            name: mark for name, member in vars(cls).items() if isinstance(mark := getattr(member, _MARK, None), Mark)
        }
    bound = {name: mark._replace(method=getattr(taskset, name)) for name, mark in marks.items() if mark.kind == kind}
    return {name: mark for name, mark in bound.items() if callable(mark.method)}


def explained(error: BaseException) -> str:
    """Formats the error as a one-line summary, followed by the traceback of the author's own code."""
    details = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in details.stack if not frame.filename.startswith(_OURS)]
    details.stack = traceback.StackSummary.from_list(frames)
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}{place}\n{''.join(details.format())}"


@contextlib.contextmanager
def as_the_trials_fault(name: str, *let_through: type[Exception]) -> Iterator[None]:
    """Turns an error in the author's code into an InfraFault for this trial.

    Evalplane's own exceptions pass through, even from inside the author's TaskGroup. A CancelledError counts as the
    author's error unless this task was really cancelled, since it would otherwise end the attempt silently.
    """
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
            raise
        for kind in (StopRun, InfraFault, BoxOutOfMemory, *let_through):
            ours = next((leaf for leaf in _leaves(error) if isinstance(leaf, kind)), None)
            if ours:
                raise ours from None
        raise InfraFault(f"the taskset's {name} raised {explained(error)}", retry=False) from None


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


class HookCaller:
    """Calls one trial's hooks. Synchronous ones run one at a time in a thread, so that leases are still renewed."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._turn = seconds, asyncio.Lock()

    async def hook(self, function: Callable[..., Any], /, *arguments: Any, is_timed: bool = True) -> Any:
        with as_the_trials_fault(function.__name__):
            return await self._timed(function, self.call(function, *arguments), self._seconds if is_timed else None)

    async def tool(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        with as_the_trials_fault(function.__name__, ToolError):
            return await self._timed(function, self.call(function, **arguments), self._seconds)

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments, **named)
        async with self._turn:
            result = await _in_a_thread(lambda: function(*arguments, **named))
        return await result if inspect.isawaitable(result) else result

    @staticmethod
    async def _timed(function: Callable[..., Any], work: Awaitable[Any], seconds: float | None) -> Any:
        try:
            async with asyncio.timeout(seconds) as limit:
                return await work
        except TimeoutError:
            if not limit.expired():
                raise
            raise HookTimeout(f"the taskset's {function.__name__} took over {seconds:g} s", retry=False) from None


def is_any_running() -> bool:
    """Whether a hook's thread is still alive. A synchronous hook keeps running after its trial abandons it."""
    return any(thread.name == _THREAD for thread in threading.enumerate())


def _in_a_thread(work: Callable[[], Any]) -> Awaitable[Any]:
    """Runs `work` in its own daemon thread, so that a hang blocks neither storage calls nor the command's exit."""
    result: Future[Any] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                is_unfit = isinstance(error, StopIteration)  # asyncio futures reject StopIteration.
                result.set_exception(_wrapped(error) if is_unfit else error)
            except BaseException as error:
                result.set_exception(_wrapped(error))

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name=_THREAD, daemon=True).start()
    return asyncio.wrap_future(result)


def _wrapped(error: BaseException) -> Exception:
    return RuntimeError(repr(error)).with_traceback(error.__traceback__)
