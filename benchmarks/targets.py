"""How far ahead mpqueue aims to be in a row."""

from typing import NamedTuple

from mpqueue._cli.bench.rows import BenchRow
from mpqueue._cli.bench.subjects import Mpqueue

LEVEL = 0.97
"""The ratio that counts as level: two samples of one subject differ by about this much."""


class Target(NamedTuple):
    row: BenchRow
    ratio: float | None = None
    """The least ratio to the best peer. A ratio above 1 always means that mpqueue is ahead."""
    bound: float | None = None
    """The worst that mpqueue's own figure may be."""

    def is_missed(self, comparison):
        """What could not be measured is not missed."""
        if Mpqueue.name not in comparison.values:
            return False
        if self.bound is not None and comparison.lead(self.bound) < 1:
            return True
        return None not in (self.ratio, comparison.ratio) and comparison.ratio < self.ratio
