"""A runner's worker processes. This is the only part of the durable queue that drives a pool."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from .._pool.courier import OwnThread
from .._pool.future import Future
from .._pool.pool import Pool
from .._worker.context import current_job
from ..errors import JobTimeout, WorkerCrashed
from ..events import Event
from .execution import Call, execute, install
from .job_events import JobEvents
from .store import Record
from .work import Handler, Work


class Submission:
    """A claimed job that has been handed to the workers."""

    __slots__ = ("future", "handler", "record", "since", "watched", "worker")
    future: Future[tuple[Any, float]]
    """Gives the handler's value and the seconds that it took."""

    def __init__(self, record: Record, handler: Handler, since: float) -> None:
        self.record = record
        self.handler = handler
        self.since = since
        """When the job was claimed."""
        self.watched = False
        """Whether the job's end wakes the runner."""
        self.worker: int | None = None
        """The index of the worker that started the job. It is known only if someone wants events."""


class Workers:
    def __init__(self, max_workers: int | None, grace: float, work: Work, events: JobEvents) -> None:
        self._events = events
        self._installed = dict(work.handlers())
        self._by_seq: dict[int, Submission] = {}
        self._pool = pool = Pool(
            max_workers,
            initializer=install,
            initargs=({name: handler.call for name, handler in self._installed.items()}, work.initializer),
            grace=grace,
            on_event=self._forward_event if events.wants("started") else None,
            redact=lambda args, kwargs: (args[:1], {}),  # leaves the job's `seq`, by which events are matched
        )
        self._with_limit = cache(lambda time_limit: pool.options(time_limit=time_limit))
        self.count: int = pool._max_workers

    def start(self) -> None:
        self._pool.start()
        self._pool._ledger.endless = True  # jobs keep coming, so the program's end must not wait for a drain

    def stop(self, grace: float | None = None) -> None:
        """Interrupt the running jobs. Those inside a critical section get the grace."""
        self._pool.stop(grace)

    @property
    def stopping(self) -> bool:
        """Whether a stop has begun, by `stop` or by a Ctrl-C that ended the program."""
        return self._pool._ledger.cancelling

    @property
    def broken(self) -> bool:
        """Whether no worker will ever run a job again."""
        return self._pool._ledger.broken is not None

    def pids(self) -> list[int | None]:
        """`None` stands for a worker that has no process yet."""
        return [worker.pid for worker in self._pool.workers()]

    def restarts(self) -> int:
        return self._pool.stats().restarts

    def submit(self, record: Record, handler: Handler, now: float) -> Submission | None:
        """Return `None` if a stop has begun."""
        # Workers got the handlers that existed at their start. A newer one travels with each job.
        call = None if self._installed.get(record.name) is handler else handler.call
        submission = self._by_seq[record.seq] = Submission(record, handler, now)
        job = record.seq, record.id, record.name, record.queue, record.attempts, record.payload
        try:
            submission.future = self._with_limit(handler.time_limit).submit(_execute, *job, call)
        except RuntimeError:
            if self.stopping:
                return None
            raise
        return submission

    def forget(self, submission: Submission) -> None:
        """Send no more events for this job."""
        self._by_seq.pop(submission.record.seq, None)

    def error_of(self, submission: Submission) -> BaseException | None:
        """The error of a job that has ended and was not cancelled."""
        error = submission.future.exception()
        if isinstance(error, WorkerCrashed | JobTimeout):  # the pool knows every job as a call of `_execute`
            error.args = (re.sub(r"^job '_execute' \(.*?\)", "the job", str(error)),)
        return error

    def had_started(self, submission: Submission) -> bool:
        """Whether a worker had begun a job that ended with `WorkerCrashed` in a pool that is broken."""
        if " cannot run: " not in str(submission.future.exception()):
            return True  # its own worker died before the pool broke
        ledger: Any = self._pool._ledger
        with ledger.mutex:
            return not ledger.sealed and any(
                row.ticket == submission.future._ticket for row in ledger.ring.rows
            )

    def _forward_event(self, event: Event) -> None:
        """Runs in one of the pool's threads."""
        if event.kind.startswith("worker_"):
            self._events.reporter.send(event)
        elif event.kind == "started" and (submission := self._by_seq.get(event.args[0])) is not None:
            submission.worker = event.worker
            self._events.send("started", submission.record, worker=event.worker)


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Start a daemon thread that pools know as mpqueue's own, so that it has no bearing on how they fork."""
    thread = OwnThread(name, target)
    thread.start()
    return thread


def in_own_thread() -> bool:
    """Whether the caller runs in one of mpqueue's threads, as a listener does."""
    return isinstance(threading.current_thread(), OwnThread)


def _execute(
    seq: int, job_id: str, name: str, queue: str, attempt: int, payload: str, call: Call | None
) -> tuple[Any, float]:
    """Runs in a worker, and makes `current_job()` describe the stored job."""
    if (job := current_job()) is not None:
        job.id, job.name, job.queue, job.attempt = job_id, name, queue, attempt
    return execute(job_id, name, queue, attempt, payload, call)
