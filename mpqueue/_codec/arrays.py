"""NumPy arrays: private ones arrive writable, and shared ones arrive as views of the same memory.

NumPy is never imported on a job's way unless the job has an array.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import TYPE_CHECKING, Any

from .._shm.arena import REFERENCE, Arena, Block
from .._shm.segment import map_range

if TYPE_CHECKING:
    from .pickler import Pickler

_ZEROS = 1 << 20


class Mapping:
    """A block mapped into this process, and the base of arrays over it. It may outlive its pool."""

    def __init__(self, key: int, arena: Arena, reference: bytes, block: Block | None = None) -> None:
        _, on_disk, _, offset, size, _ = REFERENCE.unpack(reference)
        self.key, self.reference, self._block = key, reference, block
        self._memory = map_range(arena.files[on_disk], offset, size)
        self.address = ctypes.addressof(self._memory)
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, False),
            "shape": (size,),
            "typestr": "|u1",
        }

    def view(self, shape: Any, dtype: Any, offset: int = 0, strides: Any = None) -> Any:
        import numpy

        return numpy.ndarray(shape, dtype, numpy.asarray(self), offset, strides)


def share(key: int, arena: Arena, array: Any, shape: Any, dtype: Any) -> tuple[Mapping, Any]:
    """A new shared array: a copy of `array`, or zeros."""
    import numpy

    if (array is None) == (shape is None):
        raise TypeError(
            f"share() takes either an array or shape=, got {'neither' if array is None else 'both'}"
        )
    if array is None:
        source = numpy.broadcast_to(numpy.zeros((), dtype), shape)
    else:
        source = numpy.asarray(array, dtype, order="C")
    if source.dtype.hasobject:
        raise TypeError(f"share() takes an array of plain data, got dtype {source.dtype}")
    # Writing every page now reserves it. Whole pages, because a mapping begins on one.
    size = max(source.nbytes, mmap.PAGESIZE)
    pieces = [] if array is None else [source.reshape(-1).view(numpy.uint8).data]
    megabytes, rest = divmod(size - sum(map(len, pieces)), _ZEROS)
    block = arena.store([*pieces, *([bytes(_ZEROS)] * megabytes), bytes(rest)])
    mapping = Mapping(key, arena, block.reference, block)
    return mapping, mapping.view(source.shape, source.dtype)


def reduce(obj: Any, pickler: Pickler) -> Any:
    """How to send an object of NumPy's, or `None` for its own way."""
    if (numpy := sys.modules.get("numpy")) is None:
        return None
    if not isinstance(obj, numpy.ndarray):
        legacy = sys.modules.get("numpy.random.mtrand")
        # The hidden generator behind `numpy.random.rand` and its like. A copy would repeat its numbers.
        return (getattr, (legacy, "_rand")) if legacy and obj is legacy._rand else None
    mapping = mapping_under(obj)
    if mapping and (mapping.key != pickler.codec.key or not obj.size):
        mapping = None
    if type(obj) is not numpy.ndarray:
        plain = numpy.ndarray.view(obj, numpy.ndarray)
        return mapping and (_as_subclass, (plain, type(obj), getattr(obj, "__dict__", None)))
    if mapping:
        pickler.pins.append(mapping)
        offset = obj.__array_interface__["data"][0] - mapping.address
        return _view, (mapping.key, mapping.reference, obj.shape, obj.dtype, offset, obj.strides)
    flags = obj.flags
    if flags.writeable and flags.forc:
        return None
    return obj.copy().__reduce_ex__(5)


def mapping_under(array: Any) -> Mapping | None:
    base = array.base
    while base is not None and not isinstance(base, Mapping):
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return base


def _as_subclass(plain: Any, cls: type, attributes: dict[str, Any] | None) -> Any:
    array = plain.view(cls)
    if attributes:
        vars(array).update(attributes)
    return array


def _view(key: int, reference: bytes, *geometry: Any) -> Any:
    from .values import codecs

    return codecs[key].mapping(reference).view(*geometry)
