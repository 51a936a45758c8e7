"""Records that the `namespace` tier has passed its self-check, and under which conditions.

While those hold, a run is planned for that tier at once, and the check is repeated while the storage servers start.
"""

import os
from contextlib import suppress
from pathlib import Path

from evalplane.app.settings import Settings
from evalplane.domain.base import digest_of

_FILE = "namespace-checked"
_KERNEL_SETTINGS = (
    "sys/kernel/random/boot_id sys/kernel/apparmor_restrict_unprivileged_userns sys/kernel/unprivileged_userns_clone "
    "sys/user/max_user_namespaces self/attr/current self/uid_map"
)


def is_current(settings: Settings, python: Path | None) -> bool:
    with suppress(OSError):
        return (settings.home / _FILE).read_text(errors="replace") == _conditions(settings, python)
    return False


def update(settings: Settings, python: Path | None, *, works: bool) -> None:
    with suppress(OSError):  # The next run then checks first.
        (settings.home / _FILE).write_text(_conditions(settings, python) if works else "")


def _conditions(settings: Settings, python: Path | None) -> str:
    facts = [str(fact) for fact in (os.geteuid(), settings.cache, settings.bwrap, python or settings.python)]
    facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("user", "mnt")]
    facts += [
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(("Seccomp", "Cap"))
    ]
    for name in _KERNEL_SETTINGS.split():
        with suppress(OSError):
            facts.append(Path("/proc", name).read_text())
    return digest_of(facts)
