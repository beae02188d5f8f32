"""Each promise that a pipeline makes, beyond giving what the nested loops would."""

import asyncio
import decimal
import itertools
import multiprocessing
import operator
import os
import random
import signal
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mpqueue
from mpqueue._pool.pipeline.stages import WorkerStage
from tests.jobs import eventually
from tests.programs import forked_only

both_ways = pytest.mark.parametrize("inline", [False, True])


def same(value):
    return value


def pair(value):
    yield from (value, value + 100)


def misbehave(how, value):
    if value == 103:
        {"raise": lambda: 1 / 0, "crash": lambda: os._exit(3), "overrun": lambda: time.sleep(60)}[how]()
    return value


def each(fn, values):
    return [fn(value) for value in values]


@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize(
    ("how", "error"),
    [("raise", ZeroDivisionError), ("crash", mpqueue.WorkerCrashed), ("overrun", mpqueue.JobTimeout)],
)
def test_trouble_costs_one_source_item_and_names_its_step(pool, how, error, batch):
    fn, view = partial(misbehave, how), pool.options(time_limit=2 if how == "overrun" else None)
    pipeline = (
        view.pipeline(range(6))
        .flat_map(pair)
        .map(partial(each, fn) if batch else fn, name="bad", batch=batch)
    )
    got = list(results := pipeline.map(same).run(errors="return"))
    failure = got.pop(6)
    assert (failure.index, failure.item, failure.step, type(failure.error)) == (3, 3, "bad", error)
    assert got == [0, 100, 1, 101, 2, 102, 4, 104, 5, 105]
    assert [(step.name, step.failed) for step in results.steps()] == [("pair", 0), ("bad", 1), ("same", 0)]


@both_ways
def test_an_error_is_raised_in_its_turn_with_the_source_item(make_pool, inline):
    results = make_pool(inline=inline).pipeline(["1", " x "]).map(str.strip, threads=2).map(int).run()
    assert next(results) == 1
    with pytest.raises(ValueError) as raised:
        next(results)
    assert raised.value.__notes__[-1] == "raised in step 'int' by item 1 of a pipeline: ' x '"


def test_past_max_failures_one_is_raised(pool):
    results = pool.pipeline("a1bc").map(int).run(errors="return", max_failures=2)
    assert [type(next(results)) for _ in range(3)] == [mpqueue.Failure, int, mpqueue.Failure]
    with pytest.raises(ValueError, match="'c'"):
        next(results)


