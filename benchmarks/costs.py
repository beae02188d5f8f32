"""Where a job's time goes, and what 10 GB of waiting arguments take: `python -m benchmarks.costs`."""

import contextlib
import os
import signal
import statistics
import time

import psutil

import mpqueue
from mpqueue._channel.layout import JOB, VALUE, Descriptors, Layout
from mpqueue._channel.ring import CallerEnd, WorkerEnd
from mpqueue._cli.bench.jobs import echo

JOBS = 1000


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def cpu_seconds(pid):
    with open(f"/proc/{pid}/schedstat") as stat:
        return int(stat.read().split()[0]) / 1e9


def stages():
    """Microseconds of CPU for each stage of an empty job. The stages take turns, so that none spins."""
    samples = []
    with mpqueue.Pool(1) as pool:
        worker = pool.workers()[0].pid
        for _ in range(60):
            time.sleep(0.002)  # until the worker sleeps, and so does not hold the lock
            with paused(worker):
                start, before = time.thread_time(), cpu_seconds(worker)
                futures = [pool.submit(echo, n) for n in range(JOBS)]
                submitted, resumed = time.thread_time(), time.process_time()
            time.sleep(0.01)
            results = [future.result() for future in futures]
            read = time.process_time()
            assert results == list(range(JOBS))
            samples.append((submitted - start, cpu_seconds(worker) - before, read - resumed))
    return [statistics.median(column) / JOBS * 1e6 for column in zip(*samples, strict=True)]


def lock_time():
    """Microseconds for which an empty job holds the ring's lock, in the caller and its worker together."""
    layout = Layout(1, (1,), 8)
    fds = Descriptors.open(layout)
    caller, worker = CallerEnd(layout, fds), WorkerEnd(layout, fds, 0)
    holds = []
    lock = worker.lock = caller.lock
    take, give = lock.take, lock.give
    lock.take = lambda: (take(), holds.append(-time.perf_counter_ns()))[0]
    lock.give = lambda: (give(), holds.append(holds.pop() + time.perf_counter_ns()))
    for ticket in range(1, JOBS):
        lock.take(), lock.give()  # what the measuring itself takes
        caller.add(0, JOB.pack(ticket, 5, 0, 1, b"") + b"12345")
        assert worker.exchange(ticket, VALUE, b"12345")[0] == ticket
    caller.close()
    fds.close()
    empty, adding, exchanging = (statistics.median(holds[first::3]) for first in range(3))
    return (adding + exchanging - 2 * empty) / 1e3


def waiting_gigabytes(count=10):
    """Megabytes that the caller and its shared memory grow by while that many gigabytes of arguments wait."""
    with mpqueue.Pool(1) as pool:
        pool.submit(abs, 1).result()
        me, arena = psutil.Process(), pool._engine.caller_state.arena.files[0]
        before = me.memory_info()
        time.sleep(0.01)
        with paused(pool.workers()[0].pid):
            futures = [pool.submit(len, bytes(10**6 + n)) for n in range(1000 * count)]
            after = me.memory_info()
            grown = (
                (after.rss - after.shared) - (before.rss - before.shared) + os.fstat(arena).st_blocks * 512
            )
        assert [future.result() for future in futures] == [10**6 + n for n in range(1000 * count)]
    return grown / 1e6


if __name__ == "__main__":
    print("submit {:.2f} µs, worker {:.2f} µs, harvest and read {:.2f} µs".format(*stages()))
    print(f"lock held {lock_time():.2f} µs")
    print(f"10 GB of waiting arguments: {waiting_gigabytes():.0f} MB")
