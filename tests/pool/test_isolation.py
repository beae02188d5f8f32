"""One job's logging, a stopped worker or a killed template holds up nobody else, and what has ended is freed."""

import gc
import logging
import math
import os
import signal
import threading
import time
import weakref

import psutil
import pytest

import mpqueue
import mpqueue._worker.template
from mpqueue._channel.messages import _WINDOW
from mpqueue._engine.lifecycle import State
from tests import jobs
from tests.jobs import eventually
from tests.pool.clocks import LIMIT
from tests.programs import forked_only, on_both_platforms


class Held(logging.Handler):
    """Takes a record only when it is allowed to."""

    def __init__(self):
        super().__init__()
        self.permits, self.messages = threading.Semaphore(0), []

    def emit(self, record):
        self.permits.acquire()
        self.messages.append(record.getMessage())


@pytest.fixture
def held():
    logging.getLogger("chat").addHandler(handler := Held())
    yield handler
    handler.permits.release(1 << 20)
    logging.getLogger("chat").removeHandler(handler)


def chat(path):
    while True:
        logging.getLogger("chat").warning(jobs.note(path, "x" * 200))


def test_a_job_that_logs_faster_than_the_handler_waits_alone(pool, held, tmp_path):
    chatty = pool.options(time_limit=LIMIT).submit(chat, tmp_path / "said")
    eventually(lambda: len(jobs.notes(tmp_path / "said")) > _WINDOW)
    assert pool.submit(abs, -1).result(20) == 1
    [worker] = [each for each in pool.workers() if each.job_id == chatty.id]
    eventually(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_SLEEPING)
    pool._engine._ring.rows[worker.index].started -= LIMIT * 10**9
    assert isinstance(chatty.exception(20), mpqueue.JobTimeout) and not held.messages
    said = len(jobs.notes(tmp_path / "said"))
    held.permits.release(1 << 20)
    pool.shutdown()
    assert len(held.messages) == said < 20


def log_from_everywhere():
    def on_alarm(*_):
        log("%s", "a" * 9000)
        # A timer that repeats by itself would nest these calls without end while the caller stalls.
        signal.setitimer(signal.ITIMER_REAL, interval)

    log, interval = logging.getLogger("chat").warning, 0.005
    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    threads = [
        threading.Thread(target=lambda: [log("%s", "t" * 30_000) for _ in range(30)]) for _ in range(2)
    ]
    [thread.start() for thread in threads]
    [log("%s", "m" * 30_000) for _ in range(60)]
    signal.setitimer(signal.ITIMER_REAL, interval := 0)
    [thread.join() for thread in threads]


def test_long_records_from_threads_and_signal_handlers_arrive_whole(pool, held):
    held.permits.release(1 << 20)
    pool.submit(log_from_everywhere).result(60)
    assert set(held.messages) == {"a" * 9000, "t" * 30_000, "m" * 30_000}
    assert (held.messages.count("t" * 30_000), held.messages.count("m" * 30_000)) == (60, 60)


def stop_inside_the_lock():
    with mpqueue._worker.context.state.ring.lock.held():
        os.kill(os.getpid(), signal.SIGSTOP)
    return "went on"


@on_both_platforms
def test_a_worker_that_is_stopped_inside_the_lock_is_continued(pool, monkeypatch):
    monkeypatch.setattr("mpqueue._engine.processes.workers._KILL_AFTER", 1000)
    future = pool.submit(stop_inside_the_lock)
    assert future.result(20) == "went on" and pool.submit(abs, -1).result(20) == 1


@forked_only
def test_a_stopped_worker_is_found_before_the_news_of_its_start_is_read(make_pool, monkeypatch, tmp_path):
    tell, went_on = mpqueue._worker.template._Forker._tell, str(tmp_path / "went on")

    def tell_late(template, kind, index, pid):
        if kind == mpqueue._worker.plan.SPAWNED:
            eventually(lambda: os.path.exists(went_on))
        tell(template, kind, index, pid)

    monkeypatch.setattr("mpqueue._worker.template._Forker._tell", tell_late)
    monkeypatch.setattr("mpqueue._engine.processes.workers._KILL_AFTER", 1000)
    assert make_pool(1).submit(lambda: jobs.note(went_on, stop_inside_the_lock())).result(10) == "went on"


def test_a_stopped_worker_does_not_keep_an_idle_pool_from_closing(make_pool, monkeypatch):
    monkeypatch.setattr("mpqueue._engine.scheduler._PARK_AFTER", 0)
    pool = make_pool(1)
    pid = pool.submit(os.getpid).result()
    eventually(lambda: pool._engine.channel.tick == math.inf)
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    pool._engine.advance(State.STOPPING, 0)  # as `stop(0)` does, but that may wake the scheduler twice
    eventually(lambda: pool._engine.closed)


def test_a_map_that_waits_for_its_reader_lets_the_pool_sleep(make_pool, monkeypatch):
    monkeypatch.setattr("mpqueue._engine.scheduler._PARK_AFTER", 0)
    pool = make_pool()
    results = pool.map(lambda n: [n] * 1000, range(100), buffersize=10)
    assert next(results) == [0] * 1000
    eventually(lambda: pool._engine.channel.tick == math.inf)
    assert list(results) == [[n] * 1000 for n in range(1, 100)]


def test_a_log_handler_may_stop_the_pool(pool):
    handler = logging.Handler()
    handler.emit = lambda record: pool.stop(0)
    logging.getLogger("chat").addHandler(handler)
    try:
        pool.submit(lambda: logging.getLogger("chat").error("enough")).exception(20)
    finally:
        logging.getLogger("chat").removeHandler(handler)
    eventually(lambda: pool._engine.closed)


