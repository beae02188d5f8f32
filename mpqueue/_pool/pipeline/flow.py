"""Moves values from stage to stage, as far as memory allows. It has no thread and no clock.

A stage starts jobs while all that lies after it is less than `AHEAD_BYTES`, so later steps go first. The few oldest
items that the reader does not have yet are *urgent*: they go on all the same, or a run could wait for itself.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from operator import itemgetter

from ..._engine.maps.map import AHEAD_BYTES
from .stages import NOWHERE, OVERHEAD, Ended, SourceItem, Stage, Value
from .steps import BatchMismatch, Place


class Flow:
    """One thread calls `advance`. The source's appends to `arrivals`, and the reader's calls `take`."""

    def __init__(
        self, stages: Sequence[Stage], workers: int, ordered: bool, on_end: Callable[[SourceItem], object]
    ) -> None:
        self.arrivals: deque[tuple[SourceItem, Value | None]] = deque()
        self.ready: deque[SourceItem] = deque()
        self.is_pressed = False
        """Whether memory holds anything back, so that it matters when the reader takes an item."""
        self._stages, self._ordered, self._on_end, self._most_urgent = stages, ordered, on_end, workers + 1
        self._open: OrderedDict[int, SourceItem] = OrderedDict()
        self._source_bytes = self._result_bytes = 0  # of the open items
        # These only grow, and each has one writer, so they need no lock.
        self._read_bytes = self._admitted_bytes = self._ready_bytes = self._taken_bytes = 0
        self._read = self._admitted = self._lent = self._captured = 0
        self._read_up_to = (AHEAD_BYTES, self._most_urgent)

    def may_read(self) -> bool:
        nbytes, count = self._read_up_to
        return self._captured >= self._lent and (self._read_bytes < nbytes or self._read < count)

    def arrive(self, item: SourceItem, value: Value | None, *, lent: bool) -> None:
        """An item with no value has its outcome already. A `lent` value may change once the source is read on."""
        self._lent = self._read + 1 if lent else self._lent
        self._read, self._read_bytes = self._read + 1, self._read_bytes + _size_of(item, value)
        self.arrivals.append((item, value))

    def take(self) -> SourceItem:
        item = self.ready.popleft()
        self._taken_bytes += item.size + item.nbytes
        return item

    def advance(self, *, exhausted: bool, unbounded: bool) -> bool:
        """Returns whether all is done. If it is `unbounded`, what waits for the reader holds nothing back."""
        self._admit()
        for at, stage in enumerate(self._stages):
            for ended in stage.ended() if self._is_heard(at, unbounded) else ():
                self._settle(at, ended)
        room = self._room_after(-1, unbounded) - self._source_bytes
        spare = self._most_urgent - len(self._open) - (0 if unbounded else len(self.ready))
        self._read_up_to, self.is_pressed = (self._admitted_bytes + room, self._admitted + spare), room <= 0
        for at in reversed(range(len(self._stages))):
            self._start(at, exhausted, False, unbounded)
        # Where nothing runs and nothing more will be read, only a short batch can make room.
        for at in range(len(self._stages)) if exhausted or (room <= 0 and spare <= 0) else ():
            if not self._is_busy(unbounded):
                self._start(at, exhausted, True, unbounded)
        if self._stages and self._stages[0].has_captured_all():
            self._captured = self._admitted
        return exhausted and not self._open

    def _admit(self) -> None:
        for _ in range(len(self.arrivals)):
            item, value = self.arrivals.popleft()
            self._open[item.index] = item
            self._admitted, self._source_bytes = self._admitted + 1, self._source_bytes + item.size
            self._admitted_bytes += _size_of(item, value)
            if value:
                self._put(0, value)
            self._end_if_done(item)

    def _is_busy(self, unbounded: bool) -> bool:
        return any(stage.running and self._is_heard(at, unbounded) for at, stage in enumerate(self._stages))

    def _is_heard(self, at: int, unbounded: bool) -> bool:
        """Whether to take the stage's results. Those that are left stay in its map, which then pauses by itself."""
        return self._room_after(at, unbounded) > 0 or self._stages[at].first_place() < self._urgent(unbounded)

    def _room_after(self, at: int, unbounded: bool) -> int:
        unread = 0 if unbounded else self._ready_bytes - self._taken_bytes
        return (
            AHEAD_BYTES - unread - self._result_bytes - sum([each.nbytes for each in self._stages[at + 1 :]])
        )

    def _urgent(self, unbounded: bool) -> Place:
        """The places before this one are urgent."""
        count = max(0, self._most_urgent - (0 if unbounded else len(self.ready)))
        return (next(itertools.islice(self._open, count, None), NOWHERE[0]),)

    def _start(self, at: int, exhausted: bool, is_stuck: bool, unbounded: bool) -> None:
        stage, earlier, later = self._stages[at], self._stages[:at], self._stages[at + 1 :]
        room, urgent = self._room_after(at, unbounded), self._urgent(unbounded)
        last = complete = NOWHERE  # Values before these places may start, and have all come.
        if room <= 0:  # Even an urgent value waits while a later stage has an older one to get on with.
            last = min([urgent, *(each.waiting[0].place for each in later if each.waiting and each.running)])
        if stage.fn.batched:
            complete = min([each.first_place() for each in earlier], default=NOWHERE)
            if self._ordered:  # Then what is in a batch does not depend on timing.
                last = min(last, complete)
        capacity = stage.capacity(room)
        while stage.halves and len(stage.running) < capacity:
            stage.start(stage.halves.pop())
        short = NOWHERE if exhausted and complete == NOWHERE else urgent if is_stuck else ()
        while len(stage.running) < capacity and (values := self._next_values(stage, last, short)):
            stage.start(values)
        stage.flush()

    def _next_values(self, stage: Stage, last: Place, short: Place) -> list[Value]:
        """Those of one job, all before `last`. Only a batch that begins before `short` may be short."""
        waiting, values = stage.waiting, list[Value]()
        if waiting and len(waiting) < stage.size and waiting[0].place >= short:
            return []  # To gather a large batch only to put it back would take quadratic time.
        while waiting and len(values) < stage.size and waiting[0].place < last:
            value = heapq.heappop(waiting)
            if (failure := value.item.failure) and failure[0] < value.place:
                self._release(stage, value)
            else:
                values.append(value)
        while 0 < len(values) < stage.size and values[0].place >= short:
            heapq.heappush(waiting, values.pop())
        return values

    def _settle(self, at: int, ended: Ended) -> None:
        stage, (values, outcome, nbytes) = self._stages[at], ended
        if isinstance(outcome, BaseException):
            half = 0 if isinstance(outcome, BatchMismatch) else len(values) // 2
            number, step = stage.blame(outcome, 0 if half else len(values))
            if half:
                stage.halves += values[half:], values[:half]
                return
            for place, item, _, _ in values:
                if not item.failure or place < item.failure[0]:
                    place = (*place, number) if stage.steps[-1].kind == "reduce" else place
                    item.failure = place, step, outcome
        else:
            results, files, done, seconds = outcome
            stage.tally(done, seconds, nbytes)
            share = OVERHEAD + int(nbytes / (len(results) or 1))
            for place, result in results:
                self._put(at + 1, Value(place, self._open[place[0]], result, share))
            for index, path in files:
                self._open[index].files.append(path)
        for value in values:
            self._release(stage, value)

    def _put(self, at: int, value: Value) -> None:
        if at < len(self._stages):
            return self._stages[at].put(value)
        value.item.results.append((value.place, value.value))
        value.item.nbytes += value.nbytes
        self._result_bytes += value.nbytes

    def _release(self, stage: Stage, value: Value) -> None:
        stage.nbytes -= value.nbytes
        value.item.open -= 1
        self._end_if_done(value.item)

    def _end_if_done(self, item: SourceItem) -> None:
        if item.open:
            return
        item.results.sort(key=itemgetter(0))
        self._on_end(item)
        if not self._ordered:
            self._deliver(item)
        while self._ordered and self._open and not (first := next(iter(self._open.values()))).open:
            self._deliver(first)

    def _deliver(self, item: SourceItem) -> None:
        del self._open[item.index]
        self._source_bytes -= item.size
        self._result_bytes -= item.nbytes
        self._ready_bytes += item.size + item.nbytes
        self.ready.append(item)


def _size_of(item: SourceItem, value: Value | None) -> int:
    return item.size + (value.nbytes if value else 0)
