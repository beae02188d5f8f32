"""When to look at values that are too large to look at for every `submit`, and what following has cost.

As with threads, large data is edited between jobs: after a wait for results, or in a pause between two submits. A
burst of submits therefore pays for one look. An edit that a job of the burst may have missed gets a warning.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..wire import Warn

PAUSE = 0.01
"""A longer gap between two submits ends a burst."""

_MOST_SECONDS, _MOST_SHARE = 2.0, 0.5
_LATE = (
    "{} was edited in place, and jobs that were submitted just before may not have seen the edit: it is too large to "
    "be checked at every submit. It is checked after each wait for results, and by each map"
)
_COSTLY = (
    "following your program's state has taken {:.1f} s, which is over half of the time, mostly for {}. If jobs need "
    "not see changes, make the pool with follow=False, and call pool.restart() where they must"
)


class Paced:
    """One large value's check, and its history."""

    def __init__(
        self,
        pacer: Pacer,
        look: Callable[[Any], bool] | None,
        fetch: Callable[[], Any],
        label: str,
        cost: float,
    ) -> None:
        """With no `look`, the value is too much to look through, and counts as changed whenever one is due.

        `fetch` gives the value, or `None` if the program has dropped it.
        """
        self.look, self.fetch, self.label, self.cost = look, fetch, label, cost
        self.stale = False
        self.epoch, self.asked_at = pacer.epoch, pacer.now()
        self.looks_due = 2 if look else 0
        """The first submits after a change always look, since they may be the rounds of a loop that edits it."""
        self._pacer = pacer

    def holds(self, value: object) -> bool:
        """Whether the value is unchanged, or has to be taken as that for now."""
        pacer = self._pacer
        now = pacer.now()
        gap, self.asked_at = now - self.asked_at, now
        # To edit all of a value takes about as long as to look at it, so a shorter gap had no such edit.
        if self.stale or self.looks_due or self.epoch != pacer.epoch or gap > PAUSE or gap > self.cost / 4:
            return pacer.look(self, value)
        if self.look:
            pacer.passed_over[self] = threading.get_ident()
        return True

    def end_submit(self) -> None:
        """A pause begins only now. Within a submit, a thread often waits that long for a core or for the GIL."""
        self.asked_at = self._pacer.now()


class Pacer:
    def __init__(self, warn: Warn, clock: Callable[[], float] = perf_counter) -> None:
        self.epoch = 0
        """It grows whenever a look is due at everything."""
        self.passed_over: dict[Paced, int] = {}
        """The values that a burst has not looked at, each with the thread that submits."""
        self.warn, self._clock = warn, clock
        self._began, self._own_time = clock(), 0.0
        self._costs: dict[str, float] = {}

    def now(self) -> float:
        """A clock that stands still while following works, so that a long look does not count as a pause."""
        return self._clock() - self._own_time

    def note_wait(self) -> None:
        """The caller waits for results. If that ends a burst, see whether the burst has passed over an edit."""
        for paced, thread in list(self.passed_over.items()) if self.passed_over else ():
            if thread == threading.get_ident():
                self.passed_over.pop(paced, None)
                value = paced.fetch()
                if value is not None and not paced.stale and not self.look(paced, value):
                    self.warn(f"late edit of {paced.label}", _LATE.format(paced.label))
        self.epoch += 1

    def look(self, paced: Paced, value: object) -> bool:
        start, epoch = self._clock(), self.epoch
        self.passed_over.pop(paced, None)
        paced.stale = paced.stale or not (paced.look and paced.look(value))
        paced.epoch, paced.looks_due = epoch, max(0, paced.looks_due - 1)
        self.charge(paced.label, self._clock() - start)
        return not paced.stale

    def charge(self, label: str, seconds: float, *, elsewhere: bool = False) -> None:
        """Count time that following has cost, in the caller or `elsewhere`, against a variable."""
        self._own_time += 0 if elsewhere else seconds
        self._costs[label] = self._costs.get(label, 0) + seconds
        costs = self._costs.copy()  # A thread that waits for results may charge meanwhile.
        if (total := sum(costs.values())) > max(_MOST_SECONDS, _MOST_SHARE * (self._clock() - self._began)):
            self.warn("cost", _COSTLY.format(total, max(costs, key=costs.__getitem__)))