def test_an_error_of_the_source_follows_the_results_before_it(pool):
    results = pool.pipeline(1 // n for n in (1, 0)).map(each_twice, batch=8).run(errors="return")
    assert next(results) == 2
    with pytest.raises(ZeroDivisionError):
        next(results)


def each_twice(values):
    return [2 * value for value in values]


def test_batches_are_full_and_in_order(pool):
    batches = pool.pipeline(range(10)).map(same, threads=4).map(lambda ns: [ns] * len(ns), batch=4)
    assert list(batches) == [[0, 1, 2, 3]] * 4 + [[4, 5, 6, 7]] * 4 + [[8, 9]] * 2


@pytest.mark.parametrize("options", [{}, {"threads": 1}])
@pytest.mark.parametrize(
    ("fn", "got"),
    [
        (lambda ns: [sum(ns)], "1 for 4"),
        (lambda ns: (ns, ns), "2 for 4"),
        (lambda ns: None, "a NoneType"),
        (lambda ns: dict.fromkeys(ns), "a dict"),
        (lambda ns: pd.DataFrame(dict.fromkeys("abcd", ns)), "a DataFrame"),
    ],
)
def test_a_batch_whose_results_do_not_line_up_is_not_halved_until_they_do(pool, fn, got, options):
    results = pool.pipeline(range(4)).map(fn, batch=4, **options).run(errors="return")
    text = f"a batch must give one result for each value, in their order, got {got}"
    assert [(each.item, str(each.error)) for each in results] == [(n, text) for n in range(4)]
    assert results.steps()[0].failed == 4
    with pytest.raises(ValueError, match="one result for each value"):
        list(pool.pipeline(range(4)).map(fn, batch=4, **options))


def test_failures_pass_between_maps_and_pipelines(pool):
    first = pool.map(int, ["-1", "x", "0"], errors="return")
    second = pool.pipeline(first).map(lambda n: 1 / n).run(errors="return")
    one, text, zero = pool.map(abs, second, errors="return")
    assert (one, text.item, type(text.error), zero.item, zero.step) == (1, "x", ValueError, 0, "<lambda>")


def test_a_step_on_threads_may_reuse_the_buffer_that_workers_get(pool):
    buffer = np.zeros(3, int)
    filled = pool.pipeline(range(50)).map(lambda n: buffer.fill(n) or buffer, threads=1)
    assert list(filled.map(min)) == list(range(50))


def test_the_values_of_an_item_that_fills_the_memory_still_go_many_at_a_time(pool, monkeypatch):
    monkeypatch.setattr("mpqueue._pool.pipeline.flow.AHEAD_BYTES", 1000)
    flushes, flush = [], WorkerStage.flush
    monkeypatch.setattr(WorkerStage, "flush", lambda self: flushes.append(len(self.running)) or flush(self))
    assert list(pool.pipeline([3000]).flat_map(range).map(abs, retries=1)) == list(range(3000))
    assert max(flushes) > 10


def test_a_source_that_is_bound_to_its_thread_is_told_the_cure(pool):
    with closing(sqlite3.connect(":memory:")) as database, pytest.raises(sqlite3.ProgrammingError) as raised:
        list(pool.pipeline(database.execute("select 1")).map(sum))
    assert "read_ahead=False" in raised.value.__notes__[0]


def test_max_running_keeps_to_that_many_workers(make_pool):
    def where(values):
        time.sleep(0.001)
        return [mpqueue.current_worker()] * len(values)

    pipeline = make_pool(4).pipeline(range(200)).map(same)
    assert set(pipeline.map(where, batch=2, max_running=1)) == {0}
    assert set(pipeline.map(where, batch=2, max_running=2)) == {0, 1}


def test_threads_wait_together_and_retry_with_the_callers_context(pool):
    barrier, tries = threading.Barrier(8), Counter()

    def fetch(n):
        tries[n] += 1
        if tries[n] == 1:
            raise OSError
        barrier.wait(20)
        return decimal.getcontext().prec

    with decimal.localcontext(decimal.Context(prec=5)):
        assert list(pool.pipeline(range(8)).map(fetch, threads=8, retries=1, backoff=0)) == [5] * 8


def test_what_passes_between_neighbouring_steps_never_travels(pool):
    results = pool.pipeline(range(3)).map(lambda n: threading.Lock()).map(lambda lock: lock.locked()).run()
    assert list(results) == [False] * 3
    assert [step.done for step in results.steps()] == [3, 3]
    [failure] = pool.pipeline([1]).map(same).map(lambda n: threading.Lock(), name="lock").run(errors="return")
    assert failure.step == "lock"


def refill(count, size=1000):
    buffer = np.zeros(size)
    for n in range(count):
        buffer[:] = n
        yield buffer


@pytest.mark.parametrize("options", [{}, {"threads": 2}])
def test_a_source_or_a_generator_may_reuse_its_buffer(pool, options):
    for size in 1000, 100_000:
        assert list(pool.pipeline(refill(20, size)).map(np.mean, **options)) == list(range(20))
    assert [array[0] for array in pool.pipeline([20]).flat_map(refill, **options)] == list(range(20))


def test_a_generators_values_keep_their_class_and_a_threads_connection_stays_open(pool):
    class Tile:
        pass

    assert [type(each) for each in pool.pipeline([2]).flat_map(lambda n: (Tile() for _ in range(n)))] == [
        Tile
    ] * 2
    near, far = multiprocessing.Pipe()
    with near, far:
        list(pool.pipeline(iter([near])).map(same, threads=1).map(lambda end: end.send(1), threads=1))
        near.send(2)
        assert (far.recv(), far.recv()) == (1, 2)


def test_views_of_a_shared_array_stay_shared_from_step_to_step(pool):
    rows = pool.share(shape=(3, 1000))
    list(pool.pipeline(iter([rows])).flat_map(iter).map(lambda row: row.fill(1), retries=0))
    assert rows.all()


@pytest.mark.parametrize("options", [{}, {"threads": 4}])
def test_an_endless_source_is_read_only_as_far_as_memory_allows(pool, options):
    results = (
        pool.pipeline(itertools.count()).map(lambda n: np.ones(1 << 19), **options).map(same, batch=50).run()
    )
    for taken in range(1, 60):
        next(results)
        assert results.steps()[0].done < taken + 60


def test_the_source_and_the_steps_go_on_while_the_reader_is_busy(pool):
    results = pool.pipeline(iter(range(50))).map(same, threads=2).map(abs).run()
    eventually(lambda: results.steps()[1].done == 50)
    assert list(results) == list(range(50))


def test_unordered_results_pass_a_slow_item_and_leaving_the_loop_ends_all(pool):
    blocked = threading.Event()
    results = (
        pool.pipeline([1, 600, 0]).map(lambda n: (n == 1 and blocked.wait()) or n, threads=3).map(time.sleep)
    )
    for item, _ in results.run(ordered=False, with_input=True):
        assert item == 0
        break
    pool.drain(20)
    blocked.set()


def test_a_timeout_or_a_stop_ends_the_wait_for_a_blocked_source(pool):
    blocked = threading.Event()
    with pytest.raises(TimeoutError):
        next(pool.pipeline(iter(blocked.wait, True)).map(same).run(timeout=0.05))
    results = pool.pipeline(iter(blocked.wait, True)).run()
    pool.stop(0)
    with pytest.raises(CancelledError):
        next(results)
    blocked.set()


def test_ctrl_c_ends_the_program_though_a_thread_is_blocked(programs):
    process = programs.start("""
        def fetch(n):
            print("blocked", flush=True)
            time.sleep(600)

        with Pool(2) as pool:
            list(pool.pipeline([1]).map(fetch, threads=2).map(abs))
    """)
    assert process.stdout.readline() == "blocked\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=20)[1].count("Traceback") == 1


@both_ways
@pytest.mark.parametrize("read_ahead", [False, True])
def test_an_unread_run_is_done_by_the_end_of_the_block(inline, read_ahead):
    with mpqueue.Pool(2, inline=inline) as pool:
        results = pool.pipeline(iter(range(9))).map(abs).map(str, threads=2).run(read_ahead=read_ahead)
    assert "".join(results) == "012345678"


def test_a_failure_that_nobody_reads_is_logged(pool, caplog):
    pool.pipeline(["x"]).map(int).run()
    pool.drain()
    assert "step 'int' failed on item 0, and nobody looked" in caplog.text


def test_a_source_may_be_bound_to_its_thread_and_inline_steps_run_in_the_readers(make_pool):
    database = sqlite3.connect(":memory:")
    rows = make_pool(inline=True).pipeline(database.execute("select 1 union select 2"))
    assert (
        list(rows.map(lambda _: threading.get_ident()).run(read_ahead=False)) == [threading.get_ident()] * 2
    )
    database.close()


@forked_only  # only a fork has the lock
def test_all_steps_see_the_program_as_it_is_at_run_and_a_restart_serves_them_all(programs):
    programs.run("""
        class Model:
            def __init__(self):
                self.lock, self.scale = threading.Lock(), 2

        class Box:
            def open(self):
                return offset

        def last(box):
            return box.open() + models[0].scale

        offset, models, go = 10, [Model()], threading.Event()
        with Pool(2) as pool:
            pipeline = pool.pipeline(go.wait() for _ in "a").map(lambda _: Box()).map(last, retries=0)
            pool.start()
            models[0].scale = 3
            results = pipeline.run()
            offset = models[0].scale = 0
            go.set()
            assert list(results) == [13]
            pipeline = pool.pipeline([1]).map(lambda _: Box(), retries=0).map(last)
            assert pipeline.reduce(max) == 0
    """)


def test_seeded_streams_depend_on_the_step_and_the_value_and_nothing_else(make_pool):
    def spread(n):
        for _ in range(3):
            yield random.random()

    def draw(x):
        return x, random.random(), mpqueue.current_job().seed

    def run(pool, seed, **options):
        return list(pool.options(seed=seed).pipeline([0] * 4).flat_map(spread).map(draw, **options))

    pool = make_pool(2)
    first = run(pool, 1)
    assert len({*itertools.chain(*first)}) == 36
    assert first == run(pool, 1, retries=1) == run(make_pool(inline=True), 1) != run(pool, 2)


@both_ways
def test_reduce_folds_in_order_and_uses_a_copy_of_initial_once(make_pool, inline):
    pool, initial = make_pool(inline=inline), [-1]
    assert pool.pipeline(range(500)).map(lambda n: [n]).reduce(operator.iadd, initial=initial) == [
        *range(-1, 500)
    ]
    assert pool.pipeline([initial] * 99).reduce(operator.iadd) == [-1] * 99
    assert initial == [-1] == pool.pipeline([]).reduce(operator.iadd, initial=initial)
    with pytest.raises(TypeError, match="initial"):
        pool.pipeline([0]).filter(bool).reduce(max)


@pytest.mark.parametrize("options", [{}, {"threads": 2}])
@pytest.mark.parametrize(("how", "error"), [("raise", ZeroDivisionError), ("crash", mpqueue.WorkerCrashed)])
def test_reduce_raises_an_error_with_its_item(pool, how, error, options):
    with pytest.raises(error) as raised:
        pool.pipeline(map(str, range(200))).map(int, **options).map(partial(misbehave, how)).reduce(max)
    assert raised.value.__notes__[-1] == "raised in step 'misbehave' by item 103 of a pipeline: '103'"


def write_length(text, path):
    path.write_text(str(len(text)))
    return path


def test_a_checkpoint_redoes_only_the_items_that_are_new_or_whose_files_have_changed(pool, tmp_path):
    def run(names):
        texts = pool.pipeline(names).map(partial(Path, tmp_path), name="find").map(Path.read_text)
        outputs = texts.map(write_length, output=partial(Path, tmp_path, "out"))
        results = outputs.run(checkpoint=tmp_path / "ckpt")
        return [path.read_text() for path in results], results.steps()[0].done

    for name in "abc":
        (tmp_path / name).write_text(name)
    assert run("ab") == (["1", "1"], 2)
    assert run("cab") == (["1", "1", "1"], 1)
    (tmp_path / "a").write_text("longer")
    (tmp_path / "out/b").unlink()
    assert run("abc") == (["6", "1", "1"], 2)


def test_a_file_that_several_items_only_read_still_counts(pool, tmp_path):
    pipeline = pool.pipeline([1, 2]).map(lambda _: tmp_path / "font").map(Path.read_text)
    for text in "old", "newer":
        (tmp_path / "font").write_text(text)
        os.utime(tmp_path / "font", (1e9, 1e9))
        assert list(pipeline.run(checkpoint=tmp_path / "ckpt")) == [text] * 2


def test_progress_has_a_line_for_each_step_and_names_the_slowest(pool, capsys):
    list(pool.pipeline([0.02] * 4).map(abs).map(time.sleep).run(progress="naps"))
    head, first, second = capsys.readouterr().err.splitlines()
    assert head.startswith("naps: 4/4 in ") and first.startswith("  abs: 4, ") and "slowest" not in first
    assert second.startswith("  sleep: 4, ") and second.endswith("busy, the slowest step")


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda p: p.map(1), "callable"),
        (lambda p: p.map(asyncio.sleep, threads=2), "async"),
        (lambda p: p.map(abs, threads=0), "threads"),
        (lambda p: p.map(abs, batch=1.5), "batch"),
        (lambda p: p.map(abs, thread=2), "'thread'"),
        (lambda p: p.map(abs, name=" "), "name"),
        (lambda p: p.map(abs, retries=-1), "retries"),
        (lambda p: p.map(abs, threads=2, time_limit=1), "time_limit"),
        (lambda p: p.map(abs, output="a"), "output"),
        (lambda p: p.map(abs, output=str).map(abs), "last step"),
        (lambda p: p.flat_map(abs).map(abs, output=str), "flat_map"),
        (lambda p: p.run(errors="skip"), "errors"),
        (lambda p: p.run(chunksize=2), "chunksize"),
        (lambda p: p.run(max_failures=1), "errors='return'"),
        (lambda p: p.run(version=1), "checkpoint"),
        (lambda p: p.reduce(None), "combine"),
    ],
)
def test_a_wrong_setting_is_refused_at_the_call(make_pool, call, text):
    with pytest.raises((TypeError, ValueError), match=text):
        call(make_pool(inline=True).pipeline([1]))


def test_a_run_that_was_killed_goes_on_where_it_stopped(programs):
    source = """
        def fetch(n):
            time.sleep(600 * (n >= 4 and not os.path.exists("embed.ckpt.again")))
            return n

        with Pool(2) as pool:
            pairs = pool.pipeline(range(6)).map(fetch, threads=2).flat_map(lambda n: (n, -n))
            results = pairs.map(list, batch=2).run(checkpoint="embed.ckpt")
            for result in results:
                print(result, flush=True)
            print(results.steps()[0].done, "fetched")
    """
    process = programs.start(source)
    assert [process.stdout.readline() for _ in range(8)][-1] == "-3\n"
    process.kill()
    process.wait()
    (programs.folder / "embed.ckpt.again").touch()
    assert programs.run(source) == "".join(f"{n}\n{-n}\n" for n in range(6)) + "2 fetched\n"


def test_a_step_goes_on_without_the_worker_that_it_keeps_to(make_pool):
    pool = make_pool(2, initializer=lambda: 1 / mpqueue.current_worker())
    pipeline = pool.pipeline(range(3)).map(lambda _: mpqueue.current_worker(), max_running=1)
    assert list(pipeline.run(timeout=20)) == [1] * 3
