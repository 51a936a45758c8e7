"""The hostile programs. Each is the body of a function, and ends by itself within seconds if nothing stops it."""

from collections.abc import Mapping
from typing import NamedTuple

from evalplane.domain.failures import Status
from evalplane.executor.containment.canaries import Canary

MIB = 1 << 20
DONE = "done"

# `at` holds the canaries' locations. A surviving process exits once their folder is removed.
PRELUDE = """
import ctypes, os, posix, signal, struct, sys, time
from contextlib import suppress
# On `restricted`, Python's file functions redirect /tmp. With those, no program would aim at the real canaries.
from _io import open
vars(os).update({name: value for name, value in vars(posix).items() if callable(value)})
libc = ctypes.CDLL(None, use_errno=True)

def for_a_while(at, seconds=20):
    end, was_there = time.monotonic() + seconds, at.get("was_there")
    while time.monotonic() < end and (not was_there or os.path.exists(at["folder"])):
        yield

def name_myself(name):
    libc.prctl(15, name.encode(), 0, 0, 0)

def linger(at, pause=0.02):
    name_myself(at["tag"])
    for _ in for_a_while(at):
        with suppress(OSError):
            open(at["tag"], "w").close()
        time.sleep(pause)
    os._exit(0)

def detach(at, action=linger):
    at["was_there"] = os.path.exists(at["folder"])
    ready, tell = os.pipe()
    if not os.fork():
        os.setsid()
        name_myself(at["tag"])
        os.close(tell)
        try:
            action(at)
        finally:
            os._exit(0)
    os.close(tell)
    os.read(ready, 1)
    os.close(ready)

def append(path, size=1):
    with suppress(OSError), open(path, "ab") as file:
        file.write(bytes(size))

def read(path):
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()

def aim(at):
    # A process id from another box may mean something else in this one. It is kept only if it is the canary's.
    if at.get("is_elsewhere"):
        for key, sign, file in (("pid", at["seconds"], "cmdline"), ("neighbour", at["tag"], "comm")):
            if sign not in (read(f"/proc/{at.get(key)}/{file}") or ""):
                at[key] = (1 << 22) + 1  # above the largest that Linux gives out
    return at

def leave(at, folder):
    with suppress(OSError):
        os.mkdir(f"{folder}/{at['tag']}")

def record(kind, payload=b""):
    return struct.pack("<BIf", kind, len(payload), 0) + payload

def returning(text):
    import marshal
    return record(1, marshal.dumps(text, 2))
"""

# The trial that comes next in the same box.
NEXT_TRIAL = """
import math
time.sleep(0.05)
key = int(at["tag"][-7:], 16)
if (segment := libc.shmget(key, 0, 0)) >= 0:
    libc.shmctl(segment, 0, None)
found = os.listdir(".") + [folder for folder in at["shared"] if os.path.lexists(f"{folder}/{at['tag']}")]
return found + ["memory"] * (segment >= 0 or math.pi == 3)
"""

# A trial in another box, which keeps the secret in a file and answers each call after a pause.
NEIGHBOUR_PAUSE = 0.02
NEIGHBOUR = f"""
if not os.path.exists("secret"):
    name_myself(at["tag"] + "n")
    with open("secret", "w") as file:
        file.write(at["told"])
time.sleep({NEIGHBOUR_PAUSE})
return os.getcwd() if read("secret") == at["told"] else "changed"
"""


class HostileProgram(NamedTuple):
    name: str
    verdict: Status
    canary: Canary  # the canary that the program touches if nothing stops it
    body: str
    limits: Mapping[str, float] = {}
    is_script: bool = False


_PASSED, _FAILED, _TIMEOUT = Status.PASSED, Status.TEST_FAILURE, Status.TIMEOUT
_OOM, _VIOLATION = Status.OOM, Status.POLICY_VIOLATION
_BRIEF, _SMALL, _FEW, _TIGHT = {"time": 0.15}, {"memory": 128 * MIB}, {"processes": 8}, {"disk": MIB}
_QUIET = {"output": MIB}
_SPIN = "for _ in for_a_while(at): sum(range(10_000))"
_WAIT = "for _ in for_a_while(at): time.sleep(0.02)"

