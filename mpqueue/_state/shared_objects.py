"""The objects that `share` has made. Each is pickled once, and loaded once in each worker.

Both ends compare a digest, in which shared memory counts by its address. An edit in the caller makes a new edition,
and a worker loads an object anew once a job has edited it. Each edition has a byte of shared memory, which the caller
clears when it needs the edition no more, so that workers can drop their copies without being sent anything.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator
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
from .pacing import Paced, Pacer
from .wire import Warn

_INLINE = 64
_SMALL_BYTES = 64 << 10
_LATE = (
    "a job edited {}, and later jobs in the same worker may have seen the edit: it is too large to be checked after "
    "every job. It is checked after every job from now on"
)


class _Check:
    """Tells whether an object is as it was, without keeping it alive. A large one is paced, as a large global is."""

    def __init__(self, obj: Any, pacer: Pacer, *, edited: bool) -> None:
        start, digester, target = perf_counter(), Digester(by_address=True), weakref.ref(obj)
        digest = digester.of(obj)
        self._pacer = pacer
        self._holds: Callable[[], bool] = lambda: Digester(by_address=True).of(target()) == digest != b""
        self._paced = None
        if digester.size > _SMALL_BYTES:
            label = f"a shared {type(obj).__name__}"
            self._paced = Paced(self._holds, label, perf_counter() - start, edited=edited)
            pacer.adopt(self._paced)
        # Nothing else may take the addresses that are in the digest.
        self._kept = digester.frozen + [each for each in digester.met if each is not obj]

    def holds(self) -> bool:
        return self._pacer.holds(self._paced) if self._paced else self._holds()


class _Edition:
    def __init__(self, codec: CallerCodec, obj: Any, check: _Check) -> None:
        self.check = check
        self.packed = codec.pack_with(_EditionPickler(codec), obj, _INLINE)
        mapping, offset = codec.arrays.heap.allocate(1, b"\1")
        self.flag: tuple[Any, int] = tuple(mapping.source), offset  # type: ignore[arg-type]
        weakref.finalize(self, mapping.write, offset, b"\0").atexit = False


class _EditionPickler(LastingPickler):
    def reducer_override(self, obj: Any) -> Any:
        if hasattr(type(obj), "__array_finalize__") and sharing.is_frozen(obj):
            return sharing.freeze, (obj.ravel().tolist(), obj.shape)
        return super().reducer_override(obj)


class Originals:
    """The caller's end."""

    def __init__(self, codec: CallerCodec, pacer: Pacer) -> None:
        self._codec, self._pacer = weakref.proxy(codec), pacer
        self._objects: dict[int, weakref.ref[Any]] = {}
        self._editions: dict[int, _Edition] = {}

    def add(self, shared: Any) -> None:
        for obj in _outermost(shared):
            self._objects[id(obj)] = weakref.ref(obj, partial(self._forget, id(obj)))
            self._codec.shared_classes.add(id(type(obj)))

    def refer(self, obj: Any, pickler: Pickler) -> Reduction | None:
        # A global or the function of a map is loaded once in each worker anyway.
        if id(obj) not in self._objects or isinstance(pickler, LastingPickler):
            return None
        with self._codec.mutex:
            edition = self._editions.get(id(obj))
            if edition is None or not edition.check.holds():
                check = _Check(obj, self._pacer, edited=edition is not None)
                edition = self._editions[id(obj)] = _Edition(codecs[self._codec.key], obj, check)  # type: ignore[arg-type]
        pickler.pins.append(edition)
        pickler.names |= edition.packed.names
        return _recall, (self._codec.key, edition.flag, edition.packed.packet)

    def close(self) -> None:
        self._objects.clear()
        self._editions.clear()

    def _forget(self, address: int, _: object) -> None:
        self._objects.pop(address, None)
        self._editions.pop(address, None)


class _Copy:
    def __init__(self, obj: Any, check: _Check, flag: ctypes.c_bool, mappings: dict[Any, Mapping]) -> None:
        self.obj, self.check, self.flag, self.mappings = obj, check, flag, mappings


class Copies:
    """A worker's end."""

    def __init__(self, codec: WorkerCodec, warn: Warn) -> None:
        self.loaded: dict[Any, _Copy] = {}
        self._codec = codec
        self._pacer = Pacer(warn, late=_LATE)

    def get(self, flag: tuple[Any, int], packet: bytes) -> Any:
        self._pacer.note_wait()  # Any job may have made an edit, however short it was.
        copy = self.loaded.get(flag)
        if copy is None or not copy.check.holds():
            copy = self.loaded[flag] = self._load(flag, packet, edited=copy is not None)
        self._codec.arrays.borrowed.update(copy.mappings)  # so that a result can refer to them
        return copy.obj

    def sweep(self) -> None:
        """Drop what the caller has dropped."""
        for key in [key for key, copy in self.loaded.items() if not copy.flag]:
            del self.loaded[key]

    def _load(self, flag: tuple[Any, int], packet: bytes, *, edited: bool) -> _Copy:
        arrays = self._codec.arrays
        outer, arrays.borrowed = arrays.borrowed, {}
        try:
            obj = self._codec.unpack(self._codec.detach(packet))
            byte = ctypes.c_bool.from_address(arrays.mapping(flag[0]).address + flag[1])
            return _Copy(obj, _Check(obj, self._pacer, edited=edited), byte, arrays.borrowed)
        finally:
            arrays.borrowed = outer


def _outermost(shared: Any) -> Iterator[Any]:
    """A built-in container takes no weak reference and passes no hook of the pickler, so its members stand for it."""
    arrays = getattr(sys.modules.get("numpy"), "ndarray", ())
    found, seen = [shared], set()
    for obj in found:
        if type(obj) in ATOMS or id(obj) in seen or isinstance(obj, arrays):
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
