"""A map that runs without its reader, as those of `multiprocessing.Pool` do.

The reader of `Pool.map` also reads the input. Here a thread does that, so the input may wait for the reader.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from functools import partial
from typing import Any

from mpqueue._engine.batch import Batch, Item
from mpqueue._engine.callbacks import OwnThread
from mpqueue._engine.engine import Engine
from mpqueue._engine.future import Future
from mpqueue._engine.job import ENDED, FAILED, SUCCEEDED
from mpqueue._engine.lifecycle import State
from mpqueue._engine.map import Map
from mpqueue._engine.stored_error import StoredError
from mpqueue._engine.wakeup import LOOK_AGAIN, Wakeup

# Reasons for a map to run on regardless of its reader.
_UNREAD, _CLOSING = object(), object()


class BackgroundMap:
    def __init__(self, engine: Engine, each: Map, *, ordered: bool) -> None:
        self.outcomes: deque[Any] = deque()
        """Results, and a `StoredError` for each item that has failed. `collect` adds them."""
        self.name = each.plan.name
        self.failed = False
        """Whether any outcome so far is an error."""
        self.news = Wakeup()
        """Woken when there may be more to collect."""
        self.feeder: OwnThread | None = None
        self._engine, self._map, self._ordered = engine, each, ordered
        self._early: dict[int, Batch] = {}
        self._collecting, self._room = threading.Lock(), Wakeup()
        # A job that stands for the whole map, so that its callbacks take the way of any other's.
        self._end = Item(0, engine.options, each.plan.name, None, b"", None)
        self._end.position = ENDED
        self.ended: Future[None] = Future(engine, self._end)
        """Done when no more items will run."""

    def start(self) -> None:
        each = self._map
        each.wake_reader = partial(_notify, self._engine, each, self._end, self.news)
        if each.source.length < math.inf:  # an input that may be endless always waits for its reader
            each.drains.append(_UNREAD)
        if each.source.is_sequence:
            return self._engine.run_map(each, 0.02, eager=True)
        ahead, each.ahead = each.ahead, 0  # with no room, this thread reads nothing
        self._engine.run_map(each, 0, eager=True)
        each.ahead = ahead
        name = f"{self._engine.settings.name}-input"
        self.feeder = OwnThread(name, partial(_feed, self._engine, each, self._room))
        self.feeder.start()

    def wait_for_reader(self) -> None:
        """From now on it runs only a bounded way ahead of `collect`, until the pool is drained."""
        if _UNREAD in self._map.drains:
            self._map.drains = [each for each in self._map.drains if each is not _UNREAD]

    @property
    def over(self) -> bool:
        return self._map.over

    @property
    def complete(self) -> bool:
        """Whether every item's outcome has been collected."""
        return self._map.exhausted and self._map.taken == self._map.fed

    def collect(self) -> bool:
        """Add the next outcomes, if they have come. What the input raised is the last of them."""
        each = self._map
        with self._collecting:
            each.seen = True
            self._early.update({batch.start: batch for batch in each.take_finished()})
            start = each.taken if self._ordered else next(iter(self._early), -1)
            if start in self._early:
                self._add(self._early[start])
                return True
            if self.complete and each.source.error is not None:
                error, each.source.error = each.source.error, None
                self.outcomes.append(StoredError(lambda: error))
                self.failed = True
                return True
            return False

    def _add(self, batch: Batch) -> None:
        self._engine.channel.unpack(batch)  # Ctrl-C in here leaves the batch for the next call
        if batch.status == FAILED:
            values, errors = [None] * batch.weight, dict.fromkeys(range(batch.weight), batch.value)
        else:
            values, errors = batch.value.values, batch.value.errors
        for index, error in errors.items():
            error.dismiss()  # somebody reads this map, so its failures are theirs to deal with
            values[index] = error
        self.failed |= bool(errors)
        del self._early[batch.start]
        self.outcomes.extend(values)
        self._map.took(batch.weight, batch.nbytes + batch.weight * batch.captured.item_bytes)
        batch.value = None
        self._room()

    def __del__(self) -> None:
        """The items run on, and their results are dropped."""
        self._map.abandon(self._early.values())


def _notify(engine: Engine, each: Map, end: Item, news: Wakeup, _: object) -> None:
    if each.over:
        with engine.channel.mutex:
            engine.channel.settle(end, SUCCEEDED, None)
        each.wake_reader = id  # which would otherwise keep the map alive until a garbage collection
    news()


def _feed(engine: Engine, each: Map, room: Wakeup) -> None:
    while not (each.exhausted or each.cancelled):
        if engine.lifecycle.state >= State.DRAINING and not each.drains:  # `join` waits for unread items too
            each.drains.append(_CLOSING)
        if not each.feed(math.inf):
            room.wait(LOOK_AGAIN)
