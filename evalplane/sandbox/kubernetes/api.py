"""Talks to an API server, in plain JSON. The client library finds the credentials and makes the connection."""

import asyncio
import json
import os
import random
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import aiohttp

from evalplane.domain.errors import InfraFault, StopRun

if TYPE_CHECKING:
    from kubernetes_asyncio.client import Configuration

Object = dict[str, Any]

_GROUPS = {"jobs": "apis/batch/v1", "networkpolicies": "apis/networking.k8s.io/v1"}
# A 409 comes when two requests count against one ResourceQuota at once.
_TEMPORARY = (409, 429, 500, 502, 503, 504)
_TRIES, _FIRST_WAIT, _MAX_WAIT_SECONDS = 7, 0.2, 10.0
_TIMEOUT = aiohttp.ClientTimeout(total=70, sock_connect=10)  # The server gives up on a request after 60 s.
_PAGE = 250
_WATCH_SECONDS = 240
_STREAM_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_PING_SECONDS = 50.0  # Load balancers drop a connection that is silent for a minute.


class KubernetesError(InfraFault):
    """An error from the API server that a retry would not fix."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Credentials:
    """Caches the cluster's credentials between connections, since a credential plugin can take seconds."""

    def __init__(self, context: str | None) -> None:
        self._context = context
        self._loaded: Configuration | None = None

    def forget(self) -> None:
        self._loaded = None

    async def load(self) -> "Configuration":
        """Loads credentials from the kubeconfig, or else from the service account of the pod that this runs in."""
        if not self._loaded:
            from kubernetes_asyncio import client, config

            loaded = client.Configuration()
            # Python 3.13 checks certificates more strictly than kubectl, and those of older clusters fail.
            loaded.disable_strict_ssl_verification = True
            files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")  # noqa: ASYNC240
            try:
                if any(map(os.path.exists, files.split(os.pathsep))):
                    await config.load_kube_config(files, self._context, loaded)
                elif "KUBERNETES_SERVICE_HOST" in os.environ and not self._context:
                    config.load_incluster_config(loaded)
                else:
                    raise StopRun(f"the kubernetes sandbox finds no cluster: there is no {files}. Set KUBECONFIG.")
            except StopRun:
                raise
            except Exception as error:  # The library does not wrap YAML errors or a plugin's failure to start.
                raise StopRun(f"the kubernetes sandbox cannot use {files}: {' '.join(str(error).split())}") from error
            self._loaded = loaded
        return self._loaded


