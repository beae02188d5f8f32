"""The one walk of values. It hashes all that a value holds, and notes what it meets on the way.

It runs none of the user's code, and lists each container in a single step, so other threads may edit meanwhile.
"""

from __future__ import annotations

import contextlib
import marshal
import math
import types
import weakref
from collections.abc import Iterable, Mapping
from itertools import islice, starmap
from operator import length_hint
from typing import Any

from xxhash import xxh3_128

from ..._codec import naming
from ..._codec.modules import is_users
from ..._codec.values import ATOMS, MARSHAL_VERSION
from ..._tuples import NamedTuple
from ..attributes import MISSING, attributes_of, package_of
from ..libraries import objects
from ..libraries.generators import is_generator
from ..libraries.objects import Contents
from .kinds import Anatomy, Kind, anatomies, anatomy_of, entries_of, pickled_state
from .names import Name, names_in

Watched = dict[int, "weakref.ref[Any]"]
"""By the addresses of their objects."""


class Size(NamedTuple):
    weight: float
    """An atom weighs one, and any other object ten. That is about how long each takes."""
    nbytes: float


SMALL = Size(2000, 64 << 10)
AFFORDABLE = Size(250_000, 512 << 20)
"""A look at this much takes about as long as a restart. More is *too much*."""
UNLIMITED = Size(math.inf, math.inf)

ATOM_TYPES = frozenset(map(id, ATOMS))
_OBJECT_WEIGHT = 10
_SAMPLE = 1000  # of a container that is too large, whose members are taken to be alike
_BATCH = 64
_LONG = 4096

# The walk goes in layers. The user's own objects count by their addresses too. Within a library's object, which may
# replace a part by an equal one, only values count. The layers below that are made anew for each look, by pickling.
_OWN, _LIBRARY, _MADE, _DEEPEST = 0, 1, 2, 100
_MUTABLE = (Kind.CONTAINER, Kind.INSTANCE, Kind.ARRAY, Kind.GENERATOR, Kind.LIBRARY, Kind.NATIVE)


