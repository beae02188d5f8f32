"""Runs in a worker: from a stored job to the call of its handler."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from ..._policy.middleware import Middleware, call_through
from ..._resume.stamps import stamps_of_job, texts_in, working_folder
from ..._worker.context import current_job
from ...validators import JobInfo
from ..payload import Unfit, decode_call, encode

Call = Callable[[JobInfo], Any]

_DIGEST = re.compile(":[0-9a-f]{32}")
"""Follows the task's name in the ID of a map's item."""

_calls: Mapping[str, Call] = {}


class UnfitResult(Exception):
    """A task returned what cannot be stored. Another attempt would only repeat its side effects."""


def install(
    calls: Mapping[str, Call],
    prepare: Callable[[], object] | None,
    initializer: Callable[..., object] | None,
    *initargs: object,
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


def call_task(
    middleware: Sequence[Middleware], task: Callable[..., object], job: JobInfo
) -> str | tuple[str, bytes, bytes]:
    """Return the JSON of the result. That of a map's item comes with the stamps of its inputs and its outputs."""
    if is_item := job.id.startswith(job.name) and _DIGEST.fullmatch(job.id, len(job.name)):
        from ..._resume.fingerprint import paths_in  # A worker that runs no map never needs it.

        paths, folder = paths_in(job.args), working_folder()
    result = call_through(middleware, job, task) if middleware else task(*job.args, **job.kwargs)
    try:
        text = encode(result)
    except Unfit as unfit:
        raise UnfitResult(str(unfit.error(f"the result of {job.name}"))) from None
    return (text, *stamps_of_job(paths, texts_in(result), folder)) if is_item else text
