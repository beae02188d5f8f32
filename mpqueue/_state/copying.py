"""Pickles that many workers load, and whose parts may be objects that a worker already has."""

from __future__ import annotations

import collections
import io
import pickle
import socket
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

from .._codec import sharing
from .._codec.arrays import goes_by_reference
from .._codec.pickler import End, Pickler
from .._codec.values import Codec, Packed
from .kinds import is_back_reference, is_shared_memory
from .randomness import is_generator


class LastingPickler(Pickler):
    """Leaves out `multiprocessing`'s ways to send things, which make pickles that load only once."""

    process_reducers: Mapping[type, Any] = {}

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self.generators: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), Connection | socket.socket):
            raise pickle.PicklingError("a connection's pickle can be loaded only once")
        if is_generator(obj):
            self.generators.append(obj)
        if hasattr(type(obj), "__array_finalize__") and sharing.is_frozen(obj):
            return self.codec.refer_to_shared(obj, self) or sharing.Frozen(obj).__reduce__()
        return super().reducer_override(obj)


class _VariablePickler(LastingPickler):
    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self.whole = True

    def reducer_override(self, obj: Any) -> Any:
        if is_shared_memory(obj) and not is_sent_by_reference(obj, self.codec):
            raise pickle.PicklingError(
                "it lies in shared memory, and a copy would lose the writes; use pool.share() or a numpy.memmap"
            )
        if is_back_reference(obj) and (target := obj()) is not None:
            return _LastingReference, (target,)
        return super().reducer_override(obj)


class _LastingReference(weakref.ref[Any]):
    """A copy of a weak reference. It keeps its target, whose owner in the caller may not have been sent."""

    def __init__(self, target: Any) -> None:
        self._target = target


class _LinkingPickler(_VariablePickler):
    """Apart from its base, because `persistent_id` is called for every number and string."""

    links: Mapping[int, Any]

    def persistent_id(self, obj: Any) -> Any:
        return self.links.get(id(obj))


def is_sent_by_reference(obj: Any, codec: End) -> bool:
    return hasattr(type(obj), "__array_finalize__") and goes_by_reference(obj, codec)


def pack(codec: Codec, value: Any, links: Mapping[int, Any], inline: int) -> Packed:
    """`links` has what to send in place of the objects at some addresses."""
    pickler = _LinkingPickler(codec) if links else _VariablePickler(codec)
    if isinstance(pickler, _LinkingPickler):
        pickler.links = links
    return codec.pack_with(pickler, value, inline)


def unpack(codec: Codec, packet: bytes, follow: Callable[[Any], Any]) -> Any:
    detached = codec.detach(packet)
    body, buffers = (detached, []) if isinstance(detached, bytes) else detached
    return _Unpickler(body, buffers, follow).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: Any, buffers: list[Any], follow: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(body), buffers=buffers)
        self._follow = follow

    def persistent_load(self, link: Any) -> Any:
        return self._follow(link)


def places(handles: Iterable[Any], *, by_address: bool) -> Iterator[tuple[Any, Any]]:
    """Each handle of an object, with how to tell it in a worker's own twin of that object."""
    counts: collections.Counter[str] = collections.Counter()
    for handle in handles:
        counts[name := type(handle).__qualname__] += 1
        yield handle, id(handle) if by_address else (name, counts[name])
