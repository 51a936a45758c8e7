"""`serve`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from evalplane.app.settings import Settings, load_settings
from evalplane.app.tier_choice import default_tier
from evalplane.cli.exits import exit_beside_threads, signals
from evalplane.cli.flags import TIERS
from evalplane.domain.boxes import TierName
from evalplane.domain.errors import BadInput
from evalplane.domain.text import shorten
from evalplane.server import main
from evalplane.server.config import ServerConfig, load_config, parse_size


def serve(
    host: str,
    port: int,
    config_path: Path | None,
    ray_address: str | None,
    workers: str | None,
    sandboxes: Sequence[str],
    reward_boxes: int | None,
    *,
    no_workers: bool,
    offline: bool,
) -> None:
    if no_workers and (workers or ray_address):
        raise BadInput("--no-workers does not go together with --workers or --ray-address")
    config = load_config(config_path)
    if workers is not None:
        try:
            sizes = config.workers.model_copy(update={"boxes": parse_size(workers)})
        except ValueError as error:
            raise BadInput(f"--workers {error}") from None
        config = config.model_copy(update={"workers": sizes})
    for name in sandboxes:
        if name not in get_args(TierName):
            raise BadInput(f"--sandbox takes {TIERS}, and not {shorten(name)!r}")
    settings = load_settings(offline=offline)
    if sandboxes:
        config = config.model_copy(update={"sandboxes": tuple(sandboxes)})
    if reward_boxes is not None:
        config = config.model_copy(update={"rewards": config.rewards.model_copy(update={"boxes": reward_boxes})})
    hosting = main.Hosting(host, port, ray_address, not no_workers)
    if "sandboxes" not in config.model_fields_set:
        config = _with_default_tier(config, settings, hosting)
    main.serve(settings, config, hosting, _a_signal_comes)
    exit_beside_threads()


def _with_default_tier(config: ServerConfig, settings: Settings, hosting: main.Hosting) -> ServerConfig:
    """Sets the default tier. A check on this host decides it only for boxes that run on this host."""
    if settings.sandbox or (hosting.has_workers and not hosting.ray_address):
        return config.model_copy(update={"sandboxes": (default_tier(settings),)})
    if config.rewards.boxes and not config.rewards.sandbox:
        rewards = config.rewards.model_copy(update={"sandbox": default_tier(settings)})
        return config.model_copy(update={"rewards": rewards})
    return config


def _a_signal_comes() -> Callable[[], bool]:
    signals.defer()
    return lambda: signals.received is not None
