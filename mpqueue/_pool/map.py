"""A map in progress.

    source ─ feed ─▶ staged ─ advance ─▶ in flight ─ arrive ─▶ pieces ─ take ─▶ the reader
       (the reader's thread)     (the monitor)                     (the reader's thread)

Feeding captures items, as far ahead as the limits below allow. Advancing keeps just enough of them in the
ring to keep the workers busy. `batches.py` and `items.py` say what jobs they travel in.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._codec.naming import name_of
from .fault import Fault
from .future import Future
from .progress import Progress
from .settings import Terms
from .source import Source

if TYPE_CHECKING:
    from .._state.scope import Scope
    from .ledger import Ledger

AHEAD_ITEMS = 1 << 16
AHEAD_BYTES = 64 << 20

Opened = tuple[list[Any], dict[int, Fault]]
"""The results of a piece, and the faults that take the places of some."""


class Piece(NamedTuple):
    """The outcomes of neighbouring items."""

    start: int
    items: Sequence[Any]
    open: Callable[[], Opened]
    faults: Sequence[Fault]
    """Those that are known before it is opened."""
    nbytes: float


class Map:
    def __init__(
        self, ledger: Ledger, terms: Terms, source: Source, function: Any, scope: Scope | None, ahead: int
    ) -> None:
        self.ledger, self.terms, self.source, self.ahead = ledger, terms, source, ahead
        self.function, self.name = function, name_of(function)
        self.scope = scope
        """`None` if the function cannot be pickled once for all: then it is tried for each item."""
        self.wake: Callable[[None], object] = id
        """Tells the reader to look again."""
        self.progress: Progress | None = None
        self.exhausted = False
        self.cancelled = False
        self.killing = False
        self.over = False
        self.unwanted = False
        """Nobody will read it, so results are dropped as they come."""
        self.seen = False
        """Somebody has read from it, so its failures are theirs to deal with."""
        self.owner, self.fed_at = threading.current_thread(), time.monotonic()
        self.fed = self.ended = self.taken = 0
        self.in_flight: set[Future[Any]] = set()
        self.pieces: deque[Piece] = deque()
        self.feeder: int | None = None
        self._feeding = threading.Lock()
        self._unfinished_bytes = self._arrived_bytes = self._taken_bytes = 0.0
        self._failed = 0
        self._shown = (0, 0)
        self._refill_posted = False

    # Feeding, in the reader's thread; for a sequence, also in the courier's.

    def feed(self, seconds: float) -> bool:
        """Capture items for about that long, while there is room. Returns whether there were any."""
        me, fed = threading.get_ident(), False
        try:
            if self.exhausted or not self._feeding.acquire(blocking=False):
                return False
            self.feeder, deadline = me, time.monotonic() + seconds
            while not (self.exhausted or self.cancelled) and (room := self._room()) > 0:
                self._capture(room)
                self.exhausted = self.source.ended_at(self.fed)
                fed, self.fed_at = True, time.monotonic()
                self.ledger.poke()
                if self.fed_at > deadline:
                    break
            self.feeder = None
            self._feeding.release()
        except BaseException:  # Ctrl-C: an item may have been taken and lost, so the map cannot go on
            self.feeder = None
            self.cancel()
            raise
        return fed

    def stage(self, count: int, nbytes: float) -> bool:
        """Count items as fed, unless the map is cancelled. Called under the mutex."""
        if not self.cancelled:
            self.fed += count
            self._unfinished_bytes += nbytes
        return not self.cancelled

    def refuse(self, item: Any, fault: Fault) -> None:
        """The next item fails without becoming a job."""
        with self.ledger.mutex:
            if self.stage(1, 0):
                fault.log_unless_seen(self.label(self.fed - 1))
                self.fail(self.fed - 1, [item], fault)

    def label(self, index: int) -> str:
        return f"{self.ledger.settings.name}: item {index} of a map of {self.name!r}"

    def _room(self) -> int:
        unbounded = self._is_unbounded()
        ahead = self.fed - (self.ended if unbounded else self.taken)
        nbytes = self._unfinished_bytes + (0 if unbounded else self._arrived_bytes - self._taken_bytes)
        if nbytes > AHEAD_BYTES and ahead >= self._enough_for_all():
            return 0
        return self.ahead - ahead

    def _is_unbounded(self) -> bool:
        """Whether the map runs on regardless of a reader: there is none, or the pool is being drained."""
        return self.unwanted or bool(self.ledger.insiders)

    def _enough_for_all(self) -> int:
        return 2 * self.ledger.settings.workers

    def _refill(self) -> None:
        self._refill_posted = False
        self.feed(0.005)

    # Advancing and arriving, under the mutex.

    def advance(self) -> None:
        ledger = self.ledger
        if self.cancelled:
            self._drop_staged()
            for job in list(self.in_flight):
                ledger.cancel_waiting(job)
                if self.killing and not job._status:
                    ledger.doom(job)
        else:
            self._dispatch()
            hungry = self.fed - self.ended < self.ahead // 2 + 1 and self._room() > 0
            if (
                self.source.is_sequence
                and hungry
                and not (self.exhausted or self.feeder or self._refill_posted)
            ):
                self._refill_posted = True
                ledger.courier.post(self._refill)
        if self.progress and (self.ended, self._failed) != self._shown:
            (ended, failed), self._shown = self._shown, (self.ended, self._failed)
            ledger.courier.post(self.progress.advance, self.ended - ended, self._failed - failed)
        if not self.in_flight and (self.cancelled or (self.exhausted and self.ended == self.fed)):
            del ledger.maps[self]
            if self.scope:
                ledger.codec.end_map(self.scope)
            if self.progress:
                ledger.courier.post(self._end)
            else:
                self._end()

    def may_start(self, start: int) -> bool:
        """Whether the reader is near enough. What it waits for always may."""
        behind = self._arrived_bytes - self._taken_bytes > AHEAD_BYTES
        return not behind or start <= self.taken or self._is_unbounded()

    def arrive(self, piece: Piece, item_bytes: float) -> None:
        self.ended += len(piece.items)
        self._failed += len(piece.faults)
        self._unfinished_bytes -= item_bytes
        if self.unwanted:
            self.ledger.courier.post(self._drop, piece)
        else:
            self._arrived_bytes += piece.nbytes
            self.pieces.append(piece)
            self.wake(None)

    def fail(self, start: int, items: Sequence[Any], fault: Fault, item_bytes: float = 0) -> None:
        faults = dict.fromkeys(range(len(items)), fault)
        self.arrive(
            Piece(start, items, lambda: ([None] * len(items), faults), [fault] * len(items), 0), item_bytes
        )

    def _end(self) -> None:
        try:
            if self.progress:
                self.progress.close()
        finally:
            self.over = True
            self.wake(None)

    # The reader's side.

    def took(self, count: int, nbytes: float) -> None:
        was_behind = self._arrived_bytes - self._taken_bytes > AHEAD_BYTES
        self.taken += count
        self._taken_bytes += nbytes
        if was_behind:
            self.ledger.poke()

    def cancel(self) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        self.cancelled = True
        if not self.over:
            self.ledger.poke()

    def abandon(self, more: Iterable[Piece] = ()) -> None:
        self.unwanted = True
        for piece in more:
            self._drop(piece)
        while self.pieces:
            self._drop(self.pieces.popleft())

    def _drop(self, piece: Piece) -> None:
        if self.seen:
            for fault in piece.faults:
                fault.dismiss()
        elif not piece.faults:
            self._look_for_faults(piece)

    # What depends on the jobs that items travel in.

    def _capture(self, most: int) -> None:
        """Read up to that many items, and stage them."""
        raise NotImplementedError

    def _dispatch(self) -> None:
        raise NotImplementedError

    def _drop_staged(self) -> None:
        raise NotImplementedError

    def _look_for_faults(self, piece: Piece) -> None:
        """A piece is dropped unread. Have the failures in it logged that only opening it shows."""

    def held_jobs(self) -> Iterable[Future[Any]]:
        """Jobs that the ledger has accepted, and that the map has yet to place."""
        return ()
