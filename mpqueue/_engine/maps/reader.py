"""How a front end takes a map's results."""

from __future__ import annotations

from ..channel import Channel
from ..job import FAILED
from .batch import Batch, Loaded
from .map import Map

_SPINS = 10  # Together they take about a millisecond.


class Reader:
    """It never blocks: where `take` and `linger` find nothing, sleep until the map's `wake_reader` is called.

    One thread at a time uses it. It does not feed the map, so that thread need not be the one that reads the input.
    """

    def __init__(self, channel: Channel, map: Map, *, ordered: bool) -> None:
        self.map = map
        self._channel, self._ordered = channel, ordered
        self._waiting: dict[int, Batch] = {}  # by how many items are to be taken before them
        self._next = self._arrived = 0
        self._has_slept = False

    @property
    def complete(self) -> bool:
        """Whether every item's outcome has been taken."""
        return self.map.exhausted and self.map.taken == self.map.fed

    def take(self) -> tuple[Batch, Loaded] | None:
        """The next batch and its outcomes, if it has finished. Call the map's `took` as they are used up.

        To find the end, look at the map's `over` before this call, so that no batch can come in between.
        """
        self.map.seen = True
        for batch in self.map.take_finished():
            self._waiting[batch.start if self._ordered else self._arrived] = batch
            self._arrived += batch.weight
        if not (found := self._waiting.get(self._next)):
            return None
        self._channel.unpack(found)  # Ctrl-C in here leaves the batch for the next call.
        loaded, count = found.value, found.weight
        if found.status == FAILED:
            loaded = Loaded([None] * count, dict.fromkeys(range(count), loaded), False)
        del self._waiting[self._next]
        found.value, self._next = None, self._next + count
        self.map.took(0, found.nbytes)
        return found, loaded

    def linger(self) -> bool:
        """Settle a short map's batches in this thread, for a moment. Returns whether there may be more to take."""
        map = self.map
        if self._has_slept:
            return False
        if map.exhausted and (batch := next((each for each in map.batcher.sent if not each.status), None)):
            self._channel.spin_for(batch, _SPINS)
        map.end_if_done()
        if map.finished or map.over:
            return True
        self._has_slept = True
        self._channel.wake()  # The scheduler may not have heard of the map.
        return False

    def abandon(self) -> None:
        """The items run on, and their results are dropped."""
        self.map.abandon(self._waiting.values())
        self._waiting.clear()

    def close(self) -> None:
        """Cancel the items that have not started."""
        self.map.cancel()
        self.abandon()
        self.map.source.let_go()
