"""Workers that wait for jobs, or run only C, stay responsive."""

import os
import signal
import threading

import pytest

import mpqueue
from mpqueue._channel.layout import WATCHER
from tests.jobs import eventually


def exit_on_a_signal():
    signal.signal(signal.SIGVTALRM, lambda *_: os._exit(7))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)


def exit_from_a_thread():
    def wait():
        eventually(lambda: os.times().user > began + 0.2)
        os._exit(7)

    began = os.times().user
    threading.Thread(target=wait, daemon=True).start()


@pytest.mark.parametrize("initializer", [exit_on_a_signal, exit_from_a_thread])
def test_signals_and_threads_have_their_turn_between_items_that_are_all_c(make_pool, initializer):
    hours_of_work = [range(3_000_000)] * 100_000
    pool = make_pool(1, initializer=initializer)
    with pytest.raises(mpqueue.WorkerCrashed, match="code 7"):
        next(pool.map(sum, hours_of_work, chunksize=len(hours_of_work), timeout=60))


@pytest.mark.parametrize("fault", [None, signal.SIGKILL, signal.SIGSTOP])
def test_workers_that_slept_through_short_jobs_wake_for_long_ones(make_pool, gate, monkeypatch, fault):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")
    # Its jobs count as short however slow this machine is now, also in a fresh worker.
    pool = make_pool(8, initializer=lambda: setattr(mpqueue._worker.idling, "_SHORT_JOB", 10**7))
    pids, words = [worker.pid for worker in pool.workers()], pool._engine._ring.words

    def pour():
        [pool.submit(abs, number) for number in range(100)]
        return words[WATCHER]

    watcher = eventually(pour, 60)
    if fault:
        os.kill(pids[watcher - 1], fault)
    futures = [pool.submit(gate, number) for number in range(8)]
    gate.await_jobs(7 if fault else 8)
    gate.open()
    if fault == signal.SIGSTOP:
        os.kill(pids[watcher - 1], signal.SIGCONT)
    assert sum(future.exception(20) is not None for future in futures) <= (fault == signal.SIGKILL)
