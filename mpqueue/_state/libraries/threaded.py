"""The objects that are of no use without one of the caller's threads."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import sys
import threading
from typing import Any

from ..._codec.modules import own_files
from ..attributes import is_instance
from ..forking.threads import other_threads, users_threads
from ..holdings import globals_of, held_by
from . import thread_pools, videos
from .loading import attempt, is_being_imported

_QUEUE = "a queue that another thread may use"
_FUTURE = "a future that is not done"


def needs_callers_thread(obj: object) -> str | None:
    """What the object is, if a fork's copy of it would wait for ever or drop what it is given."""
    return attempt(_needs_callers_thread, obj)


def _needs_callers_thread(obj: Any) -> str | None:
    if issubclass(type(obj), threading.Thread):
        live = obj is not threading.main_thread() and obj in users_threads()
        return "a live thread" if live and not thread_pools.belongs_to_a_pool(obj) else None
    if is_instance(obj, "concurrent.futures.process", "ProcessPoolExecutor"):
        return "an executor that has run" if obj._executor_manager_thread else None  # noqa: SLF001
    if is_instance(obj, "multiprocessing.pool", "ThreadPool"):
        return None  # It starts again in a fork.
    if is_instance(obj, "multiprocessing.pool", "Pool"):
        return "a running pool" if obj._state == "RUN" else None  # noqa: SLF001
    if is_instance(obj, "asyncio", "BaseEventLoop") or is_instance(obj, "uvloop", "Loop"):
        return "a running event loop" if obj.is_running() else None
    if is_instance(obj, "queue", "Queue") or is_instance(obj, "queue", "SimpleQueue"):
        return _QUEUE if users_threads() and not _carries_log_records(obj) else None
    if videos.is_reader(obj) and videos.cannot_be_forked(obj):
        return "a video whose decoder has threads, and whose file cannot be told"
    return None


def _carries_log_records(queue: object) -> bool:
    """Workers have no need of such a queue, since their records go to the caller's handlers."""
    handlers = [reference() for reference in list(logging._handlerList)]  # type: ignore[attr-defined]  # noqa: SLF001
    return any(
        is_instance(each, "logging.handlers", "QueueHandler") and each.queue is queue for each in handlers
    )


def module_that_needs_a_thread() -> str | None:
    """Names a global of the user's own modules that only a new import can make work in a worker."""
    if not other_threads() and not _is_in_event_loop():
        return None
    # A module that starts workers while it is imported would do so again in each of them.
    finished = [name for name in own_files() if not is_being_imported(name)]
    for held in held_by(globals_of(finished)):
        is_awaited = issubclass(type(held.obj), concurrent.futures.Future) and not held.obj.done()
        what = _FUTURE if is_awaited else needs_callers_thread(held.obj)
        # A library's queue with no thread beside it is a store, such as urllib3's of connections.
        if what and not (what in (_QUEUE, _FUTURE) and held.by_library):
            return f"{held.name} holds {what}"
    return None


def _is_in_event_loop() -> bool:
    with contextlib.suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio.events"].get_running_loop())
    return False
