"""The calls that a pool and its `options(...)` views have in common."""

# The overloads are a table, one row to a line.
# ruff: noqa: E501

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import AsyncIterable, Callable, Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypedDict, TypeVar, overload

from .._engine.engine import Engine
from .._engine.future import Future
from .._engine.job import JobOptions
from .._engine.records import Failure
from .._policy.retry import ErrorTypes
from .results import MapOptions, Presenter, Results

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .aio import AsyncResults
    from .pipeline.description import Pipeline

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")

Input = Iterable[A] | AsyncIterable[A]
PathFor = Callable[[A], str | os.PathLike[str]]
Raise = Literal["raise"]
Return = Literal["return"]
No = Literal[False]
Yes = Literal[True]


class _Keywords(TypedDict, total=False):
    timeout: float | None
    chunksize: int | None
    buffersize: int | None
    ordered: bool
    progress: bool | str
    total: int | None
    checkpoint: str | os.PathLike[str] | None
    version: object
    outputs_count: bool


class Submitter(concurrent.futures.Executor):
    def __init__(self, engine: Engine, options: JobOptions | None = None) -> None:
        self._engine, self._options = engine, options or engine.options

    @property
    def _max_workers(self) -> int:
        """Dask and others read this of the standard executors."""
        return self._engine.settings.workers

    def options(
        self,
        *,
        id: Any = None,
        queue: str | None = None,
        time_limit: float | None = None,
        retries: int | None = None,
        retry_on: ErrorTypes | None = None,
        backoff: float | None = None,
        block: bool | None = None,
        memory: float | Callable[[Any], float] | None = None,
        max_running: int | None = None,
        seed: int | None = None,
    ) -> Options:
        """A view of the pool whose jobs have these options. With `map`, `id` is a function of the item, and `memory` may be."""
        given = {name: value for name, value in locals().items() if value is not None and name != "self"}
        return Options(self, self._engine, JobOptions(self._engine.settings, given, self._options))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run `fn(*args, **kwargs)` in a worker."""
        if not callable(fn) or self._options.per_item:
            self._refuse(fn)
        return self._engine.submit(fn, args, kwargs, self._options)

    async def arun(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `fn(*args, **kwargs)` in a worker, and return its result. Cancelling the task kills the job."""
        from . import aio

        if not callable(fn) or self._options.per_item:
            self._refuse(fn)
        return await aio.run(self._engine, self._options, fn, args, kwargs)  # type: ignore[no-any-return]

    def pipeline(self, source: Iterable[A], /) -> Pipeline[A, A]:
        """The start of a pipeline over these items. Add steps with its `map`, `filter` and `flat_map`."""
        from .pipeline.description import Pipeline

        return Pipeline(self, self._engine, self._options, source)

    def _refuse(self, fn: object) -> None:
        if callable(fn) and (name := self._options.per_item):
            got = self._options.given[name]
            raise TypeError(f"{name} can be a function only with map; for one job it is a value, got {got!r}")
        raise TypeError(f"fn must be a callable, got {fn!r}")

    # fmt: off
    @overload  # type: ignore[override]
    def map(self, fn: Callable[[A], T], items: Iterable[A], /, *, errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T]: ...
    @overload
    def map(self, fn: Callable[[A], T], items: Iterable[A], /, *, errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T | Failure]: ...
    @overload
    def map(self, fn: Callable[[A], T], items: Iterable[A], /, *, errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[A, T]]: ...
    @overload
    def map(self, fn: Callable[[A], T], items: Iterable[A], /, *, errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[A, T | Failure]]: ...
    @overload
    def map(self, fn: Callable[[A, B], T], a: Iterable[A], b: Iterable[B], /, *, errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T]: ...
    @overload
    def map(self, fn: Callable[[A, B], T], a: Iterable[A], b: Iterable[B], /, *, errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T | Failure]: ...
    @overload
    def map(self, fn: Callable[[A, B], T], a: Iterable[A], b: Iterable[B], /, *, errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[tuple[A, B], T]]: ...
    @overload
    def map(self, fn: Callable[[A, B], T], a: Iterable[A], b: Iterable[B], /, *, errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[tuple[A, B], T | Failure]]: ...
    @overload
    def map(self, fn: Callable[..., T], a: Iterable[Any], b: Iterable[Any], c: Iterable[Any], /, *more: Iterable[Any], errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T]: ...
    @overload
    def map(self, fn: Callable[..., T], a: Iterable[Any], b: Iterable[Any], c: Iterable[Any], /, *more: Iterable[Any], errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T | Failure]: ...
    @overload
    def map(self, fn: Callable[..., T], a: Iterable[Any], b: Iterable[Any], c: Iterable[Any], /, *more: Iterable[Any], errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[tuple[Any, ...], T]]: ...
    @overload
    def map(self, fn: Callable[..., T], a: Iterable[Any], b: Iterable[Any], c: Iterable[Any], /, *more: Iterable[Any], errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[tuple[Any, ...], T | Failure]]: ...
    @overload
    def map(self, fn: Callable[[A, Any], T], items: Iterable[A], /, *, output: PathFor[A], errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T]: ...
    @overload
    def map(self, fn: Callable[[A, Any], T], items: Iterable[A], /, *, output: PathFor[A], errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T | Failure]: ...
    @overload
    def map(self, fn: Callable[[A, Any], T], items: Iterable[A], /, *, output: PathFor[A], errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[A, T]]: ...
    @overload
    def map(self, fn: Callable[[A, Any], T], items: Iterable[A], /, *, output: PathFor[A], errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[A, T | Failure]]: ...
    @overload
    def map(self, fn: Callable[..., T], a: Iterable[Any], b: Iterable[Any], /, *more: Iterable[Any], output: PathFor[Any], errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T]: ...
    @overload
    def map(self, fn: Callable[..., T], a: Iterable[Any], b: Iterable[Any], /, *more: Iterable[Any], output: PathFor[Any], errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> Results[T | Failure]: ...
    @overload
    def map(self, fn: Callable[..., T], a: Iterable[Any], b: Iterable[Any], /, *more: Iterable[Any], output: PathFor[Any], errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[Any, T]]: ...
    @overload
    def map(self, fn: Callable[..., T], a: Iterable[Any], b: Iterable[Any], /, *more: Iterable[Any], output: PathFor[Any], errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> Results[tuple[Any, T | Failure]]: ...
    # fmt: on
    def map(
        self,
        fn: Callable[..., Any],
        /,
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        ordered: bool = True,
        errors: str = "raise",
        with_input: bool = False,
        progress: bool | str = False,
        total: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        version: object = None,
        output: PathFor[Any] | None = None,
        outputs_count: bool = True,
    ) -> Results[Any]:
        """`fn` of each item, streamed, in batches that size themselves.

        `errors="return"` yields a `Failure` for an item that fails, and `with_input` yields `(item, result)`.
        Results are kept in the file `checkpoint`, and a later run does only what is missing or out of date. A
        `version` stands in for the function's code and data in that decision, and `outputs_count=False`
        leaves the files that results name out of it.

        With `output`, a function from an item to a path, `fn(item, path)` writes a file that is whole or absent.
        """
        options = MapOptions(
            timeout,
            chunksize,
            buffersize,
            ordered,
            errors,
            with_input,
            progress,
            total,
            checkpoint,
            version,
            output,
            outputs_count,
        )
        return Results.of(Presenter(self._engine, self._options, fn, iterables, options))

    # fmt: off
    @overload
    def amap(self, fn: Callable[[A], T], items: Input[A], /, *, errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T]: ...
    @overload
    def amap(self, fn: Callable[[A], T], items: Input[A], /, *, errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T | Failure]: ...
    @overload
    def amap(self, fn: Callable[[A], T], items: Input[A], /, *, errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[A, T]]: ...
    @overload
    def amap(self, fn: Callable[[A], T], items: Input[A], /, *, errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[A, T | Failure]]: ...
    @overload
    def amap(self, fn: Callable[[A, B], T], a: Input[A], b: Input[B], /, *, errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T]: ...
    @overload
    def amap(self, fn: Callable[[A, B], T], a: Input[A], b: Input[B], /, *, errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T | Failure]: ...
    @overload
    def amap(self, fn: Callable[[A, B], T], a: Input[A], b: Input[B], /, *, errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[tuple[A, B], T]]: ...
    @overload
    def amap(self, fn: Callable[[A, B], T], a: Input[A], b: Input[B], /, *, errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[tuple[A, B], T | Failure]]: ...
    @overload
    def amap(self, fn: Callable[..., T], a: Input[Any], b: Input[Any], c: Input[Any], /, *more: Input[Any], errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T]: ...
    @overload
    def amap(self, fn: Callable[..., T], a: Input[Any], b: Input[Any], c: Input[Any], /, *more: Input[Any], errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T | Failure]: ...
    @overload
    def amap(self, fn: Callable[..., T], a: Input[Any], b: Input[Any], c: Input[Any], /, *more: Input[Any], errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[tuple[Any, ...], T]]: ...
    @overload
    def amap(self, fn: Callable[..., T], a: Input[Any], b: Input[Any], c: Input[Any], /, *more: Input[Any], errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[tuple[Any, ...], T | Failure]]: ...
    @overload
    def amap(self, fn: Callable[[A, Any], T], items: Input[A], /, *, output: PathFor[A], errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T]: ...
    @overload
    def amap(self, fn: Callable[[A, Any], T], items: Input[A], /, *, output: PathFor[A], errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T | Failure]: ...
    @overload
    def amap(self, fn: Callable[[A, Any], T], items: Input[A], /, *, output: PathFor[A], errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[A, T]]: ...
    @overload
    def amap(self, fn: Callable[[A, Any], T], items: Input[A], /, *, output: PathFor[A], errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[A, T | Failure]]: ...
    @overload
    def amap(self, fn: Callable[..., T], a: Input[Any], b: Input[Any], /, *more: Input[Any], output: PathFor[Any], errors: Raise = ..., with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T]: ...
    @overload
    def amap(self, fn: Callable[..., T], a: Input[Any], b: Input[Any], /, *more: Input[Any], output: PathFor[Any], errors: Return, with_input: No = ..., **options: Unpack[_Keywords]) -> AsyncResults[T | Failure]: ...
    @overload
    def amap(self, fn: Callable[..., T], a: Input[Any], b: Input[Any], /, *more: Input[Any], output: PathFor[Any], errors: Raise = ..., with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[Any, T]]: ...
    @overload
    def amap(self, fn: Callable[..., T], a: Input[Any], b: Input[Any], /, *more: Input[Any], output: PathFor[Any], errors: Return, with_input: Yes, **options: Unpack[_Keywords]) -> AsyncResults[tuple[Any, T | Failure]]: ...
    # fmt: on
    def amap(self, fn: Callable[..., Any], /, *iterables: Input[Any], **options: Any) -> AsyncResults[Any]:
        """`map` for `async for`. Cancelling the task that waits for a result kills the running items."""
        from . import aio

        return aio.amap(self._engine, self._options, fn, iterables, MapOptions(**options))


class Options(Submitter):
    """A view of a pool. `shutdown`, or leaving its `with` block, deals with its own jobs, and leaves the pool open."""

    def __init__(self, pool: Submitter, engine: Engine, options: JobOptions) -> None:
        super().__init__(engine, options)
        self._pool = pool  # which would begin to close if it were dropped

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._engine.cancel_view(self._options)
        if wait and self._engine.may_await_closing():
            self._engine.drain(None, self._options)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        interrupted = isinstance(error, KeyboardInterrupt)
        if error is not None:
            self._engine.cancel_maps(self._options)
        self.shutdown(wait=not interrupted, cancel_futures=interrupted)
