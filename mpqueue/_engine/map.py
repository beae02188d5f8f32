"""A map in progress.

    source ─ capture ─▶ staged ─ next_batch ─▶ the channel ─▶ finished ─▶ the reader
      (the reader's thread)    (the scheduler)                 (the reader's thread)

Items are captured as far ahead as the limits below allow. Just enough of them are sent to keep the workers busy, in
batches that are sized by the measured time of earlier ones.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

from .._channel.layout import LARGEST_BATCH
from .._codec.series import MOST_CARGO
from .._codec.values import Codec
from .._policy.batching import BatchSizer
from ..errors import DuplicateJob, QueueFull
from ..events import logger
from .batch import Batch, Item, Loaded, Plan, Stretch
from .capture import Capturer, Passed, Rejected, Reused
from .channel import Channel
from .job import CANCELLED, ENDED, FAILED, HELD, PACKED, SUCCEEDED, Job
from .settings import Settings
from .source import Source
from .stored_error import StoredError

AHEAD_ITEMS = 1 << 16
AHEAD_BYTES = 64 << 20

_TARGET_SECONDS = 0.01
_LONG_TURN, _PAUSE = 0.0005, 0.0001


class Progress(Protocol):
    def advance(self, n: int, failed: int, reused: int) -> None: ...
    def watch(self, running: Mapping[int, Any]) -> None: ...
    def close(self) -> None: ...


class Map:
    def __init__(
        self,
        settings: Settings,
        channel: Channel,
        codec: Codec,
        plan: Plan,
        source: Source,
        capturer: Capturer,
        chunksize: int | None,
        buffersize: int | None,
        on_accept: Callable[[Batch], object],
        duplicate: Callable[[Job, Any, str], Exception],
    ) -> None:
        """`duplicate` makes the error for an ID that a job holds, given the label of the one that wants it."""
        workers = settings.workers
        self.plan, self.source = plan, source
        self._capturer, self._chunksize, self._on_accept, self._duplicate = (
            capturer,
            chunksize,
            on_accept,
            duplicate,
        )
        self.ahead = buffersize or AHEAD_ITEMS
        """The most items that are read ahead of the reader."""
        if chunksize:
            self.ahead = self.ahead * chunksize if buffersize else max(self.ahead, 4 * workers * chunksize)
        self.finished: deque[Batch] = deque()
        self.wake_reader: Callable[[None], object] = id
        self.progress: Progress | None = None
        self.fed = self.ended = self.failed = self.taken = 0
        """How many items have been accepted, have ended, have failed, and have been taken by the reader."""
        self.reused = 0
        """How many of those that have ended took their results from the checkpoint."""
        self.exhausted = self.cancelled = self.killing = self.over = False
        self.seen = False
        """Somebody has read from it, so its failures are theirs to deal with."""
        self.unwanted = False
        """Nobody will read it, so results are dropped as they come."""
        self.drains: list[object] = []
        """While anyone drains it, it runs on regardless of its reader."""
        self.feeder: int | None = None
        """The thread that is reading the source."""
        self._feeding, self._refill_due = threading.Lock(), False
        self._settings = settings
        self.owner, self.fed_at = threading.current_thread(), time.monotonic()
        self.batches: set[Batch] = set()
        """All that have not ended."""
        self._channel, self._codec, self._workers = channel, codec, workers
        self._staged: deque[Batch] = deque()
        self._sent: list[Batch] = []
        self._unkept: list[Batch] = []  # They have ended, and wait for the keeper.
        self._items: dict[Any, Item] = {}
        self._unfinished_bytes = self._finished_bytes = self._taken_bytes = 0.0
        self._sizer = BatchSizer(_TARGET_SECONDS, LARGEST_BATCH)
        self._result_bytes = 0
        self._fitting = LARGEST_BATCH  # as many items as leave a batch's results small

    # Feeding: in the reader's thread or one that drains, and for a sequence also on the events thread.

    def feed(self, seconds: float) -> bool:
        """Capture items for about that long, while there is room. Returns whether there were any."""
        try:
            if self.exhausted or not self._feeding.acquire(blocking=False):
                return False
            self.feeder = threading.get_ident()
            fed = self._feed_until(time.monotonic() + seconds)
            self.feeder = None
            self._feeding.release()
        except BaseException:  # Ctrl-C: an item may have been taken and lost, so the map cannot go on
            self.feeder = None
            self.cancel()
            raise
        return fed

    def _feed_until(self, deadline: float) -> bool:
        fed = False
        while (
            not (self.exhausted or self.cancelled) and self.source.has_more() and (room := self._room()) > 0
        ):
            began = time.monotonic()
            if self._chunksize:
                self._capturer.capture_chunk(self._chunksize)
            else:
                self._capturer.capture(room, self._wake_if_idle)
            self.accept_captured()
            self._capturer.release()
            self.exhausted = self.source.ended_at(self._capturer.count)
            fed, self.fed_at = True, time.monotonic()
            self._channel.wake()
            if self.fed_at - began > _LONG_TURN and len(self._sent) < 4 * self._workers:
                time.sleep(_PAUSE)  # or the scheduler would wait 5 ms for the GIL, and the workers for it
            if self.fed_at > deadline:
                break
        return fed

    def _wake_if_idle(self) -> None:
        if not self._sent:
            self._channel.wake()

    def wants_refill(self) -> bool:
        """Whether to call `refill`. It says so once for each call."""
        idle = self.source.is_sequence and not (
            self.exhausted or self.cancelled or self.feeder or self._refill_due
        )
        due = idle and self.fed - self.ended < self.ahead // 2 + 1 and self._room() > 0
        self._refill_due |= due
        return due

    def refill(self) -> None:
        self._refill_due = False
        self.feed(0.005)

    def _room(self) -> int:
        unbounded = self.unwanted or self.drains
        ahead = self.fed - (self.ended if unbounded else self.taken)
        nbytes = self._unfinished_bytes + (0 if unbounded else self._finished_bytes - self._taken_bytes)
        if nbytes > AHEAD_BYTES and ahead >= 2 * self._workers * (self._chunksize or 1):
            return 0
        limit = self.plan.options.block and self._settings.max_pending
        return min(self.ahead - ahead, self._channel.room(limit)) if limit else self.ahead - ahead

    def _reader_is_behind(self) -> bool:
        return self._finished_bytes - self._taken_bytes > AHEAD_BYTES and not (self.unwanted or self.drains)

    def accept_captured(self) -> None:
        """The scheduler calls this too, so that items do not wait while the source blocks on a later one."""
        channel = self._channel
        with channel.mutex:
            if self.cancelled or not (taken := self._capturer.take(channel.tickets)):
                return
            whole, errors = taken
            whole.sinks = (self._on_end,)
            self.fed += whole.weight
            self._unfinished_bytes += whole.weight * whole.captured.item_bytes
            self._find_refused(whole, errors)
            if not errors:
                return self._accept(whole, None)
            first = 0
            for error, group in itertools.groupby(range(whole.start, whole.start + whole.weight), errors.get):
                end = first + len(list(group))
                self._accept(whole.part(next(channel.tickets), first, end), error)
                first = end

    def _find_refused(self, batch: Batch, errors: dict[int, BaseException]) -> None:
        """Add the items whose IDs are taken, and those that find no room and may not wait for it."""
        ids, limit = batch.ids, not self.plan.options.block and self._settings.max_pending
        if not limit and (not ids or self._channel.are_free(ids)):
            return
        room, seen = self._channel.room(limit) if limit else math.inf, set()
        for index in (each for each in range(batch.weight) if batch.start + each not in errors):
            if ids and (ids[index] in seen or self._channel.holder_of(ids[index])):
                errors[batch.start + index] = DuplicateJob("")  # its holder may not be a job yet
            elif (room := room - 1) < 0:
                errors[batch.start + index] = self._channel.full()
            elif ids:
                seen.add(ids[index])

    def _accept(self, batch: Batch, error: BaseException | None) -> None:
        if isinstance(error, Passed):
            self.failed += 1
            return self._channel.settle(batch, SUCCEEDED, Loaded([error.failure], {}, False))
        if isinstance(error, Reused):
            self.reused += batch.weight
            values = [entry.kept.value for entry in batch.lookups]
            return self._channel.settle(batch, SUCCEEDED, Loaded(values, {}, False))
        if isinstance(error, DuplicateJob):
            holder = self._channel.holder_of(batch.ids[0])
            error = self._duplicate(holder, batch.ids[0], batch.label) if holder else None
        if isinstance(error, Rejected | DuplicateJob | QueueFull):  # it never becomes a job
            cause = error.__cause__ if isinstance(error, Rejected) else None
            return self._channel.settle(batch, FAILED, StoredError.of(error if cause is None else cause))
        batch.refusal = error
        self.stage(batch)
        self._channel.adopt(batch, counted=False)
        self._on_accept(batch)

    # Sending and receiving: on the scheduler's thread, under the channel's mutex.

    def stage(self, batch: Batch) -> None:
        """The staged batches stay in order, so that what the reader waits for is never behind what it does not."""
        self.batches.add(batch)
        place = len(self._staged)
        if place and self._staged[-1].start > batch.start:
            place = next(index for index, each in enumerate(self._staged) if each.start > batch.start)
        self._staged.insert(place, batch)

    def _split(self, batch: Batch, count: int, *, front: bool = True) -> Batch:
        """A new batch of the first `count` items, or of all after those. The old one keeps the others."""
        head, tail = (0, count), (count, batch.weight)
        part = batch.part(next(self._channel.tickets), *(head if front else tail))
        batch.narrow(*(tail if front else head))
        self._channel.adopt(part, counted=True)
        self.batches.add(part)
        return part

    def next_batch(self, most: float) -> Batch | None:
        """One of at most that many items, if the workers need one."""
        staged = self._staged
        while staged and (staged[0].status or staged[0].position != HELD):
            staged.popleft()
        self._sent = [each for each in self._sent if each.position > HELD and not each.status]
        self._unkept = [each for each in self._unkept if each.position == ENDED and not each.status]
        if not staged or max(len(self._sent), 2 * len(self._unkept)) >= 4 * self._workers:
            return None
        batch = staged[0]
        # Under `max_pending`, staged items would take up room that the reader's own `submit` may be waiting for.
        if self._reader_is_behind() and batch.start > self.taken and not self._settings.max_pending:
            return None
        if not self._chunksize:
            total = self.fed if self.exhausted else max(self.fed, self.source.length)
            unsent = total - self.ended - sum(each.weight for each in self._sent)
            most = min(most, self._fitting, self._sizer.size_for(unsent, self._workers))
        size = int(max(1, min(most, batch.weight)))
        batch = self._split(batch, size) if size < batch.weight else staged.popleft()
        batch.result_bytes = self._result_bytes
        self._sent.append(batch)
        return batch

    def divide(
        self,
        batch: Batch,
        stretches: Iterable[Stretch],
        times: list[int] | None,
        worker: int,
        *,
        keep: int = 0,
    ) -> Iterator[tuple[Batch, Any]]:
        """A part for each stretch, with its outcome. The batch keeps `keep` more items, and the rest are staged."""
        for length, outcome, nbytes in stretches:
            spans = times and times[batch.done : batch.done + length + 1]
            last = length == batch.weight and not keep
            part = batch if last else self._split(batch, length)
            part.nbytes = nbytes
            if self.plan.keeper:
                self._unkept.append(part)
            if part.attempt:
                part.attempt = part.attempt.ran(worker, spans or part.attempt.times)
            yield part, outcome
            if last:
                return
        if batch.weight > keep:
            rest = self._split(batch, keep, front=False)
            rest.attempt = rest.attempt and rest.attempt._replace(worker=None, times=())
            self.stage(rest)
        if not keep:
            self._channel.settle(batch, CANCELLED, None)  # it has no items left

    def measured(self, count: int, seconds: float, nbytes: int, tray_was_full: bool) -> None:
        self._sizer.observe(count, seconds)
        self._result_bytes = nbytes // max(1, count)
        by_size, by_tray = (
            count * MOST_CARGO // max(1, nbytes),
            count if tray_was_full else 2 * self._fitting,
        )
        self._fitting = max(1, min(by_size, by_tray, LARGEST_BATCH))

    def slow_down(self) -> None:
        self._sizer.size = 1

    def item_with(self, job_id: Any) -> Job:
        """A job that ends when the item with this ID does."""
        if job_id not in self._items:
            item = self._items[job_id] = Item(0, self.plan.options, self.plan.name, None, b"", None)
            item.id, item.position = job_id, ENDED
        return self._items[job_id]

    def _on_end(self, batch: Batch) -> None:
        self.batches.discard(batch)
        self._unfinished_bytes -= batch.weight * batch.captured.item_bytes
        for index, job_id in (
            enumerate(batch.ids) if self._items and batch.ticket in self._channel.jobs else ()
        ):
            if item := self._items.pop(job_id, None):
                self._end_item(item, batch, index)
        if batch.status != CANCELLED:
            self.ended += batch.weight
            self.failed += batch.weight if batch.status == FAILED else 0
            self._finished_bytes += batch.nbytes + batch.weight * batch.captured.item_bytes
            self.finished.append(batch)
            self.wake_reader(None)

    def _end_item(self, item: Item, batch: Batch, index: int) -> None:
        if batch.status in (FAILED, CANCELLED):
            return self._channel.settle(item, batch.status, batch.value)
        loaded = batch.value and batch.value._replace(values=batch.value.values[:])
        self._channel.settle(
            item, PACKED, partial(_result_at, self._codec, batch, batch.packet, loaded, index)
        )

    def end(self) -> None:
        try:
            self._capturer.end()
            if self.plan.keeper:
                # No items is more often a slip, such as a drive that is not mounted, and must not cost results.
                complete = self.exhausted and 0 < self.ended == self.fed and self.source.error is None
                self.plan.keeper.close(complete=complete)
            if self.unwanted:
                self.abandon()
            if self.progress:
                self.progress.close()
        finally:
            self.over = True
            self.wake_reader(None)

    # The reader's side. These take no lock, since the garbage collector may call them anywhere.

    def took(self, count: int, nbytes: float) -> None:
        was_behind = self._reader_is_behind()
        self.taken += count
        self._taken_bytes += nbytes
        if was_behind:
            self._channel.wake()

    def cancel(self) -> None:
        self.cancelled = True
        if not self.over:
            self._channel.wake()

    def abandon(self, more: Iterable[Batch] = ()) -> None:
        """Drop the results that have come, and those that will."""
        self.unwanted = True
        if self.plan.keeper and (error := self.plan.keeper.take_error()):
            logger.error("%s", error)
        for batch in (*more, *self.take_finished()):
            if self.seen and isinstance(batch.value, StoredError):
                batch.value.dismiss()

    def take_finished(self) -> Iterator[Batch]:
        try:
            while True:
                yield self.finished.popleft()
        except IndexError:
            return


def _result_at(codec: Codec, batch: Batch, packet: Any, loaded: Any, index: int) -> Any:
    values, errors, _ = loaded or batch.load(codec, packet)[0]
    if index in errors:
        raise errors[index].peek()
    return values[index]
