"""Has a worker keep the memory that its jobs free, for as long as there is plenty.

glibc hands large freed blocks back to the kernel, so a job on a photo would pay again for each page that it touches.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
from typing import Any

from .._channel.segment import libc
from . import cgroups, footprint

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_LARGEST_BLOCK = 320 << 20
"""It holds 12 megapixels in float64. A larger block is mapped apart, so that a sparse array of zeros stays sparse."""
_LEAST_ROOM = 512 << 20
"""What must be free for each worker."""
_MOST_KEPT = (1 << 31) - 1  # `mallopt` takes an int
_USUAL_BLOCK, _USUAL_KEPT = 32 << 20, 64 << 20
"""The most to which glibc raises those two by itself. It cannot be told to resume that."""
_NEGLIGIBLE = 8 << 20

_ARENA_HEAP = 64 << 20  # the size and alignment of the heaps of all arenas but the main one
_NON_MAIN_ARENA = 4  # a flag in the word before a block
_MOST_ARENAS = 4096
_WORD = 8


class KeptHeap:
    def __init__(self, workers: int, wanted: bool) -> None:
        self._workers, self._allowed = workers, wanted and _is_plain_glibc()
        self._keeps = self._has_kept = False
        if self._allowed:
            self._small = footprint.anonymous(os.getpid()) + _NEGLIGIBLE
            os.register_at_fork(after_in_child=self._stop)  # A job's child would never give anything back.
            self.adapt()

    def adapt(self) -> None:
        """Stop when too little is free, and start when twice as much is."""
        if self._allowed:
            room = _room() // self._workers
            if room < _LEAST_ROOM:
                self._stop()
                self.give_back()  # each time, since jobs fill the holes that kept blocks have left
            elif self._keeps or room >= 2 * _LEAST_ROOM:
                if not self._keeps:
                    self._start()
                # If more than this is free at the end of the heap, glibc gives all of it back, so it is generous.
                libc.mallopt(_M_TRIM_THRESHOLD, min(max(room // 2, _LEAST_ROOM), _MOST_KEPT))

    def has_grown(self) -> bool:
        """Whether there may be something to give back."""
        if not self._has_kept:
            return False
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10  # It is far quicker to get.
        return peak > self._small and footprint.anonymous(os.getpid()) > self._small

    def give_back(self) -> None:
        if self.has_grown():
            libc.malloc_trim(0)

    def _start(self) -> None:
        self._keeps = self._has_kept = True
        with contextlib.suppress(OSError):
            _move_to_main_arena()
        if not libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK):  # Older versions refuse that much.
            libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_BLOCK)

    def _stop(self) -> None:
        if self._keeps:
            self._keeps = False
            libc.mallopt(_M_TRIM_THRESHOLD, _USUAL_KEPT)
            libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_BLOCK)


def _is_plain_glibc() -> bool:
    """Whether `malloc` is that of a 64-bit glibc, and the user has not configured it."""
    if not hasattr(libc, "gnu_get_libc_version") or ctypes.sizeof(ctypes.c_void_p) != _WORD:
        return False
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if "glibc.malloc." in tunables or any(name.startswith("MALLOC_") for name in os.environ):
        return False
    return bytes(libc.malloc) == bytes(ctypes.CDLL("libc.so.6").malloc)


def _room() -> int:
    """The free bytes. They are 0 under a limit on address space, since there kept memory could fail a job."""
    limits = {resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    if limits != {resource.RLIM_INFINITY} or cgroups.read("/proc/sys/vm/overcommit_memory").strip() == "2":
        return 0
    return cgroups.within_limits(cgroups.machine_memory().get("MemAvailable:", 0))


def _move_to_main_arena() -> None:
    """A fork of any other thread than the main one has that thread's arena, which keeps no block of 64 MB or more.

    glibc has no call to leave an arena. But a thread whose pointer to it is null, as a new thread's is, takes the next
    free one, and after a fork the main arena is among those. The pointer lies near `errno`, and the arena just behind
    the start of its first heap. If a version of glibc is laid out otherwise, nothing is found and nothing changes.
    """
    malloc, free, errno = _function("malloc"), _function("free"), _function("__errno_location")()
    nearby = (errno & -_WORD) - 32 * _WORD
    for _ in range(_MOST_ARENAS):
        block = malloc(ctypes.c_size_t(1 << 14))  # It is too large for the thread's cache.
        is_elsewhere = block and ctypes.c_size_t.from_address(block - _WORD).value & _NON_MAIN_ARENA
        arena = _words_at(block & -_ARENA_HEAP, 1)[0] if is_elsewhere else 0
        free(ctypes.c_void_p(block))
        if not 0 < arena % _ARENA_HEAP <= 128 or (variables := _words_at(nearby, 64)).count(arena) != 1:
            return
        ctypes.c_size_t.from_address(nearby + variables.index(arena) * _WORD).value = 0


def _words_at(address: int, count: int) -> list[int]:
    """It reads through the kernel, so that a wrong address is an `OSError` and not a crash."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        return [*memoryview(os.pread(memory.fileno(), count * _WORD, address)).cast("Q")]


def _function(name: str) -> Any:
    function = libc[name]  # Unlike an attribute, this is a new object, which can have a type of its own.
    function.restype = ctypes.c_size_t
    return function
