"""The threads that run users' code, so that it can never hold up the scheduler."""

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


class TaskThread:
    """Runs tasks in order, with no lock held."""

    def __init__(self) -> None:
        self.tasks: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        """Includes the one that is running, so when this is empty all is done."""
        self.ident: int | None = None
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        self._thread: OwnThread | None = None

    def start(self, name: str, on_idle: Callable[[], None]) -> None:
        thread = OwnThread(name, lambda: self._serve(on_idle))
        thread.start()
        self._thread, self.ident = thread, thread.ident

    def post(self, task: Callable[..., object], *args: Any) -> None:
        """The task may wait for the next `wake`, since waking a thread costs more than most tasks."""
        self.tasks.append((task, args))

    def wake(self) -> None:
        if self.tasks and self._wakeups.empty():
            self._wakeups.put(True)

    def run_one_here(self) -> bool:
        """For a pool that has no threads. Returns whether there was a task."""
        try:
            task, args = self.tasks.popleft()
        except IndexError:
            return False
        task(*args)
        return True

    def stop(self) -> None:
        """Run what is left, and end the thread."""
        if self._thread is not None:
            self._wakeups.put(True)
            self._wakeups.put(False)
            self._thread.join()
            self._thread = self.ident = None

    def _serve(self, on_idle: Callable[[], None]) -> None:
        tasks = self.tasks
        while self._wakeups.get():
            while tasks:
                task, args = tasks[0]
                try:
                    task(*args)
                except BaseException:  # a listener's `sys.exit()` must not strand the tasks behind it
                    logger.exception("%r raised", task)
                # To drop a failed job may log it, and a drain waits for that too.
                task, args = tasks[0] = _PLACEHOLDER
                tasks.popleft()
            on_idle()


_PLACEHOLDER: tuple[Callable[..., object], tuple[Any, ...]] = (tuple, ())
