"""Tests that take `Pool` run against the standard pool too, which shows that they ask for what it does."""

import gc
import itertools
import multiprocessing.pool
import os
import queue
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from pathlib import Path

import pytest

import mpqueue
from mpqueue.integrations import multiprocessing as ported
from tests.programs import is_gone

# The standard pool forks beside its own threads when it replaces a worker.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
both = pytest.mark.parametrize("Pool", [FORK.Pool, ported.Pool], ids=["standard", "mpqueue"])


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def after(path, value=None):
    Path(f"{path}.awaited").touch()
    until(Path(path).exists)
    return value


def gated(item):
    return after(*item) if isinstance(item, tuple) else item


def mark_and_parse(path):
    path.touch()
    return int(path.name)


def pid_of(_):
    return os.getpid()


def die_at_three(number):
    if number == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def breaking_input():
    yield from (1, 2)
    raise KeyError("input")


def outcomes(iterator):
    found = []
    while True:
        try:
            found.append(next(iterator))
        except StopIteration:
            return found
        except Exception as error:
            found.append(type(error))


@both
def test_each_call_gives_what_the_plain_calls_give(Pool):
    numbers, pairs = range(-300, 0), [(2, 3), [3, 2], (2, 5, 7)]
    expected = list(map(abs, numbers))
    with Pool(2) as pool:
        assert pool.apply(int, ["ff"], {"base": 16}) == pool.apply_async(func=int, args=("255",)).get() == 255
        assert pool.starmap(pow, pairs) == pool.starmap_async(pow, iter(pairs), 2).get() == [8, 9, 4]
        for kind, chunksize in itertools.product([list, iter, dict.fromkeys], [1, 7]):
            assert pool.map(abs, kind(numbers), chunksize) == expected
            assert pool.map_async(abs, kind(numbers)).get() == expected
            assert list(pool.imap(abs, kind(numbers), chunksize)) == expected
            assert sorted(pool.imap_unordered(abs, kind(numbers), chunksize), reverse=True) == expected
        assert pool.map(abs, [], 0) == pool.starmap(abs, iter([])) == list(pool.imap(abs, iter([]))) == []


@both
def test_a_result_is_not_ready_until_its_job_has_ended(Pool, tmp_path):
    gate = tmp_path / "gate"
    with Pool(2) as pool:
        results = [pool.apply_async(after, (gate, [5])), pool.map_async(gated, [(gate, 5)])]
        for result in results:
            assert result.wait(0.01) is None and not result.ready()
            with pytest.raises(ValueError, match="not ready"):
                result.successful()
            for timeout in 0, 0.01, -1:
                with pytest.raises(multiprocessing.TimeoutError):
                    result.get(timeout)
        gate.touch()
        for result in results:
            until(result.ready)
            assert result.successful() and result.get(0) == [5] and result.get() is result.get()


@both
def test_a_map_runs_its_other_items_before_it_raises(Pool, tmp_path):
    paths = [tmp_path / name for name in ["x", *map(str, range(30))]]
    with Pool(2) as pool:
        result = pool.map_async(mark_and_parse, paths, 1)
        for _ in range(2):
            with pytest.raises(ValueError, match="'x'") as caught:
                result.get()
        assert "mark_and_parse" in str(caught.value.__cause__)
        assert not result.successful() and all(map(Path.exists, paths))
        with pytest.raises(KeyError, match="input"):
            pool.map(abs, breaking_input())


@both
def test_imap_goes_on_after_an_error_or_a_timeout(Pool, tmp_path):
    with Pool(2) as pool:
        assert outcomes(pool.imap(int, ["1", "x", None, "4"])) == [1, ValueError, TypeError, 4]
        assert set(outcomes(pool.imap_unordered(int, ["1", "x", "4"]))) == {1, ValueError, 4}
        assert outcomes(pool.imap(abs, breaking_input())) == [1, 2, KeyError]

        items = [(tmp_path / "gate", "slow"), "quick"]
        ordered = pool.imap(gated, items)
        with pytest.raises(multiprocessing.TimeoutError):
            ordered.next(timeout=0.05)
        (tmp_path / "gate").touch()
        assert [ordered.next(60), *ordered, *ordered] == ["slow", "quick"]

        unordered = pool.imap_unordered(gated, [(tmp_path / "other", "slow"), "quick"])
        assert unordered.next() == "quick"


