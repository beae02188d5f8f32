import concurrent.futures as cf
import functools
import itertools
import sqlite3
import threading
import time

import pytest

import mpqueue
from mpqueue._engine.maps.map import AHEAD_ITEMS
from tests import jobs
from tests.jobs import eventually
from tests.pool.clocks import LIMIT, spend
from tests.programs import EXHAUSTIVE


@pytest.fixture(params=["batches", "chunks", "items"])
def mapper(request, pool):
    """`map`, with its items travelling in each of the three ways."""
    if request.param == "chunks":
        return functools.partial(pool.map, chunksize=5)
    return pool.map if request.param == "batches" else pool.options(retries=1, retry_on=OSError).map


class Counted:
    def __init__(self, items):
        self.items, self.read = items, 0

    def __iter__(self):
        for item in self.items:
            self.read += 1
            yield item


def test_results_come_in_order_from_any_input(mapper):
    for make in (
        range,
        (lambda n: list(range(n))),
        (lambda n: iter(range(n))),
        (lambda n: dict.fromkeys(range(n))),
    ):
        for length in 0, 1, 3000:
            assert list(mapper(jobs.double, make(length))) == list(range(0, 2 * length, 2))
    assert (
        list(mapper(pow, [2, 3, 4], itertools.count(1)))
        == list(mapper(pow, [2, 3, 4], range(1, 9)))
        == [2, 9, 64]
    )
    assert list(mapper(len, [(1, 2), ()])) == [2, 0] and list(mapper(abs)) == []


def test_failures_can_be_returned_with_their_input(pool, mapper):
    got = list(mapper(divmod, [4, 4, 4], [2, 0, 1], errors="return", with_input=True))
    failure = got[1][1]
    assert got == [((4, 2), (2, 0)), ((4, 0), failure), ((4, 1), (4, 0))]
    assert (failure.index, failure.item, type(failure.error)) == (1, (4, 0), ZeroDivisionError)
    assert (pool.stats().succeeded, pool.stats().failed) == (2, 1)


def test_an_error_comes_after_the_results_before_it_and_names_its_item(mapper):
    got = []
    with pytest.raises(ValueError) as caught:
        got.extend(mapper(int, ["1"] * 502 + ["a.jpg", "b.jpg", "2"]))
    assert got == [1] * 502 and "item 502 of a map: 'a.jpg'" in caught.value.__notes__[-1]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(mapper(next, [iter(())]))


def test_an_input_that_raises_gives_its_results_first(mapper):
    def source():
        yield from range(12)
        raise KeyError("input")

    got = []
    with pytest.raises(KeyError, match="input"):
        got.extend(mapper(abs, source()))
    assert got == list(range(12))


def test_an_input_may_be_bound_to_its_thread(pool):
    database = sqlite3.connect(":memory:")
    rows = "with recursive n(i) as (select 1 union all select i + 1 from n where i < 70000) select i from n"
    read, drained = (pool.map(sum, database.execute(rows)) for _ in range(2))
    assert sum(read) == 70000 * 70001 // 2
    pool.shutdown()
    database.close()
    assert len(list(drained)) == 70000


def test_unordered_results_pass_a_slow_one(pool, gate):
    results = pool.map(lambda n: gate(n) if n == 0 else n, range(200), ordered=False)
    assert sorted(itertools.islice(results, 199)) == list(range(1, 200))
    gate.open()
    assert list(results) == [0]


def test_an_endless_input_is_read_only_so_far_and_leaving_the_loop_cancels(pool, mapper):
    source = Counted(itertools.count())
    for result in mapper(abs, source):
        if result == 2000:
            break
    pool.drain()
    stats = pool.stats()
    assert source.read <= AHEAD_ITEMS + 2010 and stats.waiting == stats.running == 0


def test_leaving_the_loop_closes_the_input_in_the_readers_thread(mapper):
    def source():
        try:
            yield from itertools.count()
        finally:
            closed_in.append(threading.current_thread())

    closed_in = []
    for _ in mapper(abs, source()):
        break
    assert closed_in == [threading.current_thread()]


