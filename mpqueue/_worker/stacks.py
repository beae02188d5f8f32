"""A worker writes its Python stack to a file that the caller holds too, so that the stack outlives it.

It does so when it crashes, when it is interrupted, and on the signal `FORCE`.
`_engine/processes/stack_file.py` reads the file.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import fcntl
import os
import signal
import sys

from .._channel import segment

# Programs and libraries take their signals from either end of the real-time range. macOS has no such range.
FORCE = signal.SIGRTMIN + 11 if segment.LINUX else signal.SIGIO
"""Gets the main thread's stack even while it is in C. Other threads may be changing theirs, so they are left out."""

_MFD_CLOEXEC = 1

_file: int | None = None


def open_file() -> int | None:
    """Called in the template. A worker can do without the file."""
    with contextlib.suppress(OSError):
        # `os` lacks this call in a Python that was built against an old C library, as conda's is.
        create = getattr(segment.libc, "memfd_create", None)
        if not create or (fd := create(b"mpqueue-stack", _MFD_CLOEXEC)) < 0:
            fd = segment.open_file()
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)  # since the caller may empty it
        return int(fd)
    return None


def write_to(file: int) -> None:
    """Called in the worker."""
    global _file
    _file = file
    faulthandler.register(FORCE, file, all_threads=False)
    if faulthandler.is_enabled() or not _runtime_handles_faults():
        # To walk the C stack takes the dynamic loader, which can hang in a process that is corrupt.
        faulthandler.enable(file, **({"c_stack": False} if sys.version_info >= (3, 14) else {}))


def _runtime_handles_faults() -> bool:
    """One for WebAssembly, say, faults on purpose and carries on. It could not if `faulthandler` came first."""
    return bool(ctypes.pythonapi.PyOS_getsig(signal.SIGSEGV))


def write() -> None:
    """Write the stacks of all threads, which hold still because this one has the GIL."""
    if _file is not None:
        with contextlib.suppress(OSError):
            os.write(_file, b"Stacks\n")
            faulthandler.dump_traceback(_file)


def _after_fork() -> None:
    """The crash of a process that a job has forked is not the worker's."""
    global _file
    if _file is not None:
        _file = None
        faulthandler.disable()
        faulthandler.unregister(FORCE)


os.register_at_fork(after_in_child=_after_fork)
