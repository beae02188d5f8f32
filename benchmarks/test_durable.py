"""`JobQueue` with its default settings, beside huey as shipped, each with two workers."""

import contextlib
import itertools
import random
import statistics
import sys
import time

import psutil
import pytest

import mpqueue
from benchmarks.ratios import medians, report, seconds  # noqa: F401
from mpqueue.durable import Outcome
from tests.durable.servers import RedisServer
from tests.durable.support import cached_bytecode, spawn  # noqa: F401
from tests.jobs import notes

# ruff: noqa: F811

huey = pytest.importorskip("huey")
pytestmark = pytest.mark.timeout(900)
each_store = pytest.mark.parametrize("kind", ["sqlite", "redis"])

RUNNER = """
import sys, time
import mpqueue

jobs = mpqueue.JobQueue(sys.argv[1])
jobs.register_many({"nothing": lambda n: None, "now": time.time})
jobs.run(2, until_empty=len(sys.argv) > 2)
"""
HUEY = """
import multiprocessing, sys, time
import huey

location, n, marks = sys.argv[1], int(sys.argv[2]), sys.argv[3]
queue = huey.RedisHuey(url=location) if "://" in location else huey.SqliteHuey(filename=location)

@queue.task()
def nothing(n):
    pass

@queue.task()
def mark():
    with open(marks, "a") as file:
        print(time.time(), queue.pending_count() if file.tell() else n, file=file)

mark()
for each in range(n):
    nothing(each)
mark()
queue.storage.close()
multiprocessing.set_start_method("fork")
queue.create_consumer(workers=2, worker_type="process", periodic=False).run()
"""


@pytest.fixture
def new_store(tmp_path):
    """Makes an empty store of a kind, and gives its location."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(kind):
            if kind == "redis":
                return stack.enter_context(RedisServer(tmp_path)).url
            return str(tmp_path / f"{next(numbers)}.db")

        yield make


def huey_pushes(location, n=4000):
    queue = huey.SqliteHuey(filename=location)
    task = queue.task(name="nothing")(lambda n: None)
    assert queue.storage.sql("PRAGMA synchronous", results=True) == [(2,)]
    taken = seconds(lambda: [task(each) for each in range(n)])
    assert queue.pending_count() == n
    queue.storage.close()
    return n / taken


@pytest.mark.parametrize(("how", "n", "target"), [("push", 4000, 1.3), ("push_many", 40_000, 10)])
def test_pushes(new_store, report, how, n, target):
    def ours():
        with mpqueue.JobQueue(new_store("sqlite")) as jobs:
            task = jobs.register("nothing", lambda n: None)
            if how == "push":
                taken = seconds(lambda: [task.push(each) for each in range(n)])
            else:
                taken = seconds(task.push_many, ((each,) for each in range(n)))
            assert [job.args for job in jobs.list("todo")] == [[each] for each in range(n)]
        return n / taken

    rate, peer = medians(7, ours, lambda: huey_pushes(new_store("sqlite")))
    report(f"{rate:,.0f} jobs/s, huey's single pushes {peer:,.0f}: {rate / peer:.2f}x (target {target}x)")
    assert rate / peer >= target


@each_store
def test_draining_empty_jobs(new_store, spawn, tmp_path, report, kind):
    """Both are timed from the first job to the last, so neither pays for its start."""

    def ours(n=40_000):
        with mpqueue.JobQueue(location := new_store(kind)) as jobs:
            jobs.push_many("nothing", ((each,) for each in range(n)))
            assert spawn(sys.executable, "-c", RUNNER, location, "until empty").wait() == 0
            records = [job._snapshot for job in jobs.list("done")]
        assert [record.attempts for record in records] == [1] * n
        return n / (max(record.ended for record in records) - records[0].started)

    def theirs(n=8000):
        marks = tmp_path / f"marks-{time.time()}"
        consumer = spawn(sys.executable, "-c", HUEY, new_store(kind), str(n), marks)
        while len(notes(marks)) < 2:
            assert consumer.poll() is None
            time.sleep(0.1)
        for process in [*psutil.Process(consumer.pid).children(), consumer]:
            process.kill()
        (first, _), (last, left) = (map(float, line.split()) for line in notes(marks))
        assert left == 0
        return n / (last - first)

    rate, peer = medians(3, ours, theirs)
    report(f"{rate:,.0f} jobs/s, huey {peer:,.0f}: {rate / peer:.2f}x (target 3x)")
    assert rate / peer >= 3


@each_store
def test_a_million_stored_jobs_cost_what_a_thousand_do(new_store, report, kind):
    def push(jobs):
        began = time.perf_counter()
        job = jobs.push("nothing", 0)
        taken = time.perf_counter() - began
        assert jobs.remove(job.id)
        return taken

    def claim(jobs):
        began = time.perf_counter()
        [record] = jobs._store.claim("runner", "default", ["nothing"], 1, 0)
        taken = time.perf_counter() - began
        assert not jobs._store.finish("runner", [Outcome(record.id, "todo")])
        return taken

    def stats(jobs):
        return seconds(jobs.stats)

    with mpqueue.JobQueue(new_store(kind)) as small, mpqueue.JobQueue(new_store(kind)) as large:
        for jobs, n in [(small, 1000), (large, 1_000_000)]:
            jobs.push_many("nothing", ((each,) for each in range(n)))
            jobs._store.renew("runner", "", 3600)
        costs = {
            call.__name__: medians(1000, lambda call=call: call(small), lambda call=call: call(large))
            for call in (push, claim, stats)
        }
        assert (small.stats().todo, large.stats().todo) == (1000, 1_000_000)
    figures = (f"{name} {a * 1e6:.0f} -> {b * 1e6:.0f} µs, {b / a:.2f}x" for name, (a, b) in costs.items())
    report(f"{'; '.join(figures)} (target 1.5x or less)")
    assert all(b / a <= 1.5 for a, b in costs.values())


@each_store
def test_an_idle_runner_is_quiet_and_quick(new_store, spawn, report, kind):
    with mpqueue.JobQueue(location := new_store(kind)) as jobs:
        runner = psutil.Process(spawn(sys.executable, "-c", RUNNER, location).pid)
        jobs.push("now").result(30)
        time.sleep(1)

        def cpu():
            return sum(sum(each.cpu_times()[:2]) for each in [runner, *runner.children(recursive=True)])

        before = cpu()
        time.sleep(10)
        percent = 100 * (cpu() - before) / 10

        delays, chance = [], random.Random(1)
        for _ in range(40):
            time.sleep(chance.uniform(0.05, 0.2))
            pushed = time.time()
            delays.append(1000 * (jobs.push("now").result(30) - pushed))
    report(
        f"from push to start {statistics.median(delays):.1f} ms, at worst {max(delays):.1f} (target 50); "
        f"{percent:.1f}% of a core (target below 1%)"
    )
    assert max(delays) < 50
    assert percent < 1
