"""Gives each of the user's classes, and each code object, one identity at both ends of a pool.

Such an object is known by a token. A forked worker has inherited the classes that existed when the pool started. Any
other is pickled once, into a block of the arena that a worker loads when it first meets the token. A result names the
token, so loading it leaves the caller's own class untouched.
"""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .modules import is_users
from .naming import script_globals
from .pickler import Pickler, Reduction
from .values import Codec, recall

Holder = Callable[[], Any]


def hold(value: Any) -> Holder:
    """Remember which object this is, without keeping it alive if that can be avoided."""
    if type(value).__weakrefoffset__:
        return weakref.ref(value)
    return lambda: value


def inheritable(values: Iterable[Any]) -> dict[int, Holder]:
    """The values, with the user's classes of and among them, and the attributes of those."""
    found: dict[int, Holder] = {}
    pending = list(values)
    for value in pending:
        if id(value) not in found:
            found[id(value)] = hold(value)
            if id(type(value)) not in found:
                pending.append(type(value))
            if issubclass(type(value), type) and is_users(value.__module__):
                pending += *value.__bases__, *vars(value).values()
    return found


class _Entry(NamedTuple):
    holder: Holder
    token: int
    definition: bytes | None
    pins: list[Any]
    names: frozenset[Any]


class Catalog:
    """The caller's side. An inherited object's token is its address, and the others' are negative."""

    def __init__(self, codec: Codec, inherited: dict[int, Holder]) -> None:
        self._codec = codec
        self._inherited = inherited
        self._by_address: dict[int, _Entry] = {}
        self._by_token: dict[int, _Entry] = {}
        self._tokens = itertools.count(-1, -1)
        self._sweep_at = 256

    def lookup(self, token: int) -> Any:
        obj = self._inherited[token]() if token > 0 else self._by_token[token].holder()
        if obj is None:
            raise LookupError("it refers to a class or function that the caller no longer has")
        return obj

    def refer(self, obj: Any, pickler: Pickler) -> Reduction | None:
        entry = self._by_address.get(id(obj))
        if entry is None or entry.holder() is not obj:
            if id(obj) in self._inherited and self._inherited[id(obj)]() is obj:
                self._enter(obj, id(obj), None, [], frozenset())
            elif pickler.bundle is not None:
                pickler.bundle[next(self._tokens)] = obj
                return None
            else:
                self._define(obj)
            entry = self._by_address[id(obj)]
        pickler.pins.append((obj, entry))
        if entry.names:
            pickler.names |= entry.names
        return recall, (self._codec.key, entry.token, entry.definition)

    def keep_only_classes(self) -> None:
        for address, holder in list(self._inherited.items()):
            if not issubclass(type(holder()), type):
                del self._inherited[address]

    def _define(self, obj: Any) -> None:
        """Pickle the object together with all new ones that it holds, since they may hold it in turn."""
        bundle: dict[int, Any] = {}
        if isinstance(obj, types.CodeType):
            bundle[next(self._tokens)] = obj
        packed = self._codec.pack_with(Pickler(self._codec, bundle), [obj, bundle], 0)
        for token, member in bundle.items():
            self._enter(member, token, packed.packet, packed.pins, packed.names)

    def _enter(
        self, obj: Any, token: int, definition: bytes | None, pins: list[Any], names: frozenset[Any]
    ) -> None:
        if len(self._by_token) > self._sweep_at:
            self._by_token = {
                token: entry for token, entry in self._by_token.items() if entry.holder() is not None
            }
            self._by_address = {id(entry.holder()): entry for entry in self._by_token.values()}
            self._sweep_at = 256 + 2 * len(self._by_token)
        entry = _Entry(hold(obj), token, definition, pins, names)
        self._by_token[token] = entry
        self._by_address[id(obj)] = entry


class Twins:
    """A worker's side."""

    _MOST = 4096

    def __init__(self, codec: Codec, inherited: dict[int, Any]) -> None:
        self._codec = codec
        self._inherited = inherited
        self._loaded: dict[int, Any] = {}  # the least recently used first
        self._tokens: dict[int, int] = {}

    def lookup(self, token: int, definition: bytes | None) -> Any:
        if definition is None:
            return self._inherited[token]
        if token not in self._loaded:
            while len(self._loaded) > self._MOST:
                self._tokens.pop(id(self._loaded.pop(next(iter(self._loaded)))), None)
            for each, obj in self._codec.unpack(definition)[1].items():
                self._tokens[id(self._loaded.setdefault(each, obj))] = each
                if getattr(obj, "__module__", None) == "__main__" and obj.__qualname__.isidentifier():
                    script_globals().setdefault(obj.__qualname__, obj)  # where the job's own `pickle` looks
        obj = self._loaded[token] = self._loaded.pop(token)
        return obj

    def refer(self, obj: Any) -> Reduction | None:
        token = id(obj) if self._inherited.get(id(obj)) is obj else self._tokens.get(id(obj))
        return None if token is None else (recall, (self._codec.key, token))
