"""cloudpickle, taught what a pool needs: shared namespaces, classes with one identity, writable arrays."""

from __future__ import annotations

import array
import copyreg
import functools
import marshal
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar

import cloudpickle

from . import (
    arrow,
    classes,
    copies,
    exception_state,
    functions,
    jax_arrays,
    lazy_imports,
    naming,
    sentinels,
    sparse,
    tensors,
)
from .arrays import Arrays
from .modules import is_users

Reduction = tuple[Any, ...]

_NO_NAMES: frozenset[Any] = frozenset()
_HEAP_TYPE = 1 << 9
CACHED_FUNCTION = type(functools.cache(abs))

# cloudpickle's own table is a ChainMap, which costs a microsecond for each object that is not in it.
_CLOUD_REDUCERS = {
    cls: reducer
    for cls, reducer in cloudpickle.Pickler.dispatch_table.items()
    if cls not in copyreg.dispatch_table
}


class End:
    """What a pickler asks of its end of a pool."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.arrays = Arrays(key)
        self.shared_classes: set[int] = set()
        """The addresses of the classes of which `share` has made an instance. It grows while picklers are idle."""

    def goes_by_name(self, cls: type) -> bool:
        """Whether the other end finds one of the user's classes by importing it."""
        return naming.is_importable(cls)

    def refer(self, obj: object, pickler: Pickler) -> Reduction | None:
        """How the other end finds its twin of a class or code object; `None` sends a copy."""
        return None

    def refer_to_value(self, obj: object, variable: tuple[str, str], pickler: Pickler) -> Reduction | None:
        """The same for a function or sentinel that is the value of one of the user's variables."""
        return naming.look_up, variable

    def refer_to_shared(self, obj: object, pickler: Pickler) -> Reduction | None:
        """The same for an instance of one of the `shared_classes`."""
        return None

    def reducer_for(self, cls: type) -> Callable[[Any], Any] | None:
        """For the instances of a class that would otherwise go in pickle's own way."""
        return None

    def note(self, obj: object, pickler: Pickler) -> None:
        """One of the user's classes or modules is being pickled, or a function of the user's is being copied."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = copyreg.dispatch_table
    dump = pickle.Pickler.dump
    protocol = 5
    process_reducers: Mapping[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]  # noqa: SLF001
    """For connections, sockets and whatever else libraries have taught `multiprocessing` to send."""

    def __init__(self, codec: End, bundle: dict[int, Any] | None = None, *, out_of_band: bool = True) -> None:
        self.codec = codec
        self.bundle = bundle
        """While classes and functions are being defined for the other end: those, by their tokens."""
        self.whole = bundle is not None
        """Whether the pickle is made once for many jobs, so that it can afford all of a function."""
        self.pieces: list[bytes] = []
        self.buffers: list[memoryview] = []
        self.pins: list[Any] = []
        self.names = _NO_NAMES
        self.tensors = tensors.Tensors()
        self._tensor_class: type | None = None  # known once a tensor is met, and spares the rest some checks
        self.by_class: dict[type, Callable[[Any], Any] | None] = {}
        """What `reducer_for` has said. To ask again for each object would take longer than to pickle it."""
        self._mortal: list[type] = []  # those of its classes that an idle pickler must not keep alive
        self._edition = 0
        # Large strings of bytes are handed to `write` as they are, so the arena gets the only copy.
        file = types.SimpleNamespace(write=self.pieces.append)
        super().__init__(
            file, self.protocol, functools.partial(_keep_in_band, self.buffers) if out_of_band else None
        )

    def reset(self) -> None:
        self.memo: Any = {}  # `clear_memo` would keep, and wipe each time, the largest table ever needed
        self.globals_ref: dict[int, Any] = {}
        self.pieces.clear()
        self.buffers.clear()
        self.tensors.clear()
        while self._mortal:
            self.by_class.pop(self._mortal.pop(), None)
        self.pins = []
        self.names = _NO_NAMES

    def refresh(self) -> None:
        """After it has been idle, during which reducers may have been registered and objects shared."""
        edition = len(copyreg.dispatch_table) + len(self.process_reducers) + len(self.codec.shared_classes)
        if edition != self._edition:
            self._edition = edition
            self.by_class.clear()

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self.by_class:
            return reducer(obj) if (reducer := self.by_class[cls]) else NotImplemented
        if cls is self._tensor_class:
            return self.tensors.reduce(obj, self.codec.arrays, self.pins)
        if cls is types.FunctionType:
            return self._reduce_function(obj)
        if issubclass(cls, type):
            return self._reduce_class(obj) if obj.__flags__ & _HEAP_TYPE else super().reducer_override(obj)
        if id(cls) in self.codec.shared_classes and (reference := self.codec.refer_to_shared(obj, self)):
            return reference
        if callable(obj) and (reference := self._refer_to_value(obj)):  # a decorated function, such as a task
            return reference
        if special := REDUCERS.get(cls):
            return special(self, obj)
        if _is_numpys(cls) and (reduction := self.codec.arrays.reduce(obj, self.pins)):
            return reduction
        if tensors.is_torchs(cls):
            self._tensor_class = sys.modules["torch"].Tensor
            return self.tensors.reduce(obj, self.codec.arrays, self.pins)
        reducer = self.reducer_for(cls)
        if self.goes_by_class(obj) and not self.process_reducer_for(cls):
            self.by_class[cls] = reducer
            if is_users(cls.__module__) or not naming.is_importable(cls):
                self._mortal.append(cls)
        return reducer(obj) if reducer else NotImplemented

    def reducer_for(self, cls: type) -> Callable[[Any], Any] | None:
        """For what `goes_by_class`. `None` is pickle's own way."""
        if issubclass(cls, BaseException):
            return exception_state.reduce
        return (
            _CLOUD_REDUCERS.get(cls)
            or self.process_reducer_for(cls)
            or arrow.reducer_for(cls)
            or sparse.reducer_for(cls)
            or jax_arrays.reducer_for(cls)
            or lazy_imports.reducer_for(cls)
            or sentinels.reducer_for(cls)
            or copies.reducer_for(cls)
            or self.codec.reducer_for(cls)
        )

    def process_reducer_for(self, cls: type) -> Callable[[Any], Any] | None:
        """Values keep their own pickles. Libraries register reducers that move their arrays into shared memory."""
        reducer = self.process_reducers.get(cls)
        return None if reducer is None or _is_value(cls) else reducer

    def goes_by_class(self, obj: object) -> bool:
        """Whether `reducer_override` leaves every object of its class to `reducer_for`."""
        cls = type(obj)
        special = cls in REDUCERS or id(cls) in self.codec.shared_classes
        return not (special or callable(obj) or _is_numpys(cls) or tensors.is_torchs(cls))

    def _reduce_class(self, cls: type) -> Any:
        if own := is_users(cls.__module__):
            self.codec.note(cls, self)
        if type(cls) in copyreg.dispatch_table:
            return self.codec.refer(cls, self) or classes.reduce_registered(cls)
        if self.codec.goes_by_name(cls) if own else naming.is_importable(cls):
            return self._by_name(cls)
        return self.codec.refer(cls, self) or classes.reduce(cls)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if function.__globals__.get("__package__") == __package__ and "<" not in function.__qualname__:
            return NotImplemented  # one of the functions that rebuild things, and are in most pickles
        if reference := self._refer_to_value(function):
            return reference
        if not is_users(function.__module__) and naming.is_importable(function):
            return self._by_name(function)
        if naming.is_dispatcher(function):
            return functions.reduce_dispatcher(function)
        if (module := naming.home_of(function)) is None:
            return self._dynamic_function_reduce(function)
        if is_users(module):
            self.codec.note(function, self)
        return functions.reduce(function, module, whole=self.whole)

    def _by_name(self, obj: object) -> Any:
        """cloudpickle would look the name up again, which matters only if a module is registered to go by value."""
        any_by_value = cloudpickle.list_registry_pickle_by_value()
        return super().reducer_override(obj) if any_by_value else NotImplemented

    def _refer_to_value(self, obj: object) -> Reduction | None:
        # A class that is being defined takes copies of its functions, since those may lead back to it.
        if type(obj) is types.MethodType or (self.bundle is not None and type(obj) is not object):
            return None
        variable = naming.variable_of(obj)
        return variable and self.codec.refer_to_value(obj, variable, self)

    def _reduce_module(self, module: types.ModuleType) -> Any:
        if (name := naming.name_of_module(module)) and is_users(name):
            self.codec.note(module, self)
        return _CLOUD_REDUCERS[types.ModuleType](module)

    def _reduce_code(self, code: types.CodeType) -> Any:
        reference = self.codec.refer(code, self) if not self.whole else None
        return reference or (marshal.loads, (marshal.dumps(code),))

    def _reduce_cached(self, cached: Any) -> Any:
        if not is_users(cached.__module__) and naming.is_importable(cached):
            return NotImplemented
        return functions.reduce_cached(cached)

    def _reduce_generator(self, generator: random.Random) -> Any:
        return (
            (naming.look_up, ("random", "_inst")) if naming.is_hidden_generator(generator) else NotImplemented
        )

    def _reduce_sentinel(self, sentinel: object) -> Any:
        return self._refer_to_value(sentinel) or NotImplemented

    reducers: ClassVar[dict[type, Any]] = {
        types.CodeType: _reduce_code,
        types.CellType: lambda _, cell: functions.reduce_cell(cell),
        types.MethodType: lambda _, method: functions.reduce_method(method),
        functools.cached_property: lambda _, member: functions.reduce_cached_property(member),
        CACHED_FUNCTION: _reduce_cached,
        object: _reduce_sentinel,
        types.ModuleType: _reduce_module,
        type(os.environ): lambda _, each: (
            naming.look_up,
            ("os", "environ" if each is os.environ else "environb"),
        ),
        random.Random: _reduce_generator,
    }


REDUCERS = Pickler.reducers
"""By exact class. Each takes the pickler and the object."""


def _is_numpys(cls: type) -> bool:
    return hasattr(cls, "__array_finalize__") or cls.__name__ == "RandomState"


def _is_value(cls: type) -> bool:
    """A `partial` is among them, since the reducer that `multiprocessing` has for it drops its attributes."""
    is_array = hasattr(cls, "__array__") or hasattr(cls, "__dlpack__") or cls is array.array
    return is_array or cls is functools.partial or cls.__module__.partition(".")[0] == "torch"


def _keep_in_band(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    flat = buffer.raw()
    if len(flat) < copies.IN_BAND:
        return True
    buffers.append(flat)
    return False
