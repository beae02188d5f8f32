"""Starts and replaces the worker processes, and says what has happened to them.

Whether a worker lives is learnt from the kernel, through the template.
"""

from __future__ import annotations

import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._channel.ring import CallerEnd
from .._channel.scoreboard import INITIALIZING, LEAVING, READY, Row
from .._codec.exceptions import describe
from .._tuples import NamedTuple
from .._worker import tree
from .._worker.plan import BUSY_EVERY, EXITED, NOT_FORKED, PAUSED, REPLACED, RESUMED, SPAWNED
from ..errors import WorkerCrashed
from .job import Job
from .launch import Template
from .pauses import Pauses
from .records import WorkerInfo
from .settings import Settings
from .stored_error import StoredError
from .watchdog import PATIENCE, RESEND, Watchdog, stopped

_MOST_KILLED_STARTS = 5
_LINGER = 5.0  # for a worker that is done, but has threads that are not
_CONTINUE_AFTER, _KILL_AFTER = 0.3, 2.0  # for stopped workers, while the ring's lock cannot be had

_CAUSES = {
    signal.SIGKILL: "by the system for lack of memory, or by another program",
    signal.SIGSEGV: "for a bad memory access in native code",
    signal.SIGBUS: "for a bad memory access in native code",
    signal.SIGABRT: "because native code gave up",
}


class Started(NamedTuple):
    row: Row


class Exited(NamedTuple):
    """The row is left as it was until the next event is asked for."""

    row: Row
    crash: WorkerCrashed | None
    """Unless it was told to leave."""
    explain: Callable[[Job], BaseException]
    """Gives the error for the job that died with it."""


class Broken(NamedTuple):
    """No worker is left, and none can start."""

    why: str
    exitcode: int | None
    cause: StoredError | None

    def error(self, label: str) -> WorkerCrashed:
        cause = self.cause.peek() if self.cause else None
        detail = "" if cause is None else f": {describe(cause)}"
        error = WorkerCrashed(f"{label} cannot run: {self.why}{detail}", self.exitcode)
        error.__cause__, error.started = cause, False
        return error


class Notice(NamedTuple):
    level: int
    text: str
    cause: StoredError | None = None


WorkerEvent = Started | Exited | Broken | Notice


class Workers:
    """None at all: what a pool has before its start, and an inline one always."""

    def __init__(self) -> None:
        self.restarts = 0
        self.start_errors: dict[int, StoredError] = {}
        """What the initializer raised, by the worker's index."""

    def events(self, readable: bool) -> Iterator[WorkerEvent]:
        """`readable` says whether the template has news."""
        return iter(())

    def supervise(self, jobs: Mapping[int, Job], stop_at: float) -> float:
        """End what has to end. Returns the seconds until the next look is due."""
        return math.inf

    def dismiss(self) -> None:
        """No job will come any more."""


class _Worker:
    """An index, and the process that has it now."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.wanted = True
        """A process lives, or has been asked for."""
        self.pid: int | None = None
        self.jobs_done = 0
        self.killed = False
        self.stuck: str | None = None
        """Why it was killed before it was ready."""
        self.process: Any = None
        """psutil's handle, which remembers the CPU time from one call of `workers()` to the next."""


