"""cloudpickle, taught what a pool needs: shared namespaces, classes with one identity, writable arrays."""

from __future__ import annotations

import copyreg
import functools
import marshal
import pickle
import random
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import cloudpickle
from cloudpickle.cloudpickle import _dynamic_class_reduce

from . import exceptions, functions, naming

if TYPE_CHECKING:
    from .values import Codec

Reduction = tuple[Any, ...]

_OUT_OF_BAND = 2048  # smaller buffers are cheaper inside the pickle
_NO_NAMES: frozenset[str] = frozenset()
_HEAP_TYPE = 1 << 9
CACHED_FUNCTION = type(functools.cache(abs))

# cloudpickle's own table is a ChainMap, which costs a microsecond for each object that is not in it.
_CLOUD_REDUCERS = {
    cls: reducer
    for cls, reducer in cloudpickle.Pickler.dispatch_table.items()
    if cls not in copyreg.dispatch_table
}
# Connections, sockets and whatever else libraries have taught `multiprocessing` to send.
_PROCESS_REDUCERS = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = copyreg.dispatch_table
    dump = pickle.Pickler.dump

    def __init__(
        self, codec: Codec, bundle: dict[int, Any] | None = None, *, out_of_band: bool = True
    ) -> None:
        self.codec = codec
        self.bundle = bundle
        """While classes and functions are being defined for the other end: those, by their tokens."""
        self.pieces: list[bytes] = []
        self.buffers: list[memoryview] = []
        self.pins: list[Any] = []
        self.names = _NO_NAMES
        # Large strings of bytes are handed to `write` as they are, so the arena gets the only copy.
        file = types.SimpleNamespace(write=self.pieces.append)
        super().__init__(file, 5, functools.partial(_keep_in_band, self.buffers) if out_of_band else None)

    def reset(self) -> None:
        self.memo: Any = {}  # `clear_memo` would keep, and wipe each time, the largest table ever needed
        self.globals_ref: dict[int, Any] = {}
        self.pieces.clear()
        self.buffers.clear()
        self.pins = []
        self.names = _NO_NAMES

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.FunctionType:
            return self._reduce_function(obj)
        if issubclass(cls, type):
            if not obj.__flags__ & _HEAP_TYPE or self._goes_by_name(obj):
                return super().reducer_override(obj)
            return self.codec.refer(obj, self) or functions.without_hooks(_dynamic_class_reduce(obj))
        if reducer := REDUCERS.get(cls):
            return reducer(self, obj)
        if (hasattr(cls, "__array_finalize__") or cls.__name__ == "RandomState") and (
            reduction := self.codec.arrays.reduce(obj, self.pins)
        ):
            return reduction
        if issubclass(cls, BaseException):
            return exceptions.reduce(obj)
        reducer = _CLOUD_REDUCERS.get(cls) or _PROCESS_REDUCERS.get(cls)
        return reducer(obj) if reducer else NotImplemented

    def _goes_by_name(self, obj: Any) -> bool:
        return naming.is_importable(obj) and not self.codec.is_newer_than_workers(obj)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if function.__globals__.get("__package__") == __package__ and "<" not in function.__qualname__:
            return NotImplemented  # one of the functions that rebuild things, and are in most pickles
        if self._goes_by_name(function):
            return super().reducer_override(function)
        if naming.is_script_global(function) and (reference := self.codec.refer(function, self)):
            return reference
        module = naming.home_of(function)
        if module is None or self.codec.is_newer_than_workers(function):
            return self._dynamic_function_reduce(function)
        if module == "functools" and hasattr(function, "registry"):
            return functions.reduce_dispatcher(function)
        self.codec.note(function, self)
        return functions.reduce(function, module, whole=self.bundle is not None)

    def _reduce_code(self, code: types.CodeType) -> Any:
        reference = self.codec.refer(code, self) if self.bundle is None else None
        return reference or (marshal.loads, (marshal.dumps(code),))

    def _reduce_cached(self, cached: Any) -> Any:
        if self._goes_by_name(cached):
            return NotImplemented
        return self.codec.refer(cached, self) or functions.reduce_cached(cached)

    def _reduce_sentinel(self, sentinel: object) -> Any:
        named = any(value is sentinel for value in list(naming.script_globals().values()))
        return (named and self.codec.refer(sentinel, self)) or NotImplemented

    def _reduce_generator(self, generator: random.Random) -> Any:
        # `random.random` and its like are methods of one hidden generator. A copy would repeat its numbers.
        return (
            (getattr, (sys.modules["random"], "_inst"))
            if generator is vars(random)["_inst"]
            else NotImplemented
        )


REDUCERS: dict[type, Any] = {
    types.CodeType: Pickler._reduce_code,
    types.CellType: lambda _, cell: functions.reduce_cell(cell),
    types.MethodType: lambda _, method: functions.reduce_method(method),
    CACHED_FUNCTION: Pickler._reduce_cached,
    object: Pickler._reduce_sentinel,
    random.Random: Pickler._reduce_generator,
}


def _keep_in_band(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    flat = buffer.raw()
    if len(flat) < _OUT_OF_BAND:
        return True
    buffers.append(flat)
    return False
