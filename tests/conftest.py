"""Checks around every test that nothing is left behind."""

import compileall
import contextlib
import gc
import os
import signal
import sqlite3  # noqa: F401 (in conda's Python, it cannot be loaded after a wheel has loaded an older libstdc++)
import threading
import time

import psutil
import pytest
from hypothesis import HealthCheck, settings

import mpqueue
from tests.jobs import Gate
from tests.programs import EXHAUSTIVE, PLATFORMS, ROOT, Platform, Programs

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts background commands with SIGINT ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Under PYTHONDONTWRITEBYTECODE, hundreds of programs would each compile the package, which takes longer than most run.
compileall.compile_dir(ROOT / "mpqueue", quiet=2)


def belongings():
    """The processes, threads, descriptors and segments of this process."""
    me = psutil.Process()
    found = {f"process {child.pid}" for child in me.children(recursive=True)}
    found |= {f"thread {thread.name}" for thread in threading.enumerate()}
    found |= {f"segment {name}" for name in os.listdir("/dev/shm") if name.startswith(f"mpq-{me.pid}-")}
    for fd in os.listdir("/proc/self/fd"):
        try:
            found.add(f"descriptor {fd} {os.readlink(f'/proc/self/fd/{fd}')}")
        except FileNotFoundError:  # the listing's own
            continue
    return found


@pytest.fixture(autouse=True)
def nothing_left_behind():
    before = belongings()
    yield
    deadline = time.monotonic() + 20
    while (left := belongings() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not left


@pytest.fixture(params=PLATFORMS if EXHAUSTIVE else PLATFORMS[:1])
def platform(request, monkeypatch):
    """Linux's lock and template, and the portable ones. See also `on_both_platforms`."""
    chosen = Platform(request.param.startswith("mutex"), request.param.endswith("fork"))
    monkeypatch.setattr("mpqueue._channel.lock.ROBUST", chosen.robust)
    return chosen


@pytest.fixture
def make_pool(platform):
    """Makes pools, of two workers unless told otherwise, and stops them after the test."""
    with contextlib.ExitStack() as pools:

        def make(workers=2, **settings):
            pool = mpqueue.Pool(workers, platform.context, **settings)
            pools.callback(pool.stop, 0)
            return pool

        yield make


@pytest.fixture
def pool(make_pool):
    return make_pool()


@pytest.fixture
def programs(platform, tmp_path):
    """Runs programs as a user would, and checks that they leave no process behind."""
    runner = Programs(platform, tmp_path)
    yield runner
    runner.check_and_clean_up()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")
