"""Memory and descriptors stay flat. The long run: `python -m tests.soak --jobs 10000000`."""

import argparse
import functools
import os
import time

import psutil

import mpqueue
from tests import jobs

ROUND = 10_000


def one_round(pool, number):
    class Local:
        pass

    futures = [pool.submit(abs, n) for n in range(5000)]
    futures += [pool.options(id=(number, n)).submit(jobs.echo, [n] * (n % 400)) for n in range(800)]
    futures += [pool.submit(lambda n=n: Local() if n % 2 else n / 0) for n in range(100)]
    futures += [pool.options(retries=1, time_limit=60).submit(jobs.echo, bytes(20_000)) for _ in range(100)]
    assert sum(pool.map(functools.partial(max, number), iter(range(4000)))) > 0
    assert sum(future.exception() is not None for future in futures) == 50


def at_rest(process):
    """A worker opens a file for a moment on its way to sleep, so the least of a few looks counts."""
    looks = []
    for _ in range(5):
        time.sleep(0.01)
        jobs.eventually(lambda: process.pid == os.getpid() or process.status() == psutil.STATUS_SLEEPING)
        looks.append(process.num_fds())
    return round(process.memory_info().rss / 2**20, 1), min(looks)


def run(count):
    """The megabytes and descriptors of the caller and each worker: after a tenth of the jobs, and after all."""
    rounds = count // ROUND
    with mpqueue.Pool(2) as pool:
        jobs.eventually(lambda: all(worker.state == "idle" for worker in pool.workers()))
        processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in pool.workers())]
        samples = []
        for number in range(1, rounds + 1):
            one_round(pool, number)
            if number in (rounds // 10, rounds):
                samples.append(list(map(at_rest, processes)))
        assert pool.stats().submitted == rounds * ROUND
    for (early_mb, early_fds), (late_mb, late_fds) in zip(*samples, strict=True):
        assert late_fds == early_fds and late_mb < early_mb + 10, samples
    return samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000_000)
    for when, sample in zip(("after a tenth", "at the end"), run(parser.parse_args().jobs), strict=True):
        print(f"{when}: (MB, descriptors) of the caller and each worker: {sample}")
