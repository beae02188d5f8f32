"""A lock between processes that survives the death of its owner.

Both kinds are used like this, which saves a `with` block's two Python calls on the hot path:

    try:
        if code := lock.take():
            lock.wait(code)
        ...
        lock.give()
    except BaseException:
        lock.abandon()
        raise
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache

from .primitives import Mutex
from .segment import LINUX, libc

ROBUST = LINUX
"""Whether the C library has robust mutexes. See also `robust_mutexes_work`."""

_PROCESS_SHARED, _ROBUST, _ERRORCHECK = 1, 1, 2
_TRIES_BEFORE_SLEEP = range(40)
_LONGEST_SLEEP = 0.05
"""No wait is endless: the owner may be stopped, and older kernels can lose the wake-up when an owner dies."""


class Lock:
    take: Callable[[], int]
    """Returns 0 if the lock is now held, else a code for `wait`."""
    give: Callable[[], object]
    on_stall: Callable[[float], object] = float
    """Called now and then during a long wait, with the seconds that it has lasted."""

    def wait(self, code: int) -> None:
        """Finish what `take` began."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Let go after an exception that may have come at any point, also before `take` or after `give`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For threads that no signal handler can interrupt."""
        try:
            if code := self.take():
                self.wait(code)
            yield
        finally:
            self.abandon()


class RobustMutex(Lock):
    """A robust, process-shared pthread mutex in the first 64 bytes of `memory`."""

    def __init__(self, memory: mmap.mmap, *, create: bool) -> None:
        self._memory = memory  # the address below is valid for as long as this lives
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._mutex = ctypes.byref(ctypes.c_char.from_address(address))
        quick = Mutex(address)
        self.take, self.give = quick.take, quick.give
        if create:
            _check(_initialize(self._mutex))

    def wait(self, code: int) -> None:
        for _ in _TRIES_BEFORE_SLEEP:
            if code != errno.EBUSY:
                break
            code = self.take()
        sleeps = 0
        while code in (errno.EBUSY, errno.ETIMEDOUT):
            if sleeps:
                self.on_stall(sleeps * _LONGEST_SLEEP)
            deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(_LONGEST_SLEEP * 1e9), 10**9))
            code, sleeps = libc.pthread_mutex_timedlock(self._mutex, deadline), sleeps + 1
        if code == errno.EOWNERDEAD:
            libc.pthread_mutex_consistent(self._mutex)  # the ring is whole after any store: see ring.py
        elif code != errno.EDEADLK:  # this thread still holds it from an interrupted call
            _check(code)

    def abandon(self) -> None:
        # Unlocking between EOWNERDEAD and this call would ruin the mutex. Both calls fail harmlessly if
        # they are not needed.
        libc.pthread_mutex_consistent(self._mutex)
        self.give()


class FileLock(Lock):
    """A POSIX record lock. Unlike `flock`, it belongs to the process, so all can share one descriptor."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._threads = threading.RLock()
        self.take = lambda: errno.EBUSY
        self.give = self.abandon

    def wait(self, code: int) -> None:
        self._threads.acquire()
        waited = 0.0
        while True:  # a record lock has no timed wait
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(pause := min(waited / 2 + 5e-6, _LONGEST_SLEEP))
            if (waited := waited + pause) > _LONGEST_SLEEP:
                self.on_stall(waited)

    def abandon(self) -> None:
        while self._threads._is_owned():  # type: ignore[attr-defined]  # noqa: SLF001
            fcntl.lockf(self._fd, fcntl.LOCK_UN)
            self._threads.release()


@cache
def robust_mutexes_work() -> bool:
    """Let a thread end while it holds one, and see whether the next owner is told.

    Under QEMU's user emulation the kernel never learns who holds them. glibc still makes them, and a dead
    worker would keep the lock for ever.
    """
    mutex, thread = (ctypes.c_int64 * 8)(), ctypes.c_void_p()
    if _initialize(mutex) or libc.pthread_create(ctypes.byref(thread), None, libc.pthread_mutex_lock, mutex):
        return False
    libc.pthread_join(thread, None)
    told: bool = libc.pthread_mutex_trylock(mutex) == errno.EOWNERDEAD
    libc.pthread_mutex_unlock(mutex)
    return told


def _initialize(mutex: object) -> int:
    """Make a robust mutex at that address. Returns 0, or an error's number."""
    attributes = ctypes.create_string_buffer(64)
    return int(
        libc.pthread_mutexattr_init(attributes)
        or libc.pthread_mutexattr_setpshared(attributes, _PROCESS_SHARED)
        or libc.pthread_mutexattr_setrobust(attributes, _ROBUST)
        or libc.pthread_mutexattr_settype(attributes, _ERRORCHECK)
        or libc.pthread_mutex_init(mutex, attributes)
    )


def _check(code: int) -> None:
    if code:
        raise OSError(code, f"the pool's lock failed: {os.strerror(code)}")
