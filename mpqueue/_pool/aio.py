"""The asyncio forms. Nothing here blocks the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from . import lifetime
from .ledger import Ledger
from .results import Reader, raisable
from .settings import Terms
from .wakeup import LOOK_AGAIN

T = TypeVar("T")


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


async def _until(ledger: Ledger, reached: Callable[[], bool]) -> None:
    progress = asyncio.Event()
    ledger.watchers.append(wake := _waker(progress))
    try:
        ledger.poke()
        while not reached():
            await _pause(progress, LOOK_AGAIN)
    finally:
        ledger.watchers.remove(wake)


async def run(ledger: Ledger, terms: Terms, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    job = ledger.prepare(fn, args, kwargs, terms, terms.id, None)
    limit = ledger.settings.max_pending
    loop = asyncio.get_running_loop()
    line = ledger.lines.get(loop)
    if (line and line.locked()) or not ledger.accept(job, limit):
        if not terms.block:
            raise ledger.full()
        # Tasks queue up for room, so that thousands of them do not all look for it.
        async with ledger.lines.setdefault(loop, asyncio.Lock()):
            await _until(ledger, lambda: ledger.accept(job, limit))
    ended = asyncio.Event()
    try:
        if ledger.inline:
            ledger.poke()
        with ledger.mutex:
            if job._status:
                ended.set()
            else:
                job._sinks += (_waker(ended),)
                ledger.attend(job)
        await ended.wait()
    except asyncio.CancelledError:
        job.kill()
        raise
    if job.cancelled():
        raise asyncio.CancelledError(f"{job._label()} was cancelled")
    if (error := job.exception()) is not None:
        raise raisable(error)
    return job.result()


async def leave(ledger: Ledger, error: BaseException | None) -> None:
    try:
        if isinstance(error, KeyboardInterrupt | asyncio.CancelledError):
            lifetime.begin_stop(ledger, ledger.settings.grace)
        else:
            if error is not None:
                lifetime.cancel_maps(ledger)
            with lifetime.draining(ledger):
                lifetime.begin_closing(ledger)
                await _until(ledger, lambda: lifetime.drain_step(ledger, 0.002))
            ledger.note_drain()
        await _until(ledger, ledger.is_closed)
    except (KeyboardInterrupt, asyncio.CancelledError):
        lifetime.begin_stop(ledger, ledger.settings.grace)
        raise
    ledger.await_closed(None)


class AsyncResults(Generic[T]):
    """The asynchronous iterator that `amap` returns."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._lists = reader.lists()
        self._values: deque[T] = deque()
        self._news = asyncio.Event()
        reader.start(0.002)

    def __aiter__(self) -> AsyncResults[T]:
        return self

    async def __anext__(self) -> T:
        reader = self._reader
        try:
            while not self._values:
                reader.map.wake = _waker(self._news)
                values = next(self._lists, _END)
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
        self._lists = iter(())
        self._values.clear()
        self._reader.close()

    def __del__(self) -> None:
        if self._reader.map.seen:
            self._reader.close()
        else:
            self._reader.map.abandon()


_END: list[Any] = []
