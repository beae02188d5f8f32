"""How many items make a batch."""

from __future__ import annotations

import math


class BatchSizer:
    """Sizes batches to take `target` seconds, from the measured time of earlier ones.

    It starts at one item, grows at most fourfold for each measurement, and shrinks at once.
    """

    def __init__(self, target: float, largest: int) -> None:
        self._target = target
        self._largest = largest
        self.size = 1

    def observe(self, items: int, seconds: float) -> None:
        # In a batch that ran far too long, the last items may be much slower than the mean suggests.
        fitting = 1 if seconds > 2 * self._target else items * self._target / max(seconds, 1e-9)
        self.size = max(1, int(min(fitting, 4 * max(items, self.size), self._largest)))

    def size_for(self, unsent: float, workers: int, total: float = math.inf) -> float:
        """Batches shrink towards the end, so that the workers finish together.

        They stop at a small part of the target, below which one costs more to send than it evens out. Where a worker's
        share of the `total` is less than that, it is one batch, unless it takes less time than to wake the worker.
        """
        least = min(self.size / 16, max(total / workers + 0.5, self.size / 128))
        return min(self.size, max(unsent / (2 * workers), least))
