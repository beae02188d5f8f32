"""Maps whose items are jobs of their own: one job for each item, or for each chunk.

An item needs its own job when a policy has a say in it, such as retries, an ID or a listener.
"""

from __future__ import annotations

import pickle
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from .._channel.layout import CHUNK, INLINE, JOB
from .._codec.arrays import weight_of
from .._codec.exceptions import untravelled
from .._codec.values import ATOMS, Captured, size_of
from .._policy import checks
from ..errors import DuplicateJob, QueueFull
from .fault import Fault
from .future import CANCELLED, PACKED, Future
from .ledger import payload_size
from .map import AHEAD_BYTES, Map, Opened, Piece

_MOST_HELD = 8192
_MOST_IN_FLIGHT = 512
_CAPTURE_SECONDS = 0.001
_CAPTURE_BYTES = 1 << 20


class ItemMap(Map):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._held: deque[tuple[int, Future[Any]]] = deque()
        self._window = 4 * self.ledger.settings.workers

    def held_jobs(self) -> Iterable[Future[Any]]:
        return (job for _, job in self._held)

    def _room(self) -> int:
        if len(self._held) >= _MOST_HELD:
            return 0
        room = super()._room()
        if (limit := self.ledger.settings.max_pending) and self.terms.block:
            with self.ledger.mutex:
                room = min(room, self.ledger.room(limit))
        return room

    def _capture(self, most: int) -> None:
        deadline, nbytes = time.monotonic() + _CAPTURE_SECONDS, 0
        for item in self.source.read(self.fed, min(most, _MOST_IN_FLIGHT)):
            try:
                job_id = None if self.terms.id is None else checks.job_id(self.terms.id(item))
                args = item if self.source.star else (item,)
                job = self.ledger.prepare(self.function, args, {}, self.terms, job_id, self.scope)
            except Exception as error:  # from a validator, or from the function that makes IDs
                self.refuse(item, Fault.of(error))
            else:
                nbytes += self._hold(job, [item])
                if len(self._held) == 1 and not self.in_flight:
                    self.ledger.poke()  # the input may block on the next item
            if nbytes > _CAPTURE_BYTES or time.monotonic() > deadline or self.cancelled:
                break

    def _hold(self, job: Future[Any], items: Sequence[Any]) -> int:
        ledger, start = self.ledger, self.fed
        nbytes = payload_size(job._record[JOB.size :], job._pins) + weight_of(job._pins) if job._record else 0
        limit = None if self.terms.block else ledger.settings.max_pending
        with ledger.mutex:
            if not self.stage(len(items), nbytes):
                return 0
            job._sinks, job._attended = (partial(self._on_end, start, items, nbytes),), True
            self._held.append((start, job))  # first, so that it is cancelled with the map after any interrupt
            try:
                if not ledger.accept(job, limit, held=True):
                    raise ledger.full()
            except (DuplicateJob, QueueFull) as error:
                self._held.pop()
                fault = Fault.of(error)
                fault.log_unless_seen(self.label(start))
                self.fail(start, items, fault, nbytes)
        return nbytes

    def _dispatch(self) -> None:
        ledger, held = self.ledger, self._held
        # Under `max_pending`, held jobs would take up room that the reader's own `submit` may be waiting for.
        while held and (
            ledger.settings.max_pending or (len(self.in_flight) < self._window and self.may_start(held[0][0]))
        ):
            job = held.popleft()[1]
            if not job._status:
                self.in_flight.add(job)
                ledger.attend(job)
                if job._record:
                    ledger.place(job)

    def _drop_staged(self) -> None:
        while self._held:
            self.ledger.cancel_waiting(self._held.pop()[1])

    def _on_end(self, start: int, items: Sequence[Any], item_bytes: int, job: Future[Any]) -> None:
        self.in_flight.discard(job)
        if job._status == CANCELLED:
            if not self.cancelled:
                self.fail(start, items, Fault.of(CancelledError(), quiet=True), item_bytes)
        elif fault := job._fault():
            self.fail(start, items, fault, item_bytes)
        else:
            nbytes = size_of(job._packet) if job._status == PACKED else job._story.nbytes if job._story else 8
            fitting = min(self._window + 1, AHEAD_BYTES // nbytes, _MOST_IN_FLIGHT)
            self._window = max(2 * self.ledger.settings.workers, fitting)
            self.arrive(
                Piece(start, items, partial(self._open, job, len(items)), (), nbytes + item_bytes), item_bytes
            )

    def _open(self, job: Future[Any], count: int) -> Opened:
        job.exception()
        if fault := job._fault():
            return [None] * count, dict.fromkeys(range(count), fault)
        return self._results_in(job)

    def _results_in(self, job: Future[Any]) -> Opened:
        return [job._result], {}


class ChunkedMap(ItemMap):
    def __init__(self, *args: Any, chunksize: int) -> None:
        super().__init__(*args)
        self._chunksize = chunksize

    def _enough_for_all(self) -> int:
        return super()._enough_for_all() * self._chunksize

    def _room(self) -> int:
        room = super()._room()
        return self._chunksize if room > 0 else 0

    def _capture(self, most: int) -> None:
        ledger, codec = self.ledger, self.ledger.codec
        job: Future[Any] = Future(ledger, self.terms, next(ledger.tickets))
        job._name = self.name
        items: Any = self.source.read(self.fed, self._chunksize)
        if self.source.is_sequence:
            sent = items
        else:  # a generator may hand out the same buffer again, filled anew
            pairs = [(item, item if type(item) in ATOMS else Captured(codec, item)) for item in items]
            items, sent = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if not items:
            return
        job._weight = len(items)
        try:
            assert self.scope
            packed = codec.pack((sent, self.source.star, bool(self.terms.time_limit)), INLINE)
            job._scope, job._pins = codec.widen(self.scope, packed.names), packed.pins
            job._record = JOB.pack(job._ticket, len(packed.packet), CHUNK, 1, job._scope.key) + packed.packet
        except Exception as error:
            what = f"one of items {self.fed} to {self.fed + len(items) - 1} of a map of {self.name!r}"
            job._doom = untravelled(pickle.PicklingError, what, error)
        self._hold(job, items)

    def _results_in(self, job: Future[Any]) -> Opened:
        results, errors = job._result
        self.ledger.recount_as_failed(len(errors))
        return results, {
            index: Fault.packed(self.ledger.codec, each, self.scope) for index, each in errors.items()
        }

    def _look_for_faults(self, piece: Piece) -> None:
        for index, fault in piece.open()[1].items():
            fault.log_unless_seen(self.label(piece.start + index))
