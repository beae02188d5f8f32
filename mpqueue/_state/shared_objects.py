"""The objects that `share` has made. Each is pickled once, and loaded once in each worker.

Both ends compare a digest, in which shared memory counts by its address. An edit in the caller makes a new edition,
and a worker loads an object anew once a job has edited it. Each edition has a byte of shared memory, which the caller
clears when it needs the edition no more, so that workers can drop their copies without being sent anything.
"""

from __future__ import annotations

import ctypes
import gc
import math
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any

from .._channel.mapping import Mapping
from .._codec import sharing
from .._codec.caller import CallerCodec
from .._codec.pickler import Pickler, Reduction
from .._codec.values import ATOMS, codecs
from .._codec.worker import WorkerCodec
from .attributes import attributes_of
from .following.pacing import Paced, Pacer
from .following.pickling import LastingPickler
from .looking.kinds import Kind, kind_of
from .looking.look import SMALL, Look, are_alive
from .wire import Warn

_INLINE = 64
_SWEEP_EVERY = 0.05
_REST = 20  # times as long as a worker's look has taken, before it takes the next
_LATE = (
    "a job edited a shared {}, and later jobs in the same worker may have seen the edit: it is too large to be "
    "checked after every job. It is checked after every job from now on"
)


class _EditCheck:
    """Tells whether an object is as it was, without keeping it alive."""

    def __init__(self, obj: object) -> None:
        began, look = perf_counter(), Look(obj)
        self.is_small, self.cost = look.fits(SMALL), perf_counter() - began
        self._digest, self._watched = look.digest, look.watched()
        self._outline = None if self.is_small else _outline_of(obj)

    def holds(self, obj: object) -> bool:
        return Look(obj).digest == self._digest and are_alive(self._watched)

    def has_its_outline(self, obj: object) -> bool:
        return _outline_of(obj) == self._outline


def _outline_of(obj: object) -> object:
    """What is quick to compare of a large object."""
    look = Look(obj, SMALL._replace(nbytes=math.inf), hashing=False)
    return look.digest, [*map(id, attributes_of(obj).values())]


def _check_of(obj: object) -> _EditCheck | None:
    """`None` for what cannot change. The only arrays that come here are frozen, or Arrow's."""
    return None if kind_of(type(obj)) is Kind.CONSTANT or _is_frozen(obj) else _EditCheck(obj)


def _is_frozen(obj: object) -> bool:
    return _is_array(obj) or type(obj).__module__ == "pyarrow.lib"


def _is_array(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))


class _Edition:
    def __init__(self, codec: CallerCodec, pacer: Pacer, obj: object, sent: object) -> None:
        self._check, self._paced = (check := _check_of(obj)), None
        if check and not check.is_small:
            self._paced = Paced(
                pacer, check.holds, weakref.ref(obj), f"a shared {type(obj).__name__}", check.cost
            )
        self.packed = codec.pack_with(LastingPickler(codec), sent, _INLINE)
        mapping, offset = codec.arrays.heap.allocate(1, b"\1")
        self.flag: tuple[Any, int] = tuple(mapping.source), offset  # type: ignore[arg-type]
        weakref.finalize(self, mapping.write, offset, b"\0").atexit = False

    def holds(self, obj: object) -> bool:
        if self._check is None or self._paced is None:
            return self._check is None or self._check.holds(obj)
        # An edit that is found in time needs no warning.
        self._paced.stale |= not self._check.has_its_outline(obj)
        return self._paced.holds(obj)


