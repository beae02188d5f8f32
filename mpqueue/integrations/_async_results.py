"""What the calls of `mpqueue.integrations.multiprocessing.Pool` return."""

from __future__ import annotations

import contextlib
import math
import multiprocessing.pool
import pickle
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

from mpqueue._codec.exceptions import RemoteTraceback, add_note
from mpqueue._engine.future import Future
from mpqueue._engine.maps.map import Map
from mpqueue._engine.maps.reader import Reader
from mpqueue._engine.stored_error import StoredError
from mpqueue._engine.wakeup import LOOK_AGAIN, Wakeup
from mpqueue._mutex import Mutex
from mpqueue._pool.results import raisable
from mpqueue.errors import JobKilled, StillRunning
from mpqueue.integrations._termination import TerminableEngine

T = TypeVar("T")
ErrorCallback = Callable[[BaseException], object]
_StandardTraceback = multiprocessing.pool.RemoteTraceback  # type: ignore[attr-defined]


class AsyncResult(Generic[T]):
    """The outcome of `apply_async`, `map_async` or `starmap_async`. It is ready only after its callback."""

    def __init__(
        self,
        engine: TerminableEngine,
        callback: Callable[[T], object] | None,
        error_callback: ErrorCallback | None,
    ) -> None:
        self._engine = engine
        self._outcome: T | StoredError
        self._ready = False
        self._has_callbacks = callback is not None or error_callback is not None
        if self._has_callbacks:
            self._called_back, self._news = False, Wakeup()
            self._when_ended(lambda: self._call_back(callback, error_callback))

    def ready(self) -> bool:
        self.wait(0)
        return self._ready

    def successful(self) -> bool:
        """Whether it has ended without an error. Raises `ValueError` if it is not ready."""
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        if isinstance(self._outcome, StoredError):
            self._outcome.dismiss()
        return not isinstance(self._outcome, StoredError)

    def wait(self, timeout: float | None = None) -> None:
        """Return when it is ready, the time is up, or the pool has been terminated."""
        engine = self._engine
        if engine.submitted:
            engine.note_wait()
        if self._has_callbacks:
            _wait_until(engine, lambda: self._called_back, self._news, timeout)
        elif not self._ready and self._load(timeout):
            self._ready = True

    def get(self, timeout: float | None = None) -> T:
        """The result. Raises the job's error, or `multiprocessing.TimeoutError`."""
        self.wait(timeout)
        if not self._ready:
            raise _not_ready(self._engine, timeout)
        if isinstance(self._outcome, StoredError):
            raise _as_standard(self._outcome)
        return self._outcome

    def _call_back(
        self, callback: Callable[[T], object] | None, error_callback: ErrorCallback | None
    ) -> None:
        loaded = False
        try:
            if self._engine.terminated or not (loaded := self._load(None)):
                return
            if not isinstance(self._outcome, StoredError):
                if callback is not None:
                    callback(self._outcome)
            elif error_callback is not None:
                error_callback(_as_standard(self._outcome))
        finally:
            self._ready, self._called_back = loaded, True
            self._news()

    def _fail(self, error: BaseException, label: str) -> bool:
        """As `_load` does. Work that `terminate` has ended has no outcome."""
        if isinstance(error, JobKilled) and self._engine.terminated:
            return False
        stored = StoredError(lambda: error)
        if vars(self).setdefault("_outcome", stored) is stored:  # several threads may be waiting
            stored.log_unless_seen(f"{self._engine.settings.name}: {label}")
        return True

    def _when_ended(self, call: Callable[[], None]) -> None:
        raise NotImplementedError

    def _load(self, timeout: float | None) -> bool:
        """Wait for the work to end, and set `_outcome`. Returns False if there is none."""
        raise NotImplementedError


class ApplyResult(AsyncResult[T]):
    def __init__(
        self,
        engine: TerminableEngine,
        future: Future[T],
        callback: Callable[[T], object] | None,
        error_callback: ErrorCallback | None,
    ) -> None:
        self._future = future
        super().__init__(engine, callback, error_callback)

    def _when_ended(self, call: Callable[[], None]) -> None:
        self._future.add_done_callback(lambda _: call())

    def _load(self, timeout: float | None) -> bool:
        future = self._future
        try:
            error = future.exception(timeout)
        except (StillRunning, CancelledError):
            return False
        if error is not None:
            return self._fail(error, f"job {future.id!r}")
        self._outcome = future.result()
        return True


