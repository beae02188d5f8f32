"""Random SIGKILLs under a mixed load. The long run: `python -m tests.chaos --kills 10000`."""

import argparse
import collections
import concurrent.futures as cf
import contextlib
import functools
import itertools
import os
import random
import signal
import tempfile
import threading
import time
import zlib

import psutil

import mpqueue
from tests import jobs

SIZES = [0] * 12 + [300, 600, 5000, 70_000, 1_000_000]
PATIENCE = 60


def work(log, name, data):
    jobs.note(log, name)
    if zlib.crc32(name.encode()) % 4001 == 0:
        time.sleep(0.1)  # overruns its batch
    return name, data[::-1]


def client(pool, folder, seed, stop):
    """Returns how many jobs it ran, and how many of them crashed."""
    chance, total, crashed = random.Random(seed), 0, 0
    for round in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        log, way = f"{folder}/{seed}-{round}", chance.choice(["submit", "map", "iterator"])
        sizes = chance.choice([SIZES, [0]])
        names = [f"{seed}.{round}.{n}" for n in range(chance.randint(1, 100 if sizes is SIZES else 1500))]
        payloads = [
            chance.randbytes(min(size, 100)) * (size // 100) for size in chance.choices(sizes, k=len(names))
        ]
        if way == "submit":
            futures = [pool.submit(work, log, *call) for call in zip(names, payloads, strict=True)]
            outcomes = [future.exception(PATIENCE) or future.result() for future in futures]
        else:
            inputs = (names, payloads) if way == "map" else (iter(names), iter(payloads))
            results = pool.map(functools.partial(work, log), *inputs, errors="return", timeout=PATIENCE)
            outcomes = [each.error if isinstance(each, mpqueue.Failure) else each for each in results]
        runs = collections.Counter(jobs.notes(log))
        for name, data, outcome in zip(names, payloads, outcomes, strict=True):
            if isinstance(outcome, mpqueue.WorkerCrashed):
                crashed += 1
                assert runs[name] <= 1, f"{name} ran twice"
            else:
                assert outcome == (name, data[::-1]), f"{name} has a wrong result"
                assert runs[name] == 1, f"{name} ran {runs[name]} times"
        total += len(names)
        with contextlib.suppress(FileNotFoundError):
            os.remove(log)
    return total, crashed


def run(kills, seed, context=None, pause=0.008):
    """Returns the numbers of jobs and of crashed ones."""
    chance, stop, done = random.Random(seed), threading.Event(), 0
    with (
        tempfile.TemporaryDirectory() as folder,
        mpqueue.Pool(3, context, slots=64) as pool,
        cf.ThreadPoolExecutor(4) as threads,
    ):
        clients = [threads.submit(client, pool, folder, seed * 10 + n, stop) for n in range(4)]
        try:
            while done < kills and not any(each.done() for each in clients):
                time.sleep(chance.uniform(0, 2 * pause))
                # Only this loop ends workers, and it waits for each death, so no pid is stale.
                os.kill(chance.choice(pool.workers()).pid, signal.SIGKILL)
                done += 1
                jobs.eventually(lambda: pool.stats().restarts == done)  # noqa: B023
        finally:
            stop.set()
        total, crashed = map(sum, zip(*(each.result() for each in clients), strict=True))
    stats = pool.stats()
    assert crashed <= kills, f"{crashed} jobs failed for {kills} kills"
    assert (stats.submitted, stats.failed, stats.succeeded) == (total, crashed, total - crashed)
    return total, crashed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--file-lock", action="store_true", help="use the portable lock")
    options = parser.parse_args()
    mpqueue.Pool.__name__  # noqa: B018 (loads the package)
    mpqueue._channel.lock.ROBUST = not options.file_lock
    me = psutil.Process()
    before = me.num_fds(), threading.active_count(), me.children(), set(os.listdir("/dev/shm"))
    total, crashed = run(options.kills, options.seed)
    assert before == (me.num_fds(), threading.active_count(), me.children(), set(os.listdir("/dev/shm")))
    print(
        f"{options.kills} kills, {total} jobs, {crashed} crashed; none wrong, lost or run twice; nothing left"
    )
