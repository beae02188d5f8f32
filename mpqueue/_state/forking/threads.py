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
    deadline, calm = time.monotonic() + PATIENCE, 0
    while LINUX and calm < 2:  # One thread may wake another while they are looked at.
        me = threading.current_thread()
        busy = [each.name for each in threading.enumerate() if each is not me and _is_awake(each.native_id)]
        calm = 0 if busy else calm + 1
        if busy and time.monotonic() > deadline:
            return busy[0]
        if busy:
            libc_with_gil.usleep(100)
    return None


def _is_awake(task: int | None) -> bool:
    if (fd := libc_with_gil.open(f"/proc/self/task/{task}/stat".encode(), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return False
    libc_with_gil.read(fd, status := ctypes.create_string_buffer(64), ctypes.c_size_t(63))
    libc_with_gil.close(fd)
    return status.value.rpartition(b") ")[2][:1] in (b"R", b"D")


def users_threads() -> list[threading.Thread]:
    """The other threads of Python's, apart from mpqueue's own."""
    return [
        thread
        for thread in threading.enumerate()
        if thread.ident != threading.get_ident()
        and not isinstance(thread, threading._DummyThread)  # it stays listed after its end  # noqa: SLF001
        and not type(thread).__module__.startswith("mpqueue.")
    ]
