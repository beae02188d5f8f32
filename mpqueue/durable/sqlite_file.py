"""One process's connection to a store's file: opening, waiting for the lock, checkpoints, and forks."""

from __future__ import annotations

import io
import os
import sqlite3
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Literal, TypeVar

from .._mutex import Mutex
from .store import FORMAT, newer_format, store_error

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"mpqu", "big")
BUSY_TIMEOUT = 60.0
"""Seconds to wait for another process's write, which only a frozen process makes that long."""
WAL_LIMIT = 1536 << 10
"""Bytes of write-ahead log above which a checkpoint is due.

SQLite cuts the file to this size when it starts the log again, so the file is larger only while the log is. It
is well above the 1,000 pages at which other programs run automatic checkpoints, so that ours seldom meet theirs.
"""

_MIGRATION = (
    "ALTER TABLE jobs ADD COLUMN basis TEXT",
    "ALTER TABLE jobs ADD COLUMN receipt TEXT",
    """UPDATE jobs SET
        basis = nullif(digest_after(payload), ''),
        receipt = CASE WHEN state = 'done' THEN
            printf('{"basis": "%s", "inputs": "%s"}', digest_after(payload), digest_after(result)) END,
        payload = rtrim(payload, char(32, 9)),
        result = rtrim(result, char(32, 9))
    WHERE substr(payload, -1) <= ' ' OR substr(result, -1) <= ' '""",
    "PRAGMA user_version = 2",
)

Sync = Literal["FULL", "NORMAL", "OFF"]


