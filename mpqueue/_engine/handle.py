# Users see these methods, so they are compiled to functions that `inspect` and `weakref` take as Python's.
# cython: binding=True
"""A handle on one job's result. It is the part of a future that every job pays for."""

from __future__ import annotations

from concurrent.futures import CancelledError
from typing import Any, Protocol

from .channel import Channel
from .job import CANCELLED, FAILED, PACKED, SUCCEEDED, Job


class Control(Protocol):
    """What a future asks of its engine."""

    channel: Channel
    submitted: bool

    def note_wait(self) -> None: ...
    def end_burst(self) -> None: ...
    def wait(self, job: Job, timeout: float | None) -> None: ...
    def cancel(self, job: Job) -> bool: ...
    def kill(self, job: Job) -> bool: ...


class Handle:
    __slots__ = ("_engine", "_job")

    def __init__(self, engine: Control, job: Job) -> None:
        self._engine, self._job = engine, job

    def result(self, timeout: float | None = None) -> Any:
        job = self._job
        if self._engine.submitted:
            self._engine.note_wait()
        if not job.status:
            self._engine.wait(job, timeout)
            if self._engine.submitted:  # by another thread, meanwhile
                self._engine.note_wait()
        if job.status != SUCCEEDED and (error := self.exception()) is not None:
            try:
                raise error
            finally:
                del error, self, job  # the traceback holds this frame, and must not hold the job through it
        return job.value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        job = self._job
        if self._engine.submitted:
            self._engine.note_wait()
        if not job.status:
            self._engine.wait(job, timeout)
            if self._engine.submitted:  # by another thread, meanwhile
                self._engine.note_wait()
        if job.status == PACKED:
            self._engine.channel.unpack(job)
        if job.status == CANCELLED:
            raise CancelledError(f"{job.label} was cancelled")
        return job.value.error() if job.status == FAILED else None