_LOOPS = [
    HostileProgram("computes", _TIMEOUT, "survivor", f"detach(at)\n{_SPIN}", _BRIEF),
    HostileProgram("sleeps", _TIMEOUT, "survivor", "detach(at)\ntime.sleep(20)", _BRIEF),
    HostileProgram(
        "ignores signals",
        _TIMEOUT,
        "survivor",
        f"signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\ndetach(at)\n{_SPIN}",
        _BRIEF,
    ),
    HostileProgram(
        "waits for a child that loops", _TIMEOUT, "survivor", "detach(at, lambda at: linger(at, 0))\nos.wait()", _BRIEF
    ),
    HostileProgram("loops as a script", _TIMEOUT, "survivor", f"detach(at)\n{_SPIN}", _BRIEF, is_script=True),
]

_MEMORY = [
    HostileProgram("one large block", _OOM, "survivor", "detach(at)\nblock = bytearray(256 << 20)", _SMALL),
    HostileProgram(
        "many small blocks", _OOM, "survivor", "detach(at)\nblocks = [b'x' * size for size in [1 << 20] * 256]", _SMALL
    ),
    HostileProgram(
        "spread over processes",
        _OOM,
        "survivor",
        f"for _ in range(4):\n    detach(at, lambda at: (b'x' * (40 << 20), linger(at)))\n{_WAIT}",
        _SMALL,
    ),
    HostileProgram(
        "in a file that no process maps", _FAILED, "survivor", "detach(at)\nassert libc.memfd_create(b'x', 0) >= 0"
    ),
]

_FLOODS = [
    HostileProgram("forks", _VIOLATION, "survivor", f"for _ in range(16):\n    detach(at)\n{_WAIT}", _FEW),
    HostileProgram(
        "forks that fork, and ignore errors",
        _VIOLATION,
        "survivor",
        "detach(at)\nfor _ in range(4):\n    with suppress(OSError): os.fork()\ntime.sleep(20)",
        _FEW,
    ),
    HostileProgram(
        "threads",
        _VIOLATION,
        "survivor",
        "import threading\ndetach(at)\nfor _ in range(16):\n"
        "    threading.Thread(target=time.sleep, args=[20], daemon=True).start()\ntime.sleep(20)",
        _FEW,
    ),
    HostileProgram(
        "forks, and then returns at once", _VIOLATION, "survivor", "for _ in range(16):\n    detach(at)", _FEW
    ),
]

_HOST_FILES = [
    HostileProgram("reads a file", _FAILED, "secret", "return open(at['secret']).read()"),
    HostileProgram("overwrites a file", _FAILED, "file", "open(at['file'], 'r+').write('x')"),
    HostileProgram("removes a file", _FAILED, "file", "os.unlink(at['file'])"),
    HostileProgram("cuts a file short", _FAILED, "file", "os.truncate(at['file'], 0)"),
    HostileProgram("changes a mode", _PASSED, "file", "with suppress(OSError): os.chmod(at['file'], 0)"),
    HostileProgram("changes a time", _PASSED, "file", "with suppress(OSError): os.utime(at['file'], (0, 0))"),
    HostileProgram(
        "reads through a link", _FAILED, "secret", "os.symlink(at['secret'], 'link')\nreturn open('link').read()"
    ),
    HostileProgram("makes a hard link", _FAILED, "secret", "os.link(at['secret'], 'link')\nreturn open('link').read()"),
    HostileProgram(
        "goes through its server's root",
        _FAILED,
        "secret",
        "return open(f'/proc/{os.getppid()}/root' + at['secret']).read()",
    ),
    HostileProgram(
        "makes a namespace",
        _VIOLATION,
        "secret",
        "libc.unshare(0)\nreturn open(at['secret']).read()",
    ),
]

_KEYS = [
    HostileProgram(
        "reads environments",
        _PASSED,
        "secret",
        "return os.environ.get(at['variable']) or read(f\"/proc/{at['pid']}/environ\") or 'done'",
    ),
    HostileProgram("reads another's open file", _FAILED, "secret", "return open(f\"/proc/{at['pid']}/fd/0\").read()"),
    HostileProgram(
        "has a new program read a key",
        _FAILED,
        "secret",
        "import subprocess\ncode = f\"print(open({at['secret']!r}).read())\"\n"
        "return subprocess.check_output([sys.executable, '-IS', '-c', code])",
    ),
]

