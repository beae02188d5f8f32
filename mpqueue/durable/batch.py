"""`task.map`: a batch whose items are stored under IDs made from them, so that a second run finds them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice, takewhile
from typing import Any

from .._engine.records import Failure
from .._policy.brief import brief
from .._pool.progress import Progress
from .._resume.freshness import FILES_CHANGED, Basis, BasisBuilder, announce_discards
from .._resume.stamps import working_folder
from ..errors import JobFailed, JobKilled, StoreError
from ..events import logger
from .consumer import Consumer
from .items import files_tag, item_id, paths_in
from .job import has_ended, poll_intervals, result_of
from .payload import decode_call, tag_of, with_tag
from .runner import Runner
from .store import PAGE_BYTES, STATES, WAITING, NewJob, Record, State, Store

_STEP = 500
"""The most jobs that one call to the store reads or moves."""
_LOOK_AHEAD, _LOOK_SECONDS = 32, 0.1
_AGAIN: tuple[State, ...] = ("done", "fail", "retry")


class Batch:
    """Each job's payload is tagged with the basis that it was pushed for, and its result with its files."""

    def __init__(
        self,
        consumer: Consumer,
        name: str,
        fn: Any,
        calls: Iterable[tuple[Any, ...]],
        fresh: bool,
        version: object,
    ) -> None:
        self._consumer = consumer
        self._client = client = consumer.client
        self._store = client.store
        self._name = name
        self._basis = BasisBuilder.of_map(
            fn, version, {"the middleware": client.settings.middleware or None}
        ).basis()
        self._items: list[Any] = []
        self._ids: list[str] = []
        queue, tag = client.queue_of(name), with_tag("", self._basis.digest)
        distinct: dict[str, NewJob] = {}
        for index, args in enumerate(calls):
            payload = client.encode(name, args, {}, index)
            job = NewJob(item_id(name, payload), name, queue, payload)
            client.validate(job, args, {})
            self._items.append(args if len(args) > 1 else args[0])
            self._ids.append(distinct.setdefault(job.id, job._replace(payload=payload + tag)).id)
        self._pending = self._push(distinct, fresh)
        """The jobs that are to run, in the order in which they will be claimed."""
        waiting = set(self._pending)
        self._reused = sum(job_id not in waiting for job_id in self._ids)
        if self._reused:
            logger.warning(
                "%s.map: %d of %d results come from an earlier run (fresh=True runs them again)",
                *(name, self._reused, len(self._ids)),
            )
            self._basis.announce_reuse(f"{name}.map")

    def _push(self, distinct: dict[str, NewJob], fresh: bool) -> list[str]:
        """Push what is new, and what has to run again. Return the IDs of all but the reused results."""
        key = f"map:{self._name}".encode()
        stored = self._store.value(key)
        last = Basis.from_text(stored) if stored else None
        reasons: Counter[str] = Counter()
        reused, replaced, requeued, places = set[str](), list[str](), list[str](), dict[str, int]()
        held: dict[str, str | None] = {}
        folder = working_folder()
        for record in self._records_of(distinct):
            why, is_done = self._why_stale(record, last, folder), record.state == "done"
            if is_done and not (why or fresh):
                reused.add(record.id)
            # An earlier run may have used a queue that no runner of this one serves.
            elif not self._is_own(record) or record.queue not in self._client.queues:
                replaced.append(record.id)
                if record.state == "hold":
                    held[record.id] = record.error
            else:
                places[record.id] = record.seq
                requeued += [record.id] * (record.state in _AGAIN)
            if is_done and why and not fresh:
                reasons[why] += 1
        announce_discards(f"{self._name}.map", reasons)
        for step in _steps(replaced):
            self._store.move(step, STATES, None)
        for step in _steps(requeued):
            self._store.move(step, _AGAIN, "todo")
        if distinct and stored != self._basis.text:
            self._store.swap(key, stored, self._basis.text)
        new = [job_id for job_id in distinct if job_id not in reused and job_id not in places]
        self._client.store_all([distinct[job_id] for job_id in new])
        for job_id, cause in held.items():
            self._store.move([job_id], WAITING, "hold", cause)
        return sorted(places, key=places.__getitem__) + new

    def _records_of(self, ids: Iterable[str]) -> Iterator[Record]:
        for step in _steps(ids):
            yield from self._store.get(step).values()

    def _is_own(self, record: Record) -> bool:
        """Whether the job was pushed for this map's basis."""
        return tag_of(record.payload) == self._basis.digest

    def _why_stale(self, record: Record, last: Basis | None, folder: str) -> str | None:
        """`last` is the basis of the task's latest map, which is stored only to explain a change."""
        if not self._is_own(record):
            return self._basis.changes_since(last if last and last.digest == tag_of(record.payload) else None)
        if record.state != "done":
            return None
        paths = paths_in(decode_call(record.payload)[0])
        return None if tag_of(record.result or "") == files_tag(paths, folder) else FILES_CHANGED

    def results(
        self, return_errors: bool, progress: bool, max_workers: int | None
    ) -> Generator[Any, None, None]:
        with ExitStack() as stack:
            runner = None
            if self._reused < len(self._ids):
                runner = stack.enter_context(self._consumer.runner_for(self._name, max_workers))
            counter = None
            if progress:
                counter = stack.enter_context(
                    closing(_Counter(self._store, self._name, self._ids, self._pending))
                )
            for index, record in enumerate(self._ended(runner, counter)):
                if counter:
                    counter.count(self._ids[index], failed=record is None or record.state == "fail")
                    counter.look_ahead()
                try:
                    result = result_of(self._ids[index], record)
                except JobFailed as error:
                    if not return_errors:
                        named = f"item {index}, {brief(self._items[index])}: {error}"
                        raise JobFailed(named) from error.__cause__
                    result = Failure(index, self._items[index], error)
                yield result

    def _ended(self, runner: Runner | None, counter: _Counter | None) -> Iterator[Record | None]:
        """Each item's job once it has ended, or `None` if it was removed, if only to be pushed for another basis."""
        position, window, pause = 0, 1, poll_intervals()
        while position < len(self._ids):
            stopped = runner is not None and not runner.active
            ids = self._ids[position : position + window]
            try:
                records = {key: each for key, each in self._store.get(ids).items() if self._is_own(each)}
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
                if counter:
                    counter.look_ahead()
                time.sleep(next(pause))


