"""A job's future, which is also its entry in the ledger."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from .._worker.context import generated_id
from .fault import Fault
from .wakeup import Flag

if TYPE_CHECKING:
    from .._state.scope import Scope
    from .ledger import Ledger
    from .review import Story
    from .settings import Terms

T = TypeVar("T")

# Statuses. A PACKED job has succeeded, and the first thread that asks unpickles its result.
PENDING, SUCCEEDED, PACKED, FAILED, CANCELLED = range(5)

# Where a pending job is, unless it has a position in a ring.
WAITING = -1  # in the caller: in the backlog, held by its map, or waiting for a retry
ENDED = -2  # an attempt is over, and under review

_STATES = "PENDING", "FINISHED", "FINISHED", "FINISHED", "CANCELLED_AND_NOTIFIED"


class Future(concurrent.futures.Future[T]):
    """A `concurrent.futures.Future` with an `id`, which can also be killed."""

    __slots__ = (
        "_attended", "_callbacks", "_doom", "_id", "_ledger", "_name", "_packet", "_pins", "_position",
        "_record", "_result", "_scope", "_sinks", "_status", "_story", "_terms", "_ticket", "_watch",
        "_weight",
    )  # fmt: skip

    def __init__(self, ledger: Ledger, terms: Terms, ticket: int) -> None:
        # The base class's `__init__` is skipped: its `Condition` alone costs as much as the rest of a job.
        self._ledger = ledger
        self._terms = terms
        self._ticket = ticket
        self._status = PENDING
        self._position = WAITING
        self._weight = 1
        """How many jobs it counts as."""
        self._name = ""
        self._record = b""
        """What goes into the slot."""
        self._scope: Scope | None = None
        self._pins: list[Any] | None = None
        self._id: Any = None
        self._packet: Any = None
        self._result: Any = None
        self._story: Story | None = None
        self._doom: BaseException | None = None
        self._attended = False
        """Whether anyone is to be told of the end. Only the monitor settles such a job."""
        self._sinks: tuple[Callable[[Any], object], ...] = ()
        """mpqueue's own callbacks, which run under the ledger's mutex."""
        self._callbacks: tuple[Callable[[Any], object], ...] = ()
        self._watch: Watch | None = None

    def __repr__(self) -> str:
        state = ("running" if self.running() else "pending", "finished", "finished", "failed", "cancelled")
        return f"<mpqueue.Future {self.id!r} {state[self._status]}>"

    @property
    def id(self) -> Any:
        """The ID that the job was given, or a generated one."""
        return generated_id(self._ticket) if self._id is None else self._id

    def result(self, timeout: float | None = None) -> T:
        if self._ledger.submitted:
            self._ledger.note_wait()
        if not self._status:
            self._ledger.wait(self, timeout)
        if self._status != SUCCEEDED and (error := self.exception()) is not None:
            try:
                raise error
            finally:
                del error, self  # the traceback holds this frame, and must not hold the future through it
        return self._result  # type: ignore[no-any-return]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._ledger.submitted:
            self._ledger.note_wait()
        if not self._status:
            self._ledger.wait(self, timeout)
        if self._status == PACKED:
            self._ledger.unpack(self)
        if self._status == CANCELLED:
            raise concurrent.futures.CancelledError(f"{self._label()} was cancelled")
        return self._result.error() if self._status == FAILED else None

    def done(self) -> bool:
        if not self._status:
            self._ledger.poll()
        return self._status != PENDING

    def running(self) -> bool:
        return not self.done() and self._ledger.has_started(self)

    def cancelled(self) -> bool:
        return self._status == CANCELLED

    def cancel(self) -> bool:
        """Succeeds until a worker has really started the job, and while a retry waits."""
        return self._ledger.cancel(self)

    def kill(self) -> bool:
        """Cancel the job, or end it with `JobKilled` if it is running. Returns False if it is already over."""
        return self._ledger.cancel(self) or self._ledger.kill(self)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        with self._ledger.mutex:
            if not self._status:
                self._callbacks += (fn,)
                self._ledger.attend(self)
                return
        self._call_back((fn,))

    def _call_back(self, callbacks: tuple[Callable[[Any], object], ...]) -> None:
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                concurrent.futures._base.LOGGER.exception("exception calling callback for %r", self)

    def _label(self) -> str:
        """The job, for messages and logs."""
        name = self._name
        return f"job {f'{name!r} ' if name else ''}(id {self._story.shown_id if self._story else self.id!r})"

    def _fault(self) -> Fault | None:
        return self._result if self._status == FAILED else None

    # What `concurrent.futures.wait` and `as_completed` use.

    @property
    def _condition(self) -> Watch:  # type: ignore[override]
        if self._ledger.submitted:
            self._ledger.note_wait()
        if self._watch is None:
            with self._ledger.mutex:
                self._watch = self._watch or Watch(self)
                if not self._status:
                    self._ledger.attend(self)
        return self._watch

    @property
    def _state(self) -> str:  # type: ignore[override]
        return self._watch.state if self._watch else _STATES[self._status]

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._condition.waiters


class _Waiters(list[Any]):
    def append(self, waiter: Any) -> None:
        if not isinstance(waiter.event, Flag):  # Ctrl-C can leave an `Event` locked, and the monitor sets it
            waiter.event = Flag()
        super().append(waiter)


class Watch:
    """Stands in for a future's `Condition`.

    While a thread holds it, the `state` that it shows stays as it is, which is all that `wait` needs. Nothing
    ever blocks on it, so Ctrl-C in the middle of `wait` cannot leave the monitor locked out.
    """

    def __init__(self, future: Future[Any]) -> None:
        self.state = _STATES[future._status]
        self.waiters = _Waiters()
        self._future = None if future._status else future
        self._mutex = future._ledger.mutex
        self._holders: set[int] = set()

    def acquire(self) -> None:
        if self._future is not None:
            with self._mutex:
                self._holders.add(threading.get_ident())

    def release(self, *exc_info: object) -> None:
        if self._future is not None:
            with self._mutex:
                self._holders.discard(threading.get_ident())
                self.catch_up()

    __enter__, __exit__ = acquire, release

    def catch_up(self) -> None:
        future = self._future
        if future is None or not future._status or self._holders:
            return
        self.state = _STATES[future._status]
        tell = {FAILED: "add_exception", CANCELLED: "add_cancelled"}.get(future._status, "add_result")
        for waiter in self.waiters:
            getattr(waiter, tell)(future)
        self._future = None
