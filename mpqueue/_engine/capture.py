"""Reads a map's items and pickles them, so that each job sees its item as it was when it was handed over."""

from __future__ import annotations

import itertools
import marshal
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from .._channel.arena import Block
from .._channel.layout import ENTRY, LARGEST_BATCH
from .._codec import values
from .._codec.arrays import weight_of
from .._codec.exceptions import untravelled
from .._codec.naming import is_named
from .._codec.series import FEWEST, MOST_CARGO, Series
from .._codec.values import ATOMS, NUMBERS, Packed
from .._policy import checks
from .._policy.redaction import digest
from .._state.caller import CallerState
from .._state.scope import Scope
from .._worker.context import generated_id
from ..validators import JobInfo
from .batch import Batch, Captured, Plan
from .job import Attempt, Subject
from .records import Failure
from .settings import Settings
from .source import Source

if TYPE_CHECKING:
    from .._resume.keeper import Keeper

_MOST_SECONDS = 0.005
_FIRST_GUESS = 64
_STRIDE = 128  # items of a sequence between two looks at the clock


class Rejected(Exception):
    """A validator, the keeper, or an option's function of the item has raised this one's cause. It is no job."""


class Passed(Exception):
    """The item has failed in an earlier map. It never becomes a job, and that `Failure` is its result."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Reused(Exception):
    """The item's result is in the checkpoint. It never becomes a job."""


_REUSED = Reused()  # There is only one, so that neighbouring items stay in one batch.


class _Buffer:
    """Items that have been captured, and are not yet part of a batch. One counts once it is in `items`."""

    def __init__(self, start: int) -> None:
        self.start = self.first = start
        self.items: list[Any] = []
        self.entries: list[Any] = []
        self.ids: list[Any] = []
        self.sizes: list[int] = []
        self.memory: list[int] = []
        self.lookups: list[Any] = []
        self.subjects: list[Subject] = []
        self.errors: dict[int, BaseException] = {}  # by the index in the map
        self.pins: list[Any] = []
        self.nbytes = 0
        self.constants: list[bytes] | None = None
        self.cargo: bytes | None = None


