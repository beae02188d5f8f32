"""Questions about an object that run none of its code, and so wake no lazy proxy."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import types
from typing import Any

from .._codec.modules import is_users

MISSING: Any = object()
"""The value of a variable or attribute that does not exist."""

# It takes an address, since ctypes would ask an object for its `__class__`.
_dict_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def attributes_of(obj: object) -> dict[str, Any]:
    """The object's own `__dict__`, or an empty one."""
    return _dict_at(id(obj), None) if type(obj).__dictoffset__ else {}


def slots_of(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }


def fields_of(obj: object, slots: dict[str, types.MemberDescriptorType]) -> dict[str, Any]:
    """Its attributes, with those of its `slots` that are set."""
    fields = attributes_of(obj).copy() if slots else attributes_of(obj)
    for name, slot in slots.items():
        with contextlib.suppress(AttributeError):
            fields[name] = slot.__get__(obj)
    return fields


def find_in(cls: type, name: str) -> Any:
    """The class's attribute, as the first of its bases that has one stores it."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def is_instance(obj: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing."""
    cls = attributes_of(sys.modules.get(module)).get(name)
    return isinstance(cls, type) and issubclass(type(obj), cls)


def subclasses_of(cls: type) -> list[type]:
    children: list[type] = type.__subclasses__(cls)
    return [each for child in children for each in (child, *subclasses_of(child))]


def package_of(cls: type) -> str:
    """Empty for a class of the user's, whose module may have any name."""
    module = str(cls.__module__)
    return "" if is_users(module) else module.partition(".")[0]
