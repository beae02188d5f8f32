"""A variable is a name in a module, a class or an instance, given by the path that leads to it."""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Mapping
from typing import Any

from ..._codec.modules import is_users
from ..attributes import MISSING, attributes_of, fields_of, slots_of
from ..looking.names import Path

Variable = Path
"""All but its last part are the path of its *holder*."""

_LABELS = {
    *("__cached__", "__doc__", "__file__", "__module__"),
    *("__name__", "__package__", "__qualname__", "__slots__"),
}


def holder_at(path: Path) -> Any:
    if len(path) > 1:
        return value_of(path)
    return path[0] if isinstance(path[0], type) else sys.modules.get(path[0])


def namespace_of(holder: Any) -> Mapping[str, Any]:
    cls = type(holder)
    if issubclass(cls, type):
        return vars(holder)  # type: ignore[no-any-return]
    if type(cls) is type and not hasattr(cls, "__slots__"):  # Another metaclass may have a `__getattr__`.
        return attributes_of(holder)
    return fields_of(holder, slots_of(cls))


def namespace_at(path: Path) -> Mapping[str, Any]:
    return namespace_of(holder_at(path))


def value_of(variable: Variable) -> Any:
    return namespace_at(variable[:-1]).get(variable[-1], MISSING)


def members_at(path: Path) -> list[str]:
    """The names of all variables of a holder."""
    holder = holder_at(path)
    names = [name for name, value in list(namespace_of(holder).items()) if is_variable(name, value)]
    if issubclass(type(holder), enum.EnumMeta):  # It keeps its books in names like `_member_map_`.
        return [name for name in names if name[0] + name[-1] != "__" or callable(vars(holder).get(name))]
    return names


def is_variable(name: object, value: object) -> bool:
    """Whether an entry of a namespace is the user's, and not Python's bookkeeping."""
    if type(name) is not str or name.startswith(("_abc_", "__annotate")):
        return False
    if name.startswith("__") and name.endswith("__"):
        if type(value) is str:
            return name not in _LABELS
        return any(type(value) is cls for cls in (types.FunctionType, classmethod, staticmethod, property))
    return True


def is_librarys(variable: Variable) -> bool:
    return isinstance(variable[0], str) and not is_users(variable[0])


def label_of(variable: Variable) -> str:
    owner, name, *attributes = variable
    if isinstance(owner, type):
        label = f"the class attribute '{owner.__qualname__}.{name}'"
    else:
        label = f"the global {name!r}" if owner == "__main__" else f"the global '{owner}.{name}'"
    return f"the attribute {'.'.join(attributes)!r} of {label}" if attributes else label
