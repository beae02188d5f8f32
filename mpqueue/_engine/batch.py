"""Neighbouring items of a map as one job. It is split wherever its items part ways, so each part has one outcome."""

from __future__ import annotations

import marshal
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._channel.arena import Block
from .._channel.layout import BATCH, CHUNK, INLINE, JOB
from .._channel.scoreboard import Row
from .._codec.series import FEWEST, LARGEST_SAMPLE, MOST_CARGO, Reader
from .._codec.values import Codec, Detached, size_of
from .._policy.redaction import digest
from .._state.scope import Scope
from .._tuples import NamedTuple
from .._worker.context import generated_id
from .._worker.runner import Items
from .job import Job, JobOptions
from .stored_error import StoredError

if TYPE_CHECKING:
    from .._resume.keeper import Keeper

_SMALLEST_CARGO = 256  # for each item; smaller arrays can go inside the pieces


class Plan(NamedTuple):
    """What all batches of one map have in common."""

    map: int
    """The map's ticket."""
    options: JobOptions
    name: str
    star: bool
    """Whether an item is a tuple of arguments."""
    stop_at_error: bool
    shows_ids: bool
    keeper: Keeper | None
    """For a checkpoint or outputs."""


class Captured(NamedTuple):
    """Items as they were handed over. A list that no policy needs is `None`."""

    items: Sequence[Any]
    entries: Sequence[Any]
    """What the worker gets for each, as `Items` says. Empty for a `chunk`."""
    ids: Sequence[Any] | None
    sizes: Sequence[int] | None
    chunk: bytes | None
    """A packet of all the items of a `chunksize`."""
    blocks: list[Any]
    item_bytes: float
    star: bool
    """Whether what the worker gets for an item is a tuple of arguments."""
    constants: list[bytes] | None = None
    cargo: bytes | None = None
    """With `constants`, what it takes to load the pieces among the entries."""
    memory: Sequence[int] | None = None
    lookups: Sequence[Any] | None = None
    """What the keeper has said of each."""


class Room(NamedTuple):
    """A block that a worker fills with the arrays in its results."""

    block: Block
    memory: memoryview


class Results(NamedTuple):
    """What items have returned, off a tray: scalars, pieces, rows, and packets to take the places of some."""

    values: list[Any]
    packets: dict[int, Detached]
    constants: list[bytes] | None
    cargo: Room | None


class Loaded(NamedTuple):
    values: list[Any]
    errors: dict[int, StoredError]
    """For those that cannot be unpickled."""
    plain: bool
    """Whether they are all atoms, which nobody can see being kept alive."""


class Stretch(NamedTuple):
    """Neighbouring items with the same kind of outcome."""

    length: int
    outcome: Results | Detached | StoredError
    nbytes: int


