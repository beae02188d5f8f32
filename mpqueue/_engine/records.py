"""The frozen records that a pool hands out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Failure:
    """What `map(errors="return")` yields for an item that failed."""

    index: int
    item: Any
    error: BaseException
    step: str | None = None
    """In a pipeline, the name of the step that failed. `index` and `item` are then those of the source."""


@dataclass(frozen=True)
class StepStats:
    """How many values a step of a pipeline has dealt with, and for how long its workers or threads were at it."""

    name: str
    done: int
    failed: int
    seconds: float


@dataclass(frozen=True)
class Stats:
    """`submitted` is the sum of the five counts after it. Each item of a map is one job."""

    submitted: int
    waiting: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    retried: int
    restarts: int
    queues: Mapping[str, int]
    """How many jobs wait in each queue."""


@dataclass(frozen=True)
class WorkerInfo:
    index: int
    pid: int | None
    state: Literal["starting", "idle", "running", "stopped"]
    status: str
    job_id: Any
    jobs_done: int
    """By the process that has this index now."""
    rss: int
    cpu_percent: float
    """Since the last call of `workers()`."""
    name: str | None = None
    """Of the running job."""
    item: Any = None
    """The item of a map that is running. With several iterables, it is the tuple of arguments."""
    elapsed: float | None = None
    """The seconds for which that job or item has run."""
