"""How many items make a batch."""

from __future__ import annotations


class BatchSizer:
    """Sizes batches to take `target` seconds, from the measured time of earlier ones.

    It starts at one item, grows at most fourfold for each measurement, and shrinks at once.
    """

    def __init__(self, target: float, largest: int) -> None:
        self._target = target
        self._largest = largest
        self.size = 1

    def observe(self, items: int, seconds: float) -> None:
        fitting = items * self._target / max(seconds, 1e-9)
        self.size = max(1, int(min(fitting, 4 * max(items, self.size), self._largest)))
