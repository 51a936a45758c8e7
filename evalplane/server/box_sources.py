"""Turns a request for a box into what it is opened from, within what the operator offers."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from string import Template

from evalplane.app.box_tasks import BoxTaskset
from evalplane.app.settings import Settings
from evalplane.app.tier_choice import make_tier
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import registered_tasksets
from evalplane.domain.box_api import BoxRequest
from evalplane.domain.boxes import BoxSpec, TierName
from evalplane.domain.errors import EvalplaneError, Forbidden, NotFound
from evalplane.domain.limits import Limits
from evalplane.domain.runs import RunSpec
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.domain.service import TasksetDefinition, Token
from evalplane.domain.shared_tasks import SharedTasks
from evalplane.domain.temporary_folders import locked_temporary_folder
from evalplane.domain.text import shorten
from evalplane.executor.rollouts.box_supply import BoxSupply
from evalplane.executor.rollouts.context import RolloutResources
from evalplane.executor.rollouts.rollout import RolloutSource
from evalplane.executor.worker import default_agent_boxes
from evalplane.executor.worker_resources import Leases
from evalplane.grading.jobs import JobRunner
from evalplane.sandbox.host import usable_cores
from evalplane.sandbox.pool import Account, Boxes, Pools
from evalplane.sandbox.proof import prove
from evalplane.sandbox.tier import Tier
from evalplane.server.config import ServerConfig
from evalplane.server.planner_process import upload_path
from evalplane.server.policy import Policy
from evalplane.server.upload_archives import unpack

_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


class BoxSources:
    def __init__(self, settings: Settings, config: ServerConfig, storage: Storage) -> None:
        self._settings, self._config, self._storage = settings, config, storage
        self._tier = config.boxes.sandbox or config.sandboxes[0]
        self._pools = Pools(self._make_tier, usable_cores(), 0, Leases(storage.database))
        self.supply, self._jobs, self._everyone = BoxSupply(), JobRunner(), Account()
        self._grading_slots = asyncio.Semaphore(default_agent_boxes())
        self._accounts: dict[str, Account] = {}
        self._installed: dict[bool, list[str]] = {}  # by whether the token is an admin's
        self._tasksets, self._proven_boxes = SharedTasks[BoxTaskset](), SharedTasks[Boxes]()

    async def find(self, token: Token, request: BoxRequest) -> RolloutSource:
        if request.taskset and request.task_id:
            prepared = await asyncio.to_thread((await self.taskset(token, request.taskset)).prepare, request.task_id)
            resources = await self._resources(token.owner, prepared.runtime, prepared.limits)
            return RolloutSource(resources, prepared, request.sample)
        spec = self._plain_spec(token, request)
        runtime = Runtime.named(request.language) if request.language else DEFAULT_RUNTIME
        resources = await self._resources(token.owner, runtime, Limits())
        variables = _toolchain_variables(runtime, resources.warm_boxes.pool.tier) | request.environment
        return RolloutSource(resources, replace(spec, environment=variables))

    async def taskset(self, token: Token, name: str) -> BoxTaskset:
        """An operator's dataset, an installed taskset that the token may name, or a registered one."""
        named = {dataset.name: dataset for dataset in self._config.rewards.datasets}
        is_admin = token.may("admin")
        if is_admin not in self._installed:
            self._installed[is_admin] = Policy(self._config, token).tasksets
        definition = None
        if name in named or name in self._installed[is_admin]:
            spec = named[name].spec() if name in named else RunSpec(taskset=name)
            load = partial(BoxTaskset, name, spec, self._settings)
        else:
            registered = await asyncio.to_thread(registered_tasksets.definitions, self._storage.database)
            definition = registered.get(name)
            if not definition:
                offered = ", ".join(sorted({*named, *self._installed[is_admin], *registered})) or "none"
                raise NotFound(f"this server has no taskset {shorten(name)!r} for you. It offers: {offered}.")
            load = partial(self._load_registered, name, definition)
        return await self._tasksets.get(name, partial(asyncio.to_thread, load), version=definition)

    async def remove_leftovers(self) -> None:
        """Removes a killed server's containers or pods. Opening a pool does that, now and every minute."""
        with suppress(EvalplaneError):  # The first request for a box gets the same error.
            await self._pools.open(self._tier)

    async def close(self) -> None:
        await self._tasksets.close()
        await self._proven_boxes.close()
        await self.supply.close()
        await self._pools.close()

    def _make_tier(self, name: TierName, *, runtime: Runtime) -> Tier:
        return make_tier(name, self._settings, None, runtime)

    def _plain_spec(self, token: Token, request: BoxRequest) -> BoxSpec:
        sizes = request.model_dump(include={"memory", "disk", "processes"}, exclude_none=True)
        if not token.may("admin"):
            if request.egress.mode != "none" and not self._config.boxes.egress:
                raise Forbidden("a box with a network is for admins, unless the operator sets boxes.egress")
            for name, size in sizes.items():
                maximum = max(getattr(self._config.max_limits, name), getattr(BoxSpec, name))
                if size > maximum:
                    raise Forbidden(f"{name} may be up to {maximum:,} on this server")
        return BoxSpec(egress=request.egress, **sizes)

    async def _resources(self, owner: str, runtime: Runtime, limits: Limits) -> RolloutResources:
        async def open_proven_pool() -> Boxes:
            boxes = Boxes((await self._pools.open(self._tier, runtime))[0], Account(self._everyone))
            await prove(boxes, Limits())
            return boxes

        pool = (await self._proven_boxes.get(runtime, open_proven_pool)).pool
        account = self._accounts.setdefault(owner, Account(Account(self._everyone)))
        return RolloutResources(Boxes(pool, account, limits), self.supply, self._jobs, self._grading_slots)

    def _load_registered(self, name: str, definition: TasksetDefinition) -> BoxTaskset:
        """The uploads are needed only here, since loading puts a task's files in the cache."""
        with locked_temporary_folder() as folder:
            uploads = {field: upload for field in ("dataset", "source") if (upload := getattr(definition, field))}
            paths = {field: upload_path(folder, field, upload) for field, upload in uploads.items()}
            for field, upload in uploads.items():
                unpack(self._storage, upload, paths[field])
            given = {field: getattr(definition, field) for field in ("taskset", "options", "limits", "roles")}
            return BoxTaskset(name, RunSpec(**given).model_copy(update=paths), self._settings)


def _toolchain_variables(runtime: Runtime, tier: Tier) -> dict[str, str]:
    language = runtime.find(None)
    if not language:
        return {}
    folders = tier.language_folders()[language.name]
    values = {"PREFIX": folders.prefix, "ASSETS": folders.assets}
    given = {name: Template(text).safe_substitute(values) for name, text in language.variables.items()}
    own = {name: text for name, text in given.items() if "$" not in text}  # The others are for a graded program.
    return {"PATH": f"{folders.prefix}/bin:/runtime/bin:{_SYSTEM_PATH}", **own}
