"""Keeps a worker from finalising its copy of an object. A `__del__` may remove a folder that the caller still uses."""

from __future__ import annotations

import copyreg
import types
import weakref
from typing import Any

from ..._codec.pickler import Reduction
from ..attributes import MISSING, find_in, package_of

_copies: set[int] = set()
"""The addresses of the objects whose originals the caller finalises."""
_guards: weakref.WeakSet[Any] = weakref.WeakSet()


def must_be_spared(cls: type, *, is_variable: bool) -> bool:
    """Whether workers must not finalise their copies of its instances.

    A class that has its own way to load may take resources for each copy, which its `__del__` has to give back.
    """
    # This first test is a quick one, since it is made for the classes of all arguments.
    if type(cls) is type and not hasattr(cls, "__del__"):
        return False
    if type(find_in(cls, "__del__")) is not types.FunctionType:
        return False
    hooks = "__setstate__", "__reduce__", "__reduce_ex__"
    loads_itself = any(find_in(cls, hook) is not vars(object).get(hook, MISSING) for hook in hooks)
    return (is_variable and not package_of(cls)) or not (loads_itself or cls in copyreg.dispatch_table)


def reduce(obj: object) -> Reduction | str:
    reduction = copyreg.dispatch_table.get(type(obj), lambda each: each.__reduce_ex__(5))(obj)
    return reduction if isinstance(reduction, str) else (_make, reduction[:2], *reduction[2:])


def _make(make: Any, arguments: tuple[Any, ...]) -> Any:
    """The copy is spared from its first moment, since its loading may fail."""
    copy = make(*arguments)
    if type(finalise := find_in(type(copy), "__del__")) is types.FunctionType:
        _copies.add(id(copy))
        if finalise not in _guards:
            type.__setattr__(type(copy), "__del__", guarded(finalise))
    return copy


def guarded(finalise: object) -> Any:
    """A `__del__` like this one that passes the copies over."""
    if type(finalise) is not types.FunctionType or finalise in _guards:
        return finalise

    def unless_copy(self: object) -> None:
        if id(self) in _copies:
            _copies.remove(id(self))
        else:
            finalise(self)

    _guards.add(unless_copy)
    return unless_copy
