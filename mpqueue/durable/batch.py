"""`task.map`: a batch whose items are stored under IDs made from them, so that a second run finds them."""

from __future__ import annotations

import hashlib
import json
import reprlib
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice, takewhile
from typing import Any

from .._engine.records import Failure
from .._pool.progress import Progress
from ..errors import JobFailed, JobKilled, StoreError
from ..events import logger
from .consumer import Consumer
from .job import has_ended, poll_intervals, result_of
from .runner import Runner
from .store import PAGE_BYTES, NewJob, Record, State

_STEP = 500
"""The most jobs that one call to the store reads or moves."""


class Batch:
    def __init__(self, consumer: Consumer, name: str, calls: Iterable[tuple[Any, ...]], fresh: bool) -> None:
        self._consumer = consumer
        self._client = client = consumer.client
        self._store = client.store
        self._name = name
        self._items: list[Any] = []
        self._ids: list[str] = []
        queue = client.queue_of(name)
        distinct: dict[str, NewJob] = {}
        for index, args in enumerate(calls):
            payload = client.encode(name, args, {}, index)
            job = NewJob(f"{name}:{_fingerprint(payload)}", name, queue, payload)
            client.validate(job, args, {})
            self._items.append(args if len(args) > 1 else args[0])
            self._ids.append(distinct.setdefault(job.id, job).id)
        done = self._push(distinct, fresh)
        self._reused = sum(job_id in done for job_id in self._ids)
        if self._reused:
            logger.warning(
                "%s.map: %d of %d results come from an earlier run (fresh=True runs them again)",
                *(name, self._reused, len(self._ids)),
            )

    def _push(self, distinct: dict[str, NewJob], fresh: bool) -> set[str]:
        """Push what is new and requeue what has to run again. Return the IDs whose results are reused."""
        done: set[str] = set()
        stale: tuple[State, ...] = ("fail", "retry", "done") if fresh else ("fail", "retry")
        ids = iter(distinct)
        while step := list(islice(ids, _STEP)):
            records = self._store.get(step)
            # An earlier run may have used a queue that no runner of this one serves.
            if unserved := [
                job_id for job_id, record in records.items() if record.queue not in self._client.queues
            ]:
                self._store.move(unserved, ("todo", "running", *stale), None)
                records = self._store.get(step)
            states = {job_id: record.state for job_id, record in records.items()}
            if again := [job_id for job_id, state in states.items() if state in stale]:
                self._store.move(again, stale, "todo")
            done.update(job_id for job_id, state in states.items() if state == "done" and not fresh)
            self._client.store_all([distinct[job_id] for job_id in step if job_id not in states])
        return done

    def results(
        self, return_errors: bool, progress: bool, max_workers: int | None
    ) -> Generator[Any, None, None]:
        with ExitStack() as stack:
            runner = None
            if self._reused < len(self._ids):
                runner = stack.enter_context(self._consumer.runner_for(self._name, max_workers))
            bar = stack.enter_context(closing(Progress(self._name, len(self._ids)))) if progress else None
            for index, record in enumerate(self._ended(runner)):
                try:
                    result, failed = result_of(self._ids[index], record), False
                except JobFailed as error:
                    if not return_errors:
                        named = f"item {index}, {reprlib.repr(self._items[index])}: {error}"
                        raise JobFailed(named) from error.__cause__
                    result, failed = Failure(index, self._items[index], error), True
                if bar is not None:
                    bar.advance(failed=int(failed))
                yield result

    def _ended(self, runner: Runner | None) -> Iterator[Record | None]:
        """Each item's job once it has ended, or `None` if it was removed."""
        position, window, pause = 0, 1, poll_intervals()
        while position < len(self._ids):
            stopped = runner is not None and not runner.active
            ids = self._ids[position : position + window]
            try:
                records = self._store.get(ids)
            except StoreError:
                if runner is None or stopped:
                    raise
                time.sleep(next(pause))  # the runner logs the outage, and waits for the store too
                continue
            ready = list(takewhile(lambda record: not record or has_ended(record), map(records.get, ids)))
            position += len(ready)
            size = sum(len(record.payload) + len(record.result or "") for record in records.values())
            window = max(1, min(2 * len(ready), _STEP, len(ids) * PAGE_BYTES // (size + 1)))
            yield from ready
            if ready:
                pause = poll_intervals()
            elif runner is not None and stopped:
                raise JobKilled(f"the runner stopped before item {position} ended") from runner.error
            if len(ready) < len(ids):
                time.sleep(next(pause))


def _fingerprint(payload: str) -> str:
    """A digest that is the same for equal items, in whatever order their dicts were filled."""
    return hashlib.blake2b(
        json.dumps(json.loads(payload), sort_keys=True).encode(), digest_size=16
    ).hexdigest()
