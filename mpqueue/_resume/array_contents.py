"""Hashes of the elements of NumPy arrays, for `fingerprint.py`."""

from __future__ import annotations

import sys
import time
from collections import OrderedDict
from typing import Any

from xxhash import xxh3_128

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


class SharedContents:
    """What an array in shared memory held at one time. Jobs may write to it."""

    def __init__(self, array: Any) -> None:
        self.digest = hash_of_array(array)
        self._array = array
        self._due = 0.0

    def has_changed(self, *, thorough: bool) -> bool:
        """Unless it is `thorough`, it looks only so often that this takes a twentieth of the time."""
        began = time.monotonic()
        if not self._array.flags.writeable or (began < self._due and not thorough):
            return False
        changed = hash_of_array(self._array) != self.digest
        self._due = began + _PAUSE * (time.monotonic() - began)
        return changed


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
