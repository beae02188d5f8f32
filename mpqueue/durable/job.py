"""A stored job as users see it, and the counts and health of a store."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from .._policy import checks
from ..errors import JobFailed, RemoteError, StoreError
from .payload import decode_call
from .store import Record, State, Store, record_of

R = TypeVar("R")

_OUTAGE_TIMEOUT = 10.0
"""Seconds for which `result` tries to reach the store, which is long enough for a server to restart."""


class Job(Generic[R]):
    """A stored job. One from `get` or `list` is a snapshot; one from a push reads the store each time."""

    __slots__ = ("_snapshot", "_store", "id")

    def __init__(self, store: Store, id: str, snapshot: Record | None = None) -> None:
        self._store = store
        self._snapshot = snapshot
        self.id = id

    def __repr__(self) -> str:
        known = f" {self._snapshot.name} {self._snapshot.state}" if self._snapshot else ""
        return f"<Job {self.id!r}{known}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self.id, str(self._store)) == (other.id, str(other._store))

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def name(self) -> str:
        return self._record().name

    @property
    def args(self) -> list[Any]:
        return list(decode_call(self._record().payload)[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return decode_call(self._record().payload)[1]

    @property
    def queue(self) -> str:
        return self._record().queue

    @property
    def state(self) -> State:
        return self._record().state

    @property
    def attempts(self) -> int:
        return self._record().attempts

    @property
    def error(self) -> str | None:
        """Why the last attempt failed, or why the job is on hold."""
        return self._record().error

    def result(self, timeout: float | None = None) -> R:
        """Wait for the job's end. Raises `JobFailed`, or `TimeoutError` after `timeout` seconds."""
        limit = float("inf") if timeout is None else checks.seconds("timeout", timeout)
        deadline = time.monotonic() + limit
        pause = poll_intervals()
        while (record := self._poll(deadline)) and not has_ended(record):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"job {self.id!r} is still in state {record.state} after {limit:g} s")
            time.sleep(min(next(pause), left))
        result: R = result_of(self.id, record)
        return result

    def _poll(self, deadline: float) -> Record | None:
        """Read the job, and try again during a short outage of the store."""
        deadline = min(deadline, time.monotonic() + _OUTAGE_TIMEOUT)
        while True:
            try:
                return record_of(self._store, self.id)
            except StoreError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.05)

    def _record(self) -> Record:
        record = self._snapshot or record_of(self._store, self.id)
        if record is None:
            raise KeyError(f"job {self.id!r} has been removed")
        return record


class Stats(NamedTuple):
    todo: int
    running: int
    done: int
    retry: int
    fail: int
    hold: int
    queues: Mapping[str, int]
    """For each queue, the jobs that wait: `todo` and `retry`."""


class Health(NamedTuple):
    ok: bool
    """Whether the store answers, and can take and keep more jobs."""
    error: str | None
    runners: int
    """How many runners are alive, on all machines."""


def has_ended(record: Record) -> bool:
    return record.state in ("done", "fail")


def result_of(job_id: str, record: Record | None) -> Any:
    """The result of a job that has ended or is gone."""
    if record is None:
        raise JobFailed(f"job {job_id!r} was removed before its result was read")
    stored = json.loads(record.result or "null")
    if record.state == "done":
        return stored
    attempts = f"{record.attempts} attempt{'s' * (record.attempts != 1)}"
    cause = (
        RemoteError(f"\n{stored['traceback']}")
        if isinstance(stored, dict) and "traceback" in stored
        else None
    )
    raise JobFailed(f"job {job_id!r} of {record.name} failed after {attempts}: {record.error}") from cause


def poll_intervals() -> Iterator[float]:
    """Seconds between polls of a job. They grow, so a short job is seen soon and a long one costs little."""
    pause = 0.001
    while True:
        yield pause
        pause = min(pause * 1.5, 0.05)
