"""Pools of threads that have run in the caller. In a fork they start new threads, once they are given work.

Dask, asyncio and many clients of storage keep such a pool for the life of the program.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import queue
import threading
import weakref
from types import ModuleType
from typing import Any

from ..attributes import attributes_of, subclasses_of
from .loading import Steps

_EXECUTORS, _POOLS = "concurrent.futures.thread", "multiprocessing.pool"

_abandoned: list[object] = []
"""The work that was waiting is the caller's, so it is neither run nor finalised."""


def belongs_to_a_pool(thread: threading.Thread) -> bool:
    return _home_of(thread) in (_EXECUTORS, _POOLS)


def _home_of(thread: threading.Thread) -> object:
    return getattr(attributes_of(thread).get("_target"), "__module__", None)


def renew_executors(_: object) -> Steps:
    # Each thread was started with a weak reference to its executor, which saves a search of the heap.
    threads = [each for each in threading.enumerate() if _home_of(each) == _EXECUTORS]
    arguments = [each for thread in threads for each in attributes_of(thread).get("_args", ())]
    executors: list[Any] = [each() for each in arguments if type(each) is weakref.ref]
    if (yield):
        for executor in filter(None, executors):
            _abandoned.append(vars(executor).copy())
            vars(executor).update(
                _work_queue=queue.SimpleQueue(), _threads=set(), _idle_semaphore=threading.Semaphore(0)
            )


def renew_thread_pools(module: ModuleType) -> Steps:
    """A `ThreadPool`'s constructor starts its threads. That runs again at the check with which a new task begins."""
    any_runs = any(_home_of(each) == _POOLS for each in threading.enumerate())
    found = gc.get_referrers(module.ThreadPool, *subclasses_of(module.ThreadPool)) if any_runs else []
    if (yield):
        for pool in [each for each in found if issubclass(type(each), module.ThreadPool)]:
            pool._check_running = functools.partial(_start_again, module, pool, threading.Lock())  # noqa: SLF001


def _start_again(module: Any, pool: Any, lock: threading.Lock) -> None:
    with lock:
        if "_check_running" in (old := vars(pool).copy()):
            module.ThreadPool._check_running(pool)  # noqa: SLF001
            _abandoned.append(old)
            module.ThreadPool.__init__(pool, old["_processes"], old["_initializer"], old["_initargs"])
            del pool._check_running  # noqa: SLF001


def renew_gdal_pool(gdal: ctypes.CDLL) -> None:
    """Construct its global pool again in the same place, to which the datasets that are open point.

    Only from GDAL 3.6 on is a pool known to start its threads on demand. The names are those of C++.
    """
    gdal.GDALVersionInfo.restype = ctypes.c_char_p
    if int(gdal.GDALVersionInfo(b"VERSION_NUM")) >= 3_06_00_00:
        with_at_least = gdal["_Z23GDALGetGlobalThreadPooli"]
        with_at_least.restype = ctypes.c_void_p
        gdal["_ZN19CPLWorkerThreadPoolC1Ev"](ctypes.c_void_p(with_at_least(1)))
        with_at_least(1)
