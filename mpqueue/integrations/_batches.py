"""Pickles joblib's batches so that arrays behave as joblib's users expect.

A `numpy.memmap` stays a view of its file, since programs write their output to one. A large array is copied
into shared memory once for all batches, and arrives read-only.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cloudpickle

from mpqueue import Pool


class SharedCopies:
    """The shared copies of large arrays. Each lasts as long as its original, or this object."""

    def __init__(self, pool: Pool, max_nbytes: int | None) -> None:
        self._pool, self._max_nbytes = pool, max_nbytes
        self._copies: dict[int, tuple[Any, Any]] = {}

    def suits(self, array: Any) -> bool:
        return self._max_nbytes is not None and array.nbytes > self._max_nbytes and not array.dtype.hasobject

    def bytes_of(self, array: Any, order: str) -> Any:
        copies, key = self._copies, id(array)
        if key not in copies:
            original = weakref.ref(array, lambda _: copies.pop(key, None))
            copies[key] = original, self._pool.share(array.ravel(order).view("uint8"))
        return copies[key][1]

    def clear(self) -> None:
        self._copies.clear()


class BatchPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, copies: SharedCopies) -> None:
        file, buffers, shared = io.BytesIO(), list[Any](), dict[Any, Any]()
        self._copies, self._file, self._buffers, self._shared = copies, file, buffers, shared
        super().__init__(file, 5, lambda buffer: buffers.append(shared.get(buffer, buffer)))

    def arguments(self, batch: Callable[[], Any]) -> list[Any]:
        """The pickle, then its buffers, which stay outside it so that the pool makes the only copy."""
        self.dump(batch)
        return [self._file.getvalue(), *self._buffers]

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if not (numpy and type(value) in (numpy.ndarray, numpy.memmap) and value.size):
            return super().reducer_override(value)
        whole = value
        while isinstance(whole.base, numpy.ndarray):
            whole = whole.base
        if getattr(whole, "mode", None) in ("r", "r+", "w+") and os.path.exists(whole.filename or ""):
            file = (
                whole.filename,
                "uint8",
                "r+" if value.flags.writeable else "r",
                whole.offset,
                whole.nbytes,
            )
            start = value.ctypes.data - whole.ctypes.data
            return _view_of_file, (type(value), value.shape, value.dtype, file, start, value.strides)
        if self._copies.suits(value):
            order = "F" if value.flags.f_contiguous else "C"
            stand_in = pickle.PickleBuffer(bytearray())
            self._shared[stand_in] = self._copies.bytes_of(value, order)
            return _read_only_view, (value.shape, value.dtype, stand_in, order)
        return NotImplemented


def _view_of_file(kind: Any, shape: Any, dtype: Any, file: Any, start: int, strides: Any) -> Any:
    import numpy

    return numpy.ndarray.__new__(kind, shape, dtype, numpy.memmap(*file), start, strides)


def _read_only_view(shape: Any, dtype: Any, shared: Any, order: Any) -> Any:
    import numpy

    # Behind this owner the pool does not see shared memory, so a result that holds the array gets its own.
    interface = {**shared.__array_interface__, "data": (shared.ctypes.data, True)}
    owner = SimpleNamespace(__array_interface__=interface, shared=shared)
    return numpy.ndarray(shape, dtype, numpy.asarray(owner), order=order)
