"""A hash of all that a value would pickle, taken even where parts of it cannot be pickled."""

from __future__ import annotations

import contextlib
import copyreg
import gc
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from .._codec import arrow, naming, sharing
from .._codec.modules import is_users
from .holdings import is_instance
from .kinds import Kind, attributes_of, is_back_reference, is_shared_memory, kind_of, package_of
from .randomness import is_generator

_STRIDE = 1 << 16


class _Hash:
    def __init__(self) -> None:
        import xxhash  # most jobs reach nothing that needs it

        self.state, self.size = xxhash.xxh3_128(), 0

    def write(self, data: Any) -> None:
        view = data.raw() if type(data) is pickle.PickleBuffer else data
        self.state.update(view)
        self.size += len(view)


class Digester(pickle.Pickler):
    """Its pickles are never loaded. What several values have in common is hashed with the first.

    With `by_address`, a handle counts by its identity, which means something to this process and its forks only.
    Without `arrays`, the contents of arrays and other buffers do not count.
    """

    def __init__(self, *, by_address: bool, arrays: bool = True) -> None:
        self._hash = _Hash()
        self._by_address, self._arrays = by_address, arrays
        self.handles: list[Any] = []
        """What a copy could not stand in for, apart from shared memory."""
        self.met: list[Any] = []
        """The functions, classes, modules, random generators and shared arrays."""
        self.frozen: list[Any] = []
        """The read-only arrays of Python objects that counted by their addresses."""
        super().__init__(self._hash, 5, buffer_callback=self._hash.write if arrays else lambda _: None)

    @property
    def size(self) -> int:
        return self._hash.size

    def of(self, value: Any) -> bytes:
        """Empty if the value cannot be walked, as when it is nested too deeply."""
        self._hash.state.reset()
        try:
            self.dump(value)
        except Exception:
            self.handles.append(value)
            return b""
        return self._hash.state.digest()

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if obj is id:
            return NotImplemented
        kind = kind_of(cls)
        if kind in _CODE:
            self.met.append(obj)
            return _stand_in(*_CODE[kind](obj))
        if cls is object:
            return _stand_in(id(obj) if self._by_address else naming.variable_of(obj))
        if kind is Kind.FROZEN or cls is types.CellType:
            return _stand_in(cls, getattr(obj, "__name__", None), gc.get_referents(obj))
        if kind is Kind.HANDLE:
            return self._handle(obj, _shown_by(obj))
        if kind is Kind.FOREIGN and (reduction := self._reduce_foreign(obj)):
            return reduction
        try:
            reduce = copyreg.dispatch_table.get(cls)
            reduction = reduce(obj) if reduce else obj.__reduce_ex__(5)
        except Exception:
            return self._handle(obj, attributes_of(obj))
        return (
            _stand_in(reduction, attributes_of(obj).get("__wrapped__"))
            if type(reduction) is str
            else reduction
        )

    def _handle(self, obj: Any, state: Any) -> Any:
        self.handles.append(obj)
        return _stand_in(type(obj), id(obj) if self._by_address else None, state)

    def _reduce_foreign(self, obj: Any) -> Any:
        cls, numpy = type(obj), sys.modules.get("numpy")
        is_array = numpy and issubclass(cls, numpy.ndarray)
        if is_shared_memory(obj):
            self.met.append(obj)
            if not is_array:
                return _stand_in(cls, id(obj))
            return _stand_in(
                cls, obj.__array_interface__["data"], obj.shape, obj.strides, obj.dtype, _extras(obj)
            )
        if is_array and self._by_address and sharing.is_frozen(obj):
            self.frozen.append(obj.base)
            return _stand_in(cls, obj.__array_interface__["data"], obj.shape, obj.strides)
        if (reduce := arrow.reducer_for(cls)) and (reduction := reduce(obj)) is not NotImplemented:
            return reduction
        if numpy and is_array and not obj.dtype.hasobject:
            if self._arrays:
                self._write_array(numpy, numpy.ndarray.view(obj, numpy.ndarray))
            return _stand_in(cls, obj.shape, obj.dtype, _extras(obj))
        if package_of(cls) == "torch" and hasattr(cls, "numpy") and obj.is_cpu and obj.is_contiguous():
            # A tensor's own pickle makes two copies.
            flat = obj.detach().reshape(-1).view(sys.modules["torch"].uint8)
            return _stand_in(cls, tuple(obj.shape), str(obj.dtype), obj.requires_grad, flat.numpy())
        if is_back_reference(obj):
            return _stand_in(cls, obj())
        if is_instance(obj, "sqlite3", "Connection"):
            return self._handle(obj, _changes_in_memory(obj))
        if naming.is_hidden_generator(obj):
            return _stand_in(cls)
        if is_generator(obj):
            self.met.append(obj)
        return None

    def _write_array(self, numpy: Any, array: Any) -> None:
        if array.flags.forc:
            self._hash.write(b"C" if array.flags.c_contiguous else b"F")
            parts = [array.ravel("K")] if array.nbytes else []
        else:
            distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            parts = numpy.nditer(distinct, ["external_loop", "buffered"], buffersize=_STRIDE, order="C")
        for part in parts:
            self._hash.write(numpy.ascontiguousarray(part).view("u1"))


