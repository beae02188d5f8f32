"""Which of the script's globals a job's code can reach."""

from __future__ import annotations

import collections
import dis
import functools
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .naming import script_globals

_MOST_OBJECTS = 20_000
_SAMPLE = 1_000  # of a large container: its members are taken to be alike
_LEAVES = (int, float, str, bytes, type(None), types.ModuleType, types.FrameType, types.CodeType)
_OPCODES = {dis.opmap[name] for name in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")}


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals that the code names, and with a leading dot the attributes, which may be submodules."""
    names = {f".{name}" for name in code.co_names}
    if names:
        names.update(step.argval for step in dis.get_instructions(code) if step.opcode in _OPCODES)
    return frozenset(names).union(
        *(names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    )


def names_reached_by(value: Any) -> frozenset[str]:
    """The names in the script's code that the value holds: as a function, as methods, or in its contents."""
    namespace = script_globals()
    found = objects_reached_by([value])
    return frozenset().union(
        *(
            names_in(obj.__code__)
            for obj in found
            if type(obj) is types.FunctionType and obj.__globals__ is namespace
        )
    )


def objects_reached_by(roots: Iterable[Any]) -> Iterator[Any]:
    """The roots and what they hold, nearest first, without pickling any of it."""
    seen: dict[int, Any] = {}
    pending = collections.deque(roots)
    while pending and len(seen) < _MOST_OBJECTS:
        obj = pending.popleft()
        if id(obj) not in seen and not issubclass(type(obj), _LEAVES):
            seen[id(obj)] = obj
            yield obj
            pending.extend(_held_by(obj))


def _held_by(obj: Any) -> Iterable[Any]:
    cls = type(obj)
    if cls is types.FunctionType:
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__, obj.__dict__
    if issubclass(cls, type):
        return (*obj.__bases__, cls, *vars(obj).values()) if obj.__module__ == "__main__" else ()
    if cls is dict:
        return () if "__builtins__" in obj else list(itertools.islice(obj.values(), _SAMPLE))
    if cls in (list, tuple, set, frozenset):
        return list(itertools.islice(obj, _SAMPLE))
    return cls, *gc.get_referents(obj)[:_SAMPLE]
