"""Threads on which the user's code runs, so that it can never hold up the monitor."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from ..events import logger


class OwnThread(threading.Thread):
    """A thread of mpqueue's. It holds nothing that a worker needs, so a fork does not miss it."""

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        super().__init__(name=name, target=target, daemon=True)


class Courier:
    """Runs tasks in order, with no lock held."""

    def __init__(self) -> None:
        self.tasks: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        """Includes the one that is running, so when this is empty all is done."""
        self.ident: int | None = None
        self._nudges: SimpleQueue[bool] = SimpleQueue()
        self._thread: OwnThread | None = None

    def start(self, name: str, on_idle: Callable[[], None]) -> None:
        self._thread = OwnThread(name, lambda: self._serve(on_idle))
        self._thread.start()
        self.ident = self._thread.ident

    def post(self, task: Callable[..., object], *args: Any) -> None:
        """The task may wait for the next `nudge`: waking a thread costs more than most tasks."""
        self.tasks.append((task, args))

    def nudge(self) -> None:
        if self.tasks and self._nudges.empty():
            self._nudges.put(True)

    def stop(self) -> None:
        """Run what is left, and end the thread."""
        if self._thread is not None:
            self._nudges.put(True)
            self._nudges.put(False)
            self._thread.join()
            self.ident = None

    def _serve(self, on_idle: Callable[[], None]) -> None:
        tasks = self.tasks
        while self._nudges.get():
            while tasks:
                task, args = tasks[0]
                try:
                    task(*args)
                except BaseException:  # a listener's `sys.exit()` must not strand the tasks behind it
                    logger.exception("%r raised", task)
                # Letting go of a failed job may log it, and a drain waits for that too.
                task, args = tasks[0] = _PLACEHOLDER
                tasks.popleft()
            on_idle()


_PLACEHOLDER: tuple[Callable[..., object], tuple[Any, ...]] = (tuple, ())
