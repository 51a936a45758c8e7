"""Rewards with no server and no storage, for notebooks. The boxes stay warm until the process ends."""

import asyncio
import atexit
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from evalplane.app.config import local_path
from evalplane.app.rewards.catalog import Catalog, NamedDataset
from evalplane.app.settings import Settings, load_settings
from evalplane.app.tier_choice import default_tier, make_tier
from evalplane.domain.rewards import Completions, Reward, RewardRequest, build_request
from evalplane.executor.rewards.engine import RewardEngine
from evalplane.grading.registry import locate
from evalplane.sandbox.host import usable_cores

_LAST_SECONDS = 10.0


class _LocalRewards:
    """Runs its event loop in a thread of its own, since a notebook's loop is already running."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._pid = settings, os.getpid()
        self._loop, self._opening = asyncio.new_event_loop(), asyncio.Lock()
        self._engine: RewardEngine | None = None
        self._datasets: dict[str, NamedDataset] = {}
        self._catalog = Catalog(settings, self._datasets)
        threading.Thread(target=self._loop.run_forever, name="evalplane", daemon=True).start()
        atexit.register(self._close)

    def submit(self, request: RewardRequest, dataset: NamedDataset | None) -> Future[list[Reward]]:
        if dataset:
            self._datasets[dataset.name] = dataset
        return asyncio.run_coroutine_threadsafe(self._rewards(request), self._loop)

    async def _rewards(self, request: RewardRequest) -> list[Reward]:
        asked = await self._catalog.resolve(request)
        async with self._opening:
            if not self._engine:
                name = await asyncio.to_thread(default_tier, self._settings)
                self._engine = await RewardEngine.open(partial(make_tier, name, self._settings, None), usable_cores())
        jobs = [self._engine.job(*item, request.reward) for item in asked if not isinstance(item, Reward)]
        graded = iter(await self._engine.rewards(jobs, self._loop.time() + request.deadline))
        return [item if isinstance(item, Reward) else next(graded) for item in asked]

    def _close(self) -> None:
        if self._engine and os.getpid() == self._pid:
            asyncio.run_coroutine_threadsafe(self._engine.close(), self._loop).result(_LAST_SECONDS)


# By process, since a fork has no threads, and by sandbox.
_locals: dict[tuple[int, str | None], _LocalRewards] = {}
_lock = threading.Lock()


def grade(completions: Completions, /, *, dataset: str | Path | None = None, **settings: Any) -> list[Reward]:
    """One reward for each completion, as a server would give it.

    A completion is a model's reply, or an item of `POST /v1/rewards`. `settings` are that request's other fields, such
    as `tests`, or `taskset` and `task_id`, and `reward` and `limits`. `taskset` may be a Python file, and
    `dataset` is a file for the taskset.
    """
    future = _submit(completions, dataset, settings)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, the programs end too.


async def grade_async(
    completions: Completions, /, *, dataset: str | Path | None = None, **settings: Any
) -> list[Reward]:
    """As `grade`, and the caller's event loop goes on meanwhile."""
    return await asyncio.wrap_future(_submit(completions, dataset, settings))


def _with_time(path: Path) -> str:
    """A file that is edited between two cells gets a new name, and so is read again."""
    return f"{path} as of {datetime.fromtimestamp(path.stat().st_mtime)}" if path.exists() else str(path)


# A trainer calls this at every step, and must neither ask the hub each time nor see a branch move.
_dataset_path = cache(local_path)


def _submit(completions: Completions, dataset: str | Path | None, given: Mapping[str, Any]) -> Future[list[Reward]]:
    if not (len(completions) or isinstance(completions, str)):
        nothing: Future[list[Reward]] = Future()
        nothing.set_result([])
        return nothing
    request, settings, named = build_request(completions, given), load_settings(), None
    source = locate(request.taskset, Path())[1] if request.taskset else None
    if dataset or source:
        path = _dataset_path(str(dataset)).resolve() if dataset else None
        name = f"{request.taskset} from {' and '.join(_with_time(file) for file in (source, path) if file)}"
        named = NamedDataset.model_construct(name=name, taskset=request.taskset, path=path)
        request = request.model_copy(update={"taskset": named.name})
    with _lock:
        key = (os.getpid(), settings.sandbox)
        if key not in _locals:
            _locals[key] = _LocalRewards(settings)
    return _locals[key].submit(request, named)
