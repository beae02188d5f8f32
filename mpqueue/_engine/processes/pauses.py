"""The times during which the workers were stopped together with the caller. They count towards no deadline."""

from __future__ import annotations

import math


class Pauses:
    """All moments are by `time.monotonic`. The scheduler's thread records them, and any thread may ask."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    def begin(self, moment: float) -> None:
        self.end(moment)
        self._spans.append((moment, math.inf))

    def end(self, moment: float) -> None:
        if self._spans and self._spans[-1][1] == math.inf:
            self._spans[-1] = self._spans[-1][0], moment

    def between(self, first: float, last: float) -> float:
        """The seconds of pause between two moments."""
        paused = 0.0
        for began, ended in reversed(self._spans):
            if ended <= first:
                break
            paused += max(0, min(ended, last) - max(began, first))
        return paused

    def age(self, since: float, now: float) -> float:
        """The seconds from one moment to another, less the pauses."""
        return now - since - self.between(since, now)
