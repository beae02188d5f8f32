"""What a value held at one moment, so that a later edit anywhere inside it can be noticed.

Containers and the user's own objects are compared by the identity of what they hold. That runs none of the user's
code, takes a few native loops however many there are, and tells 1 from 1.0. Libraries' objects are hashed.
"""

from __future__ import annotations

import ctypes
import types
from collections.abc import Iterable
from gc import get_referents
from itertools import chain
from operator import is_
from typing import Any, ClassVar

from .._channel.segment import libc_with_gil
from .._codec import naming
from .._codec.modules import is_users
from .digest import Digester
from .kinds import Kind, attributes_of, is_back_reference, is_shared_memory, kind_of, package_of
from .names import Name, names_in
from .randomness import is_generator

_SMALL_REFERENCES, _SMALL_BYTES, _SMALL_FOREIGN = 1024, 64 << 10, 16
_BOUNDARY = (object(),)  # between containers, or moving an item from one to the next would change nothing
_POINTER = ctypes.sizeof(ctypes.c_void_p)


class Probe:
    """Objects, with what they held. Keeping those alive keeps their addresses from being reused."""

    __slots__ = ("digests", "foreign", "held", "keys", "objects", "split")

    def __init__(
        self, objects: Iterable[Any], keys: list[Any], foreign: list[Any], digests: list[bytes]
    ) -> None:
        self.objects, self.foreign, self.digests = tuple(objects), foreign, digests
        self.keys = keys
        """Views of the dicts' keys. The garbage collector leaves out those that are strings."""
        self.held = get_referents(*self.objects)
        self.split = len(self.held)
        self.held += chain.from_iterable(keys)

    def holds(self) -> bool:
        now, then = get_referents(*self.objects), self.held
        for keys in self.keys:
            now += keys
        if len(now) != len(then) or not (
            all(map(is_, now, then)) if len(now) < 99 else _same_items(now, then)
        ):
            return False
        return not self.foreign or [*map(Digester(by_address=True).of, self.foreign)] == self.digests


def merged(probes: list[Probe]) -> list[Probe]:
    """Fewer probes that hold for as long as all of these do."""
    plain, rest = [each for each in probes if not each.foreign], [each for each in probes if each.foreign]
    if len(plain) < 2:
        return probes
    one = Probe((), [], [], [])
    one.objects = tuple(obj for each in plain for obj in each.objects)
    one.keys = [keys for each in plain for keys in each.keys]
    one.held = [obj for each in plain for obj in each.held[: each.split]]
    one.held += [key for each in plain for key in each.held[each.split :]]
    return [one, *rest]


def _same_items(first: list[Any], second: list[Any]) -> bool:
    """Compares the two lists' arrays of pointers, which is ten times as fast as `is` in a loop."""
    arrays = (
        ctypes.c_void_p.from_address(id(each) + list.__basicsize__ - 2 * _POINTER) for each in (first, second)
    )
    return not libc_with_gil.memcmp(*arrays, ctypes.c_size_t(len(first) * _POINTER))


Definition = tuple[Any, Any, Any, Any, int]
"""A function, its code, its two kinds of defaults, and how many attributes it has."""


def still_defined(definitions: list[Definition]) -> bool:
    for function, code, defaults, keywords, attributes in definitions:
        if (
            function.__code__ is not code
            or function.__defaults__ is not defaults
            or function.__kwdefaults__ is not keywords
            or len(function.__dict__) != attributes
        ):
            return False
    return True


