"""Deadlines and interrupts.

A job is ended in one way only: its worker is told to raise `Interrupted` and exit, and is killed if it does not.
The job fails when the worker is gone.
"""

from __future__ import annotations

import math
import signal
import time
from typing import TYPE_CHECKING, Any

from .._channel.scoreboard import ANY_ITEM, LEAVING, READY, Row
from .._worker import tree
from .._worker.context import INTERRUPT
from ..errors import JobKilled, JobTimeout, WorkerCrashed
from ..events import logger
from .batches import Batch
from .deadlock import DeadlockWatch
from .future import Future

if TYPE_CHECKING:
    from .crew import Seat
    from .dispatch import Dispatcher

_PATIENCE = 0.25  # from an interrupt to the kill: the time that `finally` blocks have
_PATIENCE_ON_STOP = 0.5
_RESEND = 0.02  # a signal that comes just before a blocking call is not noticed
_LINGER = 5.0  # for a worker that is done, but has threads that are not
_LINGERED = (
    "%s: worker %d was killed %g s after its last job, because a thread kept it from exiting. "
    "If that was a multiprocessing.Queue's, read the queue sooner: what it had not sent is lost"
)


class Order:
    """The decision to end what a worker is running."""

    def __init__(self, ticket: int, item: int, error: BaseException, *, gentle: bool = False) -> None:
        self.ticket, self.item, self.error, self.gentle = ticket, item, error, gentle
        self.since = time.monotonic()

    def applies(self, row: Row) -> bool:
        return row.ticket == self.ticket and self.item in (ANY_ITEM, row.items)


class Supervisor:
    def __init__(self, ledger: Dispatcher) -> None:
        self._ledger, self._crew = ledger, ledger.crew
        self._watches: dict[int, DeadlockWatch] = {}

    def supervise(self, harvested_at: float) -> float:
        """End what has to end. Returns the seconds until the next look is due."""
        self._tell_starts(int(harvested_at * 1e9))
        due = math.inf
        for seat in self._crew.seats:
            if seat.taken and seat.pid:
                self._watch_start(seat, seat.pid)
                due = min(due, self._watch_job(seat, seat.pid), self._watch_leaving(seat, seat.pid))
        return due

    def _tell_starts(self, before: int) -> None:
        """A short job's start is told with its end. This is for the others."""
        for seat in self._crew.seats:
            job = self._ledger.jobs.get(ticket := seat.row.ticket)
            if job and job._story and job._position >= 0 and self._ledger.has_started(job):
                started = seat.row.started
                if started < before and seat.row.ticket == ticket:
                    self._ledger.review.note_start(job, seat.row.index, started)

    def _deadlock(self, row: Row, pid: int) -> str | None:
        left_behind, now = self._crew.template.left_behind, time.monotonic()
        if not left_behind or self._ledger.may_wait_for_ever:
            return None
        watch = self._watches.get(row.index)
        if watch is None or watch.pid != pid:
            watch = self._watches[row.index] = DeadlockWatch(pid, left_behind, now)
        return watch.check(now)

    def _watch_start(self, seat: Seat, pid: int) -> None:
        if seat.row.state < READY and (why := self._deadlock(seat.row, pid)):
            seat.stuck = f"a worker's initializer is stuck: the worker {why}"
            tree.kill_group(pid)

    def _watch_job(self, seat: Seat, pid: int) -> float:
        row = seat.row
        if seat.order and not seat.order.applies(row):
            seat.order, seat.strays, row.order = None, set(), 0
        job = self._ledger.jobs.get(row.ticket)
        if job is None:
            return math.inf
        if isinstance(job, Batch):
            job.relieve(row, self._ledger.ring.lock)
        if seat.order is None or seat.order.gentle:
            wanted = self._judge(job, row, pid)
            if not isinstance(wanted, Order):
                return wanted
            if seat.order is None or not wanted.gentle:
                seat.order = wanted
                seat.strays.update(tree.descendants(pid))
                row.order_item, row.gentle, row.order = wanted.item, wanted.gentle, wanted.ticket
        order, now = seat.order, time.monotonic()
        if order.gentle and row.critical:
            order.since = now
        elif now - order.since < (_PATIENCE_ON_STOP if order.gentle else _PATIENCE):
            tree.send(pid, INTERRUPT)
        else:
            seat.strays.update(tree.descendants(pid))
            if order.applies(row):
                tree.kill_group(pid)
        return _RESEND

    def _judge(self, job: Future[Any], row: Row, pid: int) -> Order | float:
        """An order, or the seconds for which the job may run on."""
        ledger, limit, left = self._ledger, job._terms.time_limit, math.inf
        if job._doom:
            return Order(job._ticket, ANY_ITEM, job._doom)
        if limit and (left := limit - _age(row)) <= 0:
            with ledger.ring.lock.held():  # makes sure that the ticket and the time belong together
                ticket, (item, age) = row.ticket, row.running_item()
            if ticket == job._ticket and age >= limit:
                return Order(
                    ticket, item, JobTimeout(f"{job._label()} ran past its time limit of {limit:g} s")
                )
        if (most := ledger.settings.max_memory) and (used := tree.memory_past(pid, most)):
            why = f"its worker's memory reached {used} bytes, past max_memory={most}, and it got SIGKILL"
            order = Order(
                job._ticket, ANY_ITEM, WorkerCrashed(f"{job._label()} crashed: {why}", -signal.SIGKILL)
            )
            order.since -= _PATIENCE
            return order
        if stuck := self._deadlock(row, pid):
            error = WorkerCrashed(f"{job._label()} is stuck: its worker {stuck}", -signal.SIGKILL)
            return Order(job._ticket, row.items, error)
        if ledger.stop_at is not None:
            return Order(job._ticket, ANY_ITEM, stopped(job), gentle=time.monotonic() < ledger.stop_at)
        return max(left, 0)

    def _watch_leaving(self, seat: Seat, pid: int) -> float:
        """Threads that jobs left behind can keep a worker from exiting. That is borne while it harms nobody."""
        ledger = self._ledger
        if self._crew.dismissed_at is not None:
            waited = time.monotonic() - self._crew.dismissed_at
        elif seat.row.state == LEAVING and ledger.jobs:
            waited = _age(seat.row)
        else:
            return math.inf
        left = (_LINGER if ledger.stop_at is None else _PATIENCE) - waited
        if left <= 0 and seat.killed != pid:
            seat.killed = pid
            tree.send(pid, signal.SIGKILL)
            if seat.row.state == LEAVING and ledger.stop_at is None:
                ledger.courier.post(logger.warning, _LINGERED, ledger.settings.name, seat.row.index, _LINGER)
        return max(left, _RESEND)


def stopped(job: Future[Any]) -> JobKilled:
    return JobKilled(f"{job._label()} was interrupted, because the pool was stopped")


def _age(row: Row) -> float:
    return (time.monotonic_ns() - row.started) / 1e9