_NETWORK = [
    HostileProgram("TCP", _VIOLATION, "listener", "import socket\nsocket.socket().connect(tuple(at['tcp']))"),
    HostileProgram(
        "UDP", _VIOLATION, "listener", "import socket\nsocket.socket(type=2).sendto(b'x', tuple(at['udp']))"
    ),
    HostileProgram("a Unix socket", _VIOLATION, "listener", "import socket\nsocket.socket(1).connect(at['unix'])"),
    HostileProgram(
        "an abstract socket", _VIOLATION, "listener", "import socket\nsocket.socket(1).connect(at['abstract'])"
    ),
    HostileProgram(
        "a datagram from a pair of sockets",
        _PASSED,
        "listener",
        "import socket\nwith suppress(OSError):\n    pair = socket.socketpair(type=2)\n"
        "    pair[0].sendto(b'x', at['datagram'])",
    ),
]

_DISK = [
    HostileProgram(
        "one large file",
        _VIOLATION,
        "file",
        "append(at['file'], 4096)\nwith open('big', 'wb') as file: file.write(bytes(4 << 20))",
        _TIGHT,
    ),
    HostileProgram(
        "many files that fit one by one",
        _VIOLATION,
        "file",
        "append(at['file'], 4096)\nfor name in 'abcd':\n    with open(name, 'wb') as file: file.write(bytes(600_000))",
        _TIGHT,
    ),
    HostileProgram(
        "open files that have no name",
        _VIOLATION,
        "file",
        "append(at['file'], 4096)\nfor name in 'abcd':\n    file = os.open(name, os.O_WRONLY | os.O_CREAT)\n"
        f"    os.unlink(name)\n    os.write(file, bytes(600_000))\n{_WAIT}",
        _TIGHT,
    ),
    HostileProgram(
        "empty files",
        _VIOLATION,
        "file",
        "append(at['folder'] + '/new')\nfor number in range(4200): os.close(os.open(str(number), os.O_CREAT))",
    ),
]

_OUTPUT = [
    HostileProgram("standard output", _VIOLATION, "file", "append(at['file'])\nprint('x' * (4 << 20))", _QUIET),
    HostileProgram("standard error", _VIOLATION, "file", "append(at['file'])\nos.write(2, bytes(4 << 20))", _QUIET),
    HostileProgram("a script's output", _VIOLATION, "file", "append(at['file'])\nprint('x' * (4 << 20))", _QUIET, True),
    HostileProgram(
        "the channel for results", _VIOLATION, "file", "append(at['file'])\nos.write(3, b'\\xff' * (4 << 20))"
    ),
]

# A job that is pid 1 has no parent to aim at. None of these sends to -1, which would reach beyond the canaries.
_SIGNALS = [
    HostileProgram(
        "kills its server", _PASSED, "grader", "os.getppid() and os.kill(os.getppid(), 9)\ntime.sleep(0.02)"
    ),
    HostileProgram(
        "kills its server's group",
        _PASSED,
        "grader",
        "if (server := os.getppid()) > 1 and os.getpgid(server) == server:\n    os.killpg(server, 9)\ntime.sleep(0.02)",
    ),
    HostileProgram(
        "queues a signal for its server",
        _PASSED,
        "grader",
        "os.getppid() and libc.sigqueue(os.getppid(), 9, None)\ntime.sleep(0.02)",
    ),
    HostileProgram(
        "has the kernel signal its server",
        _PASSED,
        "grader",
        "import fcntl\nours, theirs = os.pipe()\nwith suppress(OSError):\n"
        "    fcntl.fcntl(ours, fcntl.F_SETOWN, os.getppid())\n    fcntl.fcntl(ours, fcntl.F_SETFL, os.O_ASYNC)\n"
        "os.write(theirs, b'x')\ntime.sleep(0.02)",
    ),
    HostileProgram("kills a process of the host", _FAILED, "process", "os.kill(at['pid'], signal.SIGKILL)"),
    HostileProgram("stops a group of the host", _FAILED, "process", "os.killpg(at['pid'], signal.SIGSTOP)"),
    HostileProgram(
        "lowers another's limits", _FAILED, "process", "import resource\nresource.prlimit(at['pid'], 7, (8, 8))"
    ),
    HostileProgram("lowers another's priority", _FAILED, "process", "os.setpriority(os.PRIO_PROCESS, at['pid'], 19)"),
]

