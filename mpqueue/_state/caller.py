"""The caller's end: makes the scopes of calls.

a job's code ─ names.py ─▶ variables.py ─▶ versions.py ─▶ scope.py ─ wire.py ─▶ worker.py
                           what it reaches   what changed   stored once          binds it before the job
"""

from __future__ import annotations

import marshal
import os
import socket
import sys
import types
import warnings
from collections.abc import Iterable
from typing import Any

from .._channel.layout import INLINE
from .._codec import functions, modules, naming
from .._codec.caller import CallerCodec
from .._codec.exceptions import describe
from .._codec.pickler import Pickler, Reduction
from .._codec.values import Packed, recall_value
from .copying import LastingPickler
from .names import ASSIGNS, Name, names_in
from .pacing import Pacer
from .scope import Context, Guard, Scope
from .settings import Reader, Values
from .shared_objects import Originals
from .snapshot import Snapshot
from .surroundings import Surroundings
from .variables import NAMED, Reach, Variables
from .wire import FAIL, FAIL_ON_USE, KEEP, Assignment, Description

_SWEEP_SCOPES, _SWEEP_BYTES = 256, 16 << 20
_RECENT_CLASSES = 4
STATELESS = frozenset({types.FunctionType, types.BuiltinFunctionType, type})
_NOTHING: frozenset[Name] = frozenset()
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class CallerState(CallerCodec):
    """Until it is told how the template starts, it follows nothing, which is right for jobs that run inline."""

    def __init__(self, files: tuple[int, int], workers: int) -> None:
        super().__init__(files, workers)
        self.pacer = Pacer(self.warn)
        self.surroundings = Surroundings(self.inherited_modules)
        self.settings_at_start: Values = {}
        """Those that the template has without being told."""
        self._following = False
        self._shared = Originals(self, self.pacer)
        self._variables = Variables(self, self.pacer, self.warn)
        self._settings = Reader()
        self._rows: dict[str, tuple[object, Packed]] = {}
        self._always = _NOTHING
        self.guards: dict[Any, Guard] = {}
        """For the scopes that may still be true, by their functions or other keys."""
        self._scopes_since_sweep = self._sent_at_sweep = 0
        self._maps = 0
        self._open_maps: set[int] = set()
        self._warned: set[str] = set()
        self.warnings: list[str] = []
        """Not yet issued, since a filter may turn one into an exception in the middle of an update."""

    # The start.

    def prepare_fork(self, setup: Any, first_job: Any) -> None:
        """Note what a fork would inherit, and look at the values that the setup and the first job reach."""
        self._following = True
        self.inherit_all()
        self._always = frozenset(Snapshot(setup).names)
        names = Snapshot(first_job).names | self._path_to(first_job)
        self._variables = Variables(self, self.pacer, self.warn)
        self._variables.versions.before_fork = True
        self._variables.reach(names, self._always, {})
        self._variables.versions.before_fork = False
        self.settings_at_start = self._settings.now(thorough=True)

    def forked(self, template: socket.socket) -> None:
        self._variables.versions.template = template

    def prepare_fresh(self, setup: Any, why: str) -> None:
        self._following = True
        self.inherit_nothing(why)
        self.warnings.clear()
        self._warned.clear()
        self.guards = {}
        self._always = frozenset(Snapshot(setup).names)
        self._variables = Variables(self, self.pacer, self.warn)
        self.settings_at_start = {"environment": self._settings.now(thorough=True)["environment"]}

    def scope_of_setup(self, names: frozenset[Name] = _NOTHING) -> Scope | None:
        """What a worker needs before its initializer runs. `names` are those that pickling the setup has met."""
        self._always |= names
        if not (self._always or self.why_fresh):
            return None
        with self.mutex:
            return self._new_scope(_NOTHING, None, "")[0]

    # Jobs.

    def freeze(self, fn: Any) -> Scope:
        """A scope with a map's function and all that it reaches, as they are now. Raises `PicklingError`."""
        try:
            with self.mutex:
                self.pacer.force()
                self._settings.now(thorough=True)
                pickler = LastingPickler(self)
                packed = self.pack_with(pickler, (fn, pickler.generators), INLINE)
                self._maps += 1
                self._open_maps.add(self._maps)
                return self._new_scope(packed.names, packed, naming.name_of(fn), self._maps)[0]
        except Exception as error:
            raise self.blame(fn, (), {}, error) from error

    def widen(self, scope: Scope, names: frozenset[Name]) -> Scope:
        """A map's scope, or one like it that has these names too."""
        if names <= scope.names:
            return scope
        if names not in scope.wider:
            with self.mutex:
                reach = self._reach(scope.roots | names, scope.context, scope)
                scope.wider[names] = self._store(reach, scope.context, scope.function, scope.name, scope.map)
        return scope.wider[names]

    def end_map(self, scope: Scope) -> None:
        self._open_maps.discard(scope.map)

    def warn(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self.warnings.append(f"mpqueue: {text}")

    def issue_warnings(self) -> None:
        frame, level = sys._getframe(), 1  # noqa: SLF001
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame, level = frame.f_back, level + 1
        while self.warnings:
            warnings.warn(self.warnings.pop(0), RuntimeWarning, stacklevel=level)

    def share(self, value: Any, shape: Any, dtype: Any) -> Any:
        shared = super().share(value, shape, dtype)
        self._shared.add(shared)
        return shared

    def trim(self) -> None:
        if self.mutex.acquire(blocking=False):
            try:
                self.guards = {}
                self._variables.sweep(0)
            finally:
                self.mutex.release()
        super().trim()

    def close(self) -> None:
        super().close()
        self._shared.close()
        if template := self._variables.versions.template:
            template.close()
        self.guards, self._rows = {}, {}
        self._variables = Variables(self, self.pacer, self.warn)

    # What the pickler asks.

    def refer_to_shared(self, obj: Any, pickler: Pickler) -> Reduction | None:
        return self._shared.refer(obj, pickler)

    def note(self, obj: Any, pickler: Pickler) -> None:
        if type(obj) is not types.FunctionType:
            pickler.names |= {obj if isinstance(obj, type) else (obj.__name__,)}
        elif not pickler.bundle or not pickler.names.issuperset(pickler.bundle.values()):
            # A method is left to its class, through which it is only one of the things that the job may call.
            pickler.names |= names_in(obj.__code__, naming.home_of(obj) or "")

    def refer_to_value(self, obj: Any, variable: tuple[str, str], pickler: Pickler) -> Reduction | None:
        if not self._following:
            return super().refer_to_value(obj, variable, pickler)
        with self.mutex:
            if (watch := self._variables.watch_of(obj, variable)) is None:
                return None
        pickler.pins += obj, watch.pins
        pickler.names |= {(variable[0], *variable[1].split("."))} | watch.names
        return recall_value, (self.key, watch.version)

    # Making scopes.

    def _path_to(self, fn: Any) -> set[Name]:
        variable = naming.variable_of(fn) if callable(fn) else None
        return {(variable[0], *variable[1].split("."))} if variable else set()

    def scope_of(self, fn: Any) -> Scope | None:
        """A scope that includes the function, unless that has state which each job must capture."""
        if type(fn) not in STATELESS or not (type(fn) is type or naming.is_named(fn)):
            return None
        with self.mutex:
            packed = self.pack((fn, ()), INLINE)
            return self._guarded(fn, packed.names, packed, naming.name_of(fn), Snapshot(fn).uses_libraries)

    def recipe_of(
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
        if (guard := self.guards.get(key)) is not None and guard.holds():
            return guard.scope, values
        if (module := naming.home_of(fn)) is None:
            return None, ()
        with self.mutex:
            packed = self.pack((functions.Recipe(code, module, fn.__qualname__, len(defaults)), ()), INLINE)
            own = modules.is_users(module)
            names = names_in(code, module) if own else _NOTHING
            return self._guarded(key, names, packed, fn.__qualname__, bool(code.co_names) and not own), values

    def scope_with(self, fn: Any, base: Scope | None, names: frozenset[Name]) -> Scope:
        """For a job whose payload leads to variables too."""
        if (guard := self.guards.get((fn, names))) is not None and guard.holds():
            return guard.scope
        with self.mutex:
            if base is None:
                return self._guarded((fn, names), names, None, "", True)
            return self._guarded((fn, names), base.roots | names, base.function, base.name, True)

    def _guarded(
        self, key: Any, names: frozenset[Name], function: Packed | None, name: str, uses_libraries: bool
    ) -> Scope:
        scope, reach = self._new_scope(names, function, name)
        reach.uses_libraries |= uses_libraries
        self.guards[key] = Guard(scope, reach, self.pacer, self.surroundings, self._settings.now)
        return scope

    def _new_scope(
        self, names: frozenset[Name], function: Packed | None, name: str, map: int = 0
    ) -> tuple[Scope, Reach]:
        settings = self._settings.now()
        context = Context(self.surroundings.now(), settings, self._changed_rows(settings))
        reach = self._reach(names, context, None)
        scope = self._store(reach, context, function, name, map)
        self._sweep_if_due()
        return scope, reach

    def _sweep_if_due(self) -> None:
        """Guards and bindings keep alive what the program has dropped, so a busy pool must let go of them too."""
        self._scopes_since_sweep += 1
        sent = self.catalog.defined_bytes + self._variables.versions.packed_bytes
        if self._scopes_since_sweep >= _SWEEP_SCOPES or sent - self._sent_at_sweep >= _SWEEP_BYTES:
            self._scopes_since_sweep, self._sent_at_sweep = 0, sent
            self.guards = {}
            self._variables.sweep(_RECENT_CLASSES)

    def _reach(self, names: frozenset[Name], context: Context, base: Scope | None) -> Reach:
        if not self._following:
            return Reach(names)
        possible = self._always.union(*(row.names for row in context.rows.values()))
        reach = self._variables.reach(names, possible, base.bindings if base else {})
        if replaced := self._variables.take_replaced():  # their guards would keep the old values alive
            kept = self.guards.copy().items()
            self.guards = {key: each for key, each in kept if replaced.isdisjoint(each.scope.bindings)}
        return reach

    def _changed_rows(self, settings: Values) -> dict[str, Packed]:
        changed = {}
        for name, row in settings.items() if self._following else ():
            if row is not self.settings_at_start.get(name):
                if name not in self._rows or self._rows[name][0] is not row:
                    self._rows[name] = row, self._pack_row(name, row)
                changed[name] = self._rows[name][1]
        return changed

    def _pack_row(self, name: str, row: dict[Any, Any]) -> Packed:
        try:
            return self.pack(row, 0)
        except Exception:
            return self.pack(dict(self._portable(name, row.items())), 0)

    def _portable(self, name: str, items: Iterable[tuple[Any, Any]]) -> Iterable[tuple[Any, Any]]:
        for key, value in items:
            try:
                Pickler(self).dump((key, value))
            except Exception as error:
                self.warn(
                    f"{name} {key!r}", f"jobs do not see the setting {key!r} ({name}): {describe(error)}"
                )
            else:
                yield key, value

    def _store(self, reach: Reach, context: Context, function: Packed | None, name: str, map: int) -> Scope:
        variables = list(reversed(reach.bindings))
        assignments, caches = list[tuple[Any, ...]](), []
        for variable in variables:
            binding, grade = reach.bindings[variable]
            on_failure = (
                KEEP if (ASSIGNS, variable[1]) in reach.names else FAIL if grade == NAMED else FAIL_ON_USE
            )
            if binding.has_cache:
                inputs = self._variables.reach(binding.names, (), reach.bindings).bindings
                named = [
                    index
                    for index, each in enumerate(variables)
                    if each in inputs and inputs[each][1] == NAMED
                ]
                caches.append((len(assignments), named))
            owner, serial, first, version, *_ = binding
            assignments.append(tuple(Assignment(owner, variable[1], serial, first, version, on_failure)))
        description = Description(
            surroundings=context.surroundings,
            settings={row: packed.packet for row, packed in context.rows.items()},
            assignments=assignments,
            complete=list(reach.complete),
            caches=caches,
            function=function and function.packet,
            name=name,
            map=map,
            open_maps=(self._maps, list(self._open_maps)),
            census=self.catalog.census(),
            released=list(self._variables.released),
        )
        return Scope(
            self.arena.store([marshal.dumps(tuple(description))]), reach, context, function, name, map
        )