class _Counter:
    """Shows how many of a map's items have ended, in whatever order they do."""

    def __init__(self, store: Store, name: str, ids: list[str], pending: list[str]) -> None:
        self._store = store
        items = Counter(ids)
        self._pending = {job_id: items[job_id] for job_id in pending}
        self._due = 0.0
        self._bar = Progress(name, len(ids))
        reused = len(ids) - sum(self._pending.values())
        self._bar.advance(reused, 0, reused)

    def count(self, job_id: str, *, failed: bool) -> None:
        if items := self._pending.pop(job_id, 0):
            self._bar.advance(items, items * failed)

    def look_ahead(self) -> None:
        """Jobs start in order, so the look ends at some that have not. It takes at most a tenth of the time."""
        if (began := time.monotonic()) < self._due:
            return
        ended: list[tuple[str, State]] = []
        with suppress(StoreError):  # The reader meets an outage too, and deals with it.
            for step in _steps(self._pending, _LOOK_AHEAD):
                records = self._store.get(step)
                ended += [(each.id, each.state) for each in records.values() if has_ended(each)]
                if all(record.state == "todo" for record in records.values()):
                    break
        for job_id, state in ended:
            self.count(job_id, failed=state == "fail")
        self._due = began + max(_LOOK_SECONDS, 10 * (time.monotonic() - began))

    def close(self) -> None:
        self._due = 0.0
        self.look_ahead()
        self._bar.close()


def _steps(ids: Iterable[str], size: int = _STEP) -> Iterator[list[str]]:
    left = iter(ids)
    while step := list(islice(left, size)):
        yield step
