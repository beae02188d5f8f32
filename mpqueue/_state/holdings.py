"""A quick survey of what the program holds, for a fork: its files, threads, videos and random generators.

Unlike a look, it goes inside handles, compares nothing, and is content with a sample.
"""

from __future__ import annotations

import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .._codec import modules
from .._tuples import NamedTuple
from .attributes import attributes_of

_MOST_OBJECTS = 20_000
_SAMPLE = 1_000  # of a large container, whose members are taken to be alike
_ATOMS = frozenset(map(id, (int, float, bool, str, bytes, type(None), types.CodeType, types.FrameType)))
"""By `id`, since a metaclass can make a class unhashable."""
_CONTAINERS = frozenset({"builtins", "collections", "functools", "types"})
# Their objects look after their own threads and files across a fork, or lead to the whole of the program.
_OPAQUE = frozenset({"mpqueue", "logging", "loguru", "IPython", "ipykernel", "_pytest"})


class Held(NamedTuple):
    obj: Any
    name: str
    """The root through which it was found."""
    by_library: bool
    """Whether it is a part of a library's object."""


def globals_of(names: Iterable[str]) -> list[tuple[str, Any]]:
    """The qualified names and the values of these modules' globals, without the functions that hold nothing."""
    return [
        (f"{module}.{name}", value)
        for module in names
        for name, value in attributes_of(sys.modules.get(module)).copy().items()
        if _may_hold(value) and name not in ("__loader__", "__spec__")
    ]


def _may_hold(obj: object) -> bool:
    if type(obj) is types.FunctionType:
        return bool(obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__ or obj.__dict__)
    return id(type(obj)) not in _ATOMS


def held_by(roots: Iterable[tuple[str, Any]]) -> Iterator[Held]:
    """The named roots and what they hold, nearest first. The walk is bounded, so it can miss what lies deep."""
    found = [(obj, name, False) for name, obj in roots]
    most = len(found) + _MOST_OBJECTS
    seen: set[int] = set()
    kinds: dict[int, tuple[bool, bool]] = {}
    for held in found:
        obj, name, by_library = held
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        cls = type(obj)
        opaque, librarys = kinds.get(id(cls)) or kinds.setdefault(id(cls), _kind_of(cls))
        if not opaque:
            yield tuple.__new__(Held, held)
            if len(found) < most:
                found += [(part, name, by_library or librarys) for part in _parts_of(obj) if _may_hold(part)]


def _kind_of(cls: type) -> tuple[bool, bool]:
    """Whether the walk passes its instances over, and whether they are a library's."""
    homes = [str(getattr(base, "__module__", "")) for base in cls.__mro__]
    opaque = issubclass(cls, types.ModuleType) or any(home.partition(".")[0] in _OPAQUE for home in homes)
    return opaque, not (issubclass(cls, type) or homes[0] in _CONTAINERS or modules.is_users(homes[0]))


def _parts_of(obj: Any) -> Iterable[Any]:
    cls = type(obj)
    if cls is types.FunctionType:
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__, obj.__dict__ or None
    if issubclass(cls, type):
        own = modules.is_users(str(getattr(obj, "__module__", "")))
        return (*obj.__bases__, *vars(obj).values()) if own else ()
    if cls is dict:
        return () if "__builtins__" in obj else list(itertools.islice(obj.values(), _SAMPLE))
    if cls is list or cls is tuple or cls is set:
        return list(itertools.islice(obj, _SAMPLE))
    return gc.get_referents(obj)[:_SAMPLE]
