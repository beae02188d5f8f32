"""Turns attempts into events for the listeners and the log. It runs on the events thread."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Mapping

from ..events import Event, Kind, Listener, Reporter
from .job import Attempt

_SECOND = 1_000_000_000
_new = tuple.__new__  # it takes half the time of `Event(...)`


class Announcer:
    def __init__(self, pool: str, listeners: Iterable[Listener]) -> None:
        self._pool = pool
        self._reporter = Reporter(pool, listeners, _level)
        self.wants = self._reporter.wants
        self._clocks_read, self._wall_offset = -(1 << 62), 0.0

    def worker(self, kind: Kind, index: int, when: float, error: BaseException | None) -> None:
        self._reporter.send(Event(kind, None, self._pool, (), {}, None, None, index, when, None, error))

    def job(
        self,
        kind: Kind,
        attempt: Attempt,
        now: int,
        error: BaseException | None = None,
        unloadable: Mapping[int, BaseException] = {},
    ) -> None:
        """One event for each call. The start of a call that ran is told with its end, unless it has been already."""
        name, queue, subjects, number, worker, times, start_told = attempt
        if not -_SECOND < now - self._clocks_read < _SECOND:  # the wall clock can be set
            self._clocks_read = time.monotonic_ns()
            self._wall_offset = time.time() - self._clocks_read / 1e9
        offset, send = self._wall_offset, self._reporter.send
        for index, (job_id, args, kwargs) in enumerate(subjects):
            call, ended, duration = (job_id, name, args, kwargs, queue, number, worker), now, None
            if times:
                started = times[min(index, len(times) - 1)]
                ended = times[index + 1] if index + 1 < len(times) else now
                duration = (ended - started) / 1e9
                if not (start_told and index == 0):
                    at = started / 1e9 + offset
                    send(_new(Event, ("started", *call, at, None, None)))
            if kind == "started":
                return
            outcome, cause = ("failed", unloadable[index]) if index in unloadable else (kind, error)
            send(_new(Event, (outcome, *call, ended / 1e9 + offset, duration, cause)))


def _level(event: Event) -> int:
    notable = event.kind == "retrying" or (event.kind == "worker_exited" and event.error is not None)
    return logging.INFO if notable else logging.DEBUG
