"""Hashes of the elements of NumPy arrays, and of memory that jobs share with the caller."""

from __future__ import annotations

import functools
import sys
import time
from collections import OrderedDict
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest

from .._codec.memory import bases_of
from .._state.attributes import is_instance

WRITES_LOST = (
    "this run's results are not kept, because a shared array was written to, which a later run could not restore. "
    "Return the data, or write it to a memmap that the function reaches and give version="
)

_STRIDE = 1 << 16
_MOST_RECENT = 8
_PAUSE = 20  # times as long as a hash has taken


def hash_of_array(array: Any) -> bytes:
    """Its elements count in C order, however they lie."""
    numpy, state = sys.modules["numpy"], xxh3_128()
    array = numpy.ndarray.view(array, numpy.ndarray)
    if array.dtype.names:  # The padding between fields holds anything.
        state.update(b"".join(hash_of_array(array[name]) for name in array.dtype.names))
    elif array.nbytes and array.flags.c_contiguous:
        state.update(array.reshape(-1).view("u1"))
    elif array.nbytes:
        for part in numpy.nditer(array, ["external_loop", "buffered"], buffersize=_STRIDE, order="C"):
            state.update(numpy.ascontiguousarray(part).view("u1"))
    return state.digest()


def memmap_under(array: Any) -> Any:
    """The whole `numpy.memmap` in which the array lies, if jobs can write to its file."""
    whole = [each for each in bases_of(array) if is_instance(each, "numpy", "memmap")]
    return whole[-1] if whole and whole[-1].filename and whole[-1].mode in ("r+", "w+") else None


class SharedContents:
    """What shared memory held when its `digest` was first asked for. Jobs may write to it.

    It is an array, a `multiprocessing.shared_memory.SharedMemory`, or anything with a buffer.
    """

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self._due = 0.0

    @functools.cached_property
    def digest(self) -> bytes:
        return self._hash()

    def has_changed(self, *, thorough: bool) -> bool:
        """Unless it is `thorough`, it looks only so often that this takes a twentieth of the time."""
        began, flags = time.monotonic(), getattr(self.memory, "flags", None)
        if (flags and not flags.writeable) or (began < self._due and not thorough):
            return False
        try:
            changed = self._hash() != self.digest
        except (TypeError, ValueError):  # It has been closed.
            return False
        self._due = began + _PAUSE * (time.monotonic() - began)
        return changed

    def _hash(self) -> bytes:
        if hasattr(self.memory, "dtype"):
            return hash_of_array(self.memory)
        return xxh3_128_digest(getattr(self.memory, "buf", self.memory))


class RecentArrays:
    """A large shared array may be a part of every item, at no cost to the pool. It is hashed only once."""

    def __init__(self) -> None:
        self._by_address: OrderedDict[int, SharedContents] = OrderedDict()

    def contents_of(self, array: Any) -> SharedContents:
        known = self._by_address
        known[id(array)] = contents = known.pop(id(array), None) or SharedContents(array)
        if len(known) > _MOST_RECENT:
            known.popitem(last=False)
        return contents

    def all(self) -> list[SharedContents]:
        return list(self._by_address.values())
