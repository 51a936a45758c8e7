"""Supervises an agent's box on the host: confines its main process, and afterwards removes all that it made.

usage: box_supervisor PYTHON_ARGUMENT..., with its settings in EVALPLANE_HOST, as for the warm runner.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import select
import signal
import sys
from typing import Any, NoReturn

from ..common import landlock, linux, process_tree, scratch, seccomp, seccomp_notify
from ..common.seccomp_notify import NotifyHandler

_DEVICES = ("/dev/urandom", "/dev/random", "/dev/zero", "/proc")
_OWN_TASKS = 2
_PEER_CLOSED = 0x2000  # POLLRDHUP


def _become_main(config: dict[str, Any], abi: int, handler: NotifyHandler | None) -> NoReturn:
    try:
        spared = (-1, os.getpid(), -os.getpid(), os.getppid(), -os.getpgrp())
        os.setsid()
        os.chdir(config["scratch"])
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (config["disk"],) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if abi:
            landlock.restrict(abi, [*config["readable"], *_DEVICES], [config["scratch"], os.devnull])
        if not config["is_open"]:
            rules = seccomp.SharedUserRules(spared, on_host=True, guards_files=bool(abi), uses_notify=bool(handler))
            syscall_filter = seccomp.Filter(os.uname().machine, rules)
            if handler:
                NotifyHandler.submit(syscall_filter, handler.job_end)
            else:
                linux.install_filter(syscall_filter.address)
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    except (OSError, ValueError) as error:
        print(f"the box could not be confined: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _supervise(config: dict[str, Any]) -> None:
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    probe = seccomp.Filter(os.uname().machine, seccomp.SharedUserRules((), uses_notify=True))
    uses_notify = config["notify"] and seccomp_notify.is_possible(probe)
    handler = (
        NotifyHandler(process_tree.descendants, config["processes"] + _OWN_TASKS, config["scratch"])
        if uses_notify
        else None
    )
    child_signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup)
    child = os.fork()
    if not child:
        _become_main(config, landlock.version() if config["landlock"] else 0, handler)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    if handler:
        os.close(handler.job_end)
        handler.trusted = child
    try:
        while not os.waitpid(child, os.WNOHANG)[0]:
            waiting = select.poll()
            waiting.register(0, _PEER_CLOSED)
            for descriptor in (child_signals, *(handler.watched if handler else ())):
                waiting.register(descriptor, select.POLLIN)
            for descriptor, _ in waiting.poll():
                if descriptor == 0:
                    return
                if descriptor == child_signals:
                    os.read(child_signals, 64)
                elif handler:
                    handler.handle_notifications()
    finally:
        if handler:
            handler.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)


def main() -> None:
    config = json.loads(os.environ.pop("EVALPLANE_HOST"))
    try:
        _supervise(config)
    finally:
        process_tree.end_all()
        scratch.remove(config["root"])
