"""Which file lies under mapped memory, and how another process maps the same one."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import mmap
import os
import stat
import struct
from collections.abc import Iterator

from .._tuples import NamedTuple
from .mapping import Mapping
from .segment import LINUX, map_range, open_descriptors

# Without MAP_NORESERVE, Linux refuses a private mapping that is larger than memory. Python names it from 3.13.
_COPY_ON_WRITE = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000 if LINUX else 0)
# They are the same on every Linux, but a Python that was built on an old one does not name them.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class FileRange(NamedTuple):
    path: str
    device: int
    inode: int
    offset: int
    size: int
    holder: int
    """A process that has the file open. Through it the file is found once the path is gone or names another."""
    returnable: bool = False
    """Whether the holder keeps a writable mapping of the range, over which it can lay results."""
    leased: bool = False
    """Whether it is a chunk of a pool's heap, which is reused unless each process that maps it holds a lease."""

    def map(self, *, private: bool) -> Mapping:
        fd = self.open(os.O_RDONLY if private else os.O_RDWR)
        try:
            if self.leased:
                take_lease(fd, self.offset)
            memory = map_range(
                fd, self.offset, self.size, flags=_COPY_ON_WRITE if private else mmap.MAP_SHARED
            )
            mapping = Mapping.over(memory, None if private else self)
            mapping.backed = os.fstat(fd).st_size - self.offset
            return mapping
        finally:
            os.close(fd)

    def open(self, flags: int) -> int:
        for path in self._paths():
            with contextlib.suppress(FileNotFoundError):
                # Before, so as to open no other file; and after, as the path may have changed in between.
                if self._is(_stat(path)):
                    if self._is(os.fstat(fd := os.open(path, flags | os.O_NONBLOCK))):
                        return fd
                    os.close(fd)
        raise FileNotFoundError(
            errno.ENOENT, "the file under a mapped array was removed or replaced", self.path
        )

    def _paths(self) -> Iterator[str]:
        yield self.path
        yield from _descriptors(self.holder)

    def _is(self, status: os.stat_result | None) -> bool:
        return status is not None and (status.st_dev, status.st_ino) == (self.device, self.inode)


class SharedArea(NamedTuple):
    """What is known of a shared mapping, at one address."""

    path: str
    offset: int
    inode: int | None = None

    def file_range(self, size: int) -> FileRange | None:
        """`None` unless a regular file lies under it."""
        if self.path.endswith(" (deleted)"):
            found = (_stat(path) for path in _descriptors(os.getpid()) if _target(path) == self.path)
            status = next((each for each in found if each and each.st_ino == self.inode), None)
        else:
            status = _stat(self.path)
        if status is None or not stat.S_ISREG(status.st_mode):
            return None
        return FileRange(self.path, status.st_dev, status.st_ino, self.offset, size, os.getpid())


def shared_area_at(address: int) -> SharedArea | None:
    """Asks Linux, whose path is absolute and follows renames. `None` for private memory."""
    with open("/proc/self/maps", "rb") as maps:
        lines = maps.read().split(b"\n")
    for line in lines:
        span, _, rest = line.partition(b" ")
        if rest[3:4] == b"s":
            start, end = (int(each, 16) for each in span.split(b"-"))
            if start <= address < end:
                _, offset, _, inode, *name = rest.split(None, 4)
                path = os.fsdecode(b"".join(name).replace(b"\\012", b"\n"))
                return SharedArea(path, int(offset, 16) + address - start, int(inode))
    return None


@functools.cache
def has_leases() -> bool:
    """Only Linux has locks that belong to an open file description, and gVisor lacks them."""
    if not LINUX:
        return False
    fd = os.open(os.devnull, os.O_RDONLY)
    try:
        _is_locked(fd, 0)
    except OSError:
        return False
    finally:
        os.close(fd)
    return True


def take_lease(fd: int, offset: int) -> None:
    """It lasts as long as the open file description, and so as any mapping made through it. See `heap.py`."""
    if has_leases():
        fcntl.fcntl(fd, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0))


def is_leased(fd: int, offset: int) -> bool:
    return not has_leases() or _is_locked(fd, offset)


def _is_locked(fd: int, offset: int) -> bool:
    found = fcntl.fcntl(fd, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def is_open(path: str) -> bool:
    """Whether this process has a descriptor of the file that the path names."""
    if (status := _stat(path)) is not None:
        for fd in open_descriptors():
            with contextlib.suppress(OSError):  # the listing's own
                if os.path.samestat(os.fstat(fd), status):
                    return True
    return False


def _descriptors(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    except OSError:
        return []


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _target(link: str) -> str | None:
    try:
        return os.readlink(link)
    except OSError:
        return None
