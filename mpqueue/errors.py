"""Every exception that mpqueue raises of its own."""

from __future__ import annotations

import concurrent.futures
import sys
from concurrent.futures.process import BrokenProcessPool
from typing import Any


class Error(Exception):
    """The base of mpqueue's errors."""


class DuplicateJob(Error):
    """The ID is taken. On a `Pool`, `future` belongs to the job that holds it."""

    def __init__(self, message: str, future: concurrent.futures.Future[Any] | None = None) -> None:
        super().__init__(message)
        self.future = future

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # a future means nothing in another process


class QueueFull(Error):
    """`max_pending` jobs are waiting, and the caller asked not to block."""


class JobRejected(Error):
    """A validator refused the job."""


class ErrorWithStack(Error):
    """The end of a job that could not raise an exception of its own. Its text ends with the `stack`."""

    stack = ""
    """Where the job was, in the form of a traceback. It is empty if that is not known."""
    mark = 0
    """Where it was, as the job of a pipeline notes that for its run."""

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.stack}" if self.stack else super().__str__()


class JobTimeout(ErrorWithStack):
    """The job ran past its `time_limit`. Not a `TimeoutError`, which means "still running"."""


class JobKilled(Error):
    """The job was ended by `kill()`, `stop()` or Ctrl-C."""


class WorkerCrashed(ErrorWithStack, BrokenProcessPool):
    """The job's worker died. `exitcode` is negative for a signal, as in `multiprocessing`."""

    started = True
    """False if the job never ran, because no worker was left."""

    def __init__(self, message: str, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.exitcode = exitcode


class WorkerKilled(WorkerCrashed, JobKilled):
    """The job's worker was ended by `terminate_workers()` or `kill_workers()`."""


class CircuitOpen(Error):
    """Jobs of this name failed too often in a row, so this one was not run."""


class JobFailed(Error):
    """A durable job used up its attempts."""


class StoreError(Error):
    """A durable queue's store, or a checkpoint, cannot be read or written."""


class RemoteError(Error):
    """Stands in for a job's exception that cannot be rebuilt in the caller."""


if sys.version_info >= (3, 11):
    StillRunning = TimeoutError
else:

    class StillRunning(TimeoutError, concurrent.futures.TimeoutError):
        """A `timeout` has passed. Python 3.10 has two classes for that."""


class Interrupted(BaseException):
    """Raised inside a job to end it, so that its `finally` blocks run."""
