"""The objects that `share` has made. Each is pickled once, and loaded once in each worker.

Both ends compare a digest, in which shared memory counts by its address. An edit in the caller makes a new edition,
and a worker loads an object anew once a job has edited it. Each edition has a byte of shared memory, which the caller
clears when it needs the edition no more, so that workers can drop their copies without being sent anything.
"""

from __future__ import annotations

import ctypes
import gc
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
from .copying import LastingPickler
from .digest import Digester
from .kinds import Kind, attributes_of, kind_of
from .pacing import Paced, Pacer
from .wire import Warn

_INLINE = 64
_SWEEP_EVERY = 0.05
_SMALL_BYTES = 64 << 10
_LATE = (
    "a job edited {}, and later jobs in the same worker may have seen the edit: it is too large to be checked after "
    "every job. It is checked after every job from now on"
)


class _Digest:
    """Tells whether an object is as it was, without keeping it alive."""

    def __init__(self, obj: Any, *, arrays: bool) -> None:
        digester = Digester(by_address=True, arrays=arrays)
        self._target, self._arrays, self._digest = weakref.ref(obj), arrays, digester.of(obj)
        self.is_small = digester.size <= _SMALL_BYTES
        # Nothing else may take the addresses that are in the digest.
        self._kept = digester.frozen + [each for each in digester.met if each is not obj]

    def holds(self) -> bool:
        if (obj := self._target()) is None:
            return True
        return Digester(by_address=True, arrays=self._arrays).of(obj) == self._digest != b""


class _Check:
    """Looks at all of a small object each time. Of a large one it looks at the structure, and paces the rest."""

    def __init__(self, obj: Any, pacer: Pacer, *, edited: bool) -> None:
        start, whole = perf_counter(), _Digest(obj, arrays=True)
        self._pacer, self._attributes = pacer, _addresses_in(obj)
        self._paced, self._quick = None, whole
        if not whole.is_small:
            label = f"a shared {type(obj).__name__}"
            # The pacer may remember this check for longer than the object and its memory should live.
            self._whole, target = whole, weakref.ref(whole)
            self._paced = Paced(
                lambda: not (digest := target()) or digest.holds(),
                label,
                perf_counter() - start,
                edited=edited,
            )
            self._quick = _Digest(obj, arrays=False)
            pacer.adopt(self._paced)

    def holds(self, obj: Any) -> bool:
        same = self._quick.holds() if self._quick.is_small else _addresses_in(obj) == self._attributes
        if self._paced and not same:
            self._paced.stale = True  # The edit was found in time, so the pacer has nothing to warn of.
        return same and (self._paced is None or self._pacer.holds(self._paced))


def _check_of(obj: Any, pacer: Pacer, *, edited: bool) -> _Check | None:
    """`None` for what cannot change. The only arrays that come here are frozen."""
    constant = kind_of(type(obj)) is Kind.CONSTANT or _is_array(obj)
    return None if constant else _Check(obj, pacer, edited=edited)


def _is_array(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _addresses_in(obj: Any) -> list[int]:
    return [*map(id, attributes_of(obj).values())]


class _Edition:
    def __init__(self, codec: CallerCodec, obj: Any, check: _Check | None) -> None:
        self.check = check
        self.packed = codec.pack_with(LastingPickler(codec), obj, _INLINE)
        mapping, offset = codec.arrays.heap.allocate(1, b"\1")
        self.flag: tuple[Any, int] = tuple(mapping.source), offset  # type: ignore[arg-type]
        weakref.finalize(self, mapping.write, offset, b"\0").atexit = False


class Originals:
    """The caller's end."""

    def __init__(self, codec: CallerCodec, pacer: Pacer) -> None:
        self._codec, self._pacer = codec, pacer
        self._objects: dict[int, weakref.ref[Any]] = {}
        self._editions: dict[int, _Edition] = {}

    def add(self, shared: Any) -> None:
        for obj in _outermost(shared):
            self._watch(obj)
            self._codec.shared_classes.add(id(type(obj)))

    def refer(self, obj: Any, pickler: Pickler) -> Reduction | None:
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

    def _refer(self, obj: Any, sent: Any, pickler: Pickler) -> Reduction:
        with self._codec.mutex:
            edition = self._editions.get(id(obj))
            if edition is None or (edition.check and not edition.check.holds(obj)):
                check = _check_of(obj, self._pacer, edited=edition is not None)
                edition = self._editions[id(obj)] = _Edition(self._codec, sent, check)
        pickler.pins.append(edition)
        pickler.names |= edition.packed.names
        return _recall, (self._codec.key, edition.flag, edition.packed.packet)

    def _watch(self, obj: Any) -> None:
        self._objects[id(obj)] = weakref.ref(obj, partial(self._forget, id(obj)))

    def _forget(self, address: int, _: object) -> None:
        self._objects.pop(address, None)
        self._editions.pop(address, None)


class _Copy:
    def __init__(
        self, obj: Any, check: _Check | None, flag: ctypes.c_bool, mappings: dict[Any, Mapping]
    ) -> None:
        self.obj, self.check, self.flag, self.mappings = obj, check, flag, mappings


class Copies:
    """A worker's end."""

    def __init__(self, codec: WorkerCodec, warn: Warn) -> None:
        self.loaded: dict[Any, _Copy] = {}
        self._codec = codec
        self._pacer = Pacer(warn, late=_LATE)
        self._sweep_at = 0.0

    def get(self, flag: tuple[Any, int], packet: bytes) -> Any:
        self._pacer.note_wait()  # Any job may have made an edit, however short it was.
        copy = self.loaded.get(flag)
        if copy is None or (copy.check and not copy.check.holds(copy.obj)):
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

    def _load(self, flag: tuple[Any, int], packet: bytes, *, edited: bool) -> _Copy:
        arrays = self._codec.arrays
        outer, arrays.borrowed = arrays.borrowed, {}
        try:
            obj = self._codec.unpack(self._codec.detach(packet))
            byte = ctypes.c_bool.from_address(arrays.mapping(flag[0]).address + flag[1])
            return _Copy(obj, _check_of(obj, self._pacer, edited=edited), byte, arrays.borrowed)
        finally:
            arrays.borrowed = outer


def _outermost(shared: Any) -> Iterator[Any]:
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