class _MarkingDigester(Digester):
    """Also tells whether certain objects are at the same places, and not merely equal ones."""

    def __init__(self, marked: Sequence[int], *, by_address: bool) -> None:
        super().__init__(by_address=by_address)
        self._marks = {address: index for index, address in enumerate(marked)}
        self._place = 0

    def persistent_id(self, obj: Any) -> None:
        self._place += 1
        if id(obj) in self._marks:
            self._hash.write(b"%d at %d," % (self._marks[id(obj)], self._place))


def digester_for(marked: Sequence[int], *, by_address: bool) -> Digester:
    return _MarkingDigester(marked, by_address=by_address) if marked else Digester(by_address=by_address)


def _stand_in(*parts: Any) -> Any:
    """The parts go in as state, which is pickled after the object is known, so they may lead back to it."""
    return id, (), parts


def _extras(array: Any) -> dict[str, Any]:
    """What a subclass adds, such as a mask."""
    return {name: value for name, value in attributes_of(array).items() if name != "_mmap"}


def _shown_by(handle: Any) -> Any:
    """The little of a handle that is the user's data."""
    name = type(handle).__name__
    if name == "ContextVar":
        return handle.get(None)
    if name == "_local":
        return vars(handle)
    return attributes_of(handle).get("__wrapped__")


def _changes_in_memory(connection: Any) -> int:
    """How many rows have changed in an SQLite database that has no file through which workers would see that."""
    sqlite3 = sys.modules["sqlite3"]
    with contextlib.suppress(sqlite3.Error):  # It is closed, or belongs to another thread.
        if (
            connection.total_changes
            and not sqlite3.Cursor(connection).execute("PRAGMA database_list").fetchall()[0][2]
        ):
            return int(connection.total_changes)
    return 0


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    name = function.__module__, function.__qualname__
    if not is_users(function.__module__) and naming.is_importable(function):
        return name
    if naming.is_dispatcher(function):
        return name, vars(function)["registry"]
    state = function.__defaults__, function.__kwdefaults__, function.__closure__, function.__dict__
    carried = None if naming.home_of(function) else naming.globals_of(function)
    return name, marshal.dumps(function.__code__, 2), state, carried


def _module_parts(module: types.ModuleType) -> tuple[Any, ...]:
    variables = attributes_of(module)
    if name := naming.name_of_module(module):
        return (name,)
    return ({name: value for name, value in variables.items() if not name.startswith("__")},)


_CODE: dict[Kind, Callable[[Any], tuple[Any, ...]]] = {
    Kind.CLASS: lambda cls: (str(cls.__module__), cls.__qualname__),
    Kind.FUNCTION: _function_parts,
    Kind.CACHE: lambda cached: (cached.__wrapped__,),
    Kind.MODULE: _module_parts,
}
