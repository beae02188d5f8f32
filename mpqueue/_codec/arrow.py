"""Arrow's buffers and pandas' columns of them. A buffer in shared memory travels as the array that it is laid over."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import memory

_SHORT = 4096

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
    if shared:
        return _column, (type(column), state)
    if strings := _parts_of_strings(state.pop("_pa_array", None)):
        return _column_of_strings, (type(column), state, *strings)
    return NotImplemented


def _parts_of_strings(chunked: Any) -> tuple[Any, Any] | None:
    """The offsets and text of a short column of strings. To join and pickle it in pandas' way takes far longer."""
    if chunked is None or chunked.num_chunks != 1 or chunked.null_count or not 0 < len(chunked) <= _SHORT:
        return None
    if type(chunk := chunked.chunk(0)).__name__ != "LargeStringArray":
        return None
    numpy, (_, offsets, text) = sys.modules["numpy"], chunk.buffers()
    ends = numpy.frombuffer(offsets, "q", len(chunk) + 1, 8 * chunk.offset)
    first, last = ends.item(0), ends.item(-1)
    return ends - first, numpy.frombuffer(text or b"", "B", last - first, first).copy()


def _column_of_strings(cls: Any, state: dict[str, Any], offsets: Any, text: Any) -> Any:
    import pyarrow

    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(text)]
    chunk = pyarrow.Array.from_buffers(pyarrow.large_string(), len(offsets) - 1, buffers, 0)
    return _column(cls, {**state, "_pa_array": pyarrow.chunked_array([chunk])})


def _column(cls: Any, state: dict[str, Any]) -> Any:
    column = cls.__new__(cls)
    vars(column).update(state, _cache={})
    return column
