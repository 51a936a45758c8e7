"""Runs the API, the planner and the orchestrator until it is told to stop."""

import asyncio
import errno
import gc
import ipaddress
import resource
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import uvicorn

from evalplane.app.local_backend import LocalBackend
from evalplane.app.local_servers import announced
from evalplane.app.opening import open_storage
from evalplane.app.own_token import ensure_own_token
from evalplane.app.sandboxing import make_tier, node_tier, runtime_of, try_tier
from evalplane.app.settings import Settings
from evalplane.control_plane.store import metrics as saved_metrics
from evalplane.control_plane.store import tokens
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.limits import Limits
from evalplane.executor.actor import Assignment
from evalplane.executor.host import usable_cores
from evalplane.executor.station import LOW_NICENESS
from evalplane.server.api import Api
from evalplane.server.config import ServerConfig
from evalplane.server.grouping import Grouped
from evalplane.server.orchestration import Orders
from evalplane.server.planner import Planner
from evalplane.server.preparing import Site
from evalplane.server.reporting import Reports
from evalplane.server.rewards.desk import Desk
from evalplane.server.service import Service
from evalplane.server.supervisor import Supervisor
from evalplane.telemetry import metrics
from evalplane.telemetry.exporting import exporting
from evalplane.telemetry.logs import log, log_as_json, warn

# Then a request gets 503, and its client does the waiting.
_OUTAGE_SECONDS = 2.0
_LAST_REQUESTS_SECONDS = 5
_METRICS_SECONDS = 5.0
# A trainer may have a connection open for each completion of a step.
_BACKLOG, _OPEN_FILES = 4096, 65_536


class Hosting(NamedTuple):
    host: str
    port: int
    ray_address: str | None
    has_workers: bool


def serve(settings: Settings, config: ServerConfig, hosting: Hosting, until: Callable[[], Callable[[], bool]]) -> None:
    """`until` is called once all has started, and gives the test for when to stop."""
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(hosting.host, hosting.port))
        stack.enter_context(exporting())
        has_private_ray = hosting.has_workers and not hosting.ray_address
        storage = stack.enter_context(open_storage(settings))
        for name in config.sandboxes if has_private_ray else ():
            try_tier(make_tier(name, settings), Limits())
        site = Site(settings, storage.address, {name: runtime_of(name, settings) for name in config.sandboxes})
        ensure_own_token(settings.home, storage.database)
        storage.patience.seconds = _OUTAGE_SECONDS
        should_stop = until()
        log_as_json()
        sys.setswitchinterval(0.001)  # A quick request must not wait long for one that counts a report.
        supervisor = stack.enter_context(_supervisor(site, config, hosting)) if hosting.has_workers else None
        planner, backend = (
            stack.enter_context(Planner(site, storage.database, config.admission.bounds)),
            LocalBackend(settings, storage),
        )

        def has_started() -> bool:
            return not (supervisor and has_private_ray) or supervisor.has_been_ready

        boxes = usable_cores() * has_private_ray if config.rewards.boxes is None else config.rewards.boxes
        desk = Desk(settings, config, storage.database, boxes)
        finder = Grouped(partial(tokens.find_each, storage.database))
        service = Service(settings, config, storage, backend, planner, Reports(backend), has_started, desk, finder)
        _allow_many_connections()
        api = _start_api(stack, service, listener)
        gc.freeze()  # A full collection would otherwise walk every library, and hold up requests.
        stack.enter_context(announced(settings.home, url := _url(listener)))
        print(f"evalplane is serving on {url}", flush=True)
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            warn("tokens travel unencrypted to this address: put a TLS proxy in front of it", host=hosting.host)
        if "unsafe" in (*config.sandboxes, config.rewards.sandbox):
            warn("the unsafe sandbox is on offer: whoever may submit can run any code as the workers' user")
        _keep_house(service, lambda: should_stop() or not api.is_alive())
        log("draining")
        service.is_stopping = True
        if supervisor:
            supervisor.drain()
    if not should_stop():
        raise StopRun("the HTTP server failed")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        listener = socket.create_server(address[:2], family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StopRun(f"port {port} is in use. Stop what has it, or choose another with --port.") from None
        raise BadInput(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _supervisor(site: Site, config: ServerConfig, hosting: Hosting) -> Supervisor:
    assignment = Assignment(site.address, node_tier, site.runtimes, site.settings.lease_seconds, LOW_NICENESS)
    return Supervisor(Orders(assignment, config.workers.sizes, hosting.ray_address, secrets.token_hex(6)))


def _start_api(stack: ExitStack, service: Service, listener: socket.socket) -> threading.Thread:
    """In a thread, where uvicorn leaves the signals alone."""
    config = uvicorn.Config(
        Api(service),
        log_config=None,
        access_log=False,
        lifespan="off",
        backlog=_BACKLOG,
        ws="none",
        server_header=False,
        timeout_keep_alive=75,  # Longer than load balancers keep a connection.
        timeout_graceful_shutdown=_LAST_REQUESTS_SECONDS,
    )
    server = uvicorn.Server(config)

    async def run() -> None:
        housekeeping = asyncio.create_task(service.rewards.keep_house())
        try:
            await server.serve([listener])
        finally:
            housekeeping.cancel()
            await asyncio.wait([housekeeping])

    thread = threading.Thread(target=lambda: asyncio.run(run()), name="api", daemon=True)
    thread.start()
    stack.callback(thread.join, 2 * _LAST_REQUESTS_SECONDS)
    stack.callback(setattr, server, "should_exit", True)
    while thread.is_alive() and not server.started:
        time.sleep(0.01)
    return thread


def _keep_house(service: Service, should_stop: Callable[[], bool]) -> None:
    save_at = 0.0
    while not should_stop():
        if time.monotonic() >= save_at:
            with suppress(StopRun):
                metrics.save(partial(saved_metrics.add, service.database))
                metrics.export_readings(service.readings)
            save_at = time.monotonic() + _METRICS_SECONDS
        time.sleep(0.05)
