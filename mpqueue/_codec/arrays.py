"""NumPy arrays: private ones arrive writable, and those in shared memory or a mapped file arrive as views of it.

The caller pins the memory of each view that it sends, until the job's result is loaded. So a worker can return a
view of what came with its job by reference alone. Any other view may be of memory that the caller no longer has
by then, and goes with a copy for that case.

NumPy is never imported on a job's way unless the job has an array.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import resource
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from .._channel.files import FileRange
from .._channel.heap import Chunk, Heap, HeapReader
from .._channel.mapping import Mapping
from . import copies, memory

if TYPE_CHECKING:
    from typing import Protocol

    class _HasArrays(Protocol):
        @property
        def arrays(self) -> Arrays: ...


_ends: weakref.WeakValueDictionary[int, Arrays] = weakref.WeakValueDictionary()
"""This process's end of each pool, by the key with which pickles name it."""
_mapped: weakref.WeakValueDictionary[Hashable, Mapping] = weakref.WeakValueDictionary()
"""The writable mappings that this process holds, by their sources."""
_held_files: weakref.WeakValueDictionary[int, _HeldFile] = weakref.WeakValueDictionary()
"""The mapped files that jobs are using, by the IDs of their owners."""

ANOTHER_FILE = object()
"""Among a value's pins, once for each file that no earlier job is using."""
_FILE_WEIGHT = 1 << 19


def weight_of(pins: list[Any] | None) -> int:
    """The bytes that a map counts for an item's mapped files, or it would read ahead until descriptors ran out."""
    return sum(_FILE_WEIGHT for pin in pins if pin is ANOTHER_FILE) if pins else 0


def goes_by_reference(array: Any, codec: _HasArrays) -> bool:
    """Whether the codec would send this `ndarray` without copying its data. False if it cannot be sent."""
    try:
        return codec.arrays.refer(array, []) is not None
    except (OSError, ValueError):
        return False


def end_of(pool: int) -> Arrays | None:
    return _ends.get(pool)


def chunk_at(address: int, size: int) -> Any:
    """An array of those bytes, if they lie in a pool's shared memory."""
    for mapping in list(_mapped.values()) if _mapped else ():
        if (
            isinstance(mapping.source, Chunk)
            and 0 <= (at := address - mapping.address) <= mapping.size - size
        ):
            return sys.modules["numpy"].asarray(mapping)[at : at + size]
    return None


class Arrays:
    """What both ends of a pool have in common. By itself, it copies every array."""

    def __init__(self, key: int) -> None:
        self.key = key
        _ends[key] = self

    def reduce(self, obj: object, pins: list[Any]) -> Any:
        """How to send an object of NumPy's, or `None` for its own way."""
        if (numpy := sys.modules.get("numpy")) is None:
            return None
        if type(obj) is numpy.ndarray and copies.owns_memory(obj):
            return copies.reduce_array(obj)
        if not isinstance(obj, numpy.ndarray):
            legacy = sys.modules.get("numpy.random.mtrand")
            # The hidden generator behind `numpy.random.rand` and its like. A copy would repeat its numbers.
            return (getattr, (legacy, "_rand")) if legacy and obj is legacy._rand else None  # noqa: SLF001
        if obj.base is not None and (view := self.refer(obj, pins)):
            if type(obj) is numpy.ndarray:
                return _view, view
            return _view_as, (type(obj), memory.without_mapping(getattr(obj, "__dict__", {})), *view)
        if obj.base is not None and self.loses_writes(obj):
            return _read_only, (obj.copy(),)
        if type(obj) is numpy.memmap and obj.filename is None:  # as a copy of one is, or joblib's
            obj = obj.view(numpy.ndarray)
        return copies.reduce_array(obj) if type(obj) is numpy.ndarray else None

    def refer(self, array: Any, pins: list[Any]) -> tuple[Any, ...] | None:
        """The arguments of `_view` for the array, or `None` if it is to be copied."""
        return None

    def loses_writes(self, array: Any) -> bool:
        """Whether writes to the array are meant to be seen by this end, so that a copy must refuse them."""
        return False

    def mapping(self, source: Any) -> Mapping | None:
        """The memory that a view from the other end lies in."""
        return _mapped.get(source)

    def _geometry(self, array: Any, source: Any, start: int) -> tuple[Any, ...]:
        # A plain tuple is pickled several times faster than a named one, and a letter than a dtype.
        source = tuple(source) if isinstance(source, tuple) else source
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
        return self.key, source, array.shape, dtype, memory.address_of(array) - start, array.strides


