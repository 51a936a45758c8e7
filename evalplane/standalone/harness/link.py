"""Lets the tests' process and the program's call each other. Data is copied, and other objects become proxies.

Records, such as the nodes of a tree, exist at both ends, and their fields are sent with each message that names them.
The tests' end is guarded: it lets the program use only the objects that a test has passed to it.
"""

from __future__ import annotations

import contextlib
import io
import sys
import types
from _thread import RLock
from collections.abc import Iterator
from typing import Any

from ..runner import job
from . import serialization
from .proxies import OPERATIONS, Proxy, describe_function, find_error_type, rebuild_error, wrap_function

TESTS_MODULE = "tests"
_MAX_LINE_BYTES = 128 << 20


class LinkBroken(BaseException):
    """The other process has exited, or has sent an invalid message."""


def record_classes(names: dict[str, Any]) -> dict[str, type]:
    """Returns the preamble's classes whose instances keep all their state in their fields."""
    return {
        name: kind
        for name, kind in names.items()
        if type(kind) is type and kind.__module__ == "solution" and kind.__bases__ == (object,) and kind.__dictoffset__
    }


class _StandIn(type):
    """The metaclass of the program's copy of a class that only the tests define."""

    original: Proxy

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls.original(*arguments, **keywords)


class _Records:
    """The records that exist at both ends. The tests' end numbers them up from 1, and the program's down from -1."""

    def __init__(self, link: Link, *, is_guarded: bool) -> None:
        self._link, self._is_guarded = link, is_guarded
        self.classes: dict[str, type] = {}
        self.names: dict[type, str] = {}
        self.unsent: dict[int, Any] = {}
        self._records: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}

    def refer(self, value: Any) -> list[Any] | None:
        kind = type(value)
        if kind not in self.names:
            is_plain = kind.__bases__ == (object,) and kind.__dictoffset__
            if not (self._is_guarded and kind.__module__ == TESTS_MODULE and is_plain):
                return None
            self.names[kind] = name = f"{kind.__name__}.{len(self.classes)}"
            self.classes[name] = kind
        number = self._numbers.get(id(value)) or (len(self._records) + 1) * (1 if self._is_guarded else -1)
        self._keep(number, value)
        self.unsent[number] = value
        return ["record", [number]]

    def resolve(self, number: int) -> Any:
        return self._records[number]

    def pack_unsent(self) -> list[Any]:
        """Packs the records as a flat list, so that a long chain of nodes needs no deep recursion."""
        rows = {}
        while self.unsent:
            number, record = self.unsent.popitem()
            if number not in rows:
                name = self.names[type(record)]
                original = self._link.pack(type(record)) if self._is_guarded and "." in name else None
                rows[number] = [number, name, original, self._link.pack(vars(record))]
        return list(rows.values())

    def update(self, rows: list[Any]) -> dict[int, Any]:
        for number, name, original, _ in rows:
            if name not in self.classes and not self._is_guarded:
                self.classes[name] = _StandIn(name.partition(".")[0], (), {"original": self._link.unpack(original)})
                self.names[self.classes[name]] = name
            if number not in self._records:
                self._keep(number, object.__new__(self.classes[name]))
        for number, _, _, tree in rows:
            record, fields = self._records[number], dict(self._link.unpack(tree))
            vars(record).clear()
            # A field must not hide a method, such as one that compares.
            vars(record).update({k: v for k, v in fields.items() if not callable(getattr(type(record), k, None))})
        return {row[0]: self._records[row[0]] for row in rows}

    def _keep(self, number: int, record: Any) -> None:
        self._records[number], self._numbers[id(record)] = record, number


