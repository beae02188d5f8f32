"""How much memory a worker and its programs have of their own, which is what their end would free.

Shared arrays, mapped files and the pages that a worker still shares with the template do not count.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._channel.segment import LINUX, libc
from . import tree

if TYPE_CHECKING:
    from psutil import Process

_AREA = rb"(?s)\nPrivate_Dirty: +(\d+) kB.*?\nAnonymous: +(\d+) kB"
_PHYS_FOOTPRINT = 9


def past(worker: int, limit: int) -> int | None:
    """The worker's footprint, if that is past the limit."""
    if LINUX and sum(map(anonymous, _family(worker))) <= limit:  # which takes no walk through their pages
        return None
    return size if (size := of(worker)) > limit else None


def of(worker: int) -> int:
    if not (LINUX and _tells_what_is_shared()):
        return sum(map(_beyond_parent, _family(worker)))
    own, *programs = map(_private, _family(worker))
    # What a job shares with its own forks is private to none of them, but it is more than the template has.
    return max(own, anonymous(worker) - anonymous(_parent(worker))) + sum(programs)


def _family(pid: int) -> Iterator[int]:
    yield pid
    for child in tree.children(pid):
        # Until its `exec`, a child of `vfork` is in its parent's memory, which must not count twice.
        if not LINUX or _read(child, "statm") != _read(pid, "statm"):
            yield from _family(child)


def anonymous(pid: int) -> int:
    """The resident bytes that belong to no file and no shared memory, whichever processes have them too."""
    _, resident, of_files, *_ = _read(pid, "statm").split() or b"0 0 0".split()
    return (int(resident) - int(of_files)) * mmap.PAGESIZE


def _private(pid: int) -> int:
    """The anonymous bytes that no other process has. Linux gives each of the two figures, for each mapped area."""
    return 1024 * sum(min(map(int, area)) for area in re.findall(_AREA, _read(pid, "smaps")))


def _parent(pid: int) -> int:
    with contextlib.suppress(OSError, IndexError):  # it has ended
        return int(tree.stat_of(pid)[1])
    return 0


def _read(pid: int, name: str) -> bytes:
    """It is empty if the process has ended, or is another user's."""
    try:
        return tree.read_proc(pid, name)
    except OSError:
        return b""


@functools.cache
def _tells_what_is_shared() -> bool:
    """gVisor calls every page private, and counts none as a file's."""
    return _read(os.getpid(), "statm").split()[2:3] != [b"0"]


def _beyond_parent(pid: int) -> int:
    """An estimate for other kernels: what the process has allocated, less its parent's if it is a fork."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        parent = process.parent()
        is_fork = parent and (
            _read(pid, "auxv") == _read(parent.pid, "auxv")
            if LINUX
            else process.cmdline() == parent.cmdline()
        )
        return max(0, _allocated(process) - (_allocated(parent) if parent and is_fork else 0))
    return 0


def _allocated(process: Process) -> int:
    if LINUX:
        return 1024 * sum(int(size) for _, size in re.findall(_AREA, _read(process.pid, "smaps")))
    # On macOS, only root may ask psutil for more than the resident size, which includes shared memory.
    usage = (ctypes.c_uint64 * 12)()  # `rusage_info_v0`
    if hasattr(libc, "proc_pid_rusage") and not libc.proc_pid_rusage(process.pid, 0, usage):
        return int(usage[_PHYS_FOOTPRINT])
    sizes = process.memory_info()
    return int(sizes.rss - getattr(sizes, "shared", 0))
