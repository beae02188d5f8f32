"""The small values of one batch, as pieces of pickle that share what cannot change.

The first value is a packet of its own, and the sample. The classes, functions and short strings in it become the
series' constants, which are pickled once. Each later value is a piece that may refer to them, but never to another
piece: so a value is private, and is complete as soon as it is written. The data of its arrays goes to the series'
cargo, which is one block of the caller's arena, whichever way the series travels.

Pieces use protocol 3, the last whose memo has explicit indexes, so that each piece can reuse those of the one before.
Objects are still asked to reduce themselves for protocol 4, since some leave things out for 3, such as a time's `fold`.
"""

from __future__ import annotations

import copyreg
import enum
import io
import operator
import pickle
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from .._channel.layout import ENTRY
from . import copies
from .modules import is_users
from .naming import is_importable
from .pickler import Pickler
from .values import Codec, Packed

MOST_CARGO = 4 << 20
LARGEST_SAMPLE = 1 << 18

_MOST_MISSES = 16  # values that turn out not to suit it, and so are pickled twice
_MOST_CONSTANTS = 64
_ALIGNMENT = 64
_IMMUTABLE = (str, bytes, tuple, type, types.FunctionType, types.BuiltinFunctionType)
_ZONES = {("datetime", "timezone"), ("datetime", "timedelta"), ("zoneinfo", "ZoneInfo")}
_REDUCE_FOR_4 = operator.methodcaller("__reduce_ex__", 4)
_REENTRY = re.compile(b"R0[hj]")
"""REDUCE, POP, GET: protocol 3's end of a set whose members lead back to it, and would be hashed half built."""


class Series(Pickler):
    protocol = 3

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec, out_of_band=False)
        self.constants: list[bytes] = []
        self.used = 0
        """Bytes of the cargo."""
        self.is_full = False
        """Whether an array has found no room in the cargo, that it would find in a new one."""
        self._cargo: memoryview | None = None
        self._holder: list[Any] = []  # stands for the cargo, which the reader puts in its own copy of this
        self._has_sets = False
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._base: Any = None
        self._patience = _MOST_MISSES

    def add(self, value: object) -> bytes | None:
        """The value's piece, or `None` if it needs a packet of its own."""
        if self._patience:
            try:
                self.dump(value)
                self.memo = self._base
                self.tensors.clear()
                piece = self.pieces.pop()
                if not (len(piece) > ENTRY or self.pieces or (self._has_sets and _REENTRY.search(piece))):
                    return piece
            except Exception:  # its packet will say why, if protocol 5 does no better
                pass
            except BaseException:  # the series goes on, and no later piece may refer to this one
                self._give_up_piece()
                raise
            self._give_up_piece()
        return None

    def _give_up_piece(self) -> None:
        self.memo = self._base
        self.pieces.clear()
        self.tensors.clear()
        self._patience -= 1

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self.by_class:
            return reducer(obj) if (reducer := self.by_class[cls]) else NotImplemented
        if (
            cls is self._ndarray
            and copies.owns_memory(obj)
            and (dtype := copies.short_dtype(obj.dtype)) is not None
        ):
            at, shape, order = self.used, obj.shape, "F" if obj.flags.fnc else "C"
            if self._cargo is not None and (end := at + obj.nbytes) <= len(self._cargo):
                cls(shape, obj.dtype, self._cargo, at, None, order)[...] = obj
                self.used = end + -end % _ALIGNMENT
                return _array_at, (self._holder, at, shape, dtype, order)
            if self.used and obj.nbytes <= LARGEST_SAMPLE:
                self.is_full = True
        if cls is not self._tensor_class and self.process_reducer_for(cls):
            raise pickle.PicklingError(
                "it must not be pickled twice, which a piece that is given up would be"
            )
        self._has_sets |= obj is set
        return super().reducer_override(obj)

    def reducer_for(self, cls: Any) -> Callable[[Any], Any] | None:
        return super().reducer_for(cls) or reducer_for_protocol_4(cls)

    def begin(self, sample: list[Any], cargo: Callable[[int], memoryview | None]) -> bool:
        """Takes `parts_of_sample`, and returns whether it can. `cargo` is asked for room, if those have arrays."""
        constants = [self._holder, *_constants_among(sample)][:_MOST_CONSTANTS]
        if volume := sum(each.nbytes + _ALIGNMENT for each in sample if type(each) is self._ndarray):
            constants.append(_array_at)
        if any(type(each) is pickle.PickleBuffer for each in sample):
            constants.append(bytearray)  # which protocol 3 has to name
        try:
            for each in constants:
                self.dump(each)
        except Exception:  # a class that only protocol 5 can copy
            return False
        self.constants += self.pieces
        self.pieces.clear()
        keeper = pickle.Pickler(io.BytesIO())
        keeper.memo = self.memo
        self._base = keeper.memo
        # A class that goes by value brings its attributes, which may change, into the memo.
        if not all(
            isinstance(each, _IMMUTABLE) or _is_constant(each) or each is self._holder
            for each in _memoized(self)
        ):
            return False
        if sum(map(len, self.constants)) > ENTRY // 2:
            return False
        self._cargo = cargo(volume) if volume else None
        return True


