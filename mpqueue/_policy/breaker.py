"""The circuit breaker's settings. `attempts.py` has its state."""

from __future__ import annotations

from . import checks


class CircuitBreaker:
    """Stops running jobs of a name after `failures` of them failed in a row within `window` seconds.

    After `cooldown` seconds one job is let through, and its success closes the circuit. Each pool or runner that is
    given this object has circuits of its own.
    """

    def __init__(self, failures: int = 5, window: float = 60, cooldown: float = 60) -> None:
        self.failures = checks.count("failures", failures)
        self.window = checks.seconds("window", window, zero=False)
        self.cooldown = checks.seconds("cooldown", cooldown)

    def __repr__(self) -> str:
        return f"CircuitBreaker(failures={self.failures}, window={self.window}, cooldown={self.cooldown})"


def check_breaker(breaker: object) -> CircuitBreaker | None:
    if breaker is None or isinstance(breaker, CircuitBreaker):
        return breaker
    raise TypeError(f"breaker must be a CircuitBreaker, got {breaker!r}")
