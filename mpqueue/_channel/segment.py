"""Memory and disk that processes share by descriptor.

Nothing here keeps a name, so nothing can be opened by another user or outlive the last process that holds it.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import sys
import tempfile
import types
import weakref
from multiprocessing import shared_memory
from typing import Any

LINUX = sys.platform == "linux"

_LONGEST_FILE = 3 << 42  # ext4 allows a little less than 4 << 42
_PUNCH_HOLE_KEEP_SIZE = 3
_PR_SET_PDEATHSIG = 1

libc = ctypes.CDLL(None, use_errno=True)
libc_with_gil = ctypes.PyDLL(None)
"""For calls that never block. Handing the GIL over would mean taking turns with every other busy thread."""
_mmap = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64, use_errno=True
)(("mmap", libc))


def _untracked(method: Any) -> Any:
    """A copy of the method that sees a resource tracker which does nothing.

    The real one is a process that would outlive the pool, and `track=False` exists from 3.13 only.
    """
    tracker = types.SimpleNamespace(register=lambda *_: None, unregister=lambda *_: None)
    copy = types.FunctionType(method.__code__, {**method.__globals__, "resource_tracker": tracker})
    copy.__defaults__, copy.__kwdefaults__ = method.__defaults__, method.__kwdefaults__
    return copy


class _Segment(shared_memory.SharedMemory):
    _fd: int
    __init__ = _untracked(shared_memory.SharedMemory.__init__)
    unlink = _untracked(shared_memory.SharedMemory.unlink)


def open_unusable() -> int:
    """A descriptor that only takes up a number. To read or write it fails as if it were closed."""
    return os.open(os.devnull, os.O_PATH) if LINUX else os.open("/", os.O_RDONLY)


def open_descriptors() -> list[int]:
    """With that of the listing itself, which is closed by now. AWS Lambda has no `/dev/fd`."""
    return [*map(int, os.listdir("/proc/self/fd" if LINUX else "/dev/fd"))]


def has_unusable() -> bool:
    """Whether such a descriptor has taken the place of another than a standard stream."""
    for fd in open_descriptors() if LINUX else ():
        with contextlib.suppress(OSError):  # the listing's own
            if fd > 2 and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
                return True
    return False


def occupy_closed_streams() -> None:
    """If a file of the pool got the number of a closed stdout, whatever is printed would be written into it."""
    while (fd := open_unusable()) <= 2:
        pass
    os.close(fd)


def open_segment(size: int) -> int:
    """A descriptor of `size` zero bytes that are safe to map; on disk if shared memory has no room."""
    occupy_closed_streams()
    if size > (limit := _longest_file()):
        raise OSError(
            errno.EFBIG,
            f"the pool needs a file of {size} bytes, but the limit on the size of files (ulimit -f) is {limit} bytes",
        )
    try:
        segment = _Segment(f"mpq-{os.getpid()}-{os.urandom(6).hex()}", create=True, size=size)
        with contextlib.closing(segment):
            segment.unlink()
            if LINUX:
                os.posix_fallocate(segment._fd, 0, size)  # or a full /dev/shm would end in SIGBUS  # noqa: SLF001
            return os.dup(segment._fd)  # noqa: SLF001
    except OSError as error:
        if error.errno == errno.EMFILE:  # `tempfile` would blame the folders for it
            raise
        return open_file(size)


def open_growing_segment() -> int:
    """A descriptor of the longest file allowed, whose pages come to exist as they are written.

    Only on Linux can that be a segment.
    """
    fd = open_segment(1) if LINUX else open_file()
    try:
        os.ftruncate(fd, _longest_file() & ~1)
    except BaseException:
        os.close(fd)
        raise
    return fd


def open_file(size: int = 0) -> int:
    occupy_closed_streams()
    with tempfile.TemporaryFile() as file:
        file.write(bytes(size))
        file.flush()
        return os.dup(file.fileno())


def _longest_file() -> int:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return _LONGEST_FILE if limit == resource.RLIM_INFINITY else min(limit, _LONGEST_FILE)


def map_range(
    fd: int,
    offset: int,
    size: int,
    protection: int = mmap.PROT_READ | mmap.PROT_WRITE,
    flags: int = mmap.MAP_SHARED,
) -> ctypes.Array[ctypes.c_char]:
    """Map a range for as long as the result lives. Unlike an `mmap.mmap`, that holds no descriptor."""
    address = _mmap(None, size, protection, flags, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    mapped = (ctypes.c_char * size).from_address(address)
    weakref.finalize(mapped, libc.munmap, ctypes.c_void_p(address), ctypes.c_size_t(size)).atexit = False
    return mapped


def addresses_are_limited() -> bool:
    """Under `ulimit -v`, a mapping that is kept for later takes room from the program's own data."""
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def discard(fd: int, offset: int, size: int) -> bool:
    """Give a range's pages back to the system. Returns whether it has taken them, which gVisor never does."""
    return LINUX and not libc.fallocate(
        fd, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size)
    )


def discard_from(fd: int, offset: int) -> None:
    """Give back all pages past an even offset, on any system. For a moment the file is short, and its length odd."""
    if offset < (length := os.fstat(fd).st_size) <= _longest_file():  # or it could not grow again
        try:
            os.ftruncate(fd, offset + 1)
        finally:
            os.ftruncate(fd, length)


def length_of(segment: int) -> int:
    """Of a growing segment, whatever another process is discarding."""
    while (length := os.fstat(segment).st_size) % 2:
        os.sched_yield()
    return length


def die_with_parent() -> None:
    if LINUX:
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
