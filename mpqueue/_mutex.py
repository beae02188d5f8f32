"""A reentrant lock between threads that Ctrl-C cannot leave held by a `with` block."""

from __future__ import annotations

import sys
from _thread import RLock
from collections.abc import Callable
from typing import Any

Mutex: Any = RLock
held_here: Callable[[Any], bool] = RLock._is_owned  # type: ignore[attr-defined]  # noqa: SLF001
"""Whether this thread holds the mutex. In a signal handler, that means that it has interrupted the holder."""

if sys.version_info >= (3, 14):
    # Python now looks for signals between a native `__enter__` and the block, but not after a Python one.
    def _enter(self: Any) -> None:
        depth = self._recursion_count()
        try:
            self.acquire()
        except BaseException:
            if self._recursion_count() > depth:
                self.release()
            raise

    Mutex = type("Mutex", (RLock,), {"__enter__": _enter, "__slots__": ()})
