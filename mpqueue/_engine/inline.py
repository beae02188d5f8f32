"""An engine with no processes or threads: jobs run in the caller, through the same pickling, batches and policies."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from .._channel import segment
from .._channel.layout import JOB, Layout
from .._channel.scoreboard import Row
from .._mutex import Mutex, held_here
from .._policy.weights import pick
from .._state.caller import CallerState
from .._state.worker import Entered
from .._worker.context import inline_job
from .._worker.runner import Runner
from ..errors import JobKilled
from . import exits
from .channel import Channel, Report
from .engine import Engine
from .job import IN_BACKLOG, Job, JobOptions
from .lifecycle import State
from .maps.map import Map
from .processes.workers import Broken
from .settings import Settings
from .stored_error import StoredError

_LAYOUT = Layout(1, (1,), 1)
_RUNNING = 0  # as a position


class InlineChannel(Channel):
    """Its ring has one slot for each queue, and whichever thread waits is the worker."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._next: list[Job | None] = [None] * len(self._backlogs)
        self._credits = [0] * len(self._backlogs)
        self._rows: dict[Job, Row] = {}
        self._spare_rows: list[Row] = []
        self._reports: deque[tuple[Report, object]] = deque()
        self._functions: dict[int, Any] = {}  # of the maps

    def run_one(self) -> bool:
        with self.mutex:
            if not (ready := self._ready_lanes()):
                return False
            lane = pick(list(self._settings.queues.values()), self._credits, ready)
            job, self._next[lane] = self._next[lane], None
            assert job
            row = self._spare_rows.pop() if self._spare_rows else _new_row()
            row.ticket, row.queue, row.items, row.started = job.ticket, lane, 0, time.monotonic_ns()
            self._rows[job], job.position = row, _RUNNING
        runner = Runner(
            row,
            self._codec,
            lambda _: self._enter(job),
            self._settings.setup.middleware,
            [*self._settings.queues],
        )
        runner.fatal = (KeyboardInterrupt,)
        ticket, size, mode, attempt, key = JOB.unpack_from(job.record)
        outer, started = inline_job.set(runner.describe), row.started
        try:
            kind, packet = runner.run((ticket, mode, attempt, key, job.record[JOB.size : JOB.size + size]))
        finally:
            inline_job.reset(outer)
            with self.mutex:
                self._spare_rows.append(self._rows.pop(job))
        with self.mutex:
            job.pins = [*(job.pins or ()), *(pin for each in runner.results for pin in each.pins)]
            self._reports.append((Report(job, kind, packet, 0, started, time.monotonic_ns()), runner.results))
        return True

    def _ready_lanes(self) -> list[int]:
        return [lane for lane, job in enumerate(self._next) if job and not job.status]

    def _enter(self, job: Job) -> Entered:
        assert job.scope
        packed, number = job.scope.function, job.scope.map
        if number not in self._functions:
            self._functions = {key: each for key, each in self._functions.items() if self._is_open(key)}
        function = self._functions.get(number) or (packed and self._codec.unpack(packed.packet)[0])
        if number:
            self._functions[number] = function
        return Entered(function, job.scope.name, None)

    def _is_open(self, number: int) -> bool:
        return any(job.scope and job.scope.map == number for job in list(self.jobs.values()))

    def collect(self) -> Iterator[Report]:
        while self._reports:
            report, _blocks = self._reports.popleft()
            yield report

    def running(self) -> list[tuple[Row, Job]]:
        with self.mutex:
            return [(row, job) for job, row in self._rows.items()]

    def _room_in(self, lane: int) -> int:
        waiting = self._next[lane]
        return int(waiting is None or waiting.position != IN_BACKLOG or bool(waiting.status))

    def _place(self, lane: int, jobs: list[Job]) -> None:
        if jobs:
            [self._next[lane]] = jobs


def _new_row() -> Row:
    return Row(bytearray(_LAYOUT.tray(1)), _LAYOUT, 0)


class _Inside(threading.local):
    """Each is held while this thread is in such a call. Unlike a flag, a mutex is let go wherever Ctrl-C lands."""

    def __init__(self) -> None:
        self.wake, self.listener, self.job = Mutex(), Mutex(), Mutex()


class InlineEngine(Engine):
    channel: InlineChannel

    def __init__(self, settings: Settings) -> None:
        caller_state = CallerState((segment.open_growing_segment(), segment.open_file()), 1)
        caller_state.tracebacks = {}
        super().__init__(settings, caller_state, InlineChannel)
        self._stepping = Mutex()
        self._inside = _Inside()
        self.lifecycle.advance(State.OPEN)
        exits.register(self)
        if settings.setup.initializer:
            outer = inline_job.set(lambda: None)  # as in a worker that has no job yet
            try:
                settings.setup.initializer(*settings.setup.initargs)
            except Exception as error:
                self._scheduler.break_down(Broken("the initializer failed", None, StoredError.of(error)))
            finally:
                inline_job.reset(outer)

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        future = super().submit(*args, **kwargs)
        self.wake()
        return future

    def run_map(self, map: Map, seconds: float | None, *, eager: bool = True) -> None:
        super().run_map(map, seconds)
        if eager:
            self.wake()

    def _may_wait_for_room(self) -> bool:
        return False

    def wait(self, job: Job, timeout: float | None) -> None:
        while not job.status and self.work_here():
            pass
        if not job.status and timeout != 0:
            # Another thread has taken the job, and may leave its report or its retry behind.
            self.refuse_to_deadlock()
            self.await_progress(lambda: bool(job.status), timeout)
        super().wait(job, 0)

    def cannot_wait_here(self) -> str | None:
        return "a listener" if held_here(self._inside.listener) else super().cannot_wait_here()

    def may_await_closing(self, *, feeding: bool = False) -> bool:
        return not held_here(self._inside.job) and super().may_await_closing(feeding=feeding)

    def drain(self, timeout: float | None, view: JobOptions | None = None) -> None:
        if held_here(self._inside.job) and view is None:
            raise RuntimeError("cannot drain a pool from one of its jobs")
        super().drain(timeout, view)

    def wake(self) -> None:
        """Work until nothing is left, unless this thread is at it already."""
        inside = self._inside
        if not any(map(held_here, (inside.wake, inside.listener, self.channel.mutex, self._stepping))):
            with inside.wake:
                self._work_off()

    def _work_off(self) -> None:
        while self.work_here():
            pass

    def work_here(self) -> bool:
        if self.closed or self.lifecycle.inherited:
            return False
        outer = inline_job.get()
        try:
            return self._step()
        except BaseException:  # after Ctrl-C, a job may be anywhere between two of the scheduler's steps
            inline_job.set(outer)
            self._scheduler.give_up(lambda label: JobKilled(f"{label} was interrupted"))
            raise

    def _step(self) -> bool:
        with self._stepping:
            due = self._scheduler.step(time.monotonic(), news=False, eager=False)
            closing = self.lifecycle.state is State.CLOSED and not self.closed
            self.closed |= closing
        if closing:
            self._release()
        elif self._run_one() or not due:
            return True
        elif self._scheduler.awaits_retry():
            time.sleep(min(due, 0.05))
            return True
        self._tell_watchers()
        return False

    def _run_one(self) -> bool:
        with self._inside.listener:
            told = self._events.run_one_here()
        if told or self._callbacks.run_one_here():
            return True
        with self._inside.job:
            return self.channel.run_one()

    def _release(self) -> None:
        for task in self.on_close:
            task()
        self.caller_state.close()
        self.caller_state.trim()
        for fd in self.caller_state.arena.files:
            os.close(fd)
