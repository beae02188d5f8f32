"""A pool with no processes: jobs run in the caller, through the same pickling and policies."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._channel import segment
from .._channel.layout import INLINE, JOB
from .._codec.exceptions import pack_error
from .._policy.middleware import call_through
from .._policy.weights import pick
from .._state.caller import CallerState
from .._state.worker import Entered
from .._worker.context import CurrentJob, inline_job
from .._worker.runner import load_call, pack_result
from ..errors import JobKilled, WorkerCrashed
from ..validators import JobInfo
from .fault import Fault
from .future import WAITING, Future
from .ledger import Ledger, without_blocks
from .records import WorkerInfo
from .settings import Settings, Terms

_RUNNING = 0  # as a position


class InlineLedger(Ledger):
    inline = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, CallerState((segment.open_growing_segment(), segment.open_file()), 1))
        self._credits = [0] * len(settings.queues)
        self._running: set[Future[Any]] = set()
        self._working = threading.local()
        self._broken: Exception | None = None
        if settings.setup.initializer:
            try:
                settings.setup.initializer(*settings.setup.initargs)
            except Exception as error:
                self._broken = error

    def submit(self, fn: Any, args: Any, kwargs: Any, terms: Terms) -> Future[Any]:
        job = super().submit(fn, args, kwargs, terms)
        self.poke()
        return job

    def place(self, job: Future[Any]) -> None:
        if self.review.admits(job, starting=False):
            self.backlogs[job._terms.lane].append(job)

    def withdraw(self, job: Future[Any]) -> bool:
        return False

    def has_started(self, job: Future[Any]) -> bool:
        return job._position != WAITING

    def running(self) -> list[int]:
        return [sum(job._terms.lane == lane for job in self._running) for lane in range(len(self.open))]

    def workers(self) -> list[WorkerInfo]:
        return []

    def poke(self) -> None:
        """Work until nothing is left, unless this thread is at it already."""
        if self.mutex._is_owned() or getattr(self._working, "now", False):
            return
        self._working.now = True
        try:
            while self.work_here():
                pass
        finally:
            self._working.now = False

    def wait(self, job: Future[Any], timeout: float | None) -> None:
        while not job._status and self.work_here():
            pass
        super().wait(job, timeout)

    def await_closed(self, timeout: float | None) -> None:
        self.poke()

    def work_here(self) -> bool:
        with self.mutex:
            step = self._next_step()
        if step:
            step()
        return step is not None

    def _next_step(self) -> Callable[[], object] | None:
        if self.cancelling:
            self.cancel_all_waiting()
        self.release_retries(time.monotonic())
        for each in list(self.maps):
            each.advance()
        for courier in self.courier, self.callbacks:
            if courier.tasks:
                task, args = courier.tasks.popleft()
                return partial(task, *args)
        while ready := [lane for lane, backlog in enumerate(self.backlogs) if backlog]:
            job = self.backlogs[pick(list(self.settings.queues.values()), self._credits, ready)].popleft()
            if job._status:
                continue
            if not self.review.admits(job, starting=True):
                return tuple
            job._position = _RUNNING
            self._running.add(job)
            self.review.note_start(job, 0, time.monotonic_ns())
            return partial(self._run, job)
        if self.retries:
            return partial(time.sleep, min(0.05, max(0, self.retries[0][0] - time.monotonic())))
        if self.closing and not self.sealed and self.is_idle():
            self.sealed = True
            return self._close
        return None

    def _run(self, job: Future[Any]) -> None:
        outcome: Any = Fault.of(JobKilled(f"{job._label()} was interrupted"))
        try:
            packed = pack_result(self.codec, self._call(job), INLINE, job._name)
            outcome = self.codec.detach(packed.packet)
            job._pins = [*(job._pins or ()), *packed.pins]
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            packed = pack_error(self.codec, error, INLINE)
            outcome = Fault.packed(self.codec, self.codec.detach(packed.packet), without_blocks(packed.pins))
        finally:
            with self.mutex:
                self._running.discard(job)
                self.finish(job, outcome)

    def _call(self, job: Future[Any]) -> Any:
        if self._broken:
            raise WorkerCrashed(f"{job._label()} cannot run: the initializer failed: {self._broken!r}")
        _, _, mode, attempt, _ = JOB.unpack_from(job._record)
        assert job._scope
        name, packed = job._name, job._scope.function
        scope = Entered(packed and self.codec.unpack(packed.packet)[0], name, None)
        fn, args, kwargs, _, nbytes = load_call(self.codec, scope, mode, job._record[JOB.size :])
        info = JobInfo(job.id, name, job._terms.queue, attempt, args, kwargs, nbytes)
        outer = inline_job.set(CurrentJob(job.id, name, info.queue, attempt, 0))
        try:
            return call_through(self.settings.setup.middleware, info, fn)
        finally:
            inline_job.reset(outer)

    def _close(self) -> None:
        for task in self.on_close:
            task()
        self.codec.close()
        self.codec.trim()
        for fd in self.codec.arena.files:
            os.close(fd)
