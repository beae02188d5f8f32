"""How an exception is pickled, so that it keeps its type and attributes."""

from __future__ import annotations

import contextlib
import copyreg
import types
from typing import Any


def reduce(error: BaseException) -> Any:
    """Rebuild without the class's own `__init__`, whose parameters are often not the exception's `args`."""
    cls = type(error)
    if cls in copyreg.dispatch_table or any(
        isinstance(getattr(cls, name, None), types.FunctionType)
        for name in ("__reduce__", "__reduce_ex__", "__setstate__")
    ):
        return NotImplemented
    native: Any = error.__reduce__()
    maker, args, *state = native
    if maker is not cls:
        return NotImplemented
    attributes = dict(state[0]) if state and state[0] else {}
    attributes.pop("obj" if isinstance(error, AttributeError) else "", None)  # often large, or unpicklable
    for name in copyreg._slotnames(cls):  # type: ignore[attr-defined]  # noqa: SLF001
        with contextlib.suppress(AttributeError):
            attributes[name] = getattr(error, name)
    return _rebuild, (cls, args), attributes, None, None, _restore


def _rebuild(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    def native(name: str) -> Any:
        methods = (getattr(base, name) for base in cls.__mro__)
        return next(method for method in methods if not isinstance(method, types.FunctionType))

    error: BaseException = native("__new__")(cls, *args)
    native("__init__")(error, *args)
    return error


def _restore(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)
