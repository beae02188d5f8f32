"""The workers as the monitor sees them: births, deaths, deadlines and interrupts.

Liveness comes from the operating system, through the template. A job is ended in one way only: its worker is
told to raise `Interrupted` and exit, and is killed if it does not. The job fails when the worker is gone.
"""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._codec.exceptions import describe
from .._shm.layout import URGENT
from .._shm.scoreboard import ANY_ITEM, INITIALIZING, LEAVING, READY, Row
from .._worker import tree
from .._worker.context import INTERRUPT
from .._worker.plan import EXITED, SPAWNED
from ..errors import JobKilled, JobTimeout, WorkerCrashed
from ..events import logger
from .batches import Batch
from .fault import Fault
from .future import Future
from .launch import Template
from .records import WorkerInfo

if TYPE_CHECKING:
    from .dispatch import Dispatcher

_PATIENCE = 0.25  # from an interrupt to the kill: the time that `finally` blocks have
_PATIENCE_ON_STOP = 0.5
_RESEND = 0.02  # a signal that comes just before a blocking call is not noticed
_LINGER = 5.0  # for a worker that is done, but has threads that are not
_LINGERED = (
    "%s: worker %d was killed %g s after its last job, because a thread kept it from exiting. "
    "If that was a multiprocessing.Queue's, read the queue sooner: what it had not sent is lost"
)
_MOST_KILLED_STARTS = 5

_CAUSES = {
    signal.SIGKILL: "by the system for lack of memory, or by another program",
    signal.SIGSEGV: "for a bad memory access in native code",
    signal.SIGBUS: "for a bad memory access in native code",
    signal.SIGABRT: "because native code gave up",
}


class Order:
    """The decision to end what a worker is running."""

    def __init__(self, ticket: int, item: int, error: BaseException, *, gentle: bool = False) -> None:
        self.ticket, self.item, self.error, self.gentle = ticket, item, error, gentle
        self.since = time.monotonic()

    def applies(self, row: Row) -> bool:
        return row.ticket == self.ticket and self.item in (ANY_ITEM, row.items)


