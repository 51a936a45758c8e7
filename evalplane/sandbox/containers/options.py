"""An operator's settings for the engine. Only the images' digests enter a manifest."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from evalplane.domain.errors import BadInput, StopRun


@dataclass(frozen=True)
class ContainerOptions:
    folder: Path  # local to this host; holds locks and the engine's working directories
    engine: str | None = None  # a program; Podman, or else Docker, by default
    image: str | None = None  # supplies the boxes' Python. Without an image, this host's Python is mounted.
    runsc: str = "runsc"  # for Podman a program, for Docker the name of a runtime
    build_network: str = "none"
    offline: bool = False

    def place(self, *names: str) -> Path:
        path = self.folder.joinpath(*names)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StopRun(
                f"cannot make {path}: {error.strerror}. Point EVALPLANE_HOME at a folder you can write."
            ) from None
        return path


def load_options(folder: Path, *, offline: bool) -> ContainerOptions:
    names = {
        "engine": "CONTAINER_ENGINE",
        "image": "CONTAINER_IMAGE",
        "runsc": "RUNSC",
        "build_network": "BUILD_NETWORK",
    }
    given = {field: value for field, name in names.items() if (value := os.environ.get(f"EVALPLANE_{name}"))}
    options = ContainerOptions(folder, offline=offline, **given)
    if not re.fullmatch(r"\w[\w.-]*", options.build_network):
        raise BadInput("EVALPLANE_BUILD_NETWORK should be none, default, host, or the name of a network")
    return options
