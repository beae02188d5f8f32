"""Neighbouring items of a map as one job. It is split wherever its items part ways, so each part has one outcome."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ..._channel.arena import Block
from ..._channel.layout import BATCH, CHUNK, INLINE, JOB, LARGEST_BATCH, TRAY
from ..._channel.scoreboard import Row
from ..._codec.forms import ATOM, ERROR, FEWEST, NO_PREAMBLE, PACKET, SAMPLE, Preamble, Unpacker, places_of
from ..._codec.series import LARGEST_SAMPLE, MOST_CARGO
from ..._codec.values import Codec, Detached, size_of
from ..._policy.batching import BatchSizer
from ..._policy.redaction import digest
from ..._state.scope import Scope
from ..._tuples import NamedTuple
from ..._worker.context import generated_id
from ..._worker.runner import BatchPayload
from ..job import PACKED, Job
from ..stored_error import StoredError
from .capture import Captured, MapPlan, Screening

T = TypeVar("T")

_TARGET_SECONDS = 0.01
_SMALLEST_CARGO = 256  # for each item; smaller arrays can go inside the pieces


class Pace(BatchSizer):
    """What the batches of a function have cost. Its next map goes on from there."""

    def __init__(self) -> None:
        super().__init__(_TARGET_SECONDS, LARGEST_BATCH)
        self.result_bytes = 0

    def measured(self, count: int, seconds: float, nbytes: int, tray_bytes: int) -> None:
        """Results that fill a cargo, or most of a tray, count as much as the whole time that a batch may take."""
        fullness = max(nbytes / MOST_CARGO, tray_bytes / (0.8 * TRAY))
        self.observe(count, max(seconds, fullness * _TARGET_SECONDS))
        self.result_bytes = nbytes // max(1, count)


class Room(NamedTuple):
    """A block that a worker fills with the arrays in its results."""

    block: Block
    memory: memoryview


class Returned(NamedTuple):
    """What items have returned, as it came off a tray, but with each packet detached."""

    forms: bytes
    entries: list[Any]
    preamble: Preamble
    cargo: Room | None


class Loaded(NamedTuple):
    values: list[Any]
    errors: dict[int, StoredError]
    """By their places among the values."""
    plain: bool
    """Whether they are all atoms, which nobody can see being kept alive."""


class Stretch(NamedTuple):
    """Neighbouring items with the same kind of outcome."""

    length: int
    outcome: Returned | Detached | StoredError
    nbytes: int


class Batch(Job):
    """Items `first` to `first + weight` of `captured`. `start` is the index of the first in the map."""

    __slots__ = ("captured", "done", "first", "nbytes", "pace", "plan", "room", "start")

    def __init__(
        self, ticket: int, plan: MapPlan, pace: Pace, start: int, captured: Captured, scope: Scope | None
    ) -> None:
        super().__init__(ticket, plan.options, plan.name, scope, b"", None)
        self.plan, self.pace, self.start, self.captured = plan, pace, start, captured
        self.first, self.weight, self.attended = 0, len(captured.values), plan.attended
        self.done = 0
        """How many items have been split off its front since it was sent."""
        self.nbytes: float = 0
        """Of its results, and once it has ended also of its items."""
        self.room: Room | None = None

    @property
    def values(self) -> Sequence[Any]:
        """Its items, as they were handed over."""
        return self._own(self.captured.values)

    @property
    def screenings(self) -> Sequence[Screening]:
        return self._own(self.captured.screenings)

    @property
    def ids(self) -> Sequence[Any]:
        return () if self.options.id is None else [each.id for each in self.screenings]

    @property
    def memory(self) -> int:
        """Its items run one after another."""
        return (
            max(each.memory for each in self.screenings) if callable(self.options.memory) else super().memory
        )

    @property
    def lookups(self) -> Sequence[Any]:
        return [each.lookup for each in self.screenings] if self.plan.keeper else ()

    @property
    def shown_id(self) -> Any:
        job_id = self.id_at(self.done)
        return job_id if self.options.id is None or self.plan.settings.shows_ids else digest(job_id)

    def id_at(self, item: int) -> Any:
        index = self._offset_of(item)
        if self.options.id is not None:
            return self.captured.screenings[self.first + index].id
        return generated_id(self.plan.ticket, self.start + index)

    def item_at(self, row: Row) -> tuple[int, Any]:
        """The item that the row's worker is at, after its index in the map."""
        index = self._offset_of(row.items)
        return self.start + index, self.captured.values[self.first + index]

    def _offset_of(self, item: int) -> int:
        return min(max(0, item - self.done), self.weight - 1)

    def _own(self, column: Sequence[T]) -> Sequence[T]:
        return column if len(column) == self.weight else column[self.first : self.first + self.weight]

    def part(self, ticket: int, first: int, end: int) -> Batch:
        """A new batch of some of its items."""
        part = Batch(ticket, self.plan, self.pace, self.start, self.captured, self.scope)
        part.first, part.attempt, part.number, part.sinks = self.first, self.attempt, self.number, self.sinks
        # To kill a running batch is not to kill what it has done.
        part.refusal = None if self.record else self.refusal
        part.narrow(first, end)
        part.done = 0
        return part

    def narrow(self, first: int, end: int) -> None:
        self.first, self.start, self.done = self.first + first, self.start + first, self.done + first
        self.weight = end - first
        if attempt := self.attempt:
            told = attempt.start_told and not first
            self.attempt = attempt._replace(subjects=attempt.subjects[first:end], start_told=told)

    # The way to a worker.

    def encode(self, codec: Codec) -> None:
        assert self.scope
        captured, plan, result_bytes = self.captured, self.plan, self.pace.result_bytes
        self.done, self.room = 0, None
        entries: Sequence[Any]
        if plan.chunksize:
            mode, entries = CHUNK, (captured.entries[0], self.first, self.first + self.weight)
        else:
            mode, entries = BATCH, self._own(captured.entries)
            if self.weight >= FEWEST and _SMALLEST_CARGO <= result_bytes <= LARGEST_SAMPLE:
                block = codec.arena.reserve(min(MOST_CARGO, self.weight * result_bytes * 5 // 4))
                self.room = Room(block, codec.arena.view(block.reference)) if block else None
        work = BatchPayload(
            forms=captured.forms[self.first : self.first + self.weight],
            entries=entries,
            preamble=captured.preamble,
            cargo=captured.cargo,
            room=self.room and self.room.block.reference,
            star=plan.star,
            map=plan.ticket,
            start=self.start,
            ids=self.ids,
            sizes=[each.size for each in self.screenings] if plan.settings.setup.middleware else (),
            timed=bool(self.attempt or (plan.chunksize and self.options.time_limit)),
            stops_at_error=plan.settings.breaker is not None,
            seed=self.options.seed,
            errands=[entry.errand for entry in self.lookups],
        )
        packet, self.pins, _, _ = codec.pack(tuple(work), INLINE)
        self.record = JOB.pack(self.ticket, len(packet), mode, self.number, self.scope.key) + packet

    # The way back.

    def stretches_in(self, codec: Codec, report: Detached) -> tuple[list[Stretch], list[int] | None]:
        """What a worker has reported, and the times that `BatchPayload.timed` has asked for."""
        if self.plan.chunksize:
            reported, times = codec.unpack(report)
            return [self._stretch_of(codec, *stretch) for stretch in reported], times
        forms, tray, cargo, nanoseconds, times = codec.unpack(report)
        stretches = list(self.stretches_on(codec, forms, tray, cargo))
        self.pace.measured(len(forms), nanoseconds / 1e9, sum([each.nbytes for each in stretches]), len(tray))
        return stretches, times

    def stretches_on(
        self, codec: Codec, forms: bytes, tray: bytes, cargo: int | None = None
    ) -> Iterator[Stretch]:
        """What is new among the outcomes on a worker's tray. `cargo` is the bytes of their arrays, if known."""
        count, preamble = len(forms), NO_PREAMBLE
        entries = marshal.loads(b"".join([b"[", count.to_bytes(4, "little"), tray]))
        for at in places_of(SAMPLE, forms, 0, count):
            (entries[at], preamble), forms = entries[at], forms[:at] + bytes([PACKET]) + forms[at + 1 :]
        first, room = self.done, None if cargo == 0 else self.room
        for end in (*places_of(ERROR, forms, first, count), count):
            if first < end:
                nbytes = ((cargo or 0) + len(tray)) * (end - first) // count
                try:
                    for at in places_of(PACKET, forms, first, end):
                        entries[at] = codec.detach(entries[at])
                        nbytes += size_of(entries[at])
                except (MemoryError, OSError) as error:
                    yield Stretch(end - first, StoredError.unloadable(self.name, error), 0)
                else:
                    yield Stretch(
                        end - first, Returned(forms[first:end], entries[first:end], preamble, room), nbytes
                    )
            if end < count:
                yield self._stretch_of(codec, 1, True, entries[end])
            first = end + 1

    def _stretch_of(self, codec: Codec, length: int, failed: bool, packet: bytes) -> Stretch:
        outcome = self.outcome_of(codec, failed, packet)
        return Stretch(length, outcome, 0 if isinstance(outcome, StoredError) else size_of(outcome))

    def open_report(self, codec: Codec) -> None:
        """It has ended. If that was as a plain job does, its packet is still its worker's whole report."""
        if self.status == PACKED and not (self.plan.chunksize or type(self.packet) is Returned):
            [stretch], _ = self.stretches_in(codec, self.packet)
            self.nbytes, self.packet = stretch.nbytes, stretch.outcome
        self.room = None

    def load(self, codec: Codec, packet: Any) -> tuple[Loaded, Mapping[int, StoredError]]:
        if self.plan.chunksize:
            values, plain = codec.unpack(packet)
            return Loaded(values, {}, plain), {}
        forms, entries, preamble, cargo = packet
        if forms.count(ATOM) == len(forms):
            return Loaded(entries[:], {}, True), {}
        if cargo and not codec.arena.keeps_blocks():
            raise RuntimeError("it lies in the memory of a pool that was open when this process was forked")
        values, failures = Unpacker(codec, forms, entries, preamble, cargo and cargo.memory).load_all()
        errors = {index: StoredError.unloadable(self.name, error) for index, error in failures.items()}
        return Loaded(values, errors, False), errors

    def kept_for_result(self) -> object:
        return super().kept_for_result(), self.captured.pins

    def drop_payload(self) -> None:
        super().drop_payload()
        self.captured = Captured(self.captured.values, self.captured.screenings, self.captured.item_bytes)


class StandIn(Job):
    """Stands for one item of a map, for the future that a `DuplicateJob` carries. It cannot be cancelled alone."""

    __slots__ = ()

    def load(self, codec: Codec, packet: Callable[[], Any]) -> tuple[Any, Mapping[int, StoredError]]:
        return packet(), {}
