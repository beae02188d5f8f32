"""A map as its reader sees it."""

from __future__ import annotations

import itertools
import logging
import math
import pickle
import reprlib
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from .._codec.exceptions import add_note
from .._policy import checks
from ..errors import StillRunning
from ..events import logger
from .batches import BatchedMap
from .items import ChunkedMap, ItemMap
from .ledger import Ledger
from .map import AHEAD_ITEMS, Map, Piece
from .progress import Progress
from .records import Failure
from .settings import Terms
from .source import Source
from .wakeup import LOOK_AGAIN, Wakeup

T = TypeVar("T")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 300


class MapOptions(NamedTuple):
    timeout: float | None = None
    chunksize: int | None = None
    buffersize: int | None = None
    ordered: bool = True
    errors: str = "raise"
    with_input: bool = False
    progress: bool = False


class Reader:
    """Makes a map, and turns its pieces into lists of what is yielded. It never blocks."""

    def __init__(
        self, ledger: Ledger, terms: Terms, fn: Any, iterables: tuple[Iterable[Any], ...], options: MapOptions
    ) -> None:
        _check(terms, fn, iterables, options)
        ledger.refuse_when_closed()
        self.options = options
        self.map = _choose(ledger, terms, fn, Source(iterables), options)
        self.deadline = math.inf if options.timeout is None else time.monotonic() + options.timeout
        self._early: dict[int, Piece] = {}
        self._next = 0
        if options.progress:
            length = self.map.source.length
            self.map.progress = Progress(self.map.name, None if length == math.inf else int(length))

    def start(self, seconds: float) -> None:
        """Enter the map in the ledger, and feed it for about that long."""
        ledger = self.map.ledger
        try:
            with ledger.mutex:
                ledger.refuse_when_closed()
                ledger.maps[self.map] = None
            self.map.feed(seconds)
        except BaseException:
            self.close()
            raise

    def lists(self) -> Iterator[list[Any] | None]:
        """Yields `None` where the reader has to wait for the map's `wake`."""
        each = self.map
        each.seen, each.owner = True, threading.current_thread()
        while True:
            over = each.over  # before the last look for pieces, so that none comes after it
            if piece := self._next_piece():
                yield from self._present(piece)
                del piece
            elif over:
                break
            elif time.monotonic() >= self.deadline:
                raise StillRunning(f"a map of {each.name!r} has not ended within {self.options.timeout} s")
            elif not each.feed(0):
                yield None
        if each.taken < each.fed or not each.exhausted:
            raise CancelledError(f"a map of {each.name!r} was cancelled")
        if each.source.error:
            raise each.source.error

    def close(self) -> None:
        self.map.cancel()
        self.map.abandon(self._early.values())
        self._early.clear()
        self.map.source.let_go()

    def _next_piece(self) -> Piece | None:
        pieces = self.map.pieces
        if not self.options.ordered:
            return pieces.popleft() if pieces else None
        while pieces:
            piece = pieces.popleft()
            self._early[piece.start] = piece
        if found := self._early.pop(self._next, None):
            self._next += len(found.items)
        return found

    def _present(self, piece: Piece) -> Iterator[list[Any]]:
        options, each = self.options, self.map
        each.ledger.note_wait()
        values, faults = piece.open()
        error = None
        for index in sorted(faults):
            if error is not None:
                faults[index].dismiss()
            elif options.errors == "return":
                values[index] = Failure(
                    piece.start + index, piece.items[index], raisable(faults[index].error())
                )
            else:
                error = raisable(faults[index].error())
                add_note(
                    error, f"raised by item {piece.start + index} of a map: {_brief.repr(piece.items[index])}"
                )
                del values[index:]
                each.cancel()
        if options.with_input:
            values = list(zip(piece.items, values, strict=False))
        # Under a `buffersize`, the reader's pace must show before it has been through the whole piece.
        step = max(1, each.ahead // 8 if options.buffersize else len(values))
        for first in range(0, len(values), step):
            part = values[first : first + step] if step < len(values) else values
            count = len(part)
            each.took(1, 0 if first else piece.nbytes)
            each.feed(0.002)
            yield part
            each.took(count - 1, 0)
        if error is not None:
            raise error


if TYPE_CHECKING:
    _Chain = itertools.chain
else:

    class _Chain(itertools.chain, Generic[T]):
        pass


class Results(_Chain[T]):
    """The iterator that `map` returns. As a `chain` of lists, it runs no Python code for most items."""

    _reader: Reader | None = None
    _lists: Any
    _current: list[list[Any]]

    @classmethod
    def of(cls, reader: Reader) -> Results[Any]:
        current: list[list[Any]] = [[]]
        lists = _blocking(reader, current)
        results: Any = cls.from_iterable(lists)
        results._reader, results._lists, results._current = reader, lists, current
        reader.start(0.02)
        return results  # type: ignore[no-any-return]

    def close(self) -> None:
        """Cancel the items that have not started."""
        if not self._lists.gi_running:  # else another thread is reading, and finds the map cancelled
            self._lists.close()
        self._current[0].clear()
        if self._reader:
            self._reader.close()

    def __del__(self) -> None:
        if self._reader and not self._reader.map.seen:
            self._reader.map.abandon()  # it runs on; one that was read is cancelled by its generator's end


def _blocking(reader: Reader, current: list[list[Any]]) -> Iterator[list[Any]]:
    ledger = reader.map.ledger
    reader.map.wake = news = Wakeup()
    try:
        for values in reader.lists():
            if values is not None:
                current[0] = values
                yield values
            elif not ledger.work_here():
                ledger.refuse_to_deadlock()
                news.wait(min(LOOK_AGAIN, reader.deadline - time.monotonic()))
    except KeyboardInterrupt:  # in a notebook the pool lives on, and must be free for the next cell
        reader.map.killing = True
        raise
    finally:
        reader.close()


def raisable(error: BaseException) -> BaseException:
    """Raised as it is, a `StopIteration` would end the reader's loop in silence."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapper = RuntimeError(f"the job raised {error!r}")
    wrapper.__cause__ = error
    return wrapper


def _check(terms: Terms, fn: Any, iterables: tuple[Any, ...], options: MapOptions) -> None:
    checks.function("fn", fn)
    checks.choice("errors", options.errors, ("raise", "return"))
    if terms.id is not None and not callable(terms.id):
        raise TypeError(f"with map, id must be a function of the item, got {terms.id!r}")
    if options.timeout is not None and not isinstance(options.timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds or None, got {options.timeout!r}")
    if options.chunksize is not None and checks.count("chunksize", options.chunksize, least=-(1 << 63)) < 1:
        raise ValueError(f"chunksize must be >= 1, got {options.chunksize!r}")
    if options.buffersize is not None:
        checks.count("buffersize", options.buffersize)
    for each in iterables:
        if not hasattr(each, "__iter__") and not hasattr(each, "__getitem__"):
            raise TypeError(f"map takes iterables, got {type(each).__name__!r}, which is not iterable")


def _choose(ledger: Ledger, terms: Terms, fn: Any, source: Source, options: MapOptions) -> Map:
    settings = ledger.settings
    policies = terms.reviewed or terms.id or settings.setup.middleware or logger.isEnabledFor(logging.DEBUG)
    singly = policies or ledger.inline
    size = None if singly else options.chunksize
    ahead = options.buffersize or AHEAD_ITEMS
    try:
        scope = ledger.freeze(fn)
    except pickle.PicklingError:
        return ItemMap(ledger, terms, source, fn, None, ahead)
    if size:
        ahead = ahead * size if options.buffersize else max(ahead, 4 * settings.workers * size)
        return ChunkedMap(ledger, terms, source, fn, scope, ahead, chunksize=size)
    return (ItemMap if singly or settings.max_pending else BatchedMap)(
        ledger, terms, source, fn, scope, ahead
    )
