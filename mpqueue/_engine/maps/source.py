"""A map's input."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

_OWNER_PATIENCE = 1.0


class Source:
    def __init__(self, iterables: tuple[Any, ...], stages: Sequence[int] = ()) -> None:
        self.stages = stages
        """Which of the iterables are earlier maps whose failures pass through this one."""
        self.loop_thread: int | None = None
        """The thread whose event loop brings the items, if one does."""
        self.star = len(iterables) != 1
        """Whether an item is a tuple of arguments."""
        self.is_sequence = bool(iterables) and all(type(each) in (list, tuple, range) for each in iterables)
        """Whether any thread may read it. An iterator may be bound to the caller's, as a SQLite cursor is."""
        self.length = min(map(_length, iterables), default=0)
        """Exact for a sequence; otherwise a hint, or infinite."""
        self.error: Exception | None = None
        """What the input raised, which the reader gets after the results before it."""
        self.feeder: int | None = None
        """The thread that is reading it now."""
        self.owner, self.read_at = threading.current_thread(), time.monotonic()
        """The thread that is expected to read on, and when it was last read."""
        self._ended = False
        self._sequences: list[Sequence[Any]] = []
        self._iterator: Iterator[Any] = iter(())
        self._open(iterables)

    def _open(self, iterables: tuple[Any, ...]) -> None:
        if self.is_sequence:
            self._sequences = [each[:] for each in iterables]
        else:
            self._iterator = self._noting_end(
                zip(*iterables, strict=False) if self.star else iter(iterables[0])
            )

    def read(self, start: int, most: int) -> Iterable[Any]:
        """Items from index `start`, which is how many have been taken. The reader may stop early."""
        if not self.is_sequence:
            return itertools.islice(self._iterator, most)
        slices = [each[start : start + most] for each in self._sequences]
        return list(zip(*slices, strict=False)) if self.star else slices[0]

    def known_items(self) -> Iterable[Any]:
        """All items of a list or tuple, without taking them. Of any other input, none is known."""
        if all(type(each) is range for each in self._sequences):  # It may be huge, and holds only numbers.
            return ()
        return zip(*self._sequences, strict=False) if self.star else itertools.chain(*self._sequences)

    def is_due_here(self) -> bool:
        """Whether a thread that drains may read it. It may be bound to its owner, which gets the first chance."""
        here = threading.current_thread()
        if not self.owner.is_alive() or time.monotonic() - self.read_at > _OWNER_PATIENCE:
            self.owner = here
        return self.owner is here

    def has_more(self) -> bool:
        """Whether `read` would give an item or find the end, if need be after a wait."""
        return True

    def ended_at(self, taken: int) -> bool:
        return taken >= self.length if self.is_sequence else self._ended

    def let_go(self) -> None:
        """So that a generator's `finally` runs now, in the reader's thread."""
        self._iterator = iter(())

    def _noting_end(self, iterator: Iterator[Any]) -> Iterator[Any]:
        try:
            for item in iterator:  # noqa: UP028 (`yield from` would close the user's generator with this one)
                yield item
        except Exception as error:
            self.error = error
        self._ended = True


class PushedSource(Source):
    """Input that is handed over, as by a task of an event loop: append to `handed`, and feed the map.

    `read` never waits for it.
    """

    def _open(self, iterables: tuple[Any, ...]) -> None:
        self.handed: deque[Any] = deque()
        self.on_read: Callable[[None], object] = id

    def end(self, error: Exception | None) -> None:
        self.error, self._ended = error, True

    def read(self, start: int, most: int) -> Iterable[Any]:
        while self.handed and (most := most - 1) >= 0:
            self.on_read(None)
            yield self.handed.popleft()

    def has_more(self) -> bool:
        return bool(self.handed) or self._ended

    def ended_at(self, taken: int) -> bool:
        return self._ended and not self.handed

    def let_go(self) -> None:
        self.handed.clear()
        self.on_read(None)


def _length(iterable: Iterable[Any]) -> float:
    try:
        return len(iterable) if isinstance(iterable, Sized) else float("inf")
    except (OverflowError, TypeError):  # a huge range, or a wrapper around something of no known size
        return float("inf")
