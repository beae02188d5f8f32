"""A map in progress: how far it reads ahead, which items it accepts, and when it is over."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

from ..._codec.values import Codec
from ...events import Kind, logger
from ..callbacks import TaskThread
from ..channel import Channel
from ..job import CANCELLED, ENDED, FAILED, PACKED, SUCCEEDED, Attempt, Job
from ..stored_error import StoredError
from .batch import Batch, Loaded, Pace, StandIn
from .batcher import Batcher
from .capture import Captured, Capturer, Skip

AHEAD_ITEMS = 1 << 16
AHEAD_BYTES = 64 << 20

_CAPTURE_SECONDS = 0.005
_FIRST_CAPTURE_SECONDS = 0.001  # The workers wait for it.


class ProgressDisplay(Protocol):
    def advance(self, n: int, failed: int, reused: int) -> None: ...
    def watch(self, running: Mapping[int, Any]) -> None: ...
    def close(self) -> None: ...


class Host(Protocol):
    """What a map asks of the scheduler."""

    maps: dict[int, Map]
    events: TaskThread
    callbacks: TaskThread

    def place(self, job: Job) -> None: ...
    def announce(self, kind: Kind, job: Job) -> None: ...


class Map:
    def __init__(
        self,
        capturer: Capturer,
        pace: Pace,
        buffersize: int | None,
        channel: Channel,
        host: Host,
        duplicate: Callable[[Job, Any, str], Exception],
    ) -> None:
        """`duplicate` makes the error for an ID that a job holds, given the label of the one that wants it."""
        self.plan, self.source, self.batcher = capturer.plan, capturer.source, Batcher(capturer.plan, channel)
        self._capturer, self._pace = capturer, pace
        self._channel, self._host, self._duplicate = channel, host, duplicate
        chunk, workers = self.plan.chunksize or 1, self.plan.settings.workers
        self.ahead = buffersize * chunk if buffersize else max(AHEAD_ITEMS, 4 * workers * chunk)
        """The most items that are read ahead of the reader."""
        self.drains: list[object] = []
        """While anyone drains it, it runs on regardless of its reader."""
        self.finished: deque[Batch] = deque()
        self.wake_reader: Callable[[None], object] = id
        """Called when a batch has finished, and when the map is over. It must be quick."""
        self.wake_feeder: Callable[[None], object] = id
        """Called when the reader has made room."""
        self.callback: Callable[[], object] | None = None
        """Called as a future's callbacks are, when the map is over."""
        self.progress: ProgressDisplay | None = None
        self.fed = self.ended = self.taken = 0
        """How many items have been accepted, have ended, and have been taken by the reader."""
        self.exhausted = self.cancelled = self.killing = self.over = False
        self.seen = False
        """Somebody has read from it, so its failures are theirs to deal with."""
        self.unwanted = False
        """Nobody will read it, so results are dropped as they come."""
        self._unfinished_bytes = self._finished_bytes = self._taken_bytes = 0.0
        self._feeding, self._sending, self._refill_due = threading.Lock(), threading.Lock(), False
        self._stand_ins: dict[Any, StandIn] = {}

    # Feeding: by one thread at a time. For a sequence, that may be the events thread.

    def feed(self, seconds: float) -> bool:
        """Capture items for about that long, while there is room. Returns whether there were any."""
        try:
            if self.exhausted or not self._feeding.acquire(blocking=False):
                return False
            self.source.feeder = threading.get_ident()
            fed = self._feed_until(time.monotonic() + seconds)
            self.source.feeder = None
            self._feeding.release()
        except BaseException:  # After Ctrl-C, an item may have been taken and lost, so the map cannot go on.
            self.source.feeder = None
            self.cancel()
            raise
        return fed

    def _feed_until(self, deadline: float) -> bool:
        fed, source, capturer = False, self.source, self._capturer
        while not (self.exhausted or self.cancelled) and source.has_more() and (room := self._room()) > 0:
            seconds = _CAPTURE_SECONDS if self.fed else _FIRST_CAPTURE_SECONDS
            captured = capturer.capture(room, seconds, self._wake_if_idle)
            with self._channel.mutex:
                self.accept(captured)
                self.exhausted = self.fed == capturer.count and source.ended_at(self.fed)
            capturer.release()
            if not self.plan.attended:  # The scheduler would first wait for the GIL, and the workers for it.
                self._channel.poll()
                self.send(math.inf)
            if self.progress or self.callback or not self._is_all_in_ring():
                self._channel.wake()
            fed, source.read_at = True, time.monotonic()
            if source.read_at > deadline:
                break
        return fed

    def _wake_if_idle(self) -> None:
        if not self.batcher.sent:
            self._channel.wake()

    def _is_all_in_ring(self) -> bool:
        batches = list(self.batcher.open.values()) if self.exhausted else []
        return bool(batches) and all(batch.position >= 0 for batch in batches)

    def refill_if_due(self) -> None:
        """Have the events thread feed a sequence, whose reader may be busy or gone."""
        idle = self.source.is_sequence and not (
            self.exhausted or self.cancelled or self.source.feeder or self._refill_due
        )
        if idle and self.fed - self.ended <= self.ahead // 2 and self._room() > 0:
            self._refill_due = True
            self._host.events.post(self._refill)

    def _refill(self) -> None:
        self._refill_due = False
        self.feed(_CAPTURE_SECONDS)

    def _room(self) -> int:
        plan, unbounded = self.plan, self.unwanted or self.drains
        ahead = self.fed - (self.ended if unbounded else self.taken)
        nbytes = self._unfinished_bytes + (0 if unbounded else self._finished_bytes - self._taken_bytes)
        if nbytes > AHEAD_BYTES and ahead >= 2 * plan.settings.workers * (plan.chunksize or 1):
            return 0
        limit = plan.options.block and plan.settings.max_pending
        return min(self.ahead - ahead, self._channel.room(limit)) if limit else self.ahead - ahead

    def _reader_is_behind(self) -> bool:
        return self._finished_bytes - self._taken_bytes > AHEAD_BYTES and not (self.unwanted or self.drains)

    # Accepting: under the channel's mutex.

    def accept(self, captured: Captured | None = None) -> None:
        """The scheduler calls this too, so that items do not wait while the source blocks on a later one."""
        if self.cancelled or not (captured := captured or self._capturer.take()) or not captured.values:
            return
        plan, tickets = self.plan, self._channel.tickets
        whole = Batch(next(tickets), plan, self._pace, self.fed, captured, self._capturer.scope)
        whole.sinks = (self._on_end,)
        if plan.observed:
            subjects = [each.subject for each in captured.screenings if each.subject]
            whole.attempt = Attempt(plan.name, plan.options.queue, subjects, 1)
        self.fed += whole.weight
        self._unfinished_bytes += whole.weight * captured.item_bytes
        if not any(skips := self._skips_of(whole)):
            return self._accept(whole, None)
        first = 0
        for skip, group in itertools.groupby(skips):
            end = first + len(list(group))
            self._accept(whole.part(next(tickets), first, end), skip)
            first = end

    def _skips_of(self, batch: Batch) -> list[Skip | None]:
        """Adds the items whose IDs are taken, and those that find no room and may not wait for it."""
        channel, skips = self._channel, [each.skip for each in batch.screenings]
        ids, limit = batch.ids, not self.plan.options.block and self.plan.settings.max_pending
        if not limit and (not ids or channel.are_free(ids)):
            return skips
        skips, room, seen = skips or [None] * batch.weight, channel.room(limit) if limit else math.inf, set()
        for index in (index for index, skip in enumerate(skips) if not skip):
            if ids and (ids[index] in seen or channel.holder_of(ids[index])):
                skips[index] = Skip("duplicate")  # Its holder may not be a job yet.
            elif (room := room - 1) < 0:
                skips[index] = Skip("rejected", channel.full())
            elif ids:
                seen.add(ids[index])
        return skips

    def _accept(self, batch: Batch, skip: Skip | None) -> None:
        channel, reason = self._channel, skip and skip.reason
        cause: Any = skip and skip.cause
        self.batcher.open[batch.ticket] = batch
        batch.attended |= skip is not None  # or its sinks would not hear of a result that is there already
        if reason == "passed":
            channel.settle(batch, SUCCEEDED, Loaded([cause], {}, False))
        elif reason == "reused":
            channel.settle(batch, SUCCEEDED, Loaded([entry.kept.value for entry in batch.lookups], {}, False))
        elif reason == "rejected":
            channel.settle(batch, FAILED, StoredError.of(cause))
        elif reason == "duplicate" and (holder := channel.holder_of(batch.ids[0])):
            channel.settle(batch, FAILED, StoredError.of(self._duplicate(holder, batch.ids[0], batch.label)))
        else:
            batch.refusal = cause
            # In this order: after Ctrl-C between the two, a staged batch could be sent and its report go unheard.
            channel.adopt(batch, counted=False)
            self.batcher.stage(batch)
            self._host.announce("submitted", batch)

    def stand_in_for(self, job_id: Any) -> Job:
        """A job that ends when the item with this ID does."""
        if job_id not in self._stand_ins:
            job = self._stand_ins[job_id] = StandIn(0, self.plan.options, self.plan.name, None, b"", None)
            job.id, job.position = job_id, ENDED
        return self._stand_ins[job_id]

    # Sending, and hearing back.

    def send(self, most: float) -> None:
        """Give the workers the batches that they need, of at most that many items. One thread does, to keep order."""
        if not self._sending.acquire(blocking=False):
            return  # If that leaves anything staged, the thread that feeds wakes the scheduler.
        # Under `max_pending`, staged items would take up room that the reader's own `submit` may be waiting for.
        held_back = self._reader_is_behind() and not self.plan.settings.max_pending
        while not self.cancelled and (batch := self._next_batch(most, self.taken if held_back else math.inf)):
            self._host.place(batch)
        self._sending.release()

    def _next_batch(self, most: float, last_start: float) -> Batch | None:
        with self._channel.mutex:
            total = self.fed if self.exhausted else max(self.fed, self.source.length)
            return self.batcher.next_batch(most, last_start, total, self.ended)

    def _on_end(self, batch: Batch) -> None:
        """Any thread that polls may call this, under the channel's mutex, and again after an interrupt."""
        batch.open_report(self._capturer.state)
        if self._stand_ins and batch.ticket in self._channel.jobs:
            self._end_stand_ins(batch)
        # There is no call in this block, after which CPython would look for signals.
        if batch.ticket in self.batcher.open:
            del self.batcher.open[batch.ticket]
            nbytes = batch.weight * batch.captured.item_bytes
            self._unfinished_bytes -= nbytes
            if batch.status != CANCELLED:
                self.ended += batch.weight
                batch.nbytes += nbytes
                self._finished_bytes += batch.nbytes
                self.finished += (batch,)
        if self.progress and batch.status != CANCELLED:
            reason = next((each.skip.reason for each in batch.screenings[:1] if each.skip), None)
            failed, reused = batch.status == FAILED or reason == "passed", reason == "reused"
            self._host.events.post(
                self.progress.advance, batch.weight, batch.weight * failed, batch.weight * reused
            )
        self.wake_reader(None)

    def _end_stand_ins(self, batch: Batch) -> None:
        for index, job_id in enumerate(batch.ids):
            if not (job := self._stand_ins.get(job_id)):
                continue
            if batch.status in (FAILED, CANCELLED):
                self._channel.settle(job, batch.status, batch.value)
            else:  # The reader uses up the batch's own list of values.
                loaded = batch.value and batch.value._replace(values=batch.value.values[:])
                self._channel.settle(
                    job, PACKED, partial(_result_at, self._capturer.state, batch, batch.packet, loaded, index)
                )
            del self._stand_ins[job_id]

    def end_if_done(self) -> None:
        """Any thread may call this, and again after an interrupt."""
        maps, ticket = self._host.maps, self.plan.ticket
        with self._channel.mutex:
            if (self.cancelled or self.exhausted) and not self.batcher.open and ticket in maps:
                if self.progress or self.unwanted or self.plan.keeper:
                    self._host.events.post(self.end)
                    self._channel.wake()
                else:
                    self.end()
                del maps[ticket]

    def end(self) -> None:
        try:
            self._capturer.state.end_map(self._capturer.scope)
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
            if callback := self.callback:
                self.callback = None
                self._host.callbacks.post(callback)

    # The reader's side. These take no lock, since the garbage collector may call them anywhere.

    def took(self, count: int, nbytes: float = 0) -> None:
        was_behind = self._reader_is_behind()
        self.taken += count
        self._taken_bytes += nbytes
        self.wake_feeder(None)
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
            while self.finished:
                yield self.finished.popleft()
        except IndexError:  # Another thread was quicker.
            return


def _result_at(codec: Codec, batch: Batch, packet: Any, loaded: Any, index: int) -> Any:
    values, errors, _ = loaded or batch.load(codec, packet)[0]
    if index in errors:
        raise errors[index].peek()
    return values[index]