@both
def test_the_input_of_imap_may_wait_for_its_reader(Pool):
    todo, seen = queue.SimpleQueue(), []
    with Pool(2) as pool:
        results = pool.imap(abs, iter(todo.get, None))
        with pytest.raises(multiprocessing.TimeoutError):
            results.next(0.01)
        todo.put(-1)
        for number in results:
            seen.append(number)
            todo.put(-number - 1 if number < 20 else None)
    assert seen == list(range(1, 21))


@both
@pytest.mark.parametrize("call", ["map_async", "imap", "imap_unordered"])
def test_work_goes_on_while_nobody_waits_for_it(Pool, call, tmp_path):
    paths = [tmp_path / str(number) for number in range(60)]
    with Pool(2) as pool:
        kept = getattr(pool, call)(mark_and_parse, iter(paths[:30]))
        getattr(pool, call)(mark_and_parse, paths[30:])
        until(lambda: all(map(Path.exists, paths)))
        assert sorted(kept.get() if call == "map_async" else kept) == list(range(30))
        pool.close()  # The standard pool can hang if it terminates a worker that is sending a result.
        pool.join()


@both
def test_callbacks_run_on_one_other_thread_before_the_result_is_ready(Pool):
    calls, go = [], threading.Event()

    def note(value):
        calls.append((threading.get_ident(), type(value) if isinstance(value, Exception) else value))
        go.wait()

    def wrong(value):
        calls.append((0, "wrong"))

    with Pool(2) as pool:
        for start, expected in [
            (lambda: pool.apply_async(int, ["1"], {}, note, wrong), 1),
            (lambda: pool.apply_async(int, ["x"], {}, wrong, note), ValueError),
            (lambda: pool.map_async(int, "12", None, note, wrong), [1, 2]),
            (lambda: pool.map_async(int, "xy1", 1, wrong, note), ValueError),
            (lambda: pool.starmap_async(pow, [(2, 3)], callback=note), [8]),
        ]:
            go.clear()
            before, result = len(calls), start()
            until(lambda: len(calls) > before)  # noqa: B023
            ready_early = result.ready()
            go.set()
            result.wait()
            assert not ready_early and [value for _, value in calls[before:]] == [expected]
        assert pool.map_async(abs, [], callback=wrong).get() == []
        for number in range(300):
            pool.apply_async(abs, [number], callback=note)
        pool.close()
        pool.join()
    assert len(calls) == 305
    [thread] = {thread for thread, _ in calls}
    assert thread != threading.get_ident()


@both
def test_a_callback_may_submit_and_terminate(Pool):
    seen, done = [], threading.Event()

    def step(number):
        seen.append(number)
        if number < 3:
            pool.apply_async(abs, [number + 1], callback=step)
        else:
            pool.terminate()
            done.set()

    pool = Pool(2)
    pool.apply_async(abs, [0], callback=step)
    assert done.wait(60)
    pool.join()
    assert seen == [0, 1, 2, 3]


@both
def test_close_and_join_finish_the_work_and_end_the_workers(Pool):
    pool = Pool(2)
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    pids, lazy = pool.map_async(pid_of, range(20)), pool.imap(abs, iter(range(500)))
    pool.close()
    pool.close()
    for call in "apply apply_async map map_async starmap starmap_async imap imap_unordered".split():  # noqa: SIM905
        with pytest.raises(ValueError, match="not running"):
            getattr(pool, call)(abs, [])
    with pytest.raises(ValueError, match="not running"), pool:
        pass
    pool.join()
    assert all(map(is_gone, pids.get(0))) and list(lazy) == list(range(500))
    pool.terminate()
    pool.join()


