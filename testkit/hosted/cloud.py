"""Runs a registry and both providers on loopback. The providers are behind links that add a round-trip time."""

import asyncio
import contextlib
import json
import os
import socket
import threading

import grpclib.server
from aiohttp import web

from evalplane.sandbox.hosted.images import runtime_tag
from evalplane.sandbox.hosted.runtime_archives import runtime_folders
from testkit.engines import SHELL_IMAGE
from testkit.hosted import modal_server, prime_server
from testkit.hosted.machines import Account
from testkit.oci_registry import serve_images


class LocalCloud:
    def __init__(self, podman, folder):
        self.podman, self._folder, self.round_trip = podman, folder, 0.0
        self.accounts = {"modal": Account(podman, is_gvisor=True), "prime": Account(podman, is_gvisor=False)}
        self.modal = modal_server.ModalServer(self.accounts["modal"], folder)
        self.prime = prime_server.PrimeServer(self.accounts["prime"], folder)
        self.registry = ""
        self._loop, self._closing = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        (self._folder / "home").mkdir(parents=True)
        self._thread.start()
        self.call(self._start())
        return self

    def __exit__(self, *_):
        self.call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    @property
    def variables(self):
        """Every address that the SDKs know, and a home with none of the user's keys."""
        return {
            "HOME": str(self._folder / "home"),
            "MODAL_CONFIG_PATH": str(self._folder / "home" / "modal.toml"),
            "MODAL_SERVER_URL": self.modal.url,
            "MODAL_STREAMS_URL": self.modal.url,
            "MODAL_DISABLE_API_PROXY": "1",
            "MODAL_TOKEN_ID": modal_server.TOKEN_ID,
            "MODAL_TOKEN_SECRET": modal_server.TOKEN_SECRET,
            "PRIME_API_BASE_URL": self.prime.url,
            "PRIME_API_KEY": prime_server.API_KEY,
            "NO_PROXY": "127.0.0.1",
            "EVALPLANE_HOSTED_BASE_IMAGE": self.image(SHELL_IMAGE),
        }

    def image(self, name):
        """The registry's name for one of Podman's images."""
        return name.replace("localhost", self.registry)

    def assume_built(self, python):
        """Gives both accounts the runtime's image as if an earlier run had built it, which takes half a minute."""
        tag, image = runtime_tag(self.image(SHELL_IMAGE), python), f"localhost/prebuilt:{python.info.digest[:16]}"
        self.podman("tag", self.podman.image(), image)
        for account in self.accounts.values():
            account.named_images[tag] = image
            account.mounts[image] = [f"--volume={path}:{place}:ro" for place, path in runtime_folders(python).items()]

    async def _start(self):
        application = web.Application(client_max_size=4 << 20)
        application.add_routes([*self.modal.routes, *self.prime.routes])
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, handler_cancellation=False)
        await runner.setup()
        self._closing.push_async_callback(runner.cleanup)
        http, grpc = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        await web.SockSite(runner, http).start()
        server = grpclib.server.Server([self.modal])
        await server.start(sock=grpc)
        self._closing.callback(server.close)
        for account in self.accounts.values():
            self._closing.push_async_callback(account.close)
        self.registry = self._closing.enter_context(serve_images(self._describe))
        self.prime.url = self.modal.blob_url = f"http://{await self._link_to(http)}"
        self.modal.url = f"http://{await self._link_to(grpc)}"

    def _describe(self, name):
        """The providers run Podman's own copy of an image, so the registry has its settings and none of its files."""
        with contextlib.suppress(AssertionError):
            (found,) = json.loads(self.podman("image", "inspect", f"localhost/{name}:1"))
            return found["Id"].encode(), found["Config"]

    async def _stop(self):
        await self._closing.aclose()
        connections = asyncio.all_tasks() - {asyncio.current_task()}
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)

    async def _link_to(self, listener):
        async def serve(reader, writer):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(self.round_trip)  # TCP's handshake
                far_reader, far_writer = await asyncio.open_connection(*address)
                await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

        address, link = listener.getsockname(), await asyncio.start_server(serve, "127.0.0.1", 0)
        self._closing.callback(link.close)
        return f"127.0.0.1:{link.sockets[0].getsockname()[1]}"

    async def _carry(self, reader, writer):
        async def deliver():
            with contextlib.closing(writer):
                while True:
                    due, data = await on_the_way.get()
                    await asyncio.sleep(due - self._loop.time())
                    if not data or writer.is_closing():
                        return
                    writer.write(data)

        on_the_way = asyncio.Queue()
        delivery = asyncio.create_task(deliver())
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                on_the_way.put_nowait((self._loop.time() + self.round_trip / 2, data))
        on_the_way.put_nowait((0.0, b""))
        await delivery


def without_providers(environment=os.environ):
    """The variables, less any that could lead an SDK to a real account or through a proxy."""
    return {
        name: value
        for name, value in environment.items()
        if not (name.startswith(("MODAL_", "PRIME_", "DOCKER_")) or name.lower().endswith("_proxy"))
    }
