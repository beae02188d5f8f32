"""Waiting for a few microseconds without going to sleep, which would cost more than a short job."""

from __future__ import annotations

import os
from time import monotonic_ns

_SPIN = 90_000
_SLOW_YIELD = 1_000_000
_SHORTEST_REST, _LONGEST_REST = 2_000_000, 1_000_000_000


class Spinner:
    """Spins only while a core is free.

    Where other programs want the core, yielding gives it away for a whole time slice, whereas a sleeper gets it
    back as soon as it is woken. So a slow yield is followed by a rest from spinning, longer each time.
    """

    def __init__(self) -> None:
        self._now = self._resume_at = 0
        self._rest = _SHORTEST_REST

    def begin(self, spins: int = 1) -> int:
        """The time until which that many spins may last, if they begin now."""
        self._now = now = monotonic_ns()
        return now + spins * _SPIN if now > self._resume_at else 0

    def pause(self, until: int) -> bool:
        """Let another process have the core, if one wants it. Returns False instead once the time is up."""
        if (before := self._now) > until:
            return False
        os.sched_yield()
        self._now = now = monotonic_ns()
        if now - before > _SLOW_YIELD:
            again = before - self._resume_at < 4 * (now - before)
            self._rest = min(4 * self._rest, _LONGEST_REST) if again else _SHORTEST_REST
            self._resume_at = now + self._rest
        return True
