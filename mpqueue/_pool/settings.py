"""A pool's settings and a job's options, checked where they are given."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._policy import checks
from .._policy.breaker import CircuitBreaker
from .._policy.redaction import Redactor
from .._policy.retry import Retry
from .._policy.weights import DEFAULT_QUEUE
from .._worker.plan import Setup
from ..events import Listener
from ..validators import Validator
from .wakeup import A_CENTURY

MOST_WORKERS = 4096
MOST_SLOTS = 1 << 20


class Settings(NamedTuple):
    name: str
    workers: int
    cpus: int
    start_method: str | None
    setup: Setup
    slots: int
    max_pending: int | None
    dedup: str
    max_tasks: int | None
    max_memory: int | None
    threads: int | None
    grace: float
    queues: dict[str, int]
    validators: tuple[Validator, ...]
    breaker: CircuitBreaker | None
    listeners: tuple[Listener, ...]
    redact: Redactor
    shows_ids: bool
    """Whether an ID that was made from arguments may be shown."""


class Terms:
    """The options under which jobs are submitted."""

    __slots__ = ("block", "given", "id", "lane", "plain", "queue", "retry", "reviewed", "time_limit")

    def __init__(self, settings: Settings, given: Mapping[str, Any]) -> None:
        self.given = given
        self.id = given.get("id")
        if self.id is not None and not callable(self.id):
            checks.job_id(self.id)
        queues = list(settings.queues)
        default = DEFAULT_QUEUE if DEFAULT_QUEUE in queues else queues[0]
        self.queue = checks.choice("queue", given.get("queue", default), queues)
        self.lane = queues.index(self.queue)
        self.time_limit: float | None = None
        if (
            "time_limit" in given
            and checks.seconds("time_limit", given["time_limit"], zero=False) < A_CENTURY
        ):
            self.time_limit = float(given["time_limit"])
        self.retry = Retry.checked(*(given.get(name, default) for name, default in Retry()._asdict().items()))
        if math.isinf(self.retry.backoff):
            raise ValueError(f"backoff must be finite, got {given['backoff']!r}")
        self.block = bool(given.get("block", True))
        self.reviewed = bool(
            self.retry.retries or settings.validators or settings.breaker or settings.listeners
        )
        """Whether a policy in the caller has a say in each job."""
        self.plain = not (self.reviewed or self.id is not None or self.time_limit or settings.max_pending)


def bounded(name: str, value: Any, most: int) -> int:
    if checks.count(name, value) > most:
        raise ValueError(f"{name} must be at most {most}, got {value!r}")
    return int(value)
