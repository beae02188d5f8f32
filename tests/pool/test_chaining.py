"""One map as the input of another; labels, totals and bars."""

import asyncio
import itertools
import os
import pty
from collections.abc import Sized
from concurrent.futures import CancelledError

import pytest

import mpqueue
from mpqueue import Failure
from tests.jobs import double, echo, eventually


def invert(number):
    return 12 // number


@pytest.fixture(params=[False, True], ids=["processes", "inline"])
def either(request, make_pool):
    return make_pool(inline=request.param)


@pytest.mark.parametrize("chunksize", [None, 2])
def test_a_failure_passes_through_the_next_stage_as_it_is(either, chunksize):
    first = either.map(invert, [4, 0, 24, 0, 1], errors="return")
    second = either.options(id=int, memory=abs).map(invert, first, errors="return", chunksize=chunksize)
    results = list(either.map(pow, second, itertools.repeat(2), errors="return"))
    failures = [(each.index, each.item, type(each.error)) for each in results if isinstance(each, Failure)]
    assert failures == [(index, 0, ZeroDivisionError) for index in (1, 2, 3)]
    assert (results[0], results[4]) == (16, 1)
    assert either.stats().submitted == 5 + 3 + 2


def test_failures_from_any_other_input_are_items_like_any_other(pool):
    failures = list(pool.map(invert, [0], errors="return"))
    assert list(pool.map(lambda failure: failure.index, failures, errors="return")) == [0]


def test_results_have_a_length_where_the_total_is_known(pool):
    assert len(pool.map(double, pool.map(pow, range(5), {1, 2, 3}))) == 3
    assert len(told := pool.map(echo, iter("abc"), total=4)) == 4 and list(told) == ["a", "b", "c"]
    assert len(pool.amap(echo, "abc")) == 3
    assert not isinstance(pool.map(echo, iter("abc")), Sized)
    assert pool.map(echo, [])
    for wrong in {"total": -1}, {"total": "3"}, {"progress": ["a"]}:
        with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
            pool.map(echo, [], **wrong)


def test_amap_takes_another_amap(either):
    async def main():
        first = either.amap(invert, [4, 0, *[1] * 300], errors="return")
        second = either.amap(pow, first, itertools.repeat(2), errors="return", buffersize=3)
        return [each async for each in second]

    nine, failure, *rest = asyncio.run(main())
    assert (nine, failure.item, rest) == (9, 0, [144] * 300)


def test_amap_captures_each_item_of_an_async_generator_and_then_raises_its_error(pool):
    async def refilled(buffer):
        for buffer[0] in range(50):
            yield buffer
        raise KeyError("the input")

    async def main(results):
        with pytest.raises(KeyError, match="the input"):
            async for each in pool.amap(sum, refilled([0]), buffersize=2):
                results.append(each)
        return results

    assert asyncio.run(main([])) == list(range(50))


def test_an_async_input_ends_with_its_reader_and_never_hangs_a_drain(pool):
    async def waiting(ended):
        try:
            yield 1
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def main():
        results = pool.amap(echo, waiting(ended := asyncio.Event()))
        assert await anext(results) == 1
        await results.aclose()
        await ended.wait()
        results = pool.amap(echo, waiting(asyncio.Event()))
        pool.drain()
        with pytest.raises(CancelledError):
            await anext(results)

    asyncio.run(main())


def test_each_stage_has_its_own_labelled_bar_on_a_terminal(programs):
    terminal, its_end = pty.openpty()
    with open(terminal, "rb", 0) as screen, open(its_end, "rb") as kept_open:
        program = programs.start(
            f"""
            os.dup2(os.open({os.ttyname(kept_open.fileno())!r}, os.O_WRONLY | os.O_NOCTTY), 2)
            with Pool(2) as pool:
                first = pool.map(time.sleep, iter([0.05] * 9), progress="[red]sleep\\a", total=9)
                list(pool.map(str, first, progress="show"))
            print("the end", file=sys.stderr)
            """,
            env={"TERM": "xterm", "COLUMNS": "100"},
        )
        shown = b""
        while b"the end" not in shown:
            shown += screen.read(4096)
        assert program.wait() == 0
    last_drawing = shown.decode().rpartition("[red]sleep")[2].splitlines()
    assert "9/9" in last_drawing[0] and last_drawing[1].startswith("show") and "9/9" in last_drawing[1]


@pytest.mark.parametrize("chunksize", [None, 4])
def test_the_bar_names_an_item_that_runs_far_longer_than_the_rest(pool, gate, capsys, monkeypatch, chunksize):
    monkeypatch.setattr("mpqueue._pool.progress._SLOW_SECONDS", 0.1)
    names = ["quick"] * 402 + ["slow\x1b.jpg", "quick"]
    results = pool.map(lambda name: name == "quick" or gate(), names, progress="photos", chunksize=chunksize)
    line = eventually(lambda: "item 402 has run for" in (err := capsys.readouterr().err) and err)
    assert line.startswith("photos: ") and line.endswith(" s: 'slow\\x1b.jpg'\n")
    gate.open()
    assert len(list(results)) == 404


def note_worker():
    os.environ["INDEX"] = str(mpqueue.current_worker())


def test_a_worker_knows_its_index_from_its_initializer_on(make_pool, gate):
    pool = make_pool(initializer=note_worker)
    futures = [pool.submit(lambda: gate((os.environ["INDEX"], mpqueue.current_worker()))) for _ in range(2)]
    gate.await_jobs(2)
    gate.open()
    assert {future.result() for future in futures} == {("0", 0), ("1", 1)}
    assert mpqueue.current_worker() is None
    seen = []
    inline = make_pool(inline=True, initializer=lambda: seen.append(mpqueue.current_worker()))
    assert [inline.submit(mpqueue.current_worker).result()] == seen == [0]
