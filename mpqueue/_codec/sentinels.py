"""The `sentinel` of Python 3.15. Its own pickle is its name, which a worker knows only if it can import it."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable
from typing import Any

from . import naming

_CLASS: Any = getattr(builtins, "sentinel", None)

_made: dict[tuple[str, str], object] = {}
"""This process's twins of the other end's sentinels, by the variables that hold those."""


def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    return _reduce if cls is _CLASS else None


def _reduce(sentinel: Any) -> Any:
    variable = next((key for key, each in _made.items() if each is sentinel), None)
    if variable is None and _at(own := (sentinel.__module__, sentinel.__name__)) is sentinel:
        variable = own
    variable = variable or naming.variable_holding(sentinel)
    return (_find_or_make, (variable, sentinel.__name__, repr(sentinel))) if variable else NotImplemented


def _find_or_make(variable: tuple[str, str], name: str, text: str) -> object:
    if type(found := _made.get(variable) or _at(variable)) is not _CLASS:
        found = _made[variable] = _CLASS(name, repr=text)
        found.__module__ = variable[0]
    return found


def _at(variable: tuple[str, str]) -> Any:
    with contextlib.suppress(AttributeError, ImportError):
        return naming.look_up(*variable)
