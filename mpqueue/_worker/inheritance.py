"""Which of the caller's descriptors a forked template keeps."""

from __future__ import annotations

import contextlib
import io
import os
import socket
import stat
import sys
from collections.abc import Collection, Iterable
from multiprocessing import connection, resource_tracker, util
from typing import Any

from .._codec.naming import script_globals
from .._codec.reach import objects_reached_by
from .plan import Setup


def tracker_descriptor() -> int | None:
    fd: int | None = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
    return fd


def meant_for_workers(setup: Setup) -> set[int]:
    """The descriptors of `multiprocessing`'s queues, and of connections and sockets handed to the initializer."""
    roots: list[Any] = [setup] if any(setup) else []
    if queues := sys.modules.get("multiprocessing.queues"):
        known = [*util._afterfork_registry.values(), *script_globals().values()]  # type: ignore[attr-defined]
        roots += [each for each in known if issubclass(type(each), queues.Queue | queues.SimpleQueue)]
    kept = {tracker_descriptor() or -1}
    for obj in objects_reached_by(roots):
        if issubclass(type(obj), connection.Connection | socket.socket):
            with contextlib.suppress(OSError):  # closed
                kept.add(obj.fileno())
    return kept


def disconnect(kept: Collection[int]) -> None:
    """Let go of the caller's pipes and sockets, whose other ends must see them close when the caller does.

    Their numbers stay taken, by a descriptor that fails on use: the objects that own them are still around.
    """
    dead = os.open("/", getattr(os, "O_PATH", os.O_RDONLY))
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd not in kept:
            with contextlib.suppress(OSError):  # the listing's own
                if stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                    os.dup2(dead, fd, inheritable=False)
    os.close(dead)


def own_standard_streams(kept: Collection[int]) -> None:
    """No input, and output that is written line by line, so that lines neither mix nor die with a worker."""
    if 0 not in kept:
        null = os.open(os.devnull, os.O_RDONLY)
        if null:
            os.dup2(null, 0)
            os.close(null)
    _replaced.extend([sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    sys.stdin = open(os.devnull)  # noqa: SIM115
    for fd, name in (1, "stdout"), (2, "stderr"):
        old, new = getattr(sys, f"__{name}__"), None
        if old is not None:
            with contextlib.suppress(OSError):  # closed
                new = open(fd, "w", buffering=1, encoding=old.encoding, errors=old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


_replaced: list[object] = []  # never finalised, because that would flush or close what is the caller's


def flush_script_files(also: Iterable[Any] = ()) -> None:
    """Before a fork, so that nothing is written twice; and before a worker exits, so that nothing is lost."""
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [*also, *(value for value in list(script_globals().values()) if type(value) in writers)]:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            file.flush()