def parts_of_sample(pickler: Pickler, packed: Packed) -> list[Any] | None:
    """The objects in the value that the pickler has just packed, if it is small enough to begin a series."""
    if packed.size > LARGEST_SAMPLE or (size := sum(map(len, pickler.pieces))) > 8 * ENTRY:
        return None
    parts = _memoized(pickler)
    arrays = (each.nbytes for each in parts if type(each).__name__ == "ndarray")
    # A piece leaves the sample's small arrays to the cargo.
    return parts if size - sum(each for each in arrays if each < copies.IN_BAND) <= ENTRY else None


def open_series(
    constants: list[bytes], cargo: memoryview | None, pieces: list[bytes]
) -> tuple[Callable[[], Any], Exception | None]:
    """A function that loads the next of the pieces, until it has raised; and why a constant is missing, if one is."""
    constants, missing = list(constants), None
    while True:
        stream = b"".join(constants + pieces)
        load = pickle.Unpickler(io.BufferedReader(io.BytesIO(stream), len(stream))).load
        load().append(cargo)
        for index in range(1, len(constants)):
            try:
                load()
            except Exception as error:  # Only the pieces that refer to this constant are to fail.
                del constants[index]
                missing = missing or error
                break
        else:
            return load, missing


def reducer_for_protocol_4(cls: Any) -> Callable[[Any], Any] | None:
    """For a class whose pickle may depend on the protocol."""
    heeds_protocol = cls.__reduce_ex__ is not object.__reduce_ex__ and cls not in copyreg.dispatch_table
    return _REDUCE_FOR_4 if heeds_protocol else None


def _memoized(pickler: pickle.Pickler) -> list[Any]:
    return [each for _, each in sorted(pickler.memo.copy().values(), key=lambda entry: entry[0])]


def _constants_among(sample: list[Any]) -> list[Any]:
    """Each costs every piece a little, so the names by which the sample has found its classes are left out."""
    named = [each for each in sample if type(each) is not str and _is_constant(each)]
    names = {getattr(each, name, None) for each in named for name in ("__module__", "__qualname__")}
    return named + [each for each in sample if type(each) is str and len(each) <= 64 and each not in names]


def _is_singular(obj: object) -> bool:
    """Whether it is one of the few values of its class, which many items have in common."""
    cls = type(obj)
    return issubclass(cls, enum.Enum) or (cls.__module__, cls.__name__) in _ZONES


def _is_constant(obj: object) -> bool:
    if issubclass(type(obj), type) or _is_singular(obj):
        return True
    # Cython's functions have classes of their own, which are named like the built-in one.
    is_function = type(obj) is types.FunctionType or type(obj).__name__.endswith("_function_or_method")
    return is_function and is_importable(obj) and not is_users(obj.__module__)


def _array_at(holder: list[Any], offset: int, shape: Any, dtype: Any, order: Any) -> Any:
    numpy = sys.modules.get("numpy") or __import__("numpy")
    return numpy.ndarray(shape, dtype, holder[0], offset, None, order).copy(order)
