"""All that a map knows of `checkpoint=` and `output=`.

look_up(item) ─▶ an entry ─┬─ has a kept result: there is no job
                           └─ has an errand ─▶ `run_errand`, in a worker ─▶ a parcel ─▶ keep ─▶ the result
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path
from typing import Any

from .._mutex import Mutex
from .._tuples import NamedTuple
from ..errors import StoreError
from .checkpoint import Checkpoint, Kept, Pending
from .errands import Errand, open_parcel
from .fingerprint import paths_in
from .outputs import Outputs

_NO_ERRAND: Errand = (), None


class Entry(NamedTuple):
    errand: Errand
    kept: Kept | None
    pending: Pending | None


class Keeper:
    """One thread at a time calls `look_up`. Any may call `keep` and `close`."""

    def __init__(self, checkpoint: Checkpoint | None, path_for: Callable[[Any], Any] | None) -> None:
        self._checkpoint, self._path_for = checkpoint, path_for
        self._outputs, self._mutex = Outputs(), Mutex()

    def preview(self, items: Iterable[Any]) -> None:
        """Where all items are known beforehand, no output may replace the input of a later one either."""
        for index, item in enumerate(items if self._path_for else ()):
            self._outputs.note_inputs(index, _paths_in(item))

    def look_up(self, index: int, item: object) -> Entry:
        """Raises the item's error if it cannot have its output."""
        output = self._claim_output(self._path_for, index, item) if self._path_for else None
        found = self._checkpoint and self._checkpoint.look_up(index, item, str(output) if output else "")
        if type(found) is Kept:
            return tuple.__new__(Entry, (_NO_ERRAND, found, None))
        paths = found.item.paths if isinstance(found, Pending) else ()
        return tuple.__new__(Entry, ((paths, output) if paths or output else _NO_ERRAND, None, found))

    def keep(self, start: int, entries: Sequence[Entry], values: list[Any], failed: Container[int]) -> None:
        """Take the parcels of the items from index `start`, apart from those at the `failed` places.

        Each is replaced by its result, in place.
        """
        results = []
        for at, entry in enumerate(entries):
            if at not in failed:
                values[at], inputs, outputs = open_parcel(values[at])
                if entry.pending:
                    results.append((start + at, entry.pending, values[at], inputs, outputs))
        if self._checkpoint:
            self._checkpoint.keep(results)

    def close(self, *, complete: bool) -> None:
        """It is `complete` if the map has run to the end of its input."""
        with self._mutex, contextlib.closing(self._outputs):
            if self._checkpoint:
                self._checkpoint.close(complete=complete)

    def take_error(self) -> StoreError | None:
        """Why results could not be kept. The caller is to raise or log it, since it is given out only once."""
        return self._checkpoint.take_error() if self._checkpoint else None

    def _claim_output(self, path_for: Callable[[Any], Any], index: int, item: object) -> str | Path:
        if not isinstance(given := path_for(item), str | os.PathLike):
            raise TypeError(f"the function for output must return a path, got {given!r}")
        output = str(given) if isinstance(given, str) else Path(given)
        with self._mutex:
            self._outputs.claim(index, _paths_in(item), os.fspath(output))
        return output


def _paths_in(item: object) -> Sequence[str]:
    try:
        return paths_in(item)
    except Exception:  # If it cannot travel either, its job says why.
        return ()
