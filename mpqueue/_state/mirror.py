"""A worker's copy of the caller's variables. It writes only what the caller has changed, so its own work stays."""

from __future__ import annotations

import contextlib
import importlib
import pickle
import sys
import weakref
from functools import partial
from typing import Any, NoReturn

from .._codec.exceptions import untravelled
from .._codec.modules import is_users
from .._codec.worker import WorkerCodec
from . import copying
from .digest import digester_for
from .kinds import attributes_of
from .randomness import Streams
from .snapshot import Snapshot
from .wire import FAIL, KEEP, MISSING, Assignment, Origin, Owner, Version, Warn, is_variable, unsent


class _Loaded:
    """The object for a version. It stays known for as long as a variable, or another such object, has it."""

    def __init__(self, value: Any, parts: list[_Loaded]) -> None:
        self.value, self.parts = value, parts


class _Namespace:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.originals = dict(self.now())
        """The variables before any job had reached them."""
        self.displaced: dict[str, Any] = {}
        """What the worker itself had in those that now hold something from the caller."""
        self.serials: dict[str, int] = {}
        self.loaded: dict[str, _Loaded | None] = {}
        self.cache_inputs: dict[str, set[int]] = {}
        """For each cached function, the serials of the caller's changes that its entries were computed with."""

    def now(self) -> Any:
        return vars(self.owner) if isinstance(self.owner, type) else attributes_of(self.owner)

    def set(self, name: str, value: Any) -> None:
        self.displaced.setdefault(name, self.now().get(name, MISSING))
        self._put(name, value)

    def restore(self, name: str) -> None:
        if name in self.displaced:
            self._put(name, self.displaced.pop(name))

    def _put(self, name: str, value: Any) -> None:
        if value is not MISSING:
            setattr(self.owner, name, value)
        elif name in self.now():
            delattr(self.owner, name)


class _NoHandle(Exception):
    pass


