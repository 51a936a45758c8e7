"""The module in which tests run: resolves their names and runs their steps. The program may be in any process."""

from __future__ import annotations

import builtins
import importlib
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ..runner import job, wire
from .frameworks import TESTS_FILE, PytestRunner, UnittestRunner
from .link import TESTS_MODULE

if TYPE_CHECKING:
    from .guards import Guard

STATUSES = {wire.NOT_COMPILED: "compile_error", wire.OUT_OF_MEMORY: "oom", wire.VIOLATED: "policy_violation"}

# Many datasets' asserts rely on the program's imports. They get the real modules, never the program's versions.
_MODULES = (
    "bisect cmath collections copy datetime decimal fractions functools heapq itertools json math numpy operator os "
    "pytest random re statistics string sys time typing unittest"
)
USUAL_NAMES = {name: (name, "") for name in _MODULES.split()} | {"np": ("numpy", ""), "isclose": ("math", "isclose")}
# Supplied only if the task names what it asks for. Otherwise the program may be expected to define them.
FURTHER_NAMES = {
    **{name: (name, "") for name in ("asyncio", "contextlib", "io", "pandas", "shutil", "tempfile")},
    **{name: ("collections", name) for name in ("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple")},
    **{name: ("typing", name) for name in ("Any", "Callable", "Dict", "List", "Optional", "Set", "Tuple", "Union")},
    **{name: ("math", name) for name in ("inf", "nan", "pi", "sqrt")},
    **{name: ("unittest.mock", name) for name in ("MagicMock", "Mock", "mock_open", "patch")},
    "Decimal": ("decimal", "Decimal"),
    "Fraction": ("fractions", "Fraction"),
    "deepcopy": ("copy", "deepcopy"),
    "pd": ("pandas", ""),
    "mock": ("unittest.mock", ""),
    "reduce": ("functools", "reduce"),
}
# Tests patch these, and then expect to see their own mock.
_LIVE_BUILTINS = ("input", "open", "print")
_BUILTINS = {name: value for name, value in vars(builtins).items() if name not in _LIVE_BUILTINS}


class SuitePlan(NamedTuple):
    """What the worker has found out about the tests. It holds no expected value, so the program may see it."""

    entry_point: str = ""
    is_named: bool = False  # The tests take only `asked` from the program.
    asked: tuple[str, ...] = ()  # from the program, whatever else has that name
    helpers: tuple[str, ...] = ()  # from the tests' own copy of the preamble, if that has them
    others: tuple[str, ...] = ()  # all other names that the tests use and do not define
    judges: tuple[str, ...] = ()  # those that decide whether a result is right, so the program may not supply them
    optional: tuple[str, ...] = ()  # those of them that come from FURTHER_NAMES, unless the program has them
    imports: tuple[str, ...] = ()  # statements that have to work
    shares_process: bool = False
    needs_pytest: bool = False
    may_skip: bool = False


class StepResult(NamedTuple):
    kind: str  # a status, or "skipped", "killed" or "broken"
    reason: str = ""
    actual: str = ""
    is_last: bool = False  # No further test can run in this process.
    is_doubtful: bool = False  # The tests may be at fault.


PASSED = StepResult("passed")


class CannotRun(Exception):
    """The tests or the preamble are at fault."""


