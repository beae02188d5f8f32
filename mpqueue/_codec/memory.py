"""Whose memory an array lies in."""

from __future__ import annotations

import ctypes
import mmap
import sys
import weakref
from typing import Any

from .._channel import files
from .._channel.files import FileRange, SharedArea
from .._channel.mapping import Mapping
from .._channel.segment import LINUX
from .._tuples import NamedTuple

_PRIVATE = frozenset({type(None), bytes, bytearray})


class _Known(NamedTuple):
    watch: weakref.ref[Any]
    address: int
    size: int
    area: SharedArea | None
    file: FileRange | None


_known: dict[int, _Known] = {}
"""By the ID of the memory's owner, because asking the kernel takes a millisecond."""
_chunks: weakref.WeakKeyDictionary[Mapping, FileRange | None] = weakref.WeakKeyDictionary()


def is_shared(array: Any) -> bool:
    """Whether other processes see the same memory as this `ndarray`, and so any writes to it."""
    owner = owner_of(array)
    if type(owner) in _PRIVATE or not array.size:
        return False
    if isinstance(owner, Mapping):
        return owner.source is not None
    # Asking the kernel for each tree of a forest is slow.
    if type(owner).__module__.partition(".")[0] == "sklearn":
        return False
    if type(owner).__module__ == "pyarrow.lib" and not array.flags.writeable:  # Arrow's data never changes.
        return False
    return _look_up(array, owner).area is not None


def owner_of(array: Any) -> Any:
    """The last of the array's bases, or `None` if NumPy allocated the memory."""
    ndarray = sys.modules["numpy"].ndarray
    while isinstance(base := array.base, ndarray):
        array = base
    if base is None and array.flags.owndata:
        return None
    if type(base) is Mapping or type(base) is mmap.mmap:
        return base
    last = bases_of(array)[-1]
    return None if isinstance(last, ndarray) and last.flags.owndata else last


def bases_of(array: Any) -> list[Any]:
    """The array, and each object that the one before has its memory from."""
    bases = []
    while array is not None:
        bases.append(array)
        if isinstance(array, memoryview):
            array = array.obj
        elif isinstance(array, ctypes.Array):  # `from_buffer` keeps a view of the buffer among these
            kept = array._objects.values() if isinstance(array._objects, dict) else [array._objects]  # noqa: SLF001
            array = next((each for each in kept if isinstance(each, memoryview)), None)
        else:
            array = getattr(array, "base", None)
    return bases


def file_under(array: Any, owner: mmap.mmap) -> tuple[int, FileRange] | None:
    """The address of a shared mapping of a file, and its range. Raises if the array cannot be read."""
    if owner.closed:
        raise ValueError("the mapping under the array has been closed")
    try:
        file_size = owner.size()
    except (OSError, ValueError):  # it has no file
        return None
    known = _look_up(array, owner)
    if known.file is None:
        return None
    if file_size < known.file.offset + known.size:
        require_backed(array, known.address + file_size - known.file.offset)
    return known.address, known.file


def file_of_chunk(chunk: Mapping) -> FileRange | None:
    """How the workers of another pool find a chunk of a pool's heap."""
    if chunk not in _chunks:
        area = files.shared_area_at(chunk.address) if LINUX else None
        file = area and area.file_range(chunk.size)
        _chunks[chunk] = file and file._replace(leased=True)
    return _chunks[chunk]


def require_backed(array: Any, end_of_file: int) -> None:
    reach = sum(
        (count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True) if stride > 0
    )
    if (missing := address_of(array) + reach + array.itemsize - end_of_file) > 0:
        raise ValueError(f"the file under a mapped array was truncated, and is {missing} bytes too short")


def address_of(array: Any) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def view_as(cls: type, plain: Any, attributes: dict[str, Any]) -> Any:
    """An instance of a subclass of `ndarray` in the memory of a plain array."""
    array = plain.view(cls)
    if attributes:
        vars(array).update(attributes)
    return array


def without_mapping(attributes: dict[str, Any]) -> dict[str, Any]:
    """A masked array keeps further copies of a memmap's attributes, in two dictionaries."""
    return {
        name: without_mapping(value) if name in ("_optinfo", "_basedict") else value
        for name, value in attributes.items()
        if name not in ("_mmap", "flush")
    }


def _look_up(array: Any, owner: Any) -> _Known:
    numpy = sys.modules["numpy"]
    if not (mapped := isinstance(owner, mmap.mmap)):  # another library's object may take no weak reference
        owner = [base for base in bases_of(array) if isinstance(base, numpy.ndarray)][-1]
    key, known = id(owner), _known.get(id(owner))
    if known and (not mapped or owner.closed or len(owner) == known.size):  # an `mmap` can be resized
        return known
    whole = numpy.frombuffer(owner, "u1") if mapped else owner
    address = address_of(whole)
    area = files.shared_area_at(address) if LINUX else _declared_area(array)
    file = area.file_range(whole.nbytes) if area and mapped else None
    watch = weakref.ref(owner, lambda _, forget=_known.pop: forget(key, None))  # type: ignore[misc]
    known = _known[key] = _Known(watch, address, whole.nbytes, area, file)
    return known


def _declared_area(array: Any) -> SharedArea | None:
    """Where the kernel cannot be asked, a `numpy.memmap` is believed, if its path names a file that is open."""
    *_, whole, owner = None, *bases_of(array)
    if not isinstance(owner, mmap.mmap) or "ACCESS_COPY" in repr(owner):
        return None
    if not isinstance(whole, sys.modules["numpy"].memmap):
        # Python does not show an `mmap`'s flags. Private anonymous ones are rare, and `_channel` makes none here.
        return SharedArea("", 0)
    path = str(whole.filename or "")
    return SharedArea(
        path if files.is_open(path) else "", whole.offset - whole.offset % mmap.ALLOCATIONGRANULARITY
    )
