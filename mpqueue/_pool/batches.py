"""The default map: items travel in batches that are sized by their measured time."""

from __future__ import annotations

import marshal
import pickle
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from .._channel.layout import BATCH, INLINE, JOB
from .._channel.lock import Lock
from .._channel.scoreboard import Row
from .._codec.arrays import weight_of
from .._codec.exceptions import untravelled
from .._codec.values import ATOMS, NUMBERS, size_of
from .._policy.batching import BatchSizer
from .._state.scope import Scope
from .._worker.runner import ENTRY, OVERRUN
from .fault import Fault
from .future import CANCELLED, ENDED, FAILED, SUCCEEDED, Future
from .ledger import without_blocks
from .map import Map, Opened, Piece

_TARGET_SECONDS = 0.01
_LARGEST = 4096
_RUN_BYTES = 1 << 20
_RUN_SECONDS = 0.001
_RESULT_BYTES = 4 << 20
_SETTLED = 10_000_000  # nanoseconds after which a worker's stores can be seen without the lock


class Run(NamedTuple):
    """Neighbouring items that have been captured."""

    start: int
    items: Sequence[Any]
    entries: Sequence[Any]
    """What the worker gets for each: an atom, or a packet of arguments as `(packet,)`."""
    scope: Scope
    pins: list[Any]
    each_bytes: float

    def part(self, first: int, end: int | None = None) -> Run:
        items = self.items[first:end]
        entries = items if self.entries is self.items else self.entries[first:end]
        return Run(self.start + first, items, entries, self.scope, self.pins, self.each_bytes)


class Batch(Future[None]):
    def __init__(self, owner: BatchedMap, run: Run) -> None:
        super().__init__(owner.ledger, owner.terms, next(owner.ledger.tickets))
        self._owner, self._run, self._scope = owner, run, run.scope
        self._name, self._weight = owner.name, 0  # its map counts the items
        self._sinks = (self._on_end,)
        self._delivered = 0  # and `_run` is the rest

    def reported(self, count: int, nanoseconds: int, plain: bool, full: bool, tray: bytes) -> None:
        nbytes = self._deliver(count, plain, tray, None)
        self._owner.measured(count, nanoseconds / 1e9, nbytes, full)
        self._end()

    def cut_short(self, count: int, tray: memoryview, fault: Fault) -> None:
        """The worker died after `count` items."""
        self._deliver(count, False, tray, fault if count - self._delivered < len(self._run.items) else None)
        self._end()

    def relieve(self, row: Row, lock: Lock) -> None:
        """If an item has overrun, take the outcomes before it, and give the items behind it to other workers.

        The worker needs no telling. It looks at the clock after each item, and will find its time is up.
        """
        if len(self._run.items) < 2 or self._position < 0:
            return
        with lock.held():  # so the worker cannot go on to another batch
            if not row.ticket == row.batch == self._ticket:
                return
            count, seconds = row.running_item()
            if seconds * 1e9 < OVERRUN + _SETTLED:
                return
            tray = row.tray.tobytes()
        self._owner.slow_down()
        self._deliver(count, False, tray, None)
        self._keep(1)

    def _deliver(self, count: int, plain: bool, tray: bytes | memoryview, fault: Fault | None) -> int:
        """Pass on what is new among the first `count` outcomes, and then the fault. Returns their size."""
        ledger, run = self._ledger, self._run
        outcomes = marshal.loads(b"".join([b"[", count.to_bytes(4, "little"), tray]))
        del outcomes[: self._delivered]
        nbytes = len(tray)
        faults: dict[int, Fault] = {}
        packets: dict[int, Any] = {}
        for index, outcome in () if plain else enumerate(outcomes):
            if type(outcome) is tuple:
                try:
                    packet = ledger.codec.detach(outcome[0])  # before the worker reuses its block
                except (MemoryError, OSError) as error:
                    faults[index] = Fault.unloadable(self._owner.name, error)
                    continue
                nbytes += size_of(packet)
                if len(outcome) == 1:
                    packets[index] = packet
                else:
                    faults[index] = Fault.packed(ledger.codec, packet, (run.scope, without_blocks(run.pins)))
        if fault:
            faults[len(outcomes)] = fault
            outcomes.append(None)
        for index, each in faults.items():
            each.log_unless_seen(self._owner.label(run.start + index))
        if items := run.items[: len(outcomes)]:
            self._run, self._delivered = run.part(len(items)), count
            opener = partial(self._owner.open, outcomes, packets, faults, run if packets else None)
            item_bytes = len(items) * run.each_bytes
            piece = Piece(run.start, items, opener, [*faults.values()], nbytes + item_bytes)
            ledger.in_order(self._arrive, piece, item_bytes)
        return nbytes

    def _keep(self, count: int) -> None:
        """Hand back all but that many of the undelivered items."""
        if count < len(self._run.items):
            self._owner.hand_back(self._run.part(count))
            self._run = self._run.part(0, count)

    def _arrive(self, piece: Piece, item_bytes: float) -> None:
        self._owner.count(SUCCEEDED, len(piece.items) - len(piece.faults))
        self._owner.count(FAILED, len(piece.faults))
        self._owner.arrive(piece, item_bytes)

    def _end(self) -> None:
        self._keep(0)
        self._position = ENDED
        self._ledger.in_order(self._ledger.settle, self, SUCCEEDED, None)

    def _on_end(self, _: object) -> None:
        """Unless it has delivered, the batch as a whole was cancelled or could not be run."""
        owner, run = self._owner, self._run
        owner.in_flight.discard(self)
        if self._status != SUCCEEDED:
            owner.count(self._status, len(run.items))
        if (fault := self._fault()) and run.items:
            owner.fail(run.start, run.items, fault, len(run.items) * run.each_bytes)


