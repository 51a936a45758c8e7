"""The Python inside the box: what it is, and which host files it needs."""

import json
import os
import platform
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from evalplane.domain.errors import BadInput
from evalplane.domain.runs import RuntimeInfo

# What graded code commonly imports. The built-in Python has them, and a box loads none until a program asks.
DEFAULT_PACKAGES = {
    "more-itertools": "11.1.0",
    "networkx": "3.6.1",
    "numpy": "2.4.6",
    "pandas": "3.0.6",
    "pytest": "9.1.1",
    "scipy": "1.17.1",
    "sortedcontainers": "2.4.0",
    "sympy": "1.14.0",
}

_MANAGED_PREFIX = "/runtime"
_C_LIBRARY = "libc.so.6 libm.so.6 libmvec.so.1 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libresolv.so.2"
_LOADERS = ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")

PROBE = """
import json, platform, sys
if sys.version_info < (3, 9):
    sys.exit(1)
from importlib.metadata import distributions
print(json.dumps({
    "python": platform.python_implementation() + " " + platform.python_version(),
    "packages": {one.metadata["Name"].lower(): one.version for one in distributions() if one.metadata["Name"]},
    "executable": sys.executable,
    "prefixes": [sys.prefix, sys.base_prefix],
}))
"""


@dataclass(frozen=True)
class Runtime:
    info: RuntimeInfo
    executable: str  # inside the box
    mounts: dict[str, Path]  # host paths, by their place in the box

    @property
    def on_host(self) -> Path:
        """The executable, for a box that has no mounts."""
        executable = Path(self.executable)
        if prefix := self.mounts.get(_MANAGED_PREFIX):
            return prefix / executable.relative_to(_MANAGED_PREFIX)
        return executable


def probe(python: Path) -> dict[str, Any]:
    cause = "it does not answer as Python 3.9 or later does"
    try:
        done = subprocess.run([python, "-IB", "-c", PROBE], capture_output=True, timeout=60, check=False)
        if done.returncode == 0:
            return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired) as error:
        cause = getattr(error, "strerror", None) or cause
    raise BadInput(f"{python} cannot be the box's Python: {cause}")


def managed_runtime(prefix: Path, facts: dict[str, Any]) -> Runtime:
    """conda-forge's Python brings all its libraries but the C library, so the box needs nothing else."""
    folder = _c_library_folder()
    files = [*map(Path, _LOADERS), *(folder / name for name in _C_LIBRARY.split())]
    mounts = {_MANAGED_PREFIX: prefix} | {str(file): file.resolve() for file in files if file.exists()}
    return Runtime(_info(facts), f"{_MANAGED_PREFIX}/bin/python", mounts)


def named_runtime(path: Path) -> Runtime:
    """A user's interpreter or environment. It may need any system library, and stays at its own path."""
    facts = probe(path / "bin" / "python" if path.is_dir() else path)
    executable = Path(facts["executable"])
    # Not the whole prefix: a virtual environment is often made inside a project's folder.
    wanted = [Path(prefix, part) for prefix in facts["prefixes"] for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
    wanted += map(Path, _SYSTEM_LIBRARIES)
    link = executable
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent / link.readlink()))
        wanted.append(link)
    mounts: dict[str, Path] = {}
    for place in sorted(set(wanted)):
        if place.exists() and not any(str(parent) in mounts for parent in place.parents):
            mounts[str(place)] = place.resolve()
    return Runtime(_info(facts), str(executable), mounts)


def _info(facts: dict[str, Any]) -> RuntimeInfo:
    return RuntimeInfo(python=facts["python"], machine=platform.machine(), packages=facts["packages"])


@cache
def _c_library_folder() -> Path:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        library = Path(line.split(maxsplit=5)[-1].removesuffix(" (deleted)"))
        if library.name == "libc.so.6" or library.match("libc-2.*.so"):
            return library.parent
    raise BadInput("the built-in Python for boxes needs glibc. Name another one with --python.")
