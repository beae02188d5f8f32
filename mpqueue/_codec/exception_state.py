"""How an exception is pickled, so that it keeps its type and attributes."""

from __future__ import annotations

import contextlib
import copyreg
import types
from collections.abc import Callable
from typing import Any


def reduce(error: BaseException) -> Any:
    """Rebuild without the class's own `__init__`, whose parameters are often not the exception's `args`."""
    cls = type(error)
    if cls in copyreg.dispatch_table or any(
        isinstance(getattr(cls, name, None), types.FunctionType)
        for name in ("__reduce__", "__reduce_ex__", "__setstate__")
    ):
        return NotImplemented
    if error.__reduce__()[0] is not cls:
        return NotImplemented
    args, attributes = _parts(error)
    return _rebuild, (cls, args), attributes, None, None, _restore


class Salvaged:
    """Loads as the exception, without the parts that do not travel. Its class has no say in that."""

    def __init__(self, error: BaseException, travels: Callable[[Any], bool]) -> None:
        self._cls, self._travels = type(error), travels
        args, attributes = _parts(error)
        text = str if len(args) == 1 else repr  # The message stays as it was.
        self._args = tuple(self._salvage(each, text) for each in args)
        # An attribute stays, since the class may count on it: the `__getattr__` of urllib's `HTTPError` does.
        self._attributes = {name: self._salvage(each, lambda _: None) for name, each in attributes.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._cls, self._args), self._attributes, None, None, _restore

    def _salvage(self, part: Any, stand_in: Callable[[Any], Any]) -> Any:
        if self._travels(part):
            return part
        if isinstance(part, BaseException):
            return Salvaged(part, self._travels)
        if type(part) in (list, tuple):  # such as the members of a group
            return type(part)(self._salvage(each, repr) for each in part)
        return stand_in(part)


def _parts(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    cls = type(error)
    _, args, *state = _native(cls, "__reduce__")(error)
    attributes = dict(state[0]) if state and state[0] else {}
    attributes.pop("obj" if isinstance(error, AttributeError) else "", None)  # often large, or unpicklable
    for name in copyreg._slotnames(cls):  # type: ignore[attr-defined]  # noqa: SLF001
        with contextlib.suppress(AttributeError):
            attributes[name] = getattr(error, name)
    return args, attributes


def _native(cls: type, name: str) -> Any:
    """The nearest method of that name that is not written in Python."""
    methods = (getattr(base, name) for base in cls.__mro__ if issubclass(base, BaseException))
    return next(method for method in methods if not isinstance(method, types.FunctionType))


def _rebuild(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error: BaseException = _native(cls, "__new__")(cls, *args)
    _native(cls, "__init__")(error, *args)
    return error


def _restore(error: BaseException, attributes: dict[str, Any]) -> None:
    read_only = {}
    for name, value in attributes.items():
        try:
            BaseException.__setattr__(error, name, value)
        except AttributeError:
            read_only[name] = value
    if read_only:  # A class in C may have its own way to set them, as psycopg2's errors have for `pgcode`.
        _native(type(error), "__setstate__")(error, read_only)
