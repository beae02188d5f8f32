"""Gives each of the user's classes, and each code object, one identity at both ends of a pool.

Such an object is known by a token. A forked worker has inherited the classes that existed when the pool started. Any
other is pickled once, into a block of the arena that a worker loads when it first meets the token. A result names the
token, so loading it leaves the caller's own class untouched.
"""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

from .._tuples import NamedTuple
from .naming import script_globals
from .pickler import Pickler, Reduction
from .values import Codec, recall

Holder = Callable[[], Any]
"""A weak reference."""


def all_classes() -> dict[int, Holder]:
    """Every class that exists, by its address."""
    found: dict[int, type] = {}
    level: list[Any] = [object]
    while level:  # These loops are native, since a large program has ten thousand classes.
        children = [*itertools.chain.from_iterable(map(type.__subclasses__, level))]
        new = dict(zip(map(id, children), children, strict=True))
        level = [*map(new.get, new.keys() - found.keys())]
        found |= new
    return dict(zip(found, map(weakref.ref, found.values()), strict=True))


Census = tuple[int, list[int]]
"""The latest token of a definition, and the tokens of those definitions that the caller still has."""


class _Listing(NamedTuple):
    holder: Holder
    token: int
    definition: bytes | None
    pins: list[Any]
    paths: frozenset[Any]
    classes: list[Holder]
    """With `paths`, the names in the definition. The class itself is among them, and must not be kept alive."""


_GONE = _Listing(lambda: None, 0, None, [], frozenset(), [])


class Catalog:
    """The caller's side. An inherited object's token is its address, and the others' are negative."""

    def __init__(self, codec: Codec, inherited: dict[int, Holder]) -> None:
        self._codec = codec
        self._inherited = inherited
        self._by_address: dict[int, _Listing] = {}
        self._by_token: dict[int, _Listing] = {}
        # What earlier workers had inherited, which their results may name.
        self._former: dict[int, Holder] = {}
        self._tokens = itertools.count(-1, -1)
        self._latest = 0
        self.defined_bytes = 0
        """The size of all definitions so far."""

    def lookup(self, token: int) -> Any:
        holder = (
            self._inherited.get(token) or self._former.get(token) or self._by_token.get(token, _GONE).holder
        )
        obj = holder()
        if obj is None:
            raise LookupError("it refers to a class or function that the caller no longer has")
        return obj

    def refer(self, obj: object, pickler: Pickler) -> Reduction | None:
        listing = self._by_address.get(id(obj))
        if listing is None or listing.holder() is not obj:
            if id(obj) in self._inherited and self._inherited[id(obj)]() is obj:
                self._enter(obj, id(obj), None, [], frozenset())
            elif pickler.bundle is not None:
                pickler.bundle[next(self._tokens)] = obj
                return None
            else:
                self._define(obj)
            listing = self._by_address[id(obj)]
        pickler.pins.append((obj, listing))
        if listing.paths or listing.classes:
            pickler.names |= listing.paths.union(
                cls for each in listing.classes if (cls := each()) is not None
            )
        return recall, (self._codec.key, listing.token, listing.definition)

    def census(self) -> Census:
        return self._latest, [token for token in self._by_token.copy() if token < 0]

    def defined(self) -> dict[int, Holder]:
        """What has been sent, by its tokens. A new fork has all of it, and must not make twins."""
        return {token: listing.holder for token, listing in self._by_token.copy().items() if token < 0}

    def replace_inherited(self, inherited: dict[int, Holder]) -> None:
        """New workers start. What was defined for the old ones may have changed since."""
        self._former |= self._inherited
        self._inherited.update(inherited)
        for address in self._inherited.keys() - inherited.keys():
            del self._inherited[address]
        self._by_address.clear()

    def _define(self, obj: object) -> None:
        """Pickle the object together with all new ones that it holds, since they may hold it in turn."""
        bundle: dict[int, Any] = {}
        if isinstance(obj, types.CodeType):
            bundle[next(self._tokens)] = obj
        packed = self._codec.pack_with(Pickler(self._codec, bundle), [obj, bundle], 0)
        self.defined_bytes += packed.size
        for token, member in bundle.items():
            self._enter(member, token, packed.packet, packed.pins, packed.names)

    def _enter(
        self, obj: object, token: int, definition: bytes | None, pins: list[Any], names: frozenset[Any]
    ) -> None:
        by_token, by_address, address = self._by_token, self._by_address, id(obj)

        def forget(_: object) -> None:
            by_token.pop(token, None)
            by_address.pop(address, None)

        classes = {name for name in names if isinstance(name, type)}
        listing = _Listing(
            weakref.ref(obj, forget), token, definition, pins, names - classes, [*map(weakref.ref, classes)]
        )
        by_token[token] = by_address[address] = listing
        self._latest = min(self._latest, token)


class Twins:
    """A worker's side."""

    def __init__(self, codec: Codec, inherited: dict[int, Holder]) -> None:
        """The template has frozen the classes that it inherited, so they live on."""
        self._codec = codec
        self._inherited = inherited
        self._loaded: dict[int, Any] = {}
        self._tokens: dict[int, int] = {}

    def lookup(self, token: int, definition: bytes | None) -> Any:
        if (holder := self._inherited.get(token)) and (obj := holder()) is not None:
            return obj
        assert definition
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

    def refer(self, obj: object) -> Reduction | None:
        holder = self._inherited.get(id(obj))
        token = id(obj) if holder and holder() is obj else self._tokens.get(id(obj))
        return None if token is None else (recall, (self._codec.key, token))
