"""A table of bounded memory, in which a batch of any length can look its items and files up."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import sqlite3

SEVERAL = -1

_MOST_IN_MEMORY = 1 << 17  # They take 15 MB.
_FILTER_SIZE = 1 << 26  # bits
_ROWS = 400  # in one statement
_SETUP = """
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -4000;
    CREATE TABLE numbers (key BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
    BEGIN"""


class Table:
    """From keys to numbers, which are 0 at first. One thread at a time may use it, and it raises `OSError`.

    The newest keys are in a dict, and the others in a nameless database in `folder`, or in the temporary folder.
    Each query hands the GIL to the pool's threads, which costs five times the query itself. So keys are written in
    bulk, and a Bloom filter spares most of the queries for keys that are not there.
    """

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder
        self._newest: dict[bytes, int] = {}
        self._older: sqlite3.Connection | None = None
        self._filter = bytearray()

    def get(self, key: bytes) -> int:
        if (number := self._newest.get(key, 0)) or not self._filter:
            return number
        bit = hash(key) % _FILTER_SIZE
        if not self._filter[bit >> 3] >> (bit & 7) & 1:
            return 0
        rows = self._execute("SELECT number FROM numbers WHERE key = ?", (key,))
        return rows[0][0] if rows else 0

    def put(self, key: bytes, number: int) -> None:
        if len(self._newest) >= _MOST_IN_MEMORY:
            self._spill()
        self._newest[key] = number

    def add(self, key: bytes, number: int) -> int:
        """Give the key this number unless it has one. Returns the one that it had."""
        if not (earlier := self.get(key)):
            self.put(key, number)
        return earlier

    def count(self, key: bytes) -> int:
        """Add one to the key's number. Returns the one that it had."""
        self.put(key, (earlier := self.get(key)) + 1)
        return earlier

    def claim(self, key: bytes, owner: int) -> int:
        """The key's number becomes its one owner, or `SEVERAL`. Returns that."""
        number = owner if self.get(key) in (0, owner) else SEVERAL
        self.put(key, number)
        return number

    def clear(self) -> None:
        """This frees its file too."""
        self._newest, self._filter, older, self._older = {}, bytearray(), self._older, None
        if older is not None:
            older.close()

    def _spill(self) -> None:
        self._filter = bits = self._filter or bytearray(_FILTER_SIZE // 8)
        for key in (keys := sorted(self._newest)):
            bit = hash(key) % _FILTER_SIZE
            bits[bit >> 3] |= 1 << (bit & 7)
        for start in range(0, len(keys), _ROWS):
            rows = [(key, self._newest[key]) for key in keys[start : start + _ROWS]]
            self._execute(
                f"REPLACE INTO numbers VALUES {', '.join(['(?, ?)'] * len(rows))}", [*itertools.chain(*rows)]
            )
        self._newest.clear()

    def _execute(self, statement: str, values: Sequence[object]) -> list[tuple[int]]:
        import sqlite3  # Few batches are long enough to need it.

        try:
            if self._older is None:
                with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".mpqueue-") as file:
                    self._older = sqlite3.connect(file.name, check_same_thread=False)
                    self._older.executescript(_SETUP)
            return self._older.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise OSError(None, str(error)) from error