class CallerArrays(Arrays):
    def __init__(self, key: int, files: tuple[int, int], inherited: dict[int, Callable[[], Any]]) -> None:
        super().__init__(key)
        self.heap = Heap(key, files)
        self._inherited = inherited

    def loses_writes(self, array: Any) -> bool:
        mapped = isinstance(memory.owner_of(array), (Mapping, mmap.mmap))
        return mapped and array.flags.writeable and memory.is_shared(array)

    def share(self, array: Any, shape: Any, dtype: Any) -> Any:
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
        contents = b"" if array is None else source.reshape(-1).view(numpy.uint8).data
        mapping, offset = self.heap.allocate(source.nbytes, contents)
        _mapped[mapping.source] = mapping
        return numpy.ndarray(source.shape, source.dtype, numpy.asarray(mapping), offset)

    def refer(self, array: Any, pins: list[Any]) -> tuple[Any, ...] | None:
        owner = memory.owner_of(array)
        if not isinstance(owner, (Mapping, mmap.mmap)) or not array.size or array.dtype.hasobject:
            return None
        if isinstance(owner, mmap.mmap):
            if (found := memory.file_under(array, owner)) is None:
                return self._refer_to_inherited(array)
        elif isinstance(owner.source, FileRange):  # this process is another pool's worker
            found = owner.address, owner.source
        elif isinstance(owner.source, Chunk) and owner.source.pool == self.key:
            pins.append(owner)
            return self._geometry(array, owner.source, owner.address)
        elif isinstance(owner.source, Chunk) and (file := memory.file_of_chunk(owner)):
            pins.append(owner)
            found = owner.address, file
        else:
            return None
        return self._refer_to_file(array, owner, *found, pins)

    def _refer_to_inherited(self, array: Any) -> tuple[Any, ...] | None:
        """Anonymous shared memory has no name, but forked workers have it at the same address."""
        if self.loses_writes(array):
            for base in memory.bases_of(array):
                holder = self._inherited.get(id(base))
                if holder and holder() is base and type(base) is type(array) and base.flags.forc:
                    start = memory.address_of(base)
                    return self._geometry(array, Mapping(start, base.nbytes, None, None), start)
        return None

    def mapping(self, source: Any) -> Mapping | None:
        mapping = _mapped.get(source)
        if _is_file(source) and (mapping is None or _is_closed(mapping)):
            file = FileRange(*source)
            return None if mapping is None and file.returnable else file.map(private=False)
        return mapping

    def _refer_to_file(
        self, array: Any, owner: Any, address: int, file: FileRange, pins: list[Any]
    ) -> tuple[Any, ...] | None:
        writable = array.flags.writeable
        if not writable and _pickles_itself(array.__class__):
            return None
        held = _held_files.get(id(owner))
        if held is None or held.file.size != file.size:
            pins.append(ANOTHER_FILE)
            # Each that is held takes a descriptor, and a queue of jobs over many files must not use them all up.
            if len(_held_files) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4 > 0:
                return self._geometry(array, file._replace(returnable=False), address) if writable else None
            held = _held_files[id(owner)] = _HeldFile(array, owner, address, file)
        pins.append(held)
        if not held.file.returnable:  # `multiprocessing` reuses the memory of an array that is dropped
            pins += [base for base in memory.bases_of(array) if isinstance(base, ctypes.Array)]
        return self._geometry(array, held.file if writable else held, address)


