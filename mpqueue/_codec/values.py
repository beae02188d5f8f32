"""Values to packets and back.

A packet is `bytes`, and its first byte tells its form: 0x80 begins a pickle, 0 a reference to a block of the
arena that holds a pickle and its buffers, and anything else is `marshal`, which is used for atoms alone.
"""

from __future__ import annotations

import marshal
import pickle
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from .._channel.arena import Arena, Bytes
from .._tuples import NamedTuple
from .pickler import REDUCERS, End, Pickler, Reduction

NUMBERS = frozenset({int, float, bool, type(None)})
ATOMS = NUMBERS | {str, bytes}
"""Types that cannot change and load without running anyone's code."""

PICKLE, STORED = 0x80, 0
MARSHAL_VERSION = 2
"""Has no back references, so packets can be strung together into a list."""


class Packed(NamedTuple):
    packet: bytes
    pins: list[Any]
    """What must stay alive for as long as the packet may be loaded."""
    names: frozenset[Any]
    """What the user's code in the value can reach, as the codec has noted it."""
    size: int


Detached = bytes | tuple[Bytes, list[Any]]
"""A packet, or the contents of its block: it no longer depends on the arena."""

codecs: weakref.WeakValueDictionary[int, Codec] = weakref.WeakValueDictionary()
"""This process's end of each pool, by the key with which pickles name it."""


class Codec(End):
    """What both ends of a pool have in common."""

    def __init__(self, key: int, arena: Arena) -> None:
        super().__init__(key)
        self.arena = arena
        self.tracebacks: dict[int, TracebackType] | None = None
        """For an inline pool: those of the errors that are on their way, by their addresses."""
        self._idle: list[Pickler] = []  # making a pickler costs three times a small pickle
        codecs[key] = self

    def pack(
        self, value: object, inline: int, inspect: Callable[[Pickler, Packed], None] | None = None
    ) -> Packed:
        """Pack into at most `inline` bytes, with the help of the arena. `inspect` sees the pickler afterwards."""
        try:
            pickler = self._idle.pop()
        except IndexError:
            pickler = Pickler(self)
        pickler.refresh()
        packed = self.pack_with(pickler, value, inline)
        if inspect:
            inspect(pickler, packed)
        pickler.reset()
        self._idle.append(pickler)
        return packed

    def pack_with(self, pickler: Pickler, value: object, inline: int) -> Packed:
        pickler.dump(value)
        pieces = pickler.pieces
        size = len(pieces[0]) if len(pieces) == 1 else sum(map(len, pieces))
        if size <= inline and not pickler.buffers:
            return Packed(b"".join(pieces), pickler.pins, pickler.names, size)
        block = self.arena.store(pieces, pickler.buffers)
        return Packed(block.reference, [*pickler.pins, block], pickler.names, block.size)

    def pack_whole(self, value: object) -> bytes:
        """One pickle, however large."""
        pickler = Pickler(self, out_of_band=False)
        pickler.dump(value)
        return b"".join(pickler.pieces)

    def detach(self, packet: bytes, *, borrow: bool = False) -> Detached:
        return self.arena.load(packet, borrow=borrow) if packet[0] == STORED else packet

    def unpack(self, packet: Detached) -> Any:
        if isinstance(packet, bytes):
            if packet[0] == PICKLE:
                return pickle.loads(packet)
            if packet[0] != STORED:
                return marshal.loads(packet)
            packet = self.arena.load(packet, borrow=True)
        return pickle.loads(packet[0], buffers=packet[1])

    # What pickles ask of the end that loads them.

    def recall(self, token: int, definition: bytes | None) -> Any:
        raise NotImplementedError

    def recall_shared(self, flag: tuple[Any, int], packet: bytes) -> Any:
        return self.unpack(packet)


class Pickled:
    """A value as it is now. Pickled later, it still loads as that, or fails as that would have."""

    def __init__(self, codec: Codec, value: object) -> None:
        self._packed: Packed | Exception
        try:
            self._packed = codec.pack(value, 4096)
        except Exception as error:
            self._packed = error

    def reduce(self, pickler: Pickler) -> Reduction:
        if isinstance(self._packed, Exception):
            raise self._packed
        return embedded(self._packed, pickler)


def embedded(packed: Packed, pickler: Pickler) -> Reduction:
    """Puts a value that has been packed into another pickle."""
    pickler.pins += packed.pins
    pickler.names |= packed.names
    return unpack, (pickler.codec.key, packed.packet)


REDUCERS[Pickled] = lambda pickler, pickled: pickled.reduce(pickler)


def size_of(packet: Detached) -> int:
    return len(packet) if isinstance(packet, bytes) else len(packet[0]) + sum(map(len, packet[1]))


def unpack(key: int, packet: bytes) -> Any:
    return codecs[key].unpack(packet)


def recall(key: int, token: int, definition: bytes | None = None) -> Any:
    return codecs[key].recall(token, definition)
