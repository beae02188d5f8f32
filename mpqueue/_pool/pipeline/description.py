"""`Pipeline`, which describes the steps and checks their settings."""

# The overloads are a table, one row to a line.
# ruff: noqa: E501

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, overload

from ..._codec.naming import name_of
from ..._engine.engine import Engine
from ..._engine.job import JobOptions
from ..._engine.records import Failure
from ..._policy import checks
from ..._policy.retry import ErrorTypes, Retry
from ..results import MapOptions, check_map
from .folding import groups_of, totals_of, values_of
from .results import PipelineResults
from .run import Run, frozen
from .stages import Step
from .steps import Kind

if TYPE_CHECKING:
    from typing_extensions import Unpack

S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")
PathFor = Callable[[S], str | os.PathLike[str]]

_NOTHING: Any = object()


class _StepOptions(TypedDict, total=False):
    name: str | None
    threads: int | None
    id: Callable[[Any], Any] | None
    queue: str | None
    time_limit: float | None
    retries: int | None
    retry_on: ErrorTypes | None
    backoff: float | None
    block: bool | None
    memory: float | Callable[[Any], float] | None
    max_running: int | None
    seed: int | None


class _RunOptions(TypedDict, total=False):
    ordered: bool
    progress: bool | str
    total: int | None
    timeout: float | None
    checkpoint: str | os.PathLike[str] | None
    version: object
    max_failures: int | None
    read_ahead: bool