def test_a_listener_may_close_an_inline_pool():
    pool = mpqueue.Pool(inline=True, on_event=lambda event: event.kind == "failed" and pool.shutdown())
    assert isinstance(pool.submit(int, "x").exception(), ValueError)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, -1)


def test_a_worker_that_stays_stopped_inside_the_lock_is_killed(pool, monkeypatch):
    def stay_stopped():
        with mpqueue._worker.context.state.ring.lock.held():
            while True:
                os.kill(os.getpid(), signal.SIGSTOP)

    monkeypatch.setattr("mpqueue._engine.processes.workers._KILL_AFTER", 0.5)
    assert isinstance(pool.submit(stay_stopped).exception(20), mpqueue.WorkerCrashed)
    assert pool.submit(abs, -1).result(20) == 1


@on_both_platforms
def test_a_killed_template_is_replaced_and_waiting_jobs_keep_their_state(programs):
    programs.run("""
        import asyncio
        asyncio.run(asyncio.sleep(0))  # from now on, it resets each fork's signal handling
        STATE = {"level": 0}
        def kill_template():
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)
        with Pool(1) as pool:
            for STATE["level"] in 0, 1, 2:
                killer, waiting = pool.submit(kill_template), pool.submit(lambda: STATE["level"])
                expected, STATE["level"] = STATE["level"], -1
                assert "template" in str(killer.exception(20)) and waiting.result(20) == expected
                assert isinstance(pool.submit(os._exit, 3).exception(20), mpqueue.WorkerCrashed)
    """)


def test_an_initializer_that_kills_the_template_is_not_tried_for_ever(make_pool):
    pool = make_pool(1, initializer=lambda: os.kill(os.getppid(), signal.SIGKILL) or time.sleep(1000))
    assert isinstance(pool.submit(abs, -1).exception(60), mpqueue.WorkerCrashed)


def test_a_pool_that_cannot_start_a_thread_leaves_nothing(make_pool, monkeypatch):
    start = threading.Thread.start
    for allowed in range(4):
        left = iter(range(allowed))
        monkeypatch.setattr(
            threading.Thread,
            "start",
            lambda self, left=left: (
                jobs.fail(RuntimeError("no thread")) if next(left, None) is None else start(self)
            ),
        )
        with pytest.raises(RuntimeError, match="no thread"):
            make_pool().submit(abs, -1)
        assert not psutil.Process().children() and threading.active_count() <= 2


def test_cancelled_jobs_are_freed_while_the_workers_are_busy(make_pool, gate):
    gc.collect()  # the jobs of earlier tests
    pool = make_pool(1, slots=1)
    gate.block(pool, 1)
    pool.submit(abs, 0), pool.submit(abs, 0)
    for number in range(20_000):
        pool.submit(abs, number).cancel()
    eventually(lambda: sum(type(each).__name__ == "Job" for each in gc.get_objects()) < 5000)
    gate.open()


class Thing:
    pass


@pytest.mark.parametrize("options", [{}, {"chunksize": 50}, {"with_input": True}])
def test_a_map_lets_go_of_the_results_that_it_has_yielded(pool, options):
    for result in pool.map(lambda _: Thing(), range(300), **options):
        alive = weakref.ref(result[1] if "with_input" in options else result)
        del result
        assert alive() is None


def test_weights_hold_when_a_ring_runs_dry_before_its_backlog(make_pool, gate, tmp_path):
    pool = make_pool(1, slots=2, queues={"heavy": 3, "light": 1})
    gate.block(pool, 1)
    for queue in "heavy", "light":
        for _ in range(400):
            pool.options(queue=queue).submit(jobs.note, str(tmp_path / "order"), queue)
    gate.open()
    pool.drain(60)
    assert jobs.notes(tmp_path / "order")[:400].count("heavy") in range(298, 303)


def test_each_pool_has_its_own_circuits(make_pool):
    breaker = mpqueue.CircuitBreaker(failures=1, cooldown=1000)
    first, second = make_pool(1, breaker=breaker), make_pool(1, breaker=breaker)
    assert isinstance(first.submit(int, "x").exception(), ValueError)
    assert (
        isinstance(first.submit(int, "1").exception(), mpqueue.CircuitOpen)
        and second.submit(int, "1").result() == 1
    )


def test_leaving_a_views_block_waits_for_its_own_jobs_alone(pool, gate, tmp_path):
    other = pool.submit(gate)
    with pool.options(retries=1) as view:
        futures = [view.submit(time.sleep, 0.05), view.options(time_limit=60).submit(time.sleep, 0.05)]
        view.map(lambda n: jobs.note(tmp_path / "items", n), iter(range(200)), buffersize=2)
    assert all(future.done() for future in futures)
    assert len(jobs.notes(tmp_path / "items")) == 200 and not other.done()
    busy, waiting = view.submit(gate), view.submit(abs, 1)
    gate.await_jobs(2)
    view.shutdown(wait=False, cancel_futures=True)
    gate.open()
    assert waiting.cancelled() and busy.result() is other.result() is None


def test_an_inline_map_has_a_timeout():
    with mpqueue.Pool(inline=True) as pool:
        with pytest.raises(TimeoutError):
            list(pool.map(time.sleep, [0.1] * 1000, timeout=0.05))
        assert list(pool.map(abs, [-1], timeout=60)) == [1]
