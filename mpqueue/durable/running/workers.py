"""A runner's worker processes. This is the only part of the durable queue that drives a pool."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from ..._engine.future import Future
from ..._engine.job import JobOptions
from ..._engine.lifecycle import State
from ..._engine.process_engine import ProcessEngine
from ..._engine.trace import Trace
from ..._mutex import Mutex
from ..._pool.pool import settings_of
from ..._worker.runner import Identity
from ...events import Event, Listener
from ..job_events import JobEvents, shown_id
from ..store import Record
from .execution import execute, install
from .work import JobHandler, Work


class Submission:
    """A claimed job that has been handed to the workers."""

    __slots__ = ("future", "handler", "has_callback", "record", "since", "worker")
    future: Future[tuple[Any, float]]
    """Gives the handler's value and the seconds that it took."""

    def __init__(self, record: Record, handler: JobHandler, since: float) -> None:
        self.record = record
        self.handler = handler
        self.since = since
        """When the job was claimed."""
        self.has_callback = False
        """Whether the dispatcher hears of the job's end."""
        self.worker: int | None = None
        """The index of the worker that started the job. It is known only if someone wants events."""


class _Crew(NamedTuple):
    """Workers that were started together, and see the program as it was then."""

    engine: ProcessEngine
    handlers: Mapping[str, JobHandler]


class Crews:
    """Jobs go to the newest crew, but those of an open `task.map` go to the one that was started for it."""

    def __init__(
        self, max_workers: int | None, grace: float, work: Work, events: JobEvents, **pool_settings: Any
    ) -> None:
        self._events, self._work = events, work
        self._by_id: dict[str, Submission] = {}
        settings = settings_of(max_workers, grace=grace, **pool_settings)
        # One trace serves all crews.
        self._trace = Trace(settings.trace, settings.name) if settings.trace else None
        listeners: list[Listener] = [self._trace] if self._trace else []
        listeners += [self._forward_event] * events.wants("started")
        self._settings = settings._replace(listeners=(*listeners,), trace=None, follow=False, endless=True)
        self._crews = [self._new_crew()]
        self._newest_basis: str | None = None
        self._bases: set[str] = set()
        """All that have been pinned."""
        self._pins: list[tuple[str, _Crew]] = []
        self._changing = Mutex()
        self._options = cache(lambda limit: JobOptions(settings, {"time_limit": limit} if limit else {}))
        self.count = settings.workers

    def _new_crew(self) -> _Crew:
        handlers, given = dict(self._work.handlers()), self._settings.setup
        calls = {name: handler.call for name, handler in handlers.items()}
        setup = given._replace(
            initializer=install, initargs=(calls, self._work.initializer, given.initializer, *given.initargs)
        )
        return _Crew(ProcessEngine(self._settings._replace(setup=setup)), handlers)

    @property
    def _engine(self) -> ProcessEngine:
        return self._crews[-1].engine

    def start(self) -> None:
        self._engine.start()

    @contextmanager
    def pinned(self, basis: str, *, exact: bool) -> Iterator[None]:
        """Run the jobs of this basis on workers that see the program as it is now.

        If the basis is `exact`, it covers all that they reach, so workers that were started for it will do.
        """
        with self._changing:
            if (
                self._engine.lifecycle.started
                and not self.stopping
                and not (exact and basis == self._newest_basis)
            ):
                (crew := self._new_crew()).engine.start()
                self._crews = [*(each for each in self._crews if not each.engine.closed), crew]
            crew, self._newest_basis = self._crews[-1], basis
            crew.engine.start()
            self._bases.add(basis)
            self._pins.append(pin := (basis, crew))
        try:
            yield
        finally:
            self._pins.remove(pin)

    def sees(self, basis: str) -> bool | None:
        """Whether jobs of this basis go to workers that were started for it. `None` if none ever were."""
        return basis in (self._newest_basis, *dict(self._pins[:])) if basis in self._bases else None

    def stop(self, grace: float | None = None) -> None:
        """Interrupt the running jobs. Those inside a critical section get the grace."""
        grace = self._settings.grace if grace is None else grace
        with self._changing:
            for crew in reversed(self._crews):
                crew.engine.advance(State.STOPPING, grace)
        for crew in self._crews:
            crew.engine.stop(grace)

    def close(self) -> None:
        self.stop(0)
        if self._trace:
            self._trace.close()

    @property
    def stopping(self) -> bool:
        """Whether a stop has begun, by `stop` or by a Ctrl-C that ended the program."""
        return self._engine.lifecycle.state >= State.STOPPING

    @property
    def broken(self) -> bool:
        """Whether no worker will ever run a job again."""
        return self._engine.lifecycle.broken

    def pids(self) -> list[int]:
        """Those of the workers that have a process."""
        return [pid for crew in self._crews if not crew.engine.closed for pid in crew.engine.pids() if pid]

    def paused_since(self, moment: float) -> float:
        return self._engine.paused_since(moment)

    def submit(self, records: Sequence[Record], handlers: Mapping[str, JobHandler]) -> Iterator[Submission]:
        """Yield each job as it is handed over. The rest are left out once a stop has begun."""
        with self._changing:
            pins, crews = dict[str | None, _Crew](self._pins[:]), self._crews
        for old in crews[:-1]:
            if all(old is not crew for crew in pins.values()):
                old.engine.advance(State.DRAINING)
        now = time.monotonic()
        for record in records:
            crew, handler = pins.get(record.basis, crews[-1]), handlers[record.name]
            # Workers got the handlers that existed at their start. A newer one travels with each job.
            is_installed = record.basis in pins or crew.handlers.get(record.name) is handler
            call = None if is_installed else handler.call
            identity = Identity(record.id, record.name, record.queue, record.attempts, shown_id(record))
            submission = self._by_id[identity.shown_id] = Submission(record, handler, now)
            options = self._options(handler.time_limit)
            try:
                submission.future = crew.engine.submit(execute, (record.payload, call), {}, options, identity)
            except RuntimeError:
                if self.stopping:
                    return
                raise
            yield submission

    def forget(self, submission: Submission) -> None:
        """Send no more events for this job."""
        if self._by_id.get(key := shown_id(submission.record)) is submission:
            del self._by_id[key]

    def _forward_event(self, event: Event) -> None:
        """Runs in one of the pool's threads."""
        if event.kind.startswith("worker_"):
            self._events.reporter.send(event)
        elif event.kind == "started" and (submission := self._by_id.get(event.job_id)) is not None:
            submission.worker = event.worker
            self._events.send("started", submission.record, worker=event.worker)
