"""Jobs for the programs of `test_kept_memory.py`."""

import os
import time
from pathlib import Path

import psutil

from mpqueue._worker import cgroups

_read = cgroups.read

MB = 1 << 20
BLOCK = 100 * MB  # glibc by itself keeps no block this large, and a thread's arena cannot


def resident(pid=None):
    return psutil.Process(pid).memory_info().rss


def keeps(size=BLOCK):
    """Whether a block stays resident after it has been freed."""
    block = b"x" * size
    with_block = resident()
    del block
    return with_block - resident() < size / 2


def fill(_=None):
    """The worker's pid, and a size that it is below once it has given the block back."""
    assert keeps()
    return os.getpid(), resident() - BLOCK / 2


def await_shrinking(pid, size):
    deadline = time.monotonic() + 10
    while resident(pid) > size:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def fake_system(path, text):
    """Replaces a file of the system. Once it has been called, later calls also reach the workers that are running."""
    (file := Path(f"system{path}")).parent.mkdir(parents=True, exist_ok=True)
    file.with_suffix(".new").write_text(text)
    file.with_suffix(".new").replace(file)
    cgroups.read = lambda path: _read(f"system{path}") or _read(path)


def fake_free_memory(megabytes):
    fake_system("/proc/meminfo", f"MemAvailable: {megabytes << 10} kB\n")
