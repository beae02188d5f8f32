"""A job's trouble is its own."""

import concurrent.futures as cf
import contextlib
import os
import signal
import subprocess
import time
from concurrent.futures.process import BrokenProcessPool

import psutil
import pytest

import mpqueue
from mpqueue._engine.processes import watchdog
from tests import jobs
from tests.jobs import eventually
from tests.pool.clocks import LIMIT, spend
from tests.programs import EXHAUSTIVE, is_gone, on_both_platforms


@pytest.fixture
def time_to_clean_up(monkeypatch):
    """An interrupted job is not killed in its `finally` block, however long it stalls."""
    monkeypatch.setattr(watchdog._Order.__init__, "__defaults__", (60,))


@pytest.mark.parametrize(
    ("trouble", "code", "named"),
    [("segfault", -11, "SIGSEGV"), ("exit", 3, "code 3"), ("sigkill", -9, "SIGKILL")],
)
def test_a_crash_fails_one_job_and_the_worker_is_replaced(pool, tmp_path, gate, trouble, code, named):
    futures = [
        pool.options(id=f"photo {n}").submit(jobs.trouble_at, tmp_path / "ran", 5, trouble, n)
        for n in range(40)
    ]
    with pytest.raises(mpqueue.WorkerCrashed, match=f"trouble_at.*photo 5.*{named}") as caught:
        futures.pop(5).result()
    assert caught.value.exitcode == code and isinstance(caught.value, BrokenProcessPool)
    assert [future.result() for future in futures] == [n for n in range(40) if n != 5]
    gate.block(pool, 2)
    assert pool.stats().restarts == 1


@on_both_platforms
def test_killing_idle_workers_fails_nothing(pool, gate):
    for round in range(1, 4):
        eventually(lambda: all(worker.state == "idle" for worker in pool.workers()))
        for worker in pool.workers():
            os.kill(worker.pid, signal.SIGKILL)
        eventually(lambda: pool.stats().restarts == 2 * round)  # noqa: B023
    gate.block(pool, 2)


def ignore_interrupts():
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(1000)


def swallow_the_interrupt():
    with contextlib.suppress(BaseException):
        time.sleep(1000)


def overstay_a_section():
    with mpqueue.critical():
        time.sleep(1000)


@pytest.mark.parametrize(
    "job", [jobs.spin_in_c, overstay_a_section, *[ignore_interrupts, swallow_the_interrupt] * EXHAUSTIVE]
)
def test_a_time_limit_or_kill_ends_any_job(pool, gate, job):
    [bystander] = gate.block(pool, 1)
    with pytest.raises(mpqueue.JobTimeout, match=r"0\.1 s") as caught:
        pool.options(time_limit=0.1).submit(job).result()
    assert not isinstance(caught.value, TimeoutError)
    future = pool.submit(job)
    eventually(future.running)
    assert future.kill() and isinstance(future.exception(), mpqueue.JobKilled) and not future.kill()
    gate.open()
    assert bystander.result() is None


def test_an_interrupt_runs_finally_blocks_and_ends_the_jobs_programs(pool, tmp_path, time_to_clean_up):
    def job():
        for own_session in False, True:
            jobs.note(
                tmp_path / "pids", subprocess.Popen(["sleep", "1000"], start_new_session=own_session).pid
            )
        try:
            spend()
            time.sleep(1000)
        except mpqueue.Interrupted:
            jobs.note(tmp_path / "cleaned", "yes")
            raise

    assert isinstance(pool.options(time_limit=LIMIT).submit(job).exception(), mpqueue.JobTimeout)
    pids = jobs.notes(tmp_path / "pids")
    assert jobs.notes(tmp_path / "cleaned") == ["yes"] and len(pids) == 2
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))


def test_waiting_does_not_count_and_a_job_with_no_limit_is_left_alone(make_pool):
    pool = make_pool(1)
    holding_the_gil = pool.submit(sum, range(60_000_000))
    pool.submit(time.sleep, 3)
    assert pool.options(time_limit=3).submit(abs, -1).result() == 1 and holding_the_gil.result()


def test_kill_cancels_a_waiting_job(pool, gate):
    gate.block(pool)
    future = pool.submit(abs, 1)
    assert future.kill() and future.cancelled()


def test_a_blocked_callback_does_not_hold_up_deadlines(pool, gate, tmp_path):
    pool.submit(has_callback := jobs.Gate(tmp_path / "job")).add_done_callback(gate)
    has_callback.open()
    gate.await_jobs()
    assert isinstance(pool.options(time_limit=0.05).submit(jobs.spin_in_c).exception(), mpqueue.JobTimeout)
    gate.open()


def test_max_memory_kills_the_job_that_passes_it(programs):
    programs.run("""
        BALLAST = b"x" * (300 << 20)  # the caller's pages are not the worker's fault
        def hog(seconds):
            global kept
            kept = b"x" * (300 << 20)
            time.sleep(seconds)
        with Pool(1, max_memory=200 << 20) as pool:
            assert pool.submit(time.sleep, 0.2).result() is None
            error = pool.submit(hog, 1000).exception()
            assert isinstance(error, mpqueue.WorkerCrashed) and "max_memory" in str(error)
            pool.submit(hog, 0).exception()
            assert pool.submit(time.sleep, 0.2).result() is None
    """)


