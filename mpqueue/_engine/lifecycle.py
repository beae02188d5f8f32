"""Where a pool is in its life. It only moves forward, and may skip states.

new ── first use ─▶ open ─▶ broken ─▶ draining ─▶ stopping ─▶ closed
"""

from __future__ import annotations

import enum
import math
import os
import threading
import time


class State(enum.IntEnum):
    NEW = enum.auto()
    """No process or thread has been started."""
    OPEN = enum.auto()
    BROKEN = enum.auto()
    """No worker will run a job again, so each fails with the cause."""
    DRAINING = enum.auto()
    """Only callbacks and listeners, and the threads that wait for the drain, may still submit."""
    STOPPING = enum.auto()
    """Nothing is accepted, and what waits is cancelled. What runs is interrupted if there is a `stop_at`."""
    CLOSED = enum.auto()
    """The last job has ended."""


class Lifecycle:
    """It takes no lock, since a signal handler or the garbage collector may close a pool at any moment."""

    def __init__(self, name: str) -> None:
        self.started = False
        self.accepting = True
        """Whether it has come no further than `OPEN`. This and `started` spare `submit` the look at `state`."""
        self.stop_at = math.inf
        """When the grace of a stop ends."""
        self.insiders: list[int] = []
        """The threads that may submit while it drains."""
        self._name, self._pid = name, os.getpid()
        self._reached = [State.NEW]

    @property
    def state(self) -> State:
        return max(self._reached)

    @property
    def broken(self) -> bool:
        return State.BROKEN in self._reached

    @property
    def inherited(self) -> bool:
        """Whether this is a copy in a forked child, where the pool's threads are gone."""
        return self._pid != os.getpid()

    def advance(self, state: State, grace: float | None = None) -> None:
        self.started |= state is State.OPEN
        if state > State.OPEN:
            self.accepting = False
        if state not in self._reached:
            self._reached.append(state)
        if grace is not None:
            self.stop_at = min(self.stop_at, time.monotonic() + min(grace, 1e9))

    def refuse_if_closed(self) -> None:
        if self.inherited:
            raise RuntimeError(f"pool {self._name!r} belongs to the parent process; make a new one here")
        state = self.state
        if state > State.DRAINING or (state is State.DRAINING and threading.get_ident() not in self.insiders):
            raise RuntimeError("cannot schedule new futures after shutdown")
