"""What a forked template and its workers keep of the caller's descriptors, buffers and locks."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import os
import socket
import stat
import sys
from collections.abc import Collection, Iterable
from multiprocessing import connection, resource_tracker
from typing import Any

from .._channel.segment import LINUX, occupy_closed_streams, open_unusable
from .._state.attributes import subclasses_of
from .._state.forking import files
from .._state.holdings import held_by
from ..events import logger
from . import locks
from .plan import Forked, Setup


def tracker_descriptor() -> int | None:
    fd: int | None = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]  # noqa: SLF001
    return fd


def take_over(forked: Forked, setup: Setup, ours: set[int]) -> None:
    """Make a fork of the caller independent of it. The descriptors `ours` stay as they are."""
    queues = sys.modules.get("multiprocessing.queues")
    queue_classes = (queues.Queue, queues.SimpleQueue) if queues else ()
    found = _freeze_and_find((*locks.CLASSES, *queue_classes))
    locks.free(found)
    locks.abandon_imports()
    for file in sys.__stdout__, sys.__stderr__, *forked.writers:
        _empty(file)
    ends = [vars(each).get(end) for each in found if isinstance(each, queue_classes) for end in _QUEUE_ENDS]
    _disconnect(ours | {tracker_descriptor() or -1} | _connections_in([*ends, *setup.given]))
    own_positions(forked.positions)
    if LINUX:  # with the files that a library has opened since the fork
        forked.positions[:] = files.read_positions()


_QUEUE_ENDS = ("_reader", "_writer")


def _freeze_and_find(classes: tuple[type, ...]) -> list[Any]:
    """All instances of the classes, wherever they are held. Each refers to its class, so the collector knows them.

    Freezing keeps the caller's garbage from being finalised here, and leaves untouched pages shared.
    """
    enabled = gc.isenabled()
    gc.disable()
    gc.unfreeze()  # the search passes over what is frozen
    found = gc.get_referrers(*classes, *(each for cls in classes for each in subclasses_of(cls)))
    gc.freeze()
    if enabled:
        gc.enable()
    return [obj for obj in found if issubclass(type(obj), classes)]


def _empty(file: Any) -> None:
    """Drop what another thread wrote just before the fork, which the caller will flush, and the lock it held."""
    if buffer := files.buffer_of(file):
        raw, start_over = buffer.raw, type(buffer).__init__
        start_over(buffer, io.BytesIO())  # type: ignore[arg-type]
        file.flush()
        start_over(buffer, raw)  # type: ignore[arg-type]


def _connections_in(roots: Iterable[Any]) -> set[int]:
    found = set()
    for held in held_by(("", root) for root in roots):
        if issubclass(type(held.obj), connection.Connection | socket.socket):
            with contextlib.suppress(OSError):  # closed
                found.add(held.obj.fileno())
    return found


def _disconnect(kept: Collection[int]) -> None:
    """Let go of the caller's pipes and sockets, whose other ends must see them close when the caller does."""
    for fd, status, _ in files.descriptors():
        if fd not in kept and stat.S_IFMT(status.st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
            _disable(fd)


def _disable(fd: int) -> None:
    """Make it fail on use. Its number stays taken, because the object that owns it is still around."""
    _renumber(open_unusable(), fd, inheritable=False)


def _renumber(new: int, fd: int, *, inheritable: bool) -> None:
    try:
        os.dup2(new, fd, inheritable)
    except OSError:  # `ulimit -n` has been lowered below this number, so no other file can get it either
        os.close(fd)
    os.close(new)


def own_positions(positions: Iterable[files.Position]) -> None:
    """Open the files again under the same numbers, so that no other process's reads move this one's."""
    for fd, inode, offset in positions:
        with contextlib.suppress(OSError):  # another thread closed it just before the fork
            if os.fstat(fd).st_ino == inode:
                _reopen(fd, offset)


def _reopen(fd: int, offset: int) -> None:
    try:
        own = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW)
    except OSError:  # the program has given up the right to, and an error is better than the wrong bytes
        _disable(fd)
    else:
        _renumber(own, fd, inheritable=os.get_inheritable(fd))
        os.lseek(fd, offset, os.SEEK_SET)


def own_standard_streams() -> None:
    """No input, and output that is written line by line, so that lines neither mix nor die with a worker."""
    occupy_closed_streams()
    # A file that took the number of a closed stdin is not inheritable, as none is that Python opens.
    if os.get_inheritable(0):
        _renumber(os.open(os.devnull, os.O_RDONLY), 0, inheritable=True)
    _replaced.extend([sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    sys.stdin = open(os.devnull)  # noqa: SIM115
    for fd, name in (1, "stdout"), (2, "stderr"):
        old, new = getattr(sys, f"__{name}__"), None
        if old is not None and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            new = open(fd, "w", buffering=1, encoding=old.encoding, errors=old.errors, closefd=False)  # noqa: SIM115
            if files.buffer_of(old):  # the user's code may hold it
                with contextlib.suppress(OSError):  # this flushes
                    old.reconfigure(line_buffering=True)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


_replaced: list[object] = []  # never finalised, because that would flush or close what is the caller's


def flush_writers(writers: list[Any]) -> None:
    """Write out what jobs have left in these buffers. A file that fails is reported, and leaves the list."""
    for file in tuple(writers):
        try:
            file.flush()
        except ValueError:  # a job has closed it
            writers.remove(file)
        except OSError as error:
            writers.remove(file)
            logger.error("what a job wrote to %r is lost: %s", file, error)
