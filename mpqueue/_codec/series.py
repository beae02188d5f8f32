"""The small values of one batch, as pieces of pickle that share what cannot change.

The first value is a packet of its own, and the sample. The classes, functions and short strings in it become the
series' constants, which are pickled once. Each later value is a piece that may refer to them, but never to another
piece: so a value is private, and is complete as soon as it is written. The data of its arrays goes to the series'
cargo, which is one block of the caller's arena, whichever way the series travels. If the sample is flat, its form is
the last constant, and each value of that form is a row instead of a piece: see `forms.py`.

Pieces use protocol 3, the last whose memo has explicit indexes, so that each piece can reuse those of the one before.
Objects are still asked to reduce themselves for protocol 4, since some leave things out for 3, such as a time's `fold`.
"""

from __future__ import annotations

import contextlib
import copyreg
import enum
import io
import itertools
import operator
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._channel.layout import ENTRY
from . import copies
from .forms import Form, form_of, places_of_rows
from .modules import is_users
from .naming import is_importable
from .pickler import Pickler
from .values import PICKLE, Codec, Packed

MOST_CARGO = 4 << 20
LARGEST_SAMPLE = 1 << 18
FEWEST = 4
"""The fewest values for which a series is worth its start."""

_MOST_MISSES = 16  # values that turn out not to suit it, and so are pickled twice
_PAUSE = 16  # values that go without a try for a series, after one of their class has failed to begin one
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
        self.form: Form | None = None
        self._cargo: memoryview | None = None
        self._holder: list[Any] = []  # stands for the cargo, which the reader puts in its own copy of this
        self._has_sets = False
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._base: Any = None
        self._patience = _MOST_MISSES

    @classmethod
    def pack_sample(
        cls, codec: Codec, value: Any, cargo: Callable[[int], memoryview | None]
    ) -> tuple[Packed, Series | None]:
        """A packet of the value, and a series for more like it if it is small.

        If it has arrays, `cargo` is asked for room, with the bytes that they take.
        """
        unsuited, left = codec.unsuited
        if left and unsuited == id(type(value)):
            codec.unsuited = unsuited, left - 1
            return codec.pack(value, ENTRY), None
        parts: list[list[Any]] = []

        def look(pickler: Pickler, packed: Packed) -> None:
            # A piece leaves the sample's small arrays to the cargo.
            if packed.size <= LARGEST_SAMPLE and (size := sum(map(len, pickler.pieces))) <= 8 * ENTRY:
                memoized = _memoized(pickler)
                sizes = (each.nbytes for each in memoized if type(each).__name__ == "ndarray")
                if size - sum(each for each in sizes if each < copies.IN_BAND) <= ENTRY:
                    parts.append(memoized)

        packed = codec.pack(value, ENTRY, look)
        if parts:
            series = cls(codec)
            if series._begin(parts[0], series._form_of(value), cargo):
                return packed, series
        codec.unsuited = id(type(value)), _PAUSE
        return packed, None

    def add(self, value: Any) -> bytes | None:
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

    def add_all(self, values: Sequence[Any]) -> list[bytes]:
        """Rows or pieces for the first values, with less Python for each than `add`. There may be none."""
        with contextlib.suppress(Exception):
            if self.form and (rows := self.form.flatten_all(values)):
                return rows
        dump, base, pieces, tensors, count = self.dump, self._base, self.pieces, self.tensors, 0
        with contextlib.suppress(Exception):
            for value in values if self._patience else ():
                dump(value)
                self.memo = base
                if tensors:
                    tensors.clear()
                if len(pieces[count]) > ENTRY or pieces[count] is not pieces[-1]:
                    break
                count += 1
        if self._has_sets:
            count = next((index for index in range(count) if _REENTRY.search(pieces[index])), count)
        added = pieces[:count]
        pieces.clear()
        if count < len(values) and self._patience:
            self._give_up_piece()
        return added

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
        heeds_protocol = cls.__reduce_ex__ is not object.__reduce_ex__ and cls not in copyreg.dispatch_table
        return super().reducer_for(cls) or (_REDUCE_FOR_4 if heeds_protocol else None)

    def _form_of(self, value: Any) -> Form | None:
        cls = type(value)
        if (
            self.goes_by_class(value)
            and not self.process_reducer_for(cls)
            and cls not in copyreg.dispatch_table
        ):
            with contextlib.suppress(Exception):
                return form_of(value, self.reducer_for(cls))
        return None

    def _begin(self, sample: list[Any], form: Form | None, cargo: Callable[[int], memoryview | None]) -> bool:
        constants = [self._holder, *_constants_among(sample)][:_MOST_CONSTANTS]
        if volume := sum(each.nbytes + _ALIGNMENT for each in sample if type(each) is self._ndarray):
            constants.append(_array_at)
        if any(type(each) is pickle.PickleBuffer for each in sample):
            constants.append(bytearray)  # which protocol 3 has to name
        if form:
            constants.append((form.kind, form.cls, form.names))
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
        self.form, self._cargo = form, cargo(volume) if volume else None
        return True