class Collector(Reader):
    """Lines up a map's outcomes for any number of threads. The map runs on without it."""

    def __init__(self, engine: TerminableEngine, map: Map, *, ordered: bool) -> None:
        super().__init__(engine.channel, map, ordered=ordered)
        self.outcomes: deque[Any] = deque()
        """Results, and a `StoredError` for each item that has failed. What the input raised is the last."""
        self.first_error: StoredError | None = None
        self.news = map.wake_reader = Wakeup()
        self._collecting = Mutex()
        if map.source.length < math.inf:  # An input that may be endless always waits for its reader.
            map.drains.append(_UNREAD)

    def collect(self) -> bool:
        """Add the next outcomes, and return whether any had come."""
        source = self.map.source
        with self._collecting:
            if taken := self.take() or (self.linger() and self.take()):
                values, errors, _ = taken[1]
            elif self.complete and (cause := source.error) is not None:
                values, errors, source.error = [None], {0: StoredError(lambda: cause)}, None
            else:
                return False
            for index, error in errors.items():
                error.dismiss()  # Somebody reads this map, so its failures are theirs to deal with.
                values[index], self.first_error = error, self.first_error or error
            self.outcomes.extend(values)
            self.map.took(len(values) if taken else 0)
            return True

    def __del__(self) -> None:
        self.abandon()


class MapResult(AsyncResult[list[T]]):
    def __init__(
        self,
        engine: TerminableEngine,
        map: Map,
        callback: Callable[[list[T]], object] | None,
        error_callback: ErrorCallback | None,
    ) -> None:
        self._collector = Collector(engine, map, ordered=True)
        super().__init__(engine, callback, error_callback)

    def _when_ended(self, call: Callable[[], None]) -> None:
        self._collector.map.callback = call

    def _load(self, timeout: float | None) -> bool:
        collector = self._collector
        self._engine.note_wait()
        if not (_wait_until(self._engine, self._collect_all, collector.news, timeout) and collector.complete):
            return False
        if collector.first_error:
            return self._fail(collector.first_error.peek(), f"a map of {collector.map.plan.name!r}")
        self._outcome = list(collector.outcomes)
        return True

    def _collect_all(self) -> bool:
        over = self._collector.map.over
        while self._collector.collect():
            over = self._collector.map.over
        return over


class EmptyResult(AsyncResult[list[T]]):
    """It is ready at once, and calls nothing back."""

    def __init__(self, engine: TerminableEngine) -> None:
        self._engine, self._outcome, self._ready, self._has_callbacks = engine, [], True, False


class IMapIterator(Generic[T]):
    """The results of `imap` or `imap_unordered`. It raises the error of an item that failed, and can go on after it."""

    def __init__(self, pool: object, engine: TerminableEngine, map: Map, *, ordered: bool) -> None:
        self._pool = pool  # which would begin to close if it were dropped
        self._engine, self._collector = engine, Collector(engine, map, ordered=ordered)
        self._take = self._collector.outcomes.popleft

    def __iter__(self) -> IMapIterator[T]:
        return self

    def next(self, timeout: float | None = None) -> T:
        """Raises `multiprocessing.TimeoutError` if the next result does not come within that many seconds."""
        try:
            outcome = self._take()
        except IndexError:
            outcome = _NONE_YET
        if outcome is _NONE_YET:  # out here, so that the `IndexError` is not the context of what this raises
            outcome = self._wait_for_next(timeout)
        if type(outcome) is StoredError:
            raise raisable(_as_standard(outcome))
        return outcome  # type: ignore[no-any-return]

    __next__ = next

    def _wait_for_next(self, timeout: float | None) -> Any:
        collector, map, taken = self._collector, self._collector.map, list[Any]()

        def take_or_end() -> bool:
            over = map.over
            while not taken and (collector.collect() or collector.outcomes):
                with contextlib.suppress(IndexError):  # another thread was quicker
                    taken.append(self._take())
            return bool(taken) or over

        if _UNREAD in map.drains:
            map.drains = [each for each in map.drains if each is not _UNREAD]
        self._engine.note_wait()
        in_time = _wait_until(self._engine, take_or_end, collector.news, timeout)
        if taken:
            return taken[0]
        raise StopIteration if in_time and collector.complete else _not_ready(self._engine, timeout)


_NONE_YET: Any = object()
_UNREAD = object()
"""Among a map's drains: until it is first iterated, it runs on regardless of its reader."""


def _as_standard(stored: StoredError) -> BaseException:
    """The error that the standard pool would give."""
    error = stored.error()
    cause = error.__cause__
    if type(cause) is RemoteTraceback:
        BaseException.__setattr__(error, "__cause__", _StandardTraceback(str(cause)))
    elif type(error) is pickle.PicklingError and cause and type(cause) is not _StandardTraceback:
        if str(error) not in getattr(cause, "__notes__", ()):
            add_note(cause, str(error))
        return cause
    return error


def _wait_until(
    engine: TerminableEngine, reached: Callable[[], bool], news: Wakeup, timeout: float | None
) -> bool:
    """`news` wakes one thread, so each also looks again by itself."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not reached():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        engine.refuse_to_deadlock()
        news.wait(min(left, LOOK_AGAIN))
    return True


def _not_ready(engine: TerminableEngine, timeout: float | None) -> Exception:
    cause = "the pool was terminated first" if engine.terminated else None
    if timeout is None:  # the standard pool would wait for ever
        return JobKilled(f"there is no result: {cause or 'the map was interrupted'}")
    return multiprocessing.TimeoutError(f"there is no result: {cause or f'{timeout} s have passed'}")
