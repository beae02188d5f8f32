"""`Pool`: checks its settings, and hands each call to the part that does the work."""

from __future__ import annotations

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from .._policy import checks
from .._policy.breaker import CircuitBreaker, check_breaker
from .._policy.middleware import Middleware
from .._policy.redaction import Redact, redactor
from .._policy.weights import check_queues
from .._worker.plan import Setup
from ..events import Listener
from ..validators import Validator
from . import lifetime, monitor
from .cpus import usable_cpus
from .records import Stats, WorkerInfo
from .settings import MOST_SLOTS, MOST_WORKERS, Settings, Terms, bounded
from .submitter import Submitter

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from numpy.typing import ArrayLike, DTypeLike, NDArray

Self = TypeVar("Self", bound="Pool")

_numbers = itertools.count(1)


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
        threads_per_worker: int | None = None,
        grace: float = 60,
        queues: Mapping[str, int] | None = None,
        middleware: Middleware | Sequence[Middleware] | None = None,
        validators: Validator | Sequence[Validator] | None = None,
        breaker: CircuitBreaker | None = None,
        on_event: Listener | Sequence[Listener] | None = None,
        redact: Redact = True,
        trace: str | os.PathLike[str] | None = None,
        inline: bool = False,
    ) -> None:
        if mp_context is not None and not hasattr(mp_context, "get_start_method"):
            raise TypeError(f"mp_context must come from multiprocessing.get_context(), got {mp_context!r}")
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise ValueError(f"name must be a string that is not blank, got {name!r}")
        if not isinstance(initargs, Iterable):
            raise TypeError(f"initargs must be a tuple, got {initargs!r}")
        if trace is not None and not isinstance(trace, str | os.PathLike):
            raise TypeError(f"trace must be a path, got {trace!r}")
        cpus = usable_cpus()
        settings = Settings(
            name=name or f"pool-{next(_numbers)}",
            workers=cpus if max_workers is None else bounded("max_workers", max_workers, MOST_WORKERS),
            cpus=cpus,
            start_method=None if mp_context is None else mp_context.get_start_method(),
            setup=Setup(
                None if initializer is None else checks.function("initializer", initializer),
                tuple(initargs),
                checks.functions("middleware", middleware),
            ),
            slots=bounded("slots", slots, MOST_SLOTS),
            max_pending=_count_or_none("max_pending", max_pending),
            dedup=checks.choice("dedup", dedup, ("active", "waiting")),
            max_tasks=_count_or_none("max_tasks_per_child", max_tasks_per_child),
            max_memory=_count_or_none("max_memory", max_memory),
            threads=_count_or_none("threads_per_worker", threads_per_worker),
            grace=checks.seconds("grace", grace),
            queues=check_queues(queues),
            validators=checks.functions("validators", validators),
            breaker=check_breaker(breaker),
            listeners=checks.functions("on_event", on_event),
            redact=redactor(redact),
            shows_ids=redact is False,
        )
        self.name = settings.name
        with contextlib.nullcontext() if inline else lifetime.signals_held():
            self._start(settings, trace, inline)

    def _start(self, settings: Settings, trace: str | os.PathLike[str] | None, inline: bool) -> None:
        timeline = None
        if trace is not None:
            from .trace import Trace

            timeline = Trace(trace, settings.name)
            settings = settings._replace(listeners=(*settings.listeners, timeline))
        self._terms = Terms(settings, {})
        if inline:
            from .inline import InlineLedger

            self._ledger = InlineLedger(settings)
        else:
            self._ledger = monitor.open_pool(settings)
        lifetime.register(self._ledger)
        if timeline:
            self._ledger.on_close.append(timeline.close)
        weakref.finalize(self, lifetime.begin_closing, self._ledger).atexit = False

    def __repr__(self) -> str:
        return f"<mpqueue.Pool {self.name!r} with {self._max_workers} workers>"

    def __reduce__(self) -> Any:
        raise TypeError("a Pool cannot be pickled; a job that needs one makes its own")

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        lifetime.leave(self._ledger, error)

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        from . import aio

        await aio.leave(self._ledger, error)

    def share(
        self,
        array: ArrayLike | None = None,
        *,
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
    ) -> NDArray[Any]:
        """A NumPy array in shared memory: a copy of `array`, or zeros.

        It, and any view of it, reaches this pool's jobs with no copy, and what they write is seen by all.
        """
        self._ledger.refuse_when_closed()
        return self._ledger.codec.share(array, shape, dtype)  # type: ignore[no-any-return]

    def start(self) -> None:
        """Start the workers now, and not at the first job. They get the program's state as it is at this call."""
        self._ledger.refuse_when_closed()
        self._ledger.start(None)

    def drain(self, timeout: float | None = None) -> None:
        """Wait until all accepted jobs have ended, or raise `TimeoutError`. The pool stays open."""
        lifetime.drain(self._ledger, None if timeout is None else checks.seconds("timeout", timeout))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more jobs, and close once those that were accepted have ended."""
        lifetime.shutdown(self._ledger, wait=wait, cancel=cancel_futures)

    def stop(self, grace: float | None = None) -> None:
        """Cancel what waits, interrupt what runs, give critical sections `grace` seconds, and close."""
        lifetime.stop(
            self._ledger, self._ledger.settings.grace if grace is None else checks.seconds("grace", grace)
        )

    def stats(self) -> Stats:
        return self._ledger.stats()

    def workers(self) -> list[WorkerInfo]:
        return self._ledger.workers()


def _count_or_none(name: str, value: int | None) -> int | None:
    return None if value is None else checks.count(name, value)