def run_preamble(preamble: str) -> types.ModuleType:
    module = sys.modules["solution"] = types.ModuleType("solution")
    try:
        exec(compile(preamble, "preamble.py", "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        raise CannotRun(f"the preamble fails: {job.explain(error)[1] or type(error).__name__}") from None
    return module


def load_program(source: str, module: types.ModuleType, plan: SuitePlan, reporter: Any) -> Callable[[str], Any] | None:
    """Runs the program. Returns a function that looks up a name that it defines, or raises AttributeError."""
    inherited, names = dict(vars(module)), vars(module)
    code = job.prepare(source, "", module, reporter)
    if code is None:
        return None
    exec(code, names)

    def find(name: str) -> Any:
        owner = names.get("Solution")
        is_method = owner is not inherited.get("Solution") and not name.startswith("__") and hasattr(owner, name)
        # A name from the preamble counts as the program's only if the program imports it too.
        is_own = name in names and (names[name] is not inherited.get(name, ...) or name in code.co_names)
        if is_method and (name == plan.entry_point or not is_own):
            return getattr(names["Solution"](), name)
        if not is_own and (name in plan.asked or name not in names):
            raise AttributeError(f"the program does not define {name}")
        return names[name]

    return find


class _Builtins(dict):  # type: ignore[type-arg]
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(_BUILTINS)
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


class Suite:
    """The tests' namespace. It is created before the program starts, so an error here is never the program's."""

    def __init__(self, plan: SuitePlan, preamble: types.ModuleType) -> None:
        self.module, self.preamble = types.ModuleType(TESTS_MODULE), vars(preamble)
        self.guard: Guard | None = None
        self._plan, self._usual = plan, {**USUAL_NAMES, **FURTHER_NAMES} if plan.is_named else USUAL_NAMES
        self._find: Callable[[str], Any] = preamble.__getattribute__
        self._entry_point: Any = None
        self._lacking, self._was_skipped = "", False
        self._solution = types.ModuleType("solution")
        # `from solution import *` must not bring the program's own `sorted`. Its names are found without that.
        vars(self._solution).update(__all__=[], __getattr__=self._import_from_solution)
        self._builtins = _Builtins(self._look_up)
        self._builtins.update(__import__=self._import, __run_test__=self._run_test, __finish__=self._finish)
        self._builtins.update(__solution__=self._solution, __program_name__="solution")
        self._builtins.update({name: self.preamble[name] for name in plan.helpers if name in self.preamble})
        for name in plan.asked:
            self._builtins.pop(name, None)
        vars(self.module).update(__builtins__=self._builtins, __file__=TESTS_FILE)
        try:
            self._check_names()
            self._runner = (PytestRunner if plan.needs_pytest else UnittestRunner)(self._may_skip)
        except ImportError as error:
            raise CannotRun(f"{type(error).__name__}: {error}") from None

    def attach(self, find: Callable[[str], Any], guard: Guard | None = None) -> None:
        """Connects the tests to the loaded program. Raises AttributeError if it lacks the entry point."""
        self._find, self.guard = find, guard
        self._builtins["__guard__"] = guard
        sys.modules[TESTS_MODULE] = self.module
        if not guard:
            sys.modules["solution"] = self._solution
        if self._plan.entry_point:
            self._entry_point = find(self._plan.entry_point)
        for name in self._plan.asked:  # A helper may call what is asked for.
            self.preamble[name] = lambda *given, _name=name, **named: self._take(_name)(*given, **named)

    def run(self, steps: list[str]) -> StepResult:
        """Runs the setup steps and then the test, which is the last step. Raises whatever made it fail."""
        self._lacking, self._was_skipped = "", False
        for place, step in enumerate(steps, start=1):
            if self.guard and place == len(steps):
                self.guard.watch(self.module, step)
            tree = self.guard.rewrite(step) if self.guard else step
            exec(compile(tree, TESTS_FILE, "exec", dont_inherit=True), vars(self.module))
        if self._lacking:  # A test that expects an exception must not pass on this one.
            raise NameError(self._lacking)
        return StepResult("skipped") if self._was_skipped else PASSED

    def explain(self, error: BaseException) -> StepResult:
        if type(error).__name__ == "Failed":  # pytest's, which is no AssertionError
            return StepResult("test_failure", f"Failed: {error}"[:500], is_doubtful=True)
        kind, reason = vars(error).get("_explained") or job.explain(error)
        is_doubtful = not isinstance(error, AssertionError) and not is_from_the_program(error)
        return StepResult(STATUSES.get(kind, "test_failure"), reason[:500], is_doubtful=is_doubtful)

    def _check_names(self) -> None:
        imported: dict[str, Any] = {}
        for statement in self._plan.imports:
            exec(statement, imported)
        for name in self._plan.others:
            if name in imported or name in self._builtins or name in _LIVE_BUILTINS:
                continue
            if name in self._usual:
                self._builtins[name] = self._usual_value(name)
            elif name in self._plan.judges:
                raise CannotRun(
                    f"they use {name} and do not define it. It decides whether the program's result is right, so "
                    "define it in the setup or the preamble. If the task asks for it, import it from solution"
                )
            elif self._plan.is_named and name not in self.preamble:
                asked = ", ".join(self._plan.asked)
                raise CannotRun(
                    f"they use {name} and do not define it. The task asks the program only for {asked}, so define it "
                    "in the setup or the preamble, or import it from solution"
                )

    def _usual_value(self, name: str) -> Any:
        module, member = USUAL_NAMES.get(name) or FURTHER_NAMES[name]
        return getattr(importlib.import_module(module), member) if member else importlib.import_module(module)

    def _look_up(self, name: str) -> Any:
        if name not in self._plan.asked:
            if name in _LIVE_BUILTINS:
                return getattr(builtins, name)
            if name in self._usual:
                return self._usual_value(name)
            if self._plan.is_named:
                if name in self.preamble:
                    return self.preamble[name]
                raise NameError(f"name {name!r} is not defined")
        try:
            return self._take(name)
        except AttributeError:
            if name in self._plan.optional:
                return self._usual_value(name)
            if name in self._plan.asked or name in self._plan.others:
                self._lacking = f"the program does not define {name}"
            raise NameError(f"the program does not define {name}") from None

    def _take(self, name: str) -> Any:
        is_kept = name == self._plan.entry_point and self._entry_point is not None
        return self._entry_point if is_kept else self._find(name)

    def _import_from_solution(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_helper = name in self._plan.helpers and name in self.preamble
        return self.preamble[name] if is_helper else self._take(name)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if name == "solution" and fromlist:
            return self._solution
        return builtins.__import__(name, globals, locals, fromlist, level)

    def _run_test(self, owner: str, name: str) -> None:
        finished = self.guard.finished_tests if self.guard else None
        self._was_skipped = not self._runner.run(self.module, owner, name)
        if self.guard and self.guard.finished_tests == finished and not self._was_skipped:
            raise AssertionError("the test did not run to its end")

    def _finish(self, *known: str) -> None:
        self._runner.finish(self.module, known)

    def _may_skip(self, error: BaseException) -> bool:
        return self._plan.may_skip and not is_from_the_program(error)


def is_from_the_program(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__") != "solution":
        entry = entry.tb_next
    return bool(entry) or "_is_borrowed" in vars(error)
