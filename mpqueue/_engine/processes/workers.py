"""Starts and replaces the worker processes, and says what has happened to them.

Whether a worker lives is learnt from the kernel, through the template.
"""

from __future__ import annotations

import errno
import logging
import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..._channel.layout import DECLARED, SHORTHANDED
from ..._channel.ring import CallerEnd
from ..._channel.scoreboard import INITIALIZING, LEAVING, READY, Row
from ..._codec.exceptions import describe
from ..._tuples import NamedTuple
from ..._worker import tree
from ..._worker.context import INTERRUPT
from ..._worker.plan import (
    BUSY,
    BUSY_EVERY,
    CLOSING,
    EXITED,
    NOT_FORKED,
    PAUSED,
    REPLACED,
    RESUMED,
    SPAWNED,
    STACK_FILE,
    TOO_LARGE,
)
from ...errors import ErrorWithStack, WorkerCrashed, WorkerKilled
from ..job import Job
from ..maps.batch import Batch
from ..records import WorkerInfo
from ..settings import Settings
from ..stored_error import StoredError
from .pauses import Pauses
from .stack_file import StackFile
from .template import Template
from .watchdog import PATIENCE, RESEND, Watchdog, stopped

PROCESS_LIMITS = "Processes and threads are limited by ulimit -u, ulimit -v, and a container's pids limit"

_MOST_KILLED_STARTS = 5
_LINGER = 5.0  # for a worker that is done, but has threads that are not
_TERMINATE_WAIT = 0.5  # for a worker that is in C, and so cannot see that it is to terminate
_CONTINUE_AFTER, _KILL_AFTER = 0.3, 2.0  # for stopped workers, while the ring's lock cannot be had

_CAUSES = {
    signal.SIGKILL: "by the system for lack of memory, or by another program",
    signal.SIGSEGV: "for a bad memory access in native code",
    signal.SIGBUS: "for a bad memory access in native code",
    signal.SIGABRT: "because native code gave up",
}
_TOO_LARGE = (
    "was killed because memory was about to run out, and it had the most: {} bytes. "
    "The kernel would have killed every process of the container, which has memory.oom.group set"
)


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
    stack: str = ""

    def error(self, label: str) -> WorkerCrashed:
        cause = self.cause.peek() if self.cause else None
        detail = "" if cause is None else f": {describe(cause)}"
        error = WorkerCrashed(f"{label} cannot run: {self.why}{detail}", self.exitcode)
        error.__cause__, error.started, error.stack = cause, False, self.stack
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

    def tell_declared(self, memory: int) -> None:
        """While jobs hold a part of the memory budget, workers keep nothing that a job has freed."""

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
        self.stuck: Broken | None = None
        """Why it was killed before it was ready."""
        self.too_large = 0
        """Its bytes, if the template has killed it because memory was running out."""
        self.stack = StackFile()
        self.ended_at = math.inf
        """When it was sent the signal of `end_all`."""
        self.programs: list[Any] = []
        """Those that it had started by then."""
        self.process: Any = None
        """psutil's handle, which remembers the CPU time from one call of `workers()` to the next."""


