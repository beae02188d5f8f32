"""A job's handle as a standard future."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from .._mutex import Mutex
from .handle import Handle
from .job import CANCELLED, FAILED, Job
from .wakeup import Flag

T = TypeVar("T")

_STATES = "PENDING", "FINISHED", "FINISHED", "FINISHED", "CANCELLED_AND_NOTIFIED"


class Future(Handle, concurrent.futures.Future[T]):
    """A `concurrent.futures.Future` with an `id`, which can also be killed."""

    # The standard class's `__init__` is skipped: its `Condition` alone costs as much as the rest of a job.
    _watch: _Watch | None = None

    def __repr__(self) -> str:
        state = ("running" if self.running() else "pending", "finished", "finished", "failed", "cancelled")
        return f"<mpqueue.Future {self.id!r} {state[self._job.status]}>"

    @property
    def id(self) -> Any:
        """The ID that the job was given, or a generated one."""
        return self._job.id_at(0)

    if TYPE_CHECKING:

        def result(self, timeout: float | None = None) -> T: ...

    def done(self) -> bool:
        if not self._job.status:
            self._engine.channel.poll()
        if self._job.status:
            self._engine.end_burst()
        return bool(self._job.status)

    def running(self) -> bool:
        return not self.done() and self._engine.channel.has_started(self._job)

    def cancelled(self) -> bool:
        return self._job.status == CANCELLED

    def cancel(self) -> bool:
        """Succeeds until a worker has really started the job, and while a retry waits."""
        return self._engine.cancel(self._job)

    def kill(self) -> bool:
        """Cancel the job, or end it with `JobKilled` if it is running. Returns False if it is already over."""
        return self._engine.cancel(self._job) or self._engine.kill(self._job)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        channel, job = self._engine.channel, self._job
        with channel.mutex:
            if not job.status:
                job.callbacks += (partial(self._call_back, fn),)
                return channel.attend(job)
        self._call_back(fn)

    def _call_back(self, fn: Callable[[Any], object]) -> None:
        self._engine.end_burst()
        try:
            fn(self)
        except Exception:
            logging.getLogger("concurrent.futures").exception("exception calling callback for %r", self)

    def _get_snapshot(self) -> tuple[bool, bool, T | None, BaseException | None]:
        """Done, cancelled, result and exception. From Python 3.15, asyncio reads a future by this alone."""
        if not self.done():
            return False, False, None, None
        if self.cancelled():
            return True, True, None, None
        error = self.exception()
        return True, False, self.result() if error is None else None, error

    # What `concurrent.futures.wait` and `as_completed` use.

    @property
    def _condition(self) -> _Watch:  # type: ignore[override]
        if self._engine.submitted:
            self._engine.note_wait()
        if self._watch is None:
            channel, job = self._engine.channel, self._job
            with channel.mutex:
                watch = self._watch or _Watch(self, job, channel.mutex)
                if not job.status:
                    job.sinks += (watch.catch_up,)
                    channel.attend(job)
                self._watch = watch
        return self._watch

    @property
    def _state(self) -> str:  # type: ignore[override]
        return self._watch.state if self._watch else _STATES[self._job.status]

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._condition.waiters


class _Waiters(list[Any]):
    def append(self, waiter: Any) -> None:
        # Ctrl-C can leave the standard waiter's event or lock held, and the scheduler needs both.
        if not isinstance(waiter.event, Flag):
            waiter.event, waiter.lock = Flag(), Mutex()
        super().append(waiter)


class _Watch:
    """Stands in for a future's `Condition`.

    While a thread holds it, the `state` that it shows stays as it is, which is all that `wait` needs. Nothing
    ever blocks on it, so Ctrl-C in the middle of `wait` cannot leave the scheduler locked out.
    """

    def __init__(self, future: Future[Any], job: Job, mutex: Any) -> None:
        self.state = _STATES[job.status]
        self.waiters = _Waiters()
        self._future = None if job.status else future
        self._job, self._mutex = job, mutex
        self._holders: set[int] = set()

    def acquire(self) -> None:
        if self._future is not None:
            with self._mutex:
                self._holders.add(threading.get_ident())

    def release(self, *exc_info: object) -> None:
        if self._future is not None:
            with self._mutex:
                self._holders.discard(threading.get_ident())
                self.catch_up(self._job)

    __enter__, __exit__ = acquire, release

    def catch_up(self, job: Job) -> None:
        if self._future is None or not job.status or self._holders:
            return
        self.state = _STATES[job.status]
        tell = {FAILED: "add_exception", CANCELLED: "add_cancelled"}.get(job.status, "add_result")
        for waiter in self.waiters:
            getattr(waiter, tell)(self._future)
        self._future = None
