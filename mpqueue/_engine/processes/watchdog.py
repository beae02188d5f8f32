"""Deadlines and interrupts.

A job is ended in one way only: its worker is told to raise `Interrupted` and exit, and is killed if it does not.
The job fails when the worker is gone.
"""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..._channel.scoreboard import ANY_ITEM, Row
from ..._worker import footprint, tree
from ..._worker.context import INTERRUPT
from ...errors import ErrorWithStack, JobKilled, JobTimeout, WorkerCrashed
from ..job import Job
from .deadlock import DeadlockWatch
from .pauses import Pauses
from .stack_file import StackFile

PATIENCE = 0.25
"""Seconds from an interrupt to the kill: the time that `finally` blocks have."""
_PATIENCE_ON_STOP = 0.5
RESEND = 0.02
"""Seconds between interrupts, since a signal that comes just before a blocking call is not noticed."""
_STACK_WAIT = 0.15  # the longest that a kill waits for the job's stack


class _Order:
    """The decision to end what a worker is running. A `gentle` one waits for critical sections."""

    def __init__(
        self,
        ticket: int,
        item: int,
        error: BaseException,
        patience: float = PATIENCE,
        *,
        gentle: bool = False,
    ) -> None:
        self.ticket, self.item, self.error, self.gentle = ticket, item, error, gentle
        self.patience = _PATIENCE_ON_STOP if gentle else patience
        self.since = time.monotonic()
        self.programs: set[Any] = set()
        """Those that the job has started."""

    def applies(self, row: Row) -> bool:
        return row.ticket == self.ticket and self.item in (ANY_ITEM, row.items)


class Watchdog:
    def __init__(
        self,
        max_memory: int | None,
        running_item: Callable[[Row], tuple[int, int, float]],
        pauses: Pauses,
    ) -> None:
        self.left_behind: Sequence[str] = ()
        """The names of the caller's threads that a worker might wait for in vain."""
        self._max_memory, self._running_item = max_memory, running_item
        self._pauses = pauses
        self._orders: dict[int, _Order] = {}
        self._deadlocks: dict[int, DeadlockWatch] = {}

    def check(
        self, row: Row, pid: int, stack: StackFile, job: Job | None, stop_at: float, now: float
    ) -> float:
        """Returns the seconds until the next look at this worker is due."""
        order = self._orders.get(row.index)
        if order and not order.applies(row):
            del self._orders[row.index]
            order, row.order = None, 0
        if job is None:
            return math.inf
        if order is None or order.gentle:
            wanted = self._judge(job, row, pid, stop_at, now)
            if not isinstance(wanted, _Order):
                return wanted
            if order is None or not wanted.gentle:
                wanted.programs.update(order.programs if order else (), tree.descendants(pid))
                order = self._orders[row.index] = wanted
                stack.forget()
                row.order_item, row.gentle, row.order = order.item, order.gentle, order.ticket
        overdue = max(0, self._pauses.age(order.since, now)) - order.patience
        if order.gentle and row.critical:
            order.since = now
        elif overdue < 0:
            tree.send(pid, INTERRUPT)
        elif overdue < _STACK_WAIT and isinstance(order.error, ErrorWithStack) and not stack.is_complete():
            stack.force(pid)
            return 0.002
        else:
            order.programs.update(tree.descendants(pid))
            if order.applies(row):
                tree.kill_group(pid)
        return RESEND

    def release(self, row: Row) -> BaseException | None:
        """The worker has exited. Returns the error for its job, if that was to be ended."""
        if order := self._orders.pop(row.index, None):
            tree.kill_each(order.programs)
        return order.error if order and order.applies(row) else None

    def deadlock(self, row: Row, pid: int) -> str | None:
        if not self.left_behind:
            return None
        now, watch = time.monotonic(), self._deadlocks.get(row.index)
        if watch is None or watch.pid != pid:
            watch = self._deadlocks[row.index] = DeadlockWatch(pid, self.left_behind, now)
        return watch.check(now)

    def _judge(self, job: Job, row: Row, pid: int, stop_at: float, now: float) -> _Order | float:
        """An order, or the seconds for which the job may run on."""
        limit, left = job.options.time_limit, math.inf
        if job.refusal is not None:
            return _Order(job.ticket, ANY_ITEM, job.refusal)
        if limit and (left := limit - self._pauses.age(row.started / 1e9, now)) <= 0:
            ticket, item, age = self._running_item(row)
            if ticket == job.ticket and age >= limit:
                return _Order(ticket, item, JobTimeout(f"{job.label} ran past its time limit of {limit:g} s"))
        if (most := self._max_memory) and (used := footprint.past(pid, most)):
            why = f"its worker's memory reached {used} bytes, past max_memory={most}, and it got SIGKILL"
            error = WorkerCrashed(f"{job.label} crashed: {why}", -signal.SIGKILL)
            return _Order(job.ticket, ANY_ITEM, error, patience=0)
        if stuck := self.deadlock(row, pid):
            error = WorkerCrashed(f"{job.label} is stuck: its worker {stuck}", -signal.SIGKILL)
            return _Order(job.ticket, row.items, error)
        if stop_at < math.inf:
            return _Order(job.ticket, ANY_ITEM, stopped(job), gentle=now < stop_at)
        return max(left, 0)


def stopped(job: Job) -> JobKilled:
    return JobKilled(f"{job.label} was interrupted, because the pool was stopped")