@both
def test_leaving_the_block_abandons_what_has_not_finished(Pool, tmp_path):
    gate, calls = tmp_path / "gate", []
    with Pool(1) as pool:
        finished = pool.apply_async(os.getpid)
        finished.wait()
        unfinished = [
            pool.apply_async(after, [gate]),
            pool.apply_async(abs, [1], {}, calls.append, calls.append),
            pool.map_async(abs, [1]),
            pool.map_async(abs, [1], None, calls.append, calls.append),
        ]
        until((tmp_path / "gate.awaited").exists)
    pool.join()
    assert is_gone(finished.get()) and not calls
    for result in unfinished:
        assert not result.ready()
        with pytest.raises(multiprocessing.TimeoutError):
            result.get(0.01)


@both
def test_workers_start_at_once_and_are_replaced_after_so_many_chunks(Pool):
    started = FORK.SimpleQueue()
    with Pool(2, started.put, ["here"]):
        assert [started.get(), started.get()] == ["here", "here"]
    with Pool(1, maxtasksperchild=1) as pool:
        assert len({pool.apply(os.getpid) for _ in range(3)}) == 3
        assert len(set(pool.imap(pid_of, range(3)))) == 3
        assert len(set(pool.map(pid_of, range(6), chunksize=2))) == 3
    # A new pool, since the standard one divides by zero if it chooses a size while it is replacing its only worker.
    with Pool(1, maxtasksperchild=1) as pool:
        assert len(set(pool.map(pid_of, range(40)))) == 4


@both
def test_wrong_arguments_are_refused(Pool):
    for wrong in {"processes": 0}, {"maxtasksperchild": 0}, {"maxtasksperchild": "2"}:
        with pytest.raises(ValueError):
            Pool(**wrong)
    with pytest.raises(TypeError, match="initializer"):
        Pool(1, "setup")
    with Pool(1) as pool:
        with pytest.raises(ValueError, match="hunksize"):
            pool.imap(abs, [1], 0)
        with pytest.raises(TypeError, match="not iterable"):
            pool.map(abs, 5)
        with pytest.raises(TypeError, match="not callable"):
            pool.apply(5)
        with pytest.raises(NotImplementedError):
            pool.__reduce__()


