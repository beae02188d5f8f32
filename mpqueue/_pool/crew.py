"""The workers as the monitor sees them: births and deaths. Liveness comes from the kernel, through the template."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._channel.layout import URGENT
from .._channel.scoreboard import INITIALIZING, READY, Row
from .._codec.exceptions import describe
from .._worker import tree
from .._worker.plan import EXITED, SPAWNED
from ..errors import WorkerCrashed
from ..events import logger
from .fault import Fault
from .future import Future
from .launch import Template
from .records import WorkerInfo
from .supervisor import Order, stopped

if TYPE_CHECKING:
    from .dispatch import Dispatcher

_MOST_KILLED_STARTS = 5

_CAUSES = {
    signal.SIGKILL: "by the system for lack of memory, or by another program",
    signal.SIGSEGV: "for a bad memory access in native code",
    signal.SIGBUS: "for a bad memory access in native code",
    signal.SIGABRT: "because native code gave up",
}


class Seat:
    """An index, and the worker that has it now."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.taken = True
        """A worker lives, or has been asked for."""
        self.pid: int | None = None
        self.killed: int | None = None
        """The last pid that was killed for not exiting."""
        self.jobs_done = 0
        self.order: Order | None = None
        self.stuck: str | None = None
        """Why the worker was killed before it was ready."""
        self.strays: set[Any] = set()
        """Programs that the ordered job has started."""
        self.process: Any = None
        """psutil's handle, which remembers the CPU time from one call of `workers()` to the next."""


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
            if order:
                return order.error
            if ledger.stop_at is not None and code == 1:  # it saw the stop by itself, at a critical section
                return stopped(job)
            return WorkerCrashed(f"{job._label()} crashed: {fate}", code)

        ledger.recover(row, explain)
        ledger.ring.wake_all()
        crash = WorkerCrashed(f"worker {row.index} {_fate(code)}", code) if code and not order else None
        ledger.review.announce_worker("worker_exited", row.index, crash)
        state, seat.jobs_done = row.state, row.done
        seat.order, seat.strays, seat.process = None, set(), None
        row.clear()
        if self.dismissed_at is not None or ledger.stop_at is not None:
            seat.taken = False
        elif seat.stuck:
            self._give_up(seat, seat.stuck, code, None)
        elif state >= READY or self._may_try_again(state, code):
            if state >= READY:
                self._killed_starts = 0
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
