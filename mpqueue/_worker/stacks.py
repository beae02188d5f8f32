"""Gets a worker's Python stack from outside, even while it waits in C with the GIL held. Linux only."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal

from .._channel.segment import libc
from . import tree

_MFD_CLOEXEC = 1


def _signal() -> int:
    return signal.SIGRTMIN + 11  # programs and libraries take theirs from either end of the range


def _file_name(pid: int) -> str:
    return f"mpqueue-stack-{pid}"


def offer() -> None:
    """Called in the worker."""
    # `os` lacks this call in a Python that was built against an old C library, as conda's is.
    create = getattr(libc, "memfd_create", None)
    if create and (fd := create(_file_name(os.getpid()).encode(), _MFD_CLOEXEC)) >= 0:
        faulthandler.register(_signal(), fd, all_threads=True)


def request(pid: int) -> None:
    if _file_of(pid):  # or the signal would kill it
        tree.send(pid, _signal())


def read(pid: int) -> str:
    """What the worker has written since `request`."""
    with contextlib.suppress(OSError), open(_file_of(pid) or os.devnull, errors="replace") as file:
        return file.read().strip()
    return ""


def _file_of(pid: int) -> str | None:
    with contextlib.suppress(OSError):  # it has died
        for fd in os.listdir(f"/proc/{pid}/fd"):
            if os.readlink(path := f"/proc/{pid}/fd/{fd}").startswith(f"/memfd:{_file_name(pid)} "):
                return path
    return None