class Processes(Workers):
    def __init__(
        self, settings: Settings, ring: CallerEnd, template: Template, watchdog: Watchdog, pauses: Pauses
    ) -> None:
        super().__init__()
        self.template = template
        self.successors: deque[Template] = deque()
        """The templates of restarts. Any thread may add one, and the last takes over once the old workers are gone."""
        self._retired_at = math.inf
        self._settings, self._ring, self._watchdog, self._pauses = settings, ring, watchdog, pauses
        self._all = [_Worker(row) for row in ring.rows]
        self._notices: list[Notice] = []
        self._stop_at = self._stop_seen_at = self._dismissed_at = math.inf
        self._told_busy_at = time.monotonic()
        self._killed_starts = self._ending = 0
        ring.lock.on_stall = self._free_the_lock
        self._hand_over(template)

    def _hand_over(self, template: Template) -> None:
        self.template, self._retired_at = template, math.inf
        self._watchdog.left_behind = () if self._settings.may_wait_for_ever else template.left_behind
        template.ask_for(range(self._settings.workers))

    def events(self, readable: bool) -> Iterator[WorkerEvent]:
        while self._notices:
            yield self._notices.pop(0)
        if readable:
            yield from self._read_news()
        if self.successors and self.are_gone() and not self._is_ending():
            self._restart()

    def _restart(self) -> None:
        retired = [self.template]
        while self.successors:
            retired.append(self.successors.popleft())
        for worker in self._all:
            worker.wanted, worker.pid, worker.stuck = True, None, None
        self.restarts += len(self._all)
        self._hand_over(retired.pop())
        for template in retired:
            template.end()

    def _is_ending(self) -> bool:
        return self._stop_at < math.inf or bool(self._ending) or self._dismissed_at < math.inf

    def _read_news(self) -> Iterator[WorkerEvent]:
        if not (news := self.template.news()):
            code = self.template.reap()
            self.template.end()
            if not self.successors:
                yield Broken(f"the pool's template process {_fate(code)}", code, None)
                self._dismissed_at = time.monotonic()
            yield from self._replace_all(code)
        for kind, index, number in news:
            worker = self._all[index]
            if kind == SPAWNED:
                worker.pid = number
                yield Started(worker.row)
            elif kind == STACK_FILE and number >= 0:
                worker.stack = StackFile(number)
            elif kind == EXITED:
                fate = _TOO_LARGE.format(worker.too_large) if worker.too_large else _fate(number)
                yield from self._replace(worker, number, f"(pid {worker.pid}) {fate}")
            elif kind == NOT_FORKED:
                why = f"a worker could not be forked: {os.strerror(number)}"
                why += f". {PROCESS_LIMITS}" if number == errno.EAGAIN else ""
                yield from self._give_up(worker, Broken(why, None, None))
            elif kind == REPLACED:
                yield from self._replace_all(self.template.reap(number))
            elif kind == TOO_LARGE:
                worker.too_large = number
            elif kind == PAUSED:
                self._pauses.begin(number / 1e9)
            elif kind == RESUMED:
                self._pauses.end(number / 1e9)

    def _replace_all(self, code: int | None) -> Iterator[WorkerEvent]:
        self._pauses.end(time.monotonic())
        tree.await_end(self._kill_all(), 1)  # or their rows might still change
        ready = any(worker.row.state >= READY for worker in self._all)
        self._killed_starts = 0 if ready else self._killed_starts + 1
        for worker in [each for each in self._all if each.wanted]:
            yield from self._replace(
                worker, -signal.SIGKILL, f"died when the pool's template process {_fate(code)}"
            )

    def _replace(self, worker: _Worker, code: int, fate: str) -> Iterator[WorkerEvent]:
        row, ordered = worker.row, self._watchdog.release(worker.row)
        stopping, ended = self._stop_at < math.inf, worker.ended_at < math.inf
        stack = worker.stack.text(of_crash=ordered is None and not worker.too_large)
        worker.stack.close()
        tree.kill_each(worker.programs)

        def explain(job: Job) -> BaseException:
            error = ordered or cause_of_death(job)
            if isinstance(error, ErrorWithStack):
                error.stack, error.mark = stack, row.mark
            return error

        def cause_of_death(job: Job) -> BaseException:
            if ended:
                method = "kill_workers" if self._ending == signal.SIGKILL else "terminate_workers"
                return WorkerKilled(f"{job.label} was ended by {method}()", code)
            if stopping and code == 1:  # it saw the stop by itself, at a critical section
                return stopped(job)
            return WorkerCrashed(f"{job.label} crashed: its worker {fate}", code)

        crashed = code and ordered is None and not ended
        yield Exited(row, WorkerCrashed(f"worker {row.index} {fate}", code) if crashed else None, explain)
        state, worker.jobs_done = row.state, row.done
        worker.process, worker.killed, worker.too_large = None, False, 0
        row.clear()
        if self._is_ending() or self.successors or not worker.wanted:
            worker.wanted = False
        elif worker.stuck:
            yield from self._give_up(worker, worker.stuck)
        elif self._may_try_again(state, code):
            worker.pid = None
            self.restarts += 1
            self.template.ask_for([row.index])
        elif cause := self.start_errors.pop(row.index, None):
            yield from self._give_up(worker, Broken("a worker's initializer failed", code, cause))
        else:
            yield from self._give_up(worker, Broken(f"a worker {fate} in its initializer", code, None, stack))

    def _may_try_again(self, state: int, code: int) -> bool:
        """A kill from outside says nothing against the initializer, unless it keeps coming there."""
        if state >= READY:
            self._killed_starts = 0
        elif code != -signal.SIGKILL:
            return False
        elif state == INITIALIZING and self._settings.setup.initializer:
            self._killed_starts += 1
        return self._killed_starts < _MOST_KILLED_STARTS

    def _give_up(self, worker: _Worker, broken: Broken) -> Iterator[WorkerEvent]:
        worker.wanted, self._ring.words[SHORTHANDED] = False, True
        if self.are_gone() and not self.successors:
            yield broken
        elif any(other.wanted and other.row.state >= READY for other in self._all):
            text = f"{self._settings.name} goes on without worker {worker.row.index}: {broken.why}"
            yield Notice(logging.ERROR, f"{text}\n{broken.stack}".rstrip(), broken.cause)

    def supervise(self, jobs: Mapping[int, Job], stop_at: float) -> float:
        now, due = time.monotonic(), math.inf
        if stop_at < self._stop_at:
            self._ring.announce_stop()
            self._stop_at, self._stop_seen_at = stop_at, now
        if self.template.has_news():  # it may be of a pause that began before `now`
            return 0
        if now - self._told_busy_at > BUSY_EVERY:
            self._told_busy_at = now
            self.template.tell(BUSY)
        stop_at += self._pauses.between(self._stop_seen_at, now)
        self._ring.wake_if_overlooked()
        if self.successors:
            self._retired_at = min(self._retired_at, now)
        for worker in self._all:
            if worker.wanted and worker.pid:
                row, pid = worker.row, worker.pid
                job = jobs.get(row.ticket)
                due = min(due, self._watchdog.check(row, pid, worker.stack, job, stop_at, now))
                if self._ending:
                    due = min(due, self._end(worker, pid, now))
                due = min(due, self._hasten_exit(worker, pid, now, needed=bool(jobs)))
                if row.state < READY and (why := self._watchdog.deadlock(row, pid)):
                    why = f"a worker's initializer is stuck: the worker {why}"
                    worker.stuck = Broken(why, -signal.SIGKILL, None, worker.stack.take(pid))
                    tree.kill_group(pid)
        return 0 if self._notices else due

    def tell_declared(self, memory: int) -> None:
        self._ring.words[DECLARED] = memory > 0

    def end_all(self, signum: int) -> None:
        """Have each worker ended by SIGTERM or SIGKILL, and none replaced. Any thread may call this."""
        if self._ending != signal.SIGKILL:
            self._ending = signum

    def _end(self, worker: _Worker, pid: int, now: float) -> float:
        """A worker ignores SIGTERM from outside, so it is told to send itself one. The job's own handler gets it."""
        row = worker.row
        if worker.ended_at == math.inf:
            worker.ended_at, row.terminate = now, True
            worker.programs = tree.descendants(pid)
        late = row.terminate and self._pauses.age(worker.ended_at, now) > _TERMINATE_WAIT
        if late or self._ending == signal.SIGKILL:
            tree.send(pid, signal.SIGKILL)
        elif row.terminate:
            tree.send(pid, INTERRUPT)
        return RESEND

    def _hasten_exit(self, worker: _Worker, pid: int, now: float, *, needed: bool) -> float:
        """Threads that jobs left behind can keep a worker from exiting. That is allowed while it harms nobody."""
        leaving, stopping = worker.row.state == LEAVING, self._stop_at < math.inf
        since = worker.row.started / 1e9 if leaving and needed else self._dismissed_at
        left = (PATIENCE if stopping else _LINGER) - self._pauses.age(since, now)
        if not (leaving or worker.row.ticket):
            # All new workers wait for an old one, which may have been stopped.
            left = min(left, _KILL_AFTER - self._pauses.age(self._retired_at, now))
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
        self.template.tell(CLOSING)
        self._ring.dismiss_workers()

    def abandon(self) -> None:
        self._kill_all()
        for worker in self._all:
            worker.wanted = False
            worker.stack.close()

    def end_templates(self) -> None:
        for template in self.template, *self.successors:
            template.end()

    def disown(self) -> None:
        """Called in a forked child."""
        for template in self.template, *self.successors:
            template.link.close()
        for worker in self._all:
            worker.stack.disown()

    def _kill_all(self) -> list[int]:
        pids = [worker.pid for worker in self._all if worker.wanted and worker.pid]
        for pid in pids:
            tree.kill_each(tree.descendants(pid))
            tree.kill_group(pid)
        return pids

    def are_gone(self) -> bool:
        return not any(worker.wanted for worker in self._all)

    def have_pids(self) -> bool:
        restarting = self.successors and not self._is_ending()
        return not restarting and all(worker.pid or not worker.wanted for worker in self._all)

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
        item = job.item_at(row)[1] if isinstance(job, Batch) else None
        elapsed = max(0.0, self._pauses.age(row.started / 1e9, time.monotonic()))
        return WorkerInfo(
            index,
            worker.pid,
            "running",
            row.status,
            job.id_at(row.items),
            row.done,
            0,
            0.0,
            job.name,
            item,
            elapsed,
        )

    def stack(self, index: int) -> str:
        """Any thread may call this."""
        worker = self._all[index]
        return worker.stack.take(pid) if (pid := worker.pid) else ""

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
