"""Workloads that grow one thing: the backlog, the payload, or the competition for cores."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from mpqueue._cli.bench import jobs
from mpqueue._cli.bench.subjects import WORKERS
from mpqueue._cli.bench.timing import Sample, expect, median_time
from mpqueue._cli.bench.workloads import warm


def wait_at(gate):
    while os.path.exists(gate):
        time.sleep(0.0001)


@contextmanager
def workers_held(pool):
    """Every job submitted in this block waits."""
    (gate := Path("gate")).touch()
    holders = [pool.submit(wait_at, gate) for _ in range(WORKERS)]
    try:
        yield
    finally:
        gate.unlink()
    for holder in holders:
        holder.result()


def backlog(subject, effort, waiting):
    """Submit jobs while the workers are held, then let them run and read the results."""

    def batch():
        with workers_held(opened.pool):
            futures = [opened.pool.submit(jobs.echo, item) for item in range(waiting)]
        return [future.result() for future in futures]

    with warm(subject) as opened:
        seconds = median_time(batch, expect(list(range(waiting))), effort.seconds) / waiting
    return Sample(seconds * 1e6, seconds)


def backlog_memory(subject, effort):
    """Bytes for each of a million waiting jobs, in the caller and its children, with every future kept."""
    waiting = effort.size(1_000_000)
    with warm(subject) as opened, workers_held(opened.pool):
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        before, start = sum(process.memory_info().rss for process in family), time.perf_counter()
        futures = [opened.pool.submit(jobs.echo, item) for item in range(waiting)]
        seconds = time.perf_counter() - start
        growth = sum(process.memory_info().rss for process in family) - before
        for future in futures[1000:]:
            future.cancel()
    expect(list(range(1000)))([future.result() for future in futures[:1000]])
    return Sample(growth / waiting, seconds / waiting)


def payload(subject, effort, size):
    """The round trip of a job that returns its argument."""
    items = [(bytes(range(251)) * (size // 251 + 1))[:size]] * max(min(effort.size(500), 2**24 // size), 1)
    with warm(subject) as pool:
        expect(items[:1])(pool.call_each(jobs.echo, items[:1]))
        seconds = median_time(lambda: pool.call_each(jobs.echo, items), expect(items), effort.seconds)
    return Sample(seconds / len(items) * 1e6, seconds / len(items))


def on_busy_cores(subject, effort, workload):
    # Each hog ends by itself if this process dies.
    hog = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with ExitStack() as stack:
        for _ in range(os.cpu_count()):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", hog], stdout=subprocess.PIPE)
            )
            stack.callback(process.kill)
            process.stdout.readline()
        return workload(subject, effort)