class Pipeline(Generic[S, T]):
    """Steps that turn source items of type `S` into values of type `T`. Each call gives a new pipeline.

    See docs/pipelines.md.
    """

    def __init__(
        self, pool: object, engine: Engine, view: JobOptions, source: Iterable[S], steps: Sequence[Step] = ()
    ):
        if not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise TypeError(f"a pipeline's source must be iterable, got {type(source).__name__!r}")
        self._pool = pool  # which would begin to close if it were dropped
        self._engine, self._view, self._source, self._steps = engine, view, source, steps

    # fmt: off
    @overload
    def map(self, fn: Callable[[T], U], /, *, batch: None = ..., **options: Unpack[_StepOptions]) -> Pipeline[S, U]: ...
    @overload
    def map(self, fn: Callable[[list[T]], Iterable[U]], /, *, batch: int, **options: Unpack[_StepOptions]) -> Pipeline[S, U]: ...
    @overload
    def map(self, fn: Callable[[T, Any], U], /, *, output: PathFor[S], **options: Unpack[_StepOptions]) -> Pipeline[S, U]: ...
    # fmt: on
    def map(self, fn: Callable[..., Any], /, **options: Any) -> Pipeline[S, Any]:
        """A step that gives `fn(value)`. It takes `name`, `threads`, `batch`, `output` and the job options."""
        return self._with("map", fn, options)

    # fmt: off
    @overload
    def filter(self, fn: Callable[[T], object], /, *, batch: None = ..., **options: Unpack[_StepOptions]) -> Pipeline[S, T]: ...
    @overload
    def filter(self, fn: Callable[[list[T]], Iterable[object]], /, *, batch: int, **options: Unpack[_StepOptions]) -> Pipeline[S, T]: ...
    # fmt: on
    def filter(self, fn: Callable[..., Any], /, **options: Any) -> Pipeline[S, T]:
        """A step that keeps the values for which `fn` gives something true."""
        return self._with("filter", fn, options)

    # fmt: off
    @overload
    def flat_map(self, fn: Callable[[T], Iterable[U]], /, *, batch: None = ..., **options: Unpack[_StepOptions]) -> Pipeline[S, U]: ...
    @overload
    def flat_map(self, fn: Callable[[list[T]], Iterable[Iterable[U]]], /, *, batch: int, **options: Unpack[_StepOptions]) -> Pipeline[S, U]: ...
    @overload
    def flat_map(self, fn: Callable[[T, Any], Iterable[U]], /, *, output: PathFor[S], **options: Unpack[_StepOptions]) -> Pipeline[S, U]: ...
    # fmt: on
    def flat_map(self, fn: Callable[..., Any], /, **options: Any) -> Pipeline[S, Any]:
        """A step that gives each value in `fn(value)`."""
        return self._with("flat_map", fn, options)

    # fmt: off
    @overload
    def run(self, *, errors: Literal["raise"] = ..., with_input: Literal[False] = ..., **options: Unpack[_RunOptions]) -> PipelineResults[T]: ...
    @overload
    def run(self, *, errors: Literal["return"], with_input: Literal[False] = ..., **options: Unpack[_RunOptions]) -> PipelineResults[T | Failure]: ...
    @overload
    def run(self, *, errors: Literal["raise"] = ..., with_input: Literal[True], **options: Unpack[_RunOptions]) -> PipelineResults[tuple[S, T]]: ...
    @overload
    def run(self, *, errors: Literal["return"], with_input: Literal[True], **options: Unpack[_RunOptions]) -> PipelineResults[tuple[S, T | Failure]]: ...
    # fmt: on
    def run(
        self, *, max_failures: int | None = None, read_ahead: bool = True, **options: Any
    ) -> PipelineResults[Any]:
        """Start the steps, and return an iterator of what the nested loops would yield.

        The keywords are those of `map`, with the source item for its item. Past `max_failures`, a failure is raised.
        With `read_ahead=False`, the source is read by the thread that reads the results.
        """
        _refuse_others("run()", options, ["errors", "with_input", *_RunOptions.__annotations__])
        given = MapOptions(**options)
        if max_failures is not None:
            checks.count("max_failures", max_failures, least=0)
            if given.errors != "return":
                raise ValueError(
                    "max_failures limits the failures that are yielded, so it needs errors='return'"
                )
        checks.flag("read_ahead", read_ahead)
        check_map(self._view, id, (), given)
        with frozen(self._engine, self._steps) as within:
            run = Run(self._engine, self._view, self._source, self._steps, given, within)
        run.start(read_ahead=read_ahead)
        return PipelineResults(self._pool, run, max_failures if given.errors == "return" else 0)

    def __iter__(self) -> PipelineResults[T]:
        return self.run()

    def reduce(
        self,
        combine: Callable[[T, T], T],
        /,
        initial: T = _NOTHING,
        *,
        progress: bool | str = False,
        total: int | None = None,
        timeout: float | None = None,
        read_ahead: bool = True,
    ) -> T:
        """Fold all values into one. `combine` must be associative, and may edit its first argument.

        Workers fold groups of neighbouring values, together with the plain steps at the end. Any steps before those
        are a run of their own, whose results are grouped.
        """
        steps, source = self._with("reduce", combine, {})._steps, self._source  # noqa: SLF001
        if total is None and isinstance(source, Sized):
            total = len(source)
        options = MapOptions(timeout=timeout, progress=progress, total=total)
        checks.flag("read_ahead", read_ahead)
        check_map(self._view, combine, (), options)
        first = [] if initial is _NOTHING else [copy.deepcopy(initial)]
        cut = max(
            [at + 1 for at, step in enumerate(steps[:-1]) if step.alone or self._view.seed is not None],
            default=0,
        )
        runs: list[Run] = []
        try:
            groups = groups_of(
                self._engine.caller_state.key, values_of(runs) if cut else source, from_items=bool(cut)
            )
            with frozen(self._engine, steps) as within:
                if cut:
                    runs.append(Run(self._engine, self._view, source, steps[:cut], options, within))
                    options = options._replace(progress=False)
                runs.append(Run(self._engine, self._view, groups, steps[cut:], options, within))
            for run in runs:
                run.start(read_ahead=read_ahead and not (cut and run is runs[-1]))
            folded = itertools.chain(first, totals_of(runs[-1].items()))
            if (start := next(folded, _NOTHING)) is _NOTHING:
                raise TypeError("reduce() of a pipeline that has no values needs initial=")
            return functools.reduce(combine, folded, start)
        finally:
            for run in runs:
                run.close()

    def _with(self, kind: Kind, fn: Any, options: dict[str, Any]) -> Pipeline[S, Any]:
        checks.function("combine" if kind == "reduce" else "fn", fn)
        if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(
                f"a step cannot be async, got {name_of(fn)!r}; to wait, give a plain function threads="
            )
        _refuse_others(f"{kind}()", options, ["batch", "output", *_StepOptions.__annotations__])
        given = {key: value for key, value in options.items() if value is not None}
        name, is_alone = given.pop("name", name_of(fn).rpartition("<locals>.")[2]), bool(given)
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"name must be a string that is not blank, got {name!r}")
        threads, batch = (
            checks.count(key, given.pop(key)) if key in given else None for key in ("threads", "batch")
        )
        output = given.pop("output", None)
        if threads and (refused := sorted(given.keys() - Retry._fields)):
            raise ValueError(f"a step on threads cannot have {refused[0]}, which only workers keep to")
        if self._steps and self._steps[-1].output:
            raise ValueError(f"only the last step can have an output, and {self._steps[-1].name!r} has one")
        if output and (batch or kind == "filter" or any(step.kind == "flat_map" for step in self._steps)):
            raise ValueError(
                "an output is one source item's, so it cannot be that of a filter or a batch, or follow a flat_map"
            )
        job = JobOptions(self._engine.settings, given, self._view)
        check_map(job, fn, (), MapOptions(output=output))
        step = Step(kind, fn, name, job, threads, batch, output, is_alone)
        return Pipeline(self._pool, self._engine, self._view, self._source, (*self._steps, step))


def _refuse_others(call: str, options: Iterable[str], known: Sequence[str]) -> None:
    for key in options:
        if key not in known:
            raise TypeError(f"{call} got an unexpected keyword argument {key!r}; it takes {', '.join(known)}")
