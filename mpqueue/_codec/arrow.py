"""Arrow's buffers in shared memory. Each is laid over a shared array, and travels as that array does."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from . import memory

_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By address, since a buffer does not tell which object it has its memory from."""


def reducer_for(cls: type) -> Callable[[Any], Any] | None:
    """For the classes whose own pickles would copy shared memory. A reducer may return `NotImplemented`."""
    if is_buffer(cls):
        return _reduce_buffer
    is_column = hasattr(cls, "__arrow_array__") and any(
        base.__name__ == "ArrowExtensionArray" and base.__module__.startswith("pandas.")
        for base in cls.__mro__
    )
    return _reduce_column if is_column else None


def is_buffer(cls: type) -> bool:
    return cls.__name__ in ("Buffer", "ResizableBuffer") and cls.__module__ == "pyarrow.lib"


def buffer_over(array: Any) -> Any:
    import pyarrow

    # The buffers at one address share an array, so that it stays known until the last of them is dropped.
    known = _arrays.setdefault(memory.address_of(array), array)
    return pyarrow.py_buffer(known if known.size == array.size else array)


def _array_under(buffer: Any) -> Any:
    array = _arrays.get(buffer.address) if buffer is not None else None
    return array if array is not None and array.size == buffer.size else None


def _reduce_buffer(buffer: Any) -> Any:
    array = _array_under(buffer)
    return NotImplemented if array is None else (buffer_over, (array,))


def _reduce_column(column: Any) -> Any:
    """The pickle that pandas makes joins a column's chunks, which copies even a single one."""
    state = {name: value for name, value in vars(column).items() if name != "_cache"}
    chunks = column.__arrow_array__().chunks if _arrays else ()
    shared = any(_array_under(buffer) is not None for chunk in chunks for buffer in chunk.buffers())
    return (_column, (type(column), state)) if shared else NotImplemented


def _column(cls: Any, state: dict[str, Any]) -> Any:
    column = cls.__new__(cls)
    vars(column).update(state)
    return column
