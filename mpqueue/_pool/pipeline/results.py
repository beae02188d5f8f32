"""What a run gives its reader."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from ..._codec.exceptions import add_note
from ..._engine.records import Failure, StepStats
from ..._policy.brief import brief
from ..results import Chainable, raisable
from .run import Run

T = TypeVar("T")


class PipelineResults(Iterator[T], Chainable):
    """The iterator that `Pipeline.run` returns."""

    def __init__(self, pool: object, run: Run, max_failures: int | None) -> None:
        self._pool, self._run, self._seen = pool, run, False
        self._values = _presented(run, max_failures)

    def __next__(self) -> T:
        self._seen = True
        return next(self._values)  # type: ignore[no-any-return]

    def steps(self) -> list[StepStats]:
        """What each step has done so far."""
        return self._run.steps()

    def close(self) -> None:
        """End the run."""
        self._seen = True
        self._run.close()
        if not self._values.gi_running:  # type: ignore[attr-defined]  # else its reader finds the run cancelled
            self._values.close()

    def __del__(self) -> None:
        if not self._seen:  # One that was read is closed by its generator's end.
            self._run.abandon()


def _presented(run: Run, max_failures: int | None) -> Generator[Any, None, None]:
    failures, items = 0, run.items()
    try:
        for item in items:
            values: list[Any] = [value for _, value in reversed(item.results)]
            item.results = []
            if item.failure:
                _, step, error = item.failure
                if max_failures is not None and (failures := failures + 1) > max_failures:
                    more = f", which is one failure more than max_failures={max_failures}" * bool(
                        max_failures
                    )
                    raise noted(error, step, item.index, item.source, more)
                values = [Failure(item.index, item.source, raisable(error), step)]
            while values:
                yield (item.source, values.pop()) if run.options.with_input else values.pop()
    finally:
        items.close()


def noted(error: BaseException, step: str | None, index: int, source: Any, more: str = "") -> BaseException:
    add_note(
        error := raisable(error),
        f"raised in step {step!r} by item {index} of a pipeline{more}: {brief(source)}",
    )
    return error
