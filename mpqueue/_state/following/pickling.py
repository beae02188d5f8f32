"""Pickles that many workers load, and whose parts may be objects that a worker already has."""

from __future__ import annotations

import contextlib
import io
import pickle
import socket
import weakref
from collections.abc import Callable, Container, Mapping
from multiprocessing.connection import Connection
from typing import Any

from ..._codec import sharing, tensors
from ..._codec.arrays import goes_by_reference
from ..._codec.caller import CallerCodec
from ..._codec.pickler import End, Pickler, Reduction
from ..._codec.values import Codec, Packed
from ..forking.threads import others_held_up
from ..libraries.generators import is_generator
from ..libraries.objects import is_shared_memory
from . import finalisers

_INLINE = 256
_MOST_ATTEMPTS = 5


class LastingPickler(Pickler):
    """Leaves out `multiprocessing`'s ways to send things, which make pickles that load only once."""

    process_reducers: Mapping[type, Any] = {}

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self.generators: list[Any] = []

    def reducer_override(self, obj: object) -> Any:
        if issubclass(type(obj), Connection | socket.socket):
            raise pickle.PicklingError("a connection's pickle can be loaded only once")
        if is_generator(obj):
            self.generators.append(obj)
        if hasattr(type(obj), "__array_finalize__") and sharing.is_frozen(obj):
            return self.codec.refer_to_shared(obj, self) or sharing.Frozen(obj).__reduce__()
        return super().reducer_override(obj)


class _VariablePickler(LastingPickler):
    def __init__(self, codec: CallerCodec, own: Container[int], links: Mapping[int, Any]) -> None:
        super().__init__(codec)
        if links:  # It is called for every number and string, so other pickles do without it.
            self.persistent_id = lambda obj: links.get(id(obj))
        self.whole, self._own, self._is_inherited = True, own, codec.is_inherited

    def reducer_override(self, obj: object) -> Any:
        if is_shared_memory(obj) and not is_sent_by_reference(obj, self.codec):
            raise pickle.PicklingError(
                "it lies in shared memory, and a copy would lose the writes; use pool.share() or a numpy.memmap"
            )
        if type(obj) is weakref.ref and obj.__callback__ is None and (target := obj()) is not None:
            return _LastingReference, (target,)
        return super().reducer_override(obj)

    def reducer_for(self, cls: type) -> Callable[[Any], Any] | None:
        is_spared = finalisers.must_be_spared(cls, is_variable=True)
        return finalisers.reduce if is_spared else super().reducer_for(cls)

    def _refer_to_value(self, obj: object) -> Reduction | None:
        """A function of the script that is neither linked nor inherited may not have its name in a worker yet."""
        is_new = callable(obj) and not self._is_inherited(obj)
        if id(obj) in self._own or (is_new and getattr(obj, "__module__", None) == "__main__"):
            return None
        return super()._refer_to_value(obj)


class _LastingReference(weakref.ref[Any]):
    """A copy of a weak reference. It keeps its target, whose owner in the caller may not have been sent."""

    def __init__(self, target: object) -> None:
        self._target = target


class Blank:
    """Loads as an instance with no attributes. Those that a job reaches are variables of their own."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __reduce__(self) -> Reduction:
        return _blank, (self._cls,)


def _blank(cls: Any) -> Any:
    return cls.__new__(cls)


def is_sent_by_reference(obj: object, codec: End) -> bool:
    return tensors.goes_by_reference(obj) or (
        hasattr(type(obj), "__array_finalize__") and goes_by_reference(obj, codec)
    )


def pack(codec: CallerCodec, values: dict[int, Any], links: Mapping[int, Any]) -> Packed:
    """`links` has what to send in place of the objects at some addresses."""
    attempts = 0
    while True:
        pickler = _VariablePickler(codec, {*map(id, values.values())}, links)
        try:
            with others_held_up() if attempts else contextlib.nullcontext():
                return codec.pack_with(pickler, values, _INLINE)
        except RuntimeError as error:
            # Another thread has edited a container. It gets in even when it is held up, if this one is slow.
            if (attempts := attempts + 1) == _MOST_ATTEMPTS or "during iteration" not in str(error):
                raise


def unpack(codec: Codec, packet: bytes, follow: Callable[[Any], Any]) -> Any:
    detached = codec.detach(packet)
    body, buffers = (detached, []) if isinstance(detached, bytes) else detached
    return _LinkingUnpickler(body, buffers, follow).load()


class _LinkingUnpickler(pickle.Unpickler):
    def __init__(self, body: Any, buffers: list[Any], follow: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(body), buffers=buffers)
        self._follow = follow

    def persistent_load(self, link: object) -> Any:
        return self._follow(link)
