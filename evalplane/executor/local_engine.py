"""Hosts the worker in this process, which spares a run the seconds that Ray takes to start."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from evalplane.domain.backend import Work
from evalplane.domain.runs import Run
from evalplane.executor.worker import Worker
from evalplane.executor.worker_resources import WorkerResources
from evalplane.sandbox.fair_scheduler import Account


class _LocalWork:
    def __init__(self, worker: Future[None]) -> None:
        self._worker = worker

    def wait(self, seconds: float) -> None:
        if wait([self._worker], seconds).done:
            self._worker.result()


@contextmanager
def work_locally(run: Run, resources: WorkerResources) -> Iterator[Work]:
    worker = Worker(run, resources, Account())

    async def work() -> None:
        try:
            await worker.work()
        finally:
            if resources.pools:
                await resources.pools.close()

    with ThreadPoolExecutor(1, "worker") as thread:
        try:
            yield _LocalWork(thread.submit(asyncio.run, work()))
        finally:
            resources.lose_patience()
            worker.wind_down(0.0)