class Processes(Workers):
    def __init__(
        self, settings: Settings, ring: CallerEnd, template: Template, watchdog: Watchdog, pauses: Pauses
    ) -> None:
        super().__init__()
        self.template = template
        self._settings, self._ring, self._watchdog, self._pauses = settings, ring, watchdog, pauses
        self._all = [_Worker(row) for row in ring.rows]
        self._notices: list[Notice] = []
        self._stop_at = self._stop_seen_at = self._dismissed_at = math.inf
        self._told_busy_at = time.monotonic()
        self._killed_starts = 0
        ring.lock.on_stall = self._free_the_lock
        template.ask_for(range(settings.workers))

    def events(self, readable: bool) -> Iterator[WorkerEvent]:
        while self._notices:
            yield self._notices.pop(0)
        if not readable:
            return
        if not (news := self.template.news()):
            code = self.template.reap()
            self.template.end()
            yield Broken(f"the pool's template process {_fate(code)}", code, None)
            self._dismissed_at = time.monotonic()
            yield from self._replace_all(code)
        for kind, index, number in news:
            worker = self._all[index]
            if kind == SPAWNED:
                worker.pid = number
                yield Started(worker.row)
            elif kind == EXITED:
                yield from self._replace(worker, number, f"(pid {worker.pid}) {_fate(number)}")
            elif kind == NOT_FORKED:
                yield from self._give_up(
                    worker, f"a worker could not be forked: {os.strerror(number)}", None, None
                )
            elif kind == REPLACED:
                yield from self._replace_all(self.template.reap(number))
            elif kind == PAUSED:
                self._pauses.begin(number / 1e9)
            elif kind == RESUMED:
                self._pauses.end(number / 1e9)

    def _replace_all(self, code: int | None) -> Iterator[WorkerEvent]:
        self._pauses.end(time.monotonic())
        pids = self._kill_all()
        deadline = time.monotonic() + 1
        while any(map(tree.exists, pids)) and time.monotonic() < deadline:  # or their rows might still change
            time.sleep(0.001)
        ready = any(worker.row.state >= READY for worker in self._all)
        self._killed_starts = 0 if ready else self._killed_starts + 1
        for worker in [each for each in self._all if each.wanted]:
            yield from self._replace(
                worker, -signal.SIGKILL, f"died when the pool's template process {_fate(code)}"
            )

    def _replace(self, worker: _Worker, code: int, fate: str) -> Iterator[WorkerEvent]:
        row, ordered = worker.row, self._watchdog.release(worker.row)
        stopping = self._stop_at < math.inf

        def explain(job: Job) -> BaseException:
            if ordered is not None:
                return ordered
            if stopping and code == 1:  # it saw the stop by itself, at a critical section
                return stopped(job)
            return WorkerCrashed(f"{job.label} crashed: its worker {fate}", code)

        crashed = code and ordered is None
        yield Exited(row, WorkerCrashed(f"worker {row.index} {fate}", code) if crashed else None, explain)
        state, worker.jobs_done, worker.process, worker.killed = row.state, row.done, None, False
        row.clear()
        if stopping or self._dismissed_at < math.inf or not worker.wanted:
            worker.wanted = False
        elif worker.stuck:
            yield from self._give_up(worker, worker.stuck, code, None)
        elif self._may_try_again(state, code):
            worker.pid = None
            self.restarts += 1
            self.template.ask_for([row.index])
        elif cause := self.start_errors.pop(row.index, None):
            yield from self._give_up(worker, "a worker's initializer failed", code, cause)
        else:
            yield from self._give_up(worker, f"a worker {fate} in its initializer", code, None)

    def _may_try_again(self, state: int, code: int) -> bool:
        """A kill from outside says nothing against the initializer, unless it keeps coming there."""
        if state >= READY:
            self._killed_starts = 0
        elif code != -signal.SIGKILL:
            return False
        elif state == INITIALIZING and self._settings.setup.initializer:
            self._killed_starts += 1
        return self._killed_starts < _MOST_KILLED_STARTS

    def _give_up(
        self, worker: _Worker, why: str, code: int | None, cause: StoredError | None
    ) -> Iterator[WorkerEvent]:
        worker.wanted = False
        if self.are_gone():
            yield Broken(why, code, cause)
        elif any(other.wanted and other.row.state >= READY for other in self._all):
            yield Notice(
                logging.ERROR,
                f"{self._settings.name} goes on without worker {worker.row.index}: {why}",
                cause,
            )

    def supervise(self, jobs: Mapping[int, Job], stop_at: float) -> float:
        now, due = time.monotonic(), math.inf
        if stop_at < self._stop_at:
            self._ring.announce_stop()
            self._stop_at, self._stop_seen_at = stop_at, now
        if self.template.has_news():  # it may be of a pause that began before `now`
            return 0
        if now - self._told_busy_at > BUSY_EVERY:
            self._told_busy_at = now
            self.template.tell_busy()
        stop_at += self._pauses.between(self._stop_seen_at, now)
        self._ring.wake_if_overlooked()
        for worker in self._all:
            if worker.wanted and worker.pid:
                row, pid = worker.row, worker.pid
                due = min(due, self._watchdog.check(row, pid, jobs.get(row.ticket), stop_at, now))
                due = min(due, self._hasten_exit(worker, pid, now, needed=bool(jobs)))
                if row.state < READY and (why := self._watchdog.deadlock(row, pid)):
                    worker.stuck = f"a worker's initializer is stuck: the worker {why}"
                    tree.kill_group(pid)
        return 0 if self._notices else due

    def _hasten_exit(self, worker: _Worker, pid: int, now: float, *, needed: bool) -> float:
        """Threads that jobs left behind can keep a worker from exiting. That is allowed while it harms nobody."""
        leaving, stopping = worker.row.state == LEAVING, self._stop_at < math.inf
        since = worker.row.started / 1e9 if leaving and needed else self._dismissed_at
        left = (PATIENCE if stopping else _LINGER) - self._pauses.age(since, now)
        if left <= 0 and not worker.killed:
            worker.killed = True
            tree.send(pid, signal.SIGKILL)
            if leaving and not stopping:
                text = (
                    f"{self._settings.name}: worker {worker.row.index} was killed {_LINGER:g} s after its last job, "
                    "because a thread kept it from exiting. If that was a multiprocessing.Queue's, read the queue "
                    "sooner: what it had not sent is lost"
                )
                self._notices.append(Notice(logging.WARNING, text))
        return max(left, RESEND)

    def _free_the_lock(self, waited: float) -> None:
        """A worker that was stopped inside the ring's lock holds everyone up. Only a debugger can keep it stopped."""
        if waited >= _CONTINUE_AFTER:
            # The news of its pid may be unread, since the scheduler is waiting for the lock too.
            for pid in filter(tree.is_stopped, self.template.children()):
                tree.send(pid, signal.SIGKILL if waited >= _KILL_AFTER else signal.SIGCONT)

    def dismiss(self) -> None:
        self._dismissed_at = time.monotonic()
        self._ring.dismiss_workers()

    def abandon(self) -> None:
        self._kill_all()
        for worker in self._all:
            worker.wanted = False

    def _kill_all(self) -> list[int]:
        pids = [worker.pid for worker in self._all if worker.wanted and worker.pid]
        for pid in pids:
            tree.kill_each(tree.descendants(pid))
            tree.kill_group(pid)
        return pids

    def are_gone(self) -> bool:
        return not any(worker.wanted for worker in self._all)

    def have_pids(self) -> bool:
        return all(worker.pid or not worker.wanted for worker in self._all)

    def describe(self, index: int, jobs: Mapping[int, Job], *, closed: bool) -> WorkerInfo:
        """Any thread may call this. It leaves out the figures that `measure` adds."""
        worker = self._all[index]
        if closed or not worker.wanted:
            return WorkerInfo(index, worker.pid, "stopped", "", None, worker.jobs_done, 0, 0.0)
        row = worker.row
        if row.state < READY or not (job := jobs.get(row.ticket)):
            return WorkerInfo(
                index, worker.pid, "idle" if row.state >= READY else "starting", "", None, row.done, 0, 0.0
            )
        return WorkerInfo(index, worker.pid, "running", row.status, job.id_at(row.items), row.done, 0, 0.0)

    def measure(self, info: WorkerInfo) -> tuple[int, float]:
        """Its resident bytes, and its share of a core since the last call."""
        import psutil

        worker = self._all[info.index]
        try:
            if info.pid and info.state != "stopped":
                known = worker.process
                worker.process = process = (
                    known if known and known.pid == info.pid else psutil.Process(info.pid)
                )
                return process.memory_info().rss, process.cpu_percent()
        except psutil.Error:
            pass
        return 0, 0.0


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
