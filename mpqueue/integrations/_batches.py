"""Sends joblib's batches so that arrays behave as joblib's users expect.

A large array is copied into shared memory once for all batches of a call, and arrives read-only.
"""

from __future__ import annotations

import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from mpqueue._codec.arrays import goes_by_reference
from mpqueue._codec.caller import CallerCodec
from mpqueue._codec.pickler import REDUCERS, Pickler, Reduction
from mpqueue._codec.values import codecs, embedded


class SharedCopies:
    """The shared copies of large arrays. Each lasts as long as its original, or this object."""

    def __init__(self, codec: CallerCodec, max_nbytes: int | None, folder: str | None) -> None:
        """With a `folder`, the copies are files in it."""
        self._codec, self._max_nbytes, self._folder = codec, max_nbytes, folder
        self._copies: dict[int, tuple[Any, Any]] = {}

    def suits(self, array: Any) -> bool:
        return self._max_nbytes is not None and array.nbytes > self._max_nbytes and not array.dtype.hasobject

    def bytes_of(self, array: Any, order: str) -> Any:
        copies, key = self._copies, id(array)
        if key not in copies:
            original = weakref.ref(array, lambda _: copies.pop(key, None))
            copies[key] = original, self._share(array.ravel(order).view("uint8"))
        return copies[key][1]

    def _share(self, flat: Any) -> Any:
        if self._folder is None or not flat.size:
            return self._codec.share(flat, None, None)
        import numpy

        os.makedirs(self._folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as file:  # it has no name, so it cannot be left behind
            file.write(flat)
            file.flush()
            return numpy.memmap(file, "uint8", "r")

    def clear(self) -> None:
        self._copies.clear()


class Batch(NamedTuple):
    """Arrives as the calls alone."""

    calls: Callable[[], Any]
    copies: SharedCopies


class _BatchPickler(Pickler):
    process_reducers: Mapping[type, Any] = {}  # with them, a tensor would be shared, which on loky it is not
    copies: SharedCopies

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        if (
            numpy
            and type(value) in (numpy.ndarray, numpy.memmap)
            and self.copies.suits(value)
            and not goes_by_reference(value, self.codec)
        ):
            order = "F" if value.flags.f_contiguous else "C"
            return _read_only_view, (value.shape, value.dtype, self.copies.bytes_of(value, order), order)
        return super().reducer_override(value)


def _reduce(outer: Pickler, batch: Batch) -> Reduction:
    pickler = _BatchPickler(outer.codec)
    pickler.copies = batch.copies
    return embedded(codecs[outer.codec.key].pack_with(pickler, batch.calls, 256), outer)


REDUCERS[Batch] = _reduce


def _read_only_view(shape: Any, dtype: Any, shared: Any, order: Any) -> Any:
    import numpy

    # Behind this owner the pool does not see shared memory, so a result that holds the array gets its own.
    interface = {**shared.__array_interface__, "data": (shared.ctypes.data, True)}
    owner = SimpleNamespace(__array_interface__=interface, shared=shared)
    return numpy.ndarray(shape, dtype, numpy.asarray(owner), order=order)
