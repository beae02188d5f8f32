"""The rings: jobs from the caller to the workers, and reports back.

Why a kill, even inside the lock, needs no repair:

- Every change takes effect by one store to a cursor, made after the slot is written. What was written before
  a store that never came is overwritten by the next writer.
- A worker notes a ticket on its row before it moves the head, and reports before it takes the ticket off. So
  no job is ever nowhere. A dead worker's row may instead name a job that is somewhere else too: still in the
  ring, on another row, or reported. Only if it is in none of these did the job die with the worker.

Slots change hands under the lock alone, which orders the stores on aarch64. Cursors read without it are hints.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import time
from collections.abc import Callable, Iterator, Sequence
from time import monotonic_ns

from .._policy.weights import pick
from . import primitives
from .layout import (
    BACKLOG,
    CLOSED,
    CREDIT,
    CURSOR_WORDS,
    DRY,
    GENERATION,
    GLANCE,
    HEAD,
    JOB,
    LISTENING,
    MAIL,
    REPORT,
    REPORT_HEAD,
    REPORT_SLOTS,
    REPORT_TAIL,
    RESULT,
    SHORTHANDED,
    SLEEPERS,
    SLOT,
    SPINNER,
    STOPPING,
    TAIL,
    URGENT,
    VALUE,
    WATCHER,
    Descriptors,
    Layout,
)
from .lock import FileLock, Lock, RobustMutex
from .scoreboard import ITEMS, NOT_YET, QUEUE, STARTED, TICKET, Row
from .segment import LINUX, libc_with_gil

_DOZE_MS = 250
_MAILED = 1 << 62  # The position of a job in a mailbox is this plus its worker's index.
_JOB_SIZE, _REPORT_SIZE = JOB.size, REPORT.size
_unpack_job, _pack_report, _unpack_report = JOB.unpack_from, REPORT.pack, REPORT.unpack_from
_WITHDRAWN = bytes(8)  # ticket 0

Claim = tuple[int, int, int, bytes, bytes]
"""Ticket, mode, attempt, scope, payload."""
Report = tuple[int, int, bytes, int, int, int]
"""Ticket, kind, payload, worker, and when the job started and ended."""


class _Rings:
    def __init__(self, layout: Layout, fds: Descriptors, *, create: bool) -> None:
        self.layout, self.fds = layout, fds
        self.memory = mmap.mmap(fds.segment, layout.tray(layout.workers))
        self.words = memoryview(self.memory).cast("q")
        self.lock: Lock = RobustMutex(self.memory, create=create) if fds.lock < 0 else FileLock(fds.lock)
        self._slots = layout.slots
        self._reports = layout.reports()
        self._queues = [
            (layout.cursors(queue) + HEAD, layout.cursors(queue) + TAIL, layout.ring(queue))
            for queue in range(len(layout.weights))
        ]
        self._mailboxes = [layout.mailbox(worker) // 8 for worker in range(layout.workers)]

    def waiting(self) -> int:
        words = self.words
        return sum([words[tail] - words[head] for head, tail, _ in self._queues])

    def ring_bell(self) -> None:
        """Wake the caller's scheduler."""
        _poke(self.fds.bell_write, 1)