class Seat:
    """An index, and the worker that has it now."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.taken = True
        """A worker lives, or has been asked for."""
        self.pid: int | None = None
        self.killed: int | None = None
        self.jobs_done = 0
        self.order: Order | None = None
        self.strays: set[Any] = set()
        self.process: Any = None


class Crew:
    def __init__(self, ledger: Dispatcher, template: Template) -> None:
        self.template = template
        self.seats = [Seat(row) for row in ledger.ring.rows]
        self.dismissed_at: float | None = None
        self._ledger = ledger
        self._killed_starts = 0
        self._ask_for([seat.row.index for seat in self.seats])

    def is_gone(self) -> bool:
        return not any(seat.taken for seat in self.seats)

    # Births and deaths.

    def hear_template(self) -> None:
        """Take one message from the template."""
        try:
            kind, index, detail = self.template.link.recv()
        except (EOFError, OSError):
            code = self.template.reap()
            with self._ledger.mutex:
                self._ledger.harvest(URGENT)
                self.abandon(f"the pool's template process {_fate(code)}", code, None)
            return
        seat = self.seats[index]
        if kind == EXITED:
            tree.kill_each(seat.strays)
        with self._ledger.mutex:
            if kind == SPAWNED:
                seat.pid = detail
                self._ledger.review.announce_worker("worker_started", index)
            elif kind == EXITED:
                self._bury(seat, detail)
            else:
                self._give_up(seat, f"a worker could not be forked: {detail}", None, None)

    def abandon(self, why: str, code: int | None, cause: Fault | None) -> None:
        """Kill all workers, and fail all jobs from now on."""
        for seat in self.seats:
            if seat.taken and seat.pid:
                tree.kill_each(tree.descendants(seat.pid))
                tree.kill_group(seat.pid)
            seat.taken = False
        if not self._ledger.broken:
            self._ledger.break_down(_crashes(why, code, cause))

    def _bury(self, seat: Seat, code: int) -> None:
        ledger, row, order = self._ledger, seat.row, seat.order
        if order and not order.applies(row):
            order = None
        fate = f"its worker (pid {seat.pid}) {_fate(code)}"

        def explain(job: Future[Any]) -> BaseException:
            return order.error if order else WorkerCrashed(f"{job._label()} crashed: {fate}", code)

        ledger.recover(row, explain)
        ledger.ring.wake_all()
        crash = WorkerCrashed(f"worker {row.index} {_fate(code)}", code) if code and not order else None
        ledger.review.announce_worker("worker_exited", row.index, crash)
        state, seat.jobs_done = row.state, row.done
        seat.order, seat.strays, seat.process = None, set(), None
        row.clear()
        if self.dismissed_at is not None or ledger.stop_at is not None:
            seat.taken = False
        elif state >= READY or self._may_try_again(state, code):
            self._killed_starts *= state < READY
            seat.pid = None
            ledger.restarts += 1
            self._ask_for([row.index])
        elif packet := ledger.notes.start_failures.pop(row.index, None):
            self._give_up(
                seat, "a worker's initializer failed", code, Fault.packed(ledger.codec, packet, None)
            )
        else:
            self._give_up(seat, f"a worker {_fate(code)} in its initializer", code, None)

    def _may_try_again(self, state: int, code: int) -> bool:
        """A kill from outside says nothing against the initializer, unless it keeps coming there."""
        if code != -signal.SIGKILL:
            return False
        if state == INITIALIZING and self._ledger.settings.setup.initializer:
            self._killed_starts += 1
        return self._killed_starts < _MOST_KILLED_STARTS

    def _give_up(self, seat: Seat, why: str, code: int | None, cause: Fault | None) -> None:
        seat.taken = False
        if self.is_gone():
            self.abandon(why, code, cause)
        elif any(other.taken and other.row.state >= READY for other in self.seats):
            error = cause.peek() if cause else None
            message = f"{self._ledger.settings.name} goes on without worker {seat.row.index}: {why}"
            self._ledger.courier.post(lambda: logger.error("%s", message, exc_info=error))

    def _ask_for(self, indexes: list[int]) -> None:
        with contextlib.suppress(OSError):  # its death is the next thing to be heard
            self.template.link.send(indexes)

    def dismiss(self) -> None:
        self.dismissed_at = time.monotonic()
        self._ledger.ring.dismiss_workers()

    # Deadlines and interrupts.

    def supervise(self, harvested_at: float) -> float:
        """End what has to end. Returns the seconds until the next look is due."""
        self._tell_starts(int(harvested_at * 1e9))
        due = math.inf
        for seat in self.seats:
            if seat.taken and seat.pid:
                due = min(due, self._watch_job(seat, seat.pid), self._watch_leaving(seat, seat.pid))
        return due

    def _tell_starts(self, before: int) -> None:
        """A short job's start is told with its end. This is for the others."""
        for seat in self.seats:
            job = self._ledger.jobs.get(ticket := seat.row.ticket)
            if job and job._story and job._position >= 0 and self._ledger.has_started(job):
                started = seat.row.started
                if started < before and seat.row.ticket == ticket:
                    self._ledger.review.note_start(job, seat.row.index, started)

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
        if ledger.stop_at is not None:
            error = JobKilled(f"{job._label()} was interrupted, because the pool was stopped")
            return Order(job._ticket, ANY_ITEM, error, gentle=time.monotonic() < ledger.stop_at)
        return max(left, 0)

    def _watch_leaving(self, seat: Seat, pid: int) -> float:
        """Threads that jobs left behind can keep a worker from exiting. That is borne while it harms nobody."""
        ledger = self._ledger
        if self.dismissed_at is not None:
            waited = time.monotonic() - self.dismissed_at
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

    # For `Pool.workers()`.

    def describe(self) -> list[WorkerInfo]:
        ledger = self._ledger
        if not ledger.cannot_wait_here():
            ledger.await_progress(lambda: all(seat.pid or not seat.taken for seat in self.seats), 5)
        return [self._describe(seat, index) for index, seat in enumerate(self.seats)]

    def _describe(self, seat: Seat, index: int) -> WorkerInfo:
        import psutil

        with self._ledger.mutex:
            if not seat.taken or self._ledger.foreign:
                return WorkerInfo(index, seat.pid, "stopped", "", None, seat.jobs_done, 0, 0.0)
            row, pid = seat.row, seat.pid
            job = self._ledger.jobs.get(row.ticket)
            state: Any = "starting" if row.state < READY else "running" if job else "idle"
            known = index, pid, state, row.status if job else "", job and job.id, row.done
        try:
            if pid:
                process = seat.process = (
                    seat.process if seat.process and seat.process.pid == pid else psutil.Process(pid)
                )
                return WorkerInfo(*known, process.memory_info().rss, process.cpu_percent())
        except psutil.Error:
            pass
        return WorkerInfo(*known, 0, 0.0)


def _age(row: Row) -> float:
    return (time.monotonic_ns() - row.started) / 1e9


def _fate(code: int | None) -> str:
    if code is None:
        return "died"
    if code >= 0:
        return f"exited with code {code}"
    try:
        signum = signal.Signals(-code)
    except ValueError:
        return f"was killed by signal {-code}"
    return f"was killed by {signum.name}" + (f", most likely {_CAUSES[signum]}" if signum in _CAUSES else "")


def _crashes(why: str, code: int | None, cause: Fault | None) -> Callable[[Future[Any]], Fault]:
    """Gives each job of a broken pool its error. Only the first is logged if nobody looks."""
    given = [False]

    def fault_for(job: Future[Any]) -> Fault:
        message = f"{job._label()} cannot run: {why}"

        def load() -> BaseException:
            error = WorkerCrashed(f"{message}: {describe(cause.peek())}" if cause else message, code)
            error.__cause__ = cause.peek() if cause else None
            return error

        quiet, given[0] = given[0], True
        return Fault(load, quiet=quiet)

    return fault_for
