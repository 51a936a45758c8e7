"""Starts the command line quickly as a real process, by forking a parent that has already done the imports.

Run as a program, this file is that parent. It takes requests on its standard input, a socket, until that ends.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from pathlib import Path

# None of these may start a thread, or read a setting on import, as Ray does.
PRELOADED = """
    alembic.command coverage rich.progress sqlalchemy.dialects.postgresql.psycopg
    evalplane.cli.application evalplane.app.resume evalplane.cli.progress evalplane.server.main
    evalplane.client.backend evalplane.executor.gateway.gateway evalplane.server.preloaded
"""
_PR_SET_CHILD_SUBREAPER = 36


def without_coverage(environment):
    return {name: value for name, value in environment.items() if not name.startswith("COVERAGE")}


def _python_settings(environment):
    return {name: value for name, value in environment.items() if name.startswith("PYTHON")}


class Forker:
    """It starts on first use, and ends with this process."""

    def __init__(self):
        self._environment, self._lock, self._socket = without_coverage(os.environ), threading.Lock(), None

    def suits(self, environment):
        return _python_settings(environment) == _python_settings(self._environment)

    def fork(self, arguments, environment, streams):
        """Returns the pid of a new command. Its parent exits at once, so this process adopts it."""
        with self._lock:
            if not self._socket:
                self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    command, root = [sys.executable, "-m", __name__], Path(__file__).parent.parent
                    self._process = subprocess.Popen(command, stdin=theirs, env=self._environment, cwd=root)
                assert self._socket.recv(16), "the parent of forked commands did not start"
            prctl = ctypes.CDLL(None).prctl
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self._socket, [json.dumps([arguments, environment, os.getcwd()]).encode()], streams)
                return int(self._socket.recv(16))
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class Forked(subprocess.Popen):
    def __init__(self, forker, arguments, **options):
        self._forker = forker
        super().__init__(arguments, **options)

    def _execute_child(self, arguments, *given):
        environment, pipes = given[5], given[9:15]
        self.pid, self._child_created = self._forker.fork(arguments, environment, [pipes[n] for n in (0, 3, 5)]), True
        self._close_pipe_fds(*pipes)


def _next_request():
    """Returns only in a new process, the command."""
    with socket.socket(fileno=os.dup(0)) as requests:
        requests.send(b"ready")
        while True:
            request, streams, *_ = socket.recv_fds(requests, 1 << 18, 3)
            if not request:
                os._exit(0)
            reader, writer = os.pipe()
            between = os.fork()
            if not between:
                pid = os.fork()
                if pid:
                    os.write(writer, b"%d" % pid)
                    os._exit(0)
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
            else:
                os.waitpid(between, 0)
                requests.send(os.read(reader, 16))
            for descriptor in (reader, writer, *streams):
                os.close(descriptor)
            if not between:
                return json.loads(request)


def _become(arguments, environment, folder):
    import coverage

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:], sys.path[0] = arguments, folder
    sys.stdin, sys.stdout, sys.stderr = (open(n, "w" if n else "r", 1, closefd=False) for n in range(3))  # noqa: SIM115
    coverage.process_startup()
    # The command's subprocesses belong to Ray, or exit without saving coverage data.
    os.environ.pop("COVERAGE_PROCESS_CONFIG", None)
    runpy.run_module("evalplane", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    gc.disable()
    for _name in PRELOADED.split():
        importlib.import_module(_name)
    gc.freeze()
    gc.enable()
    _become(*_next_request())
