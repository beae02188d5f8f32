"""Sends joblib's batches so that arrays behave as joblib's users expect.

A large array is copied into shared memory once for all batches of a call, and arrives as a read-only `numpy.memmap`.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from mpqueue._channel.files import has_leases
from mpqueue._channel.segment import LINUX
from mpqueue._codec import sparse
from mpqueue._codec.arrays import goes_by_reference
from mpqueue._codec.caller import CallerCodec
from mpqueue._codec.pickler import REDUCERS, Pickler, Reduction
from mpqueue._codec.values import codecs, embedded

_MOST_FILES = 32  # Each takes a descriptor or two.


class SharedCopies:
    """The shared copies of large arrays. Each lasts as long as its original, or this object."""

    def __init__(self, codec: CallerCodec, max_nbytes: int | None, folder: str | None) -> None:
        """With a `folder`, the copies are files in it."""
        self._codec, self._max_nbytes, self._folder = codec, max_nbytes, folder
        self._in_files = folder is not None or not has_leases()  # Without leases, the heap frees nothing.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def suits(self, array: Any) -> bool:
        return self._max_nbytes is not None and array.nbytes > self._max_nbytes and not array.dtype.hasobject

    def bytes_of(self, array: Any, order: str) -> Any:
        copies, key = self._copies, id(array)
        if key not in copies:
            if self._in_files and len(copies) >= _MOST_FILES:
                copies.pop(next(iter(copies.copy())), None)
            original = weakref.ref(array, lambda _: copies.pop(key, None))
            copies[key] = original, self._share(array.ravel(order).view("uint8"))
        return copies[key][1]

    def _share(self, flat: Any) -> Any:
        if not (self._in_files and flat.size):
            return self._codec.share(flat, None, None)
        import numpy

        if self._folder is not None:
            os.makedirs(self._folder, exist_ok=True)
        # A file without a name cannot be left behind, but only on Linux can workers open it.
        create: Any = tempfile.TemporaryFile if LINUX else tempfile.NamedTemporaryFile
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(create(dir=self._folder))
            file.write(flat)
            file.flush()
            mapped = numpy.memmap(file, "uint8", "r")
            if not LINUX:
                weakref.finalize(mapped.base, cleanup.pop_all().close)
        return mapped

    def clear(self) -> None:
        self._copies.clear()


class Calls(NamedTuple):
    """Arrives as the calls alone."""

    calls: Callable[[], Any]
    copies: SharedCopies


class _BatchPickler(Pickler):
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
        if sparse.will_sort_itself(value):  # It could not, with arrays that are read-only.
            return embedded(codecs[self.codec.key].pack(value, 256), self)
        return super().reducer_override(value)


def _reduce(outer: Pickler, batch: Calls) -> Reduction:
    pickler = _BatchPickler(outer.codec)
    pickler.copies = batch.copies
    return embedded(codecs[outer.codec.key].pack_with(pickler, batch.calls, 256), outer)


REDUCERS[Calls] = _reduce


def _read_only_view(shape: Any, dtype: Any, shared: Any, order: Any) -> Any:
    import numpy

    # Behind this owner the pool does not see shared memory, so a result that holds the array gets its own.
    interface = {**shared.__array_interface__, "data": (shared.ctypes.data, True)}
    owner = SimpleNamespace(__array_interface__=interface, shared=shared, flush=lambda: None)
    array = numpy.ndarray(shape, dtype, numpy.asarray(owner), order=order).view(numpy.memmap)
    vars(array).update(_mmap=owner, mode="r", offset=0)  # With these, its slices are memmaps too.
    return array
