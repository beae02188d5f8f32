"""JAX's arrays, whose own pickles lose half of their bits in a thread that has not enabled 64-bit types."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

_WIDE = ("float64", "int64", "uint64", "complex128")


def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    return _reduce if cls.__name__ == "ArrayImpl" and cls.__module__.startswith("jax") else None


def _reduce(array: Any) -> Any:
    return (_rebuild, array.__reduce__()) if array.dtype.name in _WIDE else NotImplemented


def _rebuild(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    jax = importlib.import_module("jax")
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        return make(*arguments)
