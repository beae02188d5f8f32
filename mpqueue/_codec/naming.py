"""What a callable is called, and where it can be found."""

from __future__ import annotations

import functools
import importlib
import random
import sys
import types
from typing import Any

from .modules import is_users, own_files


def script_globals() -> dict[str, Any]:
    return sys.modules["__main__"].__dict__


def look_up(module: str, qualname: str) -> Any:
    return functools.reduce(
        getattr, qualname.split("."), sys.modules.get(module) or importlib.import_module(module)
    )


def is_named(obj: object) -> bool:
    """Whether its own module and name lead to it. A closure that is merely bound to a global is not."""
    module, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if type(module) is not str or type(qualname) is not str:
        return False
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found is obj


def is_importable(obj: object) -> bool:
    return is_named(obj) and obj.__module__ != "__main__"


def variable_of(obj: Any) -> tuple[str, str] | None:
    """The module and name by which the user's code knows one of its functions, or an `object()` sentinel."""
    if type(obj) is not object:
        module = getattr(obj, "__module__", None)
        return (
            (module, obj.__qualname__) if type(module) is str and is_users(module) and is_named(obj) else None
        )
    return variable_holding(obj)


def variable_holding(obj: object) -> tuple[str, str] | None:
    for module in *own_files(), "__main__":
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if value is obj:
                return module, name
    return None


def name_of_module(value: object) -> str | None:
    """`None` for a module that `sys.modules` does not have under its name, and for anything else."""
    if not issubclass(type(value), types.ModuleType):
        return None
    name = object.__getattribute__(value, "__dict__").get("__name__")
    return name if sys.modules.get(name) is value else None


def home_of(function: types.FunctionType) -> str | None:
    """The module in which the function looks its globals up, if a worker can have that module."""
    if function.__globals__ is script_globals():
        return "__main__"
    name = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    if getattr(module, "__dict__", None) is function.__globals__ and "__file__" in function.__globals__:
        return str(name)
    return None


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Those that its code names. They travel with a function that has no home."""
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    known = function.__globals__
    return {name: known[name] for code in codes for name in code.co_names if name in known}


def is_dispatcher(function: types.FunctionType) -> bool:
    """Whether `functools.singledispatch` made it."""
    return function.__globals__ is vars(functools) and "registry" in vars(function)


def is_hidden_generator(obj: object) -> bool:
    """Whether it is the one behind `random.random` or `numpy.random.rand`. A copy would repeat its numbers."""
    numpy = sys.modules.get("numpy.random.mtrand")
    return obj is not None and (obj is getattr(random, "_inst", None) or obj is getattr(numpy, "_rand", None))


def name_of(fn: object) -> str:
    """A job's name."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None)
    return name if isinstance(name, str) else type(fn).__qualname__
