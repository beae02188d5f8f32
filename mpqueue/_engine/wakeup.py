"""Ways for one thread to sleep until another wakes it."""

from __future__ import annotations

import threading

A_CENTURY = 3e9
LOOK_AGAIN = 0.02
"""Seconds after which a sleeper looks again by itself: nothing tells it that a job has started and made room."""


class Wakeup:
    """Safe under Ctrl-C, unlike `threading.Event`; and unlike `SimpleQueue.get` before Python 3.13, it cannot
    turn a very short timeout into an endless one.
    """

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def __call__(self, _: object = None) -> None:
        try:  # noqa: SIM105 (on the way of every result that is waited for)
            self._asleep.release()
        except RuntimeError:  # it has been woken already
            pass

    def wait(self, timeout: float | None) -> bool:
        return self._asleep.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), A_CENTURY))


class Flag:
    """A `threading.Event` for one waiter, built on `Wakeup`."""

    def __init__(self) -> None:
        self._raised = False
        self._wakeup = Wakeup()

    def set(self) -> None:
        self._raised = True
        self._wakeup()

    def clear(self) -> None:
        self._raised = False
        self._wakeup.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        return self._raised or self._wakeup.wait(timeout)