def test_a_slow_reader_holds_back_large_items_and_large_results(pool, mapper):
    source = Counted(bytes(4 << 20) for _ in itertools.count())
    for _ in itertools.islice(mapper(len, source), 20):
        time.sleep(0.005)
    assert source.read < 70
    pool.drain()
    before = pool.stats().succeeded
    results = mapper(bytes, [2 << 20] * 5000)
    next(results)
    eventually(lambda: not any(time.sleep(0.01) or pool.stats().running for _ in range(10)))
    assert pool.stats().succeeded - before < 200
    results.close()


@pytest.mark.parametrize("size", [1, 4, 100])
def test_buffersize_bounds_the_read_ahead(pool, size):
    source = Counted(range(400))
    for taken, _ in enumerate(pool.map(abs, source, buffersize=size), 1):
        assert source.read <= taken + size
    assert taken == 400


def test_an_unread_map_runs_to_its_end_by_the_drain(pool, mapper, tmp_path):
    note = functools.partial(jobs.note, str(tmp_path / "ran"))
    mapper(note, iter(range(3000)), buffersize=10)
    items = list(range(100))
    kept = mapper(abs, items)
    items.clear()
    pool.shutdown()
    assert len(jobs.notes(tmp_path / "ran")) == 3000 and list(kept) == list(range(100))


def test_a_list_is_fed_in_the_background(pool):
    pool.map(str, [()] * (AHEAD_ITEMS + 5000))
    eventually(lambda: pool.stats().succeeded == AHEAD_ITEMS + 5000)


def test_close_and_an_error_in_the_block_cancel_maps_but_not_jobs(make_pool, gate, tmp_path):
    note = functools.partial(jobs.note, tmp_path / "ran")
    with pytest.raises(KeyError), make_pool(1) as pool:
        gate.block(pool, 1)
        closed, left_open = pool.map(note, range(100)), pool.map(abs, itertools.count())
        eventually(lambda: closed._reader.map.exhausted)  # the call itself reads only for a moment
        closed.close()
        eventually(lambda: pool.stats().cancelled == 100)
        pool.submit(note, "job")
        gate.open()
        raise KeyError
    assert jobs.notes(tmp_path / "ran") == ["job"] and list(closed) == []
    with pytest.raises(cf.CancelledError):
        list(left_open)


def test_timeout_counts_from_the_call(mapper, gate):
    with pytest.raises(TimeoutError):
        list(mapper(gate, [1], timeout=0.05))


def test_maps_can_feed_each_other(mapper):
    assert list(mapper(jobs.double, mapper(jobs.double, range(2000)))) == list(range(0, 8000, 4))


def test_a_slow_item_holds_up_neither_the_items_before_it_nor_those_behind(pool, gate, tmp_path):
    def job(item):
        jobs.note(tmp_path / "ran", item)
        return gate(item) if item == 5001 else item

    results = pool.map(job, range(10_000))
    assert list(itertools.islice(results, 5001)) == list(range(5001))
    eventually(lambda: len(jobs.notes(tmp_path / "ran")) == 10_000)
    gate.open()
    assert list(results) == list(range(5001, 10_000))
    assert sorted(map(int, jobs.notes(tmp_path / "ran"))) == list(range(10_000))


@pytest.mark.parametrize("trouble", ["segfault", "spin", *["exit", "sleep"] * EXHAUSTIVE])
def test_one_item_of_a_batch_crashes_or_overruns_alone(pool, tmp_path, trouble):
    def job(item):
        jobs.note(path, item)
        if item == 3000:
            spend(LIMIT * overruns)
            jobs.TROUBLES[trouble]()
        return item

    path, overruns = str(tmp_path / "ran"), trouble in ("sleep", "spin")
    results = list(pool.options(time_limit=LIMIT).map(job, range(6000), errors="return"))
    failure = results.pop(3000)
    assert isinstance(failure.error, mpqueue.JobTimeout if overruns else mpqueue.WorkerCrashed)
    assert results == [n for n in range(6000) if n != 3000]
    assert sorted(map(int, jobs.notes(tmp_path / "ran"))) == list(range(6000))
    assert (pool.stats().succeeded, pool.stats().failed) == (5999, 1)


def test_a_crash_fails_a_whole_chunk(pool, tmp_path):
    job = functools.partial(jobs.trouble_at, tmp_path / "ran", 12, "exit")
    results = pool.map(job, range(30), chunksize=10, errors="return")
    assert [each.index for each in results if isinstance(each, mpqueue.Failure)] == list(range(10, 20))


