"""The ledger's way to the workers and back: placing jobs in the ring, and harvesting reports."""

from __future__ import annotations

import marshal
import os
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from .._codec.caller import CallerCodec
from .._codec.values import PICKLE, Detached
from .._shm.layout import DRY, ERROR, NOTE_MORE, OUTCOMES, REPORT_TAIL, RESULT, STARTED, URGENT, VALUE
from .._shm.ring import CallerEnd
from .._shm.scoreboard import Row
from .batches import Batch
from .fault import Fault
from .future import ENDED, PACKED, SUCCEEDED, WAITING, Future
from .ledger import Ledger
from .notes import Notes
from .records import WorkerInfo
from .settings import Settings

if TYPE_CHECKING:
    from .crew import Crew

_SPIN = 60_000
TICK = 0.05
"""How often the monitor looks at running jobs, unless a time limit is shorter."""


class Dispatcher(Ledger):
    crew: Crew
    monitor: threading.Thread

    def __init__(self, settings: Settings, codec: CallerCodec, ring: CallerEnd) -> None:
        super().__init__(settings, codec)
        self.ring = ring
        self.notes = Notes(self)
        self.tick = TICK
        self.parked = False
        """The monitor sleeps with no timeout."""
        self._released = False
        self._bell = threading.RLock()  # so that nobody writes to its number once that means something else

    # To the workers.

    def place(self, job: Future[Any]) -> None:
        terms = job._terms
        backlog = self.backlogs[terms.lane]
        if self.broken:
            self.finish(job, self.broken(job), ran=False)
            self.poke()
            return
        if job._story:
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
            self.parked, self.tick = False, min(self.tick, terms.time_limit or TICK)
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
        for lane, backlog in enumerate(self.backlogs):
            if backlog and (room := self.ring.room(lane)):
                position, records = self.ring.tail(lane), list[bytes]()
                while backlog and len(records) < room:
                    job = backlog.popleft()
                    if not job._status and (not job._story or self.review.admits(job, starting=True)):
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
            for position in range(ring.read, ring.sync()):
                ticket, _, kind, _, payload = ring.report(position)
                job = self.jobs.get(ticket)
                if (
                    kind != VALUE
                    or self.notes.pending
                    or (job and (job._attended or not self._succeed(job, payload)))
                ):
                    return self.poke()
                ring.read = position + 1

    def harvest(self, listen_for: int) -> int:
        """Deal with all reports, and return how many there were. Only the monitor calls this."""
        ring, jobs = self.ring, self.jobs
        first, tail = ring.read, ring.sync(listen_for, only=True)
        for position in range(first, tail):
            ticket, when, kind, worker, payload = ring.report(position)
            if kind >= NOTE_MORE:
                self.notes.take(ticket, kind, worker, payload)
            elif (job := jobs.get(ticket)) is None or job._position < 0:
                continue
            elif (
                kind != VALUE
                or job._story
                or job._doom
                or self.notes.pending
                or not self._succeed(job, payload)
            ):
                self._take(job, when, kind, worker, payload)
        ring.read = tail
        return tail - first

    def _succeed(self, job: Future[Any], payload: bytes) -> bool:
        if payload[0] & ~PICKLE:
            self.settle(job, SUCCEEDED, marshal.loads(payload))
            return True
        try:
            packet = self.codec.detach(payload)
        except (MemoryError, OSError):
            return False
        self.settle(job, PACKED, packet)
        return True

    def _take(self, job: Future[Any], when: int, kind: int, worker: int, payload: bytes) -> None:
        if story := job._story:
            story.worker = worker
            if kind == STARTED:
                story.started = when
                return self.review.announce("started", job, when)
            story.ended = when
        try:
            outcome: Detached = self.codec.detach(payload)
            if kind == OUTCOMES:
                assert isinstance(job, Batch)
                return job.reported(*self.codec.unpack(outcome))
        except (MemoryError, OSError) as error:
            return self.finish(job, Fault.unloadable(job._job_name(), error))
        if kind == ERROR:
            self.finish(job, Fault.packed(self.codec, outcome, (job._scope, job._pins)))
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
        ring = self.ring
        if self.mutex._is_owned() or self.foreign:
            return super().wait(job, timeout)
        deadline = 0
        try:
            while not job._status and not job._attended:
                if ring.words[REPORT_TAIL] != ring.read:
                    self.poll()
                    if job._status:
                        return
                if not deadline:
                    deadline = monotonic_ns() + _SPIN
                elif timeout == 0 or monotonic_ns() > deadline:
                    break
                os.sched_yield()
        except ValueError:  # the segment is closed, so the job has just ended
            return
        super().wait(job, timeout)

    def attend(self, job: Future[Any]) -> None:
        first = not self.attended
        super().attend(job)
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
        return self.crew.describe()

    def is_closed(self) -> bool:
        return self._released

    def await_closed(self, timeout: float | None) -> None:
        # An interrupted `join` takes the thread for dead before Python 3.13, so it comes only after this.
        if not self.foreign and self.await_progress(self.is_closed, timeout):
            self.monitor.join()

    def release(self) -> None:
        with self._bell:
            released, self._released = self._released, True
        if not released:
            self.ring.close()
            self.ring.fds.close()

    def disown(self) -> None:
        super().disown()
        self._bell = threading.RLock()
        self.crew.template.link.close()
        self.release()