class CallerEnd(_Rings):
    """Adds jobs and reads reports. One thread at a time uses it; Ctrl-C may land anywhere."""

    def __init__(self, layout: Layout, fds: Descriptors) -> None:
        super().__init__(layout, fds, create=True)
        self.rows = [Row(self.memory, layout, index) for index in range(layout.workers)]
        self._full_at = [0] * len(self._queues)  # for each queue, a position up to which there is room
        self.read = 0
        """How many reports have been read."""
        self.kept: int | None = None
        """The first of those whose block has yet to be copied, and which a worker must therefore not reuse."""

    def tail(self, queue: int) -> int:
        """The position that the queue's next job will get."""
        return self.words[self._queues[queue][1]]

    def room(self, queue: int) -> int:
        head, tail, _ = self._queues[queue]
        return self._slots - self.words[tail] + self.words[head]

    def claimed(self, queue: int, position: int) -> bool:
        if position >= _MAILED:
            return not self.words[self._mailboxes[position - _MAILED]]
        return position < self.words[self._queues[queue][0]]

    def ticket(self, queue: int, position: int) -> int:
        """The ticket in the slot of that position."""
        return self.words[(self._queues[queue][2] + position % self._slots * SLOT) // 8]

    def has_reports(self) -> bool:
        """Whether any are unread. Raises `ValueError` once the ring is closed."""
        return primitives.words(self.words)[REPORT_TAIL] != self.read

    def add(self, queue: int, record: bytes) -> int:
        """Put a job in the queue's ring. Returns its position, or -1 if the ring is full."""
        words, lock = primitives.words(self.words), self.lock
        head, tail, start = self._queues[queue]
        position = words[tail]
        # The head's cache line is the workers', and slow to read.
        if position >= self._full_at[queue]:
            self._full_at[queue] = words[head] + self._slots
            if position >= self._full_at[queue]:
                return -1
        at = start + position % self._slots * SLOT
        try:
            if code := lock.take():
                lock.wait(code)
            self.memory[at : at + len(record)] = record
            words[tail] = position + 1
            sleepers = 0 if words[WATCHER] else words[SLEEPERS]
            if sleepers and (spinner := words[SPINNER]) > 0:
                # That worker takes the lock before it sleeps, and so finds the job.
                words[SPINNER], sleepers = -spinner, 0
            elif sleepers:
                words[SLEEPERS] = sleepers - 1
            lock.give()
            if sleepers:
                _poke(self.fds.work_write, 1)
        except BaseException:
            lock.abandon()
            self.wake_all()
            raise
        return position

    def add_many(self, queue: int, records: Sequence[bytes]) -> None:
        """Put jobs at the positions from `tail` on. There must be `room` for them."""
        words, memory, slots = self.words, self.memory, self._slots
        _, tail, start = self._queues[queue]
        with self.lock.held():  # which makes sure that the workers are done with the free slots
            first = words[tail]
        for position, record in enumerate(records, first):
            at = start + position % slots * SLOT
            memory[at : at + len(record)] = record
        with self.lock.held():
            words[tail] = first + len(records)
            woken = 0 if words[WATCHER] else min(words[SLEEPERS], len(records))
            words[SLEEPERS] -= woken
        if woken:
            _poke(self.fds.work_write, woken)

    def mail(self, worker: int, queue: int, record: bytes) -> int:
        """Leave a job for that worker, whose last such job must have ended. Returns its position."""
        box = self._mailboxes[worker]
        with self.lock.held():
            self.memory[8 * box + 8 : 8 * box + 8 + len(record)] = record
            self.words[MAIL], self.words[box] = 1, queue + 1
            sleepers = self.words[SLEEPERS]
        if sleepers:  # There is no way to wake a particular one.
            self.wake_all()
        return _MAILED + worker

    def tell_backlog(self, queue: int, waiting: bool) -> None:
        """While the caller has more of a queue's jobs, workers wait for its turns instead of giving them away."""
        word = self.layout.cursors(queue) + BACKLOG
        if self.words[word] != waiting:
            self.words[word] = waiting
            if not waiting and len(self._queues) > 1:
                self.wake_all()

    def withdraw(self, queue: int, position: int) -> bool:
        """Take a job back, unless a worker has claimed it. An interrupted call may be made again."""
        if position >= _MAILED:
            with self.lock.held():
                unclaimed = not self.claimed(queue, position)
                self.words[self._mailboxes[position - _MAILED]] = 0
            return unclaimed
        head, tail, start = self._queues[queue]
        at = start + position % self._slots * SLOT
        try:
            if code := self.lock.take():
                self.lock.wait(code)
            if unclaimed := position >= self.words[head]:
                self.memory[at : at + 8] = _WITHDRAWN
            self.lock.give()
        except BaseException:
            self.lock.abandon()
            raise
        return unclaimed or (self.words[tail] - position <= self._slots and self.ticket(queue, position) == 0)

    def sync(self, reasons: int = 0, only: bool = False) -> int:
        """Free the slots of reports that were read, listen for these reasons, and count all reports."""
        words, lock = primitives.words(self.words), self.lock
        try:
            if code := lock.take():
                lock.wait(code)
            words[REPORT_HEAD] = self.read if self.kept is None else self.kept
            if reasons:
                words[LISTENING] = reasons if only else reasons | words[LISTENING]
            tail = words[REPORT_TAIL]
            lock.give()
        except BaseException:
            lock.abandon()
            raise
        return tail

    def glances(self, tail: int) -> list[tuple[int, int, int, bytes]]:
        """A `GLANCE` at each unread report before `tail`. One native loop overlaps their cache misses."""
        first, count = self.read % REPORT_SLOTS, tail - self.read
        at = self._reports + first * SLOT
        if count == 1:
            return [GLANCE.unpack_from(self.memory, at)]
        end, wrapped = at + count * SLOT, max(0, first + count - REPORT_SLOTS) * SLOT
        return [  # the views get no names: a traceback that held one would keep the segment from closing
            *GLANCE.iter_unpack(memoryview(self.memory)[at : end - wrapped]),
            *GLANCE.iter_unpack(memoryview(self.memory)[self._reports : self._reports + wrapped]),
        ]

    def report(self, position: int) -> Report:
        """A report that `sync` has counted."""
        at = self._reports + position % REPORT_SLOTS * SLOT
        ticket, started, ended, size, kind, worker = _unpack_report(self.memory, at)
        at += _REPORT_SIZE
        return ticket, kind, self.memory[at : at + size], worker, started, ended

    def vacate(self, row: Row, queue: int, position: int) -> bool:
        """Take the ticket off a dead worker's row. Returns whether that worker had really claimed it.

        If another did, and has reported it since, the report is there for the next `sync` to count.
        """
        with self.lock.held():
            ticket, row.ticket = row.ticket, 0
            alone = ticket not in [other.ticket for other in self.rows]
            return row.items > 0 or (alone and self.claimed(queue, position))

    def wake_all(self) -> None:
        """Make up for wake-ups that a death or an interrupt may have swallowed."""
        self.words[WATCHER] = 0
        _poke(self.fds.work_write, len(self.rows))

    def wake_if_overlooked(self) -> None:
        """A worker may have been stopped just after it took a wake-up, or while it was the watcher."""
        if self.words[SLEEPERS] and self.waiting():
            self.words[WATCHER] = 0
            _poke(self.fds.work_write, 1)

    def announce_stop(self) -> None:
        with self.lock.held():
            self.words[STOPPING] = 1

    def retire_workers(self, generation: int) -> None:
        """Leave all jobs to the workers of that generation."""
        with self.lock.held():
            self.words[GENERATION] = generation
        self.wake_all()

    def dismiss_workers(self) -> None:
        with self.lock.held():
            self.words[CLOSED] = 1
        self.wake_all()

    def close(self) -> None:
        for row in self.rows:
            row.release()
        self.lock = Lock()  # the real one points into the memory
        self.words.release()
        self.memory.close()


class WorkerEnd(_Rings):
    """Claims jobs and writes reports."""

    def __init__(self, layout: Layout, fds: Descriptors, index: int, generation: int = 0) -> None:
        super().__init__(layout, fds, create=False)
        self.row = Row(self.memory, layout, index)
        self.reported = 0
        """A position past all of this worker's reports."""
        self._index, self._workers, self._generation = index, layout.workers, generation
        self._low = layout.slots // 2
        self._row = self.row.words
        self._credits = self.words[layout.cursors(0) + CREDIT : layout.row(0) : CURSOR_WORDS]
        self._only_queue = self._queues[0] if len(self._queues) == 1 else None
        self._work_nowait: int | None = None

    def exchange(
        self, ticket: int, kind: int, payload: bytes, claim: bool = True, started: int = 0
    ) -> Claim | None:
        """Report the end of a job, if `ticket` is not 0, and claim the next, in one hold of the lock.

        `started` is given if the row no longer says when the job started.
        """
        words, row = primitives.words(self.words), primitives.words(self._row)
        memory, lock = self.memory, self.lock
        now = monotonic_ns()
        record = b""
        if ticket:
            record = (
                _pack_report(ticket, started or row[STARTED], now, len(payload), kind, self._index) + payload
            )
        job = None
        reasons = 0
        if code := lock.take():
            lock.wait(code)
        if record:
            position = words[REPORT_TAIL]
            reasons = RESULT if kind == VALUE else RESULT | URGENT
            if position - words[REPORT_HEAD] >= REPORT_SLOTS // 2:
                row[STARTED] = NOT_YET  # waiting for the caller is not the job's time
                reasons, position, now = RESULT | URGENT, self._await_room(), monotonic_ns()
            at = self._reports + position % REPORT_SLOTS * SLOT
            memory[at : at + len(record)] = record
            words[REPORT_TAIL] = self.reported = position + 1
            row[ITEMS] = 0
        while claim and words[GENERATION] <= self._generation:
            if words[MAIL] and (job := self._claim_mail(now)):
                break
            head, tail, start = self._only_queue or self._choose_queue()
            position = words[head]
            if not (waiting := words[tail] - position):
                break
            if waiting == 1 or waiting == self._low:
                reasons |= DRY
            at = start + position % self._slots * SLOT
            ticket, size, mode, attempt, scope = _unpack_job(memory, at)
            row[STARTED] = now
            row[TICKET] = ticket
            words[head] = position + 1
            if ticket:
                at += _JOB_SIZE
                job = ticket, mode, attempt, scope, memory[at : at + size]
                break
        if job is None:
            row[TICKET] = 0
            if claim:  # or a quick caller would wake a sleeper before this worker has begun to spin
                words[SPINNER] = self._index + 1
        if bell := words[LISTENING] & reasons:
            words[LISTENING] = 0
        lock.give()
        if bell:
            self.ring_bell()
        return job

    def has_job(self) -> bool:
        head, tail, _ = self._only_queue or self._queues[self._next_turn(list(self._credits))]
        words = primitives.words(self.words)
        return words[head] != words[tail]

    def is_retired(self) -> bool:
        return primitives.words(self.words)[GENERATION] > self._generation

    def sleep(self, chore: Callable[[], bool] | None = None) -> bool:
        """Sleep until there may be a job. Returns False if none will ever come.

        The `chore` is done a few times a second meanwhile, for as long as it returns True.
        """
        words = self.words
        with self.lock.held():
            if self.has_job():
                return True
            if words[CLOSED] or self.is_retired():
                return False
            if not (is_mail := words[MAIL]):
                words[SLEEPERS] = min(words[SLEEPERS] + 1, self.layout.workers)
        if is_mail:  # Asleep, this worker could take the wake-up of the one that the job waits for.
            time.sleep(0.001)
        elif not (chore and LINUX and self._doze(chore)):
            os.read(self.fds.work_read, 1)
        return True

    def awake(self) -> int:
        """About how many workers do not sleep."""
        return self._workers - primitives.words(self.words)[SLEEPERS]

    def totals(self) -> tuple[int, int]:
        """How many jobs have been claimed, and how many added."""
        words = self.words
        claimed = sum([words[head] for head, _, _ in self._queues])
        return claimed, sum([words[tail] for _, tail, _ in self._queues])

    @contextlib.contextmanager
    def watching(self) -> Iterator[Callable[[], bool]]:
        """Become the watcher, if there is none. Gives a function that says whether this worker still is.

        Meanwhile new jobs wake nobody. At the end, as many sleepers are woken as there are jobs.
        """
        words, me = self.words, self._index + 1
        with self.lock.held():
            words[WATCHER] = watcher = words[WATCHER] or me
        yield lambda: words[WATCHER] == me
        if watcher == me:
            with self.lock.held():
                words[WATCHER] = 0 if words[WATCHER] == me else words[WATCHER]
                woken = min(words[SLEEPERS], self.waiting())
                words[SLEEPERS] -= woken
            _poke(self.fds.work_write, woken)

    def _doze(self, chore: Callable[[], bool]) -> bool:
        """Returns whether it was woken. Another worker may take the byte first, so the read must not block."""
        if self._work_nowait is None:  # Unlike `dup`, this leaves the other workers' reads blocking.
            try:
                self._work_nowait = os.open(f"/proc/self/fd/{self.fds.work_read}", os.O_NONBLOCK)
            except OSError:  # The worker has become another user, or has no descriptor left.
                chore()
                return False
        poller = select.poll()
        poller.register(self._work_nowait, select.POLLIN)
        while poller.poll(_DOZE_MS) or chore():
            with contextlib.suppress(BlockingIOError):
                os.read(self._work_nowait, 1)
                return True
        return False

    def _claim_mail(self, now: int) -> Claim | None:
        words = self.words
        full = [box for box in self._mailboxes if words[box]]
        words[MAIL] = bool(full)
        for box in full:
            if box == self._mailboxes[self._index] or words[SHORTHANDED]:
                ticket, size, mode, attempt, scope = _unpack_job(self.memory, 8 * box + 8)
                self.row.started, self.row.queue, self.row.ticket = now, words[box] - 1, ticket
                words[box], at = 0, 8 * box + 8 + _JOB_SIZE
                return ticket, mode, attempt, scope, self.memory[at : at + size]
        return None

    def _choose_queue(self) -> tuple[int, int, int]:
        """If the chosen ring is empty, its turn is kept for when the caller has refilled it."""
        credits = list(self._credits)
        self._row[QUEUE] = queue = self._next_turn(credits)
        head, tail, _ = self._queues[queue]
        if self.words[head] != self.words[tail]:
            for each, credit in enumerate(credits):
                self._credits[each] = credit
        return self._queues[queue]

    def _next_turn(self, credits: list[int]) -> int:
        words = self.words
        ready = [
            queue
            for queue, (head, tail, _) in enumerate(self._queues)
            if words[head] != words[tail] or words[tail + BACKLOG - TAIL]
        ]
        return pick(self.layout.weights, credits, ready) if ready else 0

    def _await_room(self) -> int:
        """With the lock held, wait until a report fits, and return its position."""
        words = self.words
        while words[REPORT_TAIL] - words[REPORT_HEAD] >= REPORT_SLOTS:
            self.lock.give()
            self.ring_bell()
            time.sleep(0.001)
            if code := self.lock.take():
                self.lock.wait(code)
        return words[REPORT_TAIL]


def _poke(fd: int, times: int) -> None:
    """Never blocks, and can fail only on a full pipe, which wakes its readers as well."""
    libc_with_gil.write(fd, bytes(times), times)