class Mirror:
    def __init__(self, codec: WorkerCodec, streams: Streams, warn: Warn) -> None:
        self.initialized: set[str] = set()
        """The script's globals that the initializer made. A later one of that name in the caller is another thing."""
        self._codec, self._streams, self._warn = codec, streams, warn
        self._namespaces: dict[Owner, _Namespace] = {"__main__": _Namespace(sys.modules["__main__"])}
        self._loaded: weakref.WeakValueDictionary[int, _Loaded] = weakref.WeakValueDictionary()
        self._parts: list[_Loaded] | None = None  # of the object that is being loaded
        self._sentinels: list[_Loaded] = []  # a class may hold one, and a second copy would equal nothing
        self._handles: dict[Origin, dict[Any, Any]] = {}

    def assign(
        self, assignments: list[Assignment], complete: list[Owner], caches: list[tuple[int, list[int]]]
    ) -> None:
        """Raises if a variable that the job names cannot be had."""
        pending = assignments
        while failed := [(each, error) for each in pending if (error := self._try(each))]:
            if len(failed) == len(pending):
                break
            pending = [each for each, _ in failed]  # loading one may need a variable that came after it
        for each, error in failed:
            self._do_without(each, error)
        names: dict[Owner, set[str]] = {owner: set() for owner in complete}
        for each in assignments if complete else ():
            names.setdefault(each.owner, set()).add(each.name)
        for owner in complete:
            if owner not in self._namespaces and isinstance(owner, bytes):
                with contextlib.suppress(Exception):  # Whatever holds the class says why it cannot be loaded.
                    self._open(owner)  # It has no variables, but its base may list it among its subclasses.
            self._delete_others(owner, names[owner])
        for index, inputs in caches:
            self._clear_if_outdated(assignments[index], [assignments[each] for each in inputs])

    def value_of(self, version: tuple[Any, ...]) -> Any:
        return self._resolve(Version(*version)).value

    def release(self, variables: list[tuple[Owner, str, int]]) -> None:
        """Let go of values that the caller has dropped. A job that still needs one binds it again."""
        for owner, name, serial in variables:
            if (namespace := self._namespaces.get(owner)) and namespace.serials.get(name) == serial:
                namespace.restore(name)
                del namespace.serials[name], namespace.loaded[name]

    def forget(self, classes: list[type]) -> None:
        addresses = set(map(id, classes))
        for owner, namespace in list(self._namespaces.items()):
            if id(namespace.owner) in addresses:
                del self._namespaces[owner]

    def _try(self, assignment: Assignment) -> Exception | None:
        owner, name, serial, first, version, _ = assignment
        try:
            namespace = self._namespaces.get(owner) or self._open(owner)
            if namespace.serials.get(name) == serial or (owner == "__main__" and name in self.initialized):
                return None
            if isinstance(owner, str) and not is_users(owner):
                namespace.restore(name)  # the library's own function is sent by this very name
            original = namespace.originals.get(name, MISSING)
            loaded = None if isinstance(version, bool) else self._resolve(Version(*version))
            value = loaded.value if loaded else original if version else MISSING
            if first and value is original:
                namespace.restore(name)
            else:
                namespace.set(name, value)
        except Exception as error:
            return error
        namespace.serials[name], namespace.loaded[name] = serial, loaded
        return None

    def _do_without(self, assignment: Assignment, error: Exception) -> None:
        owner, name, *_, on_failure = assignment
        if on_failure == FAIL:
            raise error
        if namespace := self._namespaces.get(owner):
            namespace.serials.pop(name, None)
            if on_failure != KEEP:
                namespace.set(name, _Unavailable(error))
            elif type(namespace.now().get(name)) is _Unavailable:
                namespace.restore(name)
            if name not in namespace.now():
                setattr(namespace.owner, name, None)  # as it is before a first use

    def _delete_others(self, owner: Owner, names: set[str]) -> None:
        if namespace := self._namespaces.get(owner):
            for name in (namespace.originals.keys() | namespace.displaced.keys()) - names:
                if is_variable(name, None) and not (owner == "__main__" and name in self.initialized):
                    if name in namespace.originals:
                        namespace.set(name, MISSING)
                    else:
                        namespace.restore(name)
                    namespace.serials.pop(name, None)

    def _clear_if_outdated(self, cached: Assignment, inputs: list[Assignment]) -> None:
        """A result that was cached before the caller changed what it depends on is not what a call gives now."""
        spaces = self._namespaces
        changed = {
            each.serial
            for each in inputs
            if each.owner in spaces and each.name in spaces[each.owner].displaced
        }
        if (home := spaces.get(cached.owner)) and changed != home.cache_inputs.get(cached.name, set()):
            home.cache_inputs[cached.name] = changed
            for cache in Snapshot(home.now().get(cached.name)).caches:
                cache.function.cache_clear()

    def _open(self, owner: Owner) -> _Namespace:
        found = importlib.import_module(owner) if isinstance(owner, str) else self._codec.unpack(owner)
        return self._namespaces.setdefault(owner, _Namespace(found))

    def _resolve(self, version: Version) -> _Loaded:
        if (loaded := self._loaded.get(version.token)) is None:
            parts: list[_Loaded] = []
            outer, self._parts = self._parts, parts
            try:
                loaded = self._loaded[version.token] = _Loaded(self._obtain(version), parts)
            finally:
                self._parts = outer
            if type(loaded.value) is object:
                self._sentinels.append(loaded)
            if version.has_generators:
                self._streams.derive(Snapshot(loaded.value).generators)
        if self._parts is not None:
            self._parts.append(loaded)
        return loaded

    def _obtain(self, version: Version) -> Any:
        own, why = self._own(version.origin), version.packet if isinstance(version.packet, str) else ""
        linked = [self.value_of(each) for each in version.linked]
        if version.packet is None:
            return own
        if own is not MISSING and version.digest:
            digester = digester_for([*map(id, linked)], by_address=type(version.origin) is int)
            if digester.of(own) == version.digest:
                return own
        if isinstance(version.packet, bytes):
            try:
                return copying.unpack(self._codec, version.packet, partial(self._follow, version, linked))
            except _NoHandle:
                why = "it holds something that workers do not have"
            except pickle.PicklingError:
                raise
            except Exception as error:
                raise untravelled(pickle.UnpicklingError, version.label, error) from error
        if own is MISSING or type(own).__qualname__ != version.class_name:
            raise pickle.PicklingError(f"the job uses {version.label}, which cannot be pickled: {why}")
        self._warn(*unsent(version.label, why))
        return own

    def _own(self, origin: Origin | None) -> Any:
        if origin is None:
            return MISSING
        if isinstance(origin, int):
            return self._codec.inherited[origin]
        owner, name = origin
        return (self._namespaces.get(owner) or self._open(owner)).originals.get(name, MISSING)

    def _follow(self, holder: Version, linked: list[Any], link: int | tuple[Any]) -> Any:
        """A link is an index in `linked`, or the place of a handle in the worker's own holder."""
        if isinstance(link, int):
            return linked[link]
        assert holder.origin is not None
        if holder.origin not in self._handles:
            handles = copying.places(
                Snapshot(self._own(holder.origin)).handles, by_address=type(holder.origin) is int
            )
            self._handles[holder.origin] = {place: handle for handle, place in handles}
        if link[0] not in self._handles[holder.origin]:
            raise _NoHandle
        return self._handles[holder.origin][link[0]]


class _Unavailable:
    """Stands in for a value that could not be sent, and fails the job that uses it."""

    __slots__ = ("error",)

    def __init__(self, error: Exception) -> None:
        object.__setattr__(self, "error", error)

    def __getattribute__(self, name: str) -> Any:
        return _Unavailable if name == "__class__" else _fail(self)


def _fail(unavailable: _Unavailable, *args: Any, **kwargs: Any) -> NoReturn:
    raise object.__getattribute__(unavailable, "error").with_traceback(None)


for _operation in (
    *("setattr", "call", "bool", "len", "iter", "next", "contains", "getitem", "setitem", "enter", "exit"),
    *("repr", "str", "format", "hash", "eq", "ne", "lt", "le", "gt", "ge", "index", "float", "fspath"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "matmul", "rmatmul"),
):
    setattr(_Unavailable, f"__{_operation}__", _fail)
