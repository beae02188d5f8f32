"""What listeners are told about jobs and workers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

logger = logging.getLogger("mpqueue")

Kind = Literal[
    "submitted", "started", "succeeded", "retrying", "failed", "cancelled", "worker_started", "worker_exited"
]


class Event(NamedTuple):
    """One step in the life of a job or a worker. A field that does not apply is `None` or empty."""

    kind: Kind
    job_id: Any
    name: str
    """The job's name; for a worker's event, the pool's."""
    args: tuple[Any, ...]
    """Masked as `redact` says, like `kwargs`."""
    kwargs: Mapping[str, Any]
    queue: str | None
    attempt: int | None
    worker: int | None
    time: float
    """When it happened, on the scale of `time.time()`."""
    duration: float | None
    error: BaseException | None


Listener = Callable[[Event], object]


def _log(source: str, event: Event, level: int) -> None:
    """Write the event as one line to the `mpqueue` logger; `source` names the pool or queue."""
    if event.kind.startswith("worker_"):
        line = f"worker {event.worker} {event.kind.removeprefix('worker_')}"
    else:
        shown = [*map(repr, event.args), *(f"{key}={value!r}" for key, value in event.kwargs.items())]
        line = f"job {event.job_id!r} {event.name}({', '.join(shown)}) {event.kind}"
        line += f" [queue {event.queue}, attempt {event.attempt}]"
    if event.duration is not None:
        line += f" after {event.duration:.6f} s"
    if event.error is not None:
        line += f": {event.error!r}"
    logger.log(level, "%s: %s", source, line)


class Reporter:
    """Hands the events of one pool or queue to the log and the listeners. `source` names it in the log."""

    def __init__(self, source: str, listeners: Iterable[Listener], level: Callable[[Event], int]) -> None:
        self._source, self._listeners, self._level = source, tuple(listeners), level

    def wants(self, level: int = logging.DEBUG) -> bool:
        """Whether anyone would hear of an event that is logged at this level."""
        return bool(self._listeners) or logger.isEnabledFor(level)

    def send(self, event: Event) -> None:
        """A listener that raises is logged, and harms no job and no other listener."""
        if logger.isEnabledFor(level := self._level(event)):
            _log(self._source, event, level)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:
                logger.exception("listener %r raised on a %r event", listener, event.kind)