@pytest.mark.parametrize(
    ("trouble", "named"), [("raise", "ZeroDivision"), ("segfault", "SIGSEGV"), ("sigkill", "SIGKILL")]
)
def test_a_failing_initializer_fails_jobs_with_the_cause_and_is_not_tried_for_ever(
    make_pool, tmp_path, trouble, named
):
    pool = make_pool(initializer=jobs.trouble_at, initargs=(tmp_path / "ran", 0, trouble, 0))
    for _ in range(2):
        with pytest.raises(mpqueue.WorkerCrashed, match=named):
            pool.submit(abs, 1).result()
        for view in pool, pool.options(retries=2):
            assert all(named in str(each.error) for each in view.map(abs, range(50), errors="return"))
    assert 2 <= len(jobs.notes(tmp_path / "ran")) <= 6


def test_the_death_of_the_template_and_its_spare_fails_jobs_with_the_cause(pool, gate):
    futures = [*gate.block(pool), *(pool.submit(abs, n) for n in range(2000))]
    results = pool.map(abs, range(100))
    pids = gate.await_jobs(2)
    os.killpg(psutil.Process(pids[0]).ppid(), signal.SIGKILL)
    assert all("template process was killed by SIGKILL" in str(future.exception()) for future in futures)
    with pytest.raises(mpqueue.WorkerCrashed):
        list(results)
    eventually(lambda: all(map(is_gone, pids)))


def test_a_job_that_forks_is_reported_once(pool):
    def job():
        if child := os.fork():
            os.waitpid(child, 0)
        return bool(child)

    assert [pool.submit(job).result() for _ in range(5)] == [True] * 5


def test_a_thread_that_a_job_leaves_does_not_hang_the_shutdown(programs):
    source = """
        workers = mpqueue._engine.processes.workers
        workers._LINGER = 0.2
        with Pool(1, max_tasks_per_child=2) as pool:
            for _ in range(3):
                pool.submit(lambda: threading.Thread(target=time.sleep, args=(1000,)).start()).result()
            workers._LINGER = 1000  # A worker that has not even begun to leave would be killed in silence.
            pool.shutdown(wait=False)
            jobs.eventually(lambda: pool._engine._ring.rows[0].state == workers.LEAVING)
            workers._LINGER = 0.2
    """
    assert programs.run(source, noisy=True)[1].count("a thread kept it from exiting") == 2


def test_a_retired_worker_may_take_its_time_to_flush_a_queue(programs):
    programs.run("""
        import multiprocessing
        workers = mpqueue._engine.processes.workers
        queue = multiprocessing.get_context("fork").Queue()
        with Pool(1, None, lambda q: globals().update(OUT=q), (queue,), max_tasks_per_child=1) as pool:
            pool.submit(lambda: [OUT.put(bytes(50_000)) for _ in range(9)]).result()
            workers._LINGER = 0.1
            time.sleep(0.4)
            workers._LINGER = 1000  # for the next worker, which leaves with the pool
            assert len([queue.get(timeout=20) for _ in range(9)]) == 9
            jobs.eventually(lambda: pool.stats().restarts)
    """)


def test_stop_cancels_what_waits_interrupts_what_runs_and_lets_sections_finish(pool, gate, tmp_path):
    def careful():
        with mpqueue.critical("saving"):
            gate()
            with mpqueue.critical("nested"):
                time.sleep(0.7)
            jobs.note(tmp_path / "steps", "saved")
        jobs.note(tmp_path / "steps", "went on")

    saving, spinning, waiting = pool.submit(careful), pool.submit(jobs.spin_in_c), pool.submit(abs, 1)
    results = pool.map(abs, iter(range(10)))
    gate.await_jobs()
    eventually(spinning.running)
    assert "saving" in [worker.status for worker in pool.workers()]
    with cf.ThreadPoolExecutor(1) as threads:
        threads.submit(pool.stop)
        assert (
            isinstance(spinning.exception(), mpqueue.JobKilled) and waiting.cancelled() and not saving.done()
        )
        gate.open()
    assert isinstance(saving.exception(), mpqueue.JobKilled) and jobs.notes(tmp_path / "steps") == ["saved"]
    with pytest.raises(cf.CancelledError):
        next(results)


def test_a_section_gets_no_more_than_the_grace_and_no_new_one_opens(
    make_pool, gate, tmp_path, time_to_clean_up
):
    def job():
        try:
            with mpqueue.critical():
                gate()
        finally:
            jobs.note(tmp_path / "steps", "finally")
            with mpqueue.critical():
                jobs.note(tmp_path / "steps", "a new section")

    pool = make_pool(grace=0.1)
    future = pool.submit(job)
    gate.await_jobs()
    pool.stop()
    assert isinstance(future.exception(), mpqueue.JobKilled) and jobs.notes(tmp_path / "steps") == ["finally"]


def test_stop_does_not_wait_for_an_initializer(make_pool, gate):
    pool = make_pool(initializer=gate)
    future = pool.submit(abs, 1)
    gate.await_jobs(2)
    pool.stop()
    assert future.cancelled()
