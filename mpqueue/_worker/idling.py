"""How a worker waits for its next job: it spins, naps or sleeps."""

from __future__ import annotations

import time

from .._channel.layout import REPORT_HEAD, REPORT_TAIL, SPINNER
from .._channel.ring import Claim, WorkerEnd
from .._channel.spin import Spinner
from .._state.shared_objects import Copies

_NAP = 0.0003
_UNREAD = 64
_POURING, _SHORT_JOB = 8, 30_000  # at least that many jobs, at one for each that many nanoseconds


class Idler:
    def __init__(self, ring: WorkerEnd, shared: Copies) -> None:
        self._ring, self._shared = ring, shared
        self._spinner = Spinner()
        self._last_look = (0, 0)

    def await_job(self) -> Claim | None:
        """Returns `None` once the worker is dismissed."""
        ring = self._ring
        while self._linger() or ring.sleep(self._shared.sweep if self._shared.loaded else None):
            if claim := ring.exchange(0, 0, b""):
                return claim
        return None

    def _linger(self) -> bool:
        """Stay awake for a moment. Returns whether a job may have come."""
        words = self._ring.words
        # Another worker is watching, or nobody waits for each result. If short jobs are pouring in, a nap leaves
        # the core to the caller, and unlike sleep costs it no wake-up call.
        if (words[SPINNER] or words[REPORT_TAIL] - words[REPORT_HEAD] > _UNREAD) and self._is_pouring():
            time.sleep(_NAP)
            return True
        words[SPINNER] = me = self._ring.row.index + 1
        came = self._spinner.until(self._ring.has_job)
        if abs(words[SPINNER]) == me:
            words[SPINNER] = 0
        return came

    def _is_pouring(self) -> bool:
        (reports_then, then), reports = self._last_look, self._ring.words[REPORT_TAIL]
        if reports - reports_then < _POURING:
            return False
        self._last_look = reports, (now := time.monotonic_ns())
        return now - then < (reports - reports_then) * _SHORT_JOB