class KubernetesApi:
    """A client for one namespace, to be used in one event loop."""

    def __init__(self, credentials: Credentials, namespace: str) -> None:
        self._credentials, self._namespace = credentials, namespace
        self._sessions: dict[Configuration, aiohttp.ClientSession] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        while self._sessions:
            await asyncio.shield(self._sessions.popitem()[1].close())

    async def create(self, kind: str, body: Object) -> None:
        """Creates an object, whose name must be unique: AlreadyExists is taken as the success of an earlier try."""
        await self._call("POST", kind, {"fieldValidation": "Strict"}, body, harmless="AlreadyExists")

    async def delete(self, kind: str, name: str) -> None:
        # A Job would otherwise leave its pod behind.
        await self._call("DELETE", f"{kind}/{name}", {"propagationPolicy": "Background"}, harmless="NotFound")

    async def find(self, kind: str, **selectors: str) -> list[Object]:
        return (await self._list(kind, selectors))[0]

    async def follow(self, kind: str, **selectors: str) -> AsyncIterator[Object | None]:
        """Yields each state of the one matching object, or None when there is none. Reconnects after any outage."""
        while True:
            try:
                found, version = await self._list(kind, selectors)
                yield found[0] if found else None
                query = {**selectors, "watch": "1", "resourceVersion": version, "timeoutSeconds": f"{_WATCH_SECONDS}"}
                session, url, how = await self._way_to(kind)
                timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 30, sock_connect=10)
                async with session.get(url, params=query, timeout=timeout, **how) as response:
                    if response.status == 403:
                        raise KubernetesError(403, _message(await response.read(), response.status))
                    async for line in response.content:
                        event = json.loads(line)
                        if event.get("type") not in ("ADDED", "MODIFIED", "DELETED"):
                            break  # An error, such as an expired resource version. Listing again recovers.
                        yield event["object"]
                        if event["type"] == "DELETED":
                            yield None
            except (aiohttp.ClientError, TimeoutError, ValueError, InfraFault) as error:
                if isinstance(error, KubernetesError):
                    raise
            await asyncio.sleep(random.uniform(0.5, 1.5))

    async def exec(self, pod: str, container: str, command: Sequence[str]) -> aiohttp.ClientWebSocketResponse:
        """Starts a command in the pod. Each message on the returned WebSocket starts with its stream's number."""
        query = [("container", container), *((name, "true") for name in ("stdin", "stdout", "stderr"))]
        query += [("command", word) for word in command]
        for tries in range(1, _TRIES + 1):
            session, url, how = await self._way_to(f"pods/{pod}/exec")
            asked = ""
            try:
                async with asyncio.timeout(_TIMEOUT.total):
                    socket: aiohttp.ClientWebSocketResponse = await session.ws_connect(
                        url, params=query, protocols=_STREAM_PROTOCOLS, heartbeat=_PING_SECONDS, **how
                    )
                    return socket
            except aiohttp.WSServerHandshakeError as error:
                cause = f"the API server answered {error.status} to pods/exec"
                asked = error.headers.get("Retry-After", "") if error.headers else ""
                if not self._may_pass(error.status, tries):
                    raise KubernetesError(
                        error.status, cause + (" (forbidden)" if error.status == 403 else "")
                    ) from None
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = _unreachable(error)
            await _back_off(tries, cause, asked)
        raise AssertionError("unreachable")

    async def _list(self, kind: str, selectors: Mapping[str, str]) -> tuple[list[Object], str]:
        items: list[Object] = []
        query = {**selectors, "limit": str(_PAGE)}
        while True:
            page = await self._call("GET", kind, query)
            items += page["items"] or []
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    async def _call(
        self, method: str, path: str, query: Mapping[str, str], body: Object | None = None, harmless: str = ""
    ) -> Object:
        for tries in range(1, _TRIES + 1):
            session, url, how = await self._way_to(path)
            asked = ""
            try:
                async with session.request(method, url, params=query, json=body, timeout=_TIMEOUT, **how) as response:
                    content = await response.read()
                if response.ok or _from_status(content, "reason") == harmless:
                    return dict(json.loads(content))
                cause, asked = _message(content, response.status), response.headers.get("Retry-After", "")
                if not self._may_pass(response.status, tries):
                    raise KubernetesError(response.status, cause)
            except aiohttp.ClientSSLError as error:
                raise KubernetesError(0, _unreachable(error)) from None
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                cause = _unreachable(error)
            await _back_off(tries, cause, asked)
        raise AssertionError("unreachable")

    def _may_pass(self, status: int, tries: int) -> bool:
        if status == 401:  # The token has expired.
            self._credentials.forget()
            return tries < 3
        return status in _TEMPORARY

    async def _way_to(self, path: str) -> tuple[aiohttp.ClientSession, str, dict[str, Any]]:
        from kubernetes_asyncio.client.rest import RESTClientObject

        loaded = await self._credentials.load()
        if loaded not in self._sessions:
            try:
                self._sessions[loaded] = RESTClientObject(loaded).pool_manager
            except OSError as error:
                raise StopRun(f"the kubernetes sandbox cannot use the cluster's certificates: {error}") from error
        headers = {setting["key"]: setting["value"].strip() for setting in (await loaded.auth_settings()).values()}
        how = {"headers": headers, "proxy": loaded.proxy, "server_hostname": loaded.tls_server_name}
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        return self._sessions[loaded], f"{loaded.host}/{group}/namespaces/{self._namespace}/{path}", how


async def _back_off(tries: int, cause: str, asked: str) -> None:
    if tries == _TRIES:
        raise InfraFault(cause)
    seconds = int(asked) if asked.isdecimal() else _FIRST_WAIT * 2 ** (tries - 1)
    await asyncio.sleep(min(seconds, _MAX_WAIT_SECONDS) * random.uniform(1, 1.25))


def _from_status(content: bytes, field: str) -> str | None:
    """Returns a field of a Status response, or None: a proxy in between may answer in any format."""
    try:
        return str(json.loads(content)[field]) or None
    except (ValueError, KeyError, TypeError):
        return None


def _message(content: bytes, status: int) -> str:
    return ": ".join(filter(None, (f"the API server answered {status}", _from_status(content, "message"))))


def _unreachable(error: Exception) -> str:
    return f"the API server cannot be reached: {str(error) or 'it does not answer'}"
