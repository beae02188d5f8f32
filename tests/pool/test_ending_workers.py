"""`terminate_workers` and `kill_workers`, as `ProcessPoolExecutor` has them."""

import os
import signal
import subprocess
import time
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool

import pytest

import mpqueue
from tests import jobs
from tests.jobs import eventually
from tests.programs import is_gone

METHODS = {"terminate_workers": signal.SIGTERM, "kill_workers": signal.SIGKILL}
TERMINATE_WAIT = "mpqueue._engine.processes.workers._TERMINATE_WAIT"


def stubborn(path, wait):
    program = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    with mpqueue.critical():
        jobs.note(path, f"{os.getpid()} {program.pid}")
        jobs.TROUBLES[wait]()


@pytest.mark.parametrize("method", METHODS)
def test_running_jobs_fail_waiting_ones_are_cancelled_and_the_pool_closes(
    pool, method, tmp_path, monkeypatch
):
    monkeypatch.setattr(TERMINATE_WAIT, 1000)
    path = str(tmp_path / "pids")
    running = [pool.options(retries=3).submit(stubborn, path, wait) for wait in ("sleep", "spin")]
    eventually(lambda: len(jobs.notes(path)) == 2)
    waiting, mapped = pool.submit(int), pool.map(abs, range(100))
    getattr(pool, method)()
    assert waiting.cancelled()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)
    running[0].exception(20)
    monkeypatch.setattr(TERMINATE_WAIT, 0)  # for the one that is in C
    errors = [future.exception(20) for future in running]
    assert all(isinstance(error, BrokenProcessPool) and method in str(error) for error in errors)
    assert errors[0].exitcode == -METHODS[method]
    with pytest.raises(CancelledError):
        next(mapped)
    eventually(lambda: all(is_gone(pid) for line in jobs.notes(path) for pid in line.split()))
    pool.shutdown()
    assert pool.stats().restarts == 0


def test_a_jobs_own_handler_gets_sigterm_and_only_a_kill_overrules_it(make_pool, tmp_path, monkeypatch):
    monkeypatch.setattr(TERMINATE_WAIT, 1000)
    path = str(tmp_path / "notes")

    def job():
        signal.signal(signal.SIGTERM, lambda *_: jobs.note(path, "handled"))
        jobs.note(path, "ready")
        time.sleep(1000)

    pool = make_pool(1)
    future = pool.submit(job)
    eventually(lambda: jobs.notes(path))
    pool.terminate_workers()
    eventually(lambda: jobs.notes(path) == ["ready", "handled"])
    monkeypatch.setattr(TERMINATE_WAIT, 0)
    with pytest.raises(TimeoutError):
        future.result(0.2)
    pool.kill_workers()
    assert future.exception(20).exitcode == -signal.SIGKILL


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("state", ["new", "starting", "idle", "closed", "inline"])
def test_it_works_in_any_state_and_logs_nothing(make_pool, method, state, caplog):
    pool = make_pool(
        inline=state == "inline", initializer=time.sleep, initargs=(1000 * (state == "starting"),)
    )
    if state == "starting":
        pool.submit(int)
    elif state != "new":
        pool.submit(int).result()
    if state == "closed":
        pool.shutdown()
    getattr(pool, method)()
    getattr(pool, method)()
    pool.shutdown()
    assert not caplog.text
