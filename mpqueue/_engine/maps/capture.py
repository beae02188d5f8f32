"""Reads a map's items and pickles them, so that each job sees its item as it was when it was handed over."""

from __future__ import annotations

import marshal
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

from ..._channel.arena import Block
from ..._channel.layout import ENTRY, LARGEST_BATCH
from ..._codec.exceptions import untravelled
from ..._codec.forms import ATOM, NO_PREAMBLE, Packer, Preamble
from ..._codec.naming import is_named
from ..._codec.series import MOST_CARGO
from ..._codec.values import ATOMS, NUMBERS, Pickled
from ..._policy import checks
from ..._policy.redaction import digest
from ..._state.caller import CallerState
from ..._state.scope import Scope
from ..._tuples import NamedTuple
from ..._worker.context import generated_id
from ...validators import JobInfo
from ..job import JobOptions, Subject
from ..records import Failure
from ..settings import Settings
from .source import Source

if TYPE_CHECKING:
    from ..._resume.keeper import Entry, Keeper

_FIRST_GUESS = 64
_new = tuple.__new__  # It takes half the time of `CapturedItem(...)`.


class MapPlan(NamedTuple):
    """What all items of one map have in common."""

    ticket: int
    name: str
    settings: Settings
    options: JobOptions
    chunksize: int | None
    keeper: Keeper | None
    """For a checkpoint or outputs."""
    star: bool
    """Whether what a worker gets for an item is a tuple of arguments."""
    observed: bool
    """Whether anyone listens to its events."""
    attended: bool
    """Whether only the pool's own threads may send and settle its batches, since a policy has a say."""


class Skip:
    """Why an item goes to no worker. Neighbours that have the same one stay in one batch.

    reused       its result is in the checkpoint
    passed       it has failed in an earlier map, and that `Failure` is the cause, and its result
    rejected     a validator, the keeper, or an option's function of the item has raised the cause
    duplicate    its ID is taken
    unsendable   it is a job, which fails with the cause
    """

    def __init__(
        self, reason: Literal["reused", "passed", "rejected", "duplicate", "unsendable"], cause: Any = None
    ) -> None:
        self.reason, self.cause = reason, cause


_REUSED = Skip("reused")


class Screening(NamedTuple):
    """What the policies have said of an item."""

    skip: Skip | None = None
    lookup: Entry | None = None
    id: Any = None
    size: int = 0
    memory: int = 0
    subject: Subject | None = None


_UNSCREENED = Screening()


class CapturedItem(NamedTuple):
    value: Any
    form: int
    entry: Any
    """What the worker gets, in that form: see `_codec/forms.py`."""
    screening: Screening


class Captured(NamedTuple):
    """Neighbouring items, with a column for each of their fields, so that a slice of a list can be one as it is."""

    values: Sequence[Any]
    screenings: Sequence[Screening]
    """Empty if there is nothing to say of any."""
    item_bytes: float
    forms: bytes = b""
    entries: Sequence[Any] = ()
    """Of a chunk there is one: the packet of all its items."""
    preamble: Preamble = NO_PREAMBLE
    cargo: bytes | None = None
    blocks: Sequence[Block] = ()
    pins: Sequence[Any] = ()
    """All else that the entries name. Results may name it too."""


