"""Tells whether the file of a memmap still holds what jobs have written to it.

To make such a file anew keeps its inode and its size, and a kill keeps its last time from being recorded. So some
of the bytes that jobs have written are recorded instead, as *marks*. Once those are gone, the file gets a new *era*,
which is a part of the basis.
"""

from __future__ import annotations

import json
import os
import random
from collections.abc import Iterable
from typing import Any

from .stamps import stamp_of

_PLACES, _WIDTH = 1024, 8


class _MarkedFile:
    def __init__(self, whole: Any, stored: dict[str, Any] | None) -> None:
        self._path, self._memory = os.fspath(whole.filename), whole.base
        starts = range(0, len(self._memory), _WIDTH)
        self._places = random.Random(0).sample(starts, min(_PLACES, len(starts)))
        self._first = self._last = self._look()
        self._marked = -1  # How many marks this run has recorded.
        if stored is None:  # Nothing is known, but a file of zeros has lost whatever was in it.
            stored = {"era": "" if any(self._first[1]) else os.urandom(8).hex()}
        self.record = stored if self._holds(stored) else {"era": os.urandom(8).hex()}
        """Once the file has been written to, it has the file's `stamp` and the `marks` too."""

    def update(self, *, thorough: bool) -> None:
        """Unless it is `thorough`, the record changes only once there are twice as many marks."""
        if (
            self._memory.closed
            or (now := self._look()) == self._first
            or (now == self._last and not thorough)
        ):
            return
        self._last = stamp, sample = now
        marks = [(at, byte) for at, byte in enumerate(sample) if byte and byte != self._first[1][at]]
        if thorough or len(marks) > 2 * self._marked:
            self._marked = len(marks)
            self.record = self.record | {"stamp": stamp, "marks": marks or self.record.get("marks", [])}

    def _holds(self, record: dict[str, Any]) -> bool:
        stamp, sample = self._first
        marks = record.get("marks", [])
        found = sum(sample[at : at + 1] == bytes([byte]) for at, byte in marks)
        # A file that is made anew within one tick keeps its time too.
        if record.get("stamp", stamp) == stamp:
            return found > 0 or not marks
        return 2 * found > len(marks)  # A job that was killed may have changed a few.

    def _look(self) -> tuple[list[Any], bytes]:
        return list(stamp_of(self._path) or ()), b"".join(
            [self._memory[at : at + _WIDTH] for at in self._places]
        )


class Memmaps:
    def __init__(self, arrays: Iterable[Any], stored: bytes | None) -> None:
        """The `arrays` are whole memmaps. `stored` is the last that `news` gave in an earlier run."""
        self._records: dict[str, Any] = json.loads(stored or b"{}")
        by_name = {f"{each.filename}:{each.offset}": each for each in arrays}
        self._files = {name: _MarkedFile(each, self._records.get(name)) for name, each in by_name.items()}
        eras = {name.rpartition(":")[0]: file.record["era"] for name, file in self._files.items()}
        self.parts: dict[str, str] = {f"the memmap {path!r}": era for path, era in eras.items() if era}
        """For the basis."""

    def news(self, *, thorough: bool) -> bytes | None:
        """What to store before any further result, if there is anything."""
        for file in self._files.values():
            file.update(thorough=thorough)
        before, self._records = self._records, self._records | {n: f.record for n, f in self._files.items()}
        return None if self._records == before else json.dumps(self._records).encode()
