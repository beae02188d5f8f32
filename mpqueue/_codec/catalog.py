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
from typing import Any

from .._tuples import NamedTuple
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


Census = tuple[int, list[int]]
"""The latest token of a definition, and the tokens of those definitions that the caller still has."""


class _Entry(NamedTuple):
    holder: Holder
    token: int
    definition: bytes | None
    pins: list[Any]
    paths: frozenset[Any]
    classes: list[Holder]
    """With `paths`, the names in the definition. The class itself is among them, and must not be kept alive."""


_GONE = _Entry(lambda: None, 0, None, [], frozenset(), [])


class Catalog:
    """The caller's side. An inherited object's token is its address, and the others' are negative."""

    def __init__(self, codec: Codec, inherited: dict[int, Holder]) -> None:
        self._codec = codec
        self._inherited = inherited
        self._by_address: dict[int, _Entry] = {}
        self._by_token: dict[int, _Entry] = {}
        self._tokens = itertools.count(-1, -1)
        self._latest = 0
        self.defined_bytes = 0
        """The size of all definitions so far."""

    def lookup(self, token: int) -> Any:
        obj = self._inherited[token]() if token > 0 else self._by_token.get(token, _GONE).holder()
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
        if entry.paths or entry.classes:
            pickler.names |= entry.paths.union(cls for each in entry.classes if (cls := each()) is not None)
        return recall, (self._codec.key, entry.token, entry.definition)

    def census(self) -> Census:
        return self._latest, [token for token in self._by_token.copy() if token < 0]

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
        self.defined_bytes += packed.size
        for token, member in bundle.items():
            self._enter(member, token, packed.packet, packed.pins, packed.names)

    def _enter(
        self, obj: Any, token: int, definition: bytes | None, pins: list[Any], names: frozenset[Any]
    ) -> None:
        by_token, by_address, address = self._by_token, self._by_address, id(obj)

        def forget(_: object) -> None:
            by_token.pop(token, None)
            by_address.pop(address, None)

        classes = {name for name in names if isinstance(name, type)}
        entry = _Entry(
            weakref.ref(obj, forget), token, definition, pins, names - classes, [*map(hold, classes)]
        )
        by_token[token] = by_address[address] = entry
        self._latest = min(self._latest, token)


class Twins:
    """A worker's side."""

    def __init__(self, codec: Codec, inherited: dict[int, Any]) -> None:
        self._codec = codec
        self._inherited = inherited
        self._loaded: dict[int, Any] = {}
        self._tokens: dict[int, int] = {}

    def lookup(self, token: int, definition: bytes | None) -> Any:
        if definition is None:
            return self._inherited[token]
        if token not in self._loaded:
            for each, obj in self._codec.unpack(definition)[1].items():
                self._tokens[id(self._loaded.setdefault(each, obj))] = each
                if getattr(obj, "__module__", None) == "__main__" and obj.__qualname__.isidentifier():
                    script_globals().setdefault(obj.__qualname__, obj)  # where the job's own `pickle` looks
        return self._loaded[token]

    def drop_others(self, census: Census) -> list[type]:
        """Let go of what the caller no longer has, and return the classes among it."""
        latest, alive = census
        dropped = [self._loaded.pop(token) for token in self._loaded.keys() - alive if token >= latest]
        for obj in dropped:
            self._tokens.pop(id(obj), None)
        classes = [obj for obj in dropped if isinstance(obj, type)]
        for cls in classes:
            if script_globals().get(cls.__qualname__) is cls:
                del script_globals()[cls.__qualname__]
        return classes

    def refer(self, obj: Any) -> Reduction | None:
        token = id(obj) if self._inherited.get(id(obj)) is obj else self._tokens.get(id(obj))
        return None if token is None else (recall, (self._codec.key, token))
