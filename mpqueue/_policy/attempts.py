"""What follows an attempt at a job: success, another attempt, or failure; and what the circuit breaker makes of it.

         `failures` in a row              cooldown over
closed ───────────────────────▶ open ◀──────────────────▶ probing ─── the probe succeeds ──▶ closed
                                        the probe fails
"""

from __future__ import annotations

import enum
import random
from collections import deque
from collections.abc import Hashable
from typing import Literal

from .._tuples import NamedTuple
from ..errors import JobKilled
from .breaker import CircuitBreaker
from .retry import Retry


class Verdict(enum.Enum):
    PASS = enum.auto()
    PROBE = enum.auto()
    """One job may run, and its end decides whether the circuit closes."""
    REFUSE = enum.auto()


class Decision(NamedTuple):
    kind: Literal["succeeded", "retrying", "failed"]
    """Also the kind of the event that reports it."""
    delay: float = 0.0
    """Seconds until the next attempt."""


class Attempts:
    """One for each pool or runner. Circuits go by a job's `name`, and `key` is anything that tells jobs apart."""

    def __init__(self, breaker: CircuitBreaker | None) -> None:
        self._breaker = breaker
        self._streaks: dict[str, deque[float]] = {}
        self._open_until: dict[str, float] = {}
        self.probes: dict[str, Hashable] = {}
        """The key of each probe that has not ended. Only this class writes it."""
        self._chance = random.SystemRandom().random  # jitter must not move the user's own random stream

    def verdict(self, name: str, now: float) -> Verdict:
        if name not in self._open_until:
            return Verdict.PASS
        return Verdict.REFUSE if name in self.probes or now < self._open_until[name] else Verdict.PROBE

    def admit(self, name: str, key: Hashable, now: float) -> bool:
        """Whether the job may start now. It becomes the probe if one is due."""
        if self.verdict(name, now) is Verdict.PROBE:
            self.probes[name] = key
        return name not in self._open_until or self._is_probe(name, key)

    def abandon(self, name: str, key: Hashable) -> None:
        """The job did not run to an end, which says nothing of its health. If it was the probe, the next one is."""
        if self._is_probe(name, key):
            del self.probes[name]

    def conclude(
        self, name: str, key: Hashable, error: BaseException | None, attempt: int, retry: Retry, now: float
    ) -> Decision:
        """Attempt number `attempt`, counted from 1, has ended."""
        if self._breaker and not isinstance(error, JobKilled):
            self._record(self._breaker, name, error is None, self._is_probe(name, key), now)
        self.abandon(name, key)
        if error is None:
            return Decision("succeeded")
        if retry.allows(error, attempt):
            return Decision("retrying", retry.delay(attempt, self._chance()))
        return Decision("failed")

    def _is_probe(self, name: str, key: Hashable) -> bool:
        return name in self.probes and self.probes[name] == key

    def _record(self, breaker: CircuitBreaker, name: str, succeeded: bool, probe: bool, now: float) -> None:
        if probe and succeeded:
            del self._open_until[name]
        elif probe:
            self._open_until[name] = now + breaker.cooldown
        elif succeeded or name in self._open_until:
            # A straggler that ends while the circuit is open changes nothing.
            self._streaks.pop(name, None)
        else:
            streak = self._streaks.setdefault(name, deque(maxlen=breaker.failures))
            streak.append(now)
            if len(streak) == breaker.failures and now - streak[0] <= breaker.window:
                del self._streaks[name]
                self._open_until[name] = now + breaker.cooldown
