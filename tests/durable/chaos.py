"""Four runners and two pushers under random kills, a frozen runner and, for Redis, a crash of the server.

    python -m tests.durable.chaos [--jobs 100000] [--seed 1]

It holds if every pushed job ends `done` with its own result, and no job starts again unless the runner or
worker that had it was hit.
"""

import argparse
import collections
import contextlib
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mpqueue
from mpqueue.durable.liveness import About
from tests.durable.servers import RedisServer
from tests.jobs import eventually

LEASE = 2
LAPSE_GRACE = 4
"""Far longer than the real one, so that a runner which the machine holds up is not taken for one that was hit."""

RUNNER = f"""
import os, sys, time
import mpqueue.durable.liveness

mpqueue.durable.liveness.LAPSE_GRACE = {LAPSE_GRACE}
jobs = mpqueue.JobQueue(sys.argv[1], lease={LEASE}, backoff=0.01)
runner, log = os.getpid(), os.open("starts", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

@jobs.task
def square(n):
    os.write(log, b"%d %d %d %f\\n" % (n, runner, os.getpid(), time.monotonic()))
    time.sleep(0.02 if n % 100 == 0 else 0)
    return n * n

jobs.run(2)
"""
PUSHER = """
import sys, time
import mpqueue

jobs = mpqueue.JobQueue(sys.argv[1])
numbers, seconds = range(*map(int, sys.argv[2:5])), float(sys.argv[5])
began = time.monotonic()
for count, n in enumerate(numbers):
    time.sleep(max(0, began + seconds * count / len(numbers) - time.monotonic()))
    while True:
        try:
            # Odd jobs fall due together, twice a second, so that kills also meet runners with large batches.
            jobs.options(id=n, delay=n % 2 * (-time.time() % 0.5)).push("square", n)
            break
        except mpqueue.DuplicateJob:  # the server took it and went down before it could say so
            break
        except mpqueue.StoreError:
            time.sleep(0.05)
"""


