"""`Pool` as a `concurrent.futures.Executor`, with IDs and a limit on waiting jobs."""

import concurrent.futures as cf
import gc
import inspect
import logging
import os
import threading

import pytest

import mpqueue
from tests import jobs
from tests.jobs import eventually


def test_the_first_parameters_are_those_of_the_standard_pool():
    ours, theirs = (list(inspect.signature(cls).parameters) for cls in (mpqueue.Pool, cf.ProcessPoolExecutor))
    assert ours[:4] == theirs[:4] and set(theirs) <= set(ours) and issubclass(mpqueue.Pool, cf.Executor)


def test_jobs_run_in_other_processes_and_take_any_keyword(pool):
    future = pool.submit(dict, fn=1, self=2)
    assert isinstance(future, cf.Future) and future.result() == {"fn": 1, "self": 2}
    assert future.done() and not future.running() and not future.cancel() and future.exception() is None
    assert pool.submit(os.getpid).result() != os.getpid()


def test_wait_and_as_completed(pool, gate):
    [slow] = gate.block(pool, 1)
    quick = [pool.submit(jobs.echo, n) for n in range(3000)]
    assert sorted(future.result() for future in cf.as_completed(quick)) == list(range(3000))
    assert cf.wait([slow, quick[0]], return_when=cf.FIRST_COMPLETED) == ({quick[0]}, {slow})
    bad = pool.submit(divmod, 1, 0)
    assert cf.wait([slow, bad], return_when=cf.FIRST_EXCEPTION) == ({bad}, {slow}) and bad.exception()
    with cf.ThreadPoolExecutor(1) as threads:
        assert not cf.wait([slow, threads.submit(gate.open)]).not_done


def test_a_timeout_means_still_running(pool, gate):
    [future] = gate.block(pool, 1)
    for wait in future.result, future.exception, pool.drain:
        for timeout in 0, 1e-9, 0.01:
            with pytest.raises(cf.TimeoutError) as caught:
                wait(timeout)
            assert isinstance(caught.value, TimeoutError)
    assert future.running()
    gate.open()
    eventually(future.done)


@pytest.mark.parametrize("slots", [1, 64])
def test_cancel_succeeds_until_the_job_really_starts(make_pool, gate, tmp_path, slots):
    pool, called = make_pool(slots=slots), []
    running = gate.block(pool)
    futures = [pool.submit(jobs.note, tmp_path / "ran", n) for n in range(10)]
    futures[0].add_done_callback(called.append)
    assert all(future.cancel() for future in futures[::2]) and not running[0].cancel()
    assert called == futures[:1] and cf.wait(futures[::2], timeout=0).done == set(futures[::2])
    gate.open()
    pool.drain()
    assert sorted(jobs.notes(tmp_path / "ran")) == list("13579") and pool.stats().cancelled == 5
    with pytest.raises(cf.CancelledError):
        futures[0].result()


def test_cancel_races_with_the_workers_and_one_side_wins(pool, tmp_path):
    cancelled = {n for n in range(2000) if pool.submit(jobs.note, tmp_path / "ran", n).cancel()}
    pool.drain()
    assert sorted(map(int, jobs.notes(tmp_path / "ran"))) == sorted(set(range(2000)) - cancelled)


def test_every_worker_gets_a_job_however_small_the_ring(make_pool, gate):
    gate.block(make_pool(4, slots=1), 4)


def test_callbacks_may_raise_submit_and_wait_while_the_ring_is_full(make_pool, caplog):
    got = []
    with make_pool(slots=2) as pool:
        for n in range(200):
            future = pool.submit(jobs.echo, n)
            future.add_done_callback(lambda _: 1 / 0)
            future.add_done_callback(
                lambda done: got.append(pool.submit(jobs.double, done.result()).result())
            )
    assert sorted(got) == list(range(0, 400, 2)) and len(caplog.records) == 200


def test_a_callback_may_shut_the_pool_down(pool, gate):
    gate.block(pool, 1)[0].add_done_callback(lambda _: pool.shutdown())
    gate.open()
    eventually(lambda: all(worker.state == "stopped" for worker in pool.workers()))


