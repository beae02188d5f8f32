"""The caller's threads, which a fork leaves behind, and the objects that are of no use without them."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from typing import Any

from .._codec.modules import own_files
from . import videos
from .holdings import globals_of, held_by, is_being_imported, is_instance

_QUEUE = "a queue that another thread may use"


def other_threads() -> list[str]:
    """The names of all threads but this one and mpqueue's own, with those that libraries started in C."""
    names = {thread.native_id: thread.name for thread in _other_python_threads()}
    known = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    with contextlib.suppress(FileNotFoundError):  # only Linux lists them
        for task in set(map(int, os.listdir("/proc/self/task"))) - known:
            with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm", "rb") as name:
                names[task] = name.read().decode(errors="replace").strip()
    return list(names.values())


def _other_python_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if thread.ident != threading.get_ident()
        and not isinstance(thread, threading._DummyThread)  # it stays listed after its end  # noqa: SLF001
        and not type(thread).__module__.startswith("mpqueue.")
    ]


def needs_callers_thread(obj: Any) -> str | None:
    """What the object is, if a fork's copy of it would wait for ever or drop what it is given."""
    if issubclass(type(obj), threading.Thread):
        live = obj is not threading.main_thread() and obj in _other_python_threads()
        return "a live thread" if live else None
    if is_instance(obj, "concurrent.futures.thread", "ThreadPoolExecutor"):
        return "an executor that has run" if obj._threads and not obj._shutdown else None  # noqa: SLF001
    if is_instance(obj, "concurrent.futures.process", "ProcessPoolExecutor"):
        return "an executor that has run" if obj._executor_manager_thread else None  # noqa: SLF001
    if is_instance(obj, "multiprocessing.pool", "Pool"):
        return "a running pool" if obj._state == "RUN" else None  # noqa: SLF001
    if is_instance(obj, "asyncio", "BaseEventLoop") or is_instance(obj, "uvloop", "Loop"):
        return "a running event loop" if obj.is_running() else None
    if is_instance(obj, "queue", "Queue") or is_instance(obj, "queue", "SimpleQueue"):
        return _QUEUE if _other_python_threads() and not _carries_log_records(obj) else None
    if videos.is_reader(obj) and videos.cannot_be_forked(obj):
        return "a video whose decoder has threads, and whose file cannot be told"
    return None


def _carries_log_records(queue: Any) -> bool:
    """Workers have no need of such a queue, since their records go to the caller's handlers."""
    handlers = [reference() for reference in list(logging._handlerList)]  # type: ignore[attr-defined]  # noqa: SLF001
    return any(
        is_instance(each, "logging.handlers", "QueueHandler") and each.queue is queue for each in handlers
    )


def module_that_needs_a_thread() -> str | None:
    """Names a global of the user's own modules that only a new import can make work in a worker."""
    asyncio = sys.modules.get("asyncio.events")
    if not other_threads() and not (asyncio and asyncio._get_running_loop()):  # noqa: SLF001
        return None
    # A module that starts workers while it is imported would do so again in each of them.
    finished = [name for name in own_files() if not is_being_imported(name)]
    for held in held_by(globals_of(finished)):
        what = needs_callers_thread(held.obj)
        # A library's queue with no thread beside it is a store, such as urllib3's of connections.
        if what and not (what is _QUEUE and held.by_library):
            return f"{held.name} holds {what}"
    return None