class WorkerArrays(Arrays):
    def __init__(self, key: int, files: tuple[int, int]) -> None:
        super().__init__(key)
        self.borrowed: dict[Hashable, Mapping] = {}
        """What came with the running job. Clear it when the job ends, or its memory is never given back."""
        self._heap = HeapReader(files)

    def refer(self, array: Any, pins: list[Any]) -> tuple[Any, ...] | None:
        owner = memory.owner_of(array)
        if not array.size:
            return None
        if isinstance(owner, mmap.mmap):
            memory.file_under(array, owner)  # an error is better than SIGBUS in the copying
        if not isinstance(owner, Mapping):
            return None
        source = owner.source
        ours = isinstance(source, Chunk) and source.pool == self.key
        if not (ours or (isinstance(source, FileRange) and source.returnable)):
            return None
        view = self._geometry(array, source, owner.address)
        return view if source in self.borrowed else (*view, sys.modules["numpy"].array(array))

    def mapping(self, source: Any) -> Mapping:
        if (mapping := self.borrowed.get(source)) is None:
            mapping = _mapped.get(source)
            if mapping is None or _is_closed(mapping):
                mapping = _mapped[source] = self._map(source)
            self.borrowed[source] = mapping
        return mapping

    def _map(self, source: Any) -> Mapping:
        return FileRange(*source).map(private=False) if _is_file(source) else self._heap.map(Chunk(*source))


class _HeldFile:
    """Keeps a mapped file open while jobs need it, so that it may be removed before they start.

    It loads as a copy-on-write mapping of the file, which the read-only views in one pickle share.
    """

    def __init__(self, array: Any, owner: Any, address: int, file: FileRange) -> None:
        self.file, self._owner = file, owner
        if isinstance(owner, Mapping):
            return
        whole = memory.bases_of(array)[-2]
        self.file = file._replace(holder=os.getpid())
        if not isinstance(whole, sys.modules["numpy"].memmap):
            # Programs close a `SharedMemory` or an `mmap` by hand, and its descriptor with it.
            weakref.finalize(self, os.close, self.file.open(os.O_RDONLY)).atexit = False
        elif whole.mode != "r":
            self.file = self.file._replace(returnable=True)
            self._mapping = _mapped.setdefault(self.file, Mapping(address, file.size, self.file, owner))

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_privately, tuple(self.file)


def _is_file(source: tuple[Any, ...]) -> bool:
    return isinstance(source[0], str)


def _is_closed(mapping: Mapping) -> bool:
    return isinstance(mapping.keep, mmap.mmap) and mapping.keep.closed


@functools.lru_cache(maxsize=16)
def _pickles_itself(cls: Any) -> bool:
    """Whether it is another library's subclass, whose attributes may not travel without its help."""
    return any(
        base.__module__.partition(".")[0] not in ("numpy", "builtins")
        and vars(base).keys() & {"__reduce__", "__reduce_ex__"}
        for base in cls.__mro__
    )


def _map_privately(*file: Any) -> Mapping:
    return FileRange(*file).map(private=True)


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _view(key: int, source: Any, shape: Any, dtype: Any, offset: int, strides: Any, copy: Any = None) -> Any:
    import numpy

    mapping = source if isinstance(source, Mapping) else _ends[key].mapping(source)
    if mapping is None:
        if copy is None:
            raise ValueError("the memory under a shared array is gone")
        return copy
    array = numpy.ndarray(shape, dtype, numpy.asarray(mapping), offset, strides)
    if mapping.backed < mapping.size:
        memory.require_backed(array, mapping.address + mapping.backed)
    return array


def _view_as(cls: type, attributes: dict[str, Any], *view: Any) -> Any:
    array, memmap = memory.view_as(cls, _view(*view), attributes), sys.modules["numpy"].memmap
    if isinstance(array, memmap) and isinstance(owner := memory.owner_of(array), Mapping):
        vars(array).update(_mmap=owner, flush=owner.flush)
    return array
