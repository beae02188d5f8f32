"""Read by mypy and pyright, never run. They must reject the lines marked `wrong`, and no others."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future

from typing_extensions import assert_type

import mpqueue
from mpqueue import Failure
from mpqueue.integrations import multiprocessing


def label(number: int, unit: str = "m") -> str:
    return f"{number} {unit}"


def submitting(pool: mpqueue.Pool) -> tuple[Executor, Future[str]]:
    assert_type(pool.submit(label, 1, unit="s").result(), str)
    assert_type(pool.options(time_limit=1).submit(label, 1).result(), str)
    pool.submit(label, 1).kill()
    pool.submit(label, "one")  # wrong
    pool.submit(label)  # wrong
    pool.submit(label, 1, units="s")  # wrong
    pool.options(retries=1).submit(label, "one")  # wrong
    pool.options(time_limit="long")  # wrong
    pool.options(timelimit=1)  # wrong
    return pool, pool.submit(label, 1)


def sharing(pool: mpqueue.Pool, table: dict[str, int]) -> None:
    assert_type(pool.share(table), dict[str, int])
    pool.share([1, 2]).reshape(2, 1)
    pool.share(shape=2, dtype="uint8").reshape(2, 1)
    pool.share(table).reshape(2, 1)  # wrong


def mapping(numbers: list[int], units: list[str]) -> Iterator[str]:
    with mpqueue.Pool() as pool:
        assert_type(pool, mpqueue.Pool)
        assert_type(next(pool.map(label, numbers)), str)
        assert_type(next(pool.map(label, numbers, units)), str)
        assert_type(next(pool.map(label, numbers, errors="raise", ordered=False, progress=True)), str)
        assert_type(next(pool.map(label, numbers, with_input=True)), tuple[int, str])
        assert_type(next(pool.options(retries=1).map(label, numbers, with_input=True)), tuple[int, str])
        for result in pool.map(label, numbers, errors="return"):
            result.upper()  # wrong
            if isinstance(result, Failure):
                assert_type(result.index, int)
            else:
                assert_type(result, str)
        for number, outcome in pool.map(label, numbers, errors="return", with_input=True):
            assert_type(number, int)
            outcome.upper()  # wrong
            if not isinstance(outcome, Failure):
                assert_type(outcome, str)
        pool.map(label, numbers).close()
        assert_type(len(pool.map(label, numbers, progress="labels", total=3)), int)
        assert_type(next(pool.options(memory=2e9, max_running=1, seed=0).map(label, numbers)), str)
        pool.options(memory="2 GB")  # wrong
        pool.options(seed=0.5)  # wrong
        assert_type(next(pool.map(label, numbers, checkpoint="labels.ckpt", version=2)), str)
        pool.map(label, numbers, checkpoint=True)  # wrong
        assert_type(next(pool.map(label, numbers, output=lambda n: f"{n + 1}.txt", outputs_count=False)), str)
        pool.map(label, numbers, output="out.txt")  # wrong
        pool.map(label, units)  # wrong
        pool.map(label, numbers, errors="ignore")  # wrong
        return pool.map(label, numbers)


def piping(pool: mpqueue.Pool, numbers: list[int]) -> None:
    def lengths(words: list[str]) -> list[float]:
        return [len(word) for word in words]

    labels = pool.options(retries=1).pipeline(numbers).map(label, threads=4)
    assert_type(labels, mpqueue.Pipeline[int, str])
    words = labels.flat_map(lambda text: text.split(), name="words").filter(str.isalpha)
    assert_type(next(iter(words)), str)
    assert_type(next(words.map(lengths, batch=8, max_running=1).run(progress=True)), float)
    assert_type(next(words.run(errors="return", with_input=True)), tuple[int, str | Failure])
    assert_type(words.reduce(lambda a, b: a + b, initial=""), str)
    assert_type(words.run().steps()[0].seconds, float)
    words.map(label)  # wrong
    words.map(lengths)  # wrong
    words.map(len, thread=4)  # wrong
    words.run(errors="ignore")  # wrong


async def awaiting(pool: mpqueue.Pool) -> None:
    assert_type(await pool.arun(label, 1), str)
    async for result in pool.amap(label, [1]):
        assert_type(result, str)
    async for words in pool.amap(str.split, pool.amap(label, [1])):
        words.append("")
    await pool.arun(label, "one")  # wrong


def ported(pool: multiprocessing.Pool) -> None:
    assert_type(pool.apply_async(label, (1,)).get(), str)
    assert_type(pool.starmap(label, [(1, "km")]), list[str])
    assert_type(pool.map_async(label, [1]), multiprocessing.AsyncResult[list[str]])
    assert_type(pool.imap(label, [1]).next(timeout=1), str)
    pool.map(label, ["one"])  # wrong


def tasks(jobs: mpqueue.JobQueue) -> None:
    @jobs.task(retries=1)
    def double(number: int) -> float:
        return number * 2.0

    assert_type(double(1), float)
    assert_type(double.push(1).result(), float)
    assert_type(double.options(delay=1).push(1).result(), float)
    for result in double.map([1], version="2"):
        assert_type(result, float)
    double.push("one")  # wrong
    double.options(delay=1).push()  # wrong


print(mpqueue.Poool)  # wrong