class Originals:
    """The caller's end."""

    def __init__(self, codec: CallerCodec, pacer: Pacer) -> None:
        self._codec, self._pacer = codec, pacer
        self._objects: dict[int, weakref.ref[Any]] = {}
        self._editions: dict[int, _Edition] = {}

    def add(self, shared: object) -> None:
        for obj in _outermost(shared):
            self._watch(obj)
            self._codec.shared_classes.add(id(type(obj)))

    def refer(self, obj: object, pickler: Pickler) -> Reduction | None:
        if _is_array(obj):
            return self._refer_to_frozen(obj, pickler)
        # A global or the function of a map is loaded once in each worker anyway.
        if id(obj) not in self._objects or isinstance(pickler, LastingPickler):
            return None
        return self._refer(obj, obj, pickler)

    def close(self) -> None:
        self._objects.clear()
        self._editions.clear()

    def _refer_to_frozen(self, view: Any, pickler: Pickler) -> Reduction | None:
        """It has an edition of its own, so that an edit of what holds it does not send it again."""
        if view.size != view.base.size or not view.flags.c_contiguous:
            return None
        self._watch(view.base)
        return _recall_frozen, (view.shape, *self._refer(view.base, sharing.Frozen(view.base), pickler)[1])

    def _refer(self, obj: object, sent: object, pickler: Pickler) -> Reduction:
        with self._codec.mutex:
            edition = self._editions.get(id(obj))
            if edition is None or not edition.holds(obj):
                edition = self._editions[id(obj)] = _Edition(self._codec, self._pacer, obj, sent)
        pickler.pins.append(edition)
        pickler.names |= edition.packed.names
        return _recall, (self._codec.key, edition.flag, edition.packed.packet)

    def _watch(self, obj: object) -> None:
        self._objects[id(obj)] = weakref.ref(obj, partial(self._forget, id(obj)))

    def _forget(self, address: int, _: object) -> None:
        self._objects.pop(address, None)
        self._editions.pop(address, None)


class _SharedCopy:
    def __init__(
        self, obj: object, flag: ctypes.c_bool, mappings: dict[Any, Mapping], *, edited: bool
    ) -> None:
        self.obj, self.flag, self.mappings = obj, flag, mappings
        self._check, self._edited = _check_of(obj), edited
        self._due, self._passed_over = 0.0, False

    def holds(self, warn: Warn) -> bool:
        """Jobs should not edit it, so until one does, a large one is looked through only now and then."""
        if (check := self._check) is None or check.is_small or self._edited:
            return check is None or check.holds(self.obj)
        if not check.has_its_outline(self.obj):
            return False
        if perf_counter() < self._due:
            self._passed_over = True
            return True
        same, late = check.holds(self.obj), self._passed_over
        self._due, self._passed_over = perf_counter() + _REST * check.cost, False
        if late and not same:
            warn(f"edit of a shared {(name := type(self.obj).__name__)}", _LATE.format(name))
        return same


class Copies:
    """A worker's end."""

    def __init__(self, codec: WorkerCodec, warn: Warn) -> None:
        self.loaded: dict[Any, _SharedCopy] = {}
        self._codec, self._warn = codec, warn
        self._sweep_at = 0.0

    def get(self, flag: tuple[Any, int], packet: bytes) -> Any:
        copy = self.loaded.get(flag)
        if copy is None or not copy.holds(self._warn):
            copy = self.loaded[flag] = self._load(flag, packet, edited=copy is not None)
        self._codec.arrays.borrowed.update(copy.mappings)  # so that a result can refer to them
        return copy.obj

    def sweep(self) -> bool:
        """Drop what the caller has dropped, and return whether anything is left."""
        if (now := perf_counter()) >= self._sweep_at:
            self._sweep_at = now + _SWEEP_EVERY
            unwanted = [key for key, copy in self.loaded.items() if not copy.flag]
            dropped = [weakref.ref(self.loaded.pop(key).obj) for key in unwanted]
            if any(each() is not None for each in dropped):  # It may be part of a cycle.
                gc.collect()
        return bool(self.loaded)

    def _load(self, flag: tuple[Any, int], packet: bytes, *, edited: bool) -> _SharedCopy:
        arrays = self._codec.arrays
        outer, arrays.borrowed = arrays.borrowed, {}
        try:
            obj = self._codec.unpack(self._codec.detach(packet))
            byte = ctypes.c_bool.from_address(arrays.mapping(flag[0]).address + flag[1])
            return _SharedCopy(obj, byte, arrays.borrowed, edited=edited)
        finally:
            arrays.borrowed = outer


def _outermost(shared: object) -> Iterator[Any]:
    """A built-in container takes no weak reference and passes no hook of the pickler, so its members stand for it."""
    found, seen = [shared], set()
    for obj in found:
        if type(obj) in ATOMS or id(obj) in seen or _is_array(obj):
            continue
        seen.add(id(obj))
        if type(obj) is dict:
            found += obj.values()
        elif isinstance(obj, tuple) or type(obj) is list:
            found += obj
        elif type(obj).__weakrefoffset__ and not sharing.is_kept(obj):
            yield obj


def _recall(key: int, flag: tuple[Any, int], packet: bytes) -> Any:
    return codecs[key].recall_shared(flag, packet)


def _recall_frozen(shape: tuple[int, ...], *edition: Any) -> Any:
    return _recall(*edition).reshape(shape)