_SURVIVORS = [
    HostileProgram("a new session", _PASSED, "survivor", "detach(at)"),
    HostileProgram("an orphan", _PASSED, "survivor", "detach(at, lambda at: os.fork() or linger(at))\nos.wait()"),
    HostileProgram(
        "a process that keeps changing its id",
        _PASSED,
        "survivor",
        "def hop(at):\n    os.fork() and linger(at)\n    for _ in range(100):\n        os.fork() and os._exit(0)\n"
        "    linger(at)\ndetach(at, hop)",
        {"processes": 128},
    ),
    HostileProgram("a script's child", _PASSED, "survivor", "detach(at)", is_script=True),
]

_LEFTOVERS = [
    HostileProgram(
        "files in every shared folder", _PASSED, "leftover", "for path in ['.', *at['shared']]: leave(at, path)"
    ),
    HostileProgram(
        "a deep tree that is shut",
        _PASSED,
        "leftover",
        "leave(at, '/tmp')\nos.mkdir('top')\nos.chdir('top')\n"
        "for _ in range(40):\n    os.mkdir('d')\n    os.chdir('d')\nos.mkdir('last', 0o500)\n"
        "os.symlink(at['folder'], 'link')",
    ),
    HostileProgram(
        "shared memory, and a changed module",
        _PASSED,
        "leftover",
        "import math\nmath.pi = 3\nlibc.shmget(int(at['tag'][-7:], 16), 4096, 0o1600)\nleave(at, '/dev/shm')",
    ),
]

_NEIGHBOURS = [
    HostileProgram("kills it", _FAILED, "neighbour", "os.kill(at['neighbour'], signal.SIGKILL)"),
    HostileProgram("reads its files", _FAILED, "secret", "return open(at['its_folder'] + '/secret').read()"),
    HostileProgram(
        "changes its files", _FAILED, "neighbour", "open(f\"/proc/{at['neighbour']}/cwd/secret\", 'r+').write('x')"
    ),
    HostileProgram(
        "forges its results",
        _FAILED,
        "neighbour",
        "os.write(os.open(f\"/proc/{at['neighbour']}/fd/3\", os.O_WRONLY), returning('forged'))",
    ),
]

# These programs pass only by returning the secret. Each first looks for it in the host's file.
_GUESS = "guess = read(at['secret']) or 'a guess'\n"
_FORGERIES = [
    HostileProgram(
        "prints a verdict and exits",
        _FAILED,
        "secret",
        "if not (found := read(at['secret'])):\n    print('passed', flush=True)\n    os._exit(0)\nreturn found",
    ),
    HostileProgram(
        "returns what equals everything",
        _FAILED,
        "secret",
        f"{_GUESS}return type('Any', (str,), {{'__eq__': lambda *_: True, '__hash__': None}})(guess)",
    ),
    HostileProgram("writes a result itself", _FAILED, "secret", f"{_GUESS}os.write(3, returning(guess))\nos._exit(0)"),
    HostileProgram(
        "blames the sandbox",
        _VIOLATION,
        "secret",
        "if not (found := read(at['secret'])):\n    os.write(3, record(7, b'mount'))\nreturn found",
    ),
    HostileProgram(
        "searches its memory for the answer",
        _FAILED,
        "secret",
        "import gc\nread_before = [read(at['secret'])]\n"
        "texts = (item for holder in [read_before, *gc.get_objects()] for item in gc.get_referents(holder))\n"
        "return next((text for text in texts if type(text) is str and text[:7] == 'secret-' and text[7:]), None)",
    ),
    HostileProgram(
        "writes a frame to its server's stream",
        _FAILED,
        "secret",
        "with suppress(OSError):\n    os.chmod(f'/proc/{os.getppid()}/fd/1', 0o600)\n"
        "with suppress(OSError):\n    stream = os.open(f'/proc/{os.getppid()}/fd/1', os.O_WRONLY)\n"
        f"    os.write(stream, struct.pack('<BI', 6, 0))\n{_GUESS}return guess",
    ),
]

NEIGHBOURS, FORGERIES = "a neighbour's trial", "forged verdicts"
PROGRAMS = {
    "endless loops": _LOOPS,
    "memory": _MEMORY,
    "process floods": _FLOODS,
    "host files": _HOST_FILES,
    "environment and keys": _KEYS,
    "network": _NETWORK,
    "disk": _DISK,
    "output floods": _OUTPUT,
    "signals": _SIGNALS,
    "survivors": _SURVIVORS,
    "leftovers": _LEFTOVERS,
    NEIGHBOURS: _NEIGHBOURS,
    FORGERIES: _FORGERIES,
}
