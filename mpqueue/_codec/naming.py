"""What a callable is called, where it can be found, and whether it has state."""

from __future__ import annotations

import dis
import enum
import functools
import gc
import os
import sys
import types
from typing import Any

_UNCHANGING = frozenset(
    {int, float, complex, bool, str, bytes, range, type(None), types.ModuleType, types.MethodDescriptorType}
)


def script_globals() -> dict[str, Any]:
    return sys.modules["__main__"].__dict__


def is_script_global(function: Any) -> bool:
    """Whether the script defines it at its top level. A closure that is merely bound to a global is not."""
    return "<locals>" not in function.__qualname__ and script_globals().get(function.__name__) is function


def is_importable(obj: Any) -> bool:
    module = getattr(obj, "__module__", None)
    if module == "__main__" or module not in sys.modules:
        return False
    found: Any = sys.modules[module]
    for part in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is obj


def is_named(fn: Any) -> bool:
    """Whether a worker finds the callable by its name, so that nothing of it travels."""
    return is_importable(fn) or (isinstance(fn, type | types.FunctionType) and is_script_global(fn))


def is_stateless(obj: Any, depth: int = 8) -> bool:
    """Whether calling a function cannot change what travels with it. If in doubt, it can."""
    cls = type(obj)
    if cls in _UNCHANGING or issubclass(cls, type | enum.Enum | os.PathLike) or cls.__name__ == "ufunc":
        return True
    if is_named(obj):
        return True
    if cls is types.FunctionType:
        if obj.__closure__ and _assigns_cells(obj.__code__):
            return False
        parts = [*(obj.__closure__ or ()), obj.__defaults__, *(obj.__kwdefaults__ or {}).values()]
    elif cls is functools.partial:
        parts = [obj.func, *obj.args, *obj.keywords.values()]
    elif cls in (types.BuiltinFunctionType, types.MethodType):
        parts = [obj.__self__]
    elif cls in (tuple, frozenset, types.CellType):
        parts = gc.get_referents(obj)
    else:
        return False
    return depth > 0 and all(is_stateless(part, depth - 1) for part in parts)


def _assigns_cells(code: types.CodeType) -> bool:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    steps = dis.get_instructions(code)
    own = any(
        step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars for step in steps
    )
    return own or any(map(_assigns_cells, inner))


def home_of(function: types.FunctionType) -> str | None:
    """The module in which the function looks its globals up, if a worker can have that module."""
    if function.__globals__ is script_globals():
        return "__main__"
    name = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    if getattr(module, "__dict__", None) is function.__globals__ and "__file__" in function.__globals__:
        return str(name)
    return None


def name_of(fn: Any) -> str:
    """A job's name."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None)
    return name if isinstance(name, str) else type(fn).__qualname__
