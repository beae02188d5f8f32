"""Runs in a worker: from a stored job to the call of its handler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from .._policy.middleware import Middleware, call_through
from .._worker.context import current_job
from ..validators import JobInfo
from .payload import Unfit, decode_call, encode

Call = Callable[[JobInfo], Any]

_calls: Mapping[str, Call] = {}


class UnfitResult(Exception):
    """A task returned what cannot be stored. Another attempt would only repeat its side effects."""


def install(
    calls: Mapping[str, Call],
    prepare: Callable[[], object] | None,
    initializer: Callable[..., object] | None,
    *initargs: Any,
) -> None:
    """Keep the handlers in the worker, so that a job need only name its own. The user's initializer is last."""
    global _calls
    _calls = calls
    if prepare is not None:
        prepare()
    if initializer is not None:
        initializer(*initargs)


def execute(payload: str, call: Call | None) -> tuple[Any, float]:
    """Return the handler's value and the seconds it took. `call` replaces the installed handler."""
    start, job = perf_counter(), current_job()
    assert job
    args, kwargs = decode_call(payload)
    handler = _calls[job.name] if call is None else call
    value = handler(JobInfo(job.id, job.name, job.queue, job.attempt, args, kwargs, len(payload)))
    return value, perf_counter() - start


def call_task(middleware: Sequence[Middleware], task: Callable[..., Any], job: JobInfo) -> tuple[Any, str]:
    """Return the task's result, and its JSON."""
    result = call_through(middleware, job, task) if middleware else task(*job.args, **job.kwargs)
    try:
        return result, encode(result)
    except Unfit as unfit:
        raise UnfitResult(str(unfit.error(f"the result of {job.name}"))) from None