class Batch(Job):
    """Items `first` to `first + weight` of `captured`. `start` is the index of the first in the map."""

    __slots__ = ("captured", "done", "first", "nbytes", "plan", "result_bytes", "room", "start")

    def __init__(
        self, ticket: int, plan: Plan, start: int, captured: Captured, scope: Scope | None, pins: Any
    ) -> None:
        super().__init__(ticket, plan.options, plan.name, scope, b"", pins)
        self.plan, self.start, self.captured = plan, start, captured
        self.first, self.weight, self.attended = 0, len(captured.items), True
        self.done = 0
        """How many items have been split off its front since it was sent."""
        self.nbytes = 0
        """Of its results."""
        self.result_bytes = 0
        """What each result is expected to take."""
        self.room: Room | None = None

    @property
    def items(self) -> Sequence[Any]:
        return self._own(self.captured.items)  # type: ignore[no-any-return]

    @property
    def ids(self) -> Sequence[Any]:
        return self._own(self.captured.ids) or ()

    @property
    def memory(self) -> int:
        """Its items run one after another."""
        return max(self._own(self.captured.memory)) if self.captured.memory else super().memory

    @property
    def lookups(self) -> Sequence[Any]:
        return self._own(self.captured.lookups) or ()

    @property
    def shown_id(self) -> Any:
        job_id = self.id_at(self.done)
        return digest(job_id) if self.captured.ids and not self.plan.shows_ids else job_id

    def id_at(self, item: int) -> Any:
        index, ids = self._offset_of(item), self.captured.ids
        return ids[self.first + index] if ids else generated_id(self.plan.map, self.start + index)

    def item_at(self, row: Row) -> tuple[int, Any]:
        """The item that the row's worker is at, after its index in the map."""
        index = self._offset_of(row.items)
        return self.start + index, self.captured.items[self.first + index]

    def _offset_of(self, item: int) -> int:
        return min(max(0, item - self.done), self.weight - 1)

    def part(self, ticket: int, first: int, end: int) -> Batch:
        """A new batch of some of its items."""
        part = Batch(ticket, self.plan, self.start, self.captured, self.scope, self.pins)
        part.first, part.weight, part.attempt = self.first, self.weight, self.attempt
        part.number, part.sinks = self.number, self.sinks
        part.refusal = (
            None if self.record else self.refusal
        )  # to kill a running batch is not to kill what it has done
        part.narrow(first, end)
        part.done = 0
        return part

    def narrow(self, first: int, end: int) -> None:
        self.first, self.start, self.done = self.first + first, self.start + first, self.done + first
        self.weight = end - first
        if attempt := self.attempt:
            told = attempt.start_told and not first
            self.attempt = attempt._replace(subjects=attempt.subjects[first:end], start_told=told)

    def encode(self, codec: Codec) -> None:
        assert self.scope
        captured, plan, self.done = self.captured, self.plan, 0
        if captured.chunk:
            mode, careful = CHUNK, bool(plan.options.time_limit)
            entries: Any = captured.chunk, self.first, self.first + self.weight
        else:
            mode, careful, entries = BATCH, plan.stop_at_error, self._own(captured.entries)
        ids, sizes = self._own(captured.ids), self._own(captured.sizes)
        self.room = None
        if self.weight >= FEWEST and _SMALLEST_CARGO <= self.result_bytes <= LARGEST_SAMPLE:
            block = codec.arena.reserve(min(MOST_CARGO, self.weight * self.result_bytes * 5 // 4))
            self.room = Room(block, codec.arena.view(block.reference)) if block else None
        room = self.room and self.room.block.reference
        items = Items(
            entries,
            captured.constants,
            captured.cargo,
            room,
            captured.star,
            plan.map,
            self.start,
            ids,
            sizes,
            self.attempt is not None,
            careful,
            plan.options.seed,
            [entry.errand for entry in self.lookups] or None,
        )
        packed = codec.pack(tuple(items), INLINE)
        self.packet = packed.pins  # the place is free until there is a result
        self.record = (
            JOB.pack(self.ticket, len(packed.packet), mode, self.number, self.scope.key) + packed.packet
        )

    def _own(self, whole: Sequence[Any] | None) -> Any:
        return (
            whole if not whole or len(whole) == self.weight else whole[self.first : self.first + self.weight]
        )

    def load(self, codec: Codec, packet: Any) -> tuple[Loaded, Mapping[int, StoredError]]:
        if not isinstance(packet, Results):
            values, plain = codec.unpack(packet)
            return Loaded(values, {}, plain), {}
        if packet.cargo and not codec.arena.keeps_blocks():
            raise RuntimeError("it lies in the memory of a pool that was open when this process was forked")
        values, errors = list(packet.values), {}
        if packet.constants:
            values, failures = Reader(packet.constants, packet.cargo and packet.cargo.memory).load_all(values)
            errors = {index: StoredError.unloadable(self.name, error) for index, error in failures.items()}
        for index, each in packet.packets.items():
            try:
                values[index] = codec.unpack(each)
            except Exception as error:
                errors[index] = StoredError.unloadable(self.name, error)
        return Loaded(values, errors, not (packet.packets or packet.constants)), errors

    def kept_for_result(self) -> object:
        return self.scope, self.pins

    def drop_payload(self) -> None:
        super().drop_payload()
        self.captured = self.captured._replace(entries=(), chunk=None, blocks=[], constants=None)
        self.room = None

    def stretches_on(
        self,
        codec: Codec,
        tray: bytes | memoryview,
        count: int,
        plain: bool = False,
        cargo: int | None = None,
    ) -> Iterator[Stretch]:
        """What is new among the first `count` outcomes on a worker's tray. `cargo` is its bytes, if known."""
        outcomes = marshal.loads(b"".join([b"[", count.to_bytes(4, "little"), tray]))
        packed = [] if plain else [index for index, each in enumerate(outcomes) if type(each) is tuple]
        failed = [index for index in packed if index >= self.done and outcomes[index][1:] == (None,)]
        constants = next((each for index in packed for each in outcomes[index][1:] if each), None)
        first, room = self.done, None if cargo == 0 else self.room
        for end in (*failed, count):
            if first < end:
                try:
                    own = packed[bisect_left(packed, first) : bisect_left(packed, end)]
                    packets = {index - first: codec.detach(outcomes[index][0]) for index in own}
                except (MemoryError, OSError) as error:
                    yield Stretch(end - first, StoredError.unloadable(self.name, error), 0)
                else:
                    nbytes = ((cargo or 0) + len(tray)) * (end - first) // count
                    nbytes += sum(map(size_of, packets.values()))
                    yield Stretch(end - first, Results(outcomes[first:end], packets, constants, room), nbytes)
            if end < count:
                yield self.stretch_of(codec, 1, True, outcomes[end][0])
            first = end + 1

    def stretch_of(self, codec: Codec, length: int, failed: bool, packet: bytes) -> Stretch:
        outcome = self.outcome_of(codec, failed, packet)
        return Stretch(length, outcome, 0 if isinstance(outcome, StoredError) else size_of(outcome))


class Item(Job):
    """Stands for one item of a map, for the future that a `DuplicateJob` carries. It cannot be cancelled alone."""

    __slots__ = ()

    def load(self, codec: Codec, packet: Callable[[], Any]) -> tuple[Any, Mapping[int, StoredError]]:
        return packet(), {}
