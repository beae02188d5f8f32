"""A table of bounded memory, in which a batch of any length can look its items and files up."""

from __future__ import annotations

import tempfile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import sqlite3

SEVERAL = -1

_MOST_IN_MEMORY = 1 << 17  # They take 15 MB.
_SETUP = """
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -4000;
    CREATE TABLE numbers (key BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
    BEGIN"""


class Table:
    """From keys to numbers, which are 0 at first. One thread at a time may use it, and it raises `OSError`.

    Its first keys are in a dict, and the others in a nameless database in `folder`, or in the temporary folder.
    """

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder
        self._first: dict[bytes, int] = {}
        self._rest: sqlite3.Connection | None = None

    def get(self, key: bytes) -> int:
        if key in self._first or self._rest is None:
            return self._first.get(key, 0)
        row = self._execute("SELECT number FROM numbers WHERE key = ?", key).fetchone()
        return row[0] if row else 0

    def put(self, key: bytes, number: int) -> None:
        if len(self._first) < _MOST_IN_MEMORY or key in self._first:
            self._first[key] = number
        else:
            self._execute("REPLACE INTO numbers VALUES (?, ?)", key, number)

    def add(self, key: bytes, number: int) -> int:
        """Give the key this number unless it has one. Returns the one that it had."""
        if key in self._first:
            return self._first[key]
        if len(self._first) < _MOST_IN_MEMORY:
            self._first[key] = number
            return 0
        is_new = self._execute("INSERT OR IGNORE INTO numbers VALUES (?, ?)", key, number).rowcount
        return 0 if is_new else self.get(key)

    def count(self, key: bytes) -> int:
        """Add one to the key's number. Returns the one that it had."""
        if earlier := self.add(key, 1):
            self.put(key, earlier + 1)
        return earlier

    def claim(self, key: bytes, owner: int) -> None:
        """The key's number becomes its one owner, or `SEVERAL`."""
        if self.add(key, owner) not in (0, owner):
            self.put(key, SEVERAL)

    def clear(self) -> None:
        """This frees its file too."""
        self._first, rest, self._rest = {}, self._rest, None
        if rest is not None:
            rest.close()

    def _execute(self, statement: str, *values: bytes | int) -> sqlite3.Cursor:
        import sqlite3  # Few batches are long enough to need it.

        try:
            if self._rest is None:
                with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".mpqueue-") as file:
                    self._rest = sqlite3.connect(file.name, check_same_thread=False)
                    self._rest.executescript(_SETUP)
            return self._rest.execute(statement, values)
        except sqlite3.Error as error:
            raise OSError(None, str(error)) from error
