"""When to look for edits that are too costly to look for at every `submit`.

As with threads, large data is edited between jobs: after a wait for results, or in a pause between two submits. A
burst of submits therefore pays for one look. A server that sends one job at a time would pay for each, so looks at
data that has never changed have a budget. An edit that a job may have missed gets a warning.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter

from .wire import Warn

BUDGET, SHARE = 1.0, 0.05
"""Seconds that looks may take at first, and their share of the time from then on."""

PAUSE = 100e-6
"""A longer gap between two submits ends a burst, as far as settings and functions go."""

_LONGEST_PAUSE = 0.01
_CHEAP = 100e-6
_LATE = (
    "{} was edited in place, and jobs that were submitted just before may not have seen the edit: it is too large to "
    "be checked at every submit. It is checked from now on after each wait for results, and by each map"
)


class Paced:
    """One large value's check, and its history."""

    def __init__(self, holds: Callable[[], bool], label: str, cost: float, *, edited: bool) -> None:
        self.holds, self.label, self.cost, self.edited = holds, label, cost, edited
        self.stale = False
        self.asked_at = 0.0
        self.waits = self.forced = -1
        """The pacer's counts at the last look."""
        self.doubts = 2
        """How many looks must yet find it unchanged. Until then, each submit may be a round of a loop that edits it.

        One would not do, since the submit that starts the pool looks both before and after the start.
        """


class Pacer:
    def __init__(self, warn: Warn, clock: Callable[[], float] = perf_counter, *, late: str = _LATE) -> None:
        self.waits = 0
        """How often the caller has waited for results."""
        self._forced = 0
        self._warn, self._clock, self._late = warn, clock, late
        self._balance, self._balanced_at = BUDGET, clock()
        self._looking = 0.0  # all the time spent on looks, which must not pass for the caller's pauses
        self._passed_over: set[Paced] = set()
        self._in_burst: dict[Paced, int] = {}  # with the thread that submits

    def adopt(self, paced: Paced) -> None:
        """For a value that has just been looked at."""
        paced.waits, paced.forced, paced.asked_at = self.waits, self._forced, self._clock() - self._looking

    def force(self) -> None:
        """Have every value looked at when it is next asked about, whatever that costs."""
        self._forced += 1

    def holds(self, paced: Paced) -> bool:
        """Whether the value is unchanged, or has to be taken as that for now."""
        now = self._clock() - self._looking
        gap, paced.asked_at = now - paced.asked_at, now
        if paced.forced == self._forced and not paced.stale:
            # To edit all of a value takes about as long as to look at it, so a shorter gap had no such edit.
            if (
                not paced.doubts
                and paced.waits == self.waits
                and gap < paced.cost / 4
                and gap < _LONGEST_PAUSE
            ):
                self._in_burst[paced] = threading.get_ident()
                return True
            if not self._affords(paced):
                self._passed_over.add(paced)
                return True
        return self._look(paced)

    def note_wait(self) -> None:
        """The caller waits for results. If that ends a burst, see whether the burst has passed over an edit."""
        if self._in_burst:
            for paced, thread in list(self._in_burst.items()):
                if thread == threading.get_ident():
                    self._in_burst.pop(paced, None)
                    self._passed_over.add(paced)
                    if self._affords(paced):
                        self._look(paced)
        self.waits += 1

    def catch_up(self) -> None:
        """Look at all that the budget has not allowed."""
        for paced in list(self._passed_over):
            self._look(paced)

    def _look(self, paced: Paced) -> bool:
        start, waits, forced = self._clock(), self.waits, self._forced
        if not paced.stale and not paced.holds():
            paced.stale = True
            if paced in self._passed_over:
                self._warn(f"late edit of {paced.label}", self._late.format(paced.label))
        paced.waits, paced.forced, paced.doubts = waits, forced, max(0, paced.doubts - 1)
        self._passed_over.discard(paced)
        self._in_burst.pop(paced, None)
        spent = self._clock() - start
        self._looking += spent
        paced.cost = min(paced.cost, spent)
        if not self._is_free(paced):
            self._balance -= spent
        return not paced.stale

    def _is_free(self, paced: Paced) -> bool:
        return paced.edited or paced.cost < _CHEAP

    def _affords(self, paced: Paced) -> bool:
        now = self._clock()
        self._balance, self._balanced_at = min(BUDGET, self._balance + SHARE * (now - self._balanced_at)), now
        return self._balance > 0 or self._is_free(paced)
