"""The ledger's way to the workers and back: placing jobs in the ring, and harvesting reports."""

from __future__ import annotations

import marshal
import threading
from collections.abc import Callable, Mapping
from logging import DEBUG
from pickle import PicklingError
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from .._channel.layout import (
    DRY,
    ERROR,
    GLANCE_BYTES,
    JOB,
    NOTE_MORE,
    OUTCOMES,
    REPORT_TAIL,
    RESULT,
    URGENT,
    VALUE,
)
from .._channel.mutex import Mutex
from .._channel.ring import CallerEnd
from .._channel.scoreboard import Row
from .._channel.spin import Spinner
from .._codec.naming import name_of
from .._codec.values import PICKLE, Detached
from .._state.caller import CallerState
from ..events import logger
from .batches import Batch
from .fault import Fault
from .future import ENDED, PACKED, SUCCEEDED, WAITING, Future
from .ledger import Ledger, without_blocks
from .notes import Notes
from .records import WorkerInfo
from .settings import Settings, Terms

if TYPE_CHECKING:
    from .crew import Crew

_pack_job = JOB.pack

_HARVEST_EVERY = 512
_TICK = 0.05
"""How often the monitor looks at running jobs, unless a time limit is shorter or a listener wants to know."""


class Dispatcher(Ledger):
    crew: Crew
    monitor: threading.Thread

    def __init__(
        self,
        settings: Settings,
        codec: CallerState,
        ring: CallerEnd,
        launch: Callable[[Dispatcher, Any], None],
    ) -> None:
        super().__init__(settings, codec)
        self.started = False
        self._launch, self._starting, self._starter = launch, Mutex(), 0
        self.ring = ring
        self.notes = Notes(self)
        self._spinner = Spinner()
        self.tick = self.usual_tick = _TICK / 5 if settings.listeners else _TICK
        self.parked = False
        """The monitor sleeps with no timeout."""
        self._released = False
        self._bell = Mutex()  # so that nobody writes to its number once that means something else

    def start(self, first_job: Any) -> None:
        try:
            with self._starting:
                if not (self.started or self.closing or self._starter):
                    self._starter = threading.get_ident()
                    try:
                        self._launch(self, first_job)
                    finally:
                        self._starter = 0
        finally:
            self.poke()

    def _close_unstarted(self) -> None:
        if self._starting.acquire(blocking=False):
            try:
                if not (self.started or self.sealed or self._starter):
                    self.sealed = True
                    for task in self.on_close:
                        task()
                    self.codec.close()
                    self.release()
            finally:
                self._starting.release()

    # To the workers.

    def submit(self, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], terms: Terms) -> Future[Any]:
        """`prepare`, `accept` and `place` in one, for a job with no options. That saves a quarter of the time."""
        mutex = self.mutex
        if not terms.plain or logger.isEnabledFor(DEBUG) or mutex._is_owned() or not self.started:
            return Ledger.submit(self, fn, args, kwargs, terms)
        try:
            scope, mode, payload, pins = self.codec.call(fn, args, kwargs, None, None)
        except PicklingError:
            return Ledger.submit(self, fn, args, kwargs, terms)
        self.submitted = True
        if self.codec.warnings:
            self.codec.issue_warnings()
        ticket, lane = next(self.tickets), terms.lane
        job: Future[Any] = Future(self, terms, ticket)
        job._scope, job._pins = scope, pins
        job._name = scope.name or name_of(fn)
        job._record = record = _pack_job(ticket, len(payload), mode, 1, scope.key) + payload
        with mutex:
            if self.closing or self.parked or self.broken:
                self.accept(job, None)
                return job
            try:
                self.jobs[ticket] = job
                self.open[lane] += 1
                if self.backlogs[lane] or (position := self.ring.add(lane, record)) < 0:
                    self._put_aside(job)
                else:
                    job._position = position
            except BaseException:
                self.mend(job)
                raise
        if not ticket % _HARVEST_EVERY and not self.attended:
            self.poll()  # or the monitor would have to, and would first wait for the GIL while the workers stall
        return job

    def place(self, job: Future[Any]) -> None:
        terms = job._terms
        backlog = self.backlogs[terms.lane]
        if self.broken:
            self.finish(job, self.broken(job), ran=False)
            self.poke()
            return
        if self.settings.breaker:
            starting = not backlog and self.ring.room(terms.lane) > 0
            if not self.review.admits(job, starting=starting):
                self.poke()
                return
            if not starting:
                return self._put_aside(job)
        if backlog or (position := self.ring.add(terms.lane, job._record)) < 0:
            return self._put_aside(job)
        job._position = position
        if self.parked or (terms.time_limit and terms.time_limit < self.tick):
            self.parked, self.tick = False, min(self.tick, terms.time_limit or _TICK)
            self.poke()

    def _put_aside(self, job: Future[Any]) -> None:
        backlog = self.backlogs[job._terms.lane]
        backlog.append(job)
        if job._terms.time_limit:
            self.tick = min(self.tick, job._terms.time_limit)
        if len(backlog) == 1:
            self.poke()

    def feed(self) -> None:
        """Move jobs from the backlogs into the rings."""
        breaker = self.settings.breaker
        for lane, backlog in enumerate(self.backlogs):
            if backlog and (room := self.ring.room(lane)):
                position, records = self.ring.tail(lane), list[bytes]()
                while backlog and len(records) < room:
                    job = backlog.popleft()
                    if not job._status and (not breaker or self.review.admits(job, starting=True)):
                        job._position = position + len(records)
                        records.append(job._record)
                self.ring.add_many(lane, records)

    def withdraw(self, job: Future[Any]) -> bool:
        return self.ring.withdraw(job._terms.lane, job._position)

    def mend(self, job: Future[Any]) -> None:
        lane = job._terms.lane
        last = self.ring.tail(lane) - 1
        if job._position == WAITING and last >= 0 and self.ring.ticket(lane, last) == job._ticket:
            job._position = last  # it got into the ring just before the interrupt
        self.ring.lock.abandon()
        super().mend(job)

    # Back from the workers.

    def poll(self) -> None:
        """Harvest in a user's thread, as far as that takes only steps that can be done again after Ctrl-C.

        This saves a hop through the monitor, which costs more than a whole job.
        """
        with self.mutex:
            ring = self.ring
            if self.sealed or ring.words[REPORT_TAIL] == ring.read:
                return
            if not self._sweep(ring.sync(), only_plain=True):
                self.poke()

    def harvest(self, listen_for: int) -> int:
        """Deal with all reports, and return how many there were. Only the monitor calls this."""
        first = self.ring.read
        self._sweep(self.ring.sync(listen_for, only=True), only_plain=False)
        return self.ring.read - first

    def _sweep(self, tail: int, *, only_plain: bool) -> bool:
        """Returns whether it got to `tail`. A plain report is the success of a job that nobody attends."""
        ring, jobs, notes, settle = self.ring, self.jobs, self.notes, self.settle
        for position, (ticket, size, kind, start) in enumerate(ring.glances(tail), ring.read):
            job = jobs.get(ticket)
            if job is None or kind != VALUE or job._attended or notes.pending:
                if job or kind != VALUE:  # else an interrupted sweep has settled it
                    if only_plain:
                        return False
                    self._take(job, *ring.report(position))
            elif size <= GLANCE_BYTES and start[0] & ~PICKLE:
                settle(job, SUCCEEDED, marshal.loads(start))
            else:
                try:
                    settle(job, PACKED, self.codec.detach(ring.report(position)[2]))
                except (MemoryError, OSError):
                    if only_plain:
                        return False
                    self._take(job, *ring.report(position))
            if ring.read != position:  # a signal handler has swept in the middle of this
                break
            ring.read = position + 1
        return True

    def _take(
        self,
        job: Future[Any] | None,
        ticket: int,
        kind: int,
        payload: bytes,
        worker: int,
        started: int,
        ended: int,
    ) -> None:
        if kind >= NOTE_MORE:
            return self.notes.take(ticket, kind, worker, payload)
        if job is None or job._position < 0:
            return
        if story := job._story:
            story.worker, story.started, story.ended = worker, started, ended
        try:
            outcome: Detached = self.codec.detach(payload)
            if kind == OUTCOMES:
                assert isinstance(job, Batch)
                return job.reported(*self.codec.unpack(outcome))
        except (MemoryError, OSError) as error:
            return self.finish(job, Fault.unloadable(job._name, error))
        if kind == ERROR:
            self.finish(job, Fault.packed(self.codec, outcome, (job._scope, without_blocks(job._pins))))
        else:
            self.finish(job, outcome)

    def recover(self, row: Row, explain: Callable[[Future[Any]], BaseException]) -> None:
        """Fail the job that died with the row's worker, if one did. `ring.py` says how that is known."""
        job = self.jobs.get(row.ticket)
        position = job._position if job else WAITING
        claimed = job is not None and position >= 0 and self.ring.vacate(row, job._terms.lane, position)
        row.ticket = 0
        self.harvest(URGENT)
        if job and claimed and not job._status and job._position == position:
            self.review.note_start(job, row.index, min(row.started, monotonic_ns()))
            fault = Fault.of(explain(job))
            if isinstance(job, Batch):
                job.cut_short(row.items, row.tray, fault)
            else:
                self.finish(job, fault)

    def break_down(self, fault_for: Callable[[Future[Any]], Fault]) -> None:
        self.broken = fault_for
        for backlog in self.backlogs:
            backlog.clear()
        self.retries.clear()
        held = {job for each in self.maps for job in each.held_jobs()}
        for job in list(self.jobs.values()):
            if not job._status and job._position != ENDED and job not in held:
                self.finish(job, fault_for(job), ran=False)

    def in_order(self, step: Callable[..., None], *args: Any) -> None:
        if self.notes.pending:
            self.courier.post(self._under_mutex, step, args)
        else:
            step(*args)

    def _under_mutex(self, step: Callable[..., None], args: tuple[Any, ...]) -> None:
        with self.mutex:
            step(*args)

    # Waiting.

    def wait(self, job: Future[Any], timeout: float | None) -> None:
        if not (job._attended or self.foreign or self.mutex._is_owned()):
            ring = self.ring

            def ended() -> int:
                if ring.words[REPORT_TAIL] != ring.read:
                    self.poll()
                return job._status

            try:
                if ended() or (timeout != 0 and self._spinner.until(ended)):
                    return
            except ValueError:  # the segment is closed, so the job has just ended
                return
        super().wait(job, timeout)

    def attend(self, job: Future[Any]) -> None:
        first = not self.attended
        job._attended = True
        self.attended.add(job)
        if first and not self.sealed and self.ring.sync(RESULT | URGENT) != self.ring.read:
            self.poke()

    def listen(self, harvested: int) -> bool | None:
        """Choose what wakes the monitor. Returns whether to doze, or `None` if there is more to do at once."""
        ring = self.ring
        if self.attended or self.watchers or self.closing:
            # While results stream in and the workers have plenty, taking them in bulk leaves the cores to them.
            if harvested and ring.waiting() > 2 * self.settings.workers:
                ring.sync(DRY)
                return True
            return None if ring.sync(RESULT) != ring.read else False
        ring.sync()
        return False

    def poke(self) -> None:
        if self.closing and not self.started:
            self._close_unstarted()
        with self._bell:
            if not self._released:
                self.ring.ring_bell()

    def has_started(self, job: Future[Any]) -> bool:
        with self.mutex:
            placed = job._position >= 0 and not self.sealed
            return job._position == ENDED or (placed and self.ring.claimed(job._terms.lane, job._position))

    def running(self) -> list[int]:
        running = [0] * len(self.open)
        for row in () if self.sealed else self.ring.rows:
            if job := self.jobs.get(row.ticket):
                running[job._terms.lane] += 1
        return running

    def in_critical_section(self, worker: int) -> bool:
        with self.mutex:
            return not self.sealed and self.ring.rows[worker].critical > 0

    def workers(self) -> list[WorkerInfo]:
        self.start(None)
        if not self.started:
            return [
                WorkerInfo(index, None, "stopped", "", None, 0, 0, 0.0)
                for index in range(self.settings.workers)
            ]
        return self.crew.describe()

    def is_closed(self) -> bool:
        return self._released

    def await_closed(self, timeout: float | None) -> None:
        # An interrupted `join` takes the thread for dead before Python 3.13, so it comes only after this.
        if not self.foreign and self.await_progress(self.is_closed, timeout) and self.started:
            self.monitor.join()

    def release(self) -> None:
        with self._bell:
            released, self._released = self._released, True
        if not released:
            self.ring.close()
            self.ring.fds.close()

    def disown(self) -> None:
        super().disown()
        self._bell, self._starting = Mutex(), Mutex()
        if self.started:
            self.crew.template.link.close()
        if self._starter != threading.get_ident():  # or this process is the pool's own template
            self.release()
