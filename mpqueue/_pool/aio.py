"""The asyncio forms. Nothing here blocks the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._engine.engine import Engine
from .._engine.job import Job, JobOptions
from .._engine.lifecycle import State
from .._engine.maps.map import Map
from .._engine.maps.source import PushedSource, Source
from .._engine.wakeup import LOOK_AGAIN
from .results import Chainable, Counted, MapOptions, Presenter, raisable

T = TypeVar("T")

_lines: weakref.WeakKeyDictionary[Engine, weakref.WeakKeyDictionary[Any, asyncio.Lock]] = (
    weakref.WeakKeyDictionary()
)
"""For each pool and event loop, the lock at which tasks queue up for room, so that thousands do not all look for it."""
_handing_over: set[asyncio.Task[None]] = set()
"""An event loop keeps only weak references to its tasks."""


def _waker(event: asyncio.Event) -> Callable[[object], None]:
    loop = asyncio.get_running_loop()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(event.set)

    return wake


async def _pause(event: asyncio.Event, seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
        event.clear()


async def _until(engine: Engine, reached: Callable[[], bool]) -> None:
    progress = asyncio.Event()
    engine.watchers.append(wake := _waker(progress))
    try:
        engine.wake()
        while not reached():
            await _pause(progress, LOOK_AGAIN)
    finally:
        engine.watchers.remove(wake)


async def run(
    engine: Engine, options: JobOptions, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    offered: list[tuple[Job, Callable[[], bool]]] = []
    future = engine.submit(fn, args, kwargs, options, offer=lambda *offer: offered.append(offer))
    [(job, add)] = offered
    line = _lines.setdefault(engine, weakref.WeakKeyDictionary()).get(loop := asyncio.get_running_loop())
    if (line and line.locked()) or not add():
        if not options.block:
            raise engine.channel.full()
        async with _lines[engine].setdefault(loop, asyncio.Lock()):
            await _until(engine, add)
    try:
        _work_off(engine)
        if engine.on_end(job, _waker(ended := asyncio.Event())):
            await ended.wait()
    except asyncio.CancelledError:
        future.kill()
        raise
    if future.cancelled():
        raise asyncio.CancelledError(f"{job.label} was cancelled")
    if (error := future.exception()) is not None:
        raise raisable(error)
    return future.result()


async def leave(engine: Engine, error: BaseException | None) -> None:
    try:
        if isinstance(error, KeyboardInterrupt | asyncio.CancelledError):
            engine.advance(State.STOPPING, engine.settings.grace)
        else:
            if error is not None:
                engine.cancel_maps()
            with engine.draining() as step:
                engine.advance(State.DRAINING)
                await _until(engine, lambda: step(0.002) or _work_off(engine))
        await _until(engine, lambda: engine.closed or _work_off(engine))
    except (KeyboardInterrupt, asyncio.CancelledError):
        engine.advance(State.STOPPING, engine.settings.grace)
        raise
    engine.await_closed(None)


def _work_off(engine: Engine) -> bool:
    """An inline pool has no thread that would."""
    while engine.work_here():
        pass
    return False


def amap(
    engine: Engine, job: JobOptions, fn: Any, iterables: tuple[Any, ...], options: MapOptions
) -> AsyncResults[Any]:
    awaited = any(hasattr(each, "__aiter__") and not hasattr(each, "__iter__") for each in iterables)
    loop = asyncio.get_running_loop() if awaited else None
    reader = Presenter(engine, job, fn, iterables, options, PushedSource if awaited else Source)
    reader.map.source.loop_thread = threading.get_ident() if loop else None
    reader.start(0.002)
    task = loop.create_task(_hand_over(iterables, reader.map)) if loop else None
    if task:
        _handing_over.add(task)
        task.add_done_callback(_handing_over.discard)
    return (AsyncResults if reader.total is None else _SizedAsyncResults)(reader, task)


async def _hand_over(iterables: tuple[Any, ...], map: Map) -> None:
    """Asks for an item only once the last has been captured, since a generator may fill the same buffer again."""
    source = map.source
    assert isinstance(source, PushedSource)
    source.on_read = _waker(read := asyncio.Event())
    try:
        iterators = [aiter(one) if hasattr(one, "__aiter__") else _awaitable(one) for one in iterables]
        while not map.cancelled:
            args = tuple([await anext(iterator) for iterator in iterators])
            source.handed.append(args if source.star else args[0])
            map.feed(0)
            while source.handed and not map.cancelled:
                await _pause(read, LOOK_AGAIN)
                map.feed(0)
            await asyncio.sleep(0)  # other tasks get their turn even when the input never waits
    except Exception as error:
        source.end(None if isinstance(error, StopAsyncIteration) else error)
        map.feed(0)
    except BaseException:
        map.cancel()
        raise


async def _awaitable(iterable: Iterable[Any]) -> AsyncIterator[Any]:
    for item in iterable:
        yield item


class AsyncResults(Chainable, Generic[T]):
    """The asynchronous iterator that `amap` returns."""

    def __init__(self, reader: Presenter, input_task: asyncio.Task[None] | None) -> None:
        self._reader, self._input_task = reader, input_task
        self._parts = reader.parts()
        self._values: deque[T] = deque()
        self._news = asyncio.Event()

    if TYPE_CHECKING:

        def __len__(self) -> int:
            """How many results there are in all. Raises `TypeError` if that is not known."""

    def __aiter__(self) -> AsyncResults[T]:
        return self

    async def __anext__(self) -> T:
        reader = self._reader
        try:
            while not self._values:
                reader.map.wake_reader = _waker(self._news)
                values = next(self._parts, _END)
                if values is _END:
                    raise StopAsyncIteration
                if values is None:
                    await _pause(self._news, max(0, min(LOOK_AGAIN, reader.deadline - time.monotonic())))
                else:
                    self._values.extend(values)
                    await asyncio.sleep(0)  # other tasks get their turn even when results never run out
        except BaseException as error:
            reader.map.killing = isinstance(error, asyncio.CancelledError)
            await self.aclose()
            raise
        return self._values.popleft()

    async def aclose(self) -> None:
        """Cancel the items that have not started."""
        self._parts = iter(())
        self._values.clear()
        self._close()

    def _close(self) -> None:
        self._reader.close()
        if self._input_task:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                self._input_task.get_loop().call_soon_threadsafe(self._input_task.cancel)

    def __del__(self) -> None:
        if self._reader.map.seen:
            self._close()
        else:
            self._reader.abandon()


class _SizedAsyncResults(Counted, AsyncResults[T]):
    pass


_END: Iterator[Any] = iter(())
