"""Looking at a worker from outside, and ending the programs that it started.

psutil is imported where it is used: that takes longer than starting a pool.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable
from typing import Any


def descendants(pid: int, *, recursive: bool = True) -> list[Any]:
    """Taken while the worker lives: those that left its process group cannot be traced afterwards."""
    with contextlib.suppress(OSError):  # Linux can tell at once that there are none
        if not any(_has_children(pid, task) for task in os.listdir(f"/proc/{pid}/task")):
            return []
    import psutil

    try:
        return psutil.Process(pid).children(recursive=recursive)
    except psutil.Error:
        return []


def _has_children(pid: int, task: str) -> bool:
    with open(f"/proc/{pid}/task/{task}/children", "rb") as children:
        return bool(children.read(1))


def kill_group(pid: int) -> None:
    """Kill a worker, if it still lives, and all that are in its process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill_each(processes: Iterable[Any]) -> None:
    for process in processes:
        import psutil

        with contextlib.suppress(psutil.Error):  # psutil also sees to it that the pid was not reused
            process.kill()


def send(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)


def memory_past(pid: int, limit: int) -> int | None:
    """The worker's memory if that is past the limit. Pages still shared with the caller do not count."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.memory_info().rss > limit and (own := process.memory_full_info().uss) > limit:
            return own
    return None


def exists(pid: int) -> bool:
    """Whether the process runs, or could run again. A zombie cannot."""
    return state_of(pid) not in (None, "zombie")


def is_stopped(pid: int) -> bool:
    return state_of(pid) in ("stopped", "tracing-stop")


def state_of(pid: int) -> str | None:
    import psutil

    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return None
