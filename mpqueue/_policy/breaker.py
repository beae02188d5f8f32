"""The circuit breaker.

         `failures` in a row              cooldown over
closed ───────────────────────▶ open ◀──────────────────▶ probing ─── the probe succeeds ──▶ closed
                                        the probe fails
"""

from __future__ import annotations

import enum
import math
from collections import deque

from . import checks


class Verdict(enum.Enum):
    PASS = enum.auto()
    PROBE = enum.auto()
    """Run this one job, and report its end with `probe=True` or `abandon`."""
    REFUSE = enum.auto()


class CircuitBreaker:
    """Stops running jobs of a name after `failures` of them failed in a row within `window` seconds.

    After `cooldown` seconds one job is let through, and its success closes the circuit.
    """

    def __init__(self, failures: int = 5, window: float = 60, cooldown: float = 60) -> None:
        self.failures = checks.count("failures", failures)
        self.window = checks.seconds("window", window, zero=False)
        self.cooldown = checks.seconds("cooldown", cooldown)
        self._streaks: dict[str, deque[float]] = {}
        self._open_until: dict[str, float] = {}  # infinite while a probe is out

    def __repr__(self) -> str:
        return f"CircuitBreaker(failures={self.failures}, window={self.window}, cooldown={self.cooldown})"

    def verdict(self, name: str, now: float) -> Verdict:
        """What `admit` would say, without sending a probe."""
        until = self._open_until.get(name)
        if until is None:
            return Verdict.PASS
        return Verdict.REFUSE if now < until else Verdict.PROBE

    def admit(self, name: str, now: float) -> Verdict:
        verdict = self.verdict(name, now)
        if verdict is Verdict.PROBE:
            self._open_until[name] = math.inf
        return verdict

    def abandon(self, name: str, now: float) -> None:
        """The probe ended without showing anything, so the next job probes."""
        self._open_until[name] = now

    def record(self, name: str, succeeded: bool, now: float, *, probe: bool = False) -> None:
        """Note how an attempt ended. Stragglers that end while the circuit is open change nothing."""
        if probe and succeeded:
            self._open_until.pop(name, None)
        elif probe:
            self._open_until[name] = now + self.cooldown
        elif succeeded or name in self._open_until:
            self._streaks.pop(name, None)
        else:
            streak = self._streaks.setdefault(name, deque(maxlen=self.failures))
            streak.append(now)
            if len(streak) == self.failures and now - streak[0] <= self.window:
                del self._streaks[name]
                self._open_until[name] = now + self.cooldown


def check_breaker(breaker: object) -> CircuitBreaker | None:
    if breaker is None or isinstance(breaker, CircuitBreaker):
        return breaker
    raise TypeError(f"breaker must be a CircuitBreaker, got {breaker!r}")
