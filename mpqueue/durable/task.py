"""A function that a `JobQueue` knows by name."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar, overload

from .._policy import checks
from .client import QueueView
from .consumer import Consumer
from .job import Job

if TYPE_CHECKING:
    from .._engine.records import Failure

P = ParamSpec("P")
R = TypeVar("R")


class TaskView(Generic[P, R]):
    """Pushes jobs of one task. It is what `Task.options` returns."""

    def __init__(self, name: str, view: QueueView) -> None:
        self.name = name
        self._view = view

    def push(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        return self._view.push(self.name, *args, **kwargs)

    def push_many(self, arg_tuples: Iterable[Sequence[Any]]) -> list[Job[R]]:
        return self._view.push_many(self.name, arg_tuples)


class Task(TaskView[P, R]):
    """Calling it runs the function here and now; `push` stores a job for a runner."""

    def __init__(self, consumer: Consumer, name: str, fn: Callable[P, R]) -> None:
        functools.update_wrapper(self, fn, updated=())
        super().__init__(name, QueueView(consumer.client))
        self.fn = fn
        self._consumer = consumer

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def __reduce__(self) -> str | tuple[object, ...]:
        # The decorator took the function's place in its module, so a worker finds the task there by import.
        name = getattr(self, "__qualname__", "")
        if self.__module__ != "__main__" and getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return object.__new__, (Task,), self.__dict__

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    def options(
        self, *, id: str | int | None = None, queue: str | None = None, delay: float = 0
    ) -> TaskView[P, R]:
        return TaskView(self.name, QueueView(self._consumer.client, id, queue, delay))

    @overload
    def map(
        self,
        *iterables: Iterable[Any],
        errors: Literal["raise"] = ...,
        fresh: bool = ...,
        version: object = ...,
        outputs_count: bool = ...,
        progress: bool = ...,
        max_workers: int | None = ...,
    ) -> Generator[R, None, None]: ...

    @overload
    def map(
        self,
        *iterables: Iterable[Any],
        errors: Literal["return"],
        fresh: bool = ...,
        version: object = ...,
        outputs_count: bool = ...,
        progress: bool = ...,
        max_workers: int | None = ...,
    ) -> Generator[R | Failure, None, None]: ...

    def map(
        self,
        *iterables: Iterable[Any],
        errors: str = "raise",
        fresh: bool = False,
        version: object = None,
        outputs_count: bool = True,
        progress: bool = False,
        max_workers: int | None = None,
    ) -> Generator[Any, None, None]:
        """Store a job for each item, then run them while the results are read, in order.

        Results that an earlier run stored are reused if they are up to date, unless `fresh`. A `version`
        stands in for the task's code and data in that decision, and `outputs_count=False` leaves the files that
        results name out of it. An item that fails for good raises `JobFailed`, or yields a `Failure` with
        `errors="return"`.
        """
        from .task_map import TaskMap  # loads the pool, which a process that only pushes never needs

        if not iterables:
            raise TypeError("map() needs at least one iterable")
        checks.choice("errors", errors, ("raise", "return"))
        if max_workers is not None:
            checks.count("max_workers", max_workers)
        batch = TaskMap(self._consumer, self.name, self.fn, zip(*iterables, strict=False), version)
        results = batch.results(fresh, outputs_count, errors == "return", progress, max_workers)
        next(results)  # This pushes the jobs and starts the workers, which end when it is closed or dropped.
        return results
