"""Small plain data, whose edits in place a job must see, and how to notice such an edit."""

from __future__ import annotations

import pickle
import types
from typing import Any

from .memory import is_shared
from .modules import is_users

SMALL = 4608
"""About 4 KB of contents, and room for the pickle around them."""

IMMUTABLE = frozenset(
    {int, float, bool, complex, str, bytes, type(None), types.FunctionType, types.ModuleType, type}
)
_SIZED = frozenset({list, tuple, dict, set, frozenset, bytearray, str, bytes})
_PLAIN_PACKAGES = frozenset(
    {"argparse", "array", "collections", "datetime", "decimal", "fractions", "pathlib", "re", "uuid"}
)
_PLAIN_TYPES = frozenset({complex, range, slice, object, types.SimpleNamespace})


class _NotPlain(Exception):
    pass


class _Fingerprinter(pickle.Pickler):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        super().__init__(types.SimpleNamespace(write=self._write), 4)

    def take(self, value: Any) -> bytes | None:
        try:
            self.dump(value)
            return self._pieces.pop()
        except Exception:
            self.memo = {}
            return None
        finally:
            self.clear_memo()

    def _write(self, piece: bytes) -> None:
        # The pickler writes at least every 64 KB, so a large value is never walked to its end.
        if len(piece) > SMALL:
            raise _NotPlain
        self._pieces.append(piece)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if obj is id:
            return NotImplemented
        if issubclass(cls, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)):
            return id, (id(obj),)
        package = cls.__module__.partition(".")[0]
        if package == "numpy":
            if cls.__name__ == "ndarray" and (obj.nbytes > SMALL or is_shared(obj)):
                raise _NotPlain
            if cls.__name__ == "ndarray" or cls.__mro__[-2].__name__ in ("generic", "dtype"):
                return NotImplemented
        elif cls in _PLAIN_TYPES or package in _PLAIN_PACKAGES or _is_record(cls):
            return NotImplemented
        raise _NotPlain


def _is_record(cls: type) -> bool:
    """Whether it is a class of the user's own that can be looked into without running the user's code."""
    hooks = (
        getattr(cls, name, None) for name in ("__reduce__", "__reduce_ex__", "__getstate__", "__getattr__")
    )
    return is_users(cls.__module__) and not any(
        isinstance(hook, types.FunctionType) and hook.__module__ not in ("enum", "dataclasses")
        for hook in hooks
    )


_idle: list[_Fingerprinter] = []


def fingerprint(value: Any) -> bytes | None:
    """Bytes that change with the value's content, or `None` if it is not small plain data."""
    if type(value) in _SIZED and len(value) > SMALL:
        return None
    try:
        fingerprinter = _idle.pop()
    except IndexError:
        fingerprinter = _Fingerprinter()
    taken = fingerprinter.take(value)
    _idle.append(fingerprinter)
    return taken
