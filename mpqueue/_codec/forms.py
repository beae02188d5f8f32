"""The forms in which the items and results of a batch travel. Each value is an *entry*, and a byte names its form.

ATOM     a number or a short string, as it is
FLAT     the atoms in a value whose class and field names are those of the batch's `Shape`, by `marshal`
PIECE    a pickle that shares the constants of the batch's series: see `series.py`
PACKET   a packet of its own: see `values.py`. This is the exact way, and the forms above are short cuts
SAMPLE   the packet of a value that has set the shape or begun the series, and with it the `Preamble` so far
ERROR    the packet of what an item has raised
"""

from __future__ import annotations

import marshal
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from types import GetSetDescriptorType
from typing import Any

from .._channel.layout import ENTRY
from .arrays import weight_of
from .pickler import Pickler
from .series import MOST_CARGO, Series, open_series, parts_of_sample, reducer_for_protocol_4
from .values import MARSHAL_VERSION, NUMBERS, STORED, Codec, Packed

ATOM, FLAT, PIECE, PACKET, SAMPLE, ERROR = range(6)

Preamble = tuple[bytes | None, list[bytes]]
"""What it takes to load entries: the packet of their shape, and the constants of their series."""
NO_PREAMBLE: Preamble = None, []

FEWEST = 4
"""The fewest values for which a short cut is worth its start."""

_FEWEST_PIECES = 32  # unless the packets would each need a block of the arena
_PAUSE = 16  # values that go without a try for a short cut, after one has failed to begin any
_SEQUENCE, _DICT, _ATTRIBUTES, _CALL = 0, 1, 2, 3
_MOST_FIELDS = 16  # Past that, uncompiled loops are slower than a pickle.
_HOOKS = (
    *("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"),
    *("__getnewargs_ex__", "__getattr__", "__getattribute__"),
)
# The compiled form makes C variables of these. It could not of the public names.
_ATOM, _FLAT, _PIECE = ATOM, FLAT, PIECE
_new, _dumps, _loads = object.__new__, marshal.dumps, marshal.loads


class Packer:
    """Makes entries of about `expected` values. If they have arrays, `cargo` gets the bytes in one."""

    def __init__(self, codec: Codec, expected: int, cargo: Callable[[int], memoryview | None]) -> None:
        self.preamble = NO_PREAMBLE
        self.pins: list[Any] = []
        self.names: frozenset[Any] = frozenset()
        self.nbytes, self.limit = 0, MOST_CARGO
        """Past the limit, later values are better left to a new packer."""
        self.series: Series | None = None
        self._codec, self._expected, self._cargo = codec, expected, cargo
        self._shape: Shape | None = None
        self._until_sample = 0 if expected >= FEWEST else -1

    def add(self, value: Any) -> tuple[int, Any]:
        """The value's form and entry. Raises what pickling it raises."""
        if self._shape is not None and (flat := self._shape.flatten(value)) is not None:
            self.nbytes += len(flat)
            return _FLAT, flat
        cls = type(value)
        if cls is str and len(value) < ENTRY:
            self.nbytes += len(value)
            return _ATOM, value
        if cls in NUMBERS and (cls is not int or value.bit_length() < ENTRY):
            return _ATOM, value
        if (series := self.series) is None:
            self._until_sample -= 1
            if self._until_sample == -1:
                return self._add_sample(value)
        elif (piece := self._add_piece(series, value)) is not None:
            return _PIECE, piece
        return PACKET, self.pack(value, ENTRY)

    def add_all(self, values: Sequence[Any], deadline: float) -> tuple[bytes, list[Any]]:
        """The forms and entries of the first values, up to the limit or that time."""
        forms, entries = [], []
        for value in values:
            form, entry = self.add(value)
            forms.append(form)
            entries.append(entry)
            if self.nbytes > self.limit or monotonic() > deadline:
                break
        return bytes(forms), entries

    def pack(self, value: Any, inline: int) -> bytes:
        return self._noted(self._codec.pack(value, inline))

    def _noted(self, packed: Packed) -> bytes:
        self.nbytes += packed.size + weight_of(packed.pins)
        self.pins += packed.pins
        self.names |= packed.names
        return packed.packet

    def _add_piece(self, series: Series, value: Any) -> bytes | None:
        used, piece = series.used, series.add(value)
        self.nbytes += series.used - used + (len(piece) if piece else 0)
        if series.pins or series.names:
            self._noted(Packed(b"", series.pins, series.names, 0))
            series.pins, series.names = [], frozenset()
        if series.is_full:
            self.limit = -1
        return piece

    def _add_sample(self, value: Any) -> tuple[int, Any]:
        shape: Shape | None = None
        parts: list[Any] | None = None

        def inspect(pickler: Pickler, packed: Packed) -> None:
            nonlocal shape, parts
            shape = _shape_of(value, pickler) if self._shape is None else None
            if shape is None and (self._expected >= _FEWEST_PIECES or packed.packet[0] == STORED):
                parts = parts_of_sample(pickler, packed)

        packet = self._noted(self._codec.pack(value, ENTRY, inspect))
        if shape and (described := self.pack((shape.kind, shape.cls, shape.names), ENTRY))[0] != STORED:
            self._shape, self.preamble, self._until_sample = shape, (described, []), 0
        elif parts is not None and (series := Series(self._codec)).begin(parts, self._cargo):
            self.series, self.preamble = series, (self.preamble[0], series.constants)
        else:
            self._until_sample = _PAUSE
            return PACKET, packet
        return SAMPLE, (packet, self.preamble)


