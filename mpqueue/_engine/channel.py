"""The jobs that have not ended, and their way to the workers and back.

    add ─▶ backlog ─ flush ─▶ ring ─▶ worker ─▶ report ─ poll, collect ─▶ settle

Ctrl-C can land between any two bytecodes of a user's thread. So such a thread does only three things here, each of
which is rolled back or simply done again after an interrupt: it adds or sends a job, cancels one, or settles one
that nobody else waits for. All else happens on the pool's own threads, which signal handlers never interrupt.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._channel.scoreboard import Row
from .._codec.values import Codec
from .._mutex import Mutex
from .._tuples import NamedTuple
from ..errors import QueueFull
from .callbacks import TaskThread
from .job import CANCELLED, ENDED, FAILED, HELD, IN_BACKLOG, PACKED, SUCCEEDED, Job
from .lifecycle import Lifecycle
from .records import Stats
from .settings import Settings
from .stored_error import StoredError

Admit = Callable[[Job], bool]


class Report(NamedTuple):
    """What a worker has said of a job. Blocks that `packet` names are valid until the next report is asked for."""

    job: Job | None
    kind: int
    packet: bytes
    worker: int
    started: int
    ended: int


class IdTaken(Exception):
    def __init__(self, holder: Job) -> None:
        self.holder = holder


class Channel:
    """The part that needs no process. A subclass supplies the way to the workers."""

    def __init__(
        self,
        settings: Settings,
        codec: Codec,
        lifecycle: Lifecycle,
        events: TaskThread,
        callbacks: TaskThread,
    ) -> None:
        self.mutex = Mutex()
        """Guards all of the channel, and the status and position of its jobs."""
        self.jobs: dict[int, Job] = {}
        self.tickets = itertools.count(1)
        self.tick = math.inf
        """The longest that the scheduler may sleep."""
        self._settings, self._codec, self._lifecycle = settings, codec, lifecycle
        self._events, self._callbacks = events, callbacks
        self._backlogs: list[deque[Job]] = [deque() for _ in settings.queues]
        self._cancelled_in_backlogs = 0
        self._ids: dict[Any, Job] = {}
        self._attended: set[Job] = set()
        self._open = [0] * len(settings.queues)
        self._ended = [0] * (CANCELLED + 1)

    # Adding.

    def add(self, job: Job, limit: int | None, then: Callable[[Job], object] | None) -> bool:
        """Accept the job, unless `limit` jobs are waiting. It is sent, unless `then` is to see to that."""
        with self.mutex:
            if not self._lifecycle.accepting:
                self._lifecycle.refuse_if_closed()
                self.wake()
            if job.future is not None and (holder := self.holder_of(job.id)):
                raise IdTaken(holder)
            if limit is not None and self.room(limit) <= 0:
                return False
            try:
                self.jobs[job.ticket] = job
                self._open[job.options.lane] += 1
                if job.future is not None:
                    self._ids[job.id] = job
                if then is None:
                    self._send(job)
                else:
                    then(job)
            except BaseException:
                self._roll_back(job)
                raise
        return True

    def adopt(self, job: Job, *, counted: bool) -> None:
        """Enter a map's job, which the map holds. It is `counted` already if it was split off another."""
        with self.mutex:
            self.jobs[job.ticket] = job
            self._open[job.options.lane] += 0 if counted else job.weight
            if ids := job.ids:
                self._ids.update(dict.fromkeys(ids, job))

    def holder_of(self, job_id: Any) -> Job | None:
        with self.mutex:
            if job_id in self._ids:
                self.poll()
            holder = self._ids.get(job_id)
            freed = (
                holder
                and self._settings.dedup == "waiting"
                and (holder.number > 1 or self.has_started(holder))
            )
            return None if freed else holder

    def are_free(self, ids: Sequence[Any]) -> bool:
        """Whether the IDs differ from each other, and from all that are held. If not, ask `holder_of` for each."""
        return self._ids.keys().isdisjoint(ids) and len(set(ids)) == len(ids)

    def room(self, limit: int) -> int:
        """How many more jobs may wait."""
        with self.mutex:
            if (room := limit - sum(self._open)) <= 0:
                self.poll()
                room = limit - sum(self._open) + len(self.running()) if self.jobs else limit
            return room

    def full(self) -> QueueFull:
        return QueueFull(
            f"max_pending={self._settings.max_pending} jobs are waiting in pool {self._settings.name!r}"
        )

    def send(self, job: Job) -> None:
        """Put a held job on its way."""
        with self.mutex:
            try:
                if not job.status:
                    self._send(job)
            except BaseException:
                self._roll_back(job)
                raise

    def mail(self, job: Job, worker: int) -> None:
        """Send a held job to that worker alone. Only the scheduler may."""
        self.send(job)

    def set_aside(self, job: Job) -> bool:
        """A held job must wait for a later `send`. Returns False if it has ended. Call it under the mutex."""
        if not job.status:
            job.position = IN_BACKLOG
            self.attend(job)
        return not job.status

    def _send(self, job: Job) -> None:
        job.position = IN_BACKLOG
        self._backlogs[job.options.lane].append(job)

    # Ending.

    def end_attempt(self, job: Job) -> bool:
        """Returns False if the job has been cancelled meanwhile. Otherwise it now cannot be."""
        with self.mutex:
            if not job.status:
                job.position = ENDED
            return not job.status

    def hold(self, job: Job) -> None:
        """Its attempt has ended, and it waits for another."""
        with self.mutex:
            job.position = HELD

    def settle(self, job: Job, status: int, outcome: Any) -> None:
        """End the job. Call it under the mutex; after an interrupt, it may be called again."""
        if not job.status:
            if status == PACKED:
                job.packet = outcome
            else:
                job.value = outcome
            job.status = status
        if job.attended or status > SUCCEEDED or job.future is not None:
            self._tell(job)
        else:
            job.record, job.pins, job.scope = b"", None, None
        if job.ticket in self.jobs:  # no call in here, after which CPython would look for signals
            del self.jobs[job.ticket]
            self._open[job.options.lane] -= job.weight
            self._ended[job.status] += job.weight

    def _tell(self, job: Job) -> None:
        if job.status == FAILED:
            job.value.log_unless_seen(f"{self._settings.name}: {job.label}")
            self._events.post(id, job)  # if nobody else holds it, it is dropped and logged there
        for job_id in job.ids:
            if self._ids.get(job_id) is job:
                del self._ids[job_id]
        job.future = None
        job.drop_payload()
        self._attended.discard(job)
        for sink in job.sinks:
            sink(job)
        for callback in job.callbacks:
            self._callbacks.post(callback)
        job.sinks = job.callbacks = ()

    def unpack(self, job: Job) -> None:
        """Turn a packed result into a value, in the thread that asks for it."""
        packet = job.packet
        if job.status != PACKED:
            return
        try:
            status, (value, errors) = SUCCEEDED, job.load(self._codec, packet)
            failures = len(errors)
        except Exception as error:
            status, value, failures = FAILED, StoredError.unloadable(job.name, error), job.weight
        with self.mutex:
            if job.status == PACKED:
                job.value, job.status = value, status
                job.packet = job.pins = None
                self.recount_as_failed(failures)

    def recount_as_failed(self, count: int) -> None:
        """Unpickling has shown that what was counted as a success is none. Call it under the mutex."""
        self._ended[PACKED] -= count
        self._ended[FAILED] += count

    def cancel(self, job: Job) -> bool:
        """Returns whether this call has cancelled it, which it can until a worker has it."""
        with self.mutex:
            try:
                if job.status or job.position == ENDED or (job.position >= 0 and not self._withdraw(job)):
                    return False
                self._cancelled_in_backlogs += job.position == IN_BACKLOG
                self.settle(job, CANCELLED, None)
            except BaseException:
                self._roll_back(job)
                raise
        if self._cancelled_in_backlogs % 4096 == 4095:
            self.wake()
        return True

    def _roll_back(self, job: Job) -> None:
        """An exception has cut adding or cancelling short. Cancel the job, unless a worker has it."""
        if job.status:
            self.settle(job, job.status, None)
        else:
            self.cancel(job)
        self.wake()

    def attend(self, job: Job) -> None:
        """Someone wants to know of the job's end at once. Call it under the mutex."""
        job.attended = True
        self._attended.add(job)

    def accepted(self) -> int:
        """How many jobs and items there have been."""
        return sum(self._open) + sum(self._ended)

    def stats(self, retried: int, restarts: int) -> Stats:
        with self.mutex:
            self.poll()
            waiting, ended = list(self._open), self._ended
            for _, job in self.running():
                waiting[job.options.lane] = max(0, waiting[job.options.lane] - 1)
            return Stats(
                submitted=self.accepted(),
                waiting=sum(waiting),
                running=sum(self._open) - sum(waiting),
                succeeded=ended[SUCCEEDED] + ended[PACKED],
                failed=ended[FAILED],
                cancelled=ended[CANCELLED],
                retried=retried,
                restarts=restarts,
                queues=dict(zip(self._settings.queues, waiting, strict=True)),
            )

    # For the scheduler.

    def backlog(self) -> list[Job]:
        with self.mutex:
            waiting = list(itertools.chain(*self._backlogs))
        return [job for job in waiting if job.position == IN_BACKLOG]

    def flush(self, admit: Admit | None) -> list[Job]:
        """Move jobs from the backlogs towards the workers. Returns those that `admit` has refused."""
        with self.mutex:
            if self._cancelled_in_backlogs > 1024 and 2 * self._cancelled_in_backlogs > sum(
                map(len, self._backlogs)
            ):
                self._backlogs = [deque(job for job in each if not job.status) for each in self._backlogs]
                self._cancelled_in_backlogs = 0
            return [job for lane in range(len(self._backlogs)) for job in self._flush_lane(lane, admit)]

    def _flush_lane(self, lane: int, admit: Admit | None) -> list[Job]:
        backlog, taken, refused = self._backlogs[lane], list[Job](), list[Job]()
        room = self._room_in(lane) if backlog else 0
        while backlog and len(taken) < room:
            if not (job := backlog.popleft()).status and job.position == IN_BACKLOG:
                (taken if admit is None or admit(job) else refused).append(job)
        self._place(lane, taken)
        return refused

    def park(self) -> bool:
        """If there is no job, have the next one wake the scheduler. Returns whether there is none."""
        with self.mutex:
            if not self.jobs:
                self.tick = math.inf
                self._open = [0] * len(self._open)  # Ctrl-C between two counts may have left one wrong
            return not self.jobs

    def disown(self) -> None:
        """Called in a forked child, where the thread that held the mutex may be gone."""
        self.mutex = Mutex()

    # What depends on where jobs run.

    def wake(self) -> None:
        """There is something for the scheduler to do. Any thread may call this, at any moment."""

    def poll(self) -> None:
        """Settle the plain results that have come, if this thread can."""

    def spin_for(self, job: Job, spins: int) -> None:
        """`poll`, and go on for so many times the few microseconds that a short job takes."""

    def collect(self) -> Iterator[Report]:
        """The reports that need more than settling."""
        raise NotImplementedError

    def running(self) -> list[tuple[Row, Job]]:
        raise NotImplementedError

    def has_started(self, job: Job) -> bool:
        return job.position >= 0 or job.position == ENDED

    def overrun(self, row: Row, job: Job) -> tuple[bytes, bytes, list[int]] | None:
        """If the running item of a batch has overrun, the `Row.outcomes` of those before it."""
        return None

    def vacate(self, row: Row) -> Job | None:
        """Take the ticket off a dead worker's row. Returns the job, if that worker had really claimed it."""
        return self.jobs.get(row.ticket)

    def listen(self, eager: bool) -> float:
        """Choose what wakes the scheduler, and return how long it may sleep. `eager` is for every result."""
        return math.inf

    def _withdraw(self, job: Job) -> bool:
        """Take back a job that has a position, unless it has started."""
        return False

    def _room_in(self, lane: int) -> int:
        raise NotImplementedError

    def _place(self, lane: int, jobs: list[Job]) -> None:
        raise NotImplementedError
