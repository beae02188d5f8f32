"""Random SIGKILLs of workers, the template and its spare, under a mixed load and under restarts.

The long run: `python -m tests.chaos --kills 10000`.
"""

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
import warnings
import zlib

import psutil

import mpqueue
from tests import jobs

SIZES = [0] * 12 + [300, 600, 5000, 70_000, 1_000_000]
PATIENCE = 60
WORKERS = 3


def work(log, name, data):
    jobs.note(log, name)
    if zlib.crc32(name.encode()) % 4001 == 0:
        time.sleep(0.1)  # overruns its batch
    return name, data[::-1]


def client(pool, folder, seed, stop):
    """Returns how many jobs it ran, how many of them crashed, and how many runs were repeats."""
    chance, total, crashed, repeats = random.Random(seed), 0, 0, 0
    for round in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
        log, way = f"{folder}/{seed}-{round}", chance.choice(["submit", "map", "iterator", "retries"])
        sizes = chance.choice([SIZES, [0]])
        names = [f"{seed}.{round}.{n}" for n in range(chance.randint(1, 100 if sizes is SIZES else 1500))]
        payloads = [
            chance.randbytes(min(size, 100)) * (size // 100) for size in chance.choices(sizes, k=len(names))
        ]
        if way == "submit":
            futures = [pool.submit(work, log, *call) for call in zip(names, payloads, strict=True)]
            outcomes = [future.exception(PATIENCE) or future.result() for future in futures]
        elif way == "retries":
            view = pool.options(retries=1000, backoff=0, time_limit=PATIENCE, id=lambda item: item[0])
            pace = {"chunksize": chance.choice([None, 1, 7]), "timeout": PATIENCE}
            outcomes = list(view.map(functools.partial(work, log), names, payloads, **pace))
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
                assert runs[name] == 1 or (runs[name] and way == "retries"), f"{name} ran {runs[name]} times"
                repeats += runs[name] - 1
        total += len(names)
        with contextlib.suppress(FileNotFoundError):
            os.remove(log)
    return total, crashed, repeats


def kill_one(pool, chance):
    """Returns how many workers die of it. Nothing else ends processes, so no pid is stale."""
    workers = [each.pid for each in pool.workers()]
    if chance.random() > 0.1:
        os.kill(chance.choice(workers), signal.SIGKILL)
        return 1
    template = psutil.Process(workers[0]).parent()
    [spare] = jobs.eventually(lambda: [each for each in template.children() if each.pid not in workers])
    if chance.random() > 0.5:
        template.kill()
        return WORKERS
    spare.kill()
    jobs.eventually(lambda: not spare.is_running())
    return 0


def run(kills, seed, context=None, pause=0.008, *, listen=False):
    """Returns the numbers of jobs and of crashed ones."""
    chance, stop, deaths, told = random.Random(seed), threading.Event(), 0, collections.Counter()
    listener = (lambda event: told.update([event.kind])) if listen else None
    with (
        tempfile.TemporaryDirectory() as folder,
        mpqueue.Pool(WORKERS, context, slots=64, on_event=listener) as pool,
        cf.ThreadPoolExecutor(4) as threads,
    ):
        clients = [threads.submit(client, pool, folder, seed * 10 + n, stop) for n in range(4)]
        try:
            for _ in range(kills):
                if any(each.done() for each in clients):
                    break
                time.sleep(chance.uniform(0, 2 * pause))
                deaths += kill_one(pool, chance)
                jobs.eventually(lambda: pool.stats().restarts == deaths)  # noqa: B023
        finally:
            stop.set()
        total, crashed, repeats = map(sum, zip(*(each.result() for each in clients), strict=True))
    stats = pool.stats()
    assert crashed <= deaths, f"{crashed} jobs failed for {deaths} deaths"
    assert repeats <= stats.retried, f"{repeats} repeats for {stats.retried} retries"
    assert (stats.submitted, stats.failed, stats.succeeded) == (total, crashed, total - crashed)
    if listen:
        counts = [told[kind] for kind in ("submitted", "started", "retrying", "failed", "succeeded")]
        assert counts == [total, total + stats.retried, stats.retried, crashed, total - crashed], told
    return total, crashed


class Rate:
    """Its hook makes an edit of it call for new workers, yet a copy is right too."""

    def __getstate__(self):
        return vars(self)


RATES = [Rate()]


def rate(_=None):
    return RATES[0].value


def follow(pool, chance, counts, pace):
    """Edit, and check that jobs see it, until the pool is closed. SIGALRM stands in for Ctrl-C."""
    while True:
        RATES[0].value = expected = chance.random()
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 5 * pace))
                got = [pool.submit(rate).result(PATIENCE), *pool.map(rate, range(3), timeout=PATIENCE)]
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert got == [expected] * 4, f"{got} is not {expected}"
            counts["right"] += 1
        except KeyboardInterrupt:
            counts["interrupted"] += 1
        except (mpqueue.WorkerCrashed, mpqueue.JobKilled, cf.CancelledError):
            counts["failed"] += 1
            time.sleep(pace)  # A pool that has lost its template and the spare fails every job at once.
        except RuntimeError as error:
            assert "after shutdown" in str(error), error
            return


def disturb(pool, chance, kills, pace):
    for _ in range(kills):
        time.sleep(chance.uniform(0, 5 * pace))
        with contextlib.suppress(psutil.Error, IndexError):  # psutil makes sure that the pid is not stale
            chance.choice(psutil.Process().children(recursive=True)).kill()
    chance.choice([pool.shutdown, functools.partial(pool.stop, 0)])()


def run_restarts(kills, seed):
    """Kills, Ctrl-C and shutdown meet a pool that restarts for almost every job. Returns what happened how often."""
    chance, counts = random.Random(seed), collections.Counter()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(kills // 5):
            with warnings.catch_warnings(), cf.ThreadPoolExecutor(1) as thread, mpqueue.Pool(2) as pool:
                warnings.simplefilter("ignore", RuntimeWarning)
                began = time.monotonic()
                pool.submit(int).result()
                pace = time.monotonic() - began  # about that of a restart, however loaded the machine is
                disturbed = thread.submit(disturb, pool, random.Random(chance.random()), 5, pace)
                follow(pool, chance, counts, pace)
                disturbed.result()
            counts["restarts"] += pool.stats().restarts
    finally:
        signal.signal(signal.SIGALRM, handler)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--file-lock", action="store_true", help="use the portable lock")
    parser.add_argument("--listen", action="store_true", help="add a listener, and check its events")
    options = parser.parse_args()
    mpqueue.Pool.__name__  # noqa: B018 (loads the package)
    mpqueue._channel.lock.ROBUST = not options.file_lock
    me = psutil.Process()
    before = me.num_fds(), threading.active_count(), me.children(), set(os.listdir("/dev/shm"))
    total, crashed = run(options.kills, options.seed, listen=options.listen)
    print(dict(run_restarts(options.kills // 5, options.seed)))
    assert before == (me.num_fds(), threading.active_count(), me.children(), set(os.listdir("/dev/shm")))
    print(
        f"{options.kills} kills, {total} jobs, {crashed} crashed; none wrong, lost or run too often; nothing left"
    )
