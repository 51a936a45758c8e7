"""Makes `multiprocessing` work in a job, which has no file for its program, no sockets and no /dev/shm of its own.

A spawned process cannot read our files, and gets this module as text. So it imports only the standard library.
"""

from __future__ import annotations

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import os
import sys
from collections.abc import Callable
from multiprocessing import connection, context, heap, spawn
from types import ModuleType
from typing import Any

# A program's module, source and preamble.
_Program = tuple[ModuleType, str, str]

_SCRATCH = os.environ["HOME"]
_SEMAPHORE_BYTES, _READ_AND_WRITE, _SHARED = 4096, 3, 1
_NAME_BYTES = 16


def install(own_source: str, current_program: Callable[[], _Program | None]) -> None:
    _send_program_to_children(own_source, current_program)
    # The fork server listens on a socket. A spawned process starts from the same clean state.
    _replace(context.ForkServerProcess, _Popen=staticmethod(context.SpawnProcess._Popen))
    _replace(connection, SocketListener=_PipeListener, SocketClient=_connect)
    _keep_shared_memory_in_scratch()


def _replace(target: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


class _RunsWhenUnpickled:
    def __init__(self, source: str, names: dict[str, Any]) -> None:
        self._call = exec, (source, names)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _send_program_to_children(own_source: str, current_program: Callable[[], _Program | None]) -> None:
    usual_data = spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        data, program, sent = usual_data(name), current_program(), None
        if program and sys.modules.get(program[0].__name__) is program[0]:
            sent = program[0].__name__, *program[1:]
            data.pop("init_main_from_name", None)
            data["init_main_from_path"] = program[0].__file__
        names = {"__name__": "child_processes", "arguments": (own_source, sent)}
        return {**data, "evalplane": _RunsWhenUnpickled(f"{own_source}\n_set_up_child(*arguments)", names)}

    spawn.get_preparation_data = preparation_data


def _set_up_child(own_source: str, sent: tuple[str, str, str] | None) -> None:
    if sent is None:
        install(own_source, lambda: None)
        return
    name, source, preamble = sent
    module = ModuleType("__mp_main__" if name == "__main__" else name)
    install(own_source, lambda: (module, source, preamble))

    def load(path: str) -> None:
        module.__file__ = path
        sys.modules[module.__name__] = module
        if module.__name__ == "__mp_main__":
            sys.modules["__main__"] = module
        exec(preamble, vars(module))
        exec(compile(source, os.path.basename(path), "exec", dont_inherit=True), vars(module))

    _replace(spawn, _fixup_main_from_path=load)


class _PipeConnection(connection.Connection):
    """A two-way connection over two named pipes."""

    def __init__(self, reading: int, writing: int) -> None:
        super().__init__(reading)
        self._writer = connection.Connection(writing, readable=False)

    def _send_bytes(self, data: bytes) -> None:
        self._writer.send_bytes(data)

    def close(self) -> None:
        self._writer.close()
        super().close()


def _pipe_path(address: object) -> str:
    return f"{_SCRATCH}/.{os.fsencode(str(address))[-100:].hex()}"


class _PipeListener:
    """Replaces the socket that a `Manager` listens on. A client sends it the name of the pipes that it has made."""

    _last_accepted = None

    def __init__(self, address: object, *_: object) -> None:
        self._address = address
        os.mkfifo(_pipe_path(address), 0o600)
        self._requests = os.open(_pipe_path(address), os.O_RDWR)

    def accept(self) -> _PipeConnection:
        path = f"{_SCRATCH}/.{os.read(self._requests, _NAME_BYTES).hex()}"
        return _PipeConnection(os.open(f"{path}.up", os.O_RDONLY), os.open(f"{path}.down", os.O_WRONLY))

    def close(self) -> None:
        os.close(self._requests)
        os.unlink(_pipe_path(self._address))


def _connect(address: object) -> _PipeConnection:
    name = os.urandom(_NAME_BYTES)
    up, down = (f"{_SCRATCH}/.{name.hex()}.{way}" for way in ("up", "down"))
    # Without blocking, so that it fails if nothing listens any more.
    with open(os.open(_pipe_path(address), os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as listener:
        os.mkfifo(up, 0o600)
        os.mkfifo(down, 0o600)
        listener.write(name)
    writing, reading = os.open(up, os.O_WRONLY), os.open(down, os.O_RDONLY)
    os.unlink(up)
    os.unlink(down)
    return _PipeConnection(reading, writing)


def _keep_shared_memory_in_scratch() -> None:
    """Avoids /dev/shm, which everyone shares on the host, and where gVisor's locks do not wake a spawned process."""
    import _posixshmem  # type: ignore[import-not-found]
    from multiprocessing import synchronize

    native, usual_state = _multiprocessing.SemLock, synchronize.SemLock.__getstate__
    names: dict[int, str] = {}  # by address
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

    def open_shared(name: str, flags: int, mode: int = 0o600) -> int:
        return os.open(f"{_SCRATCH}/.{name.lstrip('/')}", flags, mode)

    def unlink_shared(name: str) -> None:
        os.unlink(f"{_SCRATCH}/.{name.lstrip('/')}")

    def map_semaphore(name: str, flags: int) -> int:
        file = open_shared(name, os.O_RDWR | flags)
        os.ftruncate(file, _SEMAPHORE_BYTES)
        address: int = libc.mmap(None, _SEMAPHORE_BYTES, _READ_AND_WRITE, _SHARED, file, 0)
        os.close(file)
        if address == ctypes.c_void_p(-1).value:
            raise MemoryError
        names[address] = name
        return address

    class SemLock:
        SEM_VALUE_MAX = native.SEM_VALUE_MAX

        def __new__(cls, kind: int, value: int, maximum: int, name: str, unlink: bool) -> Any:
            address = map_semaphore(name, os.O_CREAT | os.O_EXCL)
            libc.sem_init(ctypes.c_void_p(address), 1, value)
            if unlink:
                unlink_shared(name)
            return native._rebuild(address, kind, maximum, None)

        @staticmethod
        def _rebuild(_: int, kind: int, maximum: int, name: str) -> Any:
            return native._rebuild(map_semaphore(name, 0), kind, maximum, None)

    def state_with_name(lock: Any) -> tuple[Any, ...]:
        state: Any = usual_state(lock)
        return (*state[:3], names[state[0]])

    _replace(_multiprocessing, SemLock=SemLock)
    _replace(synchronize.SemLock, __getstate__=state_with_name)
    _replace(heap.Arena, _dir_candidates=[_SCRATCH])
    _replace(_posixshmem, shm_open=open_shared, shm_unlink=unlink_shared)
