"""The caller's end of the codec: turns a call into a scope and a payload."""

from __future__ import annotations

import marshal
import os
import pickle
import socket
import sys
import types
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from .._shm.arena import CALLER, Arena
from .._shm.layout import ARGS, CALL, INLINE
from .._shm.mutex import Mutex
from . import functions, modules, naming
from .arrays import CallerArrays
from .bindings import Binding, Bindings
from .catalog import Catalog, inheritable
from .exceptions import untravelled
from .pickler import Pickler, Reduction
from .plain import SMALL
from .reach import names_in, objects_reached_by
from .scope import Scope, Surroundings
from .values import ATOMS, MARSHAL_VERSION, NUMBERS, Codec, Packed, Private

_MOST_SCOPES = 256
_STATELESS = (types.FunctionType, types.BuiltinFunctionType, type)
_NOTHING: frozenset[str] = frozenset()


class CallerCodec(Codec):
    def __init__(self, files: tuple[int, int], workers: int) -> None:
        super().__init__(int.from_bytes(os.urandom(4), "little") >> 1, Arena(files, CALLER, workers))
        self.arrays: CallerArrays = CallerArrays(self.key, files)
        self.inherited = inheritable(naming.script_globals().values())
        self.unfinished = modules.being_imported()
        self.always = _NOTHING
        """Names that any job may reach: through middleware, or through objects that the initializer made."""
        self._catalog = Catalog(self, self.inherited)
        self._bindings = Bindings(self)
        self._scopes: dict[Any, Scope] = {}  # by stateless function, or by the names reached
        self._main = sys.modules["__main__"].__dict__
        self._mutex = Mutex()
        self.surroundings = Surroundings()

    def inherit_nothing(self, why: str) -> None:
        """The template is a fresh interpreter."""
        self.inherited.clear()
        self.unfinished.clear()
        self._bindings.why_fresh = why

    def call(
        self, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], job_id: Any, scope: Scope | None
    ) -> tuple[Scope, int, bytes, list[Any] | None]:
        """The scope, mode, payload and pins of a job. Raises `PicklingError`.

        `scope` is given for the items of a map, whose function was frozen at the call.
        """
        try:
            values, recipe = args, None
            if not (frozen := scope):
                scope = self._scopes.get(fn) if type(fn) in _STATELESS else None
                if scope is None or not scope.holds():
                    if type(fn) is types.FunctionType and "<" in fn.__qualname__:
                        scope = None
                        recipe, values = self._recipe_of(fn, args)
                    else:
                        scope = self._scope_of(fn)
            # Saves two microseconds on the commonest calls.
            if (simple := scope or recipe) and not kwargs and job_id is None:
                for value in values:
                    if type(value) not in NUMBERS and (type(value) not in ATOMS or len(value) > INLINE):
                        break
                else:
                    if len(payload := marshal.dumps(values, MARSHAL_VERSION)) <= INLINE:
                        return simple, ARGS, payload, None
            packed = self.pack((None if scope else fn, args, kwargs, job_id), INLINE)
            if scope is None or (packed.names and not packed.names <= scope.bindings.keys()):
                scope = self._widened(scope, packed.names, check=not frozen)
            return scope, CALL, packed.packet, packed.pins
        except Exception as error:
            raise self.blame(fn, args, kwargs, error) from error

    def freeze(self, fn: Any, *, any_size: bool) -> Scope:
        """A scope with a map's function as it is now. Raises `PicklingError`.

        If it has state that a call could change, each call gets a copy; unless that is large, and not `any_size`.
        """
        if any(issubclass(type(obj), Connection | socket.socket) for obj in objects_reached_by([fn])):
            raise pickle.PicklingError("a connection's pickle can be loaded only once")
        try:
            with self._mutex:
                packed = self.pack(fn, SMALL)
                if not naming.is_stateless(fn) and (any_size or packed.size <= SMALL):
                    packed = packed._replace(
                        packet=self.pack(Private(self.key, packed.packet), 2 * SMALL).packet
                    )
                return self._new_scope(packed.names, {}, packed, naming.name_of(fn))
        except Exception as error:
            raise self.blame(fn, (), {}, error) from error

    def scope_with(self, names: frozenset[str]) -> Scope:
        return self._widened(None, names, check=True)

    def can_pickle(self, value: Any) -> bool:
        """Whether a copy can be made for a process that has inherited nothing."""
        try:
            Pickler(Codec(0, self.arena)).dump(value)
        except Exception:
            return False
        return True

    def widen(self, scope: Scope, names: frozenset[str]) -> Scope:
        """The scope, or one like it that has these names too."""
        return scope if names <= scope.bindings.keys() else self._widened(scope, names, check=False)

    def share(self, array: Any, shape: Any, dtype: Any) -> Any:
        return self.arrays.share(array, shape, dtype)

    def trim(self) -> None:
        """Let go of what only makes later jobs faster."""
        self._scopes = {}
        self.arena.trim()
        self.arrays.heap.trim()

    def in_use_here(self) -> bool:
        """Whether this thread holds one of the codec's locks."""
        owned: bool = self._mutex._is_owned()
        return owned or self.arena.in_use_here() or self.arrays.heap.in_use_here()

    def close(self) -> None:
        """Keep only what unread results may need."""
        self.arena.close()
        self.arrays.heap.close()
        self._bindings.forget()
        self._scopes = {}

    def refer(self, obj: Any, pickler: Pickler) -> Reduction | None:
        with self._mutex:
            return self._catalog.refer(obj, pickler)

    def is_newer_than_workers(self, obj: Any) -> bool:
        at_start = self.unfinished.get(obj.__module__)
        if at_start is None:
            return False
        needed = {
            obj.__qualname__.partition(".")[0],
            *(names_in(obj.__code__) if hasattr(obj, "__code__") else ()),
        }
        return bool((needed - at_start) & vars(sys.modules[obj.__module__]).keys())

    def note(self, function: Any, pickler: Pickler) -> None:
        if function.__globals__ is self._main:
            pickler.names |= names_in(function.__code__)

    def recall(self, token: int, definition: bytes | None) -> Any:
        return self._catalog.lookup(token)

    def _scope_of(self, fn: Any) -> Scope | None:
        """A scope that includes the function, unless that has state which each job must capture."""
        if type(fn) not in _STATELESS or not (type(fn) is type or naming.is_named(fn)):
            return None
        with self._mutex:
            packed = self.pack(fn, INLINE)
            return self._keep(fn, self._new_scope(packed.names, {}, packed, naming.name_of(fn)))

    def _recipe_of(
        self, fn: types.FunctionType, args: tuple[Any, ...]
    ) -> tuple[Scope | None, tuple[Any, ...]]:
        """A scope with the function's `Recipe`, and the values that go with that."""
        code, defaults = fn.__code__, fn.__defaults__ or ()
        if fn.__dict__ or fn.__kwdefaults__:
            return None, ()
        try:
            values = (*[cell.cell_contents for cell in fn.__closure__ or ()], *defaults, *args)
        except ValueError:  # an empty cell
            return None, ()
        key = id(code), id(fn.__globals__), fn.__qualname__, len(defaults)  # the scope keeps the code alive
        scope = self._scopes.get(key)
        if scope is None or not scope.holds():
            if (module := naming.home_of(fn)) is None or self.is_newer_than_workers(fn):
                return None, ()
            with self._mutex:
                packed = self.pack(functions.Recipe(code, module, fn.__qualname__, len(defaults)), INLINE)
                names = names_in(code) if module == "__main__" else _NOTHING
                scope = self._keep(key, self._new_scope(names, {}, packed, fn.__qualname__))
        return scope, values

    def _widened(self, base: Scope | None, names: frozenset[str], *, check: bool) -> Scope:
        scope = (base.wider if base else self._scopes).get(names)
        if scope is not None and (not check or scope.holds()):
            return scope
        with self._mutex:
            if base is None:
                return self._keep(names, self._new_scope(names, {}, None, ""))
            scope = base.wider[names] = self._new_scope(names, base.bindings, base.function, base.name)
            return scope

    def _keep(self, key: Any, scope: Scope) -> Scope:
        if len(self._scopes) >= _MOST_SCOPES:
            self._scopes = {}
        self._scopes[key] = scope
        return scope

    def _new_scope(
        self, names: Iterable[str], known: dict[str, Binding | None], function: Packed | None, name: str
    ) -> Scope:
        found = dict(known)
        self._bindings.reached_from(names, found)
        certain = set(found)
        self._bindings.reached_from(self.always, found)
        for key, binding in found.items():  # what a job only may reach, and cannot be sent, does not fail it
            if key not in certain and binding and isinstance(binding.source, str):
                found[key] = binding._replace(version=0, source=None)
        return Scope(self.arena, self.surroundings, found, function, name)

    def blame(self, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], error: Exception) -> Exception:
        """An error that names the part of a call which could not be pickled."""
        suspects = [
            ("the function", fn),
            *((f"argument {number}", arg) for number, arg in enumerate(args, 1)),
            *((f"argument {keyword!r}", arg) for keyword, arg in kwargs.items()),
        ]
        for what, value in suspects:
            try:
                Pickler(self).dump(value)
            except Exception:
                what = f"{what} (a {type(value).__name__}) of job {naming.name_of(fn)!r}"
                if value is fn and self._bindings.why_fresh:
                    what += f", which workers have not inherited because {self._bindings.why_fresh},"
                return untravelled(pickle.PicklingError, what, error)
        return untravelled(pickle.PicklingError, f"job {naming.name_of(fn)!r}", error)
