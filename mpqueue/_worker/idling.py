"""How a worker waits for its next job: it spins, naps, watches or sleeps."""

from __future__ import annotations

import time
from collections.abc import Callable

from .._channel import primitives
from .._channel.layout import REPORT_HEAD, REPORT_TAIL, SPINNER, WATCHER
from .._channel.ring import Claim, WorkerEnd
from .._channel.spin import Spinner

_NAP = 0.0003
_WATCH = 0.001
_FEW_UNREAD, _MANY_UNREAD = 4, 64
_POURING, _SHORT_JOB = 8, 30_000  # at least that many jobs, at one for each that many nanoseconds


class Idler:
    def __init__(self, ring: WorkerEnd, chore: Callable[[], Callable[[], bool] | None], cores: int) -> None:
        """`chore` gives what is to be done during a sleep, if anything."""
        self._ring, self._chore, self._cores = ring, chore, cores
        self._spinner, self._me = Spinner(), ring.row.index + 1
        self._last_look = (0, 0)

    def await_job(self) -> Claim | None:
        """Returns `None` once the worker is dismissed or retired."""
        ring = self._ring
        while self._linger() or ring.sleep(self._chore()):
            if claim := ring.exchange(0, 0, b""):
                return claim
            if ring.is_retired():
                break
        return None

    def _linger(self) -> bool:
        """Stay awake for a moment. Returns whether a job may have come."""
        ring = self._ring
        if ring.awake() > self._cores and primitives.words(ring.words)[WATCHER]:
            self._stop_spinning()
            return False
        if self._nap_if_pouring(_MANY_UNREAD):
            return True
        # With no core to spare, only the last to come spins, since two would switch the core back and forth.
        until, spare = self._spinner.begin(), ring.awake() < self._cores
        while not (came := ring.has_job()) and (spare or self._is_spinner()) and self._spinner.pause(until):
            pass
        displaced = not self._is_spinner()
        self._stop_spinning()
        return came or (displaced and self._nap_if_pouring(_FEW_UNREAD))

    def _nap_if_pouring(self, unread: int) -> bool:
        """Nap if short jobs pour in, and so many results are unread that nobody seems to wait for each.

        A nap leaves the core to the caller, and unlike sleep costs it no wake-up call.
        """
        words = primitives.words(self._ring.words)
        if words[REPORT_TAIL] - words[REPORT_HEAD] <= unread or not self._is_pouring():
            return False
        self._stop_spinning()
        if self._ring.awake() > self._cores:
            self._watch()
        else:
            time.sleep(_NAP)
        return True

    def _is_spinner(self) -> bool:
        return abs(primitives.words(self._ring.words)[SPINNER]) == self._me

    def _stop_spinning(self) -> None:
        """Call it before a last look for jobs under the lock, which finds one that was left to this worker."""
        if self._is_spinner():
            primitives.words(self._ring.words)[SPINNER] = 0

    def _watch(self) -> None:
        """More workers are awake than there are cores, so to wake another for each job would only slow them all.

        This one lets the others sleep for as long as jobs pour in and none has to wait long.
        """
        with self._ring.watching() as is_watcher:
            while is_watcher():
                _, added = self._ring.totals()
                time.sleep(_WATCH)
                if self._ring.totals()[0] < added or not self._is_pouring():
                    break

    def _is_pouring(self) -> bool:
        (reports_then, then), reports = self._last_look, self._ring.words[REPORT_TAIL]
        if reports - reports_then < _POURING:
            return False
        self._last_look = reports, (now := time.monotonic_ns())
        return now - then < (reports - reports_then) * _SHORT_JOB
