"""One HTTP request to an endpoint: a reply, or a Fault."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import aiohttp

from evalplane import __version__
from evalplane.domain.models import Api, Endpoint, Reply
from evalplane.domain.urls import proxy_for
from evalplane.executor.gateway.faults import Fault, Remedy, from_status
from evalplane.executor.gateway.keys import Key
from evalplane.executor.gateway.providers import ROUTES, Address
from evalplane.executor.gateway.relay import RelayReader
from evalplane.executor.gateway.replies import ReplyReader, parse_leniently
from evalplane.sandbox.host import allow_open_files

_CONNECT_SECONDS = 10.0
# A stream that sends only keep-alive comments is never silent, so a whole call has a limit too.
_SILENCES_PER_CALL = 20
# Shorter than servers' own, so that a request is not sent down a connection that is being closed.
_KEEP_ALIVE_SECONDS = 2.0
_MAX_SHORT_BODY_BYTES = 64 << 10
_OPEN_FILES = 16_384
_CANNOT_CONNECT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)


class ModelTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self.address = Address(str(endpoint.base_url))
        self.key = Key(endpoint)
        key_headers = self.key.azure_headers if self.address.has_api_version else self.key.headers
        allow_open_files(_OPEN_FILES)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(
                total=endpoint.timeout * _SILENCES_PER_CALL, sock_connect=_CONNECT_SECONDS, sock_read=endpoint.timeout
            ),
            headers={"User-Agent": f"evalplane/{__version__}", "Content-Type": "application/json", **key_headers},
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=proxy_for(str(endpoint.base_url)),
        )

    async def send(
        self, api: Api, body: dict[str, Any], headers: Mapping[str, str], reader: ReplyReader | RelayReader
    ) -> Reply:
        if api == "messages":
            headers = {"anthropic-version": "2023-06-01", **self.key.anthropic_headers, **headers}
        route = "completions" if "prompt" in body else ROUTES[api]
        url, content = self.address.url(route, body["model"]), json.dumps(body).encode()
        try:
            # A redirect could carry the key, or the tasks, to another host.
            async with self._session.post(url, data=content, headers=headers, allow_redirects=False) as response:
                if response.status != 200:
                    raise from_status(response.status, await _short_body(response), response.headers)
                async for data in response.content.iter_any():
                    reader.feed(data)
                    if reader.is_full:
                        break
        except _CANNOT_CONNECT as error:
            cause = getattr(error, "os_error", None) or type(error).__name__
            raise Fault("unreachable", f"cannot connect: {cause}", Remedy.WAIT) from None
        except (TimeoutError, aiohttp.ClientError, OSError) as error:
            if not reader.has_ended:  # Otherwise only the usage was lost, and the answer is paid for.
                if isinstance(error, TimeoutError):
                    raise Fault("timeout", "the endpoint went silent") from None
                raise Fault("disconnect", f"the connection broke ({type(error).__name__})") from None
        return reader.finish()

    async def is_up(self) -> bool:
        """Asks for the list of models, which is free."""
        url, timeout = self.address.url("models", ""), aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
        with contextlib.suppress(TimeoutError, aiohttp.ClientError, OSError):
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
                return response.status < 500 or response.status == 501
        return False

    async def ask_server(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Calls a free route that only some servers have. The result is empty if this server lacks it."""
        url, timeout = self.address.server_url(route), aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
        method = "POST" if body else "GET"
        with contextlib.suppress(TimeoutError, aiohttp.ClientError, OSError):
            async with self._session.request(
                method, url, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                found = await _short_body(response)
                return found if response.status == 200 and isinstance(found, dict) else {}
        return {}

    async def close(self) -> None:
        await self._session.close()


async def _short_body(response: aiohttp.ClientResponse) -> Any:
    body = b""
    with contextlib.suppress(TimeoutError, aiohttp.ClientError):
        while len(body) < _MAX_SHORT_BODY_BYTES and (data := await response.content.readany()):
            body += data
    return parse_leniently(body)