class Capturer:
    """One thread at a time calls `capture`. Any may call `take`, under the channel's mutex."""

    def __init__(
        self,
        settings: Settings,
        codec: CallerState,
        plan: Plan,
        source: Source,
        fn: Any,
        scope: Scope,
        observed: bool,
    ) -> None:
        """`fn` is the function if it has to travel with each item, and else `None`."""
        self.count = 0
        """How many items have been read."""
        self._settings, self._codec, self._plan, self._source = settings, codec, plan, source
        self._fn, self._scope, self._observed = fn, scope, observed
        self._sized = bool(settings.validators or settings.setup.middleware)
        self._screened = self._sized or observed or plan.options.per_item is not None
        self._function_bytes = 0
        self._star = plan.star or fn is not None
        self._expected = _FIRST_GUESS  # how many items a capture will hold
        self._buffer: _Buffer | None = None
        self._whole: tuple[Captured, _Buffer] | None = None

    def count_function(self, fn: Any) -> None:
        """A function with state is a part of each item's size, as it is of a submitted job's."""
        self._function_bytes = self._scope.function.size if self._scope.function and not is_named(fn) else 0

    def capture(self, most: int, on_first: Callable[[], object]) -> None:
        """Read up to `most` items, for a few milliseconds. `on_first` is called before the input can block again."""
        source, buffer = self._source, _Buffer(self.count)
        read = source.read(self.count, min(most, LARGEST_BATCH))
        numbers = type(read) is range or (source.is_sequence and NUMBERS.issuperset(map(type, read)))
        keeper = self._plan.keeper
        if numbers and not (self._screened or keeper) and self._fn is None:
            assert isinstance(read, Sequence)
            self._whole, self.count = (
                (Captured(read, read, None, None, None, [], 8, False), buffer),
                self.count + len(read),
            )
            return
        self._buffer, items, entries = buffer, buffer.items, buffer.entries
        deadline, scalars = time.monotonic() + _MOST_SECONDS, NUMBERS if self._fn is None else ()
        sequence = read if isinstance(read, Sequence) and not self._screened else None
        series: Series | None = None
        expected = int(min(most, self._expected, source.length - self.count if source.is_sequence else most))
        kept = False
        for item in (rest := iter(read)):
            size, after_kept = 0, kept
            if keeper and (kept := self._is_kept(keeper, item, buffer)):
                entries.append(None)
            elif type(item) in scalars or (scalars and type(item) is str and (size := len(item)) < ENTRY):
                entries.append(item)
            elif source.stages and self._passes(item, buffer):
                entries.append(None)
            elif not (series and self._add(series, (item,), buffer)):
                size, begun = self._pack(item, buffer, 0 if series else expected)
                series = series or begun
            if self._screened:
                self._screen(item, size, buffer)
            buffer.nbytes += size
            items.append(item)
            self.count += 1
            if (len(items) == 1 or after_kept) and not kept:  # a kept result needs no worker
                on_first()
            if (
                series and sequence and not kept
            ):  # which cannot block, so its items need not be handed on one by one
                at = self.count - buffer.first
                count = self._add(series, sequence[at : at + _STRIDE], buffer)
                if keeper:
                    self._look_up_added(keeper, rest, count, buffer)
                else:
                    items += itertools.islice(rest, count)
                    self.count += count
            if buffer.nbytes > MOST_CARGO or (series and series.is_full) or time.monotonic() > deadline:
                break
        # A slow input fills little of a cargo, and the rest would be held until its items have run.
        self._expected = max(
            0 if time.monotonic() > deadline else _FIRST_GUESS, 2 * (self.count - buffer.first)
        )

    def _add(self, series: Series, items: Sequence[Any], buffer: _Buffer) -> int:
        """Returns for how many of the items it has made entries."""
        before, pieces = series.used, series.add_all(items)
        pins, series.pins = series.pins, []
        self._note(Packed(b"", pins, series.names, 0), buffer)
        buffer.nbytes += sum(map(len, pieces)) + series.used - before + weight_of(pins)
        buffer.entries += pieces
        return len(pieces)

    def capture_chunk(self, size: int) -> None:
        """Read that many items, and pickle them as one."""
        source, codec, buffer = self._source, self._codec, _Buffer(self.count)
        items: Any = source.read(self.count, size)
        sent = items
        if self._screened or not source.is_sequence:
            for item in items:  # a generator may hand out the same buffer again, filled anew
                if source.stages and self._passes(item, buffer):
                    buffer.entries.append(None)
                else:
                    steady = source.is_sequence or type(item) in ATOMS
                    buffer.entries.append(item if steady else values.Captured(codec, item))
                if self._screened:
                    self._screen(item, self._size_of(item) if self._sized else 0, buffer)
                buffer.items.append(item)
                self.count += 1
            items, sent = buffer.items, buffer.entries
        self.count = buffer.start + len(items)
        try:
            packed = self._note(codec.pack(sent, 256), buffer)
        except Exception as error:
            what = f"one of items {buffer.start} to {self.count - 1} of a map of {self._plan.name!r}"
            unsent = untravelled(pickle.PicklingError, what, error)
            buffer.errors = dict.fromkeys(range(buffer.start, self.count), unsent) | buffer.errors
            packed = Packed(b"", [], frozenset(), 0)
        each = (packed.size + weight_of(packed.pins)) / max(1, len(items))
        ids, sizes = buffer.ids or None, buffer.sizes or None
        captured = Captured(items, (), ids, sizes, packed.packet, [], each, self._star)
        self._whole = captured._replace(memory=buffer.memory or None), buffer

    def take(self, tickets: Iterator[int]) -> tuple[Batch, dict[int, BaseException]] | None:
        """All that has been captured since the last call, and the errors of those items that cannot run."""
        if self._whole:
            (captured, buffer), self._whole = self._whole, None
            subjects = buffer.subjects
        elif self._buffer and (count := len(self._buffer.items)):
            buffer = self._buffer
            lists: tuple[list[Any], ...] = (
                buffer.items,
                buffer.entries,
                buffer.ids,
                buffer.sizes,
                buffer.subjects,
                buffer.memory,
                buffer.lookups,
            )
            items, entries, ids, sizes, subjects, memory, lookups = (each[:count] for each in lists)
            for each in lists:
                del each[:count]
            item_bytes = 8 + buffer.nbytes / (buffer.start + count - buffer.first)
            captured = Captured(
                items,
                entries,
                ids or None,
                sizes or None,
                None,
                [],
                item_bytes,
                self._star,
                buffer.constants,
                buffer.cargo,
                memory or None,
                lookups or None,
            )
        else:
            return None
        start, buffer.start = buffer.start, buffer.start + len(captured.items)
        errors = {index: buffer.errors.pop(index) for index in sorted(buffer.errors) if index < buffer.start}
        pins = buffer.pins[:]
        captured = captured._replace(blocks=pins)
        batch = Batch(
            next(tickets),
            self._plan,
            start,
            captured,
            self._scope,
            [pin for pin in pins if type(pin) is not Block],
        )
        if self._observed:
            batch.attempt = Attempt(batch.name, batch.options.queue, subjects, 1)
        return (batch, errors) if captured.items else None

    def end(self) -> None:
        self._codec.end_map(self._scope)

    def release(self) -> None:
        """All that was captured has been taken, and from now on only its batches keep its blocks."""
        self._buffer = None

    def _passes(self, item: Any, buffer: _Buffer) -> bool:
        args = item if self._plan.star else (item,)
        if failure := next((args[at] for at in self._source.stages if type(args[at]) is Failure), None):
            buffer.errors[self.count] = Passed(failure)
        return failure is not None

    def _is_kept(self, keeper: Keeper, item: Any, buffer: _Buffer) -> bool:
        """Whether the item needs no job, because the keeper has its result or refuses it."""
        entry = None
        try:
            if not (self._source.stages and self._passes(item, buffer)):
                entry = keeper.look_up(self.count, item)
        except Exception as error:
            rejected = buffer.errors[self.count] = Rejected()
            rejected.__cause__ = error
        buffer.lookups.append(entry)
        if entry and entry.kept:
            buffer.errors[self.count] = _REUSED
            buffer.nbytes += entry.kept.nbytes
        return not entry or entry.kept is not None

    def _look_up_added(self, keeper: Keeper, rest: Iterator[Any], count: int, buffer: _Buffer) -> None:
        """Take the next items, which have entries already. Stop at a kept one, since its result may be large."""
        for left in reversed(range(count)):
            kept = self._is_kept(keeper, item := next(rest), buffer)
            buffer.items.append(item)
            self.count += 1
            if kept and left:
                del buffer.entries[-left:]
                return

    def _pack(self, item: Any, buffer: _Buffer, more: int) -> tuple[int, Series | None]:
        """Give the item a packet of its own. Returns its size, and the series that it has begun."""
        args = item if self._plan.star else (item,)
        try:
            if self._fn is not None:
                packed, series = self._codec.pack((self._fn, *args), ENTRY), None
            elif more < FEWEST or self._sized:  # a piece does not show policies the item's whole size
                packed, series = self._codec.pack(item, ENTRY), None
            else:
                packed, series = Series.pack_sample(self._codec, item, partial(self._reserve, buffer, more))
            self._note(packed, buffer)
        except Exception as error:
            what = f"item {self.count} (a {type(item).__name__}) of a map of {self._plan.name!r}"
            blamed = self._fn is not None and self._codec.blame(self._fn, args, {}, error)
            buffer.errors[self.count] = blamed or untravelled(pickle.PicklingError, what, error)
            buffer.entries.append(None)
            return 0, None
        buffer.constants = series.constants if series else buffer.constants
        buffer.entries.append((packed.packet,))
        return packed.size + weight_of(packed.pins), series

    def _reserve(self, buffer: _Buffer, count: int, each: int) -> memoryview | None:
        if (block := self._codec.arena.reserve(min(MOST_CARGO, count * each * 5 // 4))) is None:
            return None
        buffer.pins.append(block)
        buffer.cargo = block.reference
        return self._codec.arena.view(block.reference)

    def _note(self, packed: Packed, buffer: _Buffer) -> Packed:
        if packed.names:
            self._scope = self._codec.widen(self._scope, packed.names)
        buffer.pins += packed.pins
        return packed

    def _size_of(self, item: Any) -> int:
        try:
            return self._codec.pack(item, ENTRY).size
        except Exception:  # its chunk fails, and says why
            return 0

    def _screen(self, item: Any, size: int, buffer: _Buffer) -> None:
        """Apply the policies that have a say before an item becomes a job."""
        settings, plan, job_id, memory = self._settings, self._plan, None, 0
        make_id, measure, args = plan.options.id, plan.options.memory, item if plan.star else (item,)
        if self._sized:
            size = (size or len(marshal.dumps(item if type(item) in ATOMS else None))) + self._function_bytes
            buffer.sizes.append(size)
        try:
            if type(buffer.errors.get(self.count)) not in (Passed, Reused):
                job_id = None if make_id is None else checks.job_id(make_id(item))
                for validator in settings.validators:
                    named = generated_id(plan.map, self.count) if job_id is None else job_id
                    validator(JobInfo(named, plan.name, plan.options.queue, 1, args, {}, size))
                if callable(measure):
                    memory = checks.size("what the function for memory returns", measure(item))
        except Exception as error:
            rejected = buffer.errors[self.count] = Rejected()
            rejected.__cause__ = error
        if callable(measure):
            buffer.memory.append(memory)
        if make_id is not None:
            buffer.ids.append(job_id)
        if self._observed:
            shown = (
                generated_id(plan.map, self.count)
                if job_id is None
                else job_id
                if plan.shows_ids
                else digest(job_id)
            )
            buffer.subjects.append((shown, *settings.redact(args, {})))
