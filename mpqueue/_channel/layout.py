"""Where everything is in a pool's segment, and the descriptors that go with it.

    ┌───────┬────────┬──────────┬────────────┬───────────────┬──────────────┬──────────────┐
    │ mutex │ header │ cursors  │ scoreboard │ a ring of job │ a ring of    │ a mailbox    │
    │       │        │ of each  │ a row for  │ slots for     │ report slots │ and a tray   │
    │       │        │ queue    │ each worker│ each queue    │              │ per worker   │
    └───────┴────────┴──────────┴────────────┴───────────────┴──────────────┴──────────────┘
    job slot:    ticket, size, mode, attempt, scope         │ payload
    report slot: ticket, started, ended, size, kind, worker │ payload
    mailbox:     0, or the job's queue counted from 1       │ a job slot

Everything left of the rings is 64-bit words, and the constants below are indexes of words. A ticket is a
job's number, from 1. It stands outside the payload, so a payload that cannot be loaded fails the right job.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterable

from .._tuples import NamedTuple
from . import lock, segment

SLOT = 512
JOB = struct.Struct("qHHI32s")
REPORT = struct.Struct("qqqHHI")
GLANCE_BYTES = 32
GLANCE = struct.Struct(f"q16xHH4x{GLANCE_BYTES}s{SLOT - REPORT.size - GLANCE_BYTES}x")
"""A report's first cache line: ticket, size, kind, and the start of the payload."""
INLINE = SLOT - JOB.size
"""The largest payload that fits in a slot. Larger ones go to the arena."""
REPORT_SLOTS = 2048
TRAY = 1 << 18
"""Bytes for the outcomes of a batch's items."""
LARGEST_BATCH = 4096
TIMES = 8 * LARGEST_BATCH + 64
"""Bytes, behind the tray, for when the first item started and when each ended. Then comes the form of each outcome."""
MAILBOX = 8 + SLOT
"""Bytes for the one job that waits for a particular worker."""
ENTRY = 4096
"""The largest packet inside a batch or on a tray."""
OVERRUN = 30_000_000
"""Nanoseconds after which a batch hands its unstarted items back."""

# The header. Words that are polled have a cache line to themselves.
SLEEPERS = 8  # at least as many as the workers that sleep with no wake-up on its way
LISTENING = 9  # the reasons below, or 0
CLOSED = 10  # workers leave when they find no job
STOPPING = 11
REPORT_HEAD = 12
WATCHER = 13  # 0, or the worker that wakes sleepers in the caller's place, counted from 1
GENERATION = 14  # counts the restarts. A worker from before the last one claims no job, and leaves
DECLARED = 15  # whether jobs that have declared their memory may be running
REPORT_TAIL = 16
SPINNER = 24  # 0, or a worker that spins for a job, counted from 1; negative once a job is left to it
MAIL = 25  # whether any mailbox may hold a job
SHORTHANDED = 26  # whether a worker is gone for good, so that the others empty all mailboxes
CURSORS = 32

# The cursors of a queue. Positions only grow; a position's slot is its remainder by the ring's size.
# BACKLOG says that the caller has more of the queue's jobs than fit in its ring.
HEAD, CREDIT, TAIL, BACKLOG, CURSOR_WORDS = 0, 1, 8, 9, 16

ROW_WORDS = 48

# Reasons to ring the caller's bell, as bits.
RESULT = 1  # any report
URGENT = 2  # a report that only the scheduler can deal with, or the reports are piling up
DRY = 4  # a queue's ring has just run half empty, or empty

# Modes of a job: what its payload holds.
ARGS = 0  # the arguments for the scope's function
CALL = 1  # (function or None, args, kwargs, identity or None)
BATCH = 2  # items of a map
CHUNK = 3  # items of a map that travel, and crash, together

# Kinds of report.
VALUE = 0  # A batch's report is one if all its items have returned, and it names no other block.
ERROR = 1
OUTCOMES = 2  # of a chunk, or of any other batch
START_FAILED = 3  # the error of an initializer, under the ticket NO_JOB
NO_JOB = -1


class Layout(NamedTuple):
    workers: int
    weights: tuple[int, ...]
    slots: int

    def cursors(self, queue: int) -> int:
        return CURSORS + queue * CURSOR_WORDS

    def row(self, worker: int) -> int:
        return self.cursors(len(self.weights)) + worker * ROW_WORDS

    # These are offsets in bytes.

    def ring(self, queue: int) -> int:
        return self.row(self.workers) * 8 + queue * self.slots * SLOT

    def reports(self) -> int:
        return self.ring(len(self.weights))

    def mailbox(self, worker: int) -> int:
        return self.reports() + REPORT_SLOTS * SLOT + worker * MAILBOX

    def tray(self, worker: int) -> int:
        return self.mailbox(self.workers) + worker * (TRAY + TIMES + LARGEST_BATCH)


class Descriptors(NamedTuple):
    """What the caller and its workers hold in common. -1 stands for none."""

    segment: int
    lock: int
    arena: int
    spill: int
    work_read: int
    work_write: int
    bell_read: int
    bell_write: int
    messages_read: int
    messages_write: int

    @classmethod
    def open(cls, layout: Layout) -> Descriptors:
        fds: list[int] = []
        try:
            fds.append(segment.open_segment(layout.tray(layout.workers)))
            fds.append(-1 if lock.ROBUST and lock.robust_mutexes_work() else segment.open_file())
            fds.append(segment.open_growing_segment())
            fds.append(-1)
            with contextlib.suppress(OSError):  # with no folder to write in, there is just no spilling
                fds[-1] = segment.open_file()
            for _ in range(3):
                fds += os.pipe()
        except BaseException:
            _close(fds)
            raise
        opened = cls(*fds)
        for fd in opened.work_write, opened.bell_read, opened.bell_write:
            os.set_blocking(fd, False)
        return opened

    def close(self) -> None:
        _close(self)


def _close(fds: Iterable[int]) -> None:
    for fd in fds:
        if fd >= 0:
            os.close(fd)
