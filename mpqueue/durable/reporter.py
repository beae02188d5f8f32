"""Turns what happens to stored jobs into events for listeners and the log."""

from __future__ import annotations

import logging
import time

from .._policy.redaction import digest, redactor
from ..events import Event, Kind, log_event, logger, notify
from .payload import decode_call
from .settings import Settings
from .store import SHELL, NewJob, Record

_LEVELS = {"failed": logging.WARNING, "retrying": logging.INFO, "succeeded": logging.INFO}


class Reporter:
    def __init__(self, source: str, settings: Settings) -> None:
        self._source = source
        self._listeners = settings.on_event
        self._redact = redactor(settings.redact)

    def wants(self, kind: Kind) -> bool:
        return bool(self._listeners) or logger.isEnabledFor(_LEVELS.get(kind, logging.DEBUG))

    def job(
        self,
        kind: Kind,
        job: NewJob | Record,
        *,
        worker: int | None = None,
        duration: float | None = None,
        error: BaseException | None = None,
    ) -> None:
        if not self.wants(kind):
            return
        job_id = digest(job.id) if job.name == SHELL else job.id
        args, kwargs = self._redact(*decode_call(job.payload))
        attempt = job.attempts if isinstance(job, Record) else 1
        self.send(
            Event(
                kind, job_id, job.name, args, kwargs, job.queue, attempt, worker, time.time(), duration, error
            )
        )

    def send(self, event: Event) -> None:
        level = _LEVELS.get(event.kind, logging.DEBUG)
        if event.name == SHELL:  # `run` itself tells the user of a failure
            level = min(level, logging.INFO)
        log_event(self._source, event, level)
        notify(self._listeners, event)
