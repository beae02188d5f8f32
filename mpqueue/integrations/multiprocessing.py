"""The interface of `multiprocessing.Pool` on mpqueue's engine, so that a program moves by changing one import."""

# Its results have classes of their own.
# mypy: disable-error-code="override"

from __future__ import annotations

import math
import multiprocessing.pool
import weakref
from collections.abc import Callable, Iterable, Mapping, Sized
from multiprocessing.context import BaseContext
from typing import Any, Generic, NoReturn, TypeVar

from mpqueue._codec.naming import name_of
from mpqueue._engine.callbacks import OwnThread
from mpqueue._engine.lifecycle import State
from mpqueue._engine.maps.map import Map
from mpqueue._engine.maps.source import Source
from mpqueue._engine.wakeup import LOOK_AGAIN
from mpqueue._policy import checks
from mpqueue._pool.pool import settings_of
from mpqueue.integrations._async_results import (
    ApplyResult,
    AsyncResult,
    EmptyResult,
    ErrorCallback,
    IMapIterator,
    MapResult,
)
from mpqueue.integrations._termination import TerminableEngine

__all__ = ["AsyncResult", "IMapIterator", "Pool"]

A = TypeVar("A")
T = TypeVar("T")
Self = TypeVar("Self", bound="Pool")


class Pool(multiprocessing.pool.Pool):
    """Takes the place of `multiprocessing.Pool`. Leaving its `with` block terminates it. See docs/migrating.md."""

    # It is a subclass for the sake of `isinstance`, and uses none of its base. Only the base's `__del__` reads this.
    _state = "INIT"

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: BaseContext | None = None,
    ) -> None:
        if processes is not None:
            checks.count("processes", processes)
        if maxtasksperchild is not None and not (isinstance(maxtasksperchild, int) and maxtasksperchild > 0):
            raise ValueError(f"maxtasksperchild must be a positive int or None, got {maxtasksperchild!r}")
        settings = settings_of(
            processes,
            context,
            initializer,
            initargs,
            max_tasks_per_child=maxtasksperchild,
            grace=0,
            follow=False,
        )
        # As in `multiprocessing`, the end of the program terminates a pool that was not joined.
        self._engine = TerminableEngine(settings._replace(endless=True))
        self._processes = settings.workers  # programs read this of the standard pool
        self._feeders: weakref.WeakSet[OwnThread] = weakref.WeakSet()
        self._running = True
        weakref.finalize(self, self._engine.advance, State.DRAINING).atexit = False
        self._engine.start()

    def __repr__(self) -> str:
        return f"<{__name__}.Pool {self._engine.settings.name!r} with {self._processes} workers>"

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("a Pool cannot be pickled; a job that needs one makes its own")

    def __enter__(self: Self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.terminate()

    def apply(
        self, func: Callable[..., T], args: Iterable[Any] = (), kwds: Mapping[str, Any] | None = None
    ) -> T:
        """`func(*args, **kwds)`, run in a worker."""
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callable[[T], object] | None = None,
        error_callback: ErrorCallback | None = None,
    ) -> AsyncResult[T]:
        self._check_running()
        engine, adds = self._engine, list[Callable[[], bool]]()
        # The job is added only once it has its callbacks, or a quick one would call back in this thread.
        future = engine.submit(
            func, tuple(args), dict(kwds or {}), engine.options, offer=lambda _, add: adds.append(add)
        )
        result = ApplyResult(engine, future, callback, error_callback)
        adds[0]()
        return result

    def map(self, func: Callable[[A], T], iterable: Iterable[A], chunksize: int | None = None) -> list[T]:
        """`func` of each item. If items fail, the others still run, and the error of the first is raised."""
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Callable[[A], T],
        iterable: Iterable[A],
        chunksize: int | None = None,
        callback: Callable[[list[T]], object] | None = None,
        error_callback: ErrorCallback | None = None,
    ) -> AsyncResult[list[T]]:
        self._check_running()
        items = iterable if isinstance(iterable, Sized) else list(iterable)
        if not len(items):
            return EmptyResult(self._engine)
        if chunksize is None and self._engine.settings.max_tasks:
            # The standard pool counts chunks of this size as tasks. A new worker for each item would be far slower.
            chunksize = math.ceil(len(items) / (4 * self._processes))
        map = self._new_map(func, items, chunksize)
        result = MapResult(self._engine, map, callback, error_callback)
        self._start(map)
        return result

    def starmap(
        self, func: Callable[..., T], iterable: Iterable[Iterable[Any]], chunksize: int | None = None
    ) -> list[T]:
        """`map`, where each item holds the arguments of a call."""
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callable[[list[T]], object] | None = None,
        error_callback: ErrorCallback | None = None,
    ) -> AsyncResult[list[T]]:
        return self.map_async(_Starred(func), iterable, chunksize, callback, error_callback)

    def imap(self, func: Callable[[A], T], iterable: Iterable[A], chunksize: int = 1) -> IMapIterator[T]:
        """An iterator of `func` of each item, in order."""
        return self._imap(self._new_map(func, iterable, chunksize), ordered=True)

    def imap_unordered(
        self, func: Callable[[A], T], iterable: Iterable[A], chunksize: int = 1
    ) -> IMapIterator[T]:
        """`imap`, with results in the order in which they come."""
        return self._imap(self._new_map(func, iterable, chunksize), ordered=False)

    def close(self) -> None:
        """Accept no more work. The workers exit once they have done what was accepted."""
        self._running = False
        self._engine.advance(State.DRAINING)

    def terminate(self) -> None:
        """End the workers by SIGTERM. What has not finished never becomes ready, and does not call back."""
        self._running = False
        self._engine.stop(0)

    def join(self) -> None:
        """Wait for the workers to exit, after `close` or `terminate`."""
        if self._running:
            raise ValueError("Pool is still running")
        # Otherwise the shutdown may read an input in this thread, which a generator may not allow.
        for feeder in list(self._feeders):
            while feeder.is_alive() and not self._engine.terminated:
                feeder.join(LOOK_AGAIN)
        self._engine.shutdown(wait=True, cancel=False)

    def _check_running(self) -> None:
        if not self._running:
            raise ValueError("Pool not running")

    def _new_map(self, func: Callable[..., object], items: Iterable[Any], chunksize: int | None) -> Map:
        self._check_running()
        if chunksize is not None and (chunksize := checks.count("chunksize", chunksize)) == 1:
            chunksize = None  # batches that size themselves are faster, and share out slow items as evenly
        return self._engine.new_map(func, Source((items,)), self._engine.options, chunksize, None)

    def _imap(self, map: Map, *, ordered: bool) -> IMapIterator[Any]:
        results = IMapIterator[Any](self, self._engine, map, ordered=ordered)
        self._start(map)
        return results

    def _start(self, map: Map) -> None:
        if map.source.is_sequence:
            self._engine.run_map(map, 0.02)
        else:  # It may wait for the reader, as the standard pool allows.
            self._feeders.add(self._engine.run_map_on_thread(map))


class _Starred(Generic[T]):
    def __init__(self, func: Callable[..., T]) -> None:
        self.func = func
        self.__qualname__ = name_of(func)  # errors name the job by this

    def __call__(self, args: Iterable[Any]) -> T:
        return self.func(*args)
