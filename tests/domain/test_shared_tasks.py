"""Work that is done once for all its callers."""

import asyncio

from evalplane.domain.shared_tasks import SharedTasks


def test_callers_share_a_try_that_outlives_them_and_a_failure_is_not_kept():
    async def scenario():
        tasks, tries, may_end = SharedTasks(), [], asyncio.Event()

        async def make():
            tries.append(None)
            await may_end.wait()
            return 6 // (len(tries) - 1)

        leaving, *staying = (asyncio.create_task(tasks.get("key", make)) for _ in range(3))
        await asyncio.sleep(0)
        leaving.cancel()
        may_end.set()
        assert list(map(type, await asyncio.gather(*staying, return_exceptions=True))) == [ZeroDivisionError] * 2
        assert [await tasks.get("key", make, version) for version in (None, None, "new")] == [6, 6, 3]

    asyncio.run(scenario())
