"""Values as bytes that a later run of the program can load.

Nothing in them refers to a pool: shared arrays are copied, and the user's classes and functions go by name.
"""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import types
from collections.abc import Iterable
from pathlib import PosixPath
from typing import Any

from . import naming
from .paths import text_of_path
from .pickler import End, Pickler, Reduction
from .values import MARSHAL_VERSION, NUMBERS, PICKLE

_LOCAL = b"\0"
"""Comes before a pickle that names one of the local classes."""
_PATH = b"\1"
"""Comes before the text of a path, which loads in a third of the time of its pickle."""


class PortableCodec(End):
    """One thread at a time may call `dumps`."""

    def __init__(self) -> None:
        super().__init__(0)
        self._locals: dict[tuple[str, str], type] = {}
        self._pickler = _PortablePickler(self)

    def add_classes(self, classes: Iterable[type]) -> None:
        """Let these go by name although they were defined in a function, so that a value loads as one of theirs."""
        for cls in classes:
            self._locals.setdefault((cls.__module__, cls.__qualname__), cls)

    def dumps(self, value: Any) -> bytes:
        if type(value) in NUMBERS or type(value) is str:
            return marshal.dumps(value, MARSHAL_VERSION)
        if type(value) is PosixPath:
            return _PATH + marshal.dumps(text_of_path(value), MARSHAL_VERSION)
        pickler = self._pickler
        try:
            pickler.dump(value)
            return b"".join([_LOCAL, *pickler.pieces] if pickler.names else pickler.pieces)
        finally:
            pickler.reset()

    def loads(self, data: bytes) -> Any:
        if data[0] == PICKLE:
            return pickle.loads(data)
        if (kind := data[:1]) == _LOCAL:
            return _LocalsUnpickler(data[1:], self._locals).load()
        return PosixPath(marshal.loads(data[1:])) if kind == _PATH else marshal.loads(data)

    def goes_by_name(self, cls: type) -> bool:
        return naming.is_named(cls)

    def refer(self, obj: Any, pickler: Pickler) -> Reduction | None:
        if type(obj) is types.CodeType:
            return _code, (sys.implementation.cache_tag, marshal.dumps(obj))
        if self._locals.get(name := (obj.__module__, obj.__qualname__)) is not obj:
            return None
        pickler.names |= {obj}
        return _local_class, (name,)


class _PortablePickler(Pickler):
    """It remembers the classes that go by name, which halves the time for a small object."""

    def __init__(self, codec: End) -> None:
        super().__init__(codec, out_of_band=False)
        self.process_reducers = {}  # What these make can be loaded once, and only in this run.
        self._named: dict[int, type] = {}

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._named:
            return NotImplemented
        reduction = super().reducer_override(obj)
        if issubclass(type(obj), type) and reduction is NotImplemented:
            self._named[id(obj)] = obj
        return reduction


class _LocalsUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: dict[tuple[str, str], type]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._classes.__getitem__ if found is _local_class else found


def _local_class(name: tuple[str, str]) -> type:
    """`_LocalsUnpickler` puts a look-up in its place."""
    raise LookupError(name)


def _code(python: str, data: bytes) -> Any:
    if python != sys.implementation.cache_tag:  # To run another version's bytecode could crash.
        raise pickle.UnpicklingError(f"it holds code of another Python, {python}")
    return marshal.loads(data)