def test_many_threads_submit_at_once(make_pool):
    pool = make_pool(slots=8, max_pending=50)

    def client(base):
        futures = [pool.submit(jobs.double, base + n) for n in range(500)]
        return [future.result() for future in futures] + list(pool.map(abs, range(base, base + 50)))

    with cf.ThreadPoolExecutor(8) as threads:
        for base, got in enumerate(threads.map(client, range(8))):
            assert got == [2 * (base + n) for n in range(500)] + list(range(base, base + 50))


def test_futures_may_be_dropped(make_pool, tmp_path):
    with make_pool(slots=16) as pool:
        for n in range(5000):
            pool.submit(jobs.note, str(tmp_path / "ran"), n)
    assert len(jobs.notes(tmp_path / "ran")) == pool.stats().succeeded == 5000


def test_shutdown_can_cancel_what_waits(pool, gate):
    running = gate.block(pool)
    waiting, mapped = [pool.submit(abs, n) for n in range(2000)], pool.map(abs, range(9))
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in waiting)
    for call in (lambda: pool.submit(abs, 1)), (lambda: pool.map(abs, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            call()
    gate.open()
    pool.shutdown()
    assert [future.result() for future in running] == [None, None]
    with pytest.raises(cf.CancelledError):
        next(mapped)


def test_a_dropped_pool_finishes_its_jobs_and_closes(platform):
    future = mpqueue.Pool(1, platform.context).submit(abs, -1)
    results = mpqueue.Pool(1, platform.context).map(abs, iter(range(100_000)))
    gc.collect()
    assert future.result() == 1 and list(results) == list(range(100_000))


def test_workers_are_replaced_after_max_tasks(make_pool):
    pool = make_pool(max_tasks_per_child=3)
    pids = [pool.submit(os.getpid).result() for _ in range(9)] + list(
        pool.map(lambda _: os.getpid(), range(30))
    )
    assert max(map(pids.count, pids)) == 3 and pool.stats().failed == 0


def test_stats_and_workers(make_pool, gate):
    def job():
        mpqueue.current_job().set_status("étape 2")
        gate()

    pool = make_pool(1, queues={"a": 1, "b": 1})
    assert pool.submit(jobs.describe_job).result() == ("job-1", "describe_job", "a", 1, 0)
    assert pool.submit(divmod, 1, 0).exception()
    pool.options(id="slow").submit(job)
    [pid] = gate.await_jobs()
    mapped = pool.options(queue="b").map(abs, range(100))
    pool.submit(abs, 1)
    eventually(lambda: pool.stats().submitted == 104)  # the call of `map` itself reads only for a moment
    assert pool.stats() == mpqueue.Stats(104, 101, 1, 1, 1, 0, 0, 0, {"a": 1, "b": 100})
    [worker] = pool.workers()
    assert worker == mpqueue.WorkerInfo(
        0,
        pid,
        "running",
        "étape 2",
        "slow",
        2,
        worker.rss,
        worker.cpu_percent,
        worker.name,
        None,
        worker.elapsed,
    )
    assert worker.rss > 1 << 20
    gate.open()
    pool.drain()
    assert (pool.workers()[0].state, pool.workers()[0].jobs_done, len(list(mapped))) == ("idle", 104, 100)
    pool.shutdown()
    assert pool.workers()[0].state == "stopped" and pool.stats().succeeded == 103
    assert mpqueue.current_job() is None


@pytest.mark.parametrize("dedup", ["active", "waiting"])
def test_an_id_is_taken_until_its_job_ends_or_starts(make_pool, gate, dedup):
    pool = make_pool(1, slots=1, dedup=dedup)
    running = pool.options(id="running").submit(gate)
    gate.await_jobs()
    waiting = {name: pool.options(id=name).submit(abs, 1) for name in ("in the ring", "in the backlog")}
    for name, first in (waiting | {"running": running} if dedup == "active" else waiting).items():
        with pytest.raises(mpqueue.DuplicateJob, match=name) as caught:
            pool.options(id=name).submit(abs, 2)
        assert caught.value.future is first and first.id == name
    if dedup == "waiting":
        second = pool.options(id="running").submit(abs, 2)
        with pytest.raises(mpqueue.DuplicateJob) as caught:
            pool.options(id="running").submit(abs, 3)
        assert caught.value.future is second
    waiting["in the ring"].cancel()
    again = pool.options(id="in the ring").submit(abs, 3)
    gate.open()
    assert again.result() == 3 and pool.options(id="in the ring").submit(abs, 4).result() == 4


def test_max_pending_blocks_or_raises(make_pool, gate):
    pool = make_pool(max_pending=3)
    gate.block(pool)
    waiting = [pool.submit(abs, n) for n in range(3)]
    with pytest.raises(mpqueue.QueueFull, match="max_pending=3"):
        pool.options(block=False).submit(abs, 1)
    with cf.ThreadPoolExecutor(1) as threads:
        blocked = threads.submit(pool.submit, abs, -9)
        assert cf.wait([blocked], timeout=0.1).not_done and pool.stats().waiting == 3
        waiting[0].cancel()
        accepted = blocked.result()
        gate.open()
        assert accepted.result() == 9


def test_a_failure_that_nobody_looks_at_is_logged_once(pool, caplog):
    def bad(item):
        raise ValueError(f"unseen {item}")

    pool.submit(bad, "job")
    pool.submit(bad, "seen").exception()
    pool.map(bad, ["item"])
    pool.map(bad, ["chunk"], chunksize=2)
    pool.options(retries=1, backoff=0).map(bad, ["retried"])
    with pytest.raises(ValueError):
        list(pool.map(bad, ["seen"] * 20))
    pool.shutdown()
    gc.collect()
    logged = [str(record.exc_info[1]) for record in caplog.records if record.levelno == logging.ERROR]
    assert sorted(logged) == ["unseen chunk", "unseen item", "unseen job", "unseen retried"]


def test_a_failure_still_unseen_at_the_end_is_logged_then(programs):
    _, err = programs.run("future = Pool(1).submit(divmod, 1, 0)", noisy=True)
    assert err.count("nobody looked") == 1 and "ZeroDivisionError" in err


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"max_workers": 0}, ValueError),
        ({"max_workers": 10**9}, ValueError),
        ({"max_workers": "2"}, TypeError),
        ({"initializer": 3}, TypeError),
        ({"max_tasks_per_child": 0}, ValueError),
        ({"max_tasks_per_child": 1.5}, TypeError),
        ({"mp_context": "fork"}, TypeError),
        ({"slots": 0}, ValueError),
        ({"max_pending": 0}, ValueError),
        ({"dedup": "always"}, ValueError),
        ({"grace": -1}, ValueError),
        ({"queues": {"a": 0}}, ValueError),
        ({"queues": ["a"]}, TypeError),
        ({"middleware": [3]}, TypeError),
        ({"validators": "allow"}, TypeError),
        ({"breaker": 5}, TypeError),
        ({"on_event": 5}, TypeError),
        ({"redact": "password"}, TypeError),
        ({"trace": True}, TypeError),
    ],
)
def test_a_wrong_setting_says_what_was_expected_and_what_came(settings, error):
    with pytest.raises(error, match=r"must .* got"):
        mpqueue.Pool(**settings)
    assert threading.active_count() == 1


def test_a_wrong_call_says_what_was_expected_and_what_came():
    with mpqueue.Pool(1) as pool:
        for options in (
            {"id": " "},
            {"queue": "nope"},
            {"time_limit": -1},
            {"retries": -1},
            {"backoff": float("nan")},
        ):
            with pytest.raises(ValueError, match=r"must .* got"):
                pool.options(**options)
        for options in {"chunksize": 0}, {"buffersize": 0}, {"errors": "ignore"}:
            with pytest.raises(ValueError, match=r"must .* got"):
                pool.map(abs, [1], **options)
        for call in [
            lambda: pool.submit(3),
            lambda: pool.map(abs, 3),
            lambda: pool.options(id="a").map(abs, [1]),
            lambda: pool.options(id=str).submit(abs, 1),
            lambda: pool.options(id=[1]),
            lambda: pool.options(retry_on=ValueError()),
        ]:
            with pytest.raises(TypeError, match="got"):
                call()
        assert pool.stats().submitted == 0


def test_windows_gets_a_clear_error(programs):
    programs.run("""
        del mpqueue.Pool
        sys.platform = "win32"
        try:
            mpqueue.Pool()
        except OSError as error:
            assert "Windows" in str(error)
        else:
            sys.exit("no error")
    """)