class SQLiteFile:
    def __init__(self, path: str, create: bool) -> None:
        self.path = path
        self.openings = 0
        self._create = create
        self._lock = Mutex()
        self._db: sqlite3.Connection | None = None
        self._wal: io.FileIO | None = None
        self._opened_inode: int | None = None
        self._real_path = path
        """With links resolved. SQLite keeps its `-wal` and `-shm` files beside this path."""
        self._sync: Sync | None = None
        with _files_lock:
            _files.add(self)

    def run(self, step: Callable[[sqlite3.Connection], T], sync: Sync | None = None) -> T:
        """Call `step` once the file is free. It may begin a transaction, which is committed with `sync`."""
        deadline = None
        while True:
            try:
                with self._lock:
                    if sync and self._inode() != self._opened_inode:
                        self.close()  # someone has removed the file, and nobody would see a write to it
                    db = self._db or self._open()
                    if sync and sync != self._sync:
                        self._sync = None  # unknown, if Ctrl-C comes between the next two lines
                        db.execute(f"PRAGMA synchronous = {sync}")
                        self._sync = sync
                    # The checkpoint comes first, so that its failure is never taken for that of a stored write.
                    if sync and self._wal_size() > WAL_LIMIT:
                        self._checkpoint(db)
                    with db:
                        return step(db)
            except sqlite3.Error as error:
                if "is locked" not in str(error):
                    raise self._explain(error) from error
            deadline = deadline or time.monotonic() + BUSY_TIMEOUT
            if time.monotonic() > deadline:
                raise store_error(f"another process has been writing to {self.path} for {BUSY_TIMEOUT:g} s")
            time.sleep(0.001)

    def close(self) -> None:
        with self._lock:
            db, wal = self._db, self._wal
            self._db = self._wal = self._sync = None
            if wal is not None:
                wal.close()
            if db is not None:
                db.close()

    def suspend(self) -> None:
        """Close the connection, and keep other threads from opening one until `resume`."""
        self._lock.acquire()
        try:
            self.close()
        finally:
            _suspended.append(self)

    def resume(self) -> None:
        self._lock.release()

    def _open(self) -> sqlite3.Connection:
        if not os.path.exists(self.path):
            if not self._create:
                raise store_error(f"there is no store at {self.path}; 'mpqueue init' or a push makes one")
            if not os.path.isdir(folder := os.path.dirname(self.path)):
                raise store_error(f"cannot make the store {self.path}: there is no folder {folder}")
        elif not os.path.isfile(self.path) or os.path.getsize(self.path) == 1:
            raise self._not_a_store()  # SQLite would take a file of one byte for an empty one, and overwrite it
        self._real_path = os.path.realpath(self.path)
        db = self._connect()
        try:
            db.execute("PRAGMA fullfsync = ON")
            db.execute("PRAGMA wal_autocheckpoint = 0")  # see `_checkpoint`
            db.execute(f"PRAGMA journal_size_limit = {WAL_LIMIT}")
            if (found := self._format(db)) == 0:
                self._create_schema(db)
            elif found == 1:
                self._migrate(db)
        except BaseException:
            db.close()
            raise
        self._db, self._opened_inode = db, self._inode()
        self.openings += 1
        return db

    def _connect(self) -> sqlite3.Connection:
        # A short timeout: SQLite's own pauses grow to 100 ms, which starves a writer among busy ones.
        return sqlite3.connect(self._real_path, timeout=0.01, isolation_level=None, check_same_thread=False)

    def _checkpoint(self, db: sqlite3.Connection) -> None:
        """Copy the log into the file, while a second connection holds the write lock.

        Before SQLite 3.51.3, a checkpoint does not notice if another connection's commit starts the log again
        under it. It then marks new commits as copied, and they are lost (the "WAL-reset bug"). Automatic
        checkpoints take no write lock, and the modes from FULL up go on without it if it is busy.
        """
        # The inner block ends the transaction in C, where Ctrl-C cannot come first and leave the lock held.
        with closing(self._connect()) as writer, writer:
            writer.execute("BEGIN IMMEDIATE")
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _wal_size(self) -> int:
        try:
            self._wal = self._wal or io.FileIO(f"{self._real_path}-wal")
        except OSError:  # for instance, a copy that VACUUM INTO made is not in WAL mode
            return 0
        # After a `stat`, Linux records the exact time of the next write, which slows a push by a quarter.
        return self._wal.seek(0, os.SEEK_END)

    def _inode(self) -> int | None:
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    def _format(self, db: sqlite3.Connection) -> int:
        """It is 0 for a new file. This only reads, so that a file that is not ours to write stays as it is."""
        owner, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if owner == version == tables == 0 and self._create:
            return 0
        if owner != APPLICATION_ID:
            raise self._not_a_store()
        if not 1 <= version <= FORMAT:
            raise newer_format(self.path, version)
        return int(version)

    def _create_schema(self, db: sqlite3.Connection) -> None:
        with open(os.path.join(os.path.dirname(__file__), "schema.sql"), encoding="utf-8") as schema:
            statements = schema.read().split("\n\n")
        db.execute("PRAGMA page_size = 1024")  # a push syncs four pages, so small ones make it faster
        with db:
            db.execute("BEGIN EXCLUSIVE")
            if db.execute("PRAGMA journal_mode").fetchone() != ("wal",):
                with suppress(FileNotFoundError):  # a runner may still have a removed store's index open
                    os.unlink(f"{self._real_path}-shm")
        db.execute("PRAGMA journal_mode = WAL")
        with db:
            db.execute("BEGIN IMMEDIATE")
            if self._format(db) == 0:  # another process may have been first
                for statement in statements:
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT}")

    def _migrate(self, db: sqlite3.Connection) -> None:
        """From format 1, in one transaction."""
        db.create_function("digest_after", 1, _digest_after)
        with db:
            db.execute("BEGIN IMMEDIATE")
            if self._format(db) == 1:  # another process may have been first
                for statement in _MIGRATION:
                    db.execute(statement)

    def _not_a_store(self) -> Exception:
        return store_error(f"{self.path} is not an mpqueue store")

    def _explain(self, error: sqlite3.Error) -> Exception:
        if "not a database" in str(error):
            return self._not_a_store()
        hint = " (is the disk full?)" if "I/O error" in str(error) else ""
        return store_error(f"cannot use the store {self.path}: {error}{hint}")


def _digest_after(text: str | None) -> str:
    """In format 1, a digest could follow the JSON, with a space for each 0 bit and a tab for each 1."""
    blanks = text[len(text.rstrip(" \t")) :] if text else ""
    return f"{int(blanks.translate({32: '0', 9: '1'}), 2):016x}" if blanks else ""


# A child must not inherit a connection: SQLite would believe that the child holds the parent's locks on the
# file, and commits could vanish. So all are closed for a fork, and open again on their next use.
_files: weakref.WeakSet[SQLiteFile] = weakref.WeakSet()
_files_lock = Mutex()
_suspended: list[SQLiteFile] = []


def _before_fork() -> None:
    _files_lock.acquire()
    for file in list(_files):
        file.suspend()


def _after_fork() -> None:
    while _suspended:
        _suspended.pop().resume()
    _files_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
