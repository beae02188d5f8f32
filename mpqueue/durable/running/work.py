"""What a runner needs to know of the jobs that it runs. Python tasks and shell commands each implement it."""
# ruff: noqa: B027

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..._policy.retry import Retry
from ..store import Record
from .execution import Call


class JobHandler(NamedTuple):
    call: Call
    """Runs a job in a worker."""
    retry: Retry
    time_limit: float | None


class AttemptResult(NamedTuple):
    """What one run of a job produced."""

    result: str | None
    """JSON for the store."""
    error: BaseException | None = None
    summary: str | None = None
    """The error as the store keeps it."""
    retryable: bool = True
    """If not, an error fails the job although it has retries left."""
    receipt: str | None = None


class Work(ABC):
    initializer: Callable[[], object] | None = None
    """Runs in each worker before its first job."""
    ahead = 0.01
    """Seconds of measured work that the runner holds for each worker."""

    @property
    def broken(self) -> bool:
        """Whether no further job could succeed, so that the runner should stop."""
        return False

    @property
    def halted(self) -> bool:
        """Whether the runner should start no more jobs, and stop once the running ones have ended."""
        return False

    @property
    def room(self) -> float:
        """The most jobs that the runner may hold now."""
        return math.inf

    @abstractmethod
    def handlers(self) -> Mapping[str, JobHandler]:
        """The handler of each name whose jobs may be claimed. It is the same object until it is replaced."""

    @abstractmethod
    def interpret(self, record: Record, value: Any, error: BaseException | None) -> AttemptResult | None:
        """Read what the handler returned or raised. `None` gives the job back."""

    def supply(self, waiting: int) -> float | None:
        """Push jobs of the work's own, if it has any and too few are waiting.

        Return the seconds until the next call is due, or `None` once there is nothing more to push.
        """
        return None

    def claimed(self, record: Record) -> None:
        """A job is about to start."""

    def decided(self, record: Record, state: str, attempt: AttemptResult) -> AttemptResult | None:
        """The attempt that was just interpreted leads to this state, if the store takes it.

        Return what to record, or `None` to withhold the outcome: the job stays `running` until `release`.
        """
        return attempt

    def release(self) -> Sequence[tuple[Record, AttemptResult | None]]:
        """Some jobs whose outcomes are no longer withheld, with what to record. `None` gives the job back."""
        return ()

    def dropped(self, record: Record) -> None:
        """No outcome of this claim will be recorded."""

    def recorded(self, record: Record, state: str, attempt: AttemptResult) -> None:
        """The store has taken the outcome of an attempt."""

    def surveyed(self, left: int) -> None:
        """This many jobs that the runner could run are waiting or running."""

    def stopping(self, running: int) -> None:
        """The runner claims no more, and gives this many jobs the grace."""

    def ending(self) -> None:
        """No further job will end, so no outcome may be withheld any longer."""
