"""Frees the locks that a forked template has inherited, since nothing in it would ever release them."""

from __future__ import annotations

import _thread
import importlib
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from .._codec import modules
from .._state.libraries.loading import attempt

CLASSES = (_thread.LockType, _thread.RLock, threading.Condition, threading.BoundedSemaphore)

_IMPORT_PATIENCE = 1.0
_importing: Any = importlib._bootstrap  # noqa: SLF001


def free(objects: Iterable[Any]) -> None:
    """Takes the instances of `CLASSES`, and passes over others."""
    for obj in objects:
        if isinstance(obj, _thread.LockType | _thread.RLock):
            # Even if it looks free: a thread takes a lock first, and records that once it has the GIL again.
            obj._at_fork_reinit()  # type: ignore[union-attr]  # noqa: SLF001
        elif isinstance(obj, threading.Condition):
            vars(obj).get("_waiters", []).clear()  # or they would use up the notifications
        elif isinstance(obj, threading.BoundedSemaphore) and "_initial_value" in vars(obj):
            obj._value = vars(obj)["_initial_value"]  # noqa: SLF001


def await_imports() -> None:
    """Before the fork, give other threads' imports a moment to end. One may be waiting for this thread."""
    deadline = time.monotonic() + _IMPORT_PATIENCE
    while _imported_by_others() and time.monotonic() < deadline:
        time.sleep(0.002)


def abandon_imports() -> None:
    """After the fork, let a job import anew the libraries that another thread was halfway through."""
    for name in _imported_by_others():
        if not modules.is_users(name):
            _unfinished.append(sys.modules.pop(name, None))
    attempt(_forget_import_locks)


def _forget_import_locks() -> None:
    _importing._module_locks.clear()  # noqa: SLF001
    _importing._blocking_on = type(_importing._blocking_on)()  # noqa: SLF001


_unfinished: list[object] = []  # never finalised, because what they hold is the caller's


def _imported_by_others() -> list[str]:
    def names() -> list[str]:
        locks = [reference() for reference in list(_importing._module_locks.values())]  # noqa: SLF001
        return [lock.name for lock in locks if lock and lock.owner not in (None, threading.get_ident())]

    return attempt(names) or []
