"""Checks of users' settings. Each error says what was expected and what came."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeVar

T = TypeVar("T")


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {'greater than 0' if least == 1 else f'>= {least}'}, got {value!r}")
    return operator.index(value)


def seconds(name: str, value: Any, *, zero: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r}")
    number = float(value)
    if math.isnan(number) or number < 0 or (number == 0 and not zero):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'more than 0'} seconds, got {value!r}")
    return number


def size(name: str, value: Any, least: int = 0) -> int:
    """Takes floats too, since people write 2e9."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of bytes, got {value!r}")
    if not least <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of bytes, at least {least}, got {value!r}")
    return math.ceil(float(value))


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: T, allowed: Iterable[object]) -> T:
    options = list(allowed)
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def function(name: str, value: T) -> T:
    if not callable(value):
        raise TypeError(f"{name} must be a callable, got {value!r}")
    return value


def functions(name: str, value: Any) -> tuple[Callable[..., Any], ...]:
    """Take `None`, one callable or several."""
    if value is None:
        return ()
    if callable(value):
        return (value,)
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a callable or a list of them, got {value!r}")
    return tuple(function(f"each of {name}", each) for each in value)


def job_id(value: T) -> T:
    if value is None or (isinstance(value, str | bytes) and not value.strip()):
        raise ValueError(f"id must not be blank, got {value!r}")
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"id must be hashable, such as a string, got a {type(value).__name__}") from None
    return value