class Look:
    """It holds what it has met, so it must not be kept."""

    def __init__(
        self,
        value: object,
        limit: Size = UNLIMITED,
        *,
        by_address: bool = True,
        hashing: bool = True,
        links: Mapping[int, Any] | None = None,
    ) -> None:
        """A digest that is not `by_address` can be compared with that of a process which is no fork of this one.

        Without `hashing`, the contents of arrays do not count. The walk stops at the objects whose addresses are in
        `links`, and takes the atom that stands there in place of each.
        """
        self._limit, self._by_address, self._hashing, self._links = limit, by_address, hashing, links or {}
        self.weight = self.nbytes = 0
        self.is_complete = True
        self.impure: type | None = None
        """The class of a part that a copy may not equal, other than a handle."""
        self.parts: set[int] = set()
        """The addresses of the parts that can be edited."""
        self.handles: list[Any] = []
        self.fixed: list[Any] = []
        """The objects other than handles that count only by their identity."""
        self.functions: list[Any] = []
        """The functions that are not a library's, and the `lru_cache`s around such functions."""
        self.generators: list[Any] = []
        self.linked: set[int] = set()
        self.owners: set[Name] = set()
        """The user's classes and modules."""
        self._numbers: dict[int, int] = {}
        self._met: list[Any] = []  # so that no address is reused meanwhile
        self.digest = self._walk(value)
        self.entries: dict[int, tuple[bool, bytes]] = {}
        """For each entry of a cache, by the address of its key: whether the result can be edited, and its digest."""
        for cached in self.functions:
            if type(cached) is not types.FunctionType:
                self._walk_entries(cached)

    def fits(self, size: Size) -> bool:
        return self.is_complete and self.weight <= size.weight and self.nbytes <= size.nbytes

    @property
    def caches(self) -> list[Any]:
        return [each for each in self.functions if type(each) is not types.FunctionType]

    def watched(self) -> Watched:
        """The objects that count by their addresses, which prove something only while they live."""
        return watch([*self.handles, *self.fixed])

    def named(self) -> frozenset[Name]:
        """The user's classes, modules and functions in the value."""
        variables = filter(None, map(naming.variable_of, self.functions))
        return frozenset(self.owners).union((module, *name.split(".")) for module, name in variables)

    def code(self) -> list[tuple[types.CodeType, str]]:
        """That of the user's functions, each with the module in which it looks its globals up."""
        functions = (each for each in self.functions if type(each) is types.FunctionType)
        return [
            (each.__code__, home) for each in functions if (home := naming.home_of(each)) and is_users(home)
        ]

    def names(self) -> frozenset[Name]:
        """All that the user's code in the value can reach directly."""
        return self.named().union(*starmap(names_in, self.code()))

    def _walk(self, value: object) -> bytes:
        self._hash, self._is_made = xxh3_128(), False
        layers: list[list[Any]] = [[] for _ in range(_MADE + 1)]
        self._take([value], layers[_OWN])
        for layer, queue in enumerate(layers):
            if queue and layer < _DEEPEST:
                layers += [[]] if layer >= _MADE else ()
                self._walk_layer(layers, layer)
        return self._hash.digest()

    def _walk_layer(self, layers: list[list[Any]], layer: int) -> None:
        queue, done, self._is_made = layers[layer], 0, layer >= _MADE
        while batch := queue[done : done + _BATCH]:
            done += len(batch)
            if len(batch) == _BATCH and self.weight <= self._limit.weight:
                batch = self._take_records(batch, layer, queue)
            for obj in batch:
                if self.weight > self._limit.weight:
                    self.is_complete = False
                    return
                parts, below = self._visit(obj, layer)
                self._take(parts, layers[below])

    def _take_records(self, batch: list[Any], layer: int, queue: list[Any]) -> list[Any]:
        """Take the short dicts, lists and tuples at once, in a third of the time. Returns the other objects."""
        parts: list[Any] = []
        editable, others = [], []
        for obj in batch:
            cls = type(obj)
            if not (cls is dict or cls is list or cls is tuple) or len(obj) > _BATCH:
                others.append(obj)
                continue
            parts += obj
            parts += obj.values() if cls is dict else ()
            parts += len(parts), cls.__name__
            if cls is not tuple and not self._is_made:
                editable.append(id(obj))
        self.weight += _OBJECT_WEIGHT * (len(batch) - len(others))
        self.parts.update(editable)
        if layer == _OWN and self._by_address:
            self._hash.update(marshal.dumps(editable, MARSHAL_VERSION))
        self._take(parts, queue)
        return others

    def _walk_entries(self, cached: Any) -> None:
        if cached.cache_info().currsize * 2 > self._limit.weight:
            self.is_complete = False
            return
        entries, impure = entries_of(cached), self.impure
        self.weight += len(entries)
        for key, result in zip(entries[::2], entries[1::2], strict=False):
            editable = len(self.parts) + len(self.handles)
            if id(type(result)) in ATOM_TYPES and length_hint(result) < _LONG:
                digest = marshal.dumps(result, MARSHAL_VERSION)
            else:
                digest = self._walk(result)
            self.entries[id(key) | id(cached) << 64] = len(self.parts) + len(self.handles) > editable, digest
        self.impure = impure  # A copy starts with an empty cache.

    def _take(self, parts: list[Any], layer: list[Any]) -> None:
        """Hash the atoms, and the number of each object that has been met before. The others join the layer."""
        self.weight += len(parts)
        only_atoms = ATOM_TYPES.issuperset(map(id, map(type, parts)))
        if only_atoms and (length := sum(map(length_hint, parts))) <= _LONG * len(parts):
            self.nbytes += length
            return self._hash.update(marshal.dumps(parts, MARSHAL_VERSION))
        numbers = self._numbers
        for place, part in enumerate(parts):
            if id(type(part)) in ATOM_TYPES:
                if (length := length_hint(part)) >= _LONG:
                    parts[place] = self._take_text(part, length)
            elif type(part) is Contents:
                parts[place] = self._take_contents(part)
            elif (address := id(part)) in self._links:
                self.linked.add(address)
                parts[place] = (self._links[address],)
            elif address in numbers:
                parts[place] = [numbers[address]]
                if anatomy_of(type(part)).hashes_itself:  # It may be part of a cycle.
                    self.impure = self.impure or type(part)
            else:
                parts[place], numbers[address] = ..., len(numbers)
                self._met.append(part)
                layer.append(part)
        self._hash.update(marshal.dumps(parts, MARSHAL_VERSION))

    def _take_text(self, text: str | bytes, length: int) -> Any:
        pieces = lambda: [text.encode(errors="surrogatepass") if isinstance(text, str) else text]  # noqa: E731
        return type(text) is str, self._take_contents(Contents(length, pieces))

    def _take_contents(self, contents: Contents) -> Any:
        if contents.fixed_by is not None and self._by_address and not self._is_made:
            self.fixed.append(contents.fixed_by)
            return id(contents.fixed_by)
        self.nbytes += contents.size
        if self.nbytes > self._limit.nbytes:
            self.is_complete = False
        elif self._hashing:
            try:
                for piece in contents.pieces():
                    self._hash.update(piece)
            except Exception:  # A tensor's subclass may have no bytes of its own.
                pass
        return contents.size

    def _visit(self, obj: object, layer: int) -> tuple[list[Any], int]:
        """Returns the object's parts, after a label, and the layer to which they belong."""
        cls = type(obj)
        anatomy = anatomies.get(id(cls)) or anatomy_of(cls)
        kind = anatomy.kind
        self.weight += _OBJECT_WEIGHT
        if anatomy.is_users:
            self.owners.add(cls)
        if kind is Kind.CONTAINER or kind is Kind.FROZEN or kind is Kind.INSTANCE:
            parts, below = self._list(obj, anatomy), layer
        else:
            try:
                parts, below = self._read(obj, anatomy, layer)
            except Exception:  # It has no pickle, or its library is not as we know it.
                kind, parts, below = Kind.HANDLE, [attributes_of(obj).get("__wrapped__")], layer
        if kind is Kind.HANDLE or (kind is Kind.ARRAY and objects.is_shared_memory(obj)):
            return [*parts, self._label(cls), *self._note_handle(obj, kind)], below
        if not anatomy.plain and not self._is_made:
            self.impure = self.impure or cls
        if kind in _MUTABLE and not self._is_made:
            self.parts.add(id(obj))
            if kind is Kind.ARRAY:
                self.parts.add(id(objects.owner_of_memory(obj)))
            if layer == _OWN and self._by_address:
                parts.append(id(obj))
        parts.append(self._label(cls))
        return parts, below

    def _list(self, obj: Any, anatomy: Anatomy) -> list[Any]:
        """To list all of a large container would touch the pages of its members, which the workers share."""
        if anatomy.length is None or (length := anatomy.length(obj)) <= _SAMPLE:
            return [*anatomy.parts(obj)]
        sample = [*islice(anatomy.parts(obj[:_SAMPLE] if type(obj).__name__ == "flatiter" else obj), _SAMPLE)]
        each = 2 if ATOM_TYPES.issuperset(map(id, map(type, sample))) else _OBJECT_WEIGHT
        if self.weight + length * each <= self._limit.weight:
            return [*anatomy.parts(obj)]
        self.is_complete = False
        return sample

    def _read(self, obj: Any, anatomy: Anatomy, layer: int) -> tuple[list[Any], int]:
        kind, made = anatomy.kind, max(layer + 1, _MADE)
        if kind is Kind.CLASS:
            if is_users(str(obj.__module__)):
                self.owners.add(obj)
            return [self._label(obj)], layer
        if kind is Kind.MODULE and (name := naming.name_of_module(obj)):
            if is_users(name):
                self.owners.add((name,))
            return [name], layer
        if kind is Kind.FUNCTION or kind is Kind.CACHE:
            if is_library_function(obj):
                return [obj.__module__, obj.__qualname__], layer
            self.functions.append(obj)
        if kind is Kind.GENERATOR and is_generator(obj):
            self.generators.append(obj)
        parts = self._list(obj, anatomy)
        if kind is Kind.LIBRARY and any(anatomy_of(type(each)).is_opaque for each in parts):
            with contextlib.suppress(Exception):  # It keeps its state in C, as an XGBoost model does.
                return [*pickled_state(obj)], made
        if kind is Kind.NATIVE or kind is Kind.CONSTANT:
            return parts, made
        return parts, max(layer, _LIBRARY) if kind is Kind.LIBRARY else layer

    def _note_handle(self, handle: object, kind: Kind) -> Iterable[Any]:
        if handle is MISSING or (self._is_made and kind is Kind.HANDLE):
            return [handle is MISSING]
        self.handles.append(handle)
        if kind is Kind.ARRAY:  # It has the place of its memory among its parts.
            return ()
        return [id(handle), objects.describe_handle(handle)] if self._by_address else ()

    def _label(self, cls: type) -> int | str:
        return id(cls) if self._by_address else f"{package_of(cls)}.{cls.__qualname__}"


def watch(objects: Iterable[Any]) -> Watched:
    return {id(each): weakref.ref(each) for each in objects if type(each).__weakrefoffset__}


def are_alive(watched: Watched) -> bool:
    return all(each() is not None for each in watched.values())


def is_library_function(function: object) -> bool:
    """Whether workers have it as the caller does. Only its name counts."""
    return not is_users(str(function.__module__)) and naming.is_importable(function)