class Reader:
    """Loads the pieces of a series in their order."""

    def __init__(self, constants: list[bytes], cargo: memoryview | None) -> None:
        self._constants, self._cargo = list(constants), cargo
        self._missing: Exception | None = None
        self._last: Any = None

    def open(self, pieces: list[bytes]) -> Callable[[], Any]:
        """A function that loads the next of the pieces. Once it has raised, open the rest anew."""
        while True:
            stream = b"".join(self._constants + pieces)
            load = pickle.Unpickler(io.BufferedReader(io.BytesIO(stream), len(stream))).load
            load().append(self._cargo)
            loaded = 1
            try:
                for _ in self._constants[1:]:
                    self._last = load()
                    loaded += 1
            except Exception as error:  # only the pieces that refer to this constant are to fail
                del self._constants[loaded]
                self._missing = self.cause_of(error)
            else:
                return load

    def form(self) -> Form:
        """That of the rows. Raises if their class cannot be loaded."""
        self.open([])
        if type(self._last) is not tuple:
            assert self._missing
            raise self._missing
        return Form(*self._last)

    def load_all(self, entries: list[Any]) -> tuple[list[Any], dict[int, Exception]]:
        """The entries with each piece and row loaded, and by their indexes the errors of those that cannot be."""
        values, failures = entries[:], dict[int, Exception]()
        rows = places_of_rows(entries)
        try:
            if rows:
                self.form().rebuild_all(values, rows, failures)
        except Exception as error:
            failures = dict.fromkeys(rows, error)
        if len(rows) < operator.countOf(map(type, entries), bytes):
            self._load_pieces(entries, values, failures)
        return values, failures

    def _load_pieces(self, entries: list[Any], values: list[Any], failures: dict[int, Exception]) -> None:
        places = [index for index, each in enumerate(entries) if type(each) is bytes and each[0] == PICKLE]
        pieces, loaded = [entries[index] for index in places], list[Any]()
        while rest := pieces[len(loaded) :]:
            try:
                load = self.open(rest)
                loaded.append(load())  # `extend` would take this piece's `StopIteration` for the end, again
                loaded.extend(itertools.starmap(load, itertools.repeat((), len(rest) - 1)))
            except Exception as error:
                failures[places[len(loaded)]] = self.cause_of(error)
                loaded.append(None)
        for place, value in zip(places, loaded, strict=True):
            values[place] = value

    def cause_of(self, error: Exception) -> Exception:
        """Why a piece has raised that."""
        unknown_index = isinstance(error, pickle.UnpicklingError) and "Memo value" in str(error)
        return self._missing if unknown_index and self._missing else error


def pieces_among(entries: Iterable[Any]) -> list[bytes]:
    return [each for each in entries if type(each) is bytes and each[0] == PICKLE]


def _memoized(pickler: pickle.Pickler) -> list[Any]:
    return [each for _, each in sorted(pickler.memo.copy().values(), key=lambda entry: entry[0])]


def _constants_among(sample: list[Any]) -> list[Any]:
    """Each costs every piece a little, so the names by which the sample has found its classes are left out."""
    named = [each for each in sample if type(each) is not str and _is_constant(each)]
    names = {getattr(each, name, None) for each in named for name in ("__module__", "__qualname__")}
    return named + [each for each in sample if type(each) is str and len(each) <= 64 and each not in names]


def _is_singular(obj: Any) -> bool:
    """Whether it is one of the few values of its class, which many items have in common."""
    cls = type(obj)
    return issubclass(cls, enum.Enum) or (cls.__module__, cls.__name__) in _ZONES


def _is_constant(obj: Any) -> bool:
    if issubclass(type(obj), type) or _is_singular(obj):
        return True
    # Cython's functions have classes of their own, which are named like the built-in one.
    is_function = type(obj) is types.FunctionType or type(obj).__name__.endswith("_function_or_method")
    return is_function and is_importable(obj) and not is_users(obj.__module__)


def _array_at(holder: list[Any], offset: int, shape: Any, dtype: Any, order: Any) -> Any:
    numpy = sys.modules.get("numpy") or __import__("numpy")
    return numpy.ndarray(shape, dtype, holder[0], offset, None, order).copy(order)
