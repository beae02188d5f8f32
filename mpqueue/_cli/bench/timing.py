"""How a piece of work is timed and its results checked."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Effort(NamedTuple):
    rounds: int
    """How many clean processes measure each subject."""
    seconds: float
    """How long each of them repeats its batch."""
    scale: float
    """The size of a batch, as a part of the full one."""

    def size(self, full: int, least: int = 1) -> int:
        return max(round(full * self.scale), least)


FULL = Effort(rounds=3, seconds=0.6, scale=1)
QUICK = Effort(rounds=1, seconds=0.04, scale=0.05)


class Sample(NamedTuple):
    value: float
    """The figure, in its row's unit."""
    seconds: float
    """The time for one job, which is what pytest-benchmark tabulates."""
    memory: int = 0
    """The peak of the largest worker, in the unit of `ru_maxrss`, if it was measured."""


class WrongResult(Exception):
    """A subject gave something other than what the job returns."""


def expect(wanted: object) -> Callable[[object], None]:
    def check(results: object) -> None:
        if results != wanted:
            raise WrongResult(f"expected {wanted!r:.80}, got {results!r:.80}")

    return check


def median_time(batch: Callable[[], T], check: Callable[[T], None], seconds: float) -> float:
    """Repeat the batch for `seconds`, at least once. Its results are checked off the clock."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        results = batch()
        times.append(time.perf_counter() - start)
        check(results)
        del results  # or freeing them would be timed with the next batch
    return statistics.median(times)


def rate(jobs: int, seconds: float) -> Sample:
    return Sample(jobs / seconds, seconds / jobs)
