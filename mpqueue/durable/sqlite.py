"""The embedded store: one SQLite file, shared by the processes of one machine."""

from __future__ import annotations

import heapq
import os
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import islice
from sqlite3 import Connection
from typing import Literal, TypeVar

from .sqlite_file import SQLiteFile, Sync
from .store import DIED, LOCK, MAX_DEATHS, PAGE_BYTES, Lease, NewJob, Outcome, Record, State, Survey, in_steps

T = TypeVar("T")

POLL = 0.03
"""Seconds between looks at the file's change counter, since SQLite cannot wake another process."""

_RECORDS = f"SELECT {', '.join(Record._fields)} FROM jobs"
# SQLite uses a partial index only for a query that repeats its condition.
_NOT_TODO_OR_DONE = "state != 'todo' AND state != 'done'"
_HELD = f"{_NOT_TODO_OR_DONE} AND state = 'running' AND runner = ?"
_ROWS = 100
"""Jobs in one INSERT, which takes little more than half the time of a statement for each."""
_LANE = "state = 'todo' AND due IS NULL AND queue = ?3 AND name = ?4 AND deaths <= ?5"
_CLAIMABLE = f"""
    SELECT seq, id, name, queue, payload, 'running', attempts + 1, failures, deaths, ?1, error, NULL,
           pushed, ?2, NULL, basis, NULL
    FROM jobs INDEXED BY ready WHERE {_LANE} ORDER BY seq"""
_CLAIM = f"""
    UPDATE jobs INDEXED BY ready
    SET state = 'running', attempts = attempts + 1, runner = ?1, started = ?2, ended = NULL, result = NULL,
        receipt = NULL
    WHERE {_LANE} AND seq <= ?6"""
_FINISH = """
    UPDATE jobs SET state = ?2, result = ?3, error = ?4, receipt = ?6, ended = ?7, runner = NULL,
                    failures = failures + (?2 != 'done'),
                    due = CASE WHEN ?2 = 'retry' OR (?2 = 'done' AND transient) THEN ?7 + ?5 END
    WHERE id = ?1"""
_GIVE_BACK = """
    UPDATE jobs SET state = 'todo', attempts = attempts - 1, runner = NULL, started = NULL WHERE id = ?"""
_MOVE = "UPDATE jobs SET state = ?, error = ?, failures = 0, deaths = 0, runner = NULL, due = NULL"