class Unpacker:
    def __init__(
        self, codec: Codec, forms: bytes, entries: Sequence[Any], preamble: Preamble, cargo: memoryview | None
    ) -> None:
        self._codec, self._forms, self._entries = codec, forms, entries
        self._preamble, self._cargo = preamble, cargo
        self._shape: Shape | None = None
        self._next_piece: Callable[[], Any] | None = None
        self._missing: Exception | None = None

    def load(self, index: int) -> Any:
        """The value of an entry that is no atom. Ask for each in turn."""
        form, entry = self._forms[index], self._entries[index]
        if form == _FLAT:
            if self._shape is None:
                self._shape = Shape(*self._codec.unpack(self._preamble[0] or b""))
            return self._shape.rebuild(entry)
        if form != _PIECE:
            return self._codec.unpack(entry[0] if form == SAMPLE else entry)
        try:
            if self._next_piece is None:
                pieces = [
                    self._entries[at] for at in places_of(PIECE, self._forms, index, len(self._entries))
                ]
                self._next_piece, self._missing = open_series(self._preamble[1], self._cargo, pieces)
            return self._next_piece()
        except BaseException as error:
            self._next_piece = None  # It has stopped in the middle of the piece.
            if self._missing and isinstance(error, pickle.UnpicklingError) and "Memo value" in str(error):
                raise self._missing from self._missing.__cause__
            raise

    def load_all(self) -> tuple[list[Any], dict[int, Exception]]:
        """The values, and by their places the errors of those that cannot be loaded."""
        values, failures = list(self._entries), {}
        for index, form in enumerate(self._forms):
            if form != _ATOM:
                try:
                    values[index] = self.load(index)
                except Exception as error:
                    values[index], failures[index] = None, error
        return values, failures


def places_of(form: int, forms: bytes, start: int, end: int) -> Iterator[int]:
    while (start := forms.find(form, start, end)) >= 0:
        yield start
        start += 1


class Shape:
    """What many flat values have in common: their class, and the names of their fields."""

    def __init__(self, kind: int, cls: Any, names: tuple[str, ...]) -> None:
        self.kind, self.cls, self.names = kind, cls, tuple(map(sys.intern, names))
        self.reduce: Any = None
        """For a `_CALL`, where values are flattened: it gives the class and the arguments that make one."""

    def flatten(self, value: Any) -> bytes | None:
        """`None` if the value has another shape, or holds more than atoms."""
        if type(value) is not self.cls:
            return None
        if self.kind == _SEQUENCE:
            return _marshalled(list(value)) if len(value) <= _MOST_FIELDS else None
        if self.kind == _CALL:
            try:
                parts = self.reduce(value)
                return _marshalled(list(parts[1])) if len(parts) == 2 and parts[0] is self.cls else None
            except Exception:  # Its pickle will say why.
                return None
        fields, names, atoms = value if self.kind == _DICT else value.__dict__, self.names, []
        if type(fields) is not dict or len(fields) != len(names):
            return None
        for index, (name, field) in enumerate(fields.items()):
            if name is not names[index] and (type(name) is not str or name != names[index]):
                return None
            atoms.append(field)
        return _marshalled(atoms)

    def rebuild(self, flat: bytes) -> Any:
        atoms = _loads(flat)
        if self.kind == _SEQUENCE:
            return tuple(atoms) if self.cls is tuple else atoms
        if self.kind == _CALL:
            return self.cls(*atoms)
        value: Any = {} if self.kind == _DICT else _new(self.cls)
        fields = value if self.kind == _DICT else value.__dict__
        for index, name in enumerate(self.names):
            fields[name] = atoms[index]
        return value


def _shape_of(sample: Any, pickler: Pickler) -> Shape | None:
    cls: Any = type(sample)
    if cls is tuple or cls is list:
        shape = Shape(_SEQUENCE, cls, ())
    elif (
        not pickler.goes_by_class(sample) or pickler.process_reducer_for(cls) or cls in pickler.dispatch_table
    ):
        return None
    elif (
        reduce := pickler.reducer_for(cls) or reducer_for_protocol_4(cls)
    ) or cls.__reduce__ is not object.__reduce__:
        shape = Shape(_CALL, cls, ())
        shape.reduce = reduce or cls.__reduce__
    elif cls is dict or _is_plain(cls):
        names = tuple(sample if cls is dict else vars(sample))
        if len(names) > _MOST_FIELDS or not {str}.issuperset(map(type, names)):
            return None
        shape = Shape(_DICT if cls is dict else _ATTRIBUTES, cls, names)
    else:
        return None
    return None if shape.flatten(sample) is None else shape


def _is_plain(cls: type) -> bool:
    """Whether a pickle of an instance has its `__dict__` and nothing else, and runs none of the class's code."""
    for base in cls.__mro__[:-1]:
        own = vars(base)
        if own.keys() & _HOOKS or own.get("__slots__"):
            return False
        if "__dict__" in own and type(own["__dict__"]) is not GetSetDescriptorType:
            return False
    return cls.__dictoffset__ != 0


def _marshalled(atoms: list[Any]) -> bytes | None:
    for field in atoms:
        cls = type(field)
        if cls is str or cls is bytes:
            if len(field) > ENTRY:
                return None
        elif not (cls is int or cls is float or cls is bool or field is None):
            return None
    flat = _dumps(atoms, MARSHAL_VERSION)
    return flat if len(flat) <= ENTRY else None
