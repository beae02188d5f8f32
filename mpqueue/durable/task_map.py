"""`task.map`: a batch whose items are stored under IDs made from them, so that a second run finds them."""

from __future__ import annotations

import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import takewhile
from typing import Any, Literal

from .._engine.records import Failure
from .._policy.brief import brief
from .._pool.progress import Progress
from .._resume.array_contents import WRITES_LOST
from .._resume.fingerprint import paths_in
from .._resume.freshness import Program
from .._resume.memmaps import Memmaps
from .._resume.rule import ORDER_CHANGED, Basis, Item, Receipt, Rule, announce_discards
from ..errors import JobFailed, JobKilled, StoreError
from ..events import logger
from .consumer import Consumer
from .job import has_ended, poll_intervals, result_of
from .payload import decode_call
from .running.runner import QueueRunner
from .running.task_work import OTHER_SOURCE
from .store import PAGE_BYTES, STATES, WAITING, NewJob, Record, State, Store, in_steps, receipts

_STEP = 500
"""The most jobs that one call to the store reads or moves."""
_LOOK_AHEAD, _LOOK_SECONDS = 32, 0.1
_AGAIN: tuple[State, ...] = ("done", "fail", "retry")


class TaskMap:
    """Each job has the basis that it was pushed for, and each result a receipt."""

    def __init__(
        self,
        consumer: Consumer,
        name: str,
        fn: Callable[..., object],
        calls: Iterable[tuple[object, ...]],
        version: object,
    ) -> None:
        client = self._client = consumer.client
        self._consumer, self._store, self._name = consumer, client.store, name
        self._items: list[object] = []
        self._ids: list[str] = []
        self._jobs: dict[str, NewJob] = {}
        queue = client.queue_of(name)
        for index, args in enumerate(calls):
            payload = client.encode(name, args, {}, index)
            job = NewJob(item_id(name, payload), name, queue, payload)
            if self._jobs.get(job.id, job).payload != payload:  # An earlier one has a dict in another order.
                job = job._replace(id=item_id(name, payload, ordered=True))
            client.validate(job, args, {})
            self._items.append(args if len(args) > 1 else args[0])
            self._ids.append(self._jobs.setdefault(job.id, job).id)
        self._look = partial(Program, fn, version, {"the middleware": client.settings.middleware or None})
        self._program = self._look()
        self._memmaps = Memmaps(self._program.memmaps, self._store.value(f"memmaps:{name}".encode()))
        self._basis = self._program.basis.with_parts(self._memmaps.parts)
        self._digest = self._basis.digest.hex()
        # A runner in another process cannot compare its own basis with this one, but it can compare the task's file.
        self._stored_basis = f"{self._digest}:{client.tasks[name].source * (version is None)}"
        self._has_warned = False

    def _find_reusable(self, fresh: bool, outputs_count: bool) -> set[str]:
        """The IDs of the results that are up to date. It says what becomes of the others."""
        stored = self._store.value(f"map:{self._name}".encode())  # It is stored only to explain a change.
        bases = {each.digest: each for each in map(Basis.from_text, [stored] if stored else [])}
        reused, reasons = set[str](), Counter[str]()
        with closing(
            Rule(self._basis, bases, partial(receipts, self._store, self._name), outputs_count)
        ) as rule:
            for record in self._records_of(() if fresh else self._jobs):
                if record.state != "done":
                    continue
                item = Item(paths_in(decode_call(record.payload)[0]))
                why = rule.judge(
                    Receipt.from_json(record.receipt), item, partial(result_of, record.id, record)
                )
                if why or not self._is_own(record):
                    reasons[why or ORDER_CHANGED] += 1
                else:
                    reused.add(record.id)
        announce_discards(f"{self._name}.map", reasons)
        if count := sum(job_id in reused for job_id in self._ids):
            logger.warning(
                "%s.map: %d of %d results come from an earlier run (fresh=True runs them again)",
                *(self._name, count, len(self._ids)),
            )
            self._basis.announce_reuse(f"{self._name}.map")
        return reused

    def _push(self, wanted: list[str]) -> list[str]:
        """Have these jobs run. Return their IDs, in the order in which they will be claimed."""
        replaced, requeued, places, held = list[str](), list[str](), dict[str, int](), list[Record]()
        for record in self._records_of(wanted):
            # An earlier run may have used a queue that no runner of this one serves.
            is_served = record.queue in self._client.queues
            if is_served and self._is_own(record) and record.basis == self._stored_basis:
                places[record.id] = record.seq
                requeued += [record.id] * (record.state in _AGAIN)
            else:
                replaced.append(record.id)
                held += [record] * (record.state == "hold")
        self._move(replaced, STATES, None)
        self._move(requeued, _AGAIN, "todo")
        self._save("map", self._basis.text)
        self._save("memmaps", self._memmaps.news(thorough=False))
        new = [job_id for job_id in wanted if job_id not in places]
        self._client.store_all([self._jobs[job_id]._replace(basis=self._stored_basis) for job_id in new])
        if any(record.basis is None for record in self._records_of(new[:1])):
            raise StoreError(
                f"the store {self._store} keeps no basis or receipt with a job, which task.map needs"
            )
        for record in held:
            self._store.move([record.id], WAITING, "hold", record.error)
        return sorted(places, key=places.__getitem__) + new

    def _save(self, kind: str, value: bytes | None) -> None:
        if value and (stored := self._store.value(key := f"{kind}:{self._name}".encode())) != value:
            self._store.swap(key, stored, value)

    def _check_writes(self, pending: list[str]) -> None:
        """A later run that skipped the jobs would lack what they have written, unless that is in a file."""
        with suppress(StoreError):  # The reader has met the outage too.
            self._save("memmaps", self._memmaps.news(thorough=True))
            if any(each.has_changed(thorough=True) for each in self._program.shared):
                logger.warning("%s.map: %s", self._name, WRITES_LOST)
                self._move(pending, ["done"], None)

    def _move(self, ids: list[str], sources: Collection[State], target: Literal["todo"] | None) -> None:
        for step in in_steps(ids, _STEP):
            self._store.move(step, sources, target)

    def _records_of(self, ids: Iterable[str]) -> Iterator[Record]:
        for step in in_steps(ids, _STEP):
            yield from self._store.get(step).values()

    def _is_own(self, record: Record) -> bool:
        """Whether the job was pushed for this map's basis, and with its dicts in the same order."""
        has_basis = (record.basis or "").startswith(self._digest)
        return has_basis and record.payload == self._jobs[record.id].payload

    def _is_current(self) -> bool:
        return self._look().basis.digest == self._program.basis.digest

    def _run_for_another(self, records: Iterable[Record]) -> list[str]:
        """The IDs of those that the runner of another map has run, with other code or data."""
        done = [each for each in records if each.state == "done" and each.receipt]
        bases = {each.id: Receipt.from_json(each.receipt).basis for each in done}
        if OTHER_SOURCE in bases.values() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s.map: some results come from a runner that has another version of the task's file, and the next "
                "run does them again. Restart that runner, or give version=",
                self._name,
            )
        return [job_id for job_id, basis in bases.items() if not basis]

    def results(
        self, fresh: bool, outputs_count: bool, return_errors: bool, progress: bool, max_workers: int | None
    ) -> Generator[Any, None, None]:
        """First it yields `None`, once the jobs are stored."""
        with ExitStack() as stack:
            reused, runner, pending = self._find_reusable(fresh, outputs_count), None, []
            if wanted := [job_id for job_id in self._jobs if job_id not in reused]:
                stack.callback(self._check_writes, wanted)
                # The workers come first, since a runner that is active claims the jobs at once.
                runner = stack.enter_context(
                    self._consumer.runner_for(
                        self._name,
                        max_workers,
                        self._stored_basis,
                        not self._basis.has_version,
                        self._is_current,
                    )
                )
                pending = self._push(wanted)
            yield None
            if runner:
                runner.start()
            tally = None
            if progress:
                tally = stack.enter_context(closing(_Tally(self._store, self._name, self._ids, pending)))
            for index, record in enumerate(self._ended(runner, tally)):
                if tally:
                    tally.count(self._ids[index], failed=record is None or record.state == "fail")
                    tally.look_ahead()
                try:
                    result = result_of(self._ids[index], record)
                except JobFailed as error:
                    if not return_errors:
                        named = f"item {index}, {brief(self._items[index])}: {error}"
                        raise JobFailed(named) from error.__cause__
                    result = Failure(index, self._items[index], error)
                yield result

    def _ended(self, runner: QueueRunner | None, tally: _Tally | None) -> Iterator[Record | None]:
        """Each item's job once it has ended, or `None` if it was removed, if only to be pushed for another basis."""
        position, window, pause = 0, 1, poll_intervals()
        while position < len(self._ids):
            stopped = runner is not None and not runner.active
            ids = self._ids[position : position + window]
            try:
                records = {key: each for key, each in self._store.get(ids).items() if self._is_own(each)}
                self._save("memmaps", self._memmaps.news(thorough=False))
                if foreign := self._run_for_another(records.values()):
                    self._store.move(foreign, ["done"], "todo")
                    continue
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
                if tally:
                    tally.look_ahead()
                time.sleep(next(pause))


class _Tally:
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
            for step in in_steps(self._pending, _LOOK_AHEAD):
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


def item_id(name: str, payload: str, *, ordered: bool = False) -> str:
    """Unless it is `ordered`, it is the same for equal items, in whatever order their dicts were filled."""
    text = payload if ordered else json.dumps(json.loads(payload), sort_keys=True)
    return f"{name}:{hashlib.blake2b(text.encode(), digest_size=16).hexdigest()}"
