"""The channel to worker processes, through the rings in shared memory."""

from __future__ import annotations

import contextlib
import marshal
import math
from collections.abc import Iterator
from typing import Any

from .._channel.layout import (
    DRY,
    GLANCE_BYTES,
    OVERRUN,
    RESULT,
    URGENT,
    VALUE,
    Descriptors,
    Layout,
)
from .._channel.ring import CallerEnd
from .._channel.scoreboard import Row
from .._channel.spin import Spinner
from .._codec.values import PICKLE, STORED
from .._mutex import Mutex, held_here
from .channel import Channel, Report
from .job import ENDED, IN_BACKLOG, PACKED, SUCCEEDED, Job
from .settings import Settings

_loads = marshal.loads
_DOZE = 0.002
_SETTLED = 10_000_000  # nanoseconds after which a worker's stores can be seen without the lock


def open_ring(settings: Settings) -> CallerEnd:
    layout = Layout(settings.workers, tuple(settings.queues.values()), settings.slots)
    with contextlib.ExitStack() as undo:
        fds = Descriptors.open(layout)
        undo.callback(fds.close)
        ring = CallerEnd(layout, fds)
        undo.pop_all()
    return ring


class RingChannel(Channel):
    def __init__(self, ring: CallerEnd, *parts: Any) -> None:
        super().__init__(*parts)
        self._ring, self._spinner = ring, Spinner()
        self._collected = self._collected_to = 0
        self._screened = self._settings.breaker is not None
        self.is_closed = False
        self._bell = Mutex()  # so that nobody writes to its number once that means something else

    def _send(self, job: Job) -> None:
        options = job.options
        backlog = self._backlogs[options.lane]
        # With a breaker, only the scheduler's `flush` may let a job into the ring.
        if backlog or self._screened or (position := self._ring.add(options.lane, job.record)) < 0:
            job.position = IN_BACKLOG
            backlog.append(job)
            if len(backlog) == 1:
                self._ring.tell_backlog(options.lane, True)
                self.wake()
        else:
            job.position = position
        if options.tick < self.tick:
            self.tick = options.tick
            self.wake()

    def mail(self, job: Job, worker: int) -> None:
        with self.mutex:
            if not job.status:
                job.position = self._ring.mail(worker, job.options.lane, job.record)
                self.tick = min(self.tick, job.options.tick)

    def _roll_back(self, job: Job) -> None:
        last = self._ring.tail(lane := job.options.lane) - 1
        if job.position < 0 <= last and job.position != ENDED and self._ring.ticket(lane, last) == job.ticket:
            job.position = last  # it got into the ring just before the interrupt
        self._ring.lock.abandon()
        self.tick = min(self.tick, job.options.tick)
        super()._roll_back(job)

    def _withdraw(self, job: Job) -> bool:
        return self._ring.withdraw(job.options.lane, job.position)

    def _room_in(self, lane: int) -> int:
        return self._ring.room(lane)

    def _place(self, lane: int, jobs: list[Job]) -> None:
        if jobs:
            for position, job in enumerate(jobs, self._ring.tail(lane)):
                job.position = position
            self._ring.add_many(lane, [job.record for job in jobs])
        self._ring.tell_backlog(lane, bool(self._backlogs[lane]))

    # Reports.

    def poll(self) -> None:
        """This saves a hop through the scheduler, which costs more than a whole job."""
        ring = self._ring
        while True:
            with self.mutex:
                if self.is_closed or not ring.has_reports() or (job := self._settle_plain(None)) is None:
                    return
                position, packet = ring.read, ring.report(ring.read)[2]
            # A large result is copied with no lock held. If another thread has taken it meanwhile, its block may have
            # been reused, and the copy is thrown away.
            try:
                copy = self._codec.detach(packet)
            except Exception:
                return self.wake()
            with self.mutex:
                if ring.read != position or job.attended:
                    return self.wake()
                self.settle(job, PACKED, copy)
                ring.read = position + 1

    def spin_for(self, job: Job, spins: int) -> None:
        if job.attended or self.is_closed or held_here(self.mutex):
            return
        try:
            self.poll()
            until = self._spinner.begin(spins) if spins and not job.status else 0
            while not job.status and self._spinner.pause(until):
                if self._ring.has_reports():
                    self.poll()
        except ValueError:  # the segment is closed, so the job has just ended
            pass

    def collect(self) -> Iterator[Report]:
        ring, others = self._ring, list[Report]()
        with self.mutex:
            ring.sync(URGENT | DRY if any(self._backlogs) else URGENT, only=True)
            ring.kept = first = ring.read
            self._settle_plain(others)
            self._collected, self._collected_to = ring.read - first, ring.read
        try:
            yield from others
        finally:
            ring.kept = None

    def _settle_plain(self, others: list[Report] | None) -> Job | None:
        """Settle the successes of jobs that nobody attends, and add the other reports to the list.

        With no list, it stops at the first of those, and returns its job if only the size of its result is the cause.
        """
        ring, jobs = self._ring, self.jobs
        position = ring.read
        for ticket, size, kind, start in ring.glances(ring.sync()):
            job = jobs.get(ticket)
            plain = kind == VALUE and job is not None and not job.attended
            if job is not None and plain and start[0] != STORED:
                if size <= GLANCE_BYTES and start[0] != PICKLE:
                    self.settle(job, SUCCEEDED, _loads(start))
                else:
                    self.settle(job, PACKED, ring.report(position)[2])
            elif job is None and kind == VALUE:
                pass  # an interrupted call has settled it
            elif others is not None:
                others.append(tuple.__new__(Report, (job, *ring.report(position)[1:])))
            else:
                return job if plain else self.wake()  # type: ignore[func-returns-value]
            if ring.read != position:  # a signal handler has polled in the middle of this
                break
            ring.read = position = position + 1
        return None

    def attend(self, job: Job) -> None:
        first = not self._attended
        super().attend(job)
        if first and not self.is_closed and self._ring.sync(RESULT | URGENT) != self._ring.read:
            self.wake()

    def listen(self, eager: bool) -> float:
        ring = self._ring
        with self.mutex:
            if not (eager or self._attended):
                ring.sync()
            elif self._collected and ring.waiting() > 2 * self._settings.workers:
                # While results stream in and workers have plenty, taking them in bulk frees the cores.
                ring.sync(DRY)
                return _DOZE
            elif ring.sync(RESULT) != self._collected_to:  # What another thread has polled counts too.
                return 0
        return math.inf

    def wake(self) -> None:
        with self._bell:
            if not self.is_closed:
                self._ring.ring_bell()

    def is_waking_here(self) -> bool:
        """Whether this thread is inside `wake`, which `close` would wait for."""
        return bool(held_here(self._bell))

    # What the workers' rows show.

    def running(self) -> list[tuple[Row, Job]]:
        with self.mutex:
            return [] if self.is_closed else self._on_rows()

    def _on_rows(self) -> list[tuple[Row, Job]]:
        return [(row, job) for row in self._ring.rows if (job := self.jobs.get(row.ticket))]

    def has_started(self, job: Job) -> bool:
        with self.mutex:
            placed = job.position >= 0 and not self.is_closed
            return job.position == ENDED or (placed and self._ring.claimed(job.options.lane, job.position))

    def overrun(self, row: Row, job: Job) -> tuple[bytes, bytes, list[int]] | None:
        """The worker needs no telling. It looks at the clock after each item, and will find that its time is up."""
        with self.mutex, self._ring.lock.held():  # so the worker cannot go on to another batch
            count, seconds = row.running_item()
            if (
                job.position < 0
                or not row.ticket == row.batch == job.ticket
                or seconds * 1e9 < OVERRUN + _SETTLED
            ):
                return None
            return row.outcomes(count)

    def running_item(self, row: Row) -> tuple[int, int, float]:
        """The ticket, item and age of what the worker runs, which for certain belong together."""
        with self.mutex, self._ring.lock.held():
            return row.ticket, *row.running_item()

    def vacate(self, row: Row) -> Job | None:
        """`ring.py` says how it is known whether the job died with the worker."""
        with self.mutex:
            job = self.jobs.get(row.ticket)
            claimed = job and job.position >= 0 and self._ring.vacate(row, job.options.lane, job.position)
            row.ticket = 0
            self._ring.wake_all()
            return job if claimed else None

    def in_critical_section(self, worker: int) -> bool:
        with self.mutex:
            return not self.is_closed and self._ring.rows[worker].critical > 0

    def close(self, *, release: bool = True) -> None:
        with self.mutex, self._bell:
            closed, self.is_closed = self.is_closed, True
            if release and not closed:
                self._ring.close()
                self._ring.fds.close()

    def disown(self) -> None:
        super().disown()
        self._bell = Mutex()
