"""The caller's open files, whose positions a fork shares and whose buffers it copies."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import os
import stat
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from ..._channel.segment import open_descriptors
from ..._tuples import NamedTuple
from ..attributes import is_instance

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_COMPRESSED = (("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"))
_WRAPPED = ("file", "_file", "fp", "_fp", "fileobj")
"""Where temporary files, archives and compressed files keep the file that they wrap."""

closed_in_forks: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
"""Files that mpqueue locks. A child would share the lock, and may outlive a killed caller."""


def _close_in_child() -> None:
    for file in list(closed_in_forks):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)


class Position(NamedTuple):
    """Of a regular file that is open for reading only."""

    fd: int
    inode: int
    offset: int


def descriptors() -> Iterator[tuple[int, os.stat_result, int]]:
    """Each open descriptor but the standard streams, with its status and its access mode."""
    for fd in open_descriptors():
        with contextlib.suppress(OSError):  # the listing's own
            if fd > 2 or _replaces_closed_stream(fd):
                yield fd, os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE


def _replaces_closed_stream(fd: int) -> bool:
    """Whether the program was started without that stream, so that one of its own files has the number."""
    return (sys.__stdin__, sys.__stdout__, sys.__stderr__)[fd] is None and not os.get_inheritable(fd)


def read_positions() -> list[Position]:
    found = []
    for fd, status, access in descriptors():
        if stat.S_ISREG(status.st_mode) and access == os.O_RDONLY:
            with contextlib.suppress(OSError):  # it has no position
                found.append(Position(fd, status.st_ino, os.lseek(fd, 0, os.SEEK_CUR)))
    return found


def locked() -> dict[tuple[int, int], str]:
    """The paths of the files that this process has locked, apart from mpqueue's own. A pool's have no name."""
    found, own = {}, {file.fileno() for file in list(closed_in_forks) if not file.closed}
    for fd, status, _ in descriptors():
        can_be_locked = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
        if can_be_locked and status.st_nlink and fd not in own:
            with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{fd}", "rb") as info:
                if b"\nlock:" in info.read():
                    found[status.st_dev, status.st_ino] = os.readlink(f"/proc/self/fd/{fd}")
    return found


def writers_made_here() -> list[Any]:
    """The buffered writers that a worker has opened itself. The collector lists nothing that the template froze."""
    return [obj for obj in gc.get_objects() if issubclass(type(obj), _BUFFERED) and buffer_of(obj)]


def buffer_of(file: object) -> io.BufferedWriter | io.BufferedRandom | None:
    """The binary layer of a buffered writer on a descriptor; `None` for any other object."""
    try:
        buffer = file.buffer if type(file) is io.TextIOWrapper else file
        if type(buffer) is io.BufferedWriter or type(buffer) is io.BufferedRandom:
            return buffer if type(buffer.raw) is io.FileIO and not buffer.closed else None
    except ValueError:  # detached
        pass
    return None


def flush(files: Iterable[Any]) -> None:
    """A failure is left to the file's owner, who meets it again on closing the file."""
    for file in files:
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
            file.flush()


def shares_position(obj: Any, depth: int = 3) -> bool:
    """Whether it is, or wraps, a file that is open for both reading and writing."""
    cls = type(obj)
    try:
        if issubclass(cls, io.FileIO):
            return bool(obj.readable() and obj.writable() and obj.seekable())
        if issubclass(cls, io.TextIOWrapper):
            return shares_position(obj.buffer, depth)
        if issubclass(cls, io.BufferedRandom):
            return shares_position(obj.raw, depth)
    except ValueError:  # closed
        return False
    if depth and getattr(cls, "__module__", "") in ("tempfile", "zipfile", "tarfile", "gzip", "bz2", "lzma"):
        parts = getattr(obj, "__dict__", {})
        return any(shares_position(parts.get(name), depth - 1) for name in _WRAPPED)
    return False


def writes_archive(obj: Any) -> bool:
    """Whether it is an open compressed file or archive, which is valid only if one process writes all of it."""
    try:
        if type(obj) is io.TextIOWrapper:
            return writes_archive(obj.buffer)
        if any(is_instance(obj, *each) for each in _COMPRESSED):
            return not obj.closed and bool(obj.writable())
    except ValueError:  # detached
        return False
    if is_instance(obj, "tarfile", "TarFile"):
        return not obj.closed and obj.mode != "r"
    # A zip file that is open for appending can be read too.
    return is_instance(obj, "zipfile", "ZipFile") and obj.fp is not None and obj.mode in ("w", "x")
