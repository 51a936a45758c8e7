"""Runs tests that are code in the job's own process, and the program in a child of it.

The child is forked before any test has arrived, keeps no descriptor but its link, and may not look into its parent.
So it can neither read an expected value nor report a result.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import os
import signal
import sys
import types
from typing import Any, NoReturn

from . import frameworks, job, linux, wire
from .encoding import NotPlain, preview, to_plain
from .link import TESTS_MODULE, Broken, Lent, Link

_PR_SET_DUMPABLE = 4
_STATUSES = {wire.NOT_COMPILED: "compile_error", wire.OUT_OF_MEMORY: "oom", wire.VIOLATED: "policy_violation"}
# Many datasets' asserts count on the program's imports. They get the real modules, and never the program's word.
_USUAL_MODULES = (
    "bisect cmath collections copy datetime decimal fractions functools heapq itertools json math numpy operator os "
    "pytest random re statistics string sys time typing unittest"
)
_USUAL_NAMES = {name: (name, "") for name in _USUAL_MODULES.split()} | {
    "np": ("numpy", ""),
    "isclose": ("math", "isclose"),
}

# A status, or "killed" or "unsupported"; a reason; the last result; and whether no further test can run here.
Ruling = tuple[str, str, str, bool]


class _Complaint:
    """Stands in for the reporter, which the child does not have."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def fail(self, kind: int, message: str) -> None:
        self._link.send(kind, message)


def _be_the_program(source: str, preamble: str, reading: int, writing: int) -> NoReturn:
    try:
        linux.prctl(_PR_SET_DUMPABLE, 1)
        for descriptor in set(range(3, 32)) - {reading, writing}:
            os.closerange(descriptor, descriptor + 1)
        link, module = Link(reading, writing, is_guarded=False), types.ModuleType("solution")
        complaint: Any = _Complaint(link)
        try:
            if (code := job.prepare(source, preamble, module, complaint)) is None:
                os._exit(0)
            exec(code, module.__dict__)
        except BaseException as error:
            complaint.fail(*job.explain(error))
        else:
            link.send(wire.LOADED, link.pack(module))
            link.serve()
    finally:
        os._exit(0)


class _Names(dict):  # type: ignore[type-arg]
    """The tests' builtins. A name that neither they nor Python define is the program's."""

    def __init__(self, program: Lent) -> None:
        super().__init__(vars(builtins))
        self._program = program

    def __missing__(self, name: str) -> Any:
        if name in _USUAL_NAMES:
            module, member = _USUAL_NAMES[name]
            return getattr(importlib.import_module(module), member) if member else importlib.import_module(module)
        try:
            return getattr(self._program, name)
        except AttributeError:
            raise NameError(f"the program does not define {name}") from None


class Session:
    def __init__(self, source: str, preamble: str) -> None:
        linux.prctl(_PR_SET_DUMPABLE, 0)
        (reading, childs_writing), (childs_reading, writing) = os.pipe(), os.pipe()
        self._child = linux.fork_plainly()
        if not self._child:
            _be_the_program(source, preamble, childs_reading, childs_writing)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # As pid 1, this process then takes no signal from the program.
        os.close(childs_reading)
        os.close(childs_writing)
        self._link = Link(reading, writing, is_guarded=True)
        self._tests = types.ModuleType(TESTS_MODULE)
        self._not_loaded = self._wait_for_the_program()

    def run(self, steps: list[str]) -> Ruling:
        """Those before the last prepare it."""
        if self._not_loaded:
            return self._not_loaded
        self._link.last_result = ...
        try:
            for step in steps:
                exec(compile(step, "tests.py", "exec", dont_inherit=True), vars(self._tests))
        except BaseException as error:
            return self._lost() if self._link.is_broken else self._failed(error)
        return self._lost() if self._link.is_broken else ("passed", "", "", False)

    def _wait_for_the_program(self) -> Ruling | None:
        try:
            kind, said = self._link.receive()
            if kind != wire.LOADED:
                return _STATUSES.get(kind, "test_failure"), str(said)[:500], "", True
            if type(program := self._link.unpack(said)) is not Lent:
                return self._lost()
        except (Broken, Exception):
            return self._lost()
        solution = types.ModuleType("solution")
        # `from solution import *` must not bring the program's own `sorted`. Its names are found without that.
        vars(solution).update(__all__=[], __getattr__=program.__getattr__)
        names = _Names(program)
        names.update(__solution__=solution, __run_test__=frameworks.run)
        vars(self._tests)["__builtins__"] = names
        sys.modules.update({"solution": solution, TESTS_MODULE: self._tests, "pytest": frameworks.pytest})
        return None

    def _failed(self, error: BaseException) -> Ruling:
        is_programs = vars(error).get("_is_borrowed")
        if isinstance(error, frameworks.Unsupported) or (type(error) is ModuleNotFoundError and not is_programs):
            return "unsupported", str(error), "", True
        kind, reason = vars(error).get("_explained") or job.explain(error)
        actual = ""
        if isinstance(error, AssertionError) and not is_programs and self._link.last_result is not ...:
            actual = "<not plain data>"
            with contextlib.suppress(NotPlain, RecursionError):
                actual = preview(to_plain(self._link.last_result))
        return _STATUSES.get(kind, "test_failure"), reason[:500], actual, False

    def _lost(self) -> Ruling:
        if not self._link.has_ended:
            return "policy_violation", "wrote to the grader's channel", "", True
        code = os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1])
        if code == -signal.SIGSYS:
            ruling = "policy_violation", "made a forbidden system call", "", True
        else:
            how = f"exited with code {code}" if code >= 0 else f"crashed, or was ended by signal {-code}"
            ruling = "killed" if code == -signal.SIGKILL else "test_failure", how, "", True
        self._not_loaded = ruling
        return ruling

    @property
    def has_loaded(self) -> bool:
        return "__builtins__" in vars(self._tests)


def start(source: str, preamble: str) -> Any:
    """Gives the function to call for each test. Its result is a Ruling, and whether the program had loaded."""
    session = Session(source, preamble)
    return lambda steps: (*session.run(steps), session.has_loaded)
