"""`Pool`: checks its settings, and hands each call to the engine."""

from __future__ import annotations

import inspect
import os
import signal
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace, TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from .._engine.engine import Engine
from .._engine.lifecycle import State
from .._engine.process_engine import ProcessEngine
from .._engine.records import Stats, WorkerInfo
from .._engine.settings import Settings
from .._policy import checks
from .._policy.breaker import CircuitBreaker
from .._policy.middleware import Middleware
from .._policy.redaction import Redact
from ..events import Listener
from ..validators import Validator
from .submitter import Submitter

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from numpy.typing import DTypeLike, NDArray

Self = TypeVar("Self", bound="Pool")
Shared = TypeVar("Shared")


class Pool(Submitter):
    """Runs functions in worker processes; a `concurrent.futures.Executor`. Leaving its `with` block drains it.

    The first four parameters and `max_tasks_per_child` are those of `ProcessPoolExecutor`. See docs/pool.md.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        name: str | None = None,
        slots: int = 1024,
        max_pending: int | None = None,
        dedup: Literal["active", "waiting"] = "active",
        max_tasks_per_child: int | None = None,
        max_memory: int | None = None,
        memory_budget: float | None = None,
        keep_memory: bool = True,
        threads_per_worker: int | None = None,
        grace: float = 60,
        queues: Mapping[str, int] | None = None,
        middleware: Middleware | Sequence[Middleware] | None = None,
        validators: Validator | Sequence[Validator] | None = None,
        breaker: CircuitBreaker | None = None,
        on_event: Listener | Sequence[Listener] | None = None,
        redact: Redact = True,
        trace: str | os.PathLike[str] | None = None,
        follow: bool = True,
        inline: bool = False,
    ) -> None:
        super().__init__(_open(SimpleNamespace(**locals())))
        self.name = self._engine.settings.name
        weakref.finalize(self, self._engine.advance, State.DRAINING).atexit = False

    def __repr__(self) -> str:
        return f"<mpqueue.Pool {self.name!r} with {self._max_workers} workers>"

    def __reduce__(self) -> Any:
        raise TypeError("a Pool cannot be pickled; a job that needs one makes its own")

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._engine.leave(error)

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        from . import aio

        await aio.leave(self._engine, error)

    @overload
    def share(self, *, shape: int | Sequence[int], dtype: DTypeLike | None = None) -> NDArray[Any]: ...
    @overload
    def share(self, array: list[Any] | complex, *, dtype: DTypeLike | None = None) -> NDArray[Any]: ...
    @overload
    def share(self, array: Shared) -> Shared: ...
    @overload
    def share(self, array: object, *, dtype: DTypeLike | None) -> Any: ...
    def share(self, array: Any = None, *, shape: Any = None, dtype: Any = None) -> Any:
        """A copy of an array or any other object, with its arrays in shared memory; or an array of zeros.

        The copy has the same type, except that lists and numbers become NumPy arrays. Its arrays, and any views of
        them, reach jobs with no copy, and what they write there is seen by all.
        """
        self._engine.lifecycle.refuse_if_closed()
        return self._engine.caller_state.share(array, shape, dtype)

    def start(self) -> None:
        """Start the workers now, and not at the first job. They get the program's state as it is at this call."""
        self._engine.lifecycle.refuse_if_closed()
        self._engine.start()

    def restart(self) -> None:
        """Drain the pool, and give it new workers, which get the program's state as it is then."""
        self._engine.restart()

    def drain(self, timeout: float | None = None) -> None:
        """Wait until all accepted jobs have ended, or raise `TimeoutError`. The pool stays open."""
        self._engine.drain(None if timeout is None else checks.seconds("timeout", timeout))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more jobs, and close once those that were accepted have ended."""
        self._engine.shutdown(wait=wait, cancel=cancel_futures)

    def stop(self, grace: float | None = None) -> None:
        """Cancel what waits, interrupt what runs, give critical sections `grace` seconds, and close."""
        self._engine.stop(self._engine.settings.grace if grace is None else checks.seconds("grace", grace))

    def terminate_workers(self) -> None:
        """Cancel what waits, end each worker by SIGTERM, and close without waiting."""
        self._engine.end_workers(signal.SIGTERM)

    def kill_workers(self) -> None:
        """Cancel what waits, end each worker by SIGKILL, and close without waiting."""
        self._engine.end_workers(signal.SIGKILL)

    def stats(self) -> Stats:
        return self._engine.stats()

    def workers(self) -> list[WorkerInfo]:
        return self._engine.workers()

    def stack(self, index: int) -> str:
        """The job that this worker is running, and its Python stack now. It is empty if the worker is idle."""
        return self._engine.stack(checked_index(index, self._engine.settings))


class ProcessPoolExecutor(Pool):
    """A `Pool` that does not follow. As with the standard class, jobs see the program as it was at the start."""

    if not TYPE_CHECKING:

        def __init__(self, *args, follow=False, **kwargs):
            super().__init__(*args, follow=follow, **kwargs)


def checked_index(index: int, settings: Settings) -> int:
    if checks.count("index", index, least=0) >= settings.workers:
        raise ValueError(f"index must be that of a worker, from 0 to {settings.workers - 1}, got {index!r}")
    return index


def settings_of(*args: Any, **kwargs: Any) -> Settings:
    """What a `Pool` with these arguments would have. Its signature is the one list of settings and their defaults."""
    return Settings.checked(_bind(args, kwargs))


def open_engine(*args: Any, **kwargs: Any) -> Engine:
    """The engine of a `Pool` with these arguments."""
    return _open(_bind(args, kwargs))


def _bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> SimpleNamespace:
    (bound := inspect.signature(Pool.__init__).bind(None, *args, **kwargs)).apply_defaults()
    return SimpleNamespace(**bound.arguments)


def _open(given: SimpleNamespace) -> Engine:
    if not given.inline:
        return ProcessEngine(Settings.checked(given))
    from .._engine.inline import InlineEngine

    return InlineEngine(Settings.checked(given))
