"""Copies an object so that all its arrays lie in shared memory."""

from __future__ import annotations

import copyreg
import io
import numbers
import pickle
import sys
import types
import weakref
from typing import Any

from . import arrow, memory, sparse, tensors
from .arrays import CallerArrays
from .exceptions import untravelled
from .values import ATOMS

_KEPT = (type, types.FunctionType, types.ModuleType)
_CONSTANTS = {"NAType", "NaTType", "Decimal", "UUID", "Timestamp", "date", "datetime", "time", "str_"}

_frozen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def share(arrays: CallerArrays, value: Any, shape: Any, dtype: Any) -> Any:
    """A copy of `value`, or an array of zeros."""
    if value is None or shape is not None or _becomes_array(value, dtype):
        return arrays.share(value, shape, dtype)
    file = io.BytesIO()
    pickler = _SharingPickler(file, arrays)
    try:
        pickler.dump(value if dtype is None else value.astype(dtype))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise untravelled(
            pickle.PicklingError, f"the {type(value).__name__} given to share()", error
        ) from error
    file.seek(0)
    return _SharingUnpickler(file, pickler.parts).load()


def is_kept(obj: object) -> bool:
    """Whether it is code or a sentinel, which a copy has in common with its original."""
    return isinstance(obj, _KEPT) or type(obj) is object


def _can_freeze(obj: Any) -> bool:
    """Whether it is an array of Python objects that cannot change, such as strings."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(obj) is not numpy.ndarray or obj.dtype != object:
        return False
    return all(cls in ATOMS or cls.__name__ in _CONSTANTS for cls in set(map(type, obj.flat)))


def freeze(items: list[Any], shape: tuple[int, ...]) -> Any:
    """Python objects cannot lie in shared memory, so their array refuses the writes that others would not see."""
    import numpy

    array = numpy.empty(len(items), object)
    array[:] = items
    array.flags.writeable = False
    _frozen[id(array)] = array
    return array.reshape(shape)


def is_frozen(array: Any) -> bool:
    """Whether it is a view of an array that `freeze` has made."""
    return id(array.base) in _frozen and not array.base.flags.writeable


class Frozen:
    """Loads as a frozen copy of an array."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (self._array.ravel().tolist(), self._array.shape)


def _becomes_array(value: object, dtype: Any) -> bool:
    if type(value) is list or isinstance(value, numbers.Number):
        return True
    numpy = sys.modules.get("numpy")
    if numpy and (type(value) in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic)):
        return True
    return dtype is not None and not hasattr(value, "astype")


class _SharingPickler(pickle.Pickler):
    """Its pickle is loaded in this process, so the shared arrays and the user's code are handed over as they are."""

    def __init__(self, file: io.BytesIO, arrays: CallerArrays) -> None:
        super().__init__(file, 5)
        self.parts: dict[int, tuple[Any, Any]] = {}
        """Originals and what replaces them, by the addresses of the originals."""
        self._arrays = arrays

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) in ATOMS:
            return None
        if id(obj) not in self.parts:
            if (part := self._replace(obj)) is None:
                return None
            self.parts[id(obj)] = obj, part
        return id(obj)

    def reducer_override(self, obj: Any) -> Any:
        if tensors.is_torchs(type(obj)):
            return tensors.reduce_over_storage(obj)
        if sparse.will_sort_itself(obj):
            ordered = obj.copy()
            ordered.sum_duplicates()
            return copyreg.__newobj__, (type(obj),), vars(obj) | vars(ordered)  # type: ignore[attr-defined]
        # The pickle of a subclass of `ndarray` has its data as bytes.
        numpy = sys.modules.get("numpy")
        if numpy is None or not isinstance(obj, numpy.ndarray) or obj.dtype.hasobject:
            return NotImplemented
        attributes = memory.without_mapping(getattr(obj, "__dict__", {}))
        if (masked := sys.modules.get("numpy.ma")) and isinstance(obj, masked.MaskedArray):
            if obj is masked.masked:
                return NotImplemented
            attributes["_mask"] = masked.getmaskarray(obj)  # A mask that a job had to make would be private.
        return memory.view_as, (type(obj), numpy.ndarray.view(obj, numpy.ndarray), attributes)

    def _replace(self, obj: Any) -> Any:
        if is_kept(obj):
            return obj
        if tensors.is_storage(obj):
            return obj.clone().share_memory_()
        if arrow.is_buffer(type(obj)) and obj.size:
            return arrow.buffer_over(self._arrays.share(memoryview(obj).cast("B"), None, None))
        numpy = sys.modules.get("numpy")
        if numpy is None or type(obj) not in (numpy.ndarray, numpy.memmap):
            return None
        if obj.dtype.hasobject:
            return freeze(obj.ravel().tolist(), obj.shape) if _can_freeze(obj) else None
        if obj.flags.fnc:
            return self._arrays.share(obj.T, None, None).T
        return self._arrays.share(obj, None, None)


class _SharingUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, parts: dict[int, tuple[Any, Any]]) -> None:
        super().__init__(file)
        self._parts = parts

    def persistent_load(self, address: int) -> Any:
        return self._parts[address][1]