class SQLiteStore:
    # What a user was told is stored outlives a power cut. A runner's writes need not: the job runs again.
    _USERS_SYNC: Sync = "FULL"
    _RUNNERS_SYNC: Sync = "NORMAL"

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        self._file = SQLiteFile(os.path.abspath(os.path.expanduser(path)), create)
        weakref.finalize(self, self._file.close)
        self._file.run(lambda db: None)  # a wrong file is reported here, where it is named

    def __str__(self) -> str:
        return self._file.path

    def __reduce__(self) -> tuple[object, ...]:
        return SQLiteStore, (self._file.path,)

    def push(self, jobs: Sequence[NewJob]) -> int:
        if not jobs:
            return 0
        if len(jobs) <= _ROWS:  # one statement is its own transaction, which saves a tenth of a push
            return self._file.run(partial(_insert, jobs), self._USERS_SYNC)
        return self._write(
            lambda db: sum(_insert(step, db) for step in in_steps(jobs, _ROWS)), self._USERS_SYNC
        )

    def get(self, ids: Sequence[str]) -> dict[str, Record]:
        def read(db: Connection) -> dict[str, Record]:
            rows = (row for each in ids for row in db.execute(f"{_RECORDS} WHERE id = ?", (each,)))
            return {record.id: record for record in map(Record._make, rows)}

        return self._read(read)

    def scan(self, state: State | None, after: int, limit: int) -> list[Record]:
        chosen = {None: "?1 IS NULL", "todo": "state = ?1", "done": "state = ?1"}.get(
            state, f"state = ?1 AND {_NOT_TODO_OR_DONE}"
        )
        query = f"{_RECORDS} WHERE {chosen} AND seq > ?2 ORDER BY seq LIMIT ?3"

        def read(db: Connection) -> list[Record]:
            with closing(db.execute(query, (state, after, limit))) as rows:
                return list(_one_page(rows))

        return self._read(read)

    def survey(self) -> Survey:
        def read(db: Connection) -> Survey:
            rows = db.execute("SELECT state, queue, name, n FROM counts WHERE n")
            counts = {(state, queue, name): n for state, queue, name, n in rows}
            (due,) = db.execute("SELECT min(due) FROM jobs WHERE due IS NOT NULL").fetchone()
            return Survey(counts, due and due - time.time(), _value(db, LOCK))

        return self._read(read)

    def move(
        self,
        ids: Sequence[str],
        sources: Collection[State],
        target: Literal["todo", "hold"] | None,
        cause: str | None = None,
    ) -> int:
        action, settings = ("DELETE FROM jobs", ()) if target is None else (_MOVE, (target, cause))
        statement = f"{action} WHERE id = ? AND state IN ({', '.join('?' * len(sources))})"
        rows = [(*settings, each, *sources) for each in ids]
        return self._write(lambda db: db.executemany(statement, rows).rowcount, self._USERS_SYNC)

    def tick(self) -> None:
        def write(db: Connection) -> None:
            query = "SELECT seq FROM jobs WHERE due <= ? ORDER BY due LIMIT 1000"
            over = db.execute(query, (time.time(),)).fetchall()
            db.executemany("DELETE FROM jobs WHERE seq = ? AND state = 'done'", over)
            db.executemany("UPDATE jobs SET state = 'todo', due = NULL WHERE seq = ?", over)

        self._write(write)

    def claim(self, runner: str, queue: str, names: Sequence[str], limit: int, deaths: int) -> list[Record]:
        def write(db: Connection) -> list[Record]:
            leased = db.execute("SELECT 1 FROM leases WHERE runner = ?", (runner,)).fetchone()
            if not leased or _value(db, LOCK) is not None:
                return []
            now = time.time()
            lanes = [(runner, now, queue, name, deaths) for name in names]
            taken: list[Record] = []
            with ExitStack() as stack:
                rows = [stack.enter_context(closing(db.execute(_CLAIMABLE, lane))) for lane in lanes]
                for record in _one_page(islice(heapq.merge(*rows), limit)):
                    if not (record.deaths and taken):
                        taken.append(record)
                    if record.deaths:
                        break
            if taken:
                db.executemany(_CLAIM, [(*lane, taken[-1].seq) for lane in lanes])
            return taken

        return self._write(write)

    def finish(self, runner: str, outcomes: Sequence[Outcome]) -> set[str]:
        def write(db: Connection) -> set[str]:
            held, now = _held(db, runner), time.time()
            valid = [outcome for outcome in outcomes if outcome.id in held]
            db.executemany(_FINISH, [(*each, now) for each in valid if each.state != "todo"])
            db.executemany(_GIVE_BACK, [(each.id,) for each in valid if each.state == "todo"])
            return {outcome.id for outcome in outcomes} - held

        return self._write(write)

    def renew(self, runner: str, about: str, seconds: float) -> set[str]:
        def write(db: Connection) -> set[str]:
            db.execute("REPLACE INTO leases VALUES (?, ?, ?)", (runner, about, time.time() + seconds))
            return _held(db, runner)

        return self._write(write)

    def leases(self) -> list[Lease]:
        rows = self._file.run(lambda db: db.execute("SELECT * FROM leases ORDER BY runner").fetchall())
        now = time.time()
        return [Lease(runner, about, ends, ends < now) for runner, about, ends in rows]

    def dismiss(self, runner: str) -> set[str]:
        def write(db: Connection) -> set[str]:
            at_limit = f"{_HELD} AND deaths + 1 >= {MAX_DEATHS}"
            failed = {each for (each,) in db.execute(f"SELECT id FROM jobs WHERE {at_limit}", (runner,))}
            orphan = "UPDATE jobs SET runner = NULL, deaths = deaths + 1"
            db.execute(
                f"{orphan}, state = 'fail', error = ?, ended = ? WHERE {at_limit}",
                (DIED, time.time(), runner),
            )
            db.execute(f"{orphan}, state = 'todo' WHERE {_HELD}", (runner,))
            db.execute("DELETE FROM leases WHERE runner = ?", (runner,))
            return failed

        return self._write(write)

    def value(self, key: bytes) -> bytes | None:
        return self._file.run(lambda db: _value(db, key))

    def swap(self, key: bytes, old: bytes | None, new: bytes | None) -> bool:
        def write(db: Connection) -> bool:
            if _value(db, key) != old:
                return False
            if new is None:
                db.execute("DELETE FROM kv WHERE key = ?", (key,))
            else:
                db.execute("REPLACE INTO kv VALUES (?, ?)", (key, new))
            return True

        return self._write(write, self._USERS_SYNC)

    def wait(self, seen: object, timeout: float) -> object:
        deadline = time.monotonic() + timeout
        while (token := self._file.run(self._token)) == seen and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(POLL, left))
        return token

    def close(self) -> None:
        self._file.close()

    def _token(self, db: Connection) -> object:
        # `data_version` counts only the commits of other connections, and starts again with each connection.
        return db.execute("PRAGMA data_version").fetchone(), db.total_changes, self._file.openings

    def _read(self, step: Callable[[Connection], T]) -> T:
        return self._file.run(lambda db: step(db.execute("BEGIN").connection))

    def _write(self, step: Callable[[Connection], T], sync: Sync | None = None) -> T:
        return self._file.run(
            lambda db: step(db.execute("BEGIN IMMEDIATE").connection), sync or self._RUNNERS_SYNC
        )


class ScratchStore(SQLiteStore):
    """The store behind ":memory:". It is a private, unsynced file, so that workers can push too."""

    _USERS_SYNC = _RUNNERS_SYNC = "OFF"

    def __init__(self) -> None:
        from .scratch import ScratchFolder  # too slow to import for every `mpqueue push`

        self._folder = ScratchFolder()
        super().__init__(os.path.join(self._folder.path, "memory.db"))


def _insert(jobs: Sequence[NewJob], db: Connection) -> int:
    now = time.time()
    values: list[object] = []
    for job_id, name, queue, payload, delay, transient, basis in jobs:
        # A bool and `None` bind slowly.
        values += job_id, name, queue, payload, delay and now + delay, +transient, now, basis or ""
    return db.execute(_insertion(len(jobs)), values).rowcount


@cache
def _insertion(rows: int) -> str:
    row = "(?, ?, ?, ?, nullif(?, 0), ?, ?, nullif(?, ''))"
    return f"""
        INSERT INTO jobs (id, name, queue, payload, due, transient, pushed, basis)
        VALUES {", ".join([row] * rows)} ON CONFLICT (id) DO NOTHING"""


def _one_page(rows: Iterable[Iterable[object]]) -> Iterator[Record]:
    size = 0
    for record in map(Record._make, rows):
        yield record
        size += len(record.payload) + len(record.result or "")
        if size > PAGE_BYTES:
            return


def _held(db: Connection, runner: str) -> set[str]:
    return {each for (each,) in db.execute(f"SELECT id FROM jobs WHERE {_HELD}", (runner,))}


def _value(db: Connection, key: bytes) -> bytes | None:
    row = db.execute("SELECT value FROM kv WHERE key = ?", (key,)).fetchone()
    return row[0] if row else None
