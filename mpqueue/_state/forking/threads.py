"""The caller's threads, which a fork leaves behind."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator

from ..._channel.segment import LINUX, libc_with_gil

_TURN = 0.1  # seconds for which other threads wait for the GIL before they demand it
PATIENCE = 1.0
_PATIENCE_IF_STARVED = 5.0
"""A thread that is awake but gets no CPU time is most likely waiting for a core, and not in a long call."""


def other_threads() -> list[str]:
    """The names of all threads but this one and mpqueue's own, with those that libraries started in C."""
    names = {thread.native_id: thread.name for thread in users_threads()}
    known = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    with contextlib.suppress(FileNotFoundError):  # only Linux lists them
        for task in set(map(int, os.listdir("/proc/self/task"))) - known:
            with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm", "rb") as name:
                names[task] = name.read().decode(errors="replace").strip()
    return list(names.values())


@contextlib.contextmanager
def others_held_up() -> Iterator[None]:
    """No other thread runs Python code in this block, unless it blocks or takes long."""
    interval = sys.getswitchinterval()
    try:
        sys.setswitchinterval(max(interval, _TURN))
        time.sleep(0)  # A thread that is waiting already would keep to the old interval.
        yield
    finally:
        sys.setswitchinterval(interval)


def await_sleep() -> str | None:
    """Wait until no other thread is inside a native call, and return the name of one that stays so.

    A fork beside a thread in BLAS hangs, and one beside SQLite inherits its locks. Call this within `others_held_up`,
    and fork at once. It never lets go of the GIL, so a thread that comes back from its call falls asleep.
    """
    began, calm = time.monotonic(), 0
    first_ticks: dict[int | None, int] = {}
    while LINUX and calm < 2:  # One thread may wake another while they are looked at.
        me, waited = threading.current_thread(), time.monotonic() - began
        calm += 1
        for thread in threading.enumerate():
            if thread is not me and (ticks := _ticks_if_awake(thread.native_id)) is not None:
                calm, has_run = 0, ticks > first_ticks.setdefault(thread.native_id, ticks) + 1
                if waited > (PATIENCE if has_run else _PATIENCE_IF_STARVED):
                    return thread.name
        if not calm:
            libc_with_gil.usleep(100)
    return None


def _ticks_if_awake(task: int | None) -> int | None:
    """The CPU time that a thread has had, or `None` if it is asleep or gone."""
    if (fd := libc_with_gil.open(f"/proc/self/task/{task}/stat".encode(), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return None
    libc_with_gil.read(fd, status := ctypes.create_string_buffer(512), ctypes.c_size_t(511))
    libc_with_gil.close(fd)
    fields = status.value.rpartition(b") ")[2].split()
    return sum(map(int, fields[11:13])) if fields and fields[0] in (b"R", b"D") else None


def users_threads() -> list[threading.Thread]:
    """The other threads of Python's, apart from mpqueue's own."""
    return [
        thread
        for thread in threading.enumerate()
        if thread.ident != threading.get_ident()
        and not isinstance(thread, threading._DummyThread)  # it stays listed after its end  # noqa: SLF001
        and not type(thread).__module__.startswith("mpqueue.")
    ]
