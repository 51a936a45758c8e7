"""`serve`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer
from typer import Option

from evalplane.cli.exits import exit_beside_threads, signals
from evalplane.cli.flags import TIERS, Offline, Tier
from evalplane.domain.errors import BadInput
from evalplane.domain.text import shorten

if TYPE_CHECKING:
    from evalplane.app.settings import Settings
    from evalplane.server import main
    from evalplane.server.config import ServerConfig

app = typer.Typer()


@app.command()
def serve(
    host: Annotated[str, Option("--host", metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65_535, metavar="P", help="0 takes a free one.")] = 8740,
    config_path: Annotated[
        Path | None, Option("--config", metavar="FILE", help="A server.toml: what submitters may name.")
    ] = None,
    ray_address: Annotated[str | None, Option(metavar="ADDRESS", help="Drive this Ray cluster.")] = None,
    workers: Annotated[
        str | None, Option(metavar="N|MIN:MAX", help="Actors that grade.  [default: as many as fill the CPUs]")
    ] = None,
    no_workers: Annotated[bool, Option("--no-workers", help="Only the API, beside a server that has workers.")] = False,
    sandbox: Annotated[
        list[str] | None,
        Option(metavar="TIER", help=f"One that runs may use: {TIERS}. May be repeated; the first is their default."),
    ] = None,
    reward_boxes: Annotated[
        int | None,
        Option(min=0, max=256, metavar="N", help="Grade rewards here.  [default: cores + 1, with a private Ray]"),
    ] = None,
    offline: Offline = False,
) -> None:
    """Start the REST API and a Ray orchestrator."""
    from evalplane.app.settings import load_settings
    from evalplane.server import main
    from evalplane.server.config import load_config, parse_size

    sandboxes = sandbox or []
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
        if name not in get_args(Tier):
            raise BadInput(f"--sandbox takes {TIERS}, and not {shorten(name)!r}")
    settings = load_settings(offline=offline)
    if sandboxes:
        config = config.model_copy(update={"sandboxes": tuple(sandboxes)})
    if reward_boxes is not None:
        config = config.model_copy(update={"rewards": config.rewards.model_copy(update={"boxes": reward_boxes})})
    hosting = main.Hosting(host, port, ray_address, not no_workers)
    if "sandboxes" not in config.model_fields_set:
        config = _with_default_tier(config, settings, hosting)
    main.serve(settings, config, hosting, _defer_signals)
    exit_beside_threads()


def _with_default_tier(config: ServerConfig, settings: Settings, hosting: main.Hosting) -> ServerConfig:
    """Sets the default tier. A check on this host decides it only for boxes that run on this host."""
    from evalplane.app.tier_choice import default_tier

    if settings.sandbox or (hosting.has_workers and not hosting.ray_address):
        return config.model_copy(update={"sandboxes": (default_tier(settings),)})
    if config.rewards.boxes and not config.rewards.sandbox:
        rewards = config.rewards.model_copy(update={"sandbox": default_tier(settings)})
        return config.model_copy(update={"rewards": rewards})
    return config


def _defer_signals() -> Callable[[], bool]:
    signals.defer()
    return lambda: signals.received is not None
