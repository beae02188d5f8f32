"""Checks around every test that nothing is left behind."""

import gc
import os
import threading
import time

import psutil
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
    deadline = time.monotonic() + 3
    while (left := belongings() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not left
