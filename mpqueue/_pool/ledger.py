"""The ledger: every job from its acceptance to its one end.

    submit ─ pickle ─ validate ─ dedup ─▶ place ──────────────▶ ring ─▶ worker ─▶ report
                                           ▲ └─▶ backlog ─ feed ─┘                   │
                                           │                                      harvest
                                         retry ◀─ review ◀─ (under a policy) ─ finish ┘
                                                     └──────────▶ settle ◀───────┘

This file is the part that needs no process. `dispatch.py` adds the ring, and `inline.py` does without.

Ctrl-C can land between any two bytecodes of the user's threads. So they do only three things to the ledger,
each of which is mended or simply done again after an interrupt: accept a job, cancel one, and settle one that
nobody else waits for. All else happens on the pool's own threads, which signal handlers never interrupt.
"""

from __future__ import annotations

import heapq
import itertools
import pickle
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from logging import DEBUG
from typing import TYPE_CHECKING, Any

from .._channel.arena import Block
from .._channel.layout import ARGS, JOB
from .._channel.mutex import Mutex
from .._codec.naming import is_named, name_of
from .._codec.values import STORED, Detached
from .._state.caller import CallerState
from .._state.scope import Scope
from ..errors import DuplicateJob, JobKilled, QueueFull, StillRunning
from ..events import logger
from .courier import Courier
from .fault import Fault
from .future import CANCELLED, ENDED, FAILED, PACKED, SUCCEEDED, WAITING, Future
from .records import Stats, WorkerInfo
from .review import Review
from .settings import Settings, Terms
from .wakeup import LOOK_AGAIN, Wakeup

if TYPE_CHECKING:
    from .map import Map

_pack_job = JOB.pack


