"""Runs a call inside users' wrappers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..validators import JobInfo

Middleware = Callable[[JobInfo, Callable[[], Any]], Any]


def call_through(middleware: Sequence[Middleware], job: JobInfo, fn: Callable[..., Any]) -> Any:
    """Call `fn` with the job's arguments; the first middleware is outermost."""
    call = partial(fn, *job.args, **job.kwargs)
    for wrapper in reversed(middleware):
        call = partial(wrapper, job, call)
    return call()