class Storm:
    def __init__(self, stack, folder, location, seed):
        self.stack, self.folder, self.location = stack, folder, location
        self.random = random.Random(seed)
        self.jobs = stack.enter_context(mpqueue.JobQueue(location))
        self.errors = stack.enter_context((folder / "errors").open("a"))
        self.runners = [self.start(RUNNER) for _ in range(4)]
        self.hits = {}
        """For each PID, when it was first hit."""
        self.tally = collections.Counter()

    def start(self, script, *arguments):
        command = [sys.executable, "-c", script, self.location, *map(str, arguments)]
        process = self.stack.enter_context(subprocess.Popen(command, cwd=self.folder, stderr=self.errors))
        self.stack.callback(process.kill)
        return process

    def workers(self):
        """The workers of each runner that is at work."""
        assert all(runner.poll() is None for runner in self.runners), (self.folder / "errors").read_text()
        families = ([pid for pid, _ in About.of(lease).processes] for lease in self.jobs._store.leases())
        ours = {runner.pid for runner in self.runners}
        return {runner: workers for runner, *workers in families if runner in ours and workers}

    def hit(self, pid, number, what):
        self.hits.setdefault(pid, time.monotonic())
        os.kill(pid, number)
        self.tally[what] += 1

    def can_lose_a_runner(self):
        """A job rightly fails at its third runner's death, so the storm waits until none is that close."""
        alive = {
            lease.runner
            for lease in self.jobs._store.leases()
            if About.of(lease).processes[0][0] not in self.hits
        }
        for state in "running", "todo", "retry", "running":  # jobs move on while they are listed
            for job in self.jobs.list(state):
                record = job._snapshot
                if record.deaths + (state == "running" and record.runner not in alive) >= 2:
                    return False
        return True

    def kill_something(self, spare=None):
        targets = sorted(item for item in self.workers().items() if item[0] != spare)
        if not targets:
            return
        pid, workers = self.random.choice(targets)
        if self.random.random() < 0.6 or not self.can_lose_a_runner():
            worker = self.random.choice(workers)
            with contextlib.suppress(ProcessLookupError):
                if worker not in self.hits:
                    self.hit(worker, signal.SIGKILL, "workers killed")
        else:
            self.hit(pid, signal.SIGKILL, "runners killed")
            self.runners = [self.start(RUNNER) if runner.pid == pid else runner for runner in self.runners]

    def rage(self, seconds, spare=None):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(self.random.uniform(0.1, min(0.5, seconds)))
            self.kill_something(spare)

    def freeze_a_runner(self):
        pids = sorted(eventually(self.workers))
        eventually(self.can_lose_a_runner)
        self.hit(pid := self.random.choice(pids), signal.SIGSTOP, "runners frozen")
        self.rage(LEASE + LAPSE_GRACE + 1.5, spare=pid)
        os.kill(pid, signal.SIGCONT)

    def restart(self, server):
        eventually(self.can_lose_a_runner)
        server.kill()
        time.sleep(LEASE + 0.5)
        server.start()
        self.tally["server restarts"] += 1
        eventually(lambda: self.jobs.health().ok)

    def settle(self, total):
        seen, since = None, time.monotonic()
        while (stats := self.jobs.stats()).done + stats.fail < total:
            if stats != seen:
                seen, since = stats, time.monotonic()
            assert time.monotonic() - since < 30, f"the queue is stuck at {stats}"
            time.sleep(0.1)

    def judge(self, total):
        jobs = {int(job.id): job._snapshot for job in self.jobs.list()}
        assert sorted(jobs) == list(range(total)), self.jobs.stats()
        assert not [job for n, job in jobs.items() if (job.state, job.result) != ("done", str(n * n))]
        starts = collections.defaultdict(list)
        for line in (self.folder / "starts").read_text().splitlines():
            n, runner, worker, moment = line.split()
            starts[int(n)].append((int(runner), int(worker), float(moment)))
        assert len(starts) == total
        for n, each in starts.items():
            last = max(moment for _, _, moment in each)
            unharmed = [
                runner
                for runner, worker, _ in each
                if min(self.hits.get(runner, math.inf), self.hits.get(worker, math.inf)) > last
            ]
            assert len(unharmed) <= 1, f"job {n} started again before anything was hit: {each}"
            assert len(each) <= 1 + jobs[n].deaths + jobs[n].failures, (
                f"job {n} ran again for no cause: {each}"
            )
        errors = (self.folder / "errors").read_text()
        assert "Traceback" not in errors and "is locked" not in errors, errors
        return {"jobs": total, **self.tally, "jobs that ran again": sum(len(s) > 1 for s in starts.values())}


def prove(kind, folder, total, seed, outages=True):
    """Return what was done to the queue, or raise `AssertionError`.

    `outages` adds the frozen runner and the server's crash, each of which has to outlast a lease.
    """
    with contextlib.ExitStack() as stack:
        server = None
        if kind == "redis":
            server = stack.enter_context(
                RedisServer(folder, "--appendonly", "yes", "--appendfsync", "always")
            )
        storm = Storm(stack, folder, server.url if server else str(folder / "jobs.db"), seed)
        calm = max(1.5, total / 4000)
        seconds = 2 * calm + LEASE + LAPSE_GRACE + 2 if outages else 1
        pushers = [storm.start(PUSHER, half, total, 2, seconds) for half in (0, 1)]
        while not (storm.tally["runners killed"] and storm.tally["workers killed"]):
            storm.rage(0.2)
        if outages:
            storm.rage(calm)
            storm.freeze_a_runner()
            if server:
                storm.restart(server)
            storm.rage(calm)
        while any(pusher.poll() is None for pusher in pushers):
            storm.rage(0.5 if outages else 0.2)
        assert [pusher.returncode for pusher in pushers] == [0, 0]
        storm.settle(total)
        return storm.judge(total)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--store", choices=["sqlite", "redis"], action="append")
    arguments = parser.parse_args()
    for kind in arguments.store or ["sqlite", "redis"]:
        with tempfile.TemporaryDirectory() as folder:
            report = prove(kind, Path(folder), arguments.jobs, arguments.seed)
        print(f"{kind}: holds with", ", ".join(f"{n:,} {what}" for what, n in report.items()))
