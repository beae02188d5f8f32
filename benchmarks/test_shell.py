"""The shell commands, start-up included, beside xargs, GNU parallel and a bare interpreter."""

import itertools
import os
import subprocess
import sys
import sysconfig

import pytest

import mpqueue
from benchmarks.ratios import medians, report, seconds  # noqa: F401
from tests.durable.servers import require
from tests.durable.support import cached_bytecode  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.timeout(900)

MPQUEUE = os.path.join(sysconfig.get_path("scripts"), "mpqueue")
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def call(*command, n=0):
    """Run a command with `n` lines on its stdin."""
    lines = "".join(f"photos/{each}.jpg\n" for each in range(n))
    return subprocess.run(command, input=lines, text=True, check=True, capture_output=True).stdout


def stats(store):
    with mpqueue.JobQueue(store) as jobs:
        return jobs.stats()


def test_map_of_jobs_that_do_nothing(report):
    n = 10_000
    assert call(MPQUEUE, "map", "-k", "-j2", "echo", n=1000) == call("cat", n=1000)
    rate, xargs = medians(
        5,
        lambda: n / seconds(call, MPQUEUE, "map", "-j2", "true", n=n),
        lambda: n / seconds(call, "xargs", "-P2", "-n1", "true", n=n),
    )
    report(f"{rate:,.0f} jobs/s; xargs {xargs:,.0f}: {rate / xargs:.2f}x (target 0.8x)")
    assert rate / xargs >= 0.8


def test_run_of_jobs_that_do_nothing(tmp_path, report, monkeypatch):
    require("parallel")
    monkeypatch.setenv("PARALLEL_HOME", str(tmp_path))
    stores, n = (tmp_path / f"{each}.db" for each in itertools.count()), 4000

    def ours():
        call(MPQUEUE, "--store", store := next(stores), "push", "--from", "-", n=n)
        taken = seconds(call, MPQUEUE, "--store", store, "run", "--nowait", "-j", "2", "true")
        assert stats(store).done == n
        return n / taken

    rate, xargs, parallel = medians(
        5,
        ours,
        lambda: n / seconds(call, "xargs", "-P2", "-n1", "true", n=n),
        lambda: 1000 / seconds(call, "parallel", "--will-cite", "-j2", "true", n=1000),
    )
    report(
        f"{rate:,.0f} jobs/s; GNU parallel {parallel:,.0f}: {rate / parallel:.2f}x (target 4x); "
        f"xargs {xargs:,.0f}: {rate / xargs:.2f}x (target 0.6x)"
    )
    assert rate / parallel >= 4
    assert rate / xargs >= 0.6


def test_push_from_takes_a_million_lines_in_flat_memory(tmp_path, report):
    def megabytes(n):
        store = tmp_path / f"{n}.db"
        peak = call(sys.executable, "-c", PEAK_MEMORY, MPQUEUE, "--store", store, "push", "--from", "-", n=n)
        assert stats(store).todo == n
        return int(peak) / 1024

    call(MPQUEUE, "--store", tmp_path / "warm.db", "push", "a")  # compiling takes memory too
    few, peaks = megabytes(50_000), []
    taken = seconds(lambda: peaks.append(megabytes(1_000_000)))
    report(f"{peaks[0]:.0f} MB and {taken:.1f} s for a million lines; {few:.0f} MB for 50,000")
    assert peaks[0] <= 1.2 * few


def test_one_push(tmp_path, report):
    store, numbers = tmp_path / "jobs.db", itertools.count()
    push, bare = medians(
        41,
        lambda: seconds(call, MPQUEUE, "--store", store, "push", str(next(numbers))),
        lambda: seconds(call, sys.executable, "-c", "pass"),
    )
    report(f"{push * 1000:.0f} ms, python -c pass {bare * 1000:.1f}: {push / bare:.1f}x (target 8x or less)")
    assert stats(store).todo == 41
    assert push / bare <= 8
