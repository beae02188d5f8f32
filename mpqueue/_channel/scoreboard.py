"""What each worker is doing, where the caller can see it even after the worker's death.

    ticket │ started │ items │ batch │ queue │ state │ done │ critical │ order, its item, gentle │ handled │
    terminate │ first job │ mark │ status

The worker writes all but the order and `handled`. `ticket` and `queue` change under the ring's lock. The other words
are read without it, as hints while the worker lives and as facts once it is dead.
"""

from __future__ import annotations

import mmap
import time
from typing import Any

from .layout import LARGEST_BATCH, ROW_WORDS, TIMES, TRAY, Layout
from .segment import map_range

TICKET, STARTED, ITEMS, BATCH, QUEUE, STATE, DONE, CRITICAL = range(8)
ORDER, ORDER_ITEM, GENTLE, HANDLED, TERMINATE, FIRST_JOB, MARK, _STATUS_OF, _STATUS = range(8, 17)
_STATUS_BYTES = (ROW_WORDS - _STATUS) * 8

INITIALIZING, READY, LEAVING = range(1, 4)  # A new worker's state is 0.
ANY_ITEM = -1
NOT_YET = 1 << 62
"""As a starting time: the worker is between two things, and no deadline runs."""


def any_running(segment: int, layout: Layout) -> bool:
    """Whether any worker has a job. It is for a process that has the segment's descriptor, and no mapping."""
    words = memoryview(map_range(segment, 0, layout.row(layout.workers) * 8)).cast("B").cast("q")
    return any(words[layout.row(0) + TICKET :: ROW_WORDS])


def _word(index: int) -> Any:
    def get(row: Row) -> int:
        return row.words[index]

    def put(row: Row, value: int) -> None:
        row.words[index] = value

    return property(get, put)


class Row:
    ticket: int = _word(TICKET)
    """The job that was claimed last and has not been reported, or 0."""
    started: int = _word(STARTED)
    """When the job, the batch's item, or leaving began, by `time.monotonic_ns`."""
    items: int = _word(ITEMS)
    """How many outcomes of the batch are on the tray, and so which item is running."""
    batch: int = _word(BATCH)
    """The ticket of the last batch whose clock was started."""
    queue: int = _word(QUEUE)
    state: int = _word(STATE)
    done: int = _word(DONE)
    critical: int = _word(CRITICAL)
    """How many critical sections are open."""
    order: int = _word(ORDER)
    """The ticket that is to be interrupted, if it is still at item `order_item`, or that is `ANY_ITEM`."""
    order_item: int = _word(ORDER_ITEM)
    gentle: int = _word(GENTLE)
    """Whether the order waits for critical sections."""
    handled: int = _word(HANDLED)
    """How many of the worker's messages the caller has dealt with; see `messages.py`."""
    terminate: int = _word(TERMINATE)
    """The caller sets it to have the worker take SIGTERM as any process would. The worker clears it as it does."""
    first_job: int = _word(FIRST_JOB)
    """The nanoseconds that it took. It may have loaded a model, for example, which is a cost of a restart."""
    mark: int = _word(MARK)
    """Which step the job of a pipeline is at, so that a crash can be laid to it."""

    def __init__(self, memory: mmap.mmap | bytearray, layout: Layout, index: int) -> None:
        start, tray = layout.row(index) * 8, layout.tray(index)
        self.index = index
        self._bytes = memoryview(memory)[start : start + ROW_WORDS * 8]
        self.words = self._bytes.cast("q")
        self.tray = memoryview(memory)[tray : tray + TRAY]
        self.times = memoryview(memory)[tray + TRAY : tray + TRAY + TIMES].cast("q")
        self.forms = memoryview(memory)[tray + TRAY + TIMES :][:LARGEST_BATCH]

    @property
    def status(self) -> str:
        """What the running job last said of itself."""
        if self.words[_STATUS_OF] != self.ticket:
            return ""
        return self._bytes[_STATUS * 8 :].tobytes().partition(b"\0")[0].decode(errors="ignore")

    @status.setter
    def status(self, text: str) -> None:
        self._bytes[_STATUS * 8 :] = text.encode(errors="replace")[:_STATUS_BYTES].ljust(_STATUS_BYTES, b"\0")
        self.words[_STATUS_OF] = self.ticket

    def running_item(self) -> tuple[int, float]:
        """Which item of its batch the worker is at, and for how many seconds it has been; if in doubt, none."""
        now, item, started = time.monotonic_ns(), self.items, self.started
        return item, max(0, now - started) / 1e9 if item == self.items else 0

    def outcomes(self, count: int) -> tuple[bytes, bytes, list[int]]:
        """The forms, the tray and the times of the batch's first items."""
        return self.forms[:count].tobytes(), self.tray.tobytes(), self.times[: count + 1].tolist()

    def clear(self) -> None:
        self._bytes[:] = bytes(len(self._bytes))

    def release(self) -> None:
        for view in self.words, self._bytes, self.tray, self.times, self.forms:
            view.release()