def test_a_time_limit_is_for_each_item(pool):
    def job(_):
        spend(0.6 * LIMIT)
        time.sleep(0.1)  # for the pool to look at its clock

    for chunksize in None, 6:
        assert len(list(pool.options(time_limit=LIMIT).map(job, range(6), chunksize=chunksize))) == 6


def test_an_items_id_is_a_function_of_it(pool, gate):
    results = pool.options(id=str.lower).map(gate, ["a", "A", "b"], errors="return")
    gate.await_jobs(2)
    gate.open()
    first, second, third = results
    assert (first, type(second.error), third) == ("a", mpqueue.DuplicateJob, "b")


def test_max_pending_holds_for_items(make_pool):
    pool = make_pool(max_pending=4)
    for result in pool.map(abs, range(300)):
        assert pool.stats().waiting <= 4 + 2 and pool.submit(abs, result).result() == result


def test_progress_ends_with_the_count(mapper, capsys):
    list(mapper(abs, range(26), progress=True))
    assert "abs: 26/26" in capsys.readouterr().err


def test_a_maps_function_is_one_object_in_a_worker_and_a_submitted_one_is_private(make_pool):
    pool = make_pool(1)
    count = 0

    def bump(_):
        nonlocal count
        count += 1
        return count

    def append(items, _):
        items.append(None)
        return len(items)

    for fn in bump, functools.partial(append, []):
        for view in pool, pool.options(retries=1):
            # A batch that stalls hands its last items back, and they then run after those of the next one.
            assert sorted(view.map(fn, range(300))) == list(range(1, 301))
        assert list(pool.map(fn, range(30), chunksize=3)) == list(range(1, 31))
        assert [pool.submit(fn, 0).result() for _ in range(3)] == [1, 1, 1]


def test_items_run_while_the_input_blocks_on_a_later_one(pool, tmp_path):
    def bursts(path):
        for burst in range(1, 4):
            yield from range(3)
            eventually(lambda: len(jobs.notes(path)) == 3 * burst)  # noqa: B023

    for retries in 0, 1:
        path = str(tmp_path / str(retries))
        assert (
            len(list(pool.options(retries=retries).map(functools.partial(jobs.note, path), bursts(path))))
            == 9
        )


def test_a_map_goes_on_from_the_batches_of_the_last_and_still_shares_out_slow_items(pool, gate):
    def job(item):
        return gate(item) if item < 0 else mpqueue._worker.context.state.ring.row.ticket

    eventually(lambda: len(set(pool.map(job, range(16)))) <= 2)
    results = pool.map(job, [-1, -2])
    gate.await_jobs(2)
    gate.open()
    assert list(results) == [-1, -2]


def test_results_that_turn_large_end_their_batch(make_pool):
    pool = make_pool(1)
    for _ in range(8):
        list(pool.map(bytes, [1] * 1000))
    before, results = pool.stats().succeeded, pool.map(bytes, [2 << 20] * 1000)
    next(results)
    eventually(lambda: not any(time.sleep(0.01) or pool.stats().running for _ in range(10)))
    assert pool.stats().succeeded - before < 100
    results.close()


def test_a_map_that_is_cancelled_as_its_input_ends_does_not_pass_for_complete(pool):
    def source():
        pool._engine.cancel_maps()
        yield 1

    with pytest.raises(cf.CancelledError):
        list(pool.map(abs, source()))


def test_a_worker_that_retires_within_a_batch_loads_the_items_that_it_may_still_run(make_pool):
    items = [(n, (n,)) for n in range(100)]
    assert list(make_pool(max_tasks_per_child=7).map(len, items)) == [2] * 100


def note_slowly(path, number):
    time.sleep(0.05 * (number % 300 == 299))  # which cuts its batch short
    jobs.note(path, number)


@pytest.mark.parametrize(("workers", "options"), [(1, {}), (2, {"max_running": 1})])
def test_items_that_run_one_at_a_time_run_in_their_order(make_pool, tmp_path, workers, options):
    view = make_pool(workers).options(**options)
    list(view.map(functools.partial(note_slowly, tmp_path / "ran"), range(1500)))
    assert jobs.notes(tmp_path / "ran") == [str(number) for number in range(1500)]
