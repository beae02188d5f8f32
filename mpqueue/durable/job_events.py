"""Makes the events of stored jobs, and chooses the level at which each is logged."""

from __future__ import annotations

import logging
import time

from .._policy.redaction import digest, redactor
from ..events import Event, Kind, Reporter
from .payload import decode_call
from .settings import QueueSettings
from .store import SHELL, NewJob, Record

_LEVELS = {"failed": logging.WARNING, "retrying": logging.INFO, "succeeded": logging.INFO}


class JobEvents:
    def __init__(self, source: str, settings: QueueSettings) -> None:
        self.reporter = Reporter(source, settings.on_event, _level)
        self._redact = redactor(settings.redact)

    def wants(self, kind: Kind) -> bool:
        return self.reporter.wants(_LEVELS.get(kind, logging.DEBUG))

    def send(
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
        job_id = shown_id(job)
        args, kwargs = self._redact(*decode_call(job.payload))
        attempt = job.attempts if isinstance(job, Record) else 1
        self.reporter.send(
            Event(
                kind, job_id, job.name, args, kwargs, job.queue, attempt, worker, time.time(), duration, error
            )
        )


def shown_id(job: NewJob | Record) -> str:
    """A shell job's ID has its arguments in it."""
    return digest(job.id) if job.name == SHELL else job.id


def _level(event: Event) -> int:
    level = _LEVELS.get(event.kind, logging.DEBUG)
    # `mpqueue run` prints its own line for a shell job that fails, so a warning would say it twice.
    return min(level, logging.INFO) if event.name == SHELL else level
