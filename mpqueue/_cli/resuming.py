"""Which jobs `map --store` has to run, given what earlier runs left in the store."""

from __future__ import annotations

import json
import os
import sqlite3
import stat
from collections import Counter
from collections.abc import Callable, Sequence

from .._policy.redaction import digest
from ..durable.payload import decode_call, encode_call
from ..durable.store import SHELL, NewJob, Record, Store
from .invocation import WRONG_CALL, Refusal
from .quoting import quote, shortened


class Fingerprint:
    """Makes a digest of the command, its `{#}`, the working directory, and the files that a job's arguments name.

    The store gets it after the job has ended, because a job may edit its own input.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self._command = digest((*words, os.getcwd()))

    def __call__(self, job: NewJob | Record) -> str:
        arguments, extras = decode_call(job.payload)
        return digest((self._command, extras.get("number"), *map(_file_version, arguments)))


class Repeats:
    """Gives each repeat of the same arguments an ID of its own, which is the same in every run."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # SQLite moves this to a nameless file when it outgrows a small cache
        self._db.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, n INTEGER) WITHOUT ROWID")

    def id_of(self, arguments: Sequence[str]) -> str:
        first = quote(arguments)
        if self._db.execute("INSERT OR IGNORE INTO seen VALUES (?, 1)", (first,)).rowcount:
            return first
        self._db.execute("UPDATE seen SET n = n + 1 WHERE id = ?", (first,))
        [(n,)] = self._db.execute("SELECT n FROM seen WHERE id = ?", (first,))
        return f"{first} #{n}"  # a shell reads the number as a comment

    def close(self) -> None:
        self._db.close()


class Resumption:
    def __init__(self, store: Store, fingerprint: Fingerprint) -> None:
        self._store = store
        self._fingerprint = fingerprint
        self._warned = False
        self.skipped: Counter[str] = Counter()
        """The jobs that need not run, by state."""

    def to_run(self, jobs: Sequence[NewJob], tell: Callable[[str], None]) -> list[NewJob]:
        """Those of the jobs that are missing, unfinished, failed or out of date. This changes nothing."""
        found, chosen = self._store.get([job.id for job in jobs]), []
        for job in jobs:
            if (record := found.get(job.id)) is None:
                chosen.append(job)
            elif record.name != SHELL:
                raise Refusal(f"{job.id} is the ID of a task's job in this store; use another", WRONG_CALL)
            elif record.state == "hold" or (record.state == "done" and self._is_up_to_date(record, job)):
                self.skipped[record.state] += 1
            else:
                chosen.append(_with_data_of(record, job))
                if record.state == "done" and not self._warned:
                    self._warned = True
                    tell(
                        f"{shortened(job.id)} was done with another command, in another folder or on a file "
                        f"that has changed, so it runs again, as do others like it"
                    )
        return chosen

    def _is_up_to_date(self, record: Record, job: NewJob) -> bool:
        stored: str | None = json.loads(record.result or "{}").get("fingerprint")
        return stored == self._fingerprint(job)


def _with_data_of(record: Record, job: NewJob) -> NewJob:
    """The job keeps the `--data` that it was pushed with."""
    if (data := decode_call(record.payload)[1].get("data")) is None:
        return job
    arguments, extras = decode_call(job.payload)
    return job._replace(payload=encode_call(arguments, {**extras, "data": data}))


def _file_version(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, UnicodeError):  # the job may have been pushed under another locale
        return None
    return (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None
