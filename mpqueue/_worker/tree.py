"""Looking at a worker from outside, and ending the programs that it started.

psutil is imported where it is used: that takes longer than starting a pool.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from .._channel.segment import LINUX

if TYPE_CHECKING:
    from psutil import Process


def children(pid: int) -> list[int]:
    with contextlib.suppress(OSError):  # Linux can tell without a look at every process
        tasks = os.listdir(f"/proc/{pid}/task")
        return [int(child) for task in tasks for child in read_proc(pid, f"task/{task}/children").split()]
    return [child.pid for child in _children_by_psutil(pid, recursive=False)]


def descendants(pid: int) -> list[Process]:
    """Taken while the worker lives: those that left its process group cannot be traced afterwards."""
    return _children_by_psutil(pid, recursive=True) if children(pid) else []


def _children_by_psutil(pid: int, *, recursive: bool) -> list[Process]:
    with contextlib.suppress(OSError):  # this process is out of descriptors
        import psutil

        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).children(recursive=recursive)
    return []


def read_proc(pid: int | str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()


def stat_of(pid: int | str) -> list[bytes]:
    """The fields of Linux's `stat` file from the third on. The second is a name, which may hold anything."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def name_of(pid: int) -> str | None:
    """As `top` shows it. It is known on Linux only."""
    with contextlib.suppress(OSError):
        return os.fsdecode(read_proc(pid, "comm").strip())
    return None


def kill_group(pid: int) -> None:
    """Kill a worker, if it still lives, and all that are in its process group."""
    send_to_group(pid, signal.SIGKILL)


def send_to_group(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signum)


def kill_each(processes: Iterable[Process]) -> None:
    for process in processes:
        import psutil

        with contextlib.suppress(psutil.Error, OSError):  # psutil also sees to it that the pid was not reused
            process.kill()


def send(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # a program may run as another user
        os.kill(pid, signum)


def exists(pid: int) -> bool:
    """Whether the process runs, or could run again. A zombie cannot."""
    return state_of(pid) not in ("", "Z")


def await_end(pids: Collection[int], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(exists, pids)) and time.monotonic() < deadline:
        time.sleep(0.001)


def is_stopped(pid: int) -> bool:
    return state_of(pid) in ("T", "t")


def state_of(pid: int) -> str:
    """As `ps` has it: Z for a zombie, T if a signal has stopped it, and t if a debugger has. Empty if it is gone."""
    if LINUX:
        try:
            return b"".join(stat_of(pid)[:1]).decode()
        except OSError as error:
            return "R" if error.errno == errno.EMFILE else ""
    import psutil

    try:
        return {"zombie": "Z", "stopped": "T"}.get(psutil.Process(pid).status(), "R")
    except psutil.Error:
        return ""