class Cache:
    """Notices a `cache_clear()`, by the loss of an entry. That the cache grows is no edit."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._entries: list[Any] = []
        self.holds()

    def holds(self) -> bool:
        _, _, most, size = self.function.cache_info()
        if size > _SMALL_REFERENCES or size == most:  # too many to look through, or it drops entries itself
            return True
        parts = get_referents(self.function)
        now = [*parts, *get_referents(*(part for part in parts if type(part) is dict))]
        if not {*map(id, self._entries)} <= {*map(id, now)}:
            return False
        self._entries = now
        return True


class Snapshot:
    def __init__(self, value: Any) -> None:
        self.members: dict[int, Any] = {}
        """All that was walked, by address."""
        self.names: set[Name] = set()
        """What the user's code in it can reach."""
        self.uses_libraries = False
        self.definitions: list[Definition] = []
        self.caches: list[Cache] = []
        self.generators: list[Any] = []
        self.handles: list[Any] = []
        self.sealed: dict[int, bytes] = {}
        """The digests of those handles that are libraries' objects with a handle inside."""
        self._objects: list[Any] = []
        self._keys: list[Any] = []
        self._foreign: list[Any] = []
        self._digests: list[bytes] = []
        self._digester: Digester | None = None
        level = [value]
        while level:
            level = self._visit(level)
        self.probe = Probe(self._objects, self._keys, self._foreign, self._digests)
        self.is_small = (
            len(self.probe.held) <= _SMALL_REFERENCES
            and len(self._foreign) <= _SMALL_FOREIGN
            and (self._digester is None or self._digester.size <= _SMALL_BYTES)
        )
        self.has_data = bool(self._objects or self._foreign)
        del self._objects, self._digester

    def holds(self) -> bool:
        return (
            self.probe.holds()
            and still_defined(self.definitions)
            and all(each.holds() for each in self.caches)
        )

    def _visit(self, level: list[Any]) -> list[Any]:
        """Take in these objects, and return those that they hold."""
        classes = {*map(type, level)}
        kinds = {cls: kind for cls in classes if (kind := kind_of(cls)) is not Kind.CONSTANT}
        below: list[Any] = [
            cls for cls in classes if cls.__module__ != "builtins" and id(cls) not in self.members
        ]
        for obj in level if kinds else ():
            if type(obj) in kinds and id(obj) not in self.members:
                self.members[id(obj)] = obj
                below += self._VISITS[kinds[type(obj)]](self, obj)
        return below

    def _visit_plain(self, obj: Any) -> Iterable[Any]:
        if type(obj) not in (list, dict, set):
            # CPython would otherwise make the dict when it is first asked for, which looks like an edit.
            attributes_of(obj)
        self._objects += obj, _BOUNDARY
        if issubclass(type(obj), dict):
            self._keys.append(dict.keys(obj))
        return get_referents(obj)

    def _visit_class(self, cls: type) -> Iterable[Any]:
        if is_users(cls.__module__):
            self.names.add(cls)
        elif package_of(cls) not in ("builtins", "mpqueue"):
            self.uses_libraries = True
        return ()

    def _visit_module(self, module: types.ModuleType) -> Iterable[Any]:
        if (name := naming.name_of_module(module)) is None:  # loaded by its path, so it travels as data
            variables = attributes_of(module)
            self._objects.append(variables)
            return [value for name, value in variables.items() if not name.startswith("__")]
        if is_users(name):
            self.names.add((name,))
        elif name.partition(".")[0] not in ("builtins", "mpqueue"):
            self.uses_libraries = True
        return ()

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        if not is_users(function.__module__) and naming.is_importable(function):
            self.uses_libraries |= bool(function.__code__.co_names)
            return ()
        if naming.is_dispatcher(function):
            return [vars(function)["registry"]]
        defaults, attributes = (function.__defaults__, function.__kwdefaults__), function.__dict__
        self.definitions.append((function, function.__code__, *defaults, len(attributes)))
        held = [*defaults, function.__closure__]
        held += attributes.values() if attributes.keys() <= {"__wrapped__"} else [attributes]
        if (home := naming.home_of(function)) is None:  # its globals travel with it
            if carried := naming.globals_of(function):
                self._objects.append(function.__globals__)
            return [*held, *carried.values()]
        if is_users(home):
            self.names |= names_in(function.__code__, home)
        return held

    def _visit_cache(self, function: Any) -> Iterable[Any]:
        if is_users(function.__module__):
            self.caches.append(Cache(function))
        return [function.__wrapped__]

    def _visit_foreign(self, obj: Any) -> Iterable[Any]:
        if naming.is_hidden_generator(obj):
            return ()
        if is_back_reference(obj):
            return [obj()]
        if is_generator(obj):
            self.generators.append(obj)
        if is_shared_memory(obj):
            self.handles.append(obj)
        return self._hash(obj)

    def _visit_handle(self, obj: Any) -> Iterable[Any]:
        if type(obj).__name__ in ("ContextVar", "_local"):  # they hold data, although they cannot be sent
            return self._hash(obj)
        self.handles.append(obj)
        return [attributes_of(obj).get("__wrapped__")]

    def _hash(self, obj: Any) -> Iterable[Any]:
        digester = self._digester = self._digester or Digester(by_address=True)
        self._foreign.append(obj)
        self._digests.append(digester.of(obj))
        if digester.handles:
            self.handles.append(obj)
            self.sealed[id(obj)] = self._digests[-1]
        below = [attributes_of(obj).get("__wrapped__")]
        for each in digester.met:
            if kind_of(type(each)) is not Kind.FOREIGN:
                below.append(each)
            elif each is not obj:
                (self.generators if is_generator(each) else self.handles).append(each)
        digester.handles, digester.met = [], []
        return below

    _VISITS: ClassVar[dict[Kind, Any]] = {
        Kind.PLAIN: _visit_plain,
        Kind.FROZEN: lambda _, obj: get_referents(obj),
        Kind.CLASS: _visit_class,
        Kind.MODULE: _visit_module,
        Kind.FUNCTION: _visit_function,
        Kind.CACHE: _visit_cache,
        Kind.FOREIGN: _visit_foreign,
        Kind.HANDLE: _visit_handle,
    }
