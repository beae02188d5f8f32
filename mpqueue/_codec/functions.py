"""Functions that cannot be imported by name.

cloudpickle gives each copy of such a function private copies of its globals. Here a copy joins the namespace
of its module, as it would under fork, and `_state` keeps that namespace up to date.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from typing import Any

_LABELS = ("__name__", "__qualname__", "__module__", "__doc__")


def reduce(function: types.FunctionType, module: str, *, whole: bool) -> tuple[Any, ...]:
    """`whole` adds what is too costly to send with every job and rarely looked at."""
    arguments = function.__code__, module, function.__qualname__, function.__closure__
    attributes = {
        name: value
        for name in ("__defaults__", "__kwdefaults__", "__dict__")
        if (value := getattr(function, name))
    }
    if whole or "__dict__" in attributes or function.__name__ != function.__code__.co_name:
        attributes.update({label: getattr(function, label) for label in _LABELS})
    if whole:
        with contextlib.suppress(NameError):  # from 3.14, looking at them evaluates them
            attributes["__annotations__"] = function.__annotations__
    return (_function, arguments, attributes, None, None, _assign) if attributes else (_function, arguments)


class Recipe:
    """A closure or lambda without its variables, which travel in front of each job's arguments.

    Where those are all atoms, this takes a fifth of the time of pickling the function.
    """

    def __init__(self, code: types.CodeType, module: str, qualname: str, defaults: int) -> None:
        self.code, self.module, self.qualname, _ = self.parts = code, module, qualname, defaults
        self._namespace: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, self.parts

    def __call__(self, *values: Any) -> Any:
        function, args = self.split(values)
        return function(*args)

    def split(self, values: tuple[Any, ...]) -> tuple[types.FunctionType, tuple[Any, ...]]:
        code, module, qualname, defaults = self.parts
        if self._namespace is None:
            self._namespace = _namespace_of(module)
        cells = len(code.co_freevars)
        closure = tuple(map(types.CellType, values[:cells]))
        function = types.FunctionType(
            code, self._namespace, None, values[cells : cells + defaults] or None, closure
        )
        function.__qualname__ = qualname
        return function, values[cells + defaults :]


def reduce_cell(cell: types.CellType) -> tuple[Any, ...]:
    try:
        contents = cell.cell_contents
    except ValueError:
        return _cell, ()
    if type(contents) in (int, float, str, bool):
        return _cell, (contents,)
    return _cell, (), {"cell_contents": contents}, None, None, _assign  # filled later: it may lead back here


def reduce_method(method: types.MethodType) -> tuple[Any, ...]:
    name = getattr(method, "__name__", "")
    found = getattr(method.__self__, name, None)
    if (
        isinstance(found, types.MethodType)
        and found == method
        and name not in getattr(method.__self__, "__dict__", ())
    ):
        return getattr, (method.__self__, name)
    return types.MethodType, (method.__func__, method.__self__)


def reduce_cached(cached: Any) -> tuple[Any, ...]:
    return _cached, (cached.__wrapped__, cached.cache_parameters())


def reduce_cached_property(member: functools.cached_property[Any]) -> tuple[Any, ...]:
    """Before Python 3.12 it holds a lock, which has no pickle."""
    return functools.cached_property, (member.func,), {"attrname": member.attrname}


def reduce_dispatcher(function: Any) -> tuple[Any, ...]:
    return _dispatcher, (dict(function.registry),)


def _dispatcher(registry: dict[type, Any]) -> Any:
    function = functools.singledispatch(registry[object])
    for cls, implementation in registry.items():
        function.register(cls, implementation)
    return function


def _function(code: types.CodeType, module: str, qualname: str, closure: Any) -> types.FunctionType:
    function = types.FunctionType(code, _namespace_of(module), None, None, closure)
    function.__qualname__ = qualname
    return function


def _namespace_of(module: str) -> dict[str, Any]:
    return vars(sys.modules.get(module) or importlib.import_module(module))


def _cell(*contents: Any) -> types.CellType:
    return types.CellType(*contents)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _assign(obj: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(obj, name, value)
