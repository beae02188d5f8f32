import asyncio
import itertools
import time

import pytest

import mpqueue
from tests import jobs


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def test_arun_amap_and_run_in_executor(make_pool):
    async def main():
        async with make_pool() as pool:
            assert await asyncio.gather(*(pool.arun(jobs.double, n) for n in range(50))) == list(
                range(0, 100, 2)
            )
            assert await asyncio.get_running_loop().run_in_executor(pool, abs, -1) == 1
            assert [each async for each in pool.amap(abs, iter(range(100_000)))] == list(range(100_000))
            [(item, failure)] = [each async for each in pool.amap(int, "x", errors="return", with_input=True)]
            assert item == failure.item == "x"
            with pytest.raises(RuntimeError, match="StopIteration"):
                await pool.arun(next, iter(()))
            with pytest.raises(mpqueue.JobTimeout):
                await pool.options(time_limit=0.05).arun(time.sleep, 1000)
            async for each in pool.amap(abs, itertools.count()):
                if each == 3:
                    break
            unread, dropped = pool.amap(abs, iter(range(9))), pool.submit(time.sleep, 0.05)
        assert dropped.done() and [each async for each in unread] == list(range(9))

    asyncio.run(main())


def test_the_loop_runs_on_at_max_pending_and_while_the_block_drains(make_pool, gate):
    async def main():
        pool = make_pool(1, max_pending=1)
        tasks = [asyncio.create_task(pool.arun(gate, n)) for n in range(20)]
        await until(lambda: pool.stats().running == pool.stats().waiting == 1)
        with pytest.raises(mpqueue.QueueFull):
            await pool.options(block=False).arun(abs, 1)
        tasks.append(asyncio.get_running_loop().run_in_executor(pool, abs, 20))
        gate.open()
        assert await asyncio.gather(*tasks) == list(range(21))
        async with pool:
            sleeper = pool.submit(jobs.eventually, lambda: jobs.notes(f"{gate.folder}/later"))
            asyncio.get_running_loop().call_later(0.05, jobs.note, f"{gate.folder}/later", "the loop ran")
        assert sleeper.result() == ["the loop ran"]

    asyncio.run(main())


@pytest.mark.parametrize("call", ["arun", "amap"])
def test_cancelling_the_task_kills_the_job(make_pool, gate, call):
    async def main():
        async with make_pool(1) as pool:
            task = asyncio.ensure_future(
                pool.arun(gate) if call == "arun" else anext(pool.amap(gate, range(9)))
            )
            # A map runs from its call, but the task waits for it only once it has begun.
            await asyncio.sleep(0)
            jobs.eventually(lambda: pool.stats().running)
            task.cancel()
            assert await pool.arun(abs, -1) == 1 and task.cancelled()

    asyncio.run(main())


def test_cancelling_the_block_stops_the_pool(make_pool):
    futures = []

    async def block():
        async with make_pool(1) as pool:
            futures.append(pool.submit(time.sleep, 1000))
            await asyncio.sleep(1000)

    async def main():
        task = asyncio.create_task(block())
        await until(lambda: futures and futures[0].running())
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert isinstance(futures[0].exception(0), mpqueue.JobKilled)


def test_inline_pools_serve_asyncio_too():
    async def main():
        async with mpqueue.Pool(inline=True) as pool:
            return await pool.arun(abs, -1), [each async for each in pool.amap(abs, [-2, -3])]

    assert asyncio.run(main()) == (1, [2, 3])