class _Loose:
    """Items that the feeding thread has captured, and is still adding to."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.entries: list[Any] = []
        self.pins: list[Any] = []
        self.nbytes = self.staged_bytes = 0


class BatchedMap(Map):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._staged: deque[Run] = deque()
        self._loose: _Loose | None = None
        self._sizer = BatchSizer(_TARGET_SECONDS, _LARGEST)
        self._fitting = _LARGEST  # as many as leave a batch's results small

    def count(self, status: int, items: int) -> None:
        self.ledger.open[self.terms.lane] -= items
        self.ledger.ended[status] += items

    def measured(self, count: int, seconds: float, nbytes: int, tray_was_full: bool) -> None:
        self._sizer.observe(count, seconds)
        self._fitting = max(
            1, min(count * _RESULT_BYTES // nbytes, count if tray_was_full else 2 * self._fitting, _LARGEST)
        )

    def slow_down(self) -> None:
        self._sizer.size = 1

    def hand_back(self, run: Run) -> None:
        """Keep the staged runs in order, so that what the reader waits for is never behind what it does not."""
        earlier = 0
        while earlier < len(self._staged) and self._staged[earlier].start < run.start:
            earlier += 1
        self._staged.insert(earlier, run)

    def open(
        self, outcomes: list[Any], packets: dict[int, Any], faults: dict[int, Fault], pins: object
    ) -> Opened:
        for index, packet in packets.items():
            try:
                outcomes[index] = self.ledger.codec.unpack(packet)
            except Exception as error:
                faults[index] = Fault.unloadable(self.name, error)
        return outcomes, faults

    def _capture(self, most: int) -> None:
        assert self.scope
        source, codec = self.source, self.ledger.codec
        read = source.read(self.fed, min(most, _LARGEST))
        if type(read) is range or (source.is_sequence and NUMBERS.issuperset(map(type, read))):
            assert isinstance(read, Sequence)
            return self._stage(Run(self.fed, read, read, self.scope, [], 8))
        self._loose = loose = _Loose()
        items, entries, nbytes = loose.items, loose.entries, 0
        refused = None
        deadline = time.monotonic() + _RUN_SECONDS
        for item in read:
            if type(item) in NUMBERS:
                entries.append(item)
            elif type(item) in ATOMS and len(item) < ENTRY:
                entries.append(item)
                nbytes += len(item)
            else:
                try:
                    packed = codec.pack(item if source.star else (item,), ENTRY)
                    if packed.names:
                        self.scope = codec.widen(self.scope, packed.names)
                except Exception as error:
                    what = f"item {self.fed + len(items)} (a {type(item).__name__}) of a map of {self.name!r}"
                    refused = item, Fault.of(untravelled(pickle.PicklingError, what, error))
                    break
                entries.append((packed.packet,))
                loose.pins += packed.pins
                nbytes += packed.size + weight_of(packed.pins)
            loose.nbytes = nbytes
            items.append(item)
            if len(items) == 1 and not self.in_flight:
                self.ledger.poke()
            if nbytes > _RUN_BYTES or time.monotonic() > deadline:
                break
        self._stage_loose()
        self._loose = None
        if refused:
            self.refuse(*refused)

    def _stage_loose(self) -> None:
        """The monitor calls this too, so that items do not wait while the input blocks on a later one."""
        with self.ledger.mutex:
            if (loose := self._loose) and (count := len(loose.items)):
                assert self.scope
                nbytes, loose.staged_bytes = loose.nbytes - loose.staged_bytes, loose.nbytes
                items, entries = loose.items[:count], loose.entries[:count]
                del loose.items[:count], loose.entries[:count]
                self._stage(Run(self.fed, items, entries, self.scope, loose.pins, 8 + nbytes / count))

    def _stage(self, run: Run) -> None:
        with self.ledger.mutex:
            if run.items and self.stage(len(run.items), len(run.items) * run.each_bytes):
                count = len(run.items)
                self._staged += (
                    run,
                )  # no call between these two, after which CPython would look for signals
                self.ledger.open[self.terms.lane] += count

    def _dispatch(self) -> None:
        ledger, staged = self.ledger, self._staged
        workers = ledger.settings.workers
        self._stage_loose()
        while staged and len(self.in_flight) < 4 * workers and self.may_start(staged[0].start):
            run = staged.popleft()
            # Batches shrink towards the end, so that the workers finish together.
            left = (self.fed if self.exhausted else max(self.fed, self.source.length)) - run.start
            size = int(max(1, min(self._sizer.size, self._fitting, left / (2 * workers))))
            if size < len(run.items):
                staged.appendleft(run.part(size))
                run = run.part(0, size)
            batch = Batch(self, run)
            self.in_flight.add(batch)
            ledger.jobs[batch._ticket] = batch
            ledger.attend(batch)
            try:
                packed = ledger.codec.pack(run.entries, INLINE)
            except (MemoryError, OSError) as error:
                ledger.finish(batch, Fault.of(error), ran=False)
                continue
            batch._pins = packed.pins
            batch._record = (
                JOB.pack(batch._ticket, len(packed.packet), BATCH, 1, run.scope.key) + packed.packet
            )
            ledger.place(batch)

    def _drop_staged(self) -> None:
        while self._staged:
            self.count(CANCELLED, len(self._staged.pop().items))
