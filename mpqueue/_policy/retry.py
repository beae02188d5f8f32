"""Whether a failed attempt is followed by another, and how much later."""

from __future__ import annotations

from typing import Any

from .._tuples import NamedTuple
from ..errors import JobKilled, JobTimeout, WorkerCrashed
from . import checks

LONGEST_DELAY = 600.0
JITTER = 0.25

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]


class Retry(NamedTuple):
    retries: int = 0
    retry_on: ErrorTypes = Exception
    backoff: float = 0.1

    @classmethod
    def checked(cls, retries: Any, retry_on: Any, backoff: Any) -> Retry:
        types = tuple(retry_on) if isinstance(retry_on, tuple | list | set | frozenset) else (retry_on,)
        if not all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
            raise TypeError(f"retry_on must be an exception class or a tuple of them, got {retry_on!r}")
        return cls(checks.count("retries", retries, least=0), types, checks.seconds("backoff", backoff))

    def allows(self, error: BaseException, attempt: int) -> bool:
        """Whether attempt number `attempt`, counted from 1, is followed by another."""
        if attempt > self.retries or isinstance(error, JobKilled):
            return False
        return isinstance(error, (self.retry_on, WorkerCrashed, JobTimeout))

    def delay(self, attempt: int, chance: float) -> float:
        """Seconds to wait after that attempt. `chance` is a random number from 0 to 1."""
        doubled = self.backoff * 2.0 ** min(attempt - 1, 64)
        return min(doubled, max(LONGEST_DELAY, self.backoff)) * (1 + JITTER * chance)
