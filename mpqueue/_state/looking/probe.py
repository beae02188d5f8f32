"""A short cut past the look at a small value, which every `submit` takes. It is ten times as fast.

A probe reads the value's parts again, and compares their addresses. That proves something because it keeps alive all
the parts that it does not read: atoms, code and constants, whose end nobody can notice. It keeps nothing else.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

from ..._codec import naming
from ..libraries.objects import Parts
from .kinds import Kind, anatomy_of, entries_of
from .look import ATOM_TYPES, SMALL, Look, is_library_function

Check = Callable[[Any], bool]
"""Takes an object that has the address of the value, and says whether it is as the value was."""

_READ_AGAIN = (Kind.CONTAINER, Kind.FROZEN, Kind.INSTANCE, Kind.FUNCTION)


def check_of(value: object) -> Check:
    """A check that fails after any edit. It may also fail for a value that a look would find the same."""
    if type(value) is types.FunctionType and _is_bare(value):
        code, defaults = value.__code__, value.__defaults__
        return lambda now: (
            type(now) is types.FunctionType
            and now.__code__ is code
            and now.__defaults__ is defaults
            and not (now.__kwdefaults__ or now.__dict__)
        )
    return _Probe(value).holds


def _is_bare(function: types.FunctionType) -> bool:
    return (
        not (function.__closure__ or function.__kwdefaults__ or function.__dict__)
        and ATOM_TYPES.issuperset(map(id, map(type, function.__defaults__ or ())))
        and naming.home_of(function) is not None
    )


def is_stateless(obj: object) -> bool:
    """Whether it has no state to look at, and nothing happens when it is dropped."""
    kind = None if id(type(obj)) in ATOM_TYPES else anatomy_of(type(obj)).kind
    if kind is Kind.FUNCTION or kind is Kind.CACHE:
        return is_library_function(obj)
    if type(obj) is types.BuiltinFunctionType:
        return is_stateless(obj.__self__)
    if kind is Kind.MODULE:
        return naming.name_of_module(obj) is not None
    return kind is None or kind is Kind.CONSTANT or kind is Kind.CLASS or type(obj) is object


class _Probe:
    def __init__(self, value: object) -> None:
        self._steps: list[tuple[int, type, Parts, int]] = []
        """For each object: its place among those found, its class, how to list its parts, and the count after that."""
        self._kept: list[Any] = []
        self._handles: list[weakref.ref[Any]] = []
        self._digests: list[tuple[int, bytes]] = []
        found, seen = [value], set()
        for place, obj in enumerate(found):
            # Another thread may keep adding to the value.
            if id(obj) in seen or len(found) > 2 * SMALL.weight:
                continue
            seen.add(id(obj))
            if is_stateless(obj):
                self._kept.append(obj)
                continue
            anatomy = anatomy_of(cls := type(obj))
            if anatomy.kind is Kind.HANDLE and cls.__weakrefoffset__ and not anatomy.is_users:
                self._handles.append(weakref.ref(obj))
            elif parts := _parts_of_cache if anatomy.kind is Kind.CACHE else _lasting_parts(obj):
                found += parts(obj)
                self._steps.append((place, cls, parts, len(found)))
            else:
                look = Look(obj, SMALL)
                self._digests.append((place, look.digest))
                self._handles += look.watched().values()
        self._addresses = [*map(id, found)]

    def holds(self, value: object) -> bool:
        found = [value]
        for place, cls, parts, count in self._steps:
            if type(obj := found[place]) is not cls:
                return False
            found += parts(obj)
            if len(found) != count:
                return False
        if [*map(id, found)] != self._addresses:
            return False
        for handle in self._handles:
            if handle() is None:
                return False
        return not self._digests or all(Look(found[at], SMALL).digest == then for at, then in self._digests)


def _lasting_parts(obj: object) -> Parts | None:
    """How to list its parts, unless that makes new objects each time, whose addresses would prove nothing."""
    anatomy = anatomy_of(type(obj))
    makes_atoms = issubclass(type(obj), (int, float, complex, str, bytes, types.BuiltinFunctionType))
    return anatomy.parts if anatomy.kind in _READ_AGAIN and not makes_atoms else None


def _parts_of_cache(cached: Any) -> list[Any]:
    return [cached.__wrapped__, *entries_of(cached)]
