"""Installs conda environments. Run as a program, with its request as JSON on standard input.

A pin that starts with `pypi:` is installed afterwards, by the environment's own pip.

The exit code is 2 if no set of packages satisfies the request, and 1 for any other error.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import rattler
from rattler.exceptions import SolverError

_PYPI = "pypi:"
_DOWNLOAD_SECONDS = 900  # for one file
_RUN_WITH_THE_PYTHON_BESIDE_IT = b"""#!/bin/sh\n'''exec' "$(dirname "$(realpath "$0")")/python" "$0" "$@" #'''\n"""


async def install(channel: str, scratch: Path, environments: dict[str, list[str]], seconds: int) -> None:
    client = rattler.Client(timeout=seconds)  # It has no limit otherwise.
    gateway = rattler.Gateway(cache_dir=scratch / "index", client=client)
    system = rattler.VirtualPackage.detect()
    for prefix, pins in environments.items():
        specs = [pin for pin in pins if not pin.startswith(_PYPI)]
        records = await rattler.solve([channel], specs, gateway=gateway, virtual_packages=system)
        await rattler.install(
            records,
            prefix,
            cache_dir=scratch / "packages",
            show_progress=False,
            execute_link_scripts=False,
            client=client,
        )
        _install_from_pypi(Path(prefix), [pin.removeprefix(_PYPI) for pin in pins if pin.startswith(_PYPI)], scratch)
        _compile(Path(prefix))
        _make_scripts_relocatable(Path(prefix))
        _add_shell(Path(prefix))


def _install_from_pypi(prefix: Path, pins: list[str], scratch: Path) -> None:
    """pip, unlike faster installers, follows the user's settings for mirrors and certificates."""
    if not pins:
        return
    options = "--quiet --no-deps --no-compile --no-cache-dir --no-input --no-user --disable-pip-version-check"
    done = subprocess.run(
        [prefix / "bin" / "python", "-I", "-m", "pip", "install", *options.split(), "--prefix", prefix, *pins],
        env=os.environ | {"TMPDIR": str(scratch), "PIP_REQUIRE_VIRTUALENV": "0", "PIP_ROOT_USER_ACTION": "ignore"},
        capture_output=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(f"pip failed: {done.stderr.decode(errors='replace').strip()}")


def _compile(prefix: Path) -> None:
    """Compiles bytecode that is never revalidated, since a box cannot write it and a copied cache loses its
    timestamps."""
    python = prefix / "bin" / "python"
    if python.exists():
        options = ["-qqf", "-j0", "--invalidation-mode", "unchecked-hash", "-x", "/(tests?|idlelib|lib2to3)/"]
        libraries = {folder.resolve() for folder in prefix.glob("lib/python3.*")}
        subprocess.run([python, "-I", "-m", "compileall", *options, *libraries], check=False)


def _make_scripts_relocatable(prefix: Path) -> None:
    """Makes scripts such as `pytest` use the Python beside them, since a box has the environment at another path."""
    shebang = re.compile(rb"#!(/bin/sh\n'''exec' \"?)?%s/bin/python.*\n" % re.escape(bytes(prefix)))
    for script in (prefix / "bin").glob("*"):
        if script.is_file() and not script.is_symlink() and (found := shebang.match(content := script.read_bytes())):
            script.write_bytes(_RUN_WITH_THE_PYTHON_BESIDE_IT + content[found.end() :])


def _add_shell(prefix: Path) -> None:
    """Writes the script that a box has as /bin/sh. bash itself would not find its libraries from there."""
    if (prefix / "bin" / "python").exists() and (prefix / "bin" / "bash").exists():
        (prefix / "evalplane-shell").write_text('#!/runtime/bin/bash\nexec /runtime/bin/bash "$@"\n')
        (prefix / "evalplane-shell").chmod(0o755)


def main() -> None:
    request = json.load(sys.stdin)
    code = 0
    try:
        seconds = request.get("seconds", _DOWNLOAD_SECONDS)
        asyncio.run(install(request["channel"], Path(request["scratch"]), request["environments"], seconds))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        code = 2 if isinstance(error, SolverError) else 1
    os._exit(code)  # rattler's threads can crash an orderly shutdown.


if __name__ == "__main__":
    main()
