"""Serves a Python function as a model on loopback, so that its run is traced and stored like any model's."""

import asyncio
import inspect
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from aiohttp import web

from evalplane.domain.text import shorten
from evalplane.domain.traces import content_text

_MAX_REQUEST_BYTES = 1 << 30


class Prompt(str):
    """What a model function is asked: the text of all the messages, separated by blank lines."""

    messages: list[dict[str, Any]]  # for a chat template; empty with the base preset
    request: dict[str, Any]  # in the layout of Chat Completions, with the temperature, seed, tools and so on


class FunctionModel:
    """A plain function is called by the thread that runs `answer_next`, since models are rarely thread-safe. With a
    concurrency above 1, a pool of threads calls it instead. An async function runs on `loop`, or on the server's."""

    def __init__(self, function: Callable[[Prompt], Any], loop: asyncio.AbstractEventLoop | None) -> None:
        self._function, self._loop = function, loop
        self.name = f"python:{getattr(function, '__name__', type(function).__name__)}"
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.error: Exception | None = None
        self._waiting: queue.SimpleQueue[tuple[Prompt, Future[Any]]] = queue.SimpleQueue()
        self._pool: ThreadPoolExecutor | None = None
        self._secret = secrets.token_hex(16)  # Other users of this machine can reach the port.

    @contextmanager
    def serve(self, concurrency: int) -> Iterator[str]:
        """Yields the base URL."""
        self._pool = ThreadPoolExecutor(concurrency, "model") if concurrency > 1 else None
        closed: Future[None] = Future()
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            thread = threading.Thread(target=asyncio.run, args=[self._listen(listener, closed)], daemon=True)
            thread.start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/{self._secret}/v1"
            finally:
                closed.set_result(None)
                thread.join()
                if self._pool:
                    self._pool.shutdown(wait=False, cancel_futures=True)

    def answer_next(self, seconds: float) -> None:
        """Waits this long for a prompt, and calls the function with it."""
        with suppress(queue.Empty):
            prompt, reply = self._waiting.get(timeout=seconds)
            if not self.error and reply.set_running_or_notify_cancel():
                try:
                    reply.set_result(self._function(prompt))
                except Exception as error:
                    self.error = error

    async def _listen(self, listener: socket.socket, closed: Future[None]) -> None:
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.add_routes(
            web.post(f"/{self._secret}/v1/{route}", self._reply) for route in ("chat/completions", "completions")
        )
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener.dup()).start()
        await asyncio.wrap_future(closed)
        await runner.cleanup()

    async def _reply(self, request: web.Request) -> web.Response:
        body = await request.json()
        messages = body.get("messages", [])
        prompt = Prompt(body.get("prompt") or "\n\n".join(content_text(message.get("content")) for message in messages))
        prompt.messages, prompt.request = messages, body
        try:
            reply = await self._call(prompt)
            if not (
                isinstance(reply, str) or (isinstance(reply, Mapping) and reply.keys() & {"content", "tool_calls"})
            ):
                raise TypeError(f"{self.name} should return text or a message, and returned {shorten(repr(reply))}")
            message = {"role": "assistant", **({"content": reply} if isinstance(reply, str) else reply)}
            choice = {"message": message} if messages else {"text": message.get("content")}
            return web.json_response({"model": self.name, "choices": [{**choice, "finish_reason": "stop"}]})
        except Exception as error:
            # The run is stopped with the request unanswered, so that its trial stays pending.
            self.error = self.error or error
            return await asyncio.Future()

    async def _call(self, prompt: Prompt) -> Any:
        if self.is_async:
            reply = self._function(prompt)
        elif self._pool:
            reply = await asyncio.wrap_future(self._pool.submit(self._function, prompt))
        else:
            future: Future[Any] = Future()
            self._waiting.put((prompt, future))
            reply = await asyncio.wrap_future(future)
        if self._loop and inspect.iscoroutine(reply):
            reply = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(reply, self._loop))
        return await reply if inspect.isawaitable(reply) else reply