class Capturer:
    """One thread at a time calls `capture`. Any may call `take`, under the channel's mutex."""

    def __init__(
        self, state: CallerState, plan: MapPlan, source: Source, scope: Scope, fn: Any, *, fn_travels: bool
    ) -> None:
        """If `fn_travels`, it goes with each item, and is not in the scope."""
        self.state, self.plan, self.source, self.scope = state, plan, source, scope
        self.count = 0
        """How many items have been read."""
        self._fn = fn if fn_travels else None
        self._sized = bool(plan.settings.validators or plan.settings.setup.middleware)
        # A function with state is a part of each item's size, as it is of a submitted job's.
        self._fn_bytes = scope.function.size if self._sized and scope.function and not is_named(fn) else 0
        self._screened = bool(
            self._sized or plan.observed or plan.options.per_item or plan.keeper or source.stages
        )
        self._in_bulk = source.is_sequence and not (self._sized or plan.keeper or fn_travels)
        self._expected = _FIRST_GUESS  # how many items the next capture will hold
        self._items: deque[CapturedItem] = deque()
        self._packer: Packer | None = None
        self._cargo: bytes | None = None
        self._first = 0  # the index of the packer's first item

    def capture(self, most: int, seconds: float, on_first: Callable[[], object]) -> Captured | None:
        """Read a chunk, or up to `most` items for about that long. What it does not return is left for `take`.

        The input may block, so `on_first` is called whenever there has come to be something to take.
        """
        size, deadline = self.plan.chunksize or min(most, LARGEST_BATCH), time.monotonic() + seconds
        values = self.source.read(self.count, size)
        if self.plan.chunksize:
            return self._capture_chunk(values)
        if self._in_bulk:
            assert isinstance(values, Sequence)
            try:
                return self._capture_slice(values, seconds)
            except Exception:  # Item by item, it shows which one has failed.
                self._in_bulk = False
        packer, items = self._new_packer(size), self._items
        atoms = () if self._screened or self._fn is not None else NUMBERS
        after_kept = False
        for value in values:
            item = (
                _new(CapturedItem, (value, ATOM, value, _UNSCREENED))
                if type(value) in atoms
                else self._item_of(value, packer)
            )
            items.append(item)
            self.count += 1
            is_kept = item.screening.skip is _REUSED  # It needs no worker, so it can wait.
            if (after_kept or len(items) == 1) and not is_kept:
                on_first()
            after_kept = is_kept
            if packer.nbytes > packer.limit or time.monotonic() > deadline:
                break
        self._expect_more(deadline)
        return None

    def take(self) -> Captured | None:
        items = []
        while self._items:
            items.append(self._items.popleft())
        if not items:
            return None
        values, forms, entries, screenings = _columns(items)
        if not self._screened and screenings.count(_UNSCREENED) == len(items):
            screenings = ()
        return self._captured(values, screenings, bytes(forms), entries)

    def release(self) -> None:
        """All that was captured has been taken, and from now on only its batches keep its blocks."""
        self._packer = None

    def _capture_slice(self, values: Sequence[Any], seconds: float) -> Captured:
        """A short cut for items that cannot block, and that nobody must look up or measure first."""
        packer, deadline = self._new_packer(len(values)), time.monotonic() + seconds
        forms, entries = bytes([ATOM]) * len(values), values
        if not (type(values) is range or NUMBERS.issuperset(map(type, values))):
            forms, entries = packer.add_all(values, deadline)
            self._widen(packer)
        screenings = self._screen_all(values[: len(entries)], seconds) if self._screened else ()
        count = len(screenings or entries)
        self.count += count
        self._expect_more(deadline)
        return self._captured(values[:count], screenings, forms[:count], entries[:count])

    def _capture_chunk(self, values: Iterable[Any]) -> Captured:
        """Its items are pickled as one."""
        packer, items, sent = self._new_packer(0), list[CapturedItem](), values
        screenings: Sequence[Screening] = ()
        if self._in_bulk and not self._screened:
            assert isinstance(values, Sequence)
            self.count += len(values)
        else:
            atoms = () if self._screened else ATOMS
            for value in values:
                items.append(
                    _new(CapturedItem, (value, ATOM, value, _UNSCREENED))
                    if type(value) in atoms
                    else self._item_of(value, packer)
                )
                self.count += 1
            values, _, sent, screenings = _columns(items)
        try:
            packet = packer.pack(sent, 256)
            self._widen(packer)
        except Exception as error:
            what = f"one of items {self._first} to {self.count - 1} of a map of {self.plan.name!r}"
            packet, skip = b"", Skip("unsendable", untravelled(pickle.PicklingError, what, error))
            screenings = [
                each._replace(skip=each.skip or skip) for each in screenings or [_UNSCREENED] * len(values)
            ]
        return self._captured(values, screenings, b"", [packet])

    def _captured(
        self, values: Sequence[Any], screenings: Sequence[Screening], forms: bytes, entries: Sequence[Any]
    ) -> Captured:
        packer = self._packer
        assert packer
        item_bytes, pins = 8 + packer.nbytes / max(1, self.count - self._first), packer.pins[:]
        blocks, others = (
            [pin for pin in pins if type(pin) is Block],
            [pin for pin in pins if type(pin) is not Block],
        )
        return Captured(
            values, screenings, item_bytes, forms, entries, packer.preamble, self._cargo, blocks, others
        )

    # Packing.

    def _new_packer(self, most: int) -> Packer:
        # A piece would not show policies the item's whole size.
        expected = 0 if self._sized or self._fn is not None else min(most, self._expected)

        def reserve(item_bytes: int) -> memoryview | None:
            if (block := self.state.arena.reserve(min(MOST_CARGO, expected * item_bytes * 5 // 4))) is None:
                return None
            pins.append(block)
            self._cargo = block.reference
            return self.state.arena.view(block.reference)

        self._packer, self._cargo, self._first = (Packer(self.state, expected, reserve), None, self.count)
        pins = self._packer.pins
        return self._packer

    def _expect_more(self, deadline: float) -> None:
        """A slow input fills little of a cargo, and the rest would be held until its items have run."""
        self._expected = max(
            0 if time.monotonic() > deadline else _FIRST_GUESS, 2 * (self.count - self._first)
        )

    def _widen(self, packer: Packer) -> None:
        if packer.names:
            self.scope = self.state.widen(self.scope, packer.names)

    def _item_of(self, value: Any, packer: Packer) -> CapturedItem:
        args, before = value if self.source.star else (value,), packer.nbytes
        skip, lookup = self._look_up(value, args) if self.plan.keeper or self.source.stages else (None, None)
        form, entry = ATOM, None
        if skip:
            packer.nbytes += lookup.kept.nbytes if lookup and lookup.kept else 0
        elif self.plan.chunksize:  # A generator may hand out the same buffer again, filled anew.
            entry = value if self.source.is_sequence or type(value) in ATOMS else Pickled(self.state, value)
        else:
            try:
                form, entry = packer.add(value if self._fn is None else (self._fn, *args))
                self._widen(packer)
            except Exception as error:
                what = f"item {self.count} (a {type(value).__name__}) of a map of {self.plan.name!r}"
                blamed = self._fn is not None and self.state.blame(self._fn, args, {}, error)
                skip = Skip("unsendable", blamed or untravelled(pickle.PicklingError, what, error))
                packer.limit = -1  # Its names may be why, and must not fail the next item too.
        if self._screened:
            return _new(
                CapturedItem,
                (value, form, entry, self._screen(self.count, value, packer.nbytes - before, skip, lookup)),
            )
        return _new(CapturedItem, (value, form, entry, Screening(skip) if skip else _UNSCREENED))

    # The policies that have a say before an item becomes a job.

    def _look_up(self, value: Any, args: tuple[Any, ...]) -> tuple[Skip | None, Entry | None]:
        """Whether it has its outcome already, from an earlier map or the keeper."""
        for at in self.source.stages:
            if type(args[at]) is Failure:
                return Skip("passed", args[at]), None
        try:
            lookup = self.plan.keeper.look_up(self.count, value) if self.plan.keeper else None
        except Exception as error:
            return Skip("rejected", error), None
        return _REUSED if lookup and lookup.kept else None, lookup

    def _screen_all(self, values: Sequence[Any], seconds: float) -> list[Screening]:
        """Of the first values, for about that long."""
        screenings, deadline = [], time.monotonic() + seconds
        for index, value in enumerate(values, self.count):
            screenings.append(self._screen(index, value, 0, None, None))
            if time.monotonic() > deadline:
                break
        return screenings

    def _screen(
        self, index: int, value: Any, size: int, skip: Skip | None, lookup: Entry | None
    ) -> Screening:
        plan, job_id, memory, subject = self.plan, None, 0, None
        settings, options, args = plan.settings, plan.options, value if self.source.star else (value,)
        if self._sized:
            size = (self._size_of(value) if plan.chunksize else size) or len(
                marshal.dumps(value if type(value) in ATOMS else None)
            )
            size += self._fn_bytes
        try:
            if not skip or skip.reason not in ("passed", "reused"):
                job_id = None if options.id is None else checks.job_id(options.id(value))
                for validator in settings.validators:
                    named = generated_id(plan.ticket, index) if job_id is None else job_id
                    validator(JobInfo(named, plan.name, options.queue, 1, args, {}, size))
                if callable(options.memory):
                    memory = checks.size("what the function for memory returns", options.memory(value))
        except Exception as error:
            skip = Skip("rejected", error)
        if plan.observed:
            shown = job_id if job_id is None or settings.shows_ids else digest(job_id)
            subject = (
                generated_id(plan.ticket, index) if shown is None else shown,
                *settings.redact(args, {}),
            )
        return _new(Screening, (skip, lookup, job_id, size, memory, subject))

    def _size_of(self, value: Any) -> int:
        try:
            return self.state.pack(value, ENTRY).size
        except Exception:  # Its chunk fails, and says why.
            return 0


def _columns(items: list[CapturedItem]) -> list[Sequence[Any]]:
    """`zip` would make an iterator for each item, and so keep the garbage collector busy."""
    return [tuple(map(itemgetter(field), items)) for field in range(len(CapturedItem._fields))]
