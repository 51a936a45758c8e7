"""Connects to a Ray cluster, or starts a private one on this machine that makes no connection to the outside."""

import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from evalplane.domain.errors import StopRun
from evalplane.standalone.host import ray_cleanup

_MIN_OBJECT_STORE_BYTES = 80 << 20
# Ray puts Unix sockets about 70 characters below its folder, and their paths may have 107.
_MAX_TEMP_FOLDER_LENGTH = 16
# The dashboard's head, which runs even when it is not included, the autoscaler, and the forwarder of logs.
_UNUSED_DAEMONS = ("start_api_server", "start_monitor", "start_log_monitor")
_USERS_HOME = "_EVALPLANE_USERS_HOME"
_PRIVATE_TOKEN = secrets.token_hex(32)  # Ray keeps the first token that a process reads, also for its next start.

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
# With ray://, a broken connection should end at once and free its actors' CPUs, since Ray holds no state to recover.
_FOR_A_CLUSTER = {**_ALWAYS, "RAY_CLIENT_RECONNECT_GRACE_PERIOD": "0"}

_connected_to: set[str] = set()


def connected_ray(address: str | None, cpus: int) -> AbstractContextManager[None]:
    """Connects to the cluster at `address`, or else starts a private Ray with `cpus` CPUs."""
    if address in _connected_to:
        return nullcontext()
    return _cluster(address) if address else _private(cpus)


def cpus_by_node() -> list[int]:
    import ray

    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    cpus = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    if not cpus:
        raise StopRun("Ray has lost all its nodes")
    return cpus


def restore_home() -> None:
    """A private Ray's actors inherit its daemons' HOME, which has none of the user's programs and credentials."""
    home = os.environ.pop(_USERS_HOME, None)
    if home:
        os.environ["HOME"] = home


@contextmanager
def _cluster(address: str) -> Iterator[None]:
    if os.environ.get("RAY_AUTH_MODE", "").lower() != "token":
        logging.getLogger("evalplane").warning(
            "warning: RAY_AUTH_MODE is not token, so whoever reaches Ray's ports can run code there and read the "
            "storage's credentials"
        )
    with _environment(_FOR_A_CLUSTER):
        import ray

        _init(f"cannot connect to Ray at {address}", address=address)
        _connected_to.add(address)
        try:
            yield
        finally:
            _connected_to.remove(address)
            ray.shutdown()


@contextmanager
def _private(cpus: int) -> Iterator[None]:
    is_short = len(tempfile.gettempdir()) <= _MAX_TEMP_FOLDER_LENGTH
    folder = Path(tempfile.mkdtemp(prefix="ep-", dir=None if is_short else "/tmp")).resolve()
    # With this file in their HOME, Ray's daemons do not query the cloud metadata service.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        **_ALWAYS,
        "RAY_TMPDIR": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps it on loopback, with no probe of a public address.
        "RAY_AUTH_MODE": "token",  # Otherwise any local user could run code through it.
        "RAY_AUTH_TOKEN": _PRIVATE_TOKEN,
        "RAY_memory_monitor_refresh_ms": "0",  # Otherwise Ray may kill a worker whose box is near its limit.
    }
    cleanup = subprocess.Popen(
        [sys.executable, "-ISB", ray_cleanup.__file__, folder], stdin=subprocess.PIPE, start_new_session=True
    )
    try:
        with _environment(settings):
            import ray  # It reads some of those settings on import.

            homes = {_USERS_HOME: os.path.expanduser("~"), "PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder)}
            sizes = {"num_cpus": cpus, "num_gpus": 0, "object_store_memory": _MIN_OBJECT_STORE_BYTES}
            with _environment(homes), _without_unused_daemons():
                _init("Ray did not start", address="local", include_dashboard=False, **sizes)
            try:
                yield
            finally:
                ray.shutdown(wait_for_processes=True)
    finally:
        cleanup.communicate()


@contextmanager
def _without_unused_daemons() -> Iterator[None]:
    """Skips daemons that take most of `ray.init`'s time.

    Ray has no public switch for them, so this uses its private names. If Ray renames one, that daemon runs as usual,
    and a test fails.
    """
    from ray._private import node, utils

    changes: list[tuple[object, str, object]] = [
        *((node.Node, starter, lambda *_, **__: None) for starter in _UNUSED_DAEMONS),
        # As in a minimal installation, the node's agent then gathers no metrics, and opens no port.
        (utils, "get_dashboard_dependency_error", ImportError),
    ]
    with ExitStack() as undo:
        for owner, name, replacement in changes:
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, replacement)
        yield


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _init(failure: str, **options: Any) -> None:
    """Calls `ray.init`, and restores the SIGTERM handler, which Ray replaces with its own."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:
        ray.shutdown()
        raise StopRun(f"{failure}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():  # No other thread can set a handler.
            signal.signal(signal.SIGTERM, handler)
