"""Small flat values as rows of atoms, which cost a fraction of a pickle each.

A form is what many values have in common: their class, and the names of their fields. A row is the rest: a list
of atoms, by `marshal`, so its first byte tells it from a pickle.
"""

from __future__ import annotations

import marshal
import sys
from collections.abc import Callable
from types import GetSetDescriptorType
from typing import Any

from .._channel.layout import ENTRY
from .values import MARSHAL_VERSION, PICKLE

_SEQUENCE, _DICT, _ATTRIBUTES, _CALL = 0, 1, 2, 3
_MOST_FIELDS = 16  # Past that, uncompiled loops are slower than a pickle.
_HOOKS = (
    *("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"),
    *("__getnewargs_ex__", "__getattr__", "__getattribute__"),
)
_new, _dumps, _loads = object.__new__, marshal.dumps, marshal.loads


class Form:
    def __init__(self, kind: int, cls: Any, names: tuple[str, ...]) -> None:
        self.kind, self.cls, self.names = kind, cls, tuple(map(sys.intern, names))
        self.reduce: Any = None
        """For a `CALL`, where rows are made: it gives the class and the arguments that make a value."""

    def flatten(self, value: Any) -> bytes | None:
        """The value's row, or `None` if it has another form or holds more than atoms."""
        if type(value) is not self.cls:
            return None
        if self.kind == _SEQUENCE:
            return _row_of(list(value)) if len(value) <= _MOST_FIELDS else None
        if self.kind == _CALL:
            parts = self.reduce(value)
            return _row_of(list(parts[1])) if len(parts) == 2 and parts[0] is self.cls else None
        fields, names, atoms = value if self.kind == _DICT else value.__dict__, self.names, []
        if type(fields) is not dict or len(fields) != len(names):
            return None
        for index, (name, field) in enumerate(fields.items()):
            if name is not names[index] and (type(name) is not str or name != names[index]):
                return None
            atoms.append(field)
        return _row_of(atoms)

    def rebuild(self, row: bytes) -> Any:
        atoms = _loads(row)
        if self.kind == _SEQUENCE:
            return tuple(atoms) if self.cls is tuple else atoms
        if self.kind == _CALL:
            return self.cls(*atoms)
        value: Any = {} if self.kind == _DICT else _new(self.cls)
        fields = value if self.kind == _DICT else value.__dict__
        for index, name in enumerate(self.names):
            fields[name] = atoms[index]
        return value

    def flatten_all(self, values: Any) -> list[bytes]:
        """The rows of the values, up to the first that has none."""
        rows = []
        for value in values:
            if (row := self.flatten(value)) is None:
                break
            rows.append(row)
        return rows

    def rebuild_all(self, entries: list[Any], places: list[int], failures: dict[int, Exception]) -> None:
        """Replace the rows at those places with their values, or note why one has none."""
        for place in places:
            try:
                entries[place] = self.rebuild(entries[place])
            except Exception as error:
                entries[place], failures[place] = None, error


def places_of_rows(entries: list[Any]) -> list[int]:
    return [index for index, each in enumerate(entries) if type(each) is bytes and each[0] != PICKLE]


def form_of(sample: Any, reduce: Callable[[Any], Any] | None) -> Form | None:
    """`reduce` is how a pickler reduces objects of the sample's class, unless it leaves that to them."""
    cls: Any = type(sample)
    if cls is tuple or cls is list:
        form = Form(_SEQUENCE, cls, ())
    elif cls is dict or (reduce is None and _is_plain(cls)):
        names = tuple(sample if cls is dict else vars(sample))
        if len(names) > _MOST_FIELDS or not {str}.issuperset(map(type, names)):
            return None
        form = Form(_DICT if cls is dict else _ATTRIBUTES, cls, names)
    elif reduce or cls.__reduce__ is not object.__reduce__:
        form = Form(_CALL, cls, ())
        form.reduce = reduce or cls.__reduce__
    else:
        return None
    return None if form.flatten(sample) is None else form


def _is_plain(cls: type) -> bool:
    """Whether a pickle of an instance has its `__dict__` and nothing else, and runs none of the class's code."""
    for base in cls.__mro__[:-1]:
        own = vars(base)
        if own.keys() & _HOOKS or own.get("__slots__"):
            return False
        if "__dict__" in own and type(own["__dict__"]) is not GetSetDescriptorType:
            return False
    return cls.__dictoffset__ != 0


def _row_of(atoms: list[Any]) -> bytes | None:
    for field in atoms:
        cls = type(field)
        if cls is str or cls is bytes:
            if len(field) > ENTRY:
                return None
        elif not (cls is int or cls is float or cls is bool or field is None):
            return None
    row = _dumps(atoms, MARSHAL_VERSION)
    return row if len(row) <= ENTRY else None
