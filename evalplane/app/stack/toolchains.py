"""Makes a language's assets, such as precompiled headers, once its packages are installed."""

import os
import shutil
import subprocess
from pathlib import Path
from string import Template

from evalplane.domain.errors import StopRun
from evalplane.domain.runtimes import Language

_SETUP_SECONDS = 1800


def make_assets(language: Language, prefix: Path, assets: Path, lock: int) -> None:
    """Only the declaration's own code runs here. Boxes get the result read-only, so no program can change it."""
    shutil.rmtree(assets, ignore_errors=True)
    home = assets / ".home"
    home.mkdir(parents=True)
    for name, text in language.files.items():
        (assets / name).parent.mkdir(parents=True, exist_ok=True)
        (assets / name).write_text(text, encoding="utf-8")
    places = {"PREFIX": str(prefix), "ASSETS": str(assets), "HOME": str(home), "TMPDIR": str(home), "MEMORY_MB": "2048"}
    environment = {name: Template(value).safe_substitute(places) for name, value in language.environment.items()}
    environment = {**environment, **places, "PATH": f"{prefix}/bin:/usr/bin:/bin"}
    try:
        subprocess.run(
            ["/bin/sh", "-ec", language.setup],
            cwd=assets,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lock],
            timeout=_SETUP_SECONDS,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        output = (error.output or b"").decode(errors="replace").strip()[-1200:]
        raise StopRun(f"the setup script of {language.title} failed: {output or 'it printed nothing'}") from None
    shutil.rmtree(home, ignore_errors=True)
    for path in (assets, *assets.rglob("*")):  # A box may run as another user.
        if not path.is_symlink():
            path.chmod(0o755 if os.access(path, os.X_OK) else 0o644)