class Ledger:
    inline = False

    def __init__(self, settings: Settings, codec: CallerState) -> None:
        self.settings, self.codec = settings, codec
        self.mutex = Mutex()
        """Guards all of the ledger. No code of the user's runs under it."""
        self.jobs: dict[int, Future[Any]] = {}
        self.maps: dict[Map, None] = {}
        self.attended: set[Future[Any]] = set()
        self.backlogs: list[deque[Future[Any]]] = [deque() for _ in settings.queues]
        self.retries: list[tuple[float, int, Future[Any]]] = []
        self.watchers: list[Callable[[None], object]] = []
        """Told whenever jobs have ended: drains, and submitters at `max_pending`."""
        self.lines: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """For each event loop, the lock at which its tasks queue up for room."""
        self.tickets = itertools.count(1)
        self.open = [0] * len(settings.queues)
        self.ended = [0] * (CANCELLED + 1)
        self.retried = self.restarts = 0
        self.courier = Courier()
        """For listeners, reviews, workers' notes, and feeding maps."""
        self.callbacks = Courier()
        self.review = Review(self)
        self.started = True
        self.submitted = False
        """Whether there has been a job since the caller last waited for one."""
        self.closing = False
        """Only `insiders` may still submit."""
        self.insiders: list[int] = []
        """The threads that are draining the pool."""
        self.cancelling = False
        """What waits is cancelled, and nothing more is accepted."""
        self.cancelled = False
        """That has been done."""
        self.stop_at: float | None = None
        """When the grace of a stop ends."""
        self.sealed = False
        """Closing, and the last job has ended."""
        self.doomed = False
        """A job has been killed since the monitor last looked."""
        self.may_wait_for_ever = False
        """Whether a job that nothing can wake is left alone."""
        self.endless = False
        """Its jobs never end by themselves, so the program's end stops them instead of draining."""
        self.foreign = False
        """This is a copy in a forked child."""
        self.broken: Callable[[Future[Any]], Fault] | None = None
        """Set once no worker will ever run a job again: gives each job its error."""
        self.on_close: list[Callable[[], None]] = []
        self._ids: dict[Any, Future[Any]] = {}
        self._max_pending = settings.max_pending

    # Accepting.

    def submit(self, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], terms: Terms) -> Future[Any]:
        return self.submit_in(None, fn, args, kwargs, terms)

    def freeze(self, fn: Any) -> Scope:
        """A scope for many calls of the function, which all see the caller's state as it is now."""
        self.start(fn)
        scope = self.codec.freeze(fn)
        self.codec.issue_warnings()
        return scope

    def submit_in(
        self, scope: Scope | None, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], terms: Terms
    ) -> Future[Any]:
        job = self.prepare(fn, args, kwargs, terms, terms.id, scope)
        if self.mutex._is_owned():  # a signal handler has interrupted this very thread
            self.courier.post(self._accept_late, job)
        elif not self.accept(job, self._max_pending):
            self._accept_when_room(job)
        return job

    def prepare(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        terms: Terms,
        job_id: Any,
        scope: Scope | None,
    ) -> Future[Any]:
        """Pickle and validate a job. One that cannot be pickled is doomed, and fails once it is accepted."""
        if not self.started:
            self.start(fn)
        job: Future[Any] = Future(self, terms, next(self.tickets))
        frozen = scope and not is_named(fn) and scope.function
        try:
            scope, mode, payload, pins = self.codec.call(fn, args, kwargs, job_id, scope)
        except pickle.PicklingError as error:
            job._doom = error
            scope, mode, payload, pins = None, ARGS, b"", None
        self.submitted = True
        if self.codec.warnings:
            self.codec.issue_warnings()
        job._scope, job._pins, job._id = scope, pins, job_id
        job._name = (scope and scope.name) or name_of(fn)
        if terms.reviewed or logger.isEnabledFor(DEBUG) or callable(terms.id):
            job._story = self.review.open(
                job, args, kwargs, payload_size(payload, pins) + (frozen.size if frozen else 0)
            )
        if scope:
            job._record = _pack_job(job._ticket, len(payload), mode, 1, scope.key) + payload
        return job

    def accept(self, job: Future[Any], limit: int | None, held: bool = False) -> bool:
        """Enter the job, unless `limit` jobs are waiting. A map has its jobs `held`, and places them itself."""
        with self.mutex:
            if self.closing and not held:
                self._refuse_outsiders()
            if job._id is not None:
                self._refuse_duplicate(job)
            if limit is not None and self.room(limit) <= 0:
                return False
            try:
                self.jobs[job._ticket] = job
                self.open[job._terms.lane] += job._weight
                if job._id is not None:
                    self._ids[job._id] = job
                if job._story:
                    self.review.announce("submitted", job)
                    self.attend(job)
                if not job._record:
                    self.finish(job, b"", ran=False)
                    self.poke()
                elif not held:
                    self.place(job)
            except BaseException:
                self.mend(job)
                raise
        return True

    def room(self, limit: int) -> int:
        """How many more jobs may wait."""
        room = limit - sum(self.open)
        if room <= 0:
            self.poll()
            room = limit - sum(self.open) + sum(self.running()) if self.jobs else limit
        return room

    def full(self) -> QueueFull:
        return QueueFull(f"max_pending={self._max_pending} jobs are waiting in pool {self.settings.name!r}")

    def refuse_when_closed(self) -> None:
        with self.mutex:
            if self.closing:
                self._refuse_outsiders()

    def _refuse_outsiders(self) -> None:
        if self.foreign:
            raise RuntimeError(
                f"pool {self.settings.name!r} belongs to the parent process; make a new one here"
            )
        inside = threading.get_ident() in (*self.insiders, self.courier.ident, self.callbacks.ident)
        if self.cancelling or self.sealed or not inside:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _refuse_duplicate(self, job: Future[Any]) -> None:
        holder = self._ids.get(job._id)
        if holder is None or holder.done():
            return
        retried = holder._story is not None and holder._story.attempt > 1
        if self.settings.dedup == "active" or not (retried or self.has_started(holder)):
            raise DuplicateJob(f"the ID of {job._label()} is taken by a job that has not ended", holder)

    def _accept_when_room(self, job: Future[Any]) -> None:
        if not job._terms.block:
            raise self.full()
        asyncio = sys.modules.get("asyncio")
        if (
            self.inline
            or threading.get_ident() == self.courier.ident
            or (asyncio and asyncio._get_running_loop())
        ):
            self.accept(job, None)  # waiting here would stall the very jobs it waits for, or the event loop
        else:
            self.await_progress(lambda: self.accept(job, self._max_pending), None)

    def _accept_late(self, job: Future[Any]) -> None:
        try:
            if not job._status:
                self.accept(job, None)
        except (DuplicateJob, RuntimeError) as error:
            with self.mutex:
                self.settle(job, FAILED, Fault.of(error))

    # Ending. All of these but `retry`, `cancel` and `kill` are called under the mutex.

    def finish(self, job: Future[Any], outcome: Detached | Fault, *, ran: bool = True) -> None:
        """An attempt has ended, or will never start."""
        job._position = ENDED
        if job._doom:
            outcome = Fault.of(job._doom)
        if job._story:
            self.courier.post(self.review.conclude, job, outcome, ran)
        elif isinstance(outcome, Fault):
            self.in_order(self.settle, job, FAILED, outcome)
        else:
            self.in_order(self.settle, job, PACKED, outcome)

    def settle(self, job: Future[Any], status: int, result: Any) -> None:
        """Make the future done. After an interrupt this may be called again."""
        if not job._status:
            if status == PACKED:
                job._packet = result
            else:
                job._result = result
            job._status = status
        if status == FAILED:
            result.log_unless_seen(f"{self.settings.name}: {job._label()}")
            self.courier.post(id, job)  # if nobody holds the future, it is dropped and logged there
        job._record = b""
        if job._pins:
            job._pins = without_blocks(job._pins) if status == PACKED else None
        if status != PACKED:
            job._scope = None
        if job._attended:
            self._tell_attendants(job)
        if job._id is not None and self._ids.get(job._id) is job:
            del self._ids[job._id]
        if job._ticket in self.jobs:  # no call in here, after which CPython would look for signals
            del self.jobs[job._ticket]
            self.open[job._terms.lane] -= job._weight
            self.ended[status] += job._weight

    def _tell_attendants(self, job: Future[Any]) -> None:
        self.attended.discard(job)
        if job._watch:
            job._watch.catch_up()
        sinks, job._sinks = job._sinks, ()
        for sink in sinks:
            sink(job)
        if job._callbacks:
            self.callbacks.post(job._call_back, job._callbacks)
            job._callbacks = ()

    def unpack(self, job: Future[Any]) -> None:
        """Turn a packed result into a value, in the thread that asks for it."""
        packet = job._packet
        if job._status != PACKED:
            return
        try:
            status, result = SUCCEEDED, self.codec.unpack(packet)
        except Exception as error:
            status, result = FAILED, Fault.unloadable(job._name, error)
        with self.mutex:
            if job._status == PACKED:
                job._result, job._status = result, status
                job._packet = job._scope = job._pins = None
                if status == FAILED:
                    self.recount_as_failed(job._weight)

    def recount_as_failed(self, count: int) -> None:
        """Unpickling has shown that what was counted as a success is none."""
        with self.mutex:
            self.ended[PACKED] -= count
            self.ended[FAILED] += count

    def retry(self, job: Future[Any], delay: float) -> None:
        with self.mutex:
            story = job._story
            assert story
            story.attempt += 1
            story.started, story.ended, story.worker = 0, 0, None
            ticket, size, mode, _, scope = JOB.unpack_from(job._record)
            job._record = _pack_job(ticket, size, mode, story.attempt, scope) + job._record[JOB.size :]
            job._position = WAITING
            self.retried += 1
            if job._doom or self.cancelling:  # it came while the listeners were told
                self.cancel_waiting(job)
            else:
                heapq.heappush(self.retries, (time.monotonic() + delay, ticket, job))
        self.poke()

    def release_retries(self, now: float) -> None:
        while self.retries and (self.retries[0][0] <= now or self.retries[0][2]._status):
            job = heapq.heappop(self.retries)[2]
            if not job._status:
                self.place(job)

    def cancel(self, job: Future[Any]) -> bool:
        if job._status or self.foreign:
            return job._status == CANCELLED
        with self.mutex:
            callbacks = job._callbacks
            try:
                if not self._take_back(job):
                    return job._status == CANCELLED
                job._callbacks = ()
                self._settle_cancelled(job)
            except BaseException:
                job._callbacks = callbacks
                self.mend(job)
                raise
        if self.courier.tasks or self.watchers or self.maps:
            self.poke()
        job._call_back(callbacks)  # here and now, as the standard futures do
        return True

    def cancel_waiting(self, job: Future[Any]) -> None:
        if self._take_back(job):
            self._settle_cancelled(job)

    def cancel_all_waiting(self) -> None:
        for each in self.maps:
            each.cancelled = True
        for job in list(self.jobs.values()):
            self.cancel_waiting(job)
        self.cancelled = True

    def kill(self, job: Future[Any]) -> bool:
        with self.mutex:
            if job._status or self.foreign:
                return False
            self.doom(job)
        self.poke()
        return True

    def doom(self, job: Future[Any]) -> None:
        job._doom = job._doom or JobKilled(f"{job._label()} was killed")
        self.doomed = True
        self.attend(job)

    def mend(self, job: Future[Any]) -> None:
        """An exception has cut accepting or cancelling short. Cancel the job, unless a worker has it."""
        if job._status:
            self.settle(job, job._status, job._result)
        elif job._position == ENDED and not job._record:
            self.settle(job, CANCELLED, None)
        else:
            self.cancel_waiting(job)
        self.poke()

    def _take_back(self, job: Future[Any]) -> bool:
        return not job._status and job._position != ENDED and (job._position == WAITING or self.withdraw(job))

    def _settle_cancelled(self, job: Future[Any]) -> None:
        if job._story:
            self.review.forget(job._story)
            self.review.announce("cancelled", job)
        self.settle(job, CANCELLED, None)

    # Waiting.

    def note_wait(self) -> None:
        """The caller waits for results, after which it may edit what jobs read."""
        self.submitted = False
        self.codec.pacer.note_wait()
        if self.codec.warnings:
            self.codec.issue_warnings()

    def note_drain(self) -> None:
        self.note_wait()
        self.codec.pacer.catch_up()
        self.codec.issue_warnings()

    def attend(self, job: Future[Any]) -> None:
        """Someone wants to know of the job's end at once. Called under the mutex."""
        job._attended = True
        self.attended.add(job)

    def wait(self, job: Future[Any], timeout: float | None) -> None:
        """Return once the job has ended. Raises `TimeoutError`."""
        if timeout is None or timeout > 0:
            self.refuse_to_deadlock()
            ended = Wakeup()
            with self.mutex:
                if job._status:
                    return
                job._sinks += (ended,)
                self.attend(job)
            if not ended.wait(timeout):
                with self.mutex:
                    job._sinks = tuple(sink for sink in job._sinks if sink is not ended)
        if not job._status:
            raise StillRunning(f"{job._label()} has not ended within {timeout} s")

    def await_progress(self, reached: Callable[[], bool], timeout: float | None) -> bool:
        """Call `reached` whenever jobs have ended, until it says yes or the time is up."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self.watchers.append(progress := Wakeup())
        try:
            self.poke()
            while not reached():
                if self.work_here():
                    continue
                pause = LOOK_AGAIN if deadline is None else min(LOOK_AGAIN, deadline - time.monotonic())
                if pause <= 0:
                    return False
                progress.wait(pause)
            return True
        finally:
            self.watchers.remove(progress)

    def cannot_wait_here(self) -> str | None:
        """Why this thread would wait for ever, if it would."""
        me = threading.get_ident()
        if self.foreign:
            return "a forked child of the pool's process"
        if me == self.courier.ident:
            return "a listener"
        if self.mutex._is_owned() or self.codec.in_use_here():
            return "a signal handler that has interrupted the pool itself"
        return None

    def refuse_to_deadlock(self) -> None:
        if place := self.cannot_wait_here():
            raise RuntimeError(f"cannot wait for jobs of pool {self.settings.name!r} in {place}")

    def is_idle(self) -> bool:
        with self.mutex:
            calling_back = self.callbacks.tasks and threading.get_ident() != self.callbacks.ident
            return not (self.jobs or self.maps or self.courier.tasks or calling_back)

    def stats(self) -> Stats:
        with self.mutex:
            self.poll()
            running = self.running()
            waiting = [max(0, count - busy) for count, busy in zip(self.open, running, strict=True)]
            ended = self.ended
            return Stats(
                submitted=sum(self.open) + sum(ended),
                waiting=sum(waiting),
                running=sum(self.open) - sum(waiting),
                succeeded=ended[SUCCEEDED] + ended[PACKED],
                failed=ended[FAILED],
                cancelled=ended[CANCELLED],
                retried=self.retried,
                restarts=self.restarts,
                queues=dict(zip(self.settings.queues, waiting, strict=True)),
            )

    # What depends on where jobs run.

    def start(self, first_job: Any) -> None:
        """Start the workers, unless that has been done."""

    def place(self, job: Future[Any]) -> None:
        """Put a waiting job on its way to a worker. Called under the mutex."""
        raise NotImplementedError

    def withdraw(self, job: Future[Any]) -> bool:
        """Take a job that has a position back, unless it has started. Called under the mutex."""
        raise NotImplementedError

    def has_started(self, job: Future[Any]) -> bool:
        raise NotImplementedError

    def running(self) -> list[int]:
        """How many jobs of each queue are running. Called under the mutex."""
        raise NotImplementedError

    def workers(self) -> list[WorkerInfo]:
        raise NotImplementedError

    def poll(self) -> None:
        """Take in results that have come, if this thread can."""

    def poke(self) -> None:
        """There is something to do for whoever moves jobs along."""
        raise NotImplementedError

    def work_here(self) -> bool:
        """Take one step in this thread, if no other would. Returns whether there was one."""
        return False

    def in_order(self, step: Callable[..., None], *args: Any) -> None:
        """Take a step under the mutex, but not before what workers have logged or printed is out."""
        step(*args)

    def is_closed(self) -> bool:
        return self.sealed

    def await_closed(self, timeout: float | None) -> None:
        raise NotImplementedError

    def disown(self) -> None:
        """Called in a forked child, where the pool's threads are gone."""
        self.mutex = Mutex()
        self.foreign = self.closing = self.sealed = True


def without_blocks(pins: list[Any] | None) -> list[Any]:
    """What a packed outcome may still need of its job's pins: the classes and the shared arrays."""
    return [pin for pin in pins or () if type(pin) is not Block]


def payload_size(payload: bytes, pins: list[Any] | None) -> int:
    return pins[-1].size if pins and payload[0] == STORED else len(payload)