@pytest.mark.parametrize("module", ["multiprocessing.pool", "mpqueue.integrations.multiprocessing"])
def test_the_end_of_the_program_terminates_the_pool(module, tmp_path):
    program = f"""
        import multiprocessing, time
        from {module} import Pool

        def name():
            return multiprocessing.current_process().name

        if __name__ == "__main__":
            pool = Pool(2, context=multiprocessing.get_context("spawn"))
            assert pool.apply(name) != name()
            pool.apply_async(time.sleep, [600])
            endless = pool.imap(time.sleep, iter(lambda: 0.01, None))
            next(endless)
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    subprocess.run([sys.executable, "program.py"], cwd=tmp_path, check=True, timeout=500)


def test_a_dead_worker_fails_its_item_alone():
    with ported.Pool(2) as pool:
        assert outcomes(pool.imap(die_at_three, range(6))) == [0, 1, 2, mpqueue.WorkerCrashed, 4, 5]
        errors = []
        pool.apply_async(die_at_three, [3], error_callback=errors.append).wait()
        assert isinstance(*errors, mpqueue.WorkerCrashed)
        with pytest.raises(mpqueue.WorkerCrashed, match="die_at_three"):
            pool.starmap(die_at_three, zip(range(1000)))
        assert pool.map(lambda number: -number, [1, 2]) == [-1, -2]


def test_nothing_waits_for_ever_on_a_terminated_pool(tmp_path):
    never = queue.SimpleQueue()
    with ported.Pool(1) as pool:
        waits = [
            pool.apply_async(after, [tmp_path / "gate"]).get,
            pool.apply_async(abs, [1], callback=id).get,
            pool.map_async(abs, [1]).get,
            pool.map_async(abs, [1], callback=id).get,
            pool.imap(abs, iter(never.get, None)).next,
        ]
        # Without this wait, the worker could take a quick job as that one is cancelled
        until((tmp_path / "gate.awaited").exists)
    pool.join()
    never.put(1)
    for wait in waits:
        with pytest.raises(mpqueue.JobKilled, match="terminated"):
            wait()


def test_imap_reads_a_bounded_way_ahead_until_the_pool_is_closed():
    read, total = [], 150_000

    def numbers():
        for number in range(total):
            read.append(threading.get_ident())
            yield number

    with ported.Pool(2) as pool:
        results = pool.imap(abs, numbers())
        until(lambda: len(read) > 60_000)
        pool.map(abs, range(total))  # as long as it would take to read them all
        assert len(read) < 100_000
        pool.close()
        pool.join()
    assert len(set(read)) == 1 and list(results) == list(range(total))


def test_a_long_list_runs_to_its_end_unread(tmp_path):
    (gate := tmp_path / "gate").touch()
    with ported.Pool(2) as pool:
        results = pool.imap(gated, [*range(100_000), (gate, "last")])
        until((tmp_path / "gate.awaited").exists)
        assert list(results)[-1] == "last"


def test_a_failing_callback_and_an_unseen_error_are_logged(caplog):
    with ported.Pool(1) as pool:
        assert pool.apply_async(int, ["0"], callback=lambda zero: 1 / zero).get() == 0
        pool.apply_async(int, ["unseen"], callback=id)
        pool.apply_async(int, ["handled"], error_callback=id)
        pool.map_async(int, ["unread"])
        with pytest.raises(ValueError):
            pool.map(int, ["raised", "too"])
        pool.close()
        pool.join()
    gc.collect()
    logged = sorted(str(record.exc_info[1]).split()[-1] for record in caplog.records if record.exc_info)
    assert logged == ["'unread'", "'unseen'", "zero"]


def test_a_dropped_pool_finishes_its_work_and_closes():
    pool = ported.Pool(1)
    result, dropped = pool.map_async(pid_of, range(3)), weakref.ref(pool)
    del pool
    assert dropped() is None
    until(lambda: is_gone(result.get()[0]))


@both
def test_it_passes_for_the_standard_pool(Pool):
    class Unsendable:
        def __reduce__(self):
            raise LookupError("no pickle")

    with Pool(1) as pool:
        assert isinstance(pool, multiprocessing.pool.Pool)
        assert pool.map_async(abs, []).ready()
        with pytest.raises(LookupError, match="no pickle"):
            pool.map(abs, [Unsendable()] * 9)
        with pytest.raises(ValueError) as caught:
            pool.apply(int, ["one"])
    assert type(caught.value.__cause__) is multiprocessing.pool.RemoteTraceback


@pytest.mark.parametrize("ending", ["pool.terminate(); pool.join()", ""])
def test_busy_and_idle_workers_run_their_handlers_of_sigterm_in_silence(ending, run_script, tmp_path):
    done = run_script(f"""
        import multiprocessing, os, signal, sys, time
        from mpqueue._engine.processes import workers
        from mpqueue.integrations import _termination
        from mpqueue.integrations.multiprocessing import Pool

        workers._TERMINATE_WAIT = _termination._HANDLER_TIME = 60  # however long a worker stalls

        def clean_up(*_):
            time.sleep(0.4)
            open(f"cleaned-{{os.getpid()}}", "x").close()
            sys.exit()

        def start(ready):
            signal.signal(signal.SIGTERM, clean_up)
            ready.release()

        def work(_):
            ready.release()
            time.sleep(600)

        ready = multiprocessing.get_context("fork").Semaphore(0)
        pool = Pool(3, start, [ready])
        pool.apply_async(work, [0])
        pool.map_async(work, [0])
        for _ in range(5):
            ready.acquire()
        {ending}
    """)
    assert len(list(tmp_path.glob("cleaned-*"))) == 3 and done.stderr == ""