class Link:
    def __init__(self, reading: int, writing: int, *, is_guarded: bool) -> None:
        self._reader, self._writer = open(reading, "rb"), open(writing, "wb")  # noqa: SIM115
        self.is_guarded, self._lock = is_guarded, RLock()
        self._own: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._borrowed: dict[int, Any] = {}
        self._fields_read: dict[int, tuple[Any, list[Any]]] = {}  # since the last call
        self._wrappers: dict[int, int] = {}
        self._records = _Records(self, is_guarded=is_guarded)
        self.is_broken = self.has_ended = False
        self.last_result: Any = ...

    def share_records(self, classes: dict[str, type]) -> None:
        self._records.classes.update(classes)
        self._records.names.update({kind: name for name, kind in classes.items()})

    def send(self, *message: Any) -> None:
        try:
            self._writer.write(serialization.to_line(message))
            self._writer.flush()
        except OSError:
            self.is_broken = self.has_ended = True
            raise LinkBroken from None

    def receive(self) -> list[Any]:
        with self._checking():
            line = self._reader.readline(_MAX_LINE_BYTES)
            self.has_ended = not line
            return list(serialization.from_line(line))

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            if self.is_broken:
                raise LinkBroken
            given = [*arguments, *keywords.values()]
            is_captured = self.is_guarded and (sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__)
            trees = [self._pack_argument(value) for value in given]
            if operation == "call":
                self._fields_read.clear()
            self.send("ask", operation, trees, list(keywords), is_captured, self._records.pack_unsent())
            while (message := self.receive())[:1] == ["ask"]:
                self._answer(message)
            with self._checking():
                kind, tree, changed, printed, records = message
                self._records.update(records)
                for place, change in changed:
                    if serialization.is_changeable(given[place]):
                        serialization.overwrite(given[place], self.unpack(change))
                if is_captured:
                    sys.stdout.write(printed[0])
                    sys.stderr.write(printed[1])
                if kind != "raised":
                    result = given[tree] if kind == "argument" else self.unpack(tree)
                    if operation == "call":
                        self.last_result = result
                    elif operation == "getattr" and self.is_guarded and serialization.is_changeable(result):
                        self._fields_read[id(result)] = result, given
                    return result
                error = self.unpack(tree)
                if not isinstance(error, (Exception, SystemExit)):
                    raise TypeError
            if isinstance(error, StopIteration) and operation != "next":  # It would end `all(map(...))` with a pass.
                error = RuntimeError("the program raised StopIteration")
            error.__dict__["_is_borrowed"] = True
            raise error

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def serve(self) -> None:
        while True:
            self._answer(self.receive())

    def pack(self, value: Any) -> Any:
        return serialization.pack(value, self._refer)

    def unpack(self, tree: Any) -> Any:
        return serialization.unpack(tree, self._resolve)

    def _pack_argument(self, value: Any) -> Any:
        """In `push(stack.items)` the program must get its own list, and not a copy of a copy."""
        if id(value) in self._fields_read:
            return ["field", [self.pack(part) for part in self._fields_read[id(value)][1]]]
        return self.pack(value)

    def _checking(self) -> _Checking:
        return _Checking(self)

    def _answer(self, message: list[Any]) -> None:
        with self._checking():
            _, operation, trees, names, is_captured, rows = message
            records = self._records.update(rows)
            given, perform = [self.unpack(tree) for tree in trees], OPERATIONS[operation]
        split, printed = len(given) - len(names), [io.StringIO(), io.StringIO()] if is_captured else []
        try:
            if self.is_guarded:
                self._check_access(operation, given)
            with _capturing(*printed) if printed else contextlib.nullcontext():
                result = perform(*given[:split], **dict(zip(names, given[split:])))
            same = [
                place for place, value in enumerate(given) if value is result and serialization.is_changeable(value)
            ]
            outcome = ("argument", same[0]) if same else ("returned", self.pack(result))
        except (Exception, SystemExit) as error:
            outcome = "raised", self.pack(error)
        now = ((place, self.pack(value)) for place, value in enumerate(given) if serialization.is_changeable(value))
        changed = [
            (place, tree) for place, tree in now if serialization.to_line(tree) != serialization.to_line(trees[place])
        ]
        self._records.unsent.update(records)
        self.send(*outcome, changed, [stream.getvalue() for stream in printed], self._records.pack_unsent())

    def _check_access(self, operation: str, given: list[Any]) -> None:
        """Limits what the program may do, since a function's globals or a frame would reveal the expected values."""
        target = given[0]
        if id(target) not in self._numbers or operation in ("find", "probe", "copy", "deepcopy"):
            raise TypeError("the tests have not lent this object")
        if operation in ("getattr", "setattr"):
            kind, name = type(target), given[1]
            is_open = kind.__module__ == TESTS_MODULE or issubclass(kind, (io.StringIO, types.SimpleNamespace))
            is_name = (operation, name) == ("getattr", "__name__")
            if not is_name and (not is_open or name.startswith("_")):
                raise AttributeError(f"the tests do not lend {name!r}")

    def _refer(self, value: Any) -> list[Any]:
        if type(value) is Proxy:
            return ["yours", [value._lent_number]]
        if id(value) in self._wrappers:
            return ["yours", [self._wrappers[id(value)]]]
        if isinstance(value, BaseException):
            # The program learns only the type of the tests' exceptions, not their contents.
            explained = (0, "") if self.is_guarded else job.explain(value)
            fields = {} if self.is_guarded else {k: v for k, v in vars(value).items() if not k.startswith("_")}
            said = ((), "") if self.is_guarded else (value.args, str(value))
            parts = [self.pack(part) for part in (type(value), *said, fields, explained)]
            return ["error", [*parts, None if self.is_guarded else ["mine", [self._lend(value), None]]]]
        if isinstance(value, type) and issubclass(value, BaseException):
            bases = [base for base in value.__bases__ if issubclass(base, BaseException)]
            return ["error type", [id(value), value.__module__, value.__name__, self.pack(bases)]]
        record = self._records.refer(value)
        if record:
            return record
        number = self._lend(value)
        if self.is_guarded and type(value) is types.FunctionType:
            return ["function", [number, self.pack(describe_function(value))]]
        kind = "coroutine" if isinstance(value, types.CoroutineType) else "mine"
        return [kind, [number, self.pack(serialization.builtin_base(value))]]

    def _lend(self, value: Any) -> int:
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._own[number] = value
        return number

    def _resolve(self, kind: str, parts: list[Any]) -> Any:
        if kind == "yours":
            return self._own[parts[0]]
        if kind == "field" and not self.is_guarded:
            return getattr(*parts)
        if kind == "record":
            return self._records.resolve(parts[0])
        if kind == "error":
            return rebuild_error(*parts)
        number = parts[0]
        if kind == "function" and not self.is_guarded and number not in self._borrowed:
            self._borrowed[number] = wrap_function(self._borrow(number, None), *parts[1])
            self._wrappers[id(self._borrowed[number])] = number
        if number not in self._borrowed:
            self._borrowed[number] = find_error_type(*parts[1:]) if kind == "error type" else self._borrow(*parts)
        return self._awaited(self._borrowed[number]) if kind == "coroutine" else self._borrowed[number]

    def _borrow(self, number: int, base: type | None) -> Proxy:
        proxy = Proxy()
        object.__setattr__(proxy, "_lent_base", base if type(base) is type else None)
        object.__setattr__(proxy, "_lent_by", self)
        object.__setattr__(proxy, "_lent_number", number)
        return proxy

    async def _awaited(self, coroutine: Proxy) -> Any:
        return self.ask("await", coroutine)


@contextlib.contextmanager
def _capturing(output: io.StringIO, errors: io.StringIO) -> Iterator[None]:
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        yield


class _Checking:
    """Breaks the link permanently on any error in reading a message, even if a test catches the exception."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self._link.is_broken = True
            raise LinkBroken from None
