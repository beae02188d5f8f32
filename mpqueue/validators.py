"""Ready-made validators. Any callable that takes the job and raises `JobRejected` is one too."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .errors import JobRejected

__all__ = ["JobInfo", "Validator", "allow", "match", "max_args", "max_payload"]


class JobInfo(NamedTuple):
    """A job as validators and middleware see it."""

    id: Any
    name: str
    queue: str
    attempt: int
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    nbytes: int
    """The size of the serialised call."""


Validator = Callable[[JobInfo], object]


def allow(*names: str) -> Validator:
    """Accept only jobs with one of these names."""
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"allow() takes the names of jobs as separate strings, got {names!r}")

    def check(job: JobInfo) -> None:
        if job.name not in names:
            raise JobRejected(f"expected a job named one of {sorted(names)}, got {job.name!r}")

    return check


def match(pattern: str | re.Pattern[str]) -> Validator:
    """Accept only jobs whose whole name matches the regular expression."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"match() takes a regular expression, got {pattern!r}: {error}") from None

    def check(job: JobInfo) -> None:
        if not compiled.fullmatch(job.name):
            raise JobRejected(f"expected a job whose name matches {compiled.pattern!r}, got {job.name!r}")

    return check


def max_payload(nbytes: int) -> Validator:
    """Accept only jobs whose serialised call has at most this many bytes."""
    return _at_most(nbytes, "bytes", lambda job: job.nbytes)


def max_args(n: int) -> Validator:
    """Accept only jobs with at most this many arguments, positional and keyword together."""
    return _at_most(n, "arguments", lambda job: len(job.args) + len(job.kwargs))


def _at_most(limit: int, unit: str, measure: Callable[[JobInfo], int]) -> Validator:
    if isinstance(limit, bool) or not isinstance(limit, int):
        raise TypeError(f"the limit must be a whole number of {unit}, got {limit!r}")
    if limit < 0:
        raise ValueError(f"the limit must be 0 or more {unit}, got {limit!r}")

    def check(job: JobInfo) -> None:
        if (size := measure(job)) > limit:
            raise JobRejected(f"expected at most {limit} {unit}, got {size} for job {job.name!r}")

    return check
